"""Requantising: how integer hardware scales a sum, rounds it and fits it into a word.

A sum is multiplied by a factor and rounded. Then the output's zero point is added, the activation clamps the value, and
a value that is too large for the word saturates, wraps or is an error. `Requantization` holds all these settings.

The formulas work on arrays of int64, on arrays of Python's integers, and on the vectors of a compiled kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array, along_channels
from convcli.engine.word_type import WordType

Numbers = Any
"""An array, a kernel's vector or a plain number."""

_FRACTION_BITS = 31  # A multiplier has this many fraction bits, and a product's high word lies above them.
_SAFE_BITS = 61  # A product of this size still leaves room in an int64 for what rounding adds.


class Rounding(NamedTuple):
    """A rounding mode, for integers that are divided and for floats."""

    words: str
    """The mode's description, for messages."""
    offset: Callable[[Numbers, Numbers, Numbers], Numbers]
    """`offset(divisor, is_negative, is_odd)` is added before a division that rounds down. `is_negative` describes the
    dividend, and `is_odd` the quotient without the offset. Each of the two is 0 or 1."""
    of_floats: Callable[[Numbers], Numbers]
    """Rounds floats to integer values."""


def _half_up(values: Numbers) -> Numbers:
    below = np.floor(values)
    return below + (values - below >= 0.5)


def _half_away(values: Numbers) -> Numbers:
    integer_part = np.trunc(values)
    return integer_part + np.trunc((values - integer_part) * 2)


ROUNDINGS = {
    "floor": Rounding("rounded down", lambda divisor, is_negative, is_odd: 0, np.floor),
    "trunc": Rounding(
        "rounded towards zero", lambda divisor, is_negative, is_odd: (divisor - 1) * is_negative, np.trunc
    ),
    "half-up": Rounding("rounded with ties up", lambda divisor, is_negative, is_odd: divisor >> 1, _half_up),
    "half-even": Rounding(
        "rounded with ties to even", lambda divisor, is_negative, is_odd: (divisor - 1 + is_odd) >> 1, np.rint
    ),
    "half-away": Rounding(
        "rounded with ties away from 0", lambda divisor, is_negative, is_odd: (divisor - is_negative) >> 1, _half_away
    ),
}


class RoundingRule(NamedTuple):
    """How a sum is scaled and rounded. `first` and `last` are keys of `ROUNDINGS`."""

    last: str
    """The rounding that gives the result."""
    first: str | None = None
    """If this is set, the product is first rounded to its high word in this way, as by Arm's SQRDMULH."""
    floats: str | None = None
    """If this is set, the product is computed in this float type, and so is not exact."""
    short_multiplier: bool = False
    """Whether the multiplier is first rounded to 16 bits, which leaves room for sums of 48 bits."""


RULES = {
    **{name: RoundingRule(name) for name in ROUNDINGS},
    "double": RoundingRule("half-away", first="half-up"),
    "double-up": RoundingRule("half-up", first="half-up"),
    "double-floor": RoundingRule("floor", first="half-up"),
    "floor-double": RoundingRule("half-away", first="floor"),
    "int16": RoundingRule("half-up", short_multiplier=True),
    "float32": RoundingRule("half-even", floats="float32"),
    "float64": RoundingRule("half-away", floats="float64"),
}

_TFLITE = dict.fromkeys(("conv", "grouped", "dense", "add", "multiply", "mean", "clamp"), "double")
_TFLITE |= {"quantize": "half-away", "quantize order": "divide", "table": "half-away", "order": "inverse"}
_IN_FLOAT32 = dict.fromkeys(("conv", "grouped", "dense", "multiply", "mean"), "float32")
_IN_FLOAT32 |= {"quantize": "half-even", "table": "half-even"}
RUNTIMES = {
    "tflite": _TFLITE | {"dense": "float64"},
    "tflite-optimized": _TFLITE
    | {"conv": "double-up", "dense": "double-up", "quantize": "half-even", "quantize order": "inverse"},
    "xnnpack": _TFLITE | _IN_FLOAT32 | {"add": "half-up", "quantize order": "inverse"},
    "cmsis-nn": _TFLITE,
    "onnxruntime": _TFLITE | _IN_FLOAT32 | {"add": "half-even", "multiply": "half-even", "order": "divide"},
}
"""For each runtime, the rule that it uses in each kind of operator. The two "order" entries say whether it divides
by a scale or multiplies by the inverse, in a `FloatForm`."""

