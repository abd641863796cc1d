"""Reading and writing AVIF.

Pillow knows neither depths above 8 bits nor colour spaces, so those are looked up in the header's boxes.
"""

import io
import re
import struct
import warnings
from typing import BinaryIO

from PIL.AvifImagePlugin import AvifImageFile

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, PictureInfo, Storage
from convcli.pictures import samples
from convcli.pictures.codecs.heif import boxes_of, end_of_boxes
from convcli.pictures.colour import colour_space_of
from convcli.pictures.exif import ORIENTATION, with_exif
from convcli.pictures.samples import Frames, require_room, to_full_scale

_CODEC_FLAGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_COLOUR_SPACE = re.compile(rb"(?<=colrnclx)....", re.DOTALL)
_KEEPS_RGB = re.compile(rb"colrnclx....\0\0", re.DOTALL)  # Only lossless files skip the conversion to YCbCr.
_EXIF_ITEM = re.compile(rb"\0\0\0(?:\0|\x06Exif\0\0)(?=II\*\0|MM\0\*)")  # An offset, then a TIFF header.
_HIGH_DEPTH_FLAG = 0x40
_TWELVE_BITS_FLAG = 0x20

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # It warns about damaged EXIF.


def read(data: bytes) -> Frames:
    data = data[: end_of_boxes(data)]
    has_damaged_exif = False
    try:
        image = AvifImageFile(io.BytesIO(data))
    except Exception:  # Damaged EXIF stops both libavif and Pillow. An item of an unknown type does not.
        data = data.replace(b"\0\0Exif", b"\0\0skip", 1)
        has_damaged_exif = True
        image = AvifImageFile(io.BytesIO(data))
    all_flags = [ord(match[1]) for match in _find_in_header(_CODEC_FLAGS, data)]
    max_levels = {4095 if flags & _TWELVE_BITS_FLAG else 1023 for flags in all_flags if flags & _HIGH_DEPTH_FLAG}
    pixels, picture = _read_high_depth(data, image, max_levels) if max_levels else samples.read_with_pillow(image)
    metadata = _with_stored_exif(picture.metadata, data)
    if has_damaged_exif:
        metadata = metadata.with_unsupported("damaged EXIF")
    storage = Storage(lossless=bool(_find_in_header(_KEEPS_RGB, data)), end=len(data))
    picture = picture._replace(metadata=metadata, storage=storage)
    if not picture.profile:
        picture = picture._replace(cicp=_colour_space(data))
    return pixels, picture


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    data = bytearray(samples.encode_with_pillow(pixels, "AVIF", picture, quality=quality))
    if picture.cicp and not picture.profile:  # Pillow always says sRGB.
        for match in _find_in_header(_COLOUR_SPACE, bytes(data)):
            struct.pack_into(">HH", data, match.start(), picture.cicp.primaries, picture.cicp.transfer)
    file.write(data)


def _with_stored_exif(metadata: Metadata, data: bytes) -> Metadata:
    """Replace Pillow's EXIF by the one in the file, keeping only Pillow's orientation.

    Pillow writes the EXIF anew to put AVIF's own rotation into it, and that spoils its text.
    """
    if metadata.exif is None:
        return metadata
    item = _EXIF_ITEM.search(data)
    stored = with_exif(metadata, data[item.end() :]).exif if item else None
    if stored is None:
        return metadata
    pillow_fields = metadata.exif.directories["main"]
    if ORIENTATION in pillow_fields:
        stored.directories["main"][ORIENTATION] = pillow_fields[ORIENTATION]
    return metadata._replace(exif=stored)


def _read_high_depth(data: bytes, image: AvifImageFile, max_levels: set[int]) -> Frames:
    """Decode a file that has samples of 10 or 12 bits."""
    import imagecodecs

    if len(max_levels) > 1:
        raise ConvError("this AVIF mixes pictures of 10 and 12 bits", "Save it with one bit depth, or save it as PNG.")
    require_room(image.n_frames, image.height, image.width, 2 * len(image.mode))
    picture = samples.read_with_pillow(image)[1] if image.n_frames > 1 else samples.describe_pillow_image(image)
    pixels = imagecodecs.avif_decode(data).reshape(image.n_frames, image.height, image.width, -1)
    if pixels.itemsize > 1:  # Otherwise only a gain map or a thumbnail was deep.
        pixels = to_full_scale(pixels, max_levels.pop())
    return pixels, picture._replace(alpha=pixels.shape[3] in (2, 4))


def _colour_space(data: bytes) -> Cicp | None:
    matches = _find_in_header(_COLOUR_SPACE, data)
    return colour_space_of(*struct.unpack(">HH", matches[0][0])) if matches else None


def _find_in_header(pattern: re.Pattern[bytes], data: bytes) -> list[re.Match[bytes]]:
    """Search only the boxes that describe pictures, because the compressed pixels could hold any bytes."""
    header_boxes = (box for box in boxes_of(data) if box.name in (b"meta", b"moov"))
    return [match for box in header_boxes for match in pattern.finditer(data, box.start, box.end)]
