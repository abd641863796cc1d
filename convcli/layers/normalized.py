"""Normalised convolution: filtering data in which some cells count less than others, or not at all.

Each cell has a *certainty* from 0 to 1. It is 0 for a missing cell, and for a colour it is the pixel's alpha. Then

    average = blur(values * certainty) / blur(certainty)

is the average of what is known. A blur gives just that. Any other kernel has no such formula, so the cells that are not
known are filled in with that average first.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, LazyArray, Readable, Scratch, by_tile, memory_order
from convcli.engine.backend import Backend
from convcli.engine.tiles import Index, Tile
from convcli.errors import ConvError, setting
from convcli.layers import kernels, sliding
from convcli.layers.activations import LINEAR
from convcli.layers.conv import Conv, kernels_of
from convcli.layers.dtypes import FLOAT64, Types, precision
from convcli.layers.layer import Layer, Step, in_float64
from convcli.layers.named import PerAxis
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.settings import Description


class Certainty(NamedTuple):
    """What makes a cell count less."""

    has_missing: bool
    """Whether NaN marks a missing cell."""
    opaque: float = 0
    """If the last channel is alpha that weights the colours, the value that means opaque. Otherwise 0."""

    def of(self, values: Array) -> Array:
        """Return the certainty of each value in a block of floats. With alpha, the block has all channels."""
        certainty = np.ones_like(values)
        if self.opaque:
            certainty[:, :-1] = np.nan_to_num(values[:, -1:]) / self.opaque
        certainty[np.isnan(values)] = 0
        return certainty

    def is_zero(self, values: Array) -> Array:
        """Mark the values in a block that do not count at all."""
        unknown = np.isnan(values) if self.has_missing else np.zeros_like(values, bool)
        if self.opaque:
            is_hidden = values[:, -1] == 0
            for channel in range(values.shape[1] - 1):
                unknown[:, channel] |= is_hidden
        return unknown

    def times(self, values: Array) -> Array:
        """Multiply a block of floats by their certainty, in place."""
        if self.has_missing:
            np.copyto(values, 0, where=np.isnan(values))
        if self.opaque:
            cover = values[:, -1] / self.opaque
            for channel in range(values.shape[1] - 1):
                values[:, channel] *= cover
        return values

    def lazily(self, function: Callable[[Array], Array], x: Readable, dtype: np.dtype) -> LazyArray:
        """Return the array that `of` or `times` makes of `x`."""

        def read(index: Index) -> Array:
            if not self.opaque:
                return function(x[index].astype(dtype))
            return function(x[index[0], slice(0, x.shape[1]), *index[2:]].astype(dtype))[:, index[1]]

        return LazyArray(x.shape, dtype, memory_order(x), read)


class UncertainCells(Step):
    """A step that treats missing cells or alpha in a special way. It has no backward pass."""

    certainty: Certainty

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        if self.certainty.opaque:
            remedy = f"Add {setting('alpha', 'channel')} to treat alpha as an ordinary channel."
            raise ConvError("the picture has an alpha channel (transparency), which has no gradient", remedy)
        raise ConvError(
            "the input has missing cells, which have no gradient",
            "Fill in the missing cells first, with a separate command.",
        )


class Normalize(UncertainCells):
    """For a blur: divide the sums by the share of the weights that fell on known cells.

    An unsharp mask is the picture minus a blur, and only that blur is normalised.
    """

    def __init__(self, certainty: Certainty, blur_at_centre: float | None = None) -> None:
        self.certainty = certainty
        self.blur_at_centre = blur_at_centre
        """For an unsharp mask, the weight of its blur at the centre, as a multiple of the sum of the other weights."""
        if certainty.opaque:
            self.input_words = "colour times alpha"
            self.sums_words = "divided by the window's alpha"
        else:
            self.input_words = "0 for each missing cell"
            self.sums_words = "divided by the share of the weights on cells that are not missing"
        if blur_at_centre is not None:
            self.sums_words = f"with its blurred part {self.sums_words}"

    @classmethod
    def for_unsharp_mask(cls, layer: Layer, certainty: Certainty) -> Self | None:
        """Make the step for a layer whose kernel is named unsharp. Return None for any other layer."""
        name = layer.description.kernel_name
        kernel = kernels.parse(name) if name and layer.parameters.is_per_channel else None
        if kernel is None or kernel.picture_weight is None:
            return None
        weights = kernels_of(layer)
        centre = weights[_centre_of(weights)]
        others = weights.sum() - centre
        return cls(certainty, float((centre - kernel.picture_weight) / others)) if others else None

    def before(self, layer: Layer, x: Readable) -> Readable:
        return self.certainty.lazily(self.certainty.times, x, layer.types.work)

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        (x,) = xs
        has_missing, opaque = self.certainty
        blur, picture_weight = self._split(layer)
        gain = 1.0 if layer.reduction.is_average else float(kernels_of(blur).sum(dtype=FLOAT64))
        values = blur.backend([self.before(layer, x)], region)
        certainties = self._blurred_certainty(blur, x, region) if has_missing else None
        colours = slice(-1 if opaque else None)

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            used = certainties.compute(tile, scratch, None)[:, colours] / gain if certainties else None
            sums = values.compute(tile, scratch, target)
            if opaque:
                sums[:, -1] /= gain
            if used is None:  # The blurred certainty is the blurred alpha, which is there already.
                used = sums[:, -1:] / opaque
            _divide(sums[:, colours], used, unknown=0 if opaque else np.nan)
            if picture_weight:
                blurred = sums[:, colours]
                centres = sliding.padded(layer, x).read(sliding.centre_cells(layer.geometry, tile))[:, colours]
                if opaque:
                    np.copyto(blurred, gain * centres, where=used <= 0)
                blurred += picture_weight * np.where(np.isnan(centres), blurred / gain, centres)
            return sums

        return values.with_compute(compute)._replace(worker_bytes=2 * values.worker_bytes)

    def _split(self, layer: Layer) -> tuple[Layer, float]:
        """Return the layer that does the blur, and the weight with which the picture itself is added to it."""
        if self.blur_at_centre is None:
            return layer, 0
        weights = kernels_of(layer)
        centre = _centre_of(weights)
        blur = weights.copy()
        blur[centre] = self.blur_at_centre * (weights.sum() - weights[centre])
        return layer.replace(parameters=layer.parameters._replace(kernels=blur)), float(weights[centre] - blur[centre])

    def _blurred_certainty(self, blur: Layer, x: Readable, region: Tile) -> Backend:
        """Constant padding is known. With alpha, it is as opaque as its value says."""
        opaque = self.certainty.opaque
        if blur.padding.mode == "zeros":
            value = (blur.padding.value or 0) / opaque if opaque else 1
            blur = blur.replace(padding=blur.padding._replace(value=value))
        return blur.backend([self.certainty.lazily(self.certainty.of, x, blur.types.work)], region)


class FillIn(UncertainCells):
    """Replace each cell that is not known by a Gaussian average of the cells within the window's reach of it."""

    def __init__(self, layer: Layer, certainty: Certainty) -> None:
        self.certainty = certainty
        unknown = "hidden colours" if certainty.opaque else "missing cells"
        self.input_words = f"{unknown} filled in from their neighbours"
        reaches = [axis.span // 2 for axis in layer.geometry]
        # A Gaussian reaches four sigmas. The sigma of an axis that has no reach does not matter.
        sigmas = PerAxis(max(reach, 1) / 4 for reach in reaches)
        weights = kernels.gaussian(sigmas, PerAxis(2 * reach + 1 for reach in reaches)).weights(len(reaches))
        # If the window wraps around, the cells within its reach include those at the opposite edge.
        pad_mode = "wrap" if layer.padding.mode == "wrap" else "edge"
        description = Description("conv", kernel=weights, pad="same", pad_mode=pad_mode)
        average = Conv(description, [ArrayInfo(layer.input.shape, precision(layer.input.dtype))])
        activation = LINEAR._replace(whole_channels=bool(certainty.opaque))
        self.average = average.replace(
            steps=(Normalize(certainty),), epilogue=average.epilogue._replace(activation=activation)
        )

    def before(self, layer: Layer, x: Readable) -> Readable:
        average = in_float64(self.average, np.asarray, np.asarray) if x.dtype == FLOAT64 else self.average

        def filled(tile: Tile) -> Array:
            pixels = tile.with_channels(range(x.shape[1])) if self.certainty.opaque else tile
            values = x[pixels.slices]
            is_unknown = self.certainty.is_zero(values)
            if is_unknown.any():
                estimates = average.sums([x], pixels)
                if values.dtype.kind != "f":
                    np.rint(estimates, out=estimates)
                values = values.copy(order="K")
                np.copyto(values, estimates, casting="unsafe", where=is_unknown)
            return values[tile.within(pixels)]

        return by_tile(x.shape, x.dtype, memory_order(x), filled)

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return self.average.needs(layer.needs(region)[0])


def is_blur(layer: Layer) -> bool:
    """Whether each output is a weighted average of one channel, perhaps times a factor."""
    if layer.reduction.operation != "dot" or not layer.parameters.is_per_channel:
        return layer.reduction.is_average
    weights = kernels_of(layer)
    return bool(weights.min() >= 0 and weights.any())


def _divide(sums: Array, used: Array, unknown: float) -> None:
    """Divide in place. Where no weight was used, the result is `unknown`."""
    factors = np.divide(1, used, out=np.full_like(used, unknown), where=used > 0)
    if factors.shape == sums.shape:
        sums *= factors
        return
    for channel in range(sums.shape[1]):  # With few interleaved channels, this is faster than broadcasting.
        sums[:, channel] *= factors[:, 0]


def _centre_of(weights: Array) -> tuple[int, ...]:
    return tuple(side // 2 for side in weights.shape)
