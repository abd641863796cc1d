"""A window that slides over each plane on its own: a filter per channel, a maximum or a sum.

A line is one row of a plane or, where channels are interleaved, of all of them. Each line of the input is copied once
into a ring in the cache, where it gets its padding and its type. Vectors run along the lines, and each one that is
loaded serves several rows of the output, or loading would be the limit.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel
from convcli.engine.compiled.watch import note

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
