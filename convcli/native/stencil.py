"""Windows that slide over one plane at a time, on the kernel of stencil.py."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, interleaved, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry, runs
from convcli.native import transpose
from convcli.native.llvm import Code, Memory, Rows, Value, kernel, lanes_of, registers
from convcli.native.overflow import note, watching
from convcli.native.tables import Reach, Table, grid, inside, run_of, steps

_TILE_BYTES = 2**23
_RING_BYTES = 2**19 + 2**18
_MOST_LINES = 2**15  # in a tile, which bounds the tables


class Stencil(NamedTuple):
    combine: str
    """`max`, `sum` or `weight`."""
    kernels: Array | None = None
    """(filters, channels / groups, FH, FW), or one for all channels. With `column`, they are one row high."""
    column: Array | None = None
    """A pass down the columns comes first."""
    per_group: int = 1
    """The filters that read the same channels."""

    @property
    def depth(self) -> int:
        """The channels that each filter sums."""
        return 1 if self.kernels is None else self.kernels.shape[1]


def stencil_backend(
    name: str, source: PaddedInput, stencil: Stencil, region: Tile, least_channels: int, order: Shape
) -> Backend:
    """For a window of two axes. In the interleaved `order`, each filter must have a channel to itself."""
    (down, across), dtype, per_group, depth = source.geometry, source.dtype, stencil.per_group, stencil.depth
    pixel = len(region.channels) if order == interleaved(4) else 1
    is_copied = not (isinstance(source.x, np.ndarray) and _has_lines(source.x, pixel))
    rows = _most_rows(down, len(region[2]))
    pixel_bytes = pixel * dtype.itemsize * ((rows - 1) * down.stride + down.span + rows * (stencil.column is not None))
    wide = max(_RING_BYTES * (1 if rows > 1 else 8) // pixel_bytes, across.span) // across.stride + 1
    least = (1, max(least_channels, pixel, per_group), 2 * down.span // down.stride + 1, wide)
    cells = _TILE_BYTES // (dtype.itemsize * (down.stride * across.stride * depth if is_copied else min(depth, 4)))
    cells = min(cells, _MOST_LINES * min(wide, len(region[3])) * pixel // depth)

    def tile_of(cells: int) -> Shape:
        images, channels, *sides = tile_shape((*region.shape[:3], min(wide, len(region[3]))), cells, order, least)
        return images, channels // per_group * per_group, *sides

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        is_usable = target is not None and _has_lines(target, pixel)
        out = target if target is not None and is_usable else scratch.array("out", tile.shape, dtype, order)
        own, first, stop = stencil, tile.channels.start, tile.channels.stop
        if stencil.kernels is not None and len(stencil.kernels) > 1:
            own = stencil._replace(kernels=stencil.kernels[first:stop])
        read = tile.with_channels(range(first // per_group * depth, stop // per_group * depth))
        if is_copied:
            _slide(*_copied(source, read, scratch, order, pixel), own, out, pixel, scratch)
        else:
            assert isinstance(source.x, np.ndarray)
            _slide(source._replace(x=source.x[read.slices[:2]]), read, own, out, pixel, scratch)
        return out

    most = tile_of(cells)
    high, long = (len(axis.cells(range(side))) for axis, side in zip(source.geometry, most[2:], strict=True))
    held = prod(most[:2]) * (2 * prod(most[2:]) + is_copied * high * long * depth)
    # No sum depends on how the tiles are cut, so there need be no more of them than threads.
    most = tile_of(min(cells, prod(region.shape) // workers.available_threads() + 1))
    return Backend(name, dtype, compute, most, held * dtype.itemsize + pixel_bytes * long, pixel * per_group)


def _most_rows(down: Axis, height: int) -> int:
    return min(height, 8 if registers() == 32 and down.stride == 1 else 4)


def _has_lines(array: Array, pixel: int) -> bool:
    item, (_, channel, _, across) = array.itemsize, array.strides
    is_unbroken = (pixel == 1 or channel == item) and (array.shape[3] == 1 or across == pixel * item)
    is_plain = array.dtype.kind in "ui" or array.dtype.char in "fd"
    return is_unbroken and is_plain and array.dtype.isnative and array.flags.aligned


def _copied(source: PaddedInput, tile: Tile, scratch: Scratch, order: Shape, pixel: int) -> tuple[PaddedInput, Tile]:
    """A padded copy of a tile's planes, for where the kernel cannot read them."""
    x = source._replace(copy=transpose.copy).under(tile, scratch, order)
    if not _has_lines(x, pixel):
        x = x.transpose(order).copy().transpose(np.argsort(order).tolist())
    geometry = WindowGeometry(
        axis._replace(length=length, before=0) for axis, length in zip(source.geometry, x.shape[2:], strict=True)
    )
    return source._replace(x=x, geometry=geometry), Tile.whole(tile.shape)


