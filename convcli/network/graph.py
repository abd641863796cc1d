"""Layers wired by number, where 0 is the input. One loop binds them, one runs forward and one backward."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy as copy_of
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.costs import Costs
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    by_tile,
    in_memory,
    memory_order,
    order_like,
    ordered,
    placed,
)
from convcli.engine.backend import Program, TileTransform, copy, stored
from convcli.engine.rounding import Seen
from convcli.engine.tiles import Tile, interleaved
from convcli.errors import ConvError, about, setting
from convcli.geometry import Shape
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, magnitude, real_array
from convcli.layers.kinds import kind_of
from convcli.layers.layer import Layer
from convcli.layers.records import ArrayInfo, Gradients
from convcli.layout import Layout, is_channels_last, layout_name
from convcli.network.inputs import Input

_LAZY_BLOCK = 16


class Forward(NamedTuple):
    tensors: list[Readable]
    """The input, then each layer's output. One that was not kept is computed again where it is read."""
    paths: dict[int, str]
    seen: dict[int, list[Seen]]
    """What each layer's tiles showed of accumulators and overflow."""


class Backward(NamedTuple):
    tensors: list[Readable]
    """The gradient of each of the forward pass's."""
    layers: list[Gradients]


class Network:
    """Making one checks everything and computes nothing."""

    def __init__(
        self,
        input: Input,
        layout: Layout,
        descriptions: Sequence[Description],
        numbered: bool = False,
        like: Network | None = None,
    ) -> None:
        """Layers that would come out the same as in the network `like` are taken from it."""
        if input.magnitude is None:
            input = input._replace(magnitude=magnitude(input.array))
        self.input, self.layout, self.descriptions, self.numbered = input, layout, descriptions, numbered
        self.layout_reason = ""
        wants_float64 = any(each.dtype is not None and each.parsed("dtype") == FLOAT64 for each in descriptions)
        self.x = input.view(layout, FLOAT64 if wants_float64 else None)
        self.infos = [self._input_info()]
        self.layers: list[Layer] = []
        self.sources: list[list[int]] = []
        for number, description in enumerate(descriptions, 1):
            with self.about(number):
                self.sources.append(_sources(description, number))
                layer = self._bind(description, like)
            self.layers.append(layer)
            self.infos.append(layer.output)
        self.output = self.infos[-1]
        self.output_layout = self._output_layout()

    @property
    def input_shape(self) -> Shape:
        return self.layout.own(self.x.shape)

    @property
    def output_shape(self) -> Shape:
        return self.output_layout.own(self.output.shape)

    @property
    def costs(self) -> list[Costs]:
        return [
            layer.costs._replace(sources=sources, name=layer.description.name)
            for layer, sources in zip(self.layers, self.sources, strict=True)
        ]

    def on(self, array: Array) -> Network:
        """The same network on another input, which must be one that would bind in the same way."""
        twin = copy_of(self)
        twin.input = self.input._replace(array=array)
        twin.x = twin.input.view(self.layout)
        return twin

    def about(self, number: int) -> AbstractContextManager[None]:
        return about(f"layer {number}" if self.numbered else "")

    def forward(
        self,
        out: Array,
        allocate: Allocate = in_memory,
        keep: bool = False,
        then: TileTransform | None = None,
        do: Callable[[int, Program], None] = lambda number, program: program.run(),
    ) -> Forward:
        """Fill `out` with the result, or with what `then` makes of it. If `keep`, every layer's output is held.

        `do` gets each layer's number and its work.
        """
        done, last = Forward(self.lazily(), {}, {}), len(self.layers)
        early_activations = {} if keep else self._early_activations()

        def compute(number: int, xs: list[Readable], region: Tile) -> Readable:
            seen = done.seen.setdefault(number, [])
            if self.sources[number - 1][0] in early_activations:  # This activation has been applied already.
                done.paths[number] = "cell by cell"
                return xs[0]
            target = out if number == last else self._empty(number, region, allocate)
            finish = then if number == last else early_activations.get(number)
            do(number, program := self.layers[number - 1].planned(xs, target, region, finish, seen))
            done.paths[number] = program.name
            if (then is None) if number == last else keep:
                done.tensors[number] = target
            return target

        if not self.layers:
            copy(self.x, out, then)
        self.sweep({number: Tile.whole(self.infos[number].shape) for number in range(1, last + 1)}, self.x, compute)
        return done

    def result(self, allocate: Allocate = in_memory) -> Array:
        """The output, in the user's layout."""
        out = allocate(self.output_shape, self.output.dtype)
        self.forward(self.output_layout.to_engine(out), allocate)
        return out

    def backward(self, tensors: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Backward:
        gradients: dict[int, Readable] = {len(self.layers): dout}
        found = []
        for number in range(len(self.layers), 0, -1):
            layer, sources = self.layers[number - 1], self.sources[number - 1]
            upstream = gradients.setdefault(number, np.broadcast_to(np.int32(0), layer.output.shape))
            with self.about(number):
                found.append(layer.backward([tensors[source] for source in sources], upstream, allocate))
            for source, dx in zip(sources, found[-1].inputs, strict=True):
                gradients[source] = _added(gradients[source], dx, allocate) if source in gradients else dx
        return Backward([gradients[number] for number in range(len(tensors))], found[::-1])

    def lazily(self) -> list[Readable]:
        """The input and each layer's output, of which only the parts that are read get computed."""
        part = lru_cache(8 * len(self.layers))(self.part)
        outputs = [
            by_tile(info.shape, info.dtype, self._order(info), partial(self._around, number, part))
            for number, info in enumerate(self.infos[1:], 1)
        ]
        return [self.x, *outputs]

    def part(self, number: int, region: Tile) -> Array:
        """A region of one layer's output, with all its channels."""

        def compute(number: int, xs: list[Readable], region: Tile) -> Readable:
            out = self._empty(number, region, in_memory)
            self.layers[number - 1].forward(xs, out, region)
            return placed(out, region, self.infos[number].shape)

        return self.sweep(self.regions(number, region), self.x, compute)[region.slices]

    def regions(self, last: int, region: Tile) -> dict[int, Tile]:
        """The part of each layer's output that `region` of the `last` one's depends on."""
        needed = {last: region}
        for number in range(last, 0, -1):
            if number in needed:
                for source, tile in zip(
                    self.sources[number - 1], self.layers[number - 1].needs(needed[number]), strict=True
                ):
                    needed[source] = needed.get(source, tile).joined(tile)
        return {number: needed[number] for number in sorted(needed) if number}

    def sweep[Value](
        self, regions: dict[int, Tile], first: Value, compute: Callable[[int, list[Value], Tile], Value]
    ) -> Value:
        """Make a value for each of these layers from those of its sources. Each is let go after its last use."""
        if not regions:
            return first
        last, inputs = max(regions), self.sweep_to_last(regions, first, compute)
        with self.about(last):
            return compute(last, inputs, regions[last])

    def sweep_to_last[Value](
        self, regions: dict[int, Tile], first: Value, compute: Callable[[int, list[Value], Tile], Value]
    ) -> list[Value]:
        """A `sweep` that stops before the last of these layers, and gives the values of its sources."""
        last_use = {source: number for number in regions for source in self.sources[number - 1]}
        held, (*earlier, last) = {0: first}, sorted(regions)
        for number in earlier:
            sources = self.sources[number - 1]
            with self.about(number):
                held[number] = compute(number, [held[source] for source in sources], regions[number])
            for used in {number, *sources}:
                if last_use.get(used, number) == number:
                    del held[used]
        return [held[source] for source in self.sources[last - 1]]

    def penalty(self, tensors: list[Readable]) -> float | None:
        outputs = [tensor if isinstance(tensor, np.ndarray) else None for tensor in tensors[1:]]
        terms = [layer.penalty(out) for layer, out in zip(self.layers, outputs, strict=True)]
        return None if all(term is None for term in terms) else sum(term or 0 for term in terms)

    def upstream(self, dout: ArrayLike) -> Array:
        """A user's `dout` as (N, C, ...), if it has the output's shape. Axes of size 1 may be left out."""
        given, expected = real_array(dout, "dout"), self.output_shape
        same_but_for_ones = given.squeeze().shape == tuple(size for size in expected if size > 1)
        if given.shape != expected and (given.ndim == len(expected) or not same_but_for_ones):
            remedy = f"Give one gradient for each of the {prod(expected):,} output values, in the output's shape."
            raise ConvError(f"dout has shape {given.shape}, but the output has shape {expected}", remedy)
        return self.output_layout.to_engine(given.reshape(expected))

    def _early_activations(self) -> dict[int, TileTransform]:
        """An activation that alone reads a layer is applied to that layer's tiles, while they are in the cache."""
        readers = Counter(source for sources in self.sources for source in sources)
        return {
            source: lambda values, tile, layer=layer: layer.activation.overwriting(values)  # type: ignore[misc]
            for layer, (source, *_) in zip(self.layers[:-1], self.sources, strict=False)
            if source and readers[source] == 1 and _can_follow_at_once(self.layers[source - 1], layer)
        }

    def _input_info(self) -> ArrayInfo:
        input, layout, x = self.input, self.layout, self.x
        name = input.layout and layout_name(input.layout)
        has_layout = "c" in name if name else not input.is_picture and layout.ndim > 2
        channels_last = is_channels_last(name) if name else layout.channels_last
        word = input.word if input.word and input.word.is_narrow and x.dtype.kind != "f" else None
        return ArrayInfo(
            shape=x.shape,
            dtype=x.dtype.newbyteorder("="),
            stated=word,
            magnitude=0 if x.dtype.kind == "f" else max(map(abs, word.extent)) if word else input.magnitude or 0,
            channels_last=channels_last,
            has_layout=has_layout,
            is_row=input.row_is_1d and layout.rank == 2 and layout.ndim <= 2 and x.shape[2] == 1,
            extra=input.extra,
        )

    def _bind(self, description: Description, like: Network | None) -> Layer:
        index, inputs = len(self.layers), [self.infos[source] for source in self.sources[-1]]
        if (
            like
            and like.descriptions[index] is description
            and inputs == [like.infos[each] for each in self.sources[-1]]
        ):
            return like.layers[index]
        special = next((each.extra for each in inputs if each.extra), None)
        return special.bind(description, inputs) if special else kind_of(description)(description, inputs)

    def _output_layout(self) -> Layout:
        layout = self.layout
        if self.input.output_layout:
            name = layout_name(self.input.output_layout)
            layout = layout._replace(channels_last=is_channels_last(name, self.output.rank))
        return layout.holding(self.output.shape)

    def _order(self, info: ArrayInfo) -> Shape:
        """The input's. One channel lies in both orders, so then the layout decides."""
        if self.x.shape[1] == 1 and self.layout.channels_last:
            return interleaved(len(info.shape))
        return order_like(self.x, len(info.shape))

    def _empty(self, number: int, region: Tile, allocate: Allocate) -> Array:
        info = self.infos[number]
        return ordered(region.shape, info.dtype, self._order(info), allocate)

    def _around(self, number: int, part: Callable[[int, Tile], Array], tile: Tile) -> Array:
        """Tables read cell by cell, so a little more is computed than was asked for."""
        shape = self.infos[number].shape
        sides = (
            range(side.start // _LAZY_BLOCK * _LAZY_BLOCK, min(length, -(-side.stop // _LAZY_BLOCK) * _LAZY_BLOCK))
            for side, length in zip(tile.sides, shape[2:], strict=True)
        )
        region = Tile((tile.images, range(shape[1]), *sides))
        return part(number, region)[tile.within(region)]


def _sources(description: Description, number: int) -> list[int]:
    first = number - 1 if description.from_ is None else description.from_
    for name, source in [("from_", first), *(("with_", each) for each in description.with_)]:
        if not 0 <= source < number:
            remedy = f"Give 0 for the network's input{f', or a layer from 1 to {number - 1}' if number > 1 else ''}."
            raise ConvError(f"{setting(name, source)} does not name a layer before this one", remedy)
    return [first, *description.with_]


def _can_follow_at_once(first: Layer, second: Layer) -> bool:
    types = {first.types.work, first.types.result, second.types.work, second.types.result}
    are_plain = len(types) == 1 and not (first.types.exact or first.input.extra or second.is_definite)
    is_cell_wise = second.description.kind == "activation" and not second.activation.whole_channels
    return are_plain and first.sum_length > 0 and is_cell_wise


def _added(a: Readable, b: Readable, allocate: Allocate) -> Array:
    """The gradient of a tensor that two layers read."""
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype.kind != "f" and (bound := magnitude(a) + magnitude(b)) > np.iinfo(dtype).max:
        dtype = np.dtype(np.int64) if bound < 2**63 else FLOAT64
    total = by_tile(a.shape, dtype, memory_order(b), lambda tile: np.add(a[tile.slices], b[tile.slices], dtype=dtype))
    return stored(total, allocate)
