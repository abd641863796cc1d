"""An array as it came from a file, with what the file says about it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from convcli.engine.arrays import Array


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


# What a picture file says about its pixels.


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


class Storage(NamedTuple):
    """How a file stores its pixels. An output of the same format follows it."""

    format: str = ""
    bits: int = 8
    lossless: bool = False
    """It is a WebP, an AVIF or a JPEG that uses its format's lossless mode."""
    compression: str = "none"
    """This, `predictor` and `tile` are a TIFF's, under tifffile's names."""
    predictor: bool = False
    tile: tuple[int, int] | None = None
    end: int | None = None
    """Where the picture ends in the file, if its format tells."""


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
    storage: Storage = Storage()
    notes: tuple[str, ...] = ()
    """What the decoder passed over or decided."""
    source: str | int | None = None
    """The file that it was read from: a path, or 0 for standard input."""

    def with_other(self, name: str) -> Picture:
        """The same, with one more thing that the file holds and no output gets."""
        return self._replace(metadata=self.metadata._replace(others=(*self.metadata.others, name)))
