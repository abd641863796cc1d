"""Work on each channel alone, a tile at a time: the tables for the kernel of stencil.py."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch, memory_order
from convcli.engine.compiled import transpose
from convcli.engine.compiled.llvm import lanes_of, registers
from convcli.engine.compiled.stencil import Sweep, slide
from convcli.engine.compiled.tables import Table, grid, inside, run_of, steps
from convcli.engine.compiled.watch import watching
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, block, interleaved, planar
from convcli.geometry import Axis, Plan, Shape, runs

_TILE_BYTES = 2**23
_RING_BYTES = 2**19 + 2**18
_MOST_RING_BYTES = 2**24


class Stencil(NamedTuple):
    combine: str
    """`max`, `sum` or `weight`."""
    kernels: Array | None = None
    """(C, FH, FW), or (1, FH, FW) for all channels. With `column`, they are one row high."""
    column: Array | None = None
    """A pass down the columns comes first."""


def forward(name: str, source: Source, stencil: Stencil, region: Tile, whole_channels: bool) -> Path | None:
    """For a window of two axes. None if the lines under it are too large for the cache."""
    (down, across), dtype, channels = source.plan, source.dtype, len(region.channels)
    order = memory_order(source.x) if channels == source.x.shape[1] else planar(4)
    pixel = channels if order == interleaved(4) else 1
    rows = _most_rows(down, len(region[2]))
    pixel_bytes = pixel * dtype.itemsize * ((rows - 1) * down.stride + down.span + rows * (stencil.column is not None))
    if 2 * pixel_bytes * (across.span + across.stride) > _MOST_RING_BYTES:
        return None
    wide = min(
        len(region[3]), max(_RING_BYTES * (1 if rows > 1 else 8) // pixel_bytes, across.span) // across.stride + 1
    )
    # No sum depends on how the tiles are cut, so there need be no more of them than threads.
    is_copied = not (isinstance(source.x, np.ndarray) and _has_lines(source.x, pixel))
    cell_bytes = dtype.itemsize * (down.stride * across.stride if is_copied else 1)
    cells = min(_TILE_BYTES // cell_bytes, prod(region.shape) // workers.available_threads() + 1)
    least = (1, channels if whole_channels else pixel, 2 * down.span // down.stride + 1, wide)
    most = block((*region.shape[:3], wide), cells, order, least)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        is_usable = target is not None and _has_lines(target, pixel)
        out = target if target is not None and is_usable else scratch.array("out", tile.shape, dtype, order)
        own = stencil
        if stencil.kernels is not None and len(stencil.kernels) > 1:
            own = stencil._replace(kernels=stencil.kernels[tile.slices[1]])
        if is_copied:
            _slide(*_copied(source, tile, scratch, order, pixel), own, out, pixel, scratch)
        else:
            assert isinstance(source.x, np.ndarray)
            _slide(source._replace(x=source.x[tile.slices[:2]]), tile, own, out, pixel, scratch)
        return out

    lengths = (len(axis.cells(range(side))) for axis, side in zip(source.plan, most[2:], strict=True))
    worker_bytes = dtype.itemsize * prod(most[:2]) * (2 * prod(most[2:]) + is_copied * prod(lengths))
    worker_bytes += pixel_bytes * (wide * across.stride + across.span)
    return Path(name, dtype, compute, most, worker_bytes, pixel)


def _most_rows(down: Axis, height: int) -> int:
    return min(height, 8 if registers() == 32 and down.stride == 1 else 4)


def _has_lines(array: Array, pixel: int) -> bool:
    item, (_, channel, _, across) = array.itemsize, array.strides
    is_unbroken = (pixel == 1 or channel == item) and (array.shape[3] == 1 or across == pixel * item)
    is_plain = array.dtype.kind in "ui" or array.dtype.char in "fd"
    return is_unbroken and is_plain and array.dtype.isnative and array.flags.aligned


def _copied(source: Source, tile: Tile, scratch: Scratch, order: Shape, pixel: int) -> tuple[Source, Tile]:
    """A padded copy of a tile's planes, for where the kernel cannot read them."""
    x = source._replace(copy=transpose.copy).under(tile, scratch, order)
    if not _has_lines(x, pixel):
        x = x.transpose(order).copy().transpose(np.argsort(order))
    plan = Plan(axis._replace(length=length, before=0) for axis, length in zip(source.plan, x.shape[2:], strict=True))
    return source._replace(x=x, plan=plan), Tile.whole(tile.shape)


