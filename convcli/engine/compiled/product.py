"""The matrix product of im2col.py, for matrices that are never copied together.

Cell (row, k) of `col` is at `rows[row] + depth[k]` in the input. Two such tables describe any rank, stride, dilation
and layout, and exchanging them gives `col.T`. Only the other factor is packed, into panels a few vectors wide.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.compiled import transpose
from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel, lanes_of, registers
from convcli.engine.compiled.tables import Table, grid, inside, offsets, run_of, steps
from convcli.engine.compiled.watch import note, watching
from convcli.geometry import Shape

_DEPTH_AT_ONCE = 192  # Sums are made in blocks, which keeps their error small and a panel in the cache.
_ROW_BLOCKS_AT_ONCE = 24


class Block(NamedTuple):
    """The sums that are held in registers."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def for_columns(cls, runs: int, run: int, dtype: np.dtype) -> Block:
        lanes = lanes_of(dtype)
        needed = runs * -(-run // lanes)
        widths = (4, 3, 5, 2) if registers() == 32 else (2, 3)
        vectors = 1 if needed == 1 else min(widths, key=lambda width: (-needed % width) * 8 // needed)
        return cls(min(10, (registers() - 1) // vectors - 1), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def panels_shape(groups: int, depth: int, columns: int, block: Block) -> Shape:
    return groups, -(-columns // block.width), depth, block.width


def pack(matrix: Array, panels: Array) -> None:
    """`matrix` is (groups, depth..., columns). Columns past its last are 0."""
    groups, *depth, columns = matrix.shape
    count, width = panels.shape[1], panels.shape[3]
    shaped = panels.reshape(groups, count, *depth, width)
    whole, rest = divmod(columns, width)
    if whole:
        split = matrix[..., : whole * width].reshape(groups, *depth, whole, width)
        transpose.copy(shaped[:, :whole], split.transpose(0, -2, *range(1, len(depth) + 1), -1))
    if rest:
        shaped[:, whole] = 0
        transpose.copy(shaped[:, whole, ..., :rest], matrix[..., -rest:])


def multiply(a: Array, panels: Array, out: Array, row_axes: int, block: Block, scratch: Scratch, adds: bool) -> None:
    """`out = a @ panels`, or `+=`, in which case cells of `out` may coincide.

    `a` is (groups, rows..., depth...), and `out` is (groups, rows..., columns...) with its last axis unbroken. In the
    panels, each such unbroken run starts a new vector.
    """
    split, a_steps, out_steps = 1 + row_axes, steps(a), steps(out)
    groups = grid(a.shape[:1], a_steps[:1], steps(panels)[:1], out_steps[:1])
    rows = grid(a.shape[1:split], a_steps[1:split], out_steps[1:split])
    depth = grid(a.shape[split:], a_steps[split:])
    vectors, along_row = _vectors(out.shape[split:], out_steps[split:], block)
    with watching(scratch, out.dtype) as watch:
        _multiply(
            out.dtype,
            inside(a, groups.reaches[0], rows.reaches[0], depth.reach),
            inside(panels, groups.reaches[1], run_of(vectors.count * block.lanes * depth.count)),
            inside(out, groups.reaches[2], rows.reaches[1], along_row),
            watch,
            groups,
            rows,
            depth,
            vectors,
            int(adds),
            block=block,
            is_planar=abs(a_steps[-1]) > 1,
        )


@lru_cache(64)
def _vectors(shape: Shape, steps: Shape, block: Block) -> tuple[Table, tuple[int, int]]:
    """Where each vector of a row goes and how many of its lanes count, and the reach of them all."""
    starts = np.arange(0, shape[-1], block.lanes)
    places = np.add.outer(offsets(shape[:-1], steps[:-1]), starts).ravel()
    counts = np.tile(np.minimum(block.lanes, shape[-1] - starts), prod(shape[:-1]))
    unused = (0, -len(places) % block.vectors)
    return Table(np.pad(places, unused), np.pad(counts, unused)), (int(places.min()), int((places + counts).max()) - 1)


def block_sums(
    code: Code, block: Block, rows: list[Memory], offset: Callable[[Value], Value], panel: Memory, depth: list[Value]
) -> list[list[Value]]:
    """The innermost loop, from `depth[0]` to `depth[1]`. It gives a list of vectors for each row."""
    sums = {(row, vector): code.constant(0) for row in range(block.rows) for vector in range(block.vectors)}
    for k in code.loop(depth[0], depth[1], carrying=sums):
        at, line = offset(k), panel + k * block.width
        factors = [line.vector(vector * block.lanes) for vector in range(block.vectors)]
        for row, cells in enumerate(rows):
            cell = cells.splat(at)
            for vector, factor in enumerate(factors):
                sums[row, vector] = sums[row, vector].plus_product(cell, factor)
    return [[sums[row, vector] for vector in range(block.vectors)] for row in range(block.rows)]


@kernel
def _multiply(
    code: Code,
    a: Memory,
    panels: Memory,
    out: Memory,
    watch: Memory,
    groups: Rows,
    rows: Rows,
    depth: Rows,
    vectors: Rows,
    adds: Value,
    *,
    block: Block,
    is_planar: bool,
) -> None:
    def add_block(a: Memory, panel: Memory, out: Memory, top: Value, first_vector: Value, start: Value) -> None:
        numbers = [(top + row).min(rows.count - 1) for row in range(block.rows)]
        coming = a + rows[(top + (8 if is_planar else 2) * block.rows).min(rows.count - 1)]

        def offset(k: Value) -> Value:
            """Later rows arrive from memory while these are worked on."""
            at = depth[k]
            coming.prefetch(at if is_planar else k * block.rows)
            return at

        stop = (start + _DEPTH_AT_ONCE).min(depth.count)
        sums = block_sums(code, block, [a + rows[row] for row in numbers], offset, panel, [start, stop])
        targets = [out + rows.row(number)[1] for number in numbers]
        for is_first in code.either(start + adds < 1):
            for vector, column in enumerate(zip(*sums, strict=True)):
                rows_left = None if is_first else rows.count - top
                _store(code, column, targets, vectors.row(first_vector + vector), rows_left, watch)

    at_once = _ROW_BLOCKS_AT_ONCE * block.rows
    for a_at, panels_at, out_at in groups:
        for first_row in code.loop(0, rows.count, at_once):
            for first_vector in code.loop(0, vectors.count, block.vectors):
                panel = panels + (panels_at + first_vector * block.lanes * depth.count)
                for start in code.loop(0, depth.count, _DEPTH_AT_ONCE):
                    for top in code.loop(first_row, (first_row + at_once).min(rows.count), block.rows):
                        add_block(a + a_at, panel, out + out_at, top, first_vector, start)


def _store(
    code: Code, sums: Sequence[Value], rows: list[Memory], vector: list[Value], rows_left: Value | None, watch: Memory
) -> None:
    """With `rows_left`, sums are added. Rows past those repeat the last, which must not get its sum twice."""
    place, count = vector
    for (mask,) in code.masks(count):
        totals = list(sums)
        for number, row in enumerate(rows):
            if rows_left:
                totals[number] = row.vector(place, mask) + (code.index(number) < rows_left).choose(sums[number], 0)
            row.store(place, totals[number], mask)
        note(code, watch, totals)
