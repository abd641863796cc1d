"""Writing a result as a picture, and what to do where the format cannot hold it."""

import io
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.picture import Picture
from convcli.formats.pictures.tones import Tone, choose_tone
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.layers.chain import Chain
from convcli.layers.convolution import ConvStep


class _Abilities(NamedTuple):
    bits: int = 8
    alpha: bool = False
    stacks: bool = False
    profile: bool = False
    lossy: bool = False
    longest_side: int = 2**31 - 1


FORMATS = {
    "png": _Abilities(16, alpha=True, stacks=True, profile=True),
    "tif": _Abilities(64, alpha=True, stacks=True, profile=True),
    "jpg": _Abilities(profile=True, lossy=True, longest_side=65500),
    "webp": _Abilities(alpha=True, stacks=True, profile=True, lossy=True, longest_side=16383),
    "avif": _Abilities(alpha=True, stacks=True, profile=True, lossy=True, longest_side=32768),
    "gif": _Abilities(alpha=True, stacks=True, lossy=True, longest_side=65535),
    "bmp": _Abilities(),
    **dict.fromkeys(("pnm", "ppm", "pgm"), _Abilities(16)),
}


class PictureFile:
    """Planned before any work, so that what cannot be written is refused at once."""

    def __init__(self, chain: Chain, tensor: Tensor, name: str, style: PictureStyle) -> None:
        self.name, self.style, self.can = name, style, FORMATS[name]
        images, channels, height, width = chain.output.shape
        self.grid = style.grid or (name != "tif" and chain.output.colours not in (1, 3))
        bits = min(self.can.bits, 16) if self.grid else self.can.bits
        self.tone: Tone = choose_tone(chain, tensor.array.dtype, tensor.picture is not None, style.range, bits)
        self.picture = self._metadata(chain, tensor.picture or Picture())
        if images > 1 and not self.grid and not self.can.stacks:
            raise ConvError(f"{name} cannot hold a stack of {images} pictures", "Write .tif or .png, or add --grid.")
        if name == "pgm" and chain.output.colours == 3 and not self.grid:
            raise ConvError("pgm holds only grey pictures", "Write .ppm, or add --grid.")
        limits.enforce(images * height * width * (channels if self.grid else 1), limits.PICTURE_PIXELS, "pixels")
        limits.require_memory(images * channels * height * width * self.tone.dtype.itemsize, "the picture")
        self._require_sides(height, width)
        self.lost_profile = bool(self.picture.profile) and not self.can.profile

    @property
    def alters_pixels(self) -> bool:
        return self.can.lossy or self.grid or self.name == "ppm" or (self.picture.alpha and not self.can.alpha)

    def arrange(self, pixels: Array) -> tuple[Array, list[str]]:
        """(N, H, W, C) pixels as the format can hold them, and what that took."""
        notes = [f"{self.name} cannot hold the colour profile"] if self.lost_profile else []
        if self.grid:
            from convcli.formats.pictures.grid import as_grid

            return as_grid(pixels), [f"{len(pixels) * pixels.shape[3]} maps as a grid of tiles (.tif keeps channels)"]
        if self.picture.alpha and not self.can.alpha:
            pixels = _on_white(pixels)
            notes.append(f"{self.name} has no alpha, so the picture was laid on white")
        if self.name == "gif" and pixels.shape[3] > 1:
            notes.append("gif has at most 256 colours, and no partial transparency")
        elif self.can.lossy and self.name != "gif":
            notes.append(f"quality {self.style.quality} (--quality changes this)")
        return pixels.repeat(3, axis=3) if self.name == "ppm" and pixels.shape[3] == 1 else pixels, notes

    def encode(self, file: BinaryIO, pixels: Array) -> None:
        self._require_sides(*pixels.shape[1:3])
        if self.name == "png":
            from convcli.formats.pictures.png import write_png

            write_png(file, pixels, self.picture)
        elif self.name == "jpg":
            _write_jpeg(file, pixels[0], self.picture, self.style.quality)
        elif file.seekable() and file.readable():
            self._encode_seeking(file, pixels)
        else:
            self._encode_seeking(buffer := io.BytesIO(), pixels)
            file.write(buffer.getbuffer())

    def _encode_seeking(self, file: BinaryIO, pixels: Array) -> None:
        if self.name == "tif":
            from convcli.formats.pictures.tiff import write_tiff

            write_tiff(file, pixels, self.picture)
        elif self.name in ("pnm", "ppm", "pgm"):
            from netpbmfile import imwrite

            grey = pixels.shape[3] == 1
            imwrite(
                file,
                pixels[0, :, :, 0] if grey else pixels[0],
                magicnumber="P5" if grey else "P6",
                maxval=np.iinfo(pixels.dtype).max,
            )
        else:
            _write_with_pillow(file, pixels, self.name, self.picture, self.style.quality)

    def _metadata(self, chain: Chain, picture: Picture) -> Picture:
        if self.grid:
            return Picture()
        picture = picture._replace(alpha=bool(chain.output.opaque))
        is_features = any(isinstance(step, ConvStep) and not step.per_channel for step in chain.steps)
        stored_grey = chain.output.colours == 1 and self.name not in ("webp", "ppm")
        if is_features or (picture.profile and picture.profile[16:20] == (b"RGB " if stored_grey else b"GRAY")):
            return picture._replace(profile=None, png_colour=())
        return picture

    def _require_sides(self, height: int, width: int) -> None:
        limits.enforce(max(height, width), self.can.longest_side, f"pixels on a side of a {self.name}", "Write .png.")


