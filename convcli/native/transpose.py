"""Copying between arrays with different memory orders, by transposing squares of vectors in registers."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.geometry import Shape
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of
from convcli.native.operations import Chain, Operations
from convcli.native.program import kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, reach_of

_BAND = 256  # This many cells of each row are done at a time, so that both arrays stay in the cache.


class _Form(NamedTuple):
    """What the code depends on about the matrices. A side that is shorter than a vector needs a mask, which is slow."""

    is_tall: bool
    has_few_rows: bool
    has_few_columns: bool


def try_copy(target: Array, values: Array, operations: Operations, dtype: np.dtype) -> bool:
    """Do `target[...] = values` if that is a transpose, and tell whether it was. Operands must be single numbers."""
    chain, operands, lookup_tables = Chain.split(operations)
    if target.shape != values.shape or any(operand.size > 1 for operand in operands):
        return False
    tables = _tables(target.shape, cell_strides(values), cell_strides(target))
    if tables is None:
        return False
    matrices, rows, columns = tables
    values = check_bounds(values, matrices.reaches[0], rows.reach, reach_of(columns.count))
    target = check_bounds(target, matrices.reaches[1], columns.reach, reach_of(rows.count))
    form = _Form(rows.count > columns.count, rows.count < lanes_of(dtype), columns.count < lanes_of(dtype))
    _transpose(dtype, values, target, operands, lookup_tables, matrices, rows, columns, form=form, chain=chain)
    return True


@lru_cache(256)
def _tables(
    shape: Shape, source_strides: Shape, target_strides: Shape
) -> tuple[OffsetTable, OffsetTable, OffsetTable] | None:
    """Describe a copy as a stack of matrices to transpose, and return the offsets of the matrices, rows and columns.

    Rows are contiguous in the source, and columns in the target. The result is None unless there are both.
    """
    remaining = [axis for axis, size in enumerate(shape) if size > 1]

    def take_contiguous(strides: Shape, other_strides: Shape) -> list[int]:
        taken: list[int] = []
        length = 1
        while candidates := [axis for axis in remaining if strides[axis] == length and other_strides[axis] != 1]:
            axis = candidates[0]
            remaining.remove(axis)
            taken.insert(0, axis)
            length *= shape[axis]
        return taken

    def select(numbers: Shape, axes: list[int]) -> Shape:
        return tuple(numbers[axis] for axis in axes)

    def table(axes: list[int], *strides_by_array: Shape) -> OffsetTable:
        return grid_table(select(shape, axes), *(select(strides, axes) for strides in strides_by_array))

    along_row = take_contiguous(source_strides, target_strides)
    along_column = take_contiguous(target_strides, source_strides)
    if not along_row or not along_column:
        return None
    matrices = table(remaining, source_strides, target_strides)
    return matrices, table(along_column, source_strides), table(along_row, target_strides)


@kernel
def _transpose(
    code: Code,
    source: Memory,
    target: Memory,
    operands: list[Memory],
    tables: list[Memory],
    matrices: TableRows,
    rows: TableRows,
    columns: TableRows,
    *,
    form: _Form,
    chain: Chain,
) -> None:
    numbers = [operand.splat() for operand in operands]
    side = code.lanes
    row_mask = code.mask(columns.count) if form.has_few_columns else None
    column_mask = code.mask(rows.count) if form.has_few_rows else None
    for source_at, target_at in matrices:
        for nominal_top, nominal_left in _squares(code, rows.count, columns.count, form.is_tall):
            # The last square overlaps the one before.
            top = nominal_top.min(rows.count - side).max(0)
            left = nominal_left.min(columns.count - side).max(0)
            row_numbers = [(top + row).min(rows.count - 1) if column_mask else top + row for row in range(side)]
            square = [source.vector(source_at + left + rows[number], row_mask) for number in row_numbers]
            for column, vector in enumerate(_transposed(square)):
                with code.when(columns.count > column) if row_mask else nullcontext():
                    place = target_at + top + columns[left + column]
                    target.store(place, chain.apply(vector, numbers, tables), column_mask)


def _squares(code: Code, rows: Value, columns: Value, is_tall: bool) -> Iterator[tuple[Value, Value]]:
    """Loop over the top left corners of the squares. The longer side goes first, so memory moves in long streams."""
    long, short = (rows, columns) if is_tall else (columns, rows)
    for band in code.loop(0, long, _BAND):
        for across in code.loop(0, short, code.lanes):
            for along in code.loop(band, (band + _BAND).min(long), code.lanes):
                yield (along, across) if is_tall else (across, along)


def _transposed(square: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping the off-diagonal corners of blocks of each size in turn."""
    side = len(square)
    for size in (2**power for power in range(side.bit_length() - 1)):
        upper = [lane - size + side if lane & size else lane for lane in range(side)]
        lower = [lane + size for lane in upper]
        square = [
            square[row - size].pick(lower, square[row]) if row & size else square[row].pick(upper, square[row + size])
            for row in range(side)
        ]
    return square
