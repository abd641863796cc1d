"""3x3 layers by Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 outputs, where im2col needs 36.

Each square of 4x4 inputs and each kernel is transformed to 16 values, 16 matrix products sum the channels, and a last
transform gives the outputs. A cell is thereby multiplied by the whole kernel, not by its own weight alone, and the rest
must cancel. That is as accurate as im2col unless a cell that dwarfs the others lies under a weight that is nearly 0.
So the weights must be even, and a window with such a cell, a NaN or an infinity is computed directly. Pairs of
short integers need no such care: their transforms are exact.
"""

from functools import cache, lru_cache
from math import prod

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch, aligned
from convcli.engine.compiled import layer
from convcli.engine.compiled.product import Block, pack, panels_shape
from convcli.engine.compiled.squares import LARGEST, convolve, transform_kernels
from convcli.engine.compiled.tables import Table, grid, inside, offsets, run_of, steps
from convcli.engine.convolution import Filters
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, interleaved
from convcli.geometry import Shape

_SQUARES_AT_ONCE = 72


def pays(source: Source, filters: Filters, region: Tile) -> bool:
    plan = source.plan
    fits = plan.size == (3, 3) and all(axis.stride == axis.dilation == 1 for axis in plan)
    if not fits or filters.groups > 1:
        return False
    squares = len(region.images) * prod(-(-side // 2) for side in plan.outputs)
    is_large = min(filters.weights.shape[:2]) >= 32 and filters.weights.shape[1] <= 4096 and squares >= 24
    return is_large and region.shape[2:] == plan.outputs and min(plan.outputs) > 3


def forward(source: Source, filters: Filters, region: Tile) -> Path | None:
    """None if the weights are too uneven."""
    block = Block.for_columns(1, len(filters.weights), source.dtype)
    if (kernels := filters.once(("winograd", block), lambda: _transformed(layer.as_matrices(filters), block))) is None:
        return None
    direct = cache(lambda: layer.forward(source, filters, region))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        even = Tile((*tile[:2], *(range(side.start, side.stop + len(side) % 2) for side in tile.sides)))
        x, _ = layer.patch(source, filters.inputs_of(even), scratch, interleaved(4))
        out = layer.channels_last(target, tile.shape, source.dtype, scratch)
        unsafe = _convolve(x, kernels, out, block, scratch)
        scratch.known_finite = not unsafe.any()
        for image in () if scratch.known_finite else np.flatnonzero(unsafe.any(1)):
            first, last = np.flatnonzero(unsafe[image])[[0, -1]]
            part = Tile((tile.images[image : image + 1], tile.channels, tile[2][2 * first : 2 * last + 2], tile[3]))
            direct().compute(part, Scratch(), out[part.within(tile)])
        return layer.delivered(out, target)

    most, worker_bytes = layer.tile_shape(source.plan, filters, region.shape)
    worker_bytes = 2 * worker_bytes + 80 * _SQUARES_AT_ONCE * (filters.weights.shape[1] + block.width)
    return Path("winograd", source.dtype, compute, most, worker_bytes, filters.per_group)


def _transformed(col_W: Array, block: Block) -> Array | None:
    """(panels, 16 * channels, width), if no tap is weak across a filter and no filter has two faint weights."""
    (channels, filters), width = col_W.shape[-2:], block.width
    kernels = aligned(panels_shape(1, 16 * channels, filters, block)[1:], col_W.dtype)
    measures = np.empty((len(kernels), 10, block.width), col_W.dtype)

    def work(number: int, scratch: Scratch) -> None:
        own = col_W[..., number * width : (number + 1) * width]
        if own.shape[-1] < width or own.strides[-1] != own.itemsize or not own.flags.aligned:
            panel = scratch.array("panels", (1, 1, 9 * channels, width), own.dtype)
            pack(own, panel)
            own = panel.reshape(1, 3, 3, channels, width)
        taps, step = grid((3, 3), steps(own)[1:3]), steps(own)[3]
        own = inside(own, taps.reach, run_of(channels, step), run_of(width))
        target = inside(kernels[number], run_of(16 * channels * width))
        transform_kernels(own.dtype, own, taps, step, target, measures[number], channels, width=width)

    workers.prepare(range(len(kernels)), work, share=kernels.nbytes > 2**20)
    if kernels.dtype.kind != "f":
        return kernels
    by_tap, faint = measures[:, :9], measures[:, 9]
    total = by_tap.sum(1)
    is_even = (18 * by_tap.min(1) >= total) & (total < LARGEST) & (faint <= 1)
    return kernels if is_even.all() else None


def _convolve(x: Array, kernels: Array, out: Array, block: Block, scratch: Scratch) -> Array:
    """Fill `out`, and say which rows of squares of each image are unsafe."""
    (images, filters, high, wide), channels, lanes = out.shape, x.shape[1], block.lanes
    x_steps, out_steps = steps(x), steps(out)
    squares = _squares((images, high, wide), (x_steps[0], *x_steps[2:]), (out_steps[0], *out_steps[2:]))
    rounds = -(-squares.count // _SQUARES_AT_ONCE)
    at_once = -(-squares.count // (rounds * block.rows)) * block.rows
    # A spare vector here and there keeps the 16 matrices from competing for the same lines of the cache.
    pitch = -(-channels // lanes) * lanes
    inputs = scratch.array("col", (16, at_once * pitch + lanes), x.dtype)
    sums = scratch.array("sums", (16, at_once * block.width + lanes), x.dtype)
    unsafe = scratch.array("unsafe", (4 * squares.count + lanes,), x.dtype)
    convolve(
        x.dtype,
        inside(x, squares.reaches[0], run_of(4, x_steps[2]), run_of(4, x_steps[3]), run_of(channels)),
        inside(kernels, run_of(-(-filters // block.width) * block.width * 16 * channels)),
        inside(out, squares.reaches[1], run_of(filters)),
        inputs,
        sums,
        unsafe,
        squares,
        *x_steps[2:],
        channels,
        filters,
        at_once,
        pitch,
        block=block,
    )
    if x.dtype.kind != "f":
        return np.zeros((images, 1), bool)
    windows = unsafe[: 4 * squares.count].reshape(images, -(-high // 2), -1, 2, 2)
    if high % 2:
        windows[:, -1, :, 1] = 0
    if wide % 2:
        windows[:, :, -1, :, 1] = 0
    return np.asarray(windows.reshape(*windows.shape[:2], -1).any(2))


@lru_cache(32)
def _squares(shape: Shape, x_steps: Shape, out_steps: Shape) -> Table:
    """Where each square starts, and its four outputs, last first. One past an odd edge falls on its neighbour."""
    images, high, wide = shape
    starts = offsets((images, -(-high // 2), -(-wide // 2)), (x_steps[0], 2 * x_steps[1], 2 * x_steps[2]))
    places = offsets(shape, out_steps).reshape(shape)
    places = np.pad(places, ((0, 0), (0, high % 2), (0, wide % 2)), "edge")
    table = Table(starts, *(places[:, row::2, column::2].ravel() for row in (1, 0) for column in (1, 0)))
    table.reaches[1] = int(places.min()), int(places.max())
    return table
