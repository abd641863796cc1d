"""AVIF. Pillow knows neither depths above 8 bits nor colour spaces, so those are looked up in the header's boxes."""

import io
import re
import struct
import warnings
from typing import BinaryIO

from PIL.AvifImagePlugin import AvifImageFile

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, Picture, Storage
from convcli.pictures import samples
from convcli.pictures.codecs.heif import boxes_of, end_of_boxes
from convcli.pictures.colour import named_space
from convcli.pictures.exif import ORIENTATION, with_exif
from convcli.pictures.samples import Frames, full_scale, require_room

_CODEC_FLAGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_COLOUR_SPACE = re.compile(rb"(?<=colrnclx)....", re.DOTALL)
_KEEPS_RGB = re.compile(rb"colrnclx....\0\0", re.DOTALL)  # Only lossless files skip the conversion to YCbCr.
_EXIF_ITEM = re.compile(rb"\0\0\0(?:\0|\x06Exif\0\0)(?=II\*\0|MM\0\*)")  # An offset, then a TIFF header.
_DEEP, _TWELVE_BITS = 0x40, 0x20

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # It remarks on damaged EXIF.


def read(data: bytes) -> Frames:
    data = data[: end_of_boxes(data)]
    others: tuple[str, ...] = ()
    try:
        image = AvifImageFile(io.BytesIO(data))
    except Exception:  # Damaged EXIF stops both libavif and Pillow. An item of an unknown type does not.
        data, others = data.replace(b"\0\0Exif", b"\0\0skip", 1), ("damaged EXIF",)
        image = AvifImageFile(io.BytesIO(data))
    tops = {4095 if flags[0] & _TWELVE_BITS else 1023 for flags in _found(_CODEC_FLAGS, data) if flags[0] & _DEEP}
    pixels, picture = _read_deep(data, image, tops) if tops else samples.frames_of(image)
    metadata = _with_stored_exif(picture.metadata, data)
    storage = Storage(lossless=bool(_matches(_KEEPS_RGB, data)), end=len(data))
    picture = picture._replace(metadata=metadata._replace(others=(*metadata.others, *others)), storage=storage)
    return pixels, picture if picture.profile else picture._replace(cicp=_colour_space(data))


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    data = bytearray(samples.encoded(pixels, "AVIF", picture, quality=quality))
    if picture.cicp and not picture.profile:  # Pillow always says sRGB.
        for match in _matches(_COLOUR_SPACE, bytes(data)):
            struct.pack_into(">HH", data, match.start(), picture.cicp.primaries, picture.cicp.transfer)
    file.write(data)


def _with_stored_exif(metadata: Metadata, data: bytes) -> Metadata:
    """To put AVIF's own rotation into it, Pillow writes the EXIF anew, which spoils its text. Only that is taken."""
    item = _EXIF_ITEM.search(data) if metadata.exif else None
    stored = with_exif(metadata, data[item.end() :]).exif if item else None
    if not (stored and metadata.exif):
        return metadata
    if ORIENTATION in (rewritten := metadata.exif.directories["main"]):
        stored.directories["main"][ORIENTATION] = rewritten[ORIENTATION]
    return metadata._replace(exif=stored)


def _read_deep(data: bytes, image: AvifImageFile, tops: set[int]) -> Frames:
    import imagecodecs

    if len(tops) > 1:
        raise ConvError("this AVIF mixes pictures of 10 and 12 bits", "Save it again, or as PNG.")
    require_room(image.n_frames, image.height, image.width, 2 * len(image.mode))
    picture = samples.frames_of(image)[1] if image.n_frames > 1 else samples.describe(image)
    pixels = imagecodecs.avif_decode(data).reshape(image.n_frames, image.height, image.width, -1)
    if pixels.itemsize > 1:  # Otherwise only a gain map or a thumbnail was deep.
        pixels = full_scale(pixels, tops.pop())
    return pixels, picture._replace(alpha=pixels.shape[3] in (2, 4))


def _colour_space(data: bytes) -> Cicp | None:
    stated = _found(_COLOUR_SPACE, data)
    return named_space(*struct.unpack(">HH", stated[0])) if stated else None


def _found(pattern: re.Pattern[bytes], data: bytes) -> list[bytes]:
    return [match[match.lastindex or 0] for match in _matches(pattern, data)]


def _matches(pattern: re.Pattern[bytes], data: bytes) -> list[re.Match[bytes]]:
    """Only in the boxes that describe pictures: the compressed pixels could hold any bytes."""
    described = (box for box in boxes_of(data) if box.name in (b"meta", b"moov"))
    return [match for box in described for match in pattern.finditer(data, box.start, box.end)]
