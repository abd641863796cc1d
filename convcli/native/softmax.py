"""The softmax that ends a classifier. If it reads bytes, each of its exponentials comes from a table."""

import numpy as np

from convcli.engine.arrays import Array
from convcli.native.llvm import Code, Memory, Value
from convcli.native.operations import Chain, Operations
from convcli.native.program import kernel
from convcli.native.tables import cell_strides, check_bounds, reach_of


def of_rows(out: Array, x: Array, powers: list[Array], operations: Operations) -> None:
    """Store the softmax of each row of `x`, after operations that have no operands.

    For bytes, `powers` holds one table, whose cell [m, b] is the exponential of byte b minus byte m.
    """
    for array in (x, out):
        check_bounds(array, *map(reach_of, x.shape, cell_strides(array), strict=True))
    for table in powers:
        check_bounds(table, reach_of(256 * 256))
    steps = [*cell_strides(x), *cell_strides(out)]
    _softmax(np.dtype(np.float32), x, out, powers, *x.shape, steps, chain=Chain.split(operations)[0])


@kernel
def _softmax(
    code: Code,
    x: Memory,
    out: Memory,
    powers: list[Memory],
    rows: Value,
    columns: Value,
    steps: list[Value],
    *,
    chain: Chain,
) -> None:
    x_row_step, x_step, out_row_step, out_step = steps

    def power(value: Value, maximum: Value) -> Value:
        if not powers:
            return (value - maximum).exp()
        return powers[0].gather(((maximum.astype(np.int32) & 255) << 8) | (value.astype(np.int32) & 255))

    def one_row(cells: Memory, results: Memory) -> None:
        largest = {"so far": cells.vector()}
        for column in code.loop(1, columns, carrying=largest):
            largest["so far"] = largest["so far"].max(cells.vector(column * x_step))
        total = {"so far": code.constant(0).astype(np.float64)}
        for column in code.loop(0, columns, carrying=total):
            total["so far"] += power(cells.vector(column * x_step), largest["so far"]).astype(np.float64)
        for column in code.loop(0, columns):
            share = power(cells.vector(column * x_step), largest["so far"]) / total["so far"].astype(np.float32)
            results.store(column * out_step, chain.apply(share, (), ()))

    with code.one_lane():
        for row in code.loop(0, rows):
            one_row(x + row * x_row_step, out + row * out_row_step)
