"""Reading and writing BMP, through Pillow. imagecodecs takes the cases that Pillow gets wrong."""

import io
import struct
from typing import BinaryIO

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from convcli.engine.arrays import Array
from convcli.files.tensor import PictureInfo, Storage
from convcli.pictures import samples
from convcli.pictures.samples import Frames, require_room

_OLDEST_HEADER_BYTES = 12
_RESOLUTION_OFFSET = 38
_METRES_PER_INCH = 0.0254


def read(data: bytes) -> Frames:
    image = BmpImageFile(io.BytesIO(data))
    size, pixels_start = struct.unpack_from("<2xI4xI", data)
    bits = data[24 if data[14] == _OLDEST_HEADER_BYTES else 28]
    is_uncompressed = not image.info["compression"]
    # Pillow takes the depth of a grey picture from its palette, not from its header.
    pillow_bits = {"1": 1, "L": 8}.get(image.mode, bits)
    if pillow_bits != bits and is_uncompressed:
        import imagecodecs

        require_room(1, image.height, image.width, 3)
        pixels = imagecodecs.bmp_decode(data, asrgb=True)[None, :, :, :1].copy()
        picture = samples.describe_pillow_image(image)
    else:
        pixels, picture = samples.read_with_pillow(image)
    if bits == 32 and is_uncompressed and not picture.alpha:
        fourth_bytes = np.frombuffer(data, np.uint8, 4 * image.width * image.height, pixels_start).reshape(-1, 4)[:, 3]
        if fourth_bytes.max() > 0 and fourth_bytes.min() < 255:
            picture = picture.with_unsupported("each pixel's fourth byte, which some programs take as alpha")
    return pixels, picture._replace(storage=Storage(end=size if size > pixels_start else None))


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    if picture.dpi and max(picture.dpi) / _METRES_PER_INCH >= 2**31:
        picture = picture._replace(dpi=None)
    if pixels.shape[3] < 4:
        file.write(samples.encode_with_pillow(pixels, "BMP", picture))
        return
    import imagecodecs  # Older versions of Pillow write alpha without declaring it.

    data = bytearray(imagecodecs.bmp_encode(np.ascontiguousarray(pixels[0])))
    if picture.dpi:
        struct.pack_into("<2i", data, _RESOLUTION_OFFSET, *(round(dots / _METRES_PER_INCH) for dots in picture.dpi))
    file.write(data)
