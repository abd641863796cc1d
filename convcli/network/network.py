"""A graph whose layers are bound to an input, with the loops that run it forward and backward."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy as shallow_copy
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from convcli.costs import Costs
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    by_tile,
    empty_in_order,
    in_memory,
    memory_order,
    order_like,
    placed,
)
from convcli.engine.backend import TileTransform, copy, stored
from convcli.engine.rounding import TileStatistics
from convcli.engine.tiles import Tile, interleaved
from convcli.errors import ConvError
from convcli.geometry import Shape, ceil_div
from convcli.layers.dtypes import FLOAT64, magnitude, real_array
from convcli.layers.kernels import fitted_to_input
from convcli.layers.kinds import layer_class_of
from convcli.layers.layer import Layer, backward, forward, wanted_dtype
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layers.settings import Description
from convcli.layout import Layout, is_channels_last, layout_name
from convcli.network.graph import Graph
from convcli.network.inputs import Input

_LAZY_BLOCK = 16
_RANKS_OF_MAPS = range(2, 6)


class Forward(NamedTuple):
    """What a forward pass leaves behind."""

    tensors: list[Readable]
    """Every tensor, by its number. One that was not kept is computed again where it is read."""
    backends: dict[int, str]
    """The name of the backend that computed each layer."""
    seen: dict[int, list[TileStatistics]]
    """What each layer's tiles showed of accumulators and overflow."""


class Backward(NamedTuple):
    tensors: list[Readable]
    """The gradient of every tensor, by its number."""
    layers: list[Gradients]


