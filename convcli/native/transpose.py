"""Copying between arrays whose cells lie in different orders, a square of vectors at a time."""

from collections.abc import Iterator
from functools import lru_cache

from convcli.engine.arrays import Array, copy_into
from convcli.geometry import Shape
from convcli.native.llvm import Code, Memory, Rows, Value, kernel
from convcli.native.tables import Table, grid, inside, run_of, steps

_BAND = 256  # Of each row at a time, so that both sides stay in the cache.


def copy(target: Array, values: Array) -> None:
    """`target[...] = values`."""
    is_plain = target.dtype == values.dtype and target.dtype.char in "fdi" and values.flags.aligned
    tables = is_plain and target.shape == values.shape and _tables(target.shape, steps(values), steps(target))
    if not tables:
        copy_into(target, values)
        return
    others, rows, columns = tables
    values = inside(values, others.reaches[0], rows.reach, run_of(columns.count))
    target = inside(target, others.reaches[1], columns.reach, run_of(rows.count))
    _transpose(target.dtype, values, target, others, rows, columns, is_tall=rows.count > columns.count)


@lru_cache(64)
def _tables(shape: Shape, source: Shape, target: Shape) -> tuple[Table, Table, Table] | None:
    """Rows are unbroken in the source and columns in the target. None if there are not both."""
    left = [axis for axis, size in enumerate(shape) if size > 1]

    def take_unbroken(own: Shape, other: Shape) -> list[int]:
        taken: list[int] = []
        length = 1
        while found := [axis for axis in left if own[axis] == length and other[axis] != 1]:
            left.remove(found[0])
            taken.insert(0, found[0])
            length *= shape[found[0]]
        return taken

    def table(axes: list[int], *arrays: Shape) -> Table:
        return grid(*(tuple(each[axis] for axis in axes) for each in (shape, *arrays)))

    along_row, along_column = take_unbroken(source, target), take_unbroken(target, source)
    if not along_row or not along_column:
        return None
    return table(left, source, target), table(along_column, source), table(along_row, target)


@kernel
def _transpose(
    code: Code, source: Memory, target: Memory, others: Rows, rows: Rows, columns: Rows, *, is_tall: bool
) -> None:
    side, last_row, last_column = code.lanes, rows.count - 1, columns.count - 1
    for source_at, target_at in others:
        for top, left in _squares(code, rows.count, columns.count, is_tall):
            read, written = source + (source_at + left), target + (target_at + top)
            for across, down in code.masks(columns.count - left, rows.count - top):
                square = [read.vector(rows[(top + row).min(last_row)], across) for row in range(side)]
                # Columns past the end land on the last one, which is therefore stored after them.
                for column, vector in reversed(list(enumerate(_transposed(square)))):
                    written.store(columns[(left + column).min(last_column)], vector, down)


def _squares(code: Code, rows: Value, columns: Value, is_tall: bool) -> Iterator[tuple[Value, Value]]:
    """Along the longer side first, where memory is read or written in a few long streams."""
    long, short = (rows, columns) if is_tall else (columns, rows)
    for band in code.loop(0, long, _BAND):
        for across in code.loop(0, short, code.lanes):
            for along in code.loop(band, (band + _BAND).min(long), code.lanes):
                yield (along, across) if is_tall else (across, along)


def _transposed(square: list[Value]) -> list[Value]:
    """Swap the corners of ever smaller blocks."""
    side = len(square)
    for size in (2**power for power in range(side.bit_length() - 1)):
        upper = [lane - size + side if lane & size else lane for lane in range(side)]
        lower = [lane + size for lane in upper]
        square = [
            square[row - size].pick(lower, square[row]) if row & size else square[row].pick(upper, square[row + size])
            for row in range(side)
        ]
    return square
