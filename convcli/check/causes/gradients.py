"""Bugs in a backward pass. The forward pass is right in all of them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from convcli.check.causes.indexing import stride_matters, with_stride_of_one
from convcli.check.change import COMMON, LESS_COMMON, Change, bug_in_gradients, with_kernels
from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch, in_memory
from convcli.engine.backend import stored
from convcli.engine.patches import add_back
from convcli.engine.tiles import Tile
from convcli.geometry import Shape, WindowGeometry, as_slice
from convcli.im2col import conv_input_gradient
from convcli.layers.conv import engine_filters, kernels_of, weights_of
from convcli.layers.dtypes import Types
from convcli.layers.layer import Layer
from convcli.layers.pool import pooled_input
from convcli.layers.records import Gradients
from convcli.layers.weights import flipped
from convcli.layout import window_letters


def flipped_kernel(layer: Layer) -> Iterator[Change]:
    if layer.geometry.taps > 1:
        explanation = "the kernel is not flipped in dx, or is flipped in dW: the backward pass turns it the wrong way"
        yield Change(explanation, cost=0.9, bug=bug_in_gradients(_with_flipped_kernel))


def _with_flipped_kernel(layer: Layer, xs: list[Readable], dsums: Readable, types: Types) -> Gradients:
    letters = window_letters(len(layer.geometry))
    gradients = with_kernels(layer, flipped(kernels_of(layer), letters)).gradients(xs, dsums, types, in_memory)
    assert gradients.dW is not None
    window_axes = tuple(axis for axis, letter in enumerate(weights_of(layer).axes) if letter in letters)
    return gradients._replace(dW=np.flip(gradients.dW, window_axes))


def forgotten_stride(layer: Layer) -> Iterator[Change]:
    if stride_matters(layer):
        yield Change("the backward pass ignores the stride", bug=bug_in_gradients(_without_stride))


def _without_stride(layer: Layer, xs: list[Readable], dsums: Readable, types: Types) -> Gradients:
    plain = with_stride_of_one(layer).replace(description=layer.description.replace(algorithm="im2col"))
    return plain.gradients(xs, dsums, types, in_memory)


def overwriting_col2im(layer: Layer) -> Iterator[Change]:
    windows_overlap = any(axis.span > axis.stride for axis in layer.geometry)
    if windows_overlap and not layer.description.transposed:
        # The last window that covers an input cell does so with its earliest tap.
        for winner, reverses_taps in (("window", True), ("cell of the kernel", False)):
            explanation = (
                "col2im overwrites where windows overlap, and does not add: "
                f"only the value from the last {winner} is kept"
            )
            bug = bug_in_gradients(partial(_with_overwriting, reverses_taps))
            yield Change(explanation, tools="code that uses = instead of +=", bug=bug)


def _with_overwriting(
    reverses_taps: bool, layer: Layer, xs: list[Readable], dsums: Readable, types: Types
) -> Gradients:
    dcol = _dcol(layer, xs[0], stored(dsums, dtype=types.work))
    dx = _col2im(layer, dcol, overwrites=True, reverses_taps=reverses_taps)
    return layer.gradients(xs, dsums, types, in_memory)._replace(inputs=[dx])


def tied_maxima(layer: Layer) -> Iterator[Change]:
    """Other ways to share out the gradient of a window that has several equal maxima."""
    if layer.reduction.operation != "max":
        return
    variants: list[tuple[str, str, float, Callable[[Array], Array]]] = [
        (
            "if a window has several equal maxima, each one gets the whole gradient",
            "a mask of x == max",
            COMMON,
            lambda is_max: is_max,
        ),
        (
            "if a window has several equal maxima, they share the gradient",
            "JAX's max",
            LESS_COMMON,
            lambda is_max: is_max / is_max.sum(0),
        ),
        (
            "if a window has several equal maxima, the last one gets the gradient, not the first",
            "code that uses >= instead of >",
            LESS_COMMON,
            _only_last,
        ),
    ]
    for explanation, tools, cost, shares in variants:
        yield Change(explanation, tools=tools, cost=cost, bug=bug_in_gradients(partial(_with_shared_ties, shares)))


def _only_last(is_max: Array) -> Array:
    maxima_from_here_on = np.flip(np.flip(is_max, 0).cumsum(0), 0)
    return is_max & (maxima_from_here_on == 1)


def _with_shared_ties(
    shares: Callable[[Array], Array], layer: Layer, xs: list[Readable], dsums: Readable, types: Types
) -> Gradients:
    """`shares` takes a mask of the maxima, with the taps along its first axis, and gives the share of each."""
    whole = Tile.whole(layer.output.shape)
    patch = pooled_input(layer, xs[0]).source.under(whole, Scratch())
    col = np.stack([patch[_cells_under_tap(layer.geometry, tap)] for tap in np.ndindex(layer.geometry.size)])
    dcol = shares(col == col.max(0)) * dsums[whole.slices]
    return Gradients([_col2im(layer, list(dcol))])


# A plain backward pass, one tap at a time. A tap is one cell of the window.


def _dcol(layer: Layer, x: Readable, dsums: Array) -> list[Array]:
    """For each tap, the gradient that every window gives to the input cell under it. NaN means that it gives none."""
    geometry = layer.geometry
    if not layer.reduction.is_pooling:
        weights = engine_filters(layer, dsums.dtype).weights
        one_tap = WindowGeometry(
            axis._replace(length=axis.outputs, kernel=1, stride=1, before=0, after=0) for axis in geometry
        )
        return [
            conv_input_gradient(dsums, weights[:, :, *Tile.at(tap).slices], one_tap, layer.parameters.groups)
            for tap in np.ndindex(geometry.size)
        ]
    pooled = pooled_input(layer, x)
    whole = Tile.whole(dsums.shape)
    if layer.reduction.is_average:
        shares = pooling.shares(pooled, whole, Tile.whole(geometry.size), dsums, None)
        shares = shares.reshape(*dsums.shape[:2], -1, *dsums.shape[2:])
        return [shares[:, :, tap] for tap in range(geometry.taps)]
    winners = pooling.winners(pooled, whole, Scratch())
    return [np.where(winners == tap, dsums, np.nan) for tap in range(geometry.taps)]


def _col2im(layer: Layer, dcol: list[Array], overwrites: bool = False, reverses_taps: bool = False) -> Array:
    """Add each tap's gradient to the input cells under it, or overwrite them with it."""
    geometry = layer.geometry
    sides = [axis.cells(range(axis.outputs)) for axis in geometry]
    padded = np.zeros((*layer.input.shape[:2], *map(len, sides)), dcol[0].dtype)
    taps = list(zip(np.ndindex(geometry.size), dcol, strict=True))
    if reverses_taps:
        taps.reverse()
    for tap, gradient in taps:
        cells = padded[_cells_under_tap(geometry, tap)]
        np.copyto(cells, gradient if overwrites else cells + gradient, where=~np.isnan(gradient))
    dx = np.zeros(layer.input.shape, padded.dtype)
    all_planes = Tile.whole(dx.shape).slices[:2]
    add_back(dx, layer.padding.mode, (all_planes, [(side,) for side in sides], padded))
    return dx


def _cells_under_tap(geometry: WindowGeometry, tap: Shape) -> tuple[slice, ...]:
    """The index of the cells that one tap of all the windows reads, in a patch that starts with the first window."""
    sides = (
        axis._replace(before=0).tap(offset, range(axis.outputs)) for axis, offset in zip(geometry, tap, strict=True)
    )
    return slice(None), slice(None), *map(as_slice, sides)
