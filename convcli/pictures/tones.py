"""Tone mapping: how a network's results, which may have any range, become the levels of a picture's pixels."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import srgb
from convcli.engine.arrays import Array, Readable, extent, memory_order, type_extent
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.errors import setting
from convcli.files.writing import PictureStyle
from convcli.layers.activations import LINEAR
from convcli.layers.alpha import opaque_level, sums_to_one
from convcli.layers.conv import kernels_of
from convcli.layers.edges import edge_gain
from convcli.layers.layer import Layer
from convcli.network.network import Network

_ROUNDING_ERROR = 1e-6  # as a fraction of the largest possible result
_MASKED_CELLS = 2**20


class ToneMapping(NamedTuple):
    """A mapping from results to pixel levels: `low` becomes the lowest level of `dtype`, and `high` the highest.

    The `rule` says where that range comes from:

    - `exact`: there is no mapping, and the values are stored as they are.
    - `clip`: it is the range of the input's levels. Values outside it are clamped.
    - `abs`: as `clip`, but for the absolute values.
    - `kernel`: it is the range that the kernels could give for any picture.
    - `stretch`: it is the result's actual range.
    - `each`: every feature map is stretched over its own actual range.
    - `spread`: as `stretch`, but with 0 at mid-grey if the result can be negative.

    The last three need the whole result, so call `fitted` before using them. Until then, the `low` and `high` of
    `spread` hold the possible range, if that is known.
    """

    rule: str
    dtype: np.dtype
    low: float = 0
    high: float = 0
    opaque: float = 0
    """If the last channel is alpha, the value that means opaque. Otherwise 0."""
    map_ranges: Array | None = None
    """For `each`, once it is fitted: the low and the high of every map, with shape (2, images, channels)."""
    is_linear_light: bool = False
    """Whether the results are linear light, which gets the sRGB curve back."""
    no_data: float | None = None
    """The value that stands for NaN, if the output declares one. No other pixel may have it."""

    @property
    def applies_srgb_curve(self) -> bool:
        """A result with a sign is not an amount of light, so it gets no curve."""
        return self.is_linear_light and self.rule not in ("exact", "each") and self.low >= 0

    @property
    def needs_result(self) -> bool:
        return self.rule in ("stretch", "each", "spread")

    def maps_about_zero(self) -> Array | None:
        """For `each`, once it is fitted, give a mask of the maps that are about 0, with shape (images, channels)."""
        if self.map_ranges is None:
            return None
        low, high = self.map_ranges
        return (low == high) & negligible(np.abs(self.map_ranges).max(axis=0))

    def fitted(self, result: Readable) -> ToneMapping:
        """Return the tone with its range measured from the whole result, if its rule needs that."""
        if not self.needs_result:
            return self
        images, channels, *sides = Tile.whole(result.shape).slices
        if self.rule == "each":
            return self._replace(map_ranges=_range_of_each_map(result[images, channels, *sides]))
        colours = slice(0, channels.stop - 1 if self.opaque else channels.stop)
        low, high = extent(result[images, colours, *sides])
        if self.rule == "spread":
            return self._fit_spread(low, high)
        return self._replace(low=low, high=high)

    def levels(self, values: Array, tile: Tile) -> Array:
        """Map a tile of results to levels that are clamped but not rounded. Without `no_data`, NaN becomes 0.

        `values` may be overwritten.
        """
        bottom, top = type_extent(self.dtype)
        needs_float64 = self.rule in ("stretch", "each") or self.dtype.itemsize > 2 or values.itemsize == 8
        values = values.astype(np.float64 if needs_float64 else np.float32, copy=False)
        alpha = values[:, -1] * (top / self.opaque) if self.opaque else None
        if self.rule == "abs":
            np.abs(values, out=values)
        if self.map_ranges is not None:
            images, channels = tile.slices[:2]
            new_axes = [np.newaxis] * len(tile.sides)
            low, high = self.map_ranges[:, images, channels, *new_axes]
            values -= low
            values *= np.divide(top, high - low, out=np.zeros(low.shape), where=high > low)
        elif (self.low, self.high) != (bottom, top):
            if self.low:
                values -= self.low
            values *= top / (self.high - self.low) if self.high > self.low else 0
        if self.applies_srgb_curve:
            values = top * srgb.from_linear(values.clip(0, top, out=values) / top)
        if alpha is not None:
            values[:, -1] = alpha
        if self.no_data is None and np.isnan(values.min()):  # The minimum is NaN if any value is.
            np.nan_to_num(values, copy=False)
        return values.clip(bottom, top, out=values)

    def pixels(self, values: Array, tile: Tile) -> Array:
        """Map a tile of results to rounded levels. This method can serve as a `TileTransform`."""
        are_pixels = self.rule == "clip" and values.dtype == self.dtype and self.high == np.iinfo(self.dtype).max
        if self.rule != "exact" and not are_pixels:
            values = self.levels(values, tile)
            np.rint(values, out=values)
        return values if self.no_data is None else self._with_no_data(values, self.no_data)

    def __str__(self) -> str:
        """Describe the mapping, for the summary."""
        if self.rule == "exact":
            return (
                f"the exact {self.dtype} values (for ordinary pixels, add {setting('range', 'clip')}, abs or stretch)"
            )
        bottom, top = type_extent(self.dtype)
        levels = f"{bottom}..{top}"
        source = f"{self.low:.6g}..{self.high:.6g}"
        text = {
            "clip": f"rounded and clamped to {source}",
            "abs": f"absolute values, clamped to {source}",
            "kernel": f"the kernel's possible range {source} mapped to {levels}",
            "stretch": f"the result's range {source} stretched to {levels}",
            "spread": f"{source} stretched to {levels}",
            "each": f"the range of each feature map stretched to {levels}",
        }[self.rule]
        if self.rule == "spread" and self.low < 0:
            text += ", with 0 at mid-grey"
        if self.rule in ("clip", "abs") and source != levels:
            text += f", then scaled to {levels}"
        if self.applies_srgb_curve:
            text += ", with the sRGB curve"
        return f"{text} ({setting('range')} changes this)"

    def _fit_spread(self, low: float, high: float) -> ToneMapping:
        """Fit the `spread` rule to a result whose values lie in low..high."""
        knows_possible_range = self.high > self.low
        if knows_possible_range and high - low <= _ROUNDING_ERROR * max(-self.low, self.high):
            return self._replace(rule="kernel")  # A blank result stays blank: its rounding errors are not stretched.
        if min(low, self.low) < 0:
            magnitude = max(-low, high) or 1
            return self._replace(low=-magnitude, high=magnitude)
        return self._replace(low=low, high=high)

    def _with_no_data(self, values: Array, no_data: float) -> Array:
        """Write the no-data value in place of NaN, and move any other pixel that has that value by one step."""
        if self.dtype.kind == "f":
            neighbour = np.nextafter(self.dtype.type(no_data), self.dtype.type(0 if no_data else 1))
        else:
            neighbour = no_data - 1 if no_data == type_extent(self.dtype)[1] else no_data + 1
        # The pixels get their own type first, because a float cannot hold every integer of 64 bits.
        with np.errstate(invalid="ignore"):
            pixels = values.astype(self.dtype)
        colours = slice(-1 if self.opaque else None)
        pixels[:, colours][pixels[:, colours] == no_data] = neighbour
        pixels[:, colours][np.isnan(values[:, colours])] = no_data
        return pixels


def choose_tone(network: Network, style: PictureStyle, max_bits: int) -> ToneMapping:
    """Choose how the network's output becomes pixels, in a format that holds up to `max_bits` per sample."""
    input_dtype = network.input.array.dtype.newbyteorder("=")
    is_8_or_16_bit = input_dtype.kind == "u" and input_dtype.itemsize <= 2
    white = int(np.iinfo(input_dtype).max) if is_8_or_16_bit else 255
    writes_16_bits = style.bits == 16 or (white > 255 and max_bits >= 16)
    pixel_dtype = np.dtype(np.uint16 if writes_16_bits else np.uint8)
    opaque = opaque_level(network.output)
    clipped = ToneMapping("clip", pixel_dtype, 0, white, opaque)
    exact = ToneMapping("exact", network.output.dtype, opaque=opaque)
    if style.range == "exact":
        return exact
    if style.range != "auto":
        return clipped._replace(rule=style.range)

    # Pooling changes neither the brightness nor the range, so only the other layers matter.
    filters = [layer for layer in network.layers if not layer.reduction.is_pooling]
    input_has_levels = (
        input_dtype.kind != "f" and not network.input.scaling and (is_8_or_16_bit or network.input.is_picture)
    )
    filters_pixels = input_has_levels and _is_chain_of_picture_filters(network)
    filters_ordinary_pixels = filters_pixels and is_8_or_16_bit
    if style.is_editor and filters_ordinary_pixels:
        return _editor_tone(network, filters, clipped)

    keeps_brightness = filters_pixels and all(map(_keeps_brightness, filters))
    if max_bits > 16:
        type_is_chosen = any(layer.description.dtype is not None for layer in network.layers)
        if not keeps_brightness or type_is_chosen or network.output.dtype == input_dtype:
            return exact
        return ToneMapping("clip", input_dtype, *type_extent(input_dtype), opaque)
    if not filters_ordinary_pixels:
        centres_zero = style.is_editor and not all(map(_keeps_brightness, filters))
        return ToneMapping("spread" if centres_zero else "stretch", pixel_dtype, opaque=opaque)
    if keeps_brightness:
        return clipped
    low, high = _possible_range(filters, white)
    return ToneMapping("kernel" if np.isfinite(high - low) else "stretch", pixel_dtype, low, high, opaque)


