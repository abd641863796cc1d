"""What a kernel does with its values before it stores them: a bias, a clamp, a residual add or requantising.

An `Operation` is a few instructions on a vector that is still in a register. A layer's epilogue is a list of them, and
so are the layers that are fused into it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array
from convcli.engine.rounding import OVERFLOWS, RULES, Requantization, RoundingRule
from convcli.engine.tiles import Tile
from convcli.native.llvm import Code, Memory, Value

_INT32 = np.dtype(np.int32)
_INT32_MIN = -(2**31)
_INT32_MAX = 2**31 - 1
_HIGH_BITS = 28  # A high word of this size can be rounded a second time within 32 bits.


class Operation(NamedTuple):
    """It turns each value into `emit(value, *operands, *tables, *constants)`."""

    emit: Callable[..., Value]
    operands: tuple[Array, ...] = ()
    """Arrays that broadcast to the output, or have no axes. `emit` gets the cells that belong to its vector."""
    tables: tuple[Array, ...] = ()
    """Arrays that `emit` gets whole, as `Memory`."""
    constants: tuple[Any, ...] = ()


Operations = Sequence[Operation]


def add(operand: Array) -> Operation:
    return Operation(_add, (operand,))


def multiply(operand: Array) -> Operation:
    return Operation(_multiply, (operand,))


def divide(operand: Array) -> Operation:
    return Operation(_divide, (operand,))


def hypot(other: Array, dtype: np.dtype) -> Operation:
    """Take the square root of the sum of the two squares, in `dtype`."""
    return Operation(_hypot, (other,), (), (dtype,))


def clamp(low: float, high: float, dtype: np.dtype) -> Operation:
    with np.errstate(over="ignore"):
        return Operation(Value.clip, (np.array(low, dtype), np.array(high, dtype)))


def look_up(table: Array, second: Array | None = None) -> Operation:
    """Replace a byte by its entry in a table of 256. With a `second` byte, the table has 256 entries for each first."""
    assert table.size == (256 if second is None else 256**2) and table.flags.c_contiguous
    return Operation(_look_up, (), (table,)) if second is None else Operation(_look_up_pair, (second,), (table,))


def require_within(low: int, high: int, flag: Array) -> Operation:
    """Raise the flag if an integer lies outside these limits."""
    return Operation(_require_within, (), (flag,), (low, high))


def can_requantize(requantization: Requantization, largest_sum: int, largest_divisor: int = 1) -> bool:
    """Tell whether the sums and results fit an int32, and the products an int64."""
    largest = max(largest_sum, requantization.largest(largest_sum), requantization.word.extent[1])
    multiplier, bits = requantization.operands(slice(None))
    divisor_fits = largest_divisor == 1 or largest_divisor << int(bits.max()) <= 2**61
    return largest <= _INT32_MAX and rounding.fits_int64(largest_sum, multiplier) and divisor_fits


def requantize(
    requantization: Requantization, largest_sum: int, bias: Array | None, ndim: int, divisors: Array | None = None
) -> Operation:
    """Add the bias to exact sums, scale and round them, add the zero point, and clamp or wrap them.

    An average also has `divisors`. The result is the value before any overflow if the rule for that is "error".
    """
    rule = RULES[requantization.rounding]
    multiplier, bits = requantization.operands(slice(None))
    if multiplier.dtype.kind != "f":  # Processors multiply two 32-bit numbers far faster.
        multiplier = multiplier.astype(np.int32 if multiplier.max() <= _INT32_MAX else np.int64)
    bits = rounding.useful_bits(bits)
    if rule.first and divisors is None and largest_sum * int(multiplier.max()) < 2 ** (31 + _HIGH_BITS):
        bits = np.minimum(bits, _HIGH_BITS + 2).astype(_INT32)
    per_channel = [np.zeros(1, _INT32) if bias is None else bias.astype(_INT32), multiplier, bits]

    floor = _INT32_MIN if requantization.floor is None else requantization.floor
    ceiling = _INT32_MAX if requantization.ceiling is None else requantization.ceiling
    limits = [min(max(limit, _INT32_MIN), _INT32_MAX) for limit in (floor, ceiling)]
    if requantization.overflow == "saturate":
        limits = list(requantization.clamp)  # One clamp then serves the activation too.
    scalars = [np.array(number, _INT32) for number in (requantization.zero, *limits)]
    operands = [along_channels(vector, ndim) for vector in per_channel] + scalars
    if divisors is not None:
        operands.append(divisors.astype(np.int64))
    wrapped_to = requantization.word.extent if requantization.overflow == "wrap" else None
    return Operation(_requantize, tuple(operands), (), (rule, wrapped_to))


def along_channels(vector: Array, ndim: int) -> Array:
    """Shape one value for each channel, or one for all, as an operand for an output with `ndim` axes."""
    return vector.reshape(1, -1, *[1] * (ndim - 2))


def under(operations: Operations, tile: Tile) -> Operations:
    """Cut the operands down to what broadcasts to one tile of the output."""
    return [
        operation._replace(operands=tuple(part_under(operand, tile) for operand in operation.operands))
        for operation in operations
    ]


def part_under(operand: Array, tile: Tile) -> Array:
    if operand.size == 1:
        return operand
    return operand[*(cells if size > 1 else slice(1) for cells, size in zip(tile.slices, operand.shape, strict=True))]


class Chain(NamedTuple):
    """Operations without their arrays. A kernel takes this as a constant, and the arrays as two lists."""

    steps: tuple[tuple[Callable[..., Value], int, int, tuple[Any, ...]], ...]

    @classmethod
    def split(cls, operations: Operations) -> tuple[Chain, list[Array], list[Array]]:
        """Return the chain, all the operands, and all the tables."""
        steps = tuple((emit, len(operands), len(tables), constants) for emit, operands, tables, constants in operations)
        operands = [operand for operation in operations for operand in operation.operands]
        return cls(steps), operands, [table for operation in operations for table in operation.tables]

    def apply(self, value: Value, operands: Sequence[Value], tables: Sequence[Memory]) -> Value:
        """Emit every operation in turn."""
        for emit, operand_count, table_count, constants in self.steps:
            value = emit(value, *operands[:operand_count], *tables[:table_count], *constants)
            operands = operands[operand_count:]
            tables = tables[table_count:]
        return value


def raise_unless_finite(code: Code, flag: Memory, sums: Sequence[Value]) -> None:
    """Emit code that raises a flag if a sum is NaN or infinite. That may be an overflow which can be avoided."""
    if sums[0].dtype.kind == "f":
        total = _pairwise_sum(sums)
        with code.when((total - total).is_nan().any(), likely=False):
            flag[0] = 1


def _pairwise_sum(values: Sequence[Value]) -> Value:
    """Add as a tree, so that few additions have to wait for each other."""
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]


def _add(value: Value, operand: Value) -> Value:
    return value + operand.astype(value.dtype)


def _multiply(value: Value, operand: Value) -> Value:
    return value * operand.astype(value.dtype)


def _divide(value: Value, operand: Value) -> Value:
    return value / operand.astype(value.dtype)


def _hypot(value: Value, other: Value, dtype: np.dtype) -> Value:
    x, y = other.astype(dtype), value.astype(dtype)
    return np.sqrt(x * x + y * y).astype(value.dtype)  # type: ignore[call-overload]


def _require_within(value: Value, flag: Memory, low: int, high: int) -> Value:
    with value.code.when(((value < low) | (value > high)).any(), likely=False):
        flag[0] = 1
    return value


def _look_up(value: Value, table: Memory) -> Value:
    return _entries(table, value.astype(_INT32) & 255)


def _look_up_pair(value: Value, second: Value, table: Memory) -> Value:
    return _entries(table, ((value.astype(_INT32) & 255) << 8) | (second.astype(_INT32) & 255))


def _entries(table: Memory, indices: Value) -> Value:
    entries = table.gather(indices)
    return entries if table.dtype.kind == "f" else entries.astype(_INT32, is_signed=table.dtype.kind == "i")


def _requantize(sums: Value, *arguments: Any) -> Value:
    bias, multiplier, bits, zero, floor, ceiling, *divisor = arguments[:-2]
    rule: RoundingRule = arguments[-2]
    wrapped_to = arguments[-1]
    total = sums.astype(_INT32) + bias
    if not rule.floats:
        total = total.astype(np.int64)
        multiplier = multiplier.astype(np.int64)
    *_, last = rounding.steps(total, multiplier, bits, rule, *divisor)
    value = (last.result.astype(_INT32) + zero).max(floor).min(ceiling)
    return OVERFLOWS["wrap"](value, *wrapped_to) if wrapped_to else value
