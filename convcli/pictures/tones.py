"""From results to pixel levels."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.engine.tiles import Tile
from convcli.errors import setting
from convcli.files.writing import PictureStyle
from convcli.layers.activations import LINEAR
from convcli.layers.alpha import opaque_level, sums_to_one
from convcli.layers.conv import Conv, kernels_of
from convcli.layers.edges import Edges, edge_gain
from convcli.layers.layer import Layer
from convcli.layers.pool import Pool
from convcli.network.network import Network

_ROUNDING = 1e-6  # of the largest possible result


class Tone(NamedTuple):
    rule: str
    """`exact`, `clip`, `abs`, `kernel` (the range that the kernel can give), `stretch` (the result's own), `each`
    (every map's own) or `spread` (the result's own, about mid-grey if it has a sign)."""
    dtype: np.dtype
    low: float = 0
    high: float = 0
    """`low` becomes the type's least level and `high` its greatest. `spread` starts with the possible range."""
    opaque: float = 0
    ends: Array | None = None
    """For `each`, once it is `fitted`: every map's low and high, as (2, images, channels)."""

    @property
    def needs_result(self) -> bool:
        return self.rule in ("stretch", "each", "spread")

    def fitted(self, result: Readable) -> Tone:
        if not self.needs_result:
            return self
        images, channels, *sides = Tile.whole(result.shape).slices
        if self.rule == "each":
            return self._replace(ends=_extent_of_each(result[images, channels, *sides]))
        low, high = extent(result[images, slice(0, channels.stop - bool(self.opaque)), *sides])
        return self._spread(low, high) if self.rule == "spread" else self._replace(low=low, high=high)

    def _spread(self, low: float, high: float) -> Tone:
        """A blank result stays blank: its rounding errors are not stretched."""
        if self.high > self.low and high - low <= _ROUNDING * max(-self.low, self.high):
            return self._replace(rule="kernel")
        if min(low, self.low) < 0:
            return self._replace(low=-max(-low, high) or -1, high=max(-low, high) or 1)
        return self._replace(low=low, high=high)

    def levels(self, values: Array, tile: Tile) -> Array:
        """Clamped, with NaN as 0, but not yet rounded. It may overwrite `values`."""
        bottom, top = type_extent(self.dtype)
        coarse = self.rule in ("stretch", "each") or self.dtype.itemsize > 2
        values = values.astype(np.float64 if coarse or values.itemsize == 8 else np.float32, copy=False)
        alpha = values[:, -1] * (top / self.opaque) if self.opaque else None
        if self.rule == "abs":
            np.abs(values, out=values)
        if self.ends is not None:
            low, high = self.ends[:, *tile.slices[:2], *[None] * len(tile.sides)]
            values -= low
            values *= np.divide(top, high - low, out=np.zeros(low.shape), where=high > low)
        elif (self.low, self.high) != (bottom, top):
            if self.low:
                values -= self.low
            values *= top / (self.high - self.low) if self.high > self.low else 0
        if alpha is not None:
            values[:, -1] = alpha
        if np.isnan(values.min()):
            np.nan_to_num(values, copy=False)
        return values.clip(bottom, top, out=values)

    def pixels(self, values: Array, tile: Tile) -> Array:
        """A `TileTransform`."""
        are_pixels = self.rule == "clip" and values.dtype == self.dtype and self.high == np.iinfo(self.dtype).max
        if self.rule == "exact" or are_pixels:
            return values
        levels = self.levels(values, tile)
        return np.rint(levels, out=levels)

    def __str__(self) -> str:
        if self.rule == "exact":
            return f"the exact {self.dtype} values ({setting('range', 'clip')}, abs or stretch makes pixels)"
        levels = "{}..{}".format(*type_extent(self.dtype))
        source = f"{self.low:.6g}..{self.high:.6g}"
        how = {
            "clip": f"rounded and clamped to {source}",
            "abs": f"absolute values, clamped to {source}",
            "kernel": f"the kernel's possible range {source} mapped to {levels}",
            "stretch": f"the result's range {source} stretched to {levels}",
            "spread": f"{source} stretched to {levels}" + ", with 0 at mid-grey" * (self.low < 0),
            "each": f"each map's own range stretched to {levels}",
        }[self.rule]
        narrowed = f", then scaled to {levels}" if self.rule in ("clip", "abs") and source != levels else ""
        return f"{how}{narrowed} ({setting('range')} changes this)"


def _extent_of_each(maps: Array) -> Array:
    """Of the finite values."""
    sides, finite = tuple(range(2, maps.ndim)), np.isfinite(maps)
    least, greatest = extent(maps)
    ends = maps.min(sides, where=finite, initial=greatest), maps.max(sides, where=finite, initial=least)
    return np.array(ends, float)


def filters_each_channel(layer: Layer) -> bool:
    """Each channel still means what it did: it is no feature map."""
    return isinstance(layer, Pool | Edges) or (isinstance(layer, Conv) and layer.parameters.is_per_channel)


def choose_tone(network: Network, style: PictureStyle, bits: int) -> Tone:
    """`bits` is the most that the output's format holds."""
    stored, layers, opaque = network.input.array.dtype.newbyteorder("="), network.layers, opaque_level(network.output)
    ordinary = stored.kind == "u" and stored.itemsize <= 2
    top = int(np.iinfo(stored).max) if ordinary else 255
    pixel = np.dtype(np.uint16 if style.bits == 16 or (top > 255 and bits >= 16) else np.uint8)
    if style.range != "auto":
        return Tone(style.range, pixel, 0, top, opaque)
    filters = [layer for layer in layers if not isinstance(layer, Pool)]
    has_levels = stored.kind != "f" and not network.input.scaling and (ordinary or network.input.is_picture)
    in_a_row = all(layer.description.from_ is None and not layer.description.transposed for layer in layers)
    filters_pixels = has_levels and in_a_row and all(map(filters_each_channel, layers))
    if style.is_editor and filters_pixels and ordinary:
        return _for_an_editor(network, filters, Tone("clip", pixel, 0, top, opaque))
    keeps_brightness = filters_pixels and all(map(_keeps_brightness, filters))
    if bits > 16:
        typed = any(layer.description.dtype is not None for layer in layers)
        if not keeps_brightness or typed or network.output.dtype == stored:
            return Tone("exact", network.output.dtype)
        return Tone("clip", stored, *type_extent(stored), opaque)
    if not (filters_pixels and ordinary):
        has_new_signs = style.is_editor and not all(map(_keeps_brightness, filters))
        return Tone("spread" if has_new_signs else "stretch", pixel, opaque=opaque)
    if keeps_brightness:
        return Tone("clip", pixel, 0, top, opaque)
    low, high = _possible_range(filters, top)
    return Tone("kernel" if np.isfinite(high - low) else "stretch", pixel, low, high, opaque)


def _for_an_editor(network: Network, filters: list[Layer], clipped: Tone) -> Tone:
    """What counts is the gain of all kernels together."""
    gains = [float(kernels_of(each).sum(dtype=np.float64)) if isinstance(each, Conv) else 0 for each in filters]
    if sums_to_one(prod(gains)) or all(map(sums_to_one, gains)) or any(each.epilogue.has_bias for each in filters):
        return clipped
    # A blur that was typed in whole numbers is divided by its sum. Stretching it would change the exposure.
    if all(isinstance(each, Conv) and kernels_of(each).min() >= 0 for each in filters):
        return clipped._replace(rule="kernel", high=_possible_range(filters, clipped.high)[1])
    # Rounding errors follow the levels that are there, and a deep picture may use only the lowest.
    pixels = network.input.array
    low, high = _possible_range(filters, max(1, int((pixels[..., :-1] if clipped.opaque else pixels).max())))
    return clipped._replace(rule="spread", low=low, high=high)


def _keeps_brightness(layer: Layer) -> bool:
    if layer.types.overflow != "error" and layer.output.dtype.kind == "u":
        return True  # The layer has made its own pixels.
    if not isinstance(layer, Conv):
        return False
    factor = layer.epilogue.requantization.factor.float64.max() if layer.epilogue.requantization else 1
    gain = float(kernels_of(layer).sum(dtype=np.float64) * factor)
    stays_inside = kernels_of(layer).min() >= 0 and gain <= 1
    leaves_levels = layer.epilogue.activation.name in (LINEAR.name, "relu")
    return bool(leaves_levels and (sums_to_one(gain) or stays_inside or layer.epilogue.has_bias))


def _possible_range(filters: list[Layer], top: float) -> tuple[float, float]:
    low, high = 0.0, float(top)
    for layer in filters:
        assert isinstance(layer, Conv | Edges)
        activation = layer.description.activation
        if activation.mixes_channels or layer.description.is_quantized or layer.types.overflow != "error":
            return 0, np.inf
        if layer.padding.value is not None or any(layer.geometry.pad):
            low, high = min(low, layer.padding.value or 0), max(high, layer.padding.value or 0)
        if isinstance(layer, Edges):
            low, high = 0, edge_gain(layer) * (high - low)
        else:
            low, high = _sums_range(layer, low, high)
        with np.errstate(all="ignore"):
            low, high = (float(end) for end in activation.reach(np.array(low), np.array(high)))
    return low, high


def _sums_range(layer: Layer, low: float, high: float) -> tuple[float, float]:
    rises, falls = (float(kernels_of(layer).clip(*ends).sum(dtype=np.float64)) for ends in ((0, None), (None, 0)))
    bias = np.zeros(1) if layer.epilogue.bias is None else layer.epilogue.bias[: layer.output.data_channels]
    return rises * low + falls * high + bias.min(), rises * high + falls * low + bias.max()
