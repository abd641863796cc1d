"""Copying an array of any strides, with a conversion of its type and with `Operation`s on each value.

This pads a patch, changes a layout, and is the whole of a layer that has no window.
"""

from functools import lru_cache

import numpy as np

from convcli.engine.arrays import Array, copy_into
from convcli.geometry import Shape
from convcli.native import transpose
from convcli.native.llvm import Code, Memory, TableRows, Value
from convcli.native.operations import Chain, Operations
from convcli.native.program import kernel, planner
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, is_readable, reach_of

_MIN_TRANSPOSED = 2048  # NumPy copies fewer cells sooner than a kernel is called.
_ANY_STEP = 2  # Along a run, an array's step is 0, 1, or anything else.


def copy(target: Array, values: Array, operations: Operations = (), dtype: np.dtype | None = None) -> None:
    """Do `target[...] = values`, after the operations. They work in `dtype`, or else in the type that suits both."""
    if dtype is None:
        dtype = _working_type(values.dtype, target.dtype)
    needs_kernel = operations or planner()
    may_transpose = is_readable(values) and is_readable(target) and (needs_kernel or target.size >= _MIN_TRANSPOSED)
    if may_transpose and transpose.try_copy(target, values, operations, dtype):
        return
    if not needs_kernel:
        copy_into(target, values)
        return
    if not is_readable(values):
        values = values.astype(dtype)
    chain, operands, tables = Chain.split(operations)
    arrays = [target, values, *operands]
    strides = tuple(_broadcast_strides(array, target.shape) for array in arrays)
    starts, (rows, length), row_steps, run_steps = _loops(target.shape, strides)
    for array, reach, row_step, run_step in zip(arrays, starts.reaches, row_steps, run_steps, strict=True):
        check_bounds(array, reach, reach_of(rows, row_step), reach_of(length, run_step))
    steps = tuple(step if step in (0, 1) else _ANY_STEP for step in run_steps)
    _copy(dtype, arrays, tables, starts, rows, length, list(row_steps), list(run_steps), steps=steps, chain=chain)


def _working_type(source: np.dtype, target: np.dtype) -> np.dtype:
    if target.kind == "f" or source.kind == "f":
        return np.result_type(*(dtype for dtype in (source, target) if dtype.kind == "f"), np.float32)
    return np.dtype(np.int64 if max(source.itemsize, target.itemsize) > 4 else np.int32)


def _broadcast_strides(array: Array, shape: Shape) -> Shape:
    if array.ndim != len(shape):
        assert array.size == 1
        return (0,) * len(shape)
    return tuple([stride if size > 1 else 0 for size, stride in zip(array.shape, cell_strides(array), strict=True)])


@lru_cache(256)
def _loops(shape: Shape, strides: tuple[Shape, ...]) -> tuple[OffsetTable, Shape, Shape, Shape]:
    """Describe a copy as three loops: over a table of starts, over rows, and along a run.

    Return that table, the lengths of the other two loops, and each array's steps in them. The first array sets the
    order, and axes that follow each other in every array become one.
    """
    axes: list[tuple[int, Shape]] = []
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[0][axis])):
        steps = tuple(array_strides[axis] for array_strides in strides)
        if axes and steps == tuple(axes[-1][0] * step for step in axes[-1][1]):
            axes[-1] = (axes[-1][0] * shape[axis], axes[-1][1])
        elif shape[axis] > 1:
            axes.append((shape[axis], steps))
    axes += [(1, (1,) + (0,) * (len(strides) - 1))] * 2
    (length, run_steps), (rows, row_steps), *outer = axes
    outer.reverse()
    columns = zip(*(steps for _, steps in outer), strict=True) if outer else [()] * len(strides)
    return grid_table(tuple(size for size, _ in outer), *columns), (rows, length), row_steps, run_steps


@kernel
def _copy(
    code: Code,
    arrays: list[Memory],
    tables: list[Memory],
    starts: TableRows,
    rows: Value,
    length: Value,
    row_steps: list[Value],
    run_steps: list[Value],
    *,
    steps: Shape,
    chain: Chain,
) -> None:
    """`arrays` are the target, the values and the operands. `steps` says which of them are contiguous along a run."""

    def one_vector(runs: list[Memory], at: Value) -> None:
        places = [at * run_step if step == _ANY_STEP else at for step, run_step in zip(steps, run_steps, strict=True)]
        value, *operands = (
            run.load(place) if step else run.splat()
            for run, place, step in list(zip(runs, places, steps, strict=True))[1:]
        )
        value = value.astype(code.dtype, is_signed=runs[1].dtype.kind != "u")
        runs[0].store(places[0], chain.apply(value, operands, tables))

    for offsets in starts:
        for row in code.loop(0, rows):
            runs = [
                array + (offset + row * step) for array, offset, step in zip(arrays, offsets, row_steps, strict=True)
            ]
            in_vectors = code.index(0) if _ANY_STEP in steps else length & -code.lanes
            if _ANY_STEP not in steps:
                for at in code.loop(0, in_vectors, code.lanes):
                    one_vector(runs, at)
            with code.one_lane():
                for at in code.loop(in_vectors, length):
                    one_vector(runs, at)
