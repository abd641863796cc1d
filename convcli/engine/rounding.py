"""How hardware scales a sum, rounds it and fits it into a word.

The formulas hold for arrays of int64 or of Python's own integers, and for the vectors of a compiled kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array, along_channels
from convcli.engine.word_type import WordType

Numbers = Any

_HIGH_WORD = 31
_ROOMY_BITS = 61  # A product of this size still leaves room in an int64 for what rounding adds.


class Rounding(NamedTuple):
    words: str
    nudge: Callable[[Numbers, Numbers, Numbers], Numbers]
    """What to add before rounding down, given the divisor, whether the value is negative and its floor odd."""
    of_floats: Callable[[Numbers], Numbers]


def _half_up(values: Numbers) -> Numbers:
    below = np.floor(values)
    return below + (values - below >= 0.5)


def _half_away(values: Numbers) -> Numbers:
    whole = np.trunc(values)
    return whole + np.trunc((values - whole) * 2)


ROUNDINGS = {
    "floor": Rounding("rounded down", lambda unit, negative, odd: 0, np.floor),
    "trunc": Rounding("rounded towards zero", lambda unit, negative, odd: (unit - 1) * negative, np.trunc),
    "half-up": Rounding("rounded with ties up", lambda unit, negative, odd: unit >> 1, _half_up),
    "half-even": Rounding("rounded with ties to even", lambda unit, negative, odd: (unit - 1 + odd) >> 1, np.rint),
    "half-away": Rounding(
        "rounded with ties away from 0", lambda unit, negative, odd: (unit - negative) >> 1, _half_away
    ),
}


class Rule(NamedTuple):
    last: str
    first: str | None = None
    """The product is first rounded to its high word, as by Arm's SQRDMULH."""
    floats: str | None = None
    """The product is made in this type, and not exactly."""
    short_multiplier: bool = False
    """The multiplier is first rounded to 16 bits, which leaves room for sums of 48."""


RULES = {
    **{name: Rule(name) for name in ROUNDINGS},
    "double": Rule("half-away", first="half-up"),
    "double-up": Rule("half-up", first="half-up"),
    "double-floor": Rule("floor", first="half-up"),
    "floor-double": Rule("half-away", first="floor"),
    "int16": Rule("half-up", short_multiplier=True),
    "float32": Rule("half-even", floats="float32"),
    "float64": Rule("half-away", floats="float64"),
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
"""Each one's rounding for each kind of operator, and the orders of `layers/through_floats.py`."""

OVERFLOWS: dict[str, Callable[[Numbers, Numbers, Numbers], Numbers]] = {
    "error": lambda values, low, high: values,
    "saturate": lambda values, low, high: np.minimum(np.maximum(values, low), high),
    "wrap": lambda values, low, high: ((values - low) & (high - low)) + low,
}


class Factor(NamedTuple):
    """Each field has a value for each channel. The factor is `multiplier * 2^(shift - 31)`, or a float near that."""

    multiplier: Array
    shift: Array
    float32: Array
    float64: Array

    @classmethod
    def of_multiplier(cls, multiplier: Array, shift: Array) -> Factor:
        multiplier, shift = np.broadcast_arrays(multiplier.astype(np.int64), shift.astype(np.int64))
        real = np.ldexp(multiplier, shift - _HIGH_WORD)
        return cls(multiplier, shift, real.astype(np.float32), real)

    @classmethod
    def of_floats(cls, float32: Array, float64: Array) -> Factor:
        fraction, shift = np.frexp(float64)
        multiplier = _half_up(fraction * 2.0**_HIGH_WORD).astype(np.int64)
        carry = multiplier >> _HIGH_WORD
        return cls(multiplier >> carry, shift + carry, float32, float64)

    def of_channels(self, channels: slice) -> Factor:
        return Factor(*(each[channels] for each in self))

    def operands(self, rule: Rule) -> tuple[Array, Array]:
        """What a sum is multiplied by, and how many bits the last rounding drops."""
        if rule.floats:
            return getattr(self, rule.floats), np.zeros_like(self.shift)
        multiplier, bits = self.multiplier, (0 if rule.first else _HIGH_WORD) - self.shift
        if rule.short_multiplier:
            multiplier = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1) << 16
        if not rule.first:  # A plain shift then multiplies by 1, which leaves room for a wide sum.
            spare = np.minimum(np.bitwise_count((multiplier & -multiplier) - 1), np.maximum(bits, 0))
            multiplier, bits = multiplier >> spare, bits - spare
        if bits.min() < -_HIGH_WORD:
            multiplier, bits = multiplier.astype(object), bits.astype(object)
        return multiplier << np.maximum(-bits, 0), np.maximum(bits, 0).astype(np.int64)


class Step(NamedTuple):
    """`value / 2^bits`, rounded, is `result`."""

    value: Numbers
    bits: Numbers
    rounding: str
    result: Numbers


