"""Bugs in the loops of a forward pass: a wrong index, a wrong bound, or a wrong value to start from."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from convcli.check.change import LESS_COMMON, RARE, Change, bug_in_sums, indices, with_kernels
from convcli.engine.arrays import Array, Readable, placed
from convcli.engine.tiles import Tile, interleaved, planar
from convcli.errors import ConvError
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.layer import Layer
from convcli.layers.sliding import padded_input

_MAX_CELLS = 2**21  # Some bugs read a whole image for every tile.
_MAX_MACS = 2**24  # Where a sum runs on over positions, each sample needs all the sums before it.

type _IndexOf = Callable[[Layer, Tile], Array]
"""Such a function gives an index for each value in a tile of a layer's output."""


# Wrong indices.


def forgotten_stride(layer: Layer) -> Iterator[Change]:
    if not layer.description.transposed and stride_matters(layer):
        explanation = "the window moves by 1 instead of by the stride, although the output has the right size"
        yield Change(
            explanation, tools="an index that is not multiplied by the stride", cost=LESS_COMMON, bug=with_stride_of_one
        )


def stride_matters(layer: Layer) -> bool:
    return any(axis.stride > 1 and axis.outputs > 1 for axis in layer.geometry)


def with_stride_of_one(layer: Layer) -> Layer:
    return layer.replace(geometry=WindowGeometry(axis._replace(stride=1) for axis in layer.geometry))


def input_layout(layer: Layer) -> Iterator[Change]:
    _, channels, *sides = layer.inputs[0].shape
    if min(channels, prod(sides)) == 1 or channels * prod(sides) > _MAX_CELLS:
        return
    for stored, read in (("last", "first"), ("first", "last")):
        is_stored_last = stored == "last"
        yield Change(
            f"the input is stored with channels {stored}, but is read in the other order, channels {read}",
            tools="a reshape where a transpose was needed",
            cost=LESS_COMMON if is_stored_last == layer.input.channels_last else 1.5,
            bug=bug_in_sums(partial(_sums_in_other_layout, is_stored_last)),
        )


