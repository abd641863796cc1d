"""Slips of a backward pass."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from convcli.check.causes.indexing import with_stride_of_one
from convcli.check.change import LESS_COMMON, Change
from convcli.check.slips import with_gradients, with_kernels
from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch, in_memory
from convcli.engine.backend import stored
from convcli.engine.patches import add_back
from convcli.engine.tiles import Tile
from convcli.geometry import Shape, WindowGeometry, as_slice
from convcli.im2col import conv_input_gradient
from convcli.layers.conv import Conv, engine_filters, kernels_of, weights_of
from convcli.layers.dtypes import Types
from convcli.layers.layer import Layer
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.records import Gradients
from convcli.layers.weights import flipped
from convcli.layout import window_letters

_TIES: dict[str, Callable[[Array], Array]] = {
    "every tied maximum gets the whole gradient": lambda tied: tied,
    "tied maxima share the gradient": lambda tied: tied / tied.sum(0),
    "the last of tied maxima gets the gradient, not the first": lambda tied: tied & (tied[::-1].cumsum(0)[::-1] == 1),
}


def _as_another(other: Callable[[Layer], Layer]) -> Callable[[Layer], Layer]:
    """The forward pass is right, and the backward pass is that of another layer."""
    return with_gradients(lambda layer, xs, dsums, types: other(layer).gradients(xs, dsums, types, in_memory))


def flipping(layer: Layer) -> Iterator[Change]:
    def gradients(layer: Layer, xs: list[Readable], dsums: Readable, types: Types) -> Gradients:
        letters = window_letters(len(layer.geometry))
        found = with_kernels(layer, flipped(kernels_of(layer), letters)).gradients(xs, dsums, types, in_memory)
        assert found.dW is not None
        window = tuple(axis for axis, letter in enumerate(weights_of(layer).axes) if letter in letters)
        return found._replace(dW=np.flip(found.dW, window))

    if layer.geometry.taps > 1:
        words = "the kernel is not flipped in dx, or is flipped in dW: the backward pass turns it the wrong way"
        yield Change(words, cost=0.9, slip=with_gradients(gradients))


def stepping(layer: Layer) -> Iterator[Change]:
    def plain(layer: Layer) -> Layer:
        return with_stride_of_one(layer).replace(description=layer.description.replace(algorithm="im2col"))

    if any(axis.stride > 1 < axis.outputs for axis in layer.geometry):
        yield Change("the backward pass forgets the stride", slip=_as_another(plain))


def overwriting(layer: Layer) -> Iterator[Change]:
    def gradients(step: int, layer: Layer, xs: list[Readable], dsums: Readable, types: Types) -> Gradients:
        parts = _shares(layer, xs[0], stored(dsums, dtype=types.work))
        dx = _folded(layer, parts, step, overwrites=True)
        return layer.gradients(xs, dsums, types, in_memory)._replace(inputs=[dx])

    if not layer.description.transposed and any(axis.span > axis.stride for axis in layer.geometry):
        for step, order in ((-1, "window"), (1, "cell of the kernel")):
            words = f"col2im overwrites where windows overlap, and does not add: the last {order} wins"
            yield Change(words, tools="= where += was meant", slip=with_gradients(partial(gradients, step)))


def ties(layer: Layer) -> Iterator[Change]:
    def gradients(
        share: Callable[[Array], Array], layer: Layer, xs: list[Readable], dsums: Readable, _: Types
    ) -> Gradients:
        pooled, whole = pooled_input(layer, xs[0]), Tile.whole(layer.output.shape)
        patch = pooled.source.under(whole, Scratch())
        cells = np.stack([patch[_under_tap(layer.geometry, tap)] for tap in np.ndindex(layer.geometry.size)])
        return Gradients(
            [_folded(layer, list(share(cells == cells.max(0)) * dsums[whole.slices]), 1, overwrites=False)]
        )

    for rank, (words, share) in enumerate(() if layer.reduction.is_average else _TIES.items()):
        tools = "a mask of x == max" if rank == 0 else "JAX's max" if rank == 1 else ">= where > was meant"
        yield Change(
            words, tools=tools, cost=LESS_COMMON if rank else 1, slip=with_gradients(partial(gradients, share))
        )


def _shares(layer: Layer, x: Readable, dsums: Array) -> list[Array]:
    """For each cell of the window, what every position gives to the input cell under it. NaN is nothing at all."""
    if isinstance(layer, Pool):
        pooled, whole, taps = pooled_input(layer, x), Tile.whole(dsums.shape), Tile.whole(layer.geometry.size)
        won = None if layer.reduction.is_average else pooling.winners(pooled, whole, Scratch())
        shares = pooling.shares(pooled, whole, taps, dsums, won).reshape(*dsums.shape[:2], -1, *dsums.shape[2:])
        return [
            shares[:, :, tap] if won is None else np.where(won == tap, dsums, np.nan)
            for tap in range(layer.geometry.taps)
        ]
    assert isinstance(layer, Conv)
    weights = engine_filters(layer, dsums.dtype).weights
    cells = WindowGeometry(
        axis._replace(length=axis.outputs, kernel=1, stride=1, before=0, after=0) for axis in layer.geometry
    )
    by_tap = (weights[:, :, *Tile.at(tap).slices] for tap in np.ndindex(layer.geometry.size))
    return [conv_input_gradient(dsums, each, cells, layer.parameters.groups) for each in by_tap]


def _folded(layer: Layer, parts: list[Array], step: int, overwrites: bool) -> Array:
    cells = [(axis.cells(range(axis.outputs)),) for axis in layer.geometry]
    padded = np.zeros((*layer.input.shape[:2], *(len(side) for (side,) in cells)), parts[0].dtype)
    for tap, part in list(zip(np.ndindex(layer.geometry.size), parts, strict=True))[::step]:
        target = padded[_under_tap(layer.geometry, tap)]
        np.copyto(target, part if overwrites else target + part, where=~np.isnan(part))
    dx = np.zeros(layer.input.shape, padded.dtype)
    add_back(dx, layer.padding.mode, (Tile.whole(dx.shape).slices[:2], cells, padded))  # type: ignore[arg-type]
    return dx


def _under_tap(geometry: WindowGeometry, tap: Shape) -> tuple[slice, ...]:
    """In a patch that starts with the first window."""
    sides = (axis._replace(before=0).tap(own, range(axis.outputs)) for axis, own in zip(geometry, tap, strict=True))
    return slice(None), slice(None), *map(as_slice, sides)