def filters_each_channel(layer: Layer) -> bool:
    """Whether each output channel means what that input channel did, such as red, and is not a feature map."""
    return layer.reduction.is_pooling or _is_edge_strength(layer) or layer.parameters.is_per_channel


def _is_convolution(layer: Layer) -> bool:
    return layer.reduction.operation == "dot"


def _is_edge_strength(layer: Layer) -> bool:
    return layer.reduction.operation == "hypot"


def _is_chain_of_picture_filters(network: Network) -> bool:
    """Whether each layer reads the layer before it, filters each channel on its own, and is not transposed."""
    return all(
        layer.description.from_ is None and not layer.description.transposed and filters_each_channel(layer)
        for layer in network.layers
    )


def _editor_tone(network: Network, filters: list[Layer], clipped: ToneMapping) -> ToneMapping:
    """Choose the tone that a picture editor's user expects. It depends on the gain of all the kernels together."""
    gains = [float(kernels_of(layer).sum(dtype=np.float64)) if _is_convolution(layer) else 0 for layer in filters]
    has_bias = any(layer.epilogue.has_bias for layer in filters)
    if sums_to_one(prod(gains)) or all(map(sums_to_one, gains)) or has_bias:
        return clipped

    # A blur that was typed as integers is divided by its sum. Stretching it would change the exposure.
    if all(_is_convolution(layer) and kernels_of(layer).min() >= 0 for layer in filters):
        _, high = _possible_range(filters, clipped.high)
        return clipped._replace(rule="kernel", high=high)

    # Rounding errors grow with the levels that the picture really has, and a 16-bit one may use only the lowest.
    pixels = network.input.array
    colours = pixels[..., :-1] if clipped.opaque else pixels
    low, high = _possible_range(filters, white=max(1, int(colours.max())))
    return clipped._replace(rule="spread", low=low, high=high)