OVERFLOWS: dict[str, Callable[[Numbers, Numbers, Numbers], Numbers]] = {
    "error": lambda values, low, high: values,
    "saturate": lambda values, low, high: np.minimum(np.maximum(values, low), high),
    "wrap": lambda values, low, high: ((values - low) & (high - low)) + low,
}


class ScaleFactor(NamedTuple):
    """The factor that scales each channel's sums: `multiplier * 2^(shift - 31)`, or a float near that.

    Each field has one value for each channel.
    """

    multiplier: Array
    shift: Array
    float32: Array
    float64: Array

    @classmethod
    def of_multiplier(cls, multiplier: Array, shift: Array) -> ScaleFactor:
        multiplier, shift = np.broadcast_arrays(multiplier.astype(np.int64), shift.astype(np.int64))
        real = np.ldexp(multiplier, shift - _FRACTION_BITS)
        return cls(multiplier, shift, real.astype(np.float32), real)

    @classmethod
    def of_floats(cls, float32: Array, float64: Array) -> ScaleFactor:
        """Derive the fixed-point multiplier and shift from the factor as a float."""
        fraction, shift = np.frexp(float64)
        multiplier = _half_up(fraction * 2.0**_FRACTION_BITS).astype(np.int64)
        carry = multiplier >> _FRACTION_BITS  # This is 1 if the fraction was rounded up to 1.0.
        return cls(multiplier >> carry, shift + carry, float32, float64)

    def of_channels(self, channels: slice) -> ScaleFactor:
        return ScaleFactor(*(field[channels] for field in self))

    def operands(self, rule: RoundingRule) -> tuple[Array, Array]:
        """Return the multiplier for the sums, and the number of bits that the last rounding drops."""
        if rule.floats:
            return getattr(self, rule.floats), np.zeros_like(self.shift)
        multiplier = self.multiplier
        bits = -self.shift if rule.first else _FRACTION_BITS - self.shift
        if rule.short_multiplier:
            multiplier = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1) << 16
        if not rule.first:
            # Cancel the multiplier's trailing zeros. A plain shift then multiplies by 1, so a wide sum still fits.
            trailing_zeros = np.bitwise_count((multiplier & -multiplier) - 1)
            cancelled = np.minimum(trailing_zeros, np.maximum(bits, 0))
            multiplier = multiplier >> cancelled
            bits = bits - cancelled
        # A negative number of bits is a shift to the left. It goes into the multiplier, which may then outgrow int64.
        if bits.min() < -_FRACTION_BITS:
            multiplier = multiplier.astype(object)
            bits = bits.astype(object)
        return multiplier << np.maximum(-bits, 0), np.maximum(bits, 0).astype(np.int64)


class RoundingStep(NamedTuple):
    """One rounding: `result` is `value / 2^bits`, rounded in the mode `rounding`."""

    value: Numbers
    bits: Numbers
    rounding: str
    result: Numbers


class TileStatistics(NamedTuple):
    """Statistics from requantising one tile."""

    misfits: int
    """The number of values that did not fit the word."""
    sums: tuple[int, int] | None = None
    """The minimum and maximum of the accumulators."""


class Requantization(NamedTuple):
    """Everything that turns a layer's exact sums into the words that hardware stores."""

    word: WordType
    overflow: str
    """A key of `OVERFLOWS`."""
    rounding: str
    """A key of `RULES`."""
    factor: ScaleFactor
    zero: int = 0
    """The output's zero point."""
    floor: int | None = None
    ceiling: int | None = None
    """The activation clamps the values to lie between `floor` and `ceiling`."""

    @property
    def clamp(self) -> tuple[int, int]:
        """The minimum and maximum of the values that can be stored."""
        low, high = self.word.extent
        if self.overflow == "wrap":
            return low, high
        floor = low if self.floor is None else self.floor
        ceiling = high if self.ceiling is None else self.ceiling
        return min(max(floor, low), high), max(min(ceiling, high), low)

    def operands(self, channels: slice) -> tuple[Array, Array]:
        return self.factor.of_channels(channels).operands(RULES[self.rounding])

    def largest(self, largest_sum: int) -> int:
        """Return a bound on the absolute values before they are clamped."""
        return int(largest_sum * float(self.factor.float64.max()) * (1 + 2**-20)) + 1 + abs(self.zero)

    def activated(self, sums: Array, channels: slice, count: Array | None = None) -> Array:
        """Scale and round the sums, add the zero point and apply the activation, but leave overflow to the caller.

        The `sums` are int64 and include the bias. An average divides them by `count`.
        """
        multiplier, bits = (along_channels(operand, sums) for operand in self.operands(channels))
        values = scaled(sums, multiplier, bits, RULES[self.rounding], count)
        if max(abs(constant or 0) for constant in (self.zero, self.floor, self.ceiling)) >= 2**_SAFE_BITS:
            values = values.astype(object)
        values += self.zero
        if self.floor is not None:
            np.maximum(values, self.floor, out=values)
        if self.ceiling is not None:
            np.minimum(values, self.ceiling, out=values)
        return values


