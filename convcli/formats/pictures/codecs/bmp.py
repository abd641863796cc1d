"""BMP."""

import io
from typing import BinaryIO

from PIL.BmpImagePlugin import BmpImageFile

from convcli.engine.arrays import Array
from convcli.formats.picture import Picture
from convcli.formats.pictures.codecs import pillow
from convcli.formats.pictures.samples import Frames, require_room

_OLDEST_HEADER_BYTES = 12


def read(data: bytes) -> Frames:
    image = BmpImageFile(io.BytesIO(data))
    bits = data[24 if data[14] == _OLDEST_HEADER_BYTES else 28]
    # Pillow takes the depth of a grey picture from its palette, not from its header.
    if {"1": 1, "L": 8}.get(image.mode, bits) != bits and not image.info["compression"]:
        import imagecodecs

        require_room(1, image.height, image.width, 3)
        return imagecodecs.bmp_decode(data, asrgb=True)[None, :, :, :1].copy(), pillow.describe(image)
    return pillow.frames_of(image)


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    fits = picture.dpi and max(picture.dpi) / 0.0254 < 2**31
    file.write(pillow.encoded(pixels, "BMP", picture if fits else picture._replace(dpi=None)))