def _sums_in_other_layout(is_stored_last: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    whole_images = Tile((tile.images, *Tile.whole(xs[0].shape)[1:]))
    x = xs[0][whole_images.slices]
    if is_stored_last:
        misread = np.moveaxis(x, 1, -1).reshape(x.shape)
    else:
        misread = np.moveaxis(x.reshape(len(x), *x.shape[2:], -1), -1, 1)
    return layer.sums([placed(misread, whole_images, xs[0].shape)], tile)


def bias_index(layer: Layer) -> Iterator[Change]:
    bias = layer.epilogue.bias
    if bias is None or bias.min() == bias.max():
        return
    wrong_indices: dict[str, _IndexOf] = {
        "all filters use the first bias": lambda layer, tile: np.zeros_like(indices(tile)[1]),
        "each filter uses the next filter's bias": lambda layer, tile: indices(tile)[1] + 1,
        "each filter uses the previous filter's bias": lambda layer, tile: indices(tile)[1] - 1,
        "the image number is used as the index": lambda layer, tile: indices(tile)[0],
    }
    if layer.geometry:
        wrong_indices["the column number is used as the index"] = lambda layer, tile: indices(tile)[-1]
        wrong_indices["the index is computed as if channels were last"] = _channel_as_if_last
        wrong_indices["the index is computed as if channels were first"] = _channel_as_if_first
    for rank, (which, index_of) in enumerate(wrong_indices.items()):
        bug = bug_in_sums(partial(_sums_with_wrong_bias, index_of))
        yield Change(f"the bias is read with the wrong index: {which}", cost=1.4 + rank / 50, bug=bug)


def _sums_with_wrong_bias(index_of: _IndexOf, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    """The epilogue will add the right bias, so these sums have the wrong one minus the right one."""
    if layer.epilogue.bias is None:
        raise ConvError("there is no bias")
    bias = layer.epilogue.bias.astype(layer.types.work)
    return layer.sums(xs, tile) + (bias[index_of(layer, tile) % len(bias)] - bias[indices(tile)[1]])


def _channel_as_if_last(layer: Layer, tile: Tile) -> Array:
    return _flat_index(layer, tile, planar(len(tile)))


def _channel_as_if_first(layer: Layer, tile: Tile) -> Array:
    return _flat_index(layer, tile, interleaved(len(tile))) // prod(layer.output.shape[2:])


def _flat_index(layer: Layer, tile: Tile, order: Shape) -> Array:
    """Where each value lies in an output whose axes are stored in this order."""
    places = [indices(tile)[axis] for axis in order]
    return np.asarray(np.ravel_multi_index(places, [layer.output.shape[axis] for axis in order]))


def wrapping_rows(layer: Layer) -> Iterator[Change]:
    if len(layer.geometry) != 2 or layer.description.transposed or layer.input.extra:
        return
    explanation = "rows wrap into each other: the padding at the ends of a row holds cells of the neighbouring rows"
    bug = bug_in_sums(partial(_sums_with_wrapping_rows, checks_rows=False))
    yield Change(explanation, tools="a line buffer, or a flat index", cost=LESS_COMMON, bug=bug)
    bug = bug_in_sums(partial(_sums_with_wrapping_rows, checks_rows=True))
    yield Change(explanation, tools="a bounds check for the row but not for the column", cost=1.4, bug=bug)


def _sums_with_wrapping_rows(layer: Layer, xs: list[Readable], tile: Tile, checks_rows: bool) -> Array:
    """Read the input as `flat[row * width + column]`, even where the column is outside of the row."""
    down, across = layer.geometry
    if not 0 < max(across.before, across.after) <= across.length:
        raise ConvError("no window reaches into another row")
    source = padded_input(layer, xs[0])
    rows, columns = down.cells(tile[2]), across.cells(tile[3])
    with_neighbours = range(rows.start - 1, rows.stop + 1)
    block = source.read(Tile((tile.images, range(source.x.shape[1]), with_neighbours, range(across.length))))
    row_starts = np.arange(1, len(with_neighbours) - 1) * across.length
    patch = block.reshape(*block.shape[:2], -1)[..., np.add.outer(row_starts, columns)]
    if checks_rows:
        patch[:, :, [row not in range(down.length) for row in rows]] = source.fill
    unpadded = WindowGeometry(
        axis._replace(length=length, before=0, after=0, outputs=outputs)
        for axis, length, outputs in zip(layer.geometry, patch.shape[2:], tile.shape[2:], strict=True)
    )
    return layer.replace(geometry=unpadded, input_zeros=[0]).sums([patch], Tile.whole(tile.shape))


# Wrong bounds.


def skipped_channels(layer: Layer) -> Iterator[Change]:
    channels = kernels_of(layer).shape[1]
    if channels > 1:
        explanation = "the last input channel is left out of the sums"
        bug = partial(_with_only_channels, slice(-1))
        yield Change(explanation, tools="a loop that stops one step too early", cost=LESS_COMMON, bug=bug)
        explanation = "only the last input channel is used: each channel overwrites the sum"
        bug = partial(_with_only_channels, slice(-1, None))
        yield Change(explanation, tools="code that uses = instead of +=", cost=1.5, bug=bug)
    if channels > 2:
        yield Change("only the first input channel is used", cost=RARE, bug=partial(_with_only_channels, slice(1)))


def _with_only_channels(channels: slice, layer: Layer) -> Layer:
    kernels = np.zeros_like(kernels_of(layer))
    kernels[:, channels] = kernels_of(layer)[:, channels]
    return with_kernels(layer, kernels)


def missing_last_filter(layer: Layer) -> Iterator[Change]:
    if layer.parameters.groups == 1 and layer.output.shape[1] > 1 and not layer.description.transposed:
        weights, bias = weights_of(layer), layer.epilogue.bias
        settings = {"kernel": weights.like(weights.standard[:-1]), "filters": None, "units": None}
        if bias is not None:
            settings["bias"] = bias[:-1]
        yield Change("the last output channel is missing", settings, "a loop that stops one step too early", RARE)


def counted_overhang(layer: Layer) -> Iterator[Change]:
    if layer.reduction.is_average:
        explanation = "the average divides by the full window size, even where the window reaches beyond the input"
        tools = "PyTorch's divisor_override, a constant divisor"
        yield Change(explanation, tools=tools, cost=1.2, bug=_with_overhang_as_padding)


def _with_overhang_as_padding(layer: Layer) -> Layer:
    """The overhang is where the last window, in ceil mode, reaches past the padding."""
    axes = []
    for axis in layer.geometry:
        past_the_input = axis.cells(range(axis.outputs)).stop - axis.length
        axes.append(axis._replace(after=max(axis.after, past_the_input)))
    return layer.replace(geometry=WindowGeometry(axes), padding=layer.padding._replace(counts=True))


# Wrong values to start from.


def maximum_from_zero(layer: Layer) -> Iterator[Change]:
    if layer.reduction.operation == "max":
        bug = bug_in_sums(lambda layer, xs, tile: np.maximum(layer.sums(xs, tile), -layer.input_zeros[0]))
        yield Change("the maximum starts at 0", cost=0.95, bug=bug)


def missing_reset(layer: Layer) -> Iterator[Change]:
    """The accumulator is cleared outside of some loops, where it should be cleared inside them."""
    sides = tuple(range(2, len(layer.output.shape)))
    loops: dict[Shape, str] = {(1,): "from one channel to the next"}
    if sides:
        loops[sides[-1:]] = "along each row"
    if sides and prod(layer.output.shape) <= _MAX_CELLS and (layer.costs.macs or 0) <= _MAX_MACS:
        loops.setdefault(sides, "from one position to the next")
        loops[0, 1, *sides] = "from the first value to the last, channel by channel"
        loops[0, *sides, 1] = "from the first value to the last, pixel by pixel"
    accumulator = "sum" if layer.reduction.length else "maximum"
    bias_variants = (False, True) if layer.epilogue.has_bias else (False,)
    for rank, (axes, direction) in enumerate(loops.items()):
        explanation = f"the {accumulator} is not reset: it continues {direction}"
        for carries_bias in bias_variants:
            bug = bug_in_sums(partial(_running_sums, axes, carries_bias))
            yield Change(explanation, cost=LESS_COMMON + rank / 20, bug=bug)


def _running_sums(axes: Shape, carries_bias: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    """Sums, or maxima, that accumulate along these axes of the output. The last axis is the innermost loop."""
    whole = Tile.whole(layer.output.shape)
    region = Tile(whole[axis] if axis in axes else side for axis, side in enumerate(tile))
    sums = layer.sums(xs, region)
    bias = layer.epilogue.add_bias(np.zeros_like(sums), region) if carries_bias else 0
    last_axes = range(-len(axes), 0)
    moved = np.moveaxis(sums + bias, axes, last_axes)
    combine = np.add if layer.reduction.length else np.maximum
    running = combine.accumulate(moved.reshape(*moved.shape[: -len(axes)], -1), -1)
    return (np.moveaxis(running.reshape(moved.shape), last_axes, axes) - bias)[tile.within(region)]