def _slide(source: PaddedInput, tile: Tile, stencil: Stencil, out: Array, pixel: int, scratch: Scratch) -> None:
    x, (down, across), dtype, kernels = source.x, source.geometry, out.dtype, stencil.kernels
    assert isinstance(x, np.ndarray)
    lanes, x_steps, out_steps, (height, width) = lanes_of(dtype), steps(x), steps(out), out.shape[2:]
    by_lane = kernels is not None and len(kernels) > 1 and pixel > 1
    rows = -(-height // -(-height // _most_rows(down, height)))
    count = min(2 if rows > 2 else 8, -(-width * pixel // lanes))
    vectors, picks, starts = vectors_of(width, pixel, across.stride, lanes, count, by_lane * source.geometry.taps)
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
        first_vectors = vectors_of(line_cells, 1, 1, lanes, count, 0)[0]

    # Vectors may read past a line's end. An odd pitch keeps the lines from competing for the same part of the cache.
    read = vectors.reach[1] + columns.reach[1] + max(picks, default=0) + lanes
    pitch = (max(read, line_cells) // lanes + 1 | 1) * lanes
    reach = (first or last).reach
    ring, between = scratch.array("ring", (reach, pitch), dtype), scratch.array("between", (rows, pitch), dtype)
    lines = lines_of(down, tile[2], source.mode, x_steps[2], reach, pitch)
    copies, copied, (start, stop) = runs_of(across, tile[3], source.mode, pixel)
    ring[:, :start] = ring[:, stop:] = source.fill
    if first:
        between[:, line_cells:] = 0

    weights = np.zeros(1, dtype) if kernels is None else kernels.swapaxes(2, 3)
    if by_lane:
        weights = weights[(starts[:, None] + np.arange(lanes)) % pixel, 0].transpose(0, 2, 3, 1)
    weights = np.ascontiguousarray(weights)
    per_filter = weights[0].size if len(weights) > 1 and not by_lane else 0
    per_group, depth = stencil.per_group, stencil.depth
    planes = grid(
        (len(out), out.shape[1] // pixel // per_group, per_group, depth),
        (x_steps[0], x_steps[1] * depth, 0, x_steps[1]),
        (out_steps[0], out_steps[1] * per_group, out_steps[1], 0),
        (0, per_filter * per_group, per_filter, source.geometry.taps),
        (0, 0, 0, 1),
    )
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
            adds=depth > 1,
        )


# The tables that lead the kernel of stencil.py down a plane and along its lines.


@lru_cache(16)
def vectors_of(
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


@lru_cache(32)
def lines_of(axis: Axis, outputs: range, mode: str, step: int, slots: int, pitch: int) -> Table:
    """For each line under the windows: its place in the ring and in the input, and whether it is constant padding."""
    cells = axis.cells(outputs)
    sources = np.full(len(cells), -1)
    for target, source in runs((cells,), axis.length, mode):
        shown = range(axis.length)[source]
        sources[target] = np.arange(shown.start, shown.stop, shown.step)
    return Table(np.arange(len(cells)) % slots * pitch, np.maximum(sources, 0) * step, sources < 0)


@lru_cache(32)
def runs_of(axis: Axis, outputs: range, mode: str, pixel: int) -> tuple[Table, Reach, Reach]:
    """A line's unbroken stretches, as (target, source, length); what they read; and the ends of what they fill."""
    found = []
    for target, source in runs((axis.cells(outputs),), axis.length, mode):
        places, shown = range(target.start, target.stop), range(axis.length)[source]
        if shown.step == 1 and len(shown) == len(places):
            found.append((places[0], shown[0], len(places)))
        else:
            found += [(place, shown[number % len(shown)], 1) for number, place in enumerate(places)]
    targets, sources, lengths = np.array(found, np.int64).reshape(-1, 3).T * pixel
    filled = (int(targets.min()), int((targets + lengths).max())) if found else (0, 0)
    return Table(targets, sources, lengths), (0, int((sources + lengths).max(initial=1)) - 1), filled


# A window that slides over each plane on its own: a filter per channel, a maximum or a sum.
#
# A line is one row of a plane or, where channels are interleaved, of all of them. Each line of the input is copied once
# into a ring in the cache, where it gets its padding and its type. Vectors run along the lines, and each one that is
# loaded serves several rows of the output, or loading would be the limit.


_MOST_PREFETCHED = 4  # cells for each output
_BAND = 8  # A high window is taken this many rows at a time, which keeps the code short and the sums' error small.


Vectors = list[list[Value]]
"""For each vector of a block: where it is read and written, how many lanes count, and where its weights are."""
Sums = dict[tuple[int, int], Value]
"""By row and vector."""


class Sweep(NamedTuple):
    """What the code of one pass depends on."""

    combine: str
    """`max`, `sum`, `weight` for one weight in all lanes, or `weights` for one in each."""
    high: int
    stride: int
    dilation: int
    step: int
    """The stride along the line."""
    picks: tuple[int, ...]
    """Under such a stride, the cell that each lane takes."""
    rows: int
    vectors: int

    @property
    def reach(self) -> int:
        """The lines that a block of output rows reads."""
        return (self.rows - 1) * self.stride + (self.high - 1) * self.dilation + 1


@kernel
def slide(
    code: Code,
    x: Memory,
    fill: Memory,
    ring: Memory,
    between: Memory,
    out: Memory,
    watch: Memory,
    planes: Rows,
    lines: Rows,
    runs: Rows,
    weights: Memory,
    columns: Rows,
    vectors: Rows,
    first_weights: Memory,
    first_vectors: Rows,
    pitch: Value,
    height: Value,
    x_step: Value,
    out_step: Value,
    *,
    first: Sweep | None,
    last: Sweep,
    adds: bool,
) -> None:
    """With two sweeps, the first goes down the columns and leaves its lines `between`. The last goes along them.

    If it `adds`, a filter's later channels add to what its first one stored.
    """
    down, watched = first or last, None if last.combine == "max" else watch
    for x_at, out_at, weights_at, channel in planes:
        done = {"lines": code.index(0)}
        for wanted_top in code.loop(0, height, down.rows, carrying=done):
            top = wanted_top.min(height - down.rows)  # The last block overlaps the one before.
            start = top * down.stride
            for line in code.loop(done["lines"], start + down.reach):
                slot, source, is_padding = lines.row(line)
                _stage(code, x + (x_at + source), is_padding, fill, ring + slot, runs)
            done["lines"] = start + down.reach
            coming = x + (x_at + lines.row(start + (down.reach - 1))[1] + x_step)

            def in_ring(line: Value, start: Value = start) -> Memory:
                return ring + lines[start + line]

            def in_between(line: Value) -> Memory:
                return between + line * pitch

            if first:
                for _, block in _blocks(code, first, first_vectors):
                    sums = _sums(code, first, block, in_ring, first_weights, None)
                    _store(code, sums, block, [in_between(code.index(row)) for row in range(first.rows)], None)
            targets = [out + (out_at + (top + row) * out_step) for row in range(last.rows)]
            for number, block in _blocks(code, last, vectors):
                _prefetch(coming + number * (code.lanes * last.step), x_step, down, code.lanes * last.step)
                sums = _sums(code, last, block, in_between if first else in_ring, weights + weights_at, columns)
                for is_later in code.either(code.index(0) < channel) if adds else [False]:
                    _store(code, sums, block, targets, watched, wanted_top - top if is_later else None)


def _stage(code: Code, line: Memory, is_padding: Value, fill: Memory, slot: Memory, runs: Rows) -> None:
    for target_at, source_at, length in runs:
        target, cells = slot + target_at, line + source_at
        for from_input in code.either(is_padding < 1):
            last = {"at": code.index(0)}
            for at in code.loop(0, length - code.lanes, code.lanes, carrying=last):
                target.store(at, cells.vector(at) if from_input else fill.splat())
                last["at"] = at + code.lanes
            mask = code.mask(length - last["at"])
            target.store(last["at"], cells.vector(last["at"], mask) if from_input else fill.splat(), mask)


def _prefetch(lines: Memory, apart: Value, sweep: Sweep, cells_per_vector: int) -> None:
    """The next lines arrive from memory, piece by piece, while these are worked on."""
    for row in range(sweep.rows * sweep.stride if sweep.stride * sweep.step <= _MOST_PREFETCHED else 0):
        line = lines + apart * row
        for at in range(0, sweep.vectors * cells_per_vector, lines.cache_line):
            line.prefetch(at)


def _blocks(code: Code, sweep: Sweep, vectors: Rows) -> Iterator[tuple[Value, Vectors]]:
    for first in code.loop(0, vectors.count, sweep.vectors):
        yield first, [vectors.row(first + vector) for vector in range(sweep.vectors)]


def _sums(
    code: Code, sweep: Sweep, block: Vectors, line_at: Callable[[Value], Memory], weights: Memory, columns: Rows | None
) -> Sums:
    per_tap = code.lanes if sweep.combine == "weights" else 1
    keys = [(row, vector) for row in range(sweep.rows) for vector in range(sweep.vectors)]

    def band(first_tap: Value, taps: int) -> Sums:
        readers: dict[int, list[tuple[int, int]]] = {}
        for row, tap in product(range(sweep.rows), range(taps)):
            readers.setdefault(row * sweep.stride + tap * sweep.dilation, []).append((row, tap))
        lines = {number: line_at(first_tap * sweep.dilation + number) for number in sorted(readers)}
        sums = dict.fromkeys(keys, code.constant(-float("inf") if sweep.combine == "max" else 0))
        for column in code.loop(0, columns.count, carrying=sums) if columns else [code.index(0)]:
            own = weights + (block[0][3] + (column * sweep.high + first_tap) * per_tap)
            factor = cache(own.splat if per_tap == 1 else lambda tap, own=own: own.vector(tap * per_tap))
            places = [each[0] + columns[column] if columns else each[0] for each in block]
            for (number, line), (vector, at) in product(lines.items(), enumerate(places)):
                cells = _load(code, sweep, line + at)
                for row, tap in readers[number]:
                    if sweep.combine in ("max", "sum"):
                        sums[row, vector] = _joined(sweep, sums[row, vector], cells)
                    else:
                        sums[row, vector] = sums[row, vector].plus_product(cells, factor(tap))
        return sums

    banded = max(0, sweep.high - 3) // _BAND * _BAND
    sums = band(code.index(banded), sweep.high - banded)
    for first_tap in code.loop(0, banded, _BAND, carrying=sums) if banded else ():
        sums.update({key: _joined(sweep, sums[key], more) for key, more in band(first_tap, _BAND).items()})
    return sums


def _load(code: Code, sweep: Sweep, cells: Memory) -> Value:
    if not sweep.picks:
        return cells.vector()
    return cells.vector(lanes=(max(sweep.picks) // code.lanes + 1) * code.lanes).pick(sweep.picks)


def _joined(sweep: Sweep, a: Value, b: Value) -> Value:
    return a.is_nan().choose(a, a.max(b)) if sweep.combine == "max" else a + b


def _store(
    code: Code, sums: Sums, block: Vectors, targets: list[Memory], watch: Memory | None, repeated: Value | None = None
) -> None:
    """With `repeated`, sums are added, but for that many rows at the top: the block before has done those."""
    for masks in code.masks(*(count for _, _, count, _ in block)):
        totals = []
        for (row, vector), total in sums.items():
            if repeated:
                total = targets[row].vector(block[vector][1], masks[vector]) + (repeated < row + 1).choose(total, 0)
            targets[row].store(block[vector][1], total, masks[vector])
            totals.append(total)
        if watch:
            note(code, watch, totals)