def _keeps_brightness(layer: Layer) -> bool:
    """Whether a layer's results are still on the scale of its input's levels, so that clamping them is enough."""
    if layer.types.overflow != "error" and layer.output.dtype.kind == "u":
        return True  # The layer has already made pixels of its results.
    if not _is_convolution(layer):
        return False
    epilogue = layer.epilogue
    kernels = kernels_of(layer)
    factor = epilogue.requantization.factor.float64.max() if epilogue.requantization else 1
    gain = float(kernels.sum(dtype=np.float64) * factor)
    stays_in_range = kernels.min() >= 0 and gain <= 1
    activation_keeps_levels = epilogue.activation.name in (LINEAR.name, "relu")
    return bool(activation_keeps_levels and (sums_to_one(gain) or stays_in_range or epilogue.has_bias))


def _possible_range(filters: list[Layer], white: float) -> tuple[float, float]:
    """Bound what these layers could make of any picture with levels in 0..white. It is infinite if it is not known."""
    low = 0.0
    high = float(white)
    for layer in filters:
        assert _is_convolution(layer) or _is_edge_strength(layer)
        activation = layer.description.activation
        if activation.mixes_channels or layer.description.is_quantized or layer.types.overflow != "error":
            return 0, np.inf
        if layer.padding.value is not None or any(layer.geometry.pad):
            pad_value = layer.padding.value or 0
            low = min(low, pad_value)
            high = max(high, pad_value)
        if _is_edge_strength(layer):
            high = edge_gain(layer) * (high - low)
            low = 0
        else:
            low, high = _range_of_sums(layer, low, high)
        with np.errstate(all="ignore"):
            low, high = map(float, activation.reach(np.array(low), np.array(high)))
    return low, high


