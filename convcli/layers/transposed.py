"""Transposed convolution: a convolution with its two directions exchanged.

Its `geometry` is that of the convolution that it is the adjoint of, which slides over this layer's output.
"""

from collections.abc import Iterator
from math import gcd

import numpy as np

from convcli import backends
from convcli.engine.arrays import Allocate, Array, Readable, memory_order, ordered
from convcli.engine.backend import Backend, fill, stored
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.im2col import as_rows
from convcli.layers.conv import Conv
from convcli.layers.dtypes import Types
from convcli.layers.records import Gradients, Terms
from convcli.layers.weights import exchanged
from convcli.notation import one_or_each


class Transposed(Conv):
    settings = Conv.settings | {"transposed", "output_padding"}

    def describe(self) -> str:
        extra = self.description.parsed("output_padding")
        return f"transposed, {super().describe()}" + (f", output padding {one_or_each(extra)}" if any(extra) else "")

    def for_engine(self, kernels: Array) -> Array:
        return kernels if self.per_channel else exchanged(kernels, self.groups)

    def needs(self, region: Tile) -> list[Tile]:
        touching = (axis.outputs_touching(cells) for axis, cells in zip(self.geometry, region.sides, strict=True))
        return [Tile((region.images, range(self.input.shape[1]), *(side or range(1) for side in touching)))]

    @property
    def matrix_axes(self) -> dict[str, str]:
        axes = " ".join(self._axis_names())
        return {"col": f"(n {axes}) by (filter {axes})", "col_W": f"(filter {axes}) by c"}

    def col(self, x: Readable, allocate: Allocate) -> Array:
        """The stamps, whose col2im is the sums."""
        blocks = self._blocks(self.types.sums)
        rows = as_rows(stored(self.seen(x), allocate, blocks.dtype))
        rows = rows.reshape(len(rows), self.groups, -1)
        stamps = allocate((len(rows), self.groups, blocks.shape[2]), blocks.dtype)
        np.matmul(rows.swapaxes(0, 1), blocks, out=stamps.swapaxes(0, 1))
        return stamps.reshape(len(rows), -1)

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        """The inputs whose stamps cover the cell, each with the weight that it lays there."""
        filters = self.engine_filters(self._exact_types())
        group, own = divmod(cell.channels[0], filters.weights.shape[1])
        channels = range(group * filters.per_group, (group + 1) * filters.per_group)
        needed, inputs, taps = self.needs(cell)[0].with_channels(channels), [], []
        for axis, (place,) in zip(self.geometry, cell.sides, strict=True):
            inputs.append(
                [each for each in axis.outputs_touching(range(place, place + 1)) if place in axis.window(each)]
            )
            taps.append([axis.window(each).index(place) for each in inputs[-1]])
        values, weights = self.seen(xs[0])[needed.slices][0], filters.weights[needed.slices[1], own]
        for index, held in enumerate(needed.sides):
            values = values.take([each - held.start for each in inputs[index]], index + 1)
            weights = weights.take(taps[index], index + 1)
        values = values.astype(weights.dtype)
        return Terms(values, [f"channel {channel}" for channel in channels], weights, tuple(inputs))

    def _path(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend:
        return backends.transposed(source.x, filters, self.geometry, region)

    def _path_in_pairs(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
        return backends.transposed_in_pairs(source.x, filters, self.geometry, region)

    def _weights_of_one_sum(self) -> Iterator[Array]:
        """With a stride, only every few cells of the stamps meet."""
        steps = [axis.stride // gcd(axis.stride, axis.dilation) for axis in self.geometry]
        for starts in np.ndindex(*map(min, steps, self.geometry.size, strict=False)):
            yield self.kernels[:, :, *(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
        yield np.zeros((len(self.kernels), 1))  # where no stamp falls

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        x, source, filters = self.seen(xs[0]), PaddedInput(dsums, self.geometry, types.work), self.engine_filters(types)
        dx, whole = ordered(x.shape, types.result, memory_order(x), allocate), Tile.whole(x.shape)
        fill(dx, whole, backends.forward(source, filters, whole))
        dW = backends.weights_gradient(source, x, filters)
        return Gradients([dx], self._as_given(dW if self.per_channel else exchanged(dW, self.groups)))
