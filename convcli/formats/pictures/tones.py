"""From results to pixel levels: the rules of `--range`."""

from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR
from convcli.layers.chain import Chain
from convcli.layers.convolution import ConvStep


class Tone(NamedTuple):
    rule: str
    """`exact`, `clip`, `abs`, `kernel` (the range that the kernel can give) or `stretch` (the result's own)."""
    dtype: np.dtype
    low: float = 0
    high: float = 0
    """`low` becomes the type's least level and `high` its greatest. `fitted` turns `stretch` into `stretched`."""
    opaque: float = 0

    def fitted(self, result: Readable) -> "Tone":
        if self.rule != "stretch":
            return self
        images, channels, *sides = Tile.whole(result.shape).slices
        low, high = extent(result[images, slice(0, channels.stop - bool(self.opaque)), *sides])
        return self._replace(rule="stretched", low=low, high=high)

    def levels(self, values: Array) -> Array:
        """Clamped, with NaN as 0, but not yet rounded. It may overwrite `values`."""
        bottom, top = type_extent(self.dtype)
        coarse = self.rule == "stretched" or self.dtype.itemsize > 2
        values = values.astype(np.float64 if coarse or values.itemsize == 8 else np.float32, copy=False)
        alpha = values[:, -1] * (top / self.opaque) if self.opaque else None
        if self.rule == "abs":
            np.abs(values, out=values)
        if (self.low, self.high) != (bottom, top):
            if self.low:
                values -= self.low
            values *= top / (self.high - self.low) if self.high > self.low else 0
        if alpha is not None:
            values[:, -1] = alpha
        if np.isnan(values.min()):
            np.nan_to_num(values, copy=False)
        return values.clip(bottom, top, out=values)

    def pixels(self, values: Array, tile: Tile) -> Array:
        """A `Finish`."""
        if self.rule == "exact" or (self.rule == "clip" and values.dtype == self.dtype):
            return values
        levels = self.levels(values)
        return np.rint(levels, out=levels)

    def __str__(self) -> str:
        if self.rule == "exact":
            return f"the exact {self.dtype} values (--range clip|abs|stretch makes pixels)"
        levels = "{}..{}".format(*type_extent(self.dtype))
        source = f"{self.low:.6g}..{self.high:.6g}"
        how = {
            "clip": f"rounded and clamped to {source}",
            "abs": f"absolute values, clamped to {source}",
            "kernel": f"the kernel's possible range {source} mapped to {levels}",
            "stretched": f"the result's range {source} stretched to {levels}",
        }[self.rule]
        narrowed = f", then scaled to {levels}" if self.rule in ("clip", "abs") and source != levels else ""
        return f"{how}{narrowed} (--range changes this)"


def choose_tone(chain: Chain, stored: np.dtype, is_picture: bool, wanted: str, bits: int) -> Tone:
    """`stored` is the input file's type, and `bits` the most that the output format holds."""
    holds_anything, opaque, dtype = bits > 16, chain.output.opaque, chain.input.dtype
    ordinary = stored.kind == "u" and stored.itemsize <= 2
    own = np.dtype(f"u{stored.itemsize}" if ordinary else "u1")
    pixel = own if 8 * own.itemsize <= bits else np.dtype(np.uint8)
    if wanted != "auto":
        return Tone(wanted, pixel, 0, np.iinfo(own).max, opaque)
    convolutions = [step for step in chain.steps if isinstance(step, ConvStep)]
    filters_pixels = dtype.kind != "f" and (ordinary or is_picture) and all(step.per_channel for step in convolutions)
    keeps_brightness = filters_pixels and all(map(_keeps_brightness, convolutions))
    if holds_anything:
        typed = any(step.layer.dtype is not None for step in chain.steps)
        if not keeps_brightness or typed or chain.output.dtype == dtype:
            return Tone("exact", chain.output.dtype)
        return Tone("clip", dtype, *type_extent(dtype), opaque)
    if not (filters_pixels and ordinary):
        return Tone("stretch", pixel, opaque=opaque)
    if keeps_brightness:
        return Tone("clip", pixel, 0, np.iinfo(own).max, opaque)
    low, high = _possible_range(convolutions, np.iinfo(own).max)
    return Tone("kernel" if np.isfinite(high - low) else "stretch", pixel, low, high, opaque)


def _keeps_brightness(step: ConvStep) -> bool:
    stays_inside = step.kernels.min() >= 0 and step.gain <= 1
    leaves_levels = step.layer.activation.name in (LINEAR.name, "relu")
    return bool(leaves_levels and (step.sums_to_one or stays_inside or step.biased))


def _possible_range(convolutions: list[ConvStep], top: int) -> tuple[float, float]:
    low, high = 0.0, float(top)
    for step in convolutions:
        if step.layer.activation.mixes_channels:
            return 0, np.inf
        if (fill := step.layer.window.border.value) is not None or any(step.plan.pad):
            low, high = min(low, fill or 0), max(high, fill or 0)
        rises, falls = (float(step.kernels.clip(*ends).sum(dtype=np.float64)) for ends in ((0, None), (None, 0)))
        bias = np.zeros(1) if step.bias is None else step.bias
        low, high = rises * low + falls * high + bias.min(), rises * high + falls * low + bias.max()
        with np.errstate(all="ignore"):
            # Activations such as gelu dip just below zero, so the ends alone would not do.
            reached = step.layer.activation.forward(np.r_[low, high, np.linspace(-4, 0, 401).clip(low, high)])
        low, high = float(reached.min()), float(reached.max())
    return low, high