def steps(sums: Numbers, multiplier: Numbers, bits: Numbers, rule: Rule, count: Numbers = None) -> Iterator[Step]:
    """Each rounding on the way from sums to their scaled values. For an average, the last also divides by `count`."""
    if rule.floats:
        product = sums.astype(rule.floats) * (multiplier if count is None else multiplier / count.astype(rule.floats))
        yield Step(product, 0, rule.last, ROUNDINGS[rule.last].of_floats(product))
        return
    value = sums * multiplier
    if rule.first:
        yield (first := _divided(value, _HIGH_WORD, rule.first))
        value = first.result.astype(bits.dtype)  # A kernel may go on in 32 bits.
    yield _divided(value, bits, rule.last, count)


def _divided(value: Numbers, bits: Numbers, rounding: str, count: Numbers = None) -> Step:
    def floor(dividend: Numbers) -> Numbers:
        return dividend >> bits if count is None else (dividend >> bits) // count

    unit = (1 if count is None else count) << bits
    odd = floor(value) & 1 if rounding == "half-even" else 0
    return Step(value, bits, rounding, floor(value + ROUNDINGS[rounding].nudge(unit, value < 0, odd)))


def fits_int64(largest_sum: int, multiplier: Array) -> bool:
    return max(largest_sum, 1) * float(multiplier.max()) < 2**_ROOMY_BITS


def useful_bits(bits: Array) -> Array:
    """For products that fit an int64: dropping more than these rounds them no differently."""
    return np.minimum(bits, _ROOMY_BITS + 1)


def scaled(sums: Array, multiplier: Array, bits: Array, rule: Rule, count: Array | None = None) -> Array:
    """The last of the `steps`, for int64 sums. It gives Python's integers where an int64 might overflow."""
    if rule.floats:
        return as_integers(next(steps(sums, multiplier, bits, rule, count)).result)
    has_room = count is None or int(count.max()) << int(bits.max()) <= 2**_ROOMY_BITS
    if has_room and fits_int64(max(-int(sums.min()), int(sums.max())), multiplier):
        multiplier, bits = multiplier.astype(np.int64), useful_bits(bits)
    else:
        sums, multiplier, bits = sums.astype(object), multiplier.astype(object), bits.astype(object)
        count = None if count is None else count.astype(object)
    *_, last = steps(sums, multiplier, bits, rule, count)
    return last.result


def as_integers(whole: Array) -> Array:
    """Finite whole numbers of any type, as int64 if that leaves room, and else as Python's integers."""
    if max(-float(whole.min()), float(whole.max())) < 2**_ROOMY_BITS:
        return whole.astype(np.int64, copy=False)
    return np.asarray(np.frompyfunc(int, 1, 1)(whole))


# From exact sums to the words that hardware stores: factor, rounding, zero point, activation, overflow.


class Seen(NamedTuple):
    """What one tile showed."""

    misfits: int
    """How many values lay outside the word."""
    sums: tuple[int, int] | None = None
    """The least and the greatest accumulator."""


class Requantization(NamedTuple):
    word: WordType
    overflow: str
    rounding: str
    factor: Factor
    zero: int = 0
    floor: int | None = None
    ceiling: int | None = None
    """What the activation clamps to."""

    @property
    def clamp(self) -> tuple[int, int]:
        """The least and the greatest value that can be stored."""
        low, high = self.word.extent
        ends = low if self.floor is None else self.floor, high if self.ceiling is None else self.ceiling
        return (low, high) if self.overflow == "wrap" else (min(max(ends[0], low), high), max(min(ends[1], high), low))

    def operands(self, channels: slice) -> tuple[Array, Array]:
        return self.factor.of_channels(channels).operands(RULES[self.rounding])

    def largest(self, largest_sum: int) -> int:
        """A bound on the absolute values before they are clamped."""
        return int(largest_sum * float(self.factor.float64.max()) * (1 + 2**-20)) + 1 + abs(self.zero)

    def activated(self, sums: Array, channels: slice, count: Array | None = None) -> Array:
        """Everything but the overflow. `sums` are int64 and hold the bias; an average divides them by `count`."""
        multiplier, bits = (along_channels(each, sums) for each in self.operands(channels))
        values = scaled(sums, multiplier, bits, RULES[self.rounding], count)
        if max(abs(end or 0) for end in (self.zero, self.floor, self.ceiling)) >= 2**61:
            values = values.astype(object)
        values += self.zero
        if self.floor is not None:
            np.maximum(values, self.floor, out=values)
        if self.ceiling is not None:
            np.minimum(values, self.ceiling, out=values)
        return values


def fitted(whole: Array, word: WordType, overflow: str) -> Array:
    """Finite whole numbers of any type, saturated or wrapped into a word."""
    values = as_integers(whole)
    return OVERFLOWS[overflow](values.astype(object) if word.bits > 62 else values, *word.extent)
