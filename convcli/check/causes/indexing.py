"""Slips of an index."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log, prod, sqrt

import numpy as np

from convcli.check.change import LESS_COMMON, RARE, Change
from convcli.check.slips import indices, with_kernels, with_sums
from convcli.engine.arrays import Array, Readable, placed
from convcli.engine.tiles import Tile, interleaved, planar
from convcli.errors import ConvError
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.kernels import named
from convcli.layers.layer import Layer
from convcli.layers.sliding import padded_input

MOST_CELLS = 2**21  # Some slips read a whole image for every tile.
_MOST_GAUSSIAN_SIZES = 16


def with_stride_of_one(layer: Layer) -> Layer:
    return layer.replace(geometry=WindowGeometry(axis._replace(stride=1) for axis in layer.geometry))


def stepping(layer: Layer) -> Iterator[Change]:
    if not layer.description.transposed and any(axis.stride > 1 < axis.outputs for axis in layer.geometry):
        words = "the window moves by 1, though the output has the size that the stride gives"
        yield Change(words, tools="an index that lacks * stride", cost=LESS_COMMON, slip=with_stride_of_one)


def input_order(layer: Layer) -> Iterator[Change]:
    _, channels, *sides = layer.inputs[0].shape
    if min(channels, prod(sides)) == 1 or channels * prod(sides) > MOST_CELLS:
        return

    def misread(stored_last: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
        images = Tile((tile.images, *Tile.whole(xs[0].shape)[1:]))
        x = xs[0][images.slices]
        if stored_last:
            x = np.moveaxis(x, 1, -1).reshape(x.shape)
        else:
            x = np.moveaxis(x.reshape(len(x), *x.shape[2:], -1), -1, 1)
        return layer.sums([placed(x, images, xs[0].shape)], tile)

    for stored_last, (stored, read) in ((True, ("last", "first")), (False, ("first", "last"))):
        words = f"the input lies in memory with channels {stored}, but is read in the other order, channels {read}"
        cost = LESS_COMMON if stored_last == layer.input.channels_last else 1.5
        slip = with_sums(partial(misread, stored_last))
        yield Change(words, tools="a reshape where a transpose was needed", cost=cost, slip=slip)


def summed_channels(layer: Layer) -> Iterator[Change]:
    def only(kept: slice, layer: Layer) -> Layer:
        kernels = np.zeros_like(kernels_of(layer))
        kernels[:, kept] = kernels_of(layer)[:, kept]
        return with_kernels(layer, kernels)

    if (channels := kernels_of(layer).shape[1]) > 1:
        words, tools = "the last input channel is left out of the sums", "a loop that ends one early"
        yield Change(words, tools=tools, cost=LESS_COMMON, slip=partial(only, slice(-1)))
        words = "only the last input channel counts: each overwrites the sum"
        yield Change(words, tools="= where += was meant", cost=1.5, slip=partial(only, slice(-1, None)))
    if channels > 2:
        yield Change("only the first input channel counts", cost=RARE, slip=partial(only, slice(1)))


def last_filter(layer: Layer) -> Iterator[Change]:
    if layer.parameters.groups == 1 < layer.output.shape[1] and not layer.description.transposed:
        settings = {
            "kernel": weights_of(layer).like(weights_of(layer).standard[:-1]),
            "filters": None,
            "units": None,
        }
        bias = {} if layer.epilogue.bias is None else {"bias": layer.epilogue.bias[:-1]}
        yield Change("the last output channel is missing", settings | bias, "a loop that ends one early", RARE)


def bias_index(layer: Layer) -> Iterator[Change]:
    if layer.epilogue.bias is None or layer.epilogue.bias.min() == layer.epilogue.bias.max():
        return

    def by(index_of: Callable[[Layer, Tile], Array]) -> Callable[[Layer], Layer]:
        def sums(layer: Layer, xs: list[Readable], tile: Tile) -> Array:
            if layer.epilogue.bias is None:
                raise ConvError("there is no bias")
            bias = layer.epilogue.bias.astype(layer.types.work)
            return layer.sums(xs, tile) + (bias[index_of(layer, tile) % len(bias)] - bias[indices(tile)[1]])

        return with_sums(sums)

    def flat(order_of: Callable[[int], tuple[int, ...]], layer: Layer, tile: Tile) -> Array:
        order = order_of(len(tile))
        places, shape = [indices(tile)[axis] for axis in order], [layer.output.shape[axis] for axis in order]
        return np.asarray(np.ravel_multi_index(places, shape))

    wrong: dict[str, Callable[[Layer, Tile], Array]] = {
        "the first filter's, for all": lambda layer, tile: 0 * indices(tile)[1],
        "the next filter's": lambda layer, tile: indices(tile)[1] + 1,
        "the previous filter's": lambda layer, tile: indices(tile)[1] - 1,
        "the image's number": lambda layer, tile: indices(tile)[0],
    }
    if layer.geometry:
        wrong["the column's number"] = lambda layer, tile: indices(tile)[-1]
        wrong["as if channels were last"] = partial(flat, planar)
        wrong["as if channels were first"] = lambda layer, tile: (
            flat(interleaved, layer, tile) // prod(layer.output.shape[2:])
        )
    for rank, (words, index_of) in enumerate(wrong.items()):
        yield Change(f"the bias is taken by the wrong index: {words}", cost=1.4 + rank / 50, slip=by(index_of))


def wrapping_rows(layer: Layer) -> Iterator[Change]:
    if len(layer.geometry) != 2 or layer.description.transposed or layer.input.extra:
        return

    def sums(checks_rows: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
        (down, across), source = layer.geometry, padded_input(layer, xs[0])
        if not 0 < max(across.before, across.after) <= across.length:
            raise ConvError("no window reaches into another row")
        rows, columns = down.cells(tile[2]), across.cells(tile[3])
        lines = range(rows.start - 1, rows.stop + 1)
        block = source.read(Tile((tile.images, range(source.x.shape[1]), lines, range(across.length))))
        patch = block.reshape(*block.shape[:2], -1)[
            ..., np.add.outer(np.arange(1, len(lines) - 1) * across.length, columns)
        ]
        if checks_rows:
            patch[:, :, [row not in range(down.length) for row in rows]] = source.fill
        sides = zip(layer.geometry, patch.shape[2:], tile.shape[2:], strict=True)
        geometry = WindowGeometry(
            axis._replace(length=length, before=0, after=0, outputs=count) for axis, length, count in sides
        )
        return layer.replace(geometry=geometry, input_zeros=[0]).sums([patch], Tile.whole(tile.shape))

    words = "rows wrap into the next: the padding at a row's ends holds the neighbouring rows' cells"
    yield Change(words, tools="a line buffer, or a flat index", cost=LESS_COMMON, slip=with_sums(partial(sums, False)))
    yield Change(words, tools="a check of the row but not the column", cost=1.4, slip=with_sums(partial(sums, True)))


def gaussian_size(layer: Layer) -> Iterator[Change]:
    if (
        not layer.parameters.is_per_channel
        or len(set(layer.geometry.size)) > 1
        or len(layer.geometry) != 2
        or layer.geometry.size[0] < 5
    ):
        return
    kernel, size = kernels_of(layer)[0, 0], layer.geometry.size[0]
    centre, beside = kernel[size // 2, size // 2], kernel[size // 2, size // 2 + 1]
    if not (size % 2 and 0 < beside < centre):
        return
    sigma = float(f"{sqrt(0.5 / log(centre / beside)):.7g}")
    if not np.allclose(named(f"gaussian({sigma}, {size})"), kernel, rtol=1e-4):  # type: ignore[arg-type]
        return
    reaches = {int(cut * sigma + extra) for cut in (1, 1.5, 2, 2.5, 3, 3.5) for extra in (0, 0.5, 1)}
    for reach in sorted(reaches | set(range(_MOST_GAUSSIAN_SIZES))):
        if 0 < reach < size // 2:
            side = 2 * reach + 1
            words = f"the Gaussian is cut to a smaller window, {side}x{side}"
            yield Change(words, {"kernel": f"gaussian({sigma:g}, {side})"}, "OpenCV's ksize, vips gaussblur", 1.2)


# Slips of what a loop starts from or carries along.


_MOST_MACS = 2**24  # Where a sum runs on over positions, each sample needs all the sums before it.


def carrying(layer: Layer) -> Iterator[Change]:
    sides = tuple(range(2, len(layer.output.shape)))
    loops: dict[Shape, str] = {(1,): "from one channel to the next"}
    if sides:
        loops[sides[-1:]] = "along each row"
    if sides and prod(layer.output.shape) <= MOST_CELLS and (layer.costs.macs or 0) <= _MOST_MACS:
        loops.setdefault(sides, "from one position to the next")
        loops[0, 1, *sides] = "from the first value to the last, channel by channel"
        loops[0, *sides, 1] = "from the first value to the last, pixel by pixel"
    what = "sum" if layer.reduction.length else "maximum"
    for rank, (axes, words) in enumerate(loops.items()):
        for carries_bias in (False, True)[: 1 + layer.epilogue.has_bias]:
            slip = with_sums(partial(_carried, axes, carries_bias))
            yield Change(f"the {what} is not reset: it is carried {words}", cost=LESS_COMMON + rank / 20, slip=slip)


def _carried(axes: Shape, carries_bias: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    whole = Tile.whole(layer.output.shape)
    region = Tile(whole[axis] if axis in axes else own for axis, own in enumerate(tile))
    sums, last = layer.sums(xs, region), range(-len(axes), 0)
    bias = layer.epilogue.add_bias(np.zeros_like(sums), region) if carries_bias else 0
    moved = np.moveaxis(sums + bias, axes, last)
    carried = (np.add if layer.reduction.length else np.maximum).accumulate(
        moved.reshape(*moved.shape[: last[0]], -1), -1
    )
    return (np.moveaxis(carried.reshape(moved.shape), last, axes) - bias)[tile.within(region)]


def starting(layer: Layer) -> Iterator[Change]:
    if not layer.reduction.is_average:
        slip = with_sums(lambda layer, xs, tile: np.maximum(layer.sums(xs, tile), -layer.input_zeros[0]))
        yield Change("the maximum starts at 0", cost=0.95, slip=slip)


def overhang(layer: Layer) -> Iterator[Change]:
    def counting_all(layer: Layer) -> Layer:
        ends = (axis.cells(range(axis.outputs)).stop - axis.length for axis in layer.geometry)
        geometry = WindowGeometry(
            axis._replace(after=max(axis.after, end)) for axis, end in zip(layer.geometry, ends, strict=True)
        )
        return layer.replace(geometry=geometry, padding=layer.padding._replace(counts=True))

    if layer.reduction.is_average:
        words = "the average counts the overhang: every window is divided by its full size"
        yield Change(words, tools="PyTorch's divisor_override, a constant divisor", cost=1.2, slip=counting_all)
