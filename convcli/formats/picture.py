"""What a picture file says about its pixels."""

from typing import Any, NamedTuple


class ExifField(NamedTuple):
    """A value as it is stored, so that its type and its text's encoding survive."""

    type: int
    data: bytes
    offset: int = 0
    """Where it lay. A maker's note works only there."""


class Exif(NamedTuple):
    directories: dict[str, dict[int, ExifField]]
    """`main`, `photo`, `gps` and `interop`, each by tag."""
    byte_order: str = "<"


class Metadata(NamedTuple):
    """What a level of metadata chooses from."""

    exif: Exif | None = None
    xmp: bytes = b""
    iptc: bytes = b""
    texts: tuple[tuple[str, bytes], ...] = ()
    """PNG's keywords with their UTF-8 text. Another format's comment has the keyword `Comment`."""
    others: tuple[str, ...] = ()
    """The names of what else the file holds, which no output gets."""
    png_time: bytes = b""
    """PNG's time of the last change, as it is stored."""


class Stack(NamedTuple):
    """How a microscope's planes are arranged."""

    kind: str
    """`OME`, `ImageJ` or `tifffile`."""
    axes: str
    """Such as T, Z and C, slowest first."""
    sizes: tuple[int, ...]
    spacing: tuple[tuple[float, str], ...]
    """A pixel's width and height, each with its unit, if they are known."""
    facts: dict[str, Any]
    """The steps in Z and T, and the channels' names and colours, under the names that this kind has for them."""


class Cicp(NamedTuple):
    """A colour space, by the code points of ITU-T H.273."""

    primaries: int
    transfer: int
    full_range: bool = True


class Picture(NamedTuple):
    alpha: bool = False
    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    durations: tuple[float, ...] = ()
    """Milliseconds per frame."""
    loop: int = 0
    """How often an animation plays; 0 is forever."""
    png_colour: tuple[tuple[bytes, bytes], ...] = ()
    """PNG's own ways to state a colour space, as (chunk name, contents)."""
    cicp: Cicp | None = None
    stacks: tuple[Stack, ...] = ()
    """One after another, they cover all pages."""
    metadata: Metadata = Metadata()
    notes: tuple[str, ...] = ()
    """What the decoder passed over or decided."""
    source: str | int | None = None
    """The file that it was read from: a path, or 0 for standard input."""