def steps(
    sums: Numbers, multiplier: Numbers, bits: Numbers, rule: RoundingRule, count: Numbers = None
) -> Iterator[RoundingStep]:
    """Yield each rounding on the way from sums to scaled values. For an average, the last also divides by `count`."""
    if rule.floats:
        factor = multiplier if count is None else multiplier / count.astype(rule.floats)
        product = sums.astype(rule.floats) * factor
        yield RoundingStep(product, 0, rule.last, ROUNDINGS[rule.last].of_floats(product))
        return
    value = sums * multiplier
    if rule.first:
        first = _rounded_shift(value, _FRACTION_BITS, rule.first)
        yield first
        value = first.result.astype(bits.dtype)  # A compiled kernel may continue in 32 bits.
    yield _rounded_shift(value, bits, rule.last, count)


def fits_int64(largest_sum: int, multiplier: Array) -> bool:
    """Tell whether every product of a sum and a multiplier can be computed and rounded in an int64."""
    return max(largest_sum, 1) * float(multiplier.max()) < 2**_SAFE_BITS


def useful_bits(bits: Array) -> Array:
    """Cap the shifts of products that fit an int64. Dropping still more bits would give the same result."""
    return np.minimum(bits, _SAFE_BITS + 1)


def scaled(sums: Array, multiplier: Array, bits: Array, rule: RoundingRule, count: Array | None = None) -> Array:
    """Return the result of the last of the `steps`, for int64 sums.

    The result holds Python's integers if an int64 might overflow.
    """
    if rule.floats:
        return as_integers(next(steps(sums, multiplier, bits, rule, count)).result)
    divisor_fits = count is None or int(count.max()) << int(bits.max()) <= 2**_SAFE_BITS
    if divisor_fits and fits_int64(max(-int(sums.min()), int(sums.max())), multiplier):
        multiplier = multiplier.astype(np.int64)
        bits = useful_bits(bits)
    else:
        sums = sums.astype(object)
        multiplier = multiplier.astype(object)
        bits = bits.astype(object)
        count = None if count is None else count.astype(object)
    *_, last = steps(sums, multiplier, bits, rule, count)
    return last.result


def as_integers(whole: Array) -> Array:
    """Convert finite integer values of any type to int64, or to Python's integers if they are near its limit."""
    if max(-float(whole.min()), float(whole.max())) < 2**_SAFE_BITS:
        return whole.astype(np.int64, copy=False)
    return np.asarray(np.frompyfunc(int, 1, 1)(whole))


def fitted(whole: Array, word: WordType, overflow: str) -> Array:
    """Saturate or wrap finite integer values of any type into a word."""
    values = as_integers(whole)
    return OVERFLOWS[overflow](values.astype(object) if word.bits > 62 else values, *word.extent)


def _rounded_shift(value: Numbers, bits: Numbers, rounding: str, count: Numbers = None) -> RoundingStep:
    """Divide `value` by 2^bits, and by `count` if there is one, with a single rounding."""

    def floor(dividend: Numbers) -> Numbers:
        return dividend >> bits if count is None else (dividend >> bits) // count

    divisor = (1 if count is None else count) << bits
    is_odd = floor(value) & 1 if rounding == "half-even" else 0
    return RoundingStep(value, bits, rounding, floor(value + ROUNDINGS[rounding].offset(divisor, value < 0, is_odd)))
