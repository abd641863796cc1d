"""Integer layers in Python's own integers and fractions, a value at a time. It shares no code with the package."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)
PLAIN = {
    "floor": math.floor,
    "trunc": math.trunc,
    "half-up": lambda value: math.floor(value + HALF),
    "half-even": round,
    "half-away": lambda value: math.floor(abs(value) + HALF) * (-1 if value < 0 else 1),
}
RULES = [*PLAIN, "double", "double-up", "double-floor", "floor-double", "int16", "float32", "float64"]


class Factor:
    def __init__(self, multiplier, shift):
        self.multiplier, self.shift = int(multiplier), int(shift)
        self.wide = math.ldexp(self.multiplier, self.shift - 31)
        self.narrow = np.float32(self.wide)

    @classmethod
    def factor_of_scales(cls, input, kernel, output):
        input, kernel, output = np.float32([input, kernel, output])
        wide = float(input) * float(kernel) / float(output)
        fraction, shift = math.frexp(wide)
        multiplier = PLAIN["half-up"](Fraction(fraction) * 2**31)
        factor = cls(2**30, shift + 1) if multiplier == 2**31 else cls(multiplier, shift)
        factor.wide, factor.narrow = wide, input * kernel / output
        return factor

    def scale(self, total, rule, count=1):
        if rule == "float32":
            return round(float(np.int64(total).astype(np.float32) * (self.narrow / np.float32(count))))
        if rule == "float64":
            return PLAIN["half-away"](Fraction(float(total) * (self.wide / count)))
        if rule == "int16":
            short = min(PLAIN["half-up"](Fraction(self.multiplier, 2**16)), 2**15 - 1)
            return PLAIN["half-up"](total * short * Fraction(2) ** (self.shift - 15) / count)
        if rule in PLAIN:
            return PLAIN[rule](total * self.multiplier * Fraction(2) ** (self.shift - 31) / count)
        high = ((total << max(self.shift, 0)) * self.multiplier + (0 if rule == "floor-double" else 2**30)) >> 31
        last = {"double-up": "half-up", "double-floor": "floor"}.get(rule, "half-away")
        return PLAIN[last](Fraction(high, count << max(-self.shift, 0)))


def limits(dtype):
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def store(value, dtype, overflow):
    low, high = limits(dtype)
    if overflow == "wrap":
        return (value - low) % (high - low + 1) + low
    if overflow == "error" and not low <= value <= high:
        raise OverflowError
    return min(max(value, low), high)


def finish(totals, factors, rounding, dtype, overflow, output_zero=0, activation=None, counts=1):
    """`totals` is (N, C, ...), with a factor for each channel. It gives nested lists."""
    out, counts = np.zeros(totals.shape, object), np.broadcast_to(counts, totals.shape)
    for index in np.ndindex(totals.shape):
        value = factors[index[1]].scale(int(totals[index]), rounding, int(counts[index])) + output_zero
        out[index] = store(max(value, output_zero) if activation == "relu" else value, dtype, overflow)
    return out.tolist()


def added(values, zeros, scales, output_scale, rule, spare_bits=20):
    """TFLite's ADD of one value from each input, before the output's zero point."""
    twice_largest = 2 * max(np.float32(scales))
    terms = [
        Factor.factor_of_scales(scale, 1, twice_largest).scale((int(value) - zero) << spare_bits, rule)
        for value, zero, scale in zip(values, zeros, scales, strict=True)
    ]
    return Factor.factor_of_scales(twice_largest, 2.0**-spare_bits, output_scale).scale(sum(terms), rule)