class Network:
    """Making one checks everything and computes nothing. `Run` is the usual way to compute it.

    A tensor with 2 to 5 axes is held as (N, C, ...), whatever the user's layout. Any other is held as it is.
    """

    program: Callable[[Array], dict[int, str] | None] | None = None
    """If the network has been planned, this fills the output natively and names each layer's backend, or gives up."""

    def __init__(
        self,
        input: Input,
        layout: Layout,
        descriptions: Sequence[Description],
        numbered: bool = False,
        like: Network | None = None,
        further_inputs: Mapping[str, Array] | None = None,
        outputs: Sequence[int | str] = (),
    ) -> None:
        """Layers that would come out the same as in the network `like` are taken from it.

        The first input is named x. `further_inputs` are in the same layout, and layers read them by their names.
        """
        if input.magnitude is None:
            input = input._replace(magnitude=magnitude(input.array))
        self.input = input
        self.layout = layout
        self.layout_reason = ""
        self.descriptions = descriptions
        self.numbered = numbered
        further_inputs = further_inputs or {}
        self.graph = Graph(descriptions, ["x", *further_inputs], outputs, numbered)
        self.sources = self.graph.sources

        wants_float64 = any(description.dtype and wanted_dtype(description) == FLOAT64 for description in descriptions)
        self.x = input.view(layout, FLOAT64 if wants_float64 else None)
        self._further_inputs = [self._to_engine(array) for array in further_inputs.values()]
        infos = {0: self._input_info()}
        for number, array in zip(self.graph.inputs[1:], self._further_inputs, strict=True):
            infos[number] = ArrayInfo(array.shape, array.dtype, magnitude(array), layout.channels_last)
        self.layers: list[Layer] = []
        for number, sources in enumerate(self.sources, 1):
            with self.graph.about(number):
                self.layers.append(self._bind(number, [infos[source] for source in sources], like))
            infos[number] = self.layers[-1].output
        self.infos = [infos[number] for number in range(len(infos))]
        """The shape and type of every tensor, by its number."""
        self.output = self.infos[self.graph.last]
        """That of the last layer's output."""
        self.output_layout = self._output_layout()

    @property
    def input_shape(self) -> Shape:
        return self.layout.to_user_axes(self.x.shape)

    @property
    def output_shape(self) -> Shape:
        return self.output_layout.to_user_axes(self.output.shape)

    @property
    def costs(self) -> list[Costs]:
        return [
            layer.costs._replace(sources=sources, name=layer.description.name)
            for layer, sources in zip(self.layers, self.sources, strict=True)
        ]

    @property
    def inputs(self) -> dict[int, Readable]:
        """The values of every input, by its number."""
        return dict(zip(self.graph.inputs, [self.x, *self._further_inputs], strict=True))

    def on(self, array: Array, kernel: Array | None = None, bias: Array | None = None) -> Self:
        """The same network on another first input. A lone layer may get other weights too.

        The arrays must be ones that would bind in the same way.
        """
        twin = shallow_copy(self)
        twin.program = None
        twin.input = self.input._replace(array=array)
        twin.x = twin.input.view(self.layout)
        if kernel is not None:
            layer = self.layers[0].with_weights(kernel)
            layer.description = layer.description.replace(kernel=kernel, bias=bias)
            if bias is not None and layer.epilogue.bias is not None:
                layer.epilogue = layer.epilogue._replace(bias=np.broadcast_to(bias.ravel(), layer.output.shape[1]))
            twin.layers, twin.descriptions = [layer], [layer.description]
        return twin

    def forward(
        self,
        out: Array,
        allocate: Allocate = in_memory,
        keep: bool = False,
        then: TileTransform | None = None,
    ) -> Forward:
        """Fill `out` with the last layer's output, or with what `then` makes of it.

        The graph's outputs are kept in the result's `tensors`, and so is every other tensor if `keep`.
        """
        done, last = Forward(self.lazily(), {}, {}), self.graph.last

        def compute(number: int, xs: list[Readable]) -> Readable:
            seen = done.seen.setdefault(number, [])
            region = Tile.whole(self.infos[number].shape)
            target = out if number == last else self._empty(number, region, allocate)
            transform = then if number == last else None
            done.backends[number] = forward(self.layers[number - 1], xs, target, region, transform, seen)
            if transform is None and (keep or number == last or number in self.graph.outputs):
                done.tensors[number] = target
            return target

        if not self.layers:
            copy(self.x, out, then)
        self.graph.sweep(range(1, last + 1), self.inputs, compute, wanted=())
        return done

    def results(self, allocate: Allocate = in_memory) -> dict[str, Array]:
        """Compute each of the graph's outputs, in the input's layout and under its name."""
        last = self._empty(self.graph.last, Tile.whole(self.output.shape), allocate)
        tensors = self.forward(last, allocate).tensors
        return {self.graph.names[number]: self._from_engine(stored(tensors[number])) for number in self.graph.outputs}

    def backward(self, tensors: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Backward:
        """`dout` is the gradient of the last layer's output, and `tensors` are those of the forward pass."""
        gradients: dict[int, Readable] = {self.graph.last: dout}
        of_layers = []
        for number in range(self.graph.last, 0, -1):
            sources = self.sources[number - 1]
            upstream = gradients.setdefault(number, self._zeros(number))
            with self.graph.about(number):
                of_layer = backward(
                    self.layers[number - 1], [tensors[source] for source in sources], upstream, allocate
                )
            of_layers.append(of_layer)
            for source, dx in zip(sources, of_layer.inputs, strict=True):
                gradients[source] = _added(gradients[source], dx, allocate) if source in gradients else dx
        of_tensors = [
            gradients[number] if number in gradients else self._zeros(number) for number in range(len(tensors))
        ]
        return Backward(of_tensors, of_layers[::-1])

    def lazily(self) -> list[Readable]:
        """Every tensor, as an array of which only the parts that are read get computed."""
        part = lru_cache(8 * len(self.layers))(self.part)
        outputs = [
            by_tile(info.shape, info.dtype, self._memory_order(info), partial(self._read_through_blocks, number, part))
            for number, info in enumerate(self.infos[1 : self.graph.last + 1], 1)
        ]
        return [self.x, *outputs, *self._further_inputs]

    def part(self, number: int, region: Tile) -> Array:
        """Compute a region of one layer's output. The region must have all the channels."""
        regions = self.regions(number, region)

        def compute(number: int, xs: list[Readable]) -> Readable:
            out = self._empty(number, regions[number], in_memory)
            forward(self.layers[number - 1], xs, out, regions[number])
            return placed(out, regions[number], self.infos[number].shape)

        (tensor,) = self.graph.sweep(list(regions), self.inputs, compute, wanted=[number])
        return tensor[region.slices]

    def regions(self, last: int, region: Tile) -> dict[int, Tile]:
        """The part of each layer's output that `region` of layer `last` depends on, in the layers' order."""
        needed = {last: region}
        for number in range(last, 0, -1):
            if number in needed:
                tiles = self.layers[number - 1].needs(needed[number])
                for source, tile in zip(self.sources[number - 1], tiles, strict=True):
                    needed[source] = needed.get(source, tile).joined(tile)
        return {number: needed[number] for number in sorted(needed) if number not in self.graph.inputs}

    def upstream(self, dout: ArrayLike) -> Array:
        """A user's `dout` as (N, C, ...), if it has the output's shape. Axes of size 1 may be left out."""
        array, expected = real_array(dout, "dout"), self.output_shape
        lacks_only_ones = array.ndim != len(expected) and array.squeeze().shape == tuple(n for n in expected if n > 1)
        if array.shape != expected and not lacks_only_ones:
            remedy = f"Give one gradient for each of the {prod(expected):,} output values, in the output's shape."
            raise ConvError(f"dout has shape {array.shape}, but the output has shape {expected}", remedy)
        return self.output_layout.to_engine(array.reshape(expected))

    def _bind(self, number: int, inputs: list[ArrayInfo], like: Network | None) -> Layer:
        description = self.descriptions[number - 1]
        is_unchanged = like is not None and like.descriptions[number - 1] is description
        if like and is_unchanged and inputs == [like.infos[source] for source in like.sources[number - 1]]:
            return like.layers[number - 1]
        if description.kernel_name or description.mode == "median":
            description = fitted_to_input(description, inputs[0])
        extra = next((info.extra for info in inputs if info.extra), None)
        layer = extra.bind(description, inputs) if extra else layer_class_of(description)(description, inputs)
        if layer.input.missing:
            from convcli.layers.missing import leaving_out_missing

            return leaving_out_missing(layer)
        return layer

    def _input_info(self) -> ArrayInfo:
        input, layout, x = self.input, self.layout, self.x
        name = input.layout and layout_name(input.layout)
        is_float = x.dtype.kind == "f"
        word = input.word if input.word and input.word.is_narrow and not is_float else None
        largest = max(map(abs, word.extent)) if word else input.magnitude or 0
        return ArrayInfo(
            shape=x.shape,
            dtype=x.dtype.newbyteorder("="),
            stated=word,
            magnitude=0 if is_float else largest,
            channels_last=is_channels_last(name) if name else layout.channels_last,
            has_layout="c" in name if name else not input.is_picture and layout.ndim > 2,
            is_row=input.row_is_1d and layout.rank == 2 and layout.ndim <= 2 and x.shape[2] == 1,
            signal_axis=self._signal_axis(),
            missing=input.missing if input.missing_cells and input.missing in ("ignore", "fill") else None,
            extra=input.extra,
        )

    def _signal_axis(self) -> int | None:
        """Tell along which axis the input lies, if it is a single row or column. A picture never counts as one."""
        if self.input.is_picture or self.layout.rank != 2 or self.layout.ndim > 2:
            return None
        height, width = self.x.shape[2:]
        if height == 1:
            return 1
        return 0 if width == 1 else None

    def _output_layout(self) -> Layout:
        layout = self.layout
        if self.input.output_layout:
            name = layout_name(self.input.output_layout)
            layout = layout._replace(channels_last=is_channels_last(name, self.output.rank))
        return layout.holding(self.output.shape)

    def _to_engine(self, array: Array) -> Array:
        if array.ndim not in _RANKS_OF_MAPS:
            return array
        return Layout(array.ndim - 2, self.layout.channels_last, array.ndim).to_engine(array)

    def _from_engine(self, array: Array) -> Array:
        if array.ndim not in _RANKS_OF_MAPS:
            return array
        return Layout(array.ndim - 2, self.layout.channels_last, array.ndim).from_engine(array)

    def _memory_order(self, info: ArrayInfo) -> Shape:
        """Outputs lie in memory as the input does. One channel lies in both orders, so then the layout decides."""
        ndim = len(info.shape)
        if ndim not in _RANKS_OF_MAPS:
            return tuple(range(ndim))
        if self.x.shape[1] == 1 and self.layout.channels_last:
            return interleaved(ndim)
        return order_like(self.x, ndim)

    def _empty(self, number: int, region: Tile, allocate: Allocate) -> Array:
        info = self.infos[number]
        return empty_in_order(region.shape, info.dtype, self._memory_order(info), allocate)

    def _zeros(self, number: int) -> Array:
        return np.broadcast_to(np.int32(0), self.infos[number].shape)

    def _read_through_blocks(self, number: int, part: Callable[[int, Tile], Array], tile: Tile) -> Array:
        """Tables read cell by cell, so whole blocks are computed, with all their channels, and `part` keeps them."""
        shape = self.infos[number].shape
        sides = list(Tile.whole(shape))
        if len(shape) in _RANKS_OF_MAPS:
            sides[0] = tile.images
            for axis in range(2, len(shape)):
                start = tile[axis].start // _LAZY_BLOCK * _LAZY_BLOCK
                sides[axis] = range(start, min(shape[axis], ceil_div(tile[axis].stop, _LAZY_BLOCK) * _LAZY_BLOCK))
        return part(number, Tile(sides))[tile.within(Tile(sides))]


def _added(a: Readable, b: Readable, allocate: Allocate) -> Array:
    """The gradient of a tensor that two layers read."""
    dtype = np.promote_types(a.dtype, b.dtype)
    bound = magnitude(a) + magnitude(b)
    if dtype.kind != "f" and bound > np.iinfo(dtype).max:
        dtype = np.dtype(np.int64) if bound < 2**63 else FLOAT64
    total = by_tile(a.shape, dtype, memory_order(b), lambda tile: np.add(a[tile.slices], b[tile.slices], dtype=dtype))
    return stored(total, allocate)
