"""An array as it came from a file, with what the file says about it."""

from dataclasses import dataclass

from convcli.engine.arrays import Array
from convcli.formats.picture import Picture


@dataclass(frozen=True, eq=False)
class Tensor:
    array: Array
    format: str
    picture: Picture | None = None
    bias: Array | None = None
    """What a model file or a vips matrix stores beside these weights."""
    stated_type: str | None = None
    """The type that the file or its argument declares for text or raw words, such as int20."""
    notes: tuple[str, ...] = ()
    """What the reader passed over or decided, for the summary."""
    unknown: Array | None = None
    """In a simulator's dump, which words hold an x or a z."""