def _slide(source: Source, tile: Tile, stencil: Stencil, out: Array, pixel: int, scratch: Scratch) -> None:
    x, (down, across), dtype, kernels = source.x, source.plan, out.dtype, stencil.kernels
    assert isinstance(x, np.ndarray)
    lanes, x_steps, out_steps, (height, width) = lanes_of(dtype), steps(x), steps(out), out.shape[2:]
    by_lane = kernels is not None and len(kernels) > 1 and pixel > 1
    rows = -(-height // -(-height // _most_rows(down, height)))
    count = min(2 if rows > 2 else 8, -(-width * pixel // lanes))
    vectors, picks, starts = _vectors(width, pixel, across.stride, lanes, count, by_lane * source.plan.taps)
    last = Sweep(
        "weights" if by_lane else stencil.combine,
        down.kernel,
        down.stride,
        down.dilation,
        across.stride,
        picks,
        rows,
        count,
    )
    first, first_vectors, columns = None, vectors, grid((across.kernel,), (across.dilation * pixel,))
    line_cells = len(across.cells(tile[3])) * pixel
    if stencil.column is not None:
        first, last = last._replace(picks=()), last._replace(high=1, stride=1, dilation=1)
        first_vectors = _vectors(line_cells, 1, 1, lanes, count, 0)[0]

    # Vectors may read past a line's end. An odd pitch keeps the lines from competing for the same part of the cache.
    read = vectors.reach[1] + columns.reach[1] + max(picks, default=0) + lanes
    pitch = (max(read, line_cells) // lanes + 1 | 1) * lanes
    reach = (first or last).reach
    ring, between = scratch.array("ring", (reach, pitch), dtype), scratch.array("between", (rows, pitch), dtype)
    ring.fill(source.fill)
    if first:
        between.fill(0)
    lines = _lines(down, tile[2], source.mode, x_steps[2], reach, pitch)
    copies, copied = _runs(across, tile[3], source.mode, pixel)

    weights = np.zeros(1, dtype) if kernels is None else kernels.transpose(0, 2, 1)
    if by_lane:
        weights = weights[(starts[:, None] + np.arange(lanes)) % pixel].transpose(0, 2, 3, 1)
    weights = np.ascontiguousarray(weights)
    per_plane = weights[0].size if len(weights) > 1 and not by_lane else 0
    planes = grid((len(out), out.shape[1] // pixel), x_steps[:2], out_steps[:2], (0, per_plane))
    if kernels is not None:
        taps = run_of(across.kernel * last.high * (lanes if by_lane else 1))
        inside(weights, planes.reaches[2], vectors.reaches[3], taps)
    with watching(scratch, dtype) as watch:
        slide(
            dtype,
            inside(x, planes.reaches[0], lines.reaches[1], copied),
            np.full(1, source.fill, dtype),
            inside(ring, lines.reach, run_of(pitch)),
            between,
            inside(out, planes.reaches[1], run_of(height, out_steps[2]), run_of(width * pixel)),
            watch,
            planes,
            lines,
            copies,
            weights,
            columns,
            vectors,
            weights if stencil.column is None else inside(stencil.column, run_of(down.kernel)),
            first_vectors,
            pitch,
            height,
            x_steps[2],
            out_steps[2],
            first=first,
            last=last,
        )


@lru_cache(32)
def _vectors(
    width: int, pixel: int, stride: int, lanes: int, at_once: int, taps: int
) -> tuple[Table, tuple[int, ...], Array]:
    """The table of a line's vectors, the cells that their lanes take, and the channels that they start with.

    Weights of `taps` vectors follow each other for each such channel.
    """
    picks: tuple[int, ...] = ()
    if stride == 1 and not (taps and pixel >= lanes):
        targets = np.arange(0, width * pixel, lanes)
        sources, counts = targets, width * pixel - targets
    elif 2 * pixel > lanes:  # A vector lies within one pixel.
        places, channels = np.divmod(np.arange(width * -(-pixel // lanes)), -(-pixel // lanes))
        channels *= lanes
        sources, targets, counts = places * stride * pixel + channels, places * pixel + channels, pixel - channels
    else:
        pixels = max(1, min(lanes // pixel, 4 * lanes // (pixel * stride)))
        picks = tuple(lane // pixel % pixels * stride * pixel + lane % pixel for lane in range(lanes))
        targets = np.arange(0, width * pixel, pixels * pixel)
        sources, counts = targets * stride, np.minimum(pixels * pixel, width * pixel - targets)
    starts, numbers = np.unique(targets % pixel, return_inverse=True)
    # The channels repeat with some period. A block takes vectors that lie a period apart, so that they share weights.
    period = len(starts) if taps else 1
    columns = (sources, targets, counts, numbers * taps * lanes)
    padded = (np.pad(each, (0, -len(targets) % (at_once * period))) for each in columns)
    return Table(*(each.reshape(-1, at_once, period).swapaxes(1, 2).ravel() for each in padded)), picks, starts


@lru_cache(64)
def _lines(axis: Axis, outputs: range, mode: str, step: int, slots: int, pitch: int) -> Table:
    """For each line under the windows: its place in the ring and in the input, and whether it is constant padding."""
    cells = axis.cells(outputs)
    sources = np.full(len(cells), -1)
    for target, source in runs((cells,), axis.length, mode):
        shown = range(axis.length)[source]
        sources[target] = np.arange(shown.start, shown.stop, shown.step)
    return Table(np.arange(len(cells)) % slots * pitch, np.maximum(sources, 0) * step, sources < 0)


@lru_cache(64)
def _runs(axis: Axis, outputs: range, mode: str, pixel: int) -> tuple[Table, tuple[int, int]]:
    """The unbroken stretches of a line: where each goes, where it comes from and its length. Then their reach."""
    found = []
    for target, source in runs((axis.cells(outputs),), axis.length, mode):
        places, shown = range(target.start, target.stop), range(axis.length)[source]
        if shown.step == 1 and len(shown) == len(places):
            found.append((places[0], shown[0], len(places)))
        else:
            found += [(place, shown[number % len(shown)], 1) for number, place in enumerate(places)]
    targets, sources, lengths = np.array(found, np.int64).reshape(-1, 3).T * pixel
    return Table(targets, sources, lengths), (0, int((sources + lengths).max(initial=1)) - 1)
