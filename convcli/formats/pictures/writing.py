"""Writing a result as a picture, and what to do where the format cannot hold it."""

from importlib import import_module
from math import prod
from typing import BinaryIO, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.picture import Picture
from convcli.formats.pictures.changes import Change, after, can_hold_stacks
from convcli.formats.pictures.colour import restated
from convcli.formats.pictures.metadata.choosing import choose
from convcli.formats.pictures.tones import Tone, choose_tone
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.layers.chain import Chain
from convcli.layers.convolution import ConvStep


class _Abilities(NamedTuple):
    codec: str
    bits: int = 8
    alpha: bool = False
    stacks: bool = False
    profile: bool = False
    lossy: bool = False
    longest_side: int = 2**31 - 1


FORMATS = {
    "png": _Abilities("png_writing", 16, alpha=True, stacks=True, profile=True),
    "tif": _Abilities("tiff_writing", 64, alpha=True, stacks=True, profile=True),
    "jpg": _Abilities("jpeg", profile=True, lossy=True, longest_side=65500),
    "webp": _Abilities("webp", alpha=True, stacks=True, profile=True, lossy=True, longest_side=16383),
    "avif": _Abilities("avif", alpha=True, stacks=True, profile=True, lossy=True, longest_side=32768),
    "gif": _Abilities("gif", alpha=True, stacks=True, lossy=True, longest_side=65535),
    "bmp": _Abilities("bmp"),
    **dict.fromkeys(("pnm", "ppm", "pgm"), _Abilities("pnm", 16)),
}


class PictureFile:
    """Planned before any work, so that what cannot be written is refused at once."""

    def __init__(self, chain: Chain, tensor: Tensor, name: str, style: PictureStyle) -> None:
        self.name, self.style, self.can = name, style, FORMATS[name]
        images, channels, height, width = chain.output.shape
        self.grid = style.grid or (name != "tif" and chain.output.colours not in (1, 3))
        bits = min(self.can.bits, 16) if self.grid else self.can.bits
        self.tone: Tone = choose_tone(chain, tensor.array.dtype, tensor.picture is not None, style.range, bits)
        source = tensor.picture or Picture()
        picture, self._notes = self._carried(source, _change(chain))
        metadata, self.dropped = choose(source.metadata, style.metadata or "none", name)
        self.picture = picture._replace(metadata=metadata)
        if images > 1 and not self.grid and not self.can.stacks:
            raise ConvError(f"{name} cannot hold a stack of {images} pictures", "Write .tif or .png, or add --grid.")
        if name == "pgm" and chain.output.colours == 3 and not self.grid:
            raise ConvError("pgm holds only grey pictures", "Write .ppm, or add --grid.")
        if self.grid:
            limits.enforce(images * channels, limits.PICTURE_PARTS, "tiles in a grid", "Write .npy, or a plain .tif.")
        elif name != "tif":
            limits.enforce(images, limits.PICTURE_PARTS, "frames in an animation", "Write .tif or .npy.")
        limits.enforce(images * height * width * (channels if self.grid else 1), limits.PICTURE_PIXELS, "pixels")
        limits.require_memory(images * channels * height * width * self.tone.dtype.itemsize, "the picture")
        self._require_sides(height, width)

    @property
    def alters_pixels(self) -> bool:
        return self.can.lossy or self.grid or self.name == "ppm" or (self.picture.alpha and not self.can.alpha)

    def arrange(self, pixels: Array) -> tuple[Array, list[str]]:
        """(N, H, W, C) pixels as the format can hold them, and what that took."""
        notes = list(self._notes)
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
        codec = import_module(f"convcli.formats.pictures.codecs.{self.can.codec}")
        codec.write(file, pixels, self.picture, self.style.quality)

    def _carried(self, picture: Picture, change: Change) -> tuple[Picture, list[str]]:
        """What the output says about its pixels, and notes on what the format cannot say."""
        if self.grid:
            return Picture(), []
        picture, notes = after(change, picture)
        if picture.stacks and (self.name != "tif" or not can_hold_stacks(picture, self.tone.dtype)):
            picture = picture._replace(stacks=())
            notes.append(f"a {self.tone.dtype} {self.name} cannot hold the stack's axes and channel names")
        is_grey = change.colours == 1 and self.name not in ("webp", "ppm")
        picture, colour_notes = restated(picture, self.name, self.can.profile, is_grey)
        return picture, notes + colour_notes

    def _require_sides(self, height: int, width: int) -> None:
        limits.enforce(max(height, width), self.can.longest_side, f"pixels on a side of a {self.name}", "Write .png.")


def _change(chain: Chain) -> Change:
    plans = [step.plan for step in chain.steps]
    return Change(
        strides=(prod(plan.columns.stride for plan in plans), prod(plan.rows.stride for plan in plans)),
        colours=chain.output.colours,
        alpha=bool(chain.output.opaque),
        keeps_images=chain.output.shape[0] == chain.input.shape[0],
        keeps_channels=all(step.per_channel for step in chain.steps if isinstance(step, ConvStep)),
    )


def _on_white(pixels: Array) -> Array:
    top = np.iinfo(pixels.dtype).max
    flat = np.empty_like(pixels[..., :-1])
    for start in range(0, pixels.shape[1], 64):
        band = pixels[:, start : start + 64]
        flat[:, start : start + 64] = np.rint(top - (top - band[..., :-1]) * (band[..., -1:] / np.float32(top)))
    return flat
