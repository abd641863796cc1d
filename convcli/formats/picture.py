"""What a picture file says about its pixels."""

from typing import NamedTuple


class Picture(NamedTuple):
    """The metadata that is carried to an output. Camera data, such as the location, is not among it."""

    alpha: bool = False
    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    durations: tuple[float, ...] = ()
    """Milliseconds per frame."""
    loop: int = 0
    """How often an animation plays; 0 is forever."""
    png_colour: tuple[tuple[bytes, bytes], ...] = ()
    """PNG's own ways to state a colour space, as (chunk name, contents)."""
