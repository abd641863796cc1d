"""An array as it came from a file, with what the file says about it. For a picture, that is a `PictureInfo`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from convcli.engine.arrays import Array


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array that was read from a file or typed on the command line."""

    array: Array
    format: str
    picture: PictureInfo | None = None
    bias: Array | None = None
    """The bias that a model file or a vips matrix stores beside these weights."""
    stated_type: str | None = None
    """The type that the file or a modifier gives to text or raw words, such as int20."""
    notes: tuple[str, ...] = ()
    """What the reader skipped or decided. The summary shows these notes."""
    unknown: Array | None = None
    """For a simulator's dump, a flat mask of the words that hold an x or a z."""


class ExifField(NamedTuple):
    """An EXIF value as it is stored, so that its type and its text's encoding survive."""

    type: int
    data: bytes
    offset: int = 0
    """Where the value was in the EXIF block. A maker's note is valid only at that offset."""


class Exif(NamedTuple):
    """The fields of an EXIF block."""

    directories: dict[str, dict[int, ExifField]]
    """The directories `main`, `photo`, `gps` and `interop`. Each maps tags to fields."""
    byte_order: str = "<"


class Metadata(NamedTuple):
    """A picture's descriptive metadata. `--metadata` chooses how much of it an output gets."""

    exif: Exif | None = None
    xmp: bytes = b""
    iptc: bytes = b""
    texts: tuple[tuple[str, bytes], ...] = ()
    """PNG's keywords with their UTF-8 text. Another format's comment has the keyword `Comment`."""
    unsupported: tuple[str, ...] = ()
    """The names of the other things that the file holds. They are never written to an output."""
    png_time: bytes = b""
    """PNG's time of the last change, as it is stored."""

    def with_unsupported(self, *names: str) -> Metadata:
        """Return a copy with `names` added to `unsupported`."""
        return self._replace(unsupported=(*self.unsupported, *names))


class Stack(NamedTuple):
    """How the planes of a microscope's picture are arranged."""

    kind: str
    """The convention that describes the stack: `OME`, `ImageJ` or `tifffile`."""
    axes: str
    """A letter for each axis, such as T, Z and C, slowest first."""
    sizes: tuple[int, ...]
    spacing: tuple[tuple[float, str], ...]
    """A pixel's width and height, each with its unit, if they are known."""
    properties: dict[str, Any]
    """The steps in Z and T, and the channels' names and colours, under the names that this kind has for them."""


class Cicp(NamedTuple):
    """A colour space, by the code points of ITU-T H.273."""

    primaries: int
    transfer: int
    full_range: bool = True


class Storage(NamedTuple):
    """How a file stores its pixels. An output of the same format is stored in the same way."""

    format: str = ""
    bits: int = 8
    lossless: bool = False
    """Whether the file is a WebP, an AVIF or a JPEG that uses its format's lossless mode."""
    compression: str = "none"
    """A TIFF's compression, by tifffile's name for it. `predictor` and `tile` also apply only to TIFF."""
    predictor: bool = False
    tile: tuple[int, int] | None = None
    end: int | None = None
    """The offset at which the picture ends in the file, if its format tells."""


class PictureInfo(NamedTuple):
    """Everything that a picture file says besides its pixels."""

    alpha: bool = False
    profile: bytes | None = None
    """The ICC colour profile."""
    dpi: tuple[float, float] | None = None
    durations: tuple[float, ...] = ()
    """How long each frame is shown, in milliseconds."""
    loop: int = 0
    """How often an animation plays; 0 is forever."""
    png_colour: tuple[tuple[bytes, bytes], ...] = ()
    """PNG's own ways to state a colour space, as (chunk name, contents)."""
    cicp: Cicp | None = None
    stacks: tuple[Stack, ...] = ()
    """The stacks of a microscope's TIFF. One after another, they cover all pages."""
    metadata: Metadata = Metadata()
    storage: Storage = Storage()
    notes: tuple[str, ...] = ()
    """What the decoder skipped or decided."""
    source: str | int | None = None
    """The file that the picture was read from: a path, or 0 for standard input."""
    no_data: float | None = None
    """The value that marks a missing sample, as a TIFF declares it for GDAL. An integer is an `int`, so it is exact."""

    def with_unsupported(self, name: str) -> PictureInfo:
        """Return a copy that records one more thing that the file holds and that cannot be written."""
        return self._replace(metadata=self.metadata.with_unsupported(name))
