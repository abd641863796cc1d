"""Copying between arrays with different memory orders, by transposing squares of vectors in registers."""

from collections.abc import Iterator
from functools import lru_cache

from convcli.engine.arrays import Array, copy_into
from convcli.geometry import Shape
from convcli.native.llvm import Code, Memory, TableRows, Value, kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, reach_of

_BAND = 256  # This many cells of each row are done at a time, so that both arrays stay in the cache.


def copy(target: Array, values: Array) -> None:
    """Do `target[...] = values`, with the compiled kernel if that is a transpose of a type that it supports."""
    is_supported = target.dtype == values.dtype and target.dtype.char in "fdi" and values.flags.aligned
    tables = None
    if is_supported and target.shape == values.shape:
        tables = _tables(target.shape, cell_strides(values), cell_strides(target))
    if tables is None:
        copy_into(target, values)
        return
    matrices, rows, columns = tables
    values = check_bounds(values, matrices.reaches[0], rows.reach, reach_of(columns.count))
    target = check_bounds(target, matrices.reaches[1], columns.reach, reach_of(rows.count))
    _transpose(target.dtype, values, target, matrices, rows, columns, is_tall=rows.count > columns.count)


@lru_cache(64)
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
    matrices: TableRows,
    rows: TableRows,
    columns: TableRows,
    *,
    is_tall: bool,
) -> None:
    side = code.lanes
    last_row = rows.count - 1
    last_column = columns.count - 1
    for source_at, target_at in matrices:
        for top, left in _squares(code, rows.count, columns.count, is_tall):
            source_corner = source + (source_at + left)
            target_corner = target + (target_at + top)
            for row_mask, column_mask in code.masks(columns.count - left, rows.count - top):
                square = [source_corner.vector(rows[(top + row).min(last_row)], row_mask) for row in range(side)]
                # Columns past the end land on the last one, which is therefore stored after them.
                for column, vector in reversed(list(enumerate(_transposed(square)))):
                    target_corner.store(columns[(left + column).min(last_column)], vector, column_mask)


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