def _range_of_sums(layer: Layer, low: float, high: float) -> tuple[float, float]:
    """Bound a convolution's sums, with their bias, for inputs in low..high."""
    kernels = kernels_of(layer)
    positive = float(kernels.clip(0, None).sum(dtype=np.float64))
    negative = float(kernels.clip(None, 0).sum(dtype=np.float64))
    bias = np.zeros(1) if layer.epilogue.bias is None else layer.epilogue.bias[: layer.output.data_channels]
    return positive * low + negative * high + bias.min(), positive * high + negative * low + bias.max()


def _range_of_each_map(maps: Array) -> Array:
    """Return the smallest and the largest finite value of every map, with shape (2, images, channels)."""
    spatial_axes = tuple(range(2, maps.ndim))
    overall_low, overall_high = extent(maps)
    lows = np.full(maps.shape[:2], overall_high, maps.dtype)
    highs = np.full(maps.shape[:2], overall_low, maps.dtype)
    has_values = np.zeros(maps.shape[:2], bool)
    # The maps may be larger than memory, so the mask is made for one tile at a time.
    for tile in Tiling(Tile.whole(maps.shape), tile_shape(maps.shape, _MASKED_CELLS, memory_order(maps))):
        values = maps[tile.slices]
        finite = np.isfinite(values)
        planes = tile.slices[:2]
        lows[planes] = np.minimum(lows[planes], values.min(spatial_axes, where=finite, initial=overall_high))
        highs[planes] = np.maximum(highs[planes], values.max(spatial_axes, where=finite, initial=overall_low))
        has_values[planes] |= finite.any(spatial_axes)
    ranges = np.array([lows, highs], float)
    ranges[:, ~has_values] = np.nan
    # A map that hardly varies, such as that of a dead filter, is not stretched: that would make it look alive.
    return np.where(negligible(ranges[1] - ranges[0]), ranges[0], ranges)


def negligible(sizes: Array) -> Array:
    """Tell which sizes are about 0: tiny in themselves, and also tiny beside the largest of them."""
    return sizes <= min(1e-4, 1e-5 * np.nanmax(sizes, initial=0))
