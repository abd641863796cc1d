"""A dense layer: a convolution whose window has no axes, so that `col` is the input itself."""

from math import prod

import numpy as np

from convcli.costs import Costs
from convcli.engine.arrays import Allocate, Array, LazyArray, Readable
from convcli.engine.tiles import Index, Tile, interleaved, planar
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.conv import WEIGHT_SETTINGS, Conv
from convcli.layers.description import Description
from convcli.layers.dtypes import Types, real_array
from convcli.layers.layer import Layer
from convcli.layers.quantizing import QUANTIZING
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.weights import Weights, read_weights, spelled
from convcli.notation import counted, times


class Dense(Conv):
    settings = Layer.settings | WEIGHT_SETTINGS | QUANTIZING | {"units", "flattens"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        images, channels, *self._sides = inputs[0].shape
        self._maps = Tile.whole(inputs[0].shape)
        self._order = (interleaved if inputs[0].channels_last else planar)(len(self._maps))
        if prod(self._sides) > 1 and not description.flattens:
            maps = f"{counted(channels, 'map')} of {times(self._sides)}"
            message = f"a dense layer takes a row of values, and its input is {maps}"
            raise MisfitError(message, "Put a flatten layer before it.")
        super().__init__(description, [inputs[0]._replace(shape=(images, channels * prod(self._sides)))])
        self.output = self.output._replace(has_assumed_order=False)

    @property
    def costs(self) -> Costs:
        return super().costs._replace(kind="dense")

    def describe(self) -> str:
        what = f"{counted(self.filters, 'unit')} over {counted(self.input.shape[1], 'value')}"
        return ", ".join([what, f"weights as {spelled(self.weights.axes)}", *self.after_sums()])

    def visible(self, x: Readable) -> Readable:
        """As rows, in the layout's order. Global pooling leaves axes of size 1, and a model may leave out a flatten."""

        def rows(index: Index) -> Array:
            maps = x[index[0], *self._maps.slices[1:]].transpose(self._order)
            return maps.reshape(len(maps), -1)[:, index[1]]

        return LazyArray(self.input.shape, x.dtype, (0, 1), rows) if self._sides else x

    def needs(self, region: Tile) -> list[Tile]:
        return [Tile((region.images, *self._maps[1:]))]

    def _seen_needs(self, tile: Tile) -> Tile:
        return Tile((tile.images, range(self.input.shape[1])))

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        found = super().gradients(xs, dsums, types, allocate)
        own = found.inputs[0].reshape([xs[0].shape[axis] for axis in self._order])
        return found._replace(inputs=[own.transpose(np.argsort(self._order).tolist())])

    def _bind_window(self, size: Shape) -> WindowGeometry:
        return WindowGeometry()

    def _given_weights(self) -> Weights:
        given, units = self.description, self.description.parsed("units")
        if given.kernel is None:
            if units is None:
                raise ConvError("there are no weights", f"Give {setting('units')}, or {setting('kernel')}.")
            return self._made_weights((), units, None)
        kernel = real_array(given.kernel, "the kernel")
        if kernel.ndim not in (1, 2):
            raise ConvError(f"a dense layer's weights are a matrix, and these have shape {kernel.shape}")
        weights = read_weights(kernel, given, self.input)
        if self.input.has_assumed_order and weights.axes == "oi":
            choices = f"{setting('layout', 'nchw')} (PyTorch) or {setting('layout', 'nhwc')} (TFLite)"
            raise ConvError(
                "these weights may expect maps that were flattened channels first", f"Say which with {choices}."
            )
        if units not in (None, len(weights.standard)):
            raise ConvError(f"{setting('units', units)}, but the weights have {len(weights.standard)}", "Leave it out.")
        return weights