def _on_white(pixels: Array) -> Array:
    top = np.iinfo(pixels.dtype).max
    flat = np.empty_like(pixels[..., :-1])
    for start in range(0, pixels.shape[1], 64):
        band = pixels[:, start : start + 64]
        flat[:, start : start + 64] = np.rint(top - (top - band[..., :-1]) * (band[..., -1:] / np.float32(top)))
    return flat


def _write_jpeg(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    """imagecodecs encodes twice as fast as Pillow, but takes no metadata, so that goes into its header here."""
    import imagecodecs

    subsampling = None if pixels.shape[2] == 1 else "444" if quality >= 95 else "420"
    packed = pixels.ravel().reshape(pixels.shape)  # It checks strides, even those of an axis of size 1.
    data = imagecodecs.jpeg8_encode(packed, quality, subsampling=subsampling)
    header = bytearray(data[:20])  # the start marker and the JFIF segment
    if picture.dpi:
        header[13:18] = struct.pack(">BHH", 1, *(min(65535, max(1, round(dots))) for dots in picture.dpi))
    profile, most = picture.profile or b"", 65519
    pieces = [profile[start : start + most] for start in range(0, len(profile), most)]
    for index, piece in enumerate(pieces, 1):
        header += struct.pack(">HH12sBB", 0xFFE2, len(piece) + 16, b"ICC_PROFILE", index, len(pieces)) + piece
    file.writelines([header, memoryview(data)[20:]])


def _write_with_pillow(file: BinaryIO, pixels: Array, name: str, picture: Picture, quality: int) -> None:
    from PIL import Image

    frames = [Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in pixels]
    first, *rest = (frame.convert("RGBA") if frame.mode == "LA" else frame for frame in frames)
    options: dict[str, Any] = {"quality": quality, "lossless": quality == 100, "exact": True}
    options |= {key: value for key, value in (("icc_profile", picture.profile), ("dpi", picture.dpi)) if value}
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": list(map(round, picture.durations)) or 100}
        if name != "gif" or picture.loop != 1:  # A GIF counts repeats, and says nothing if there are none.
            options["loop"] = max(0, picture.loop - (name == "gif"))
        if name == "gif" and picture.alpha:
            options["disposal"] = 2
    first.save(file, name.upper(), **options)
