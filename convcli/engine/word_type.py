"""The types that values can have in a file or in hardware. NumPy lacks some, such as int20 and bfloat16."""

import re
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError

EXACT_FLOATS = 2**53
"""Below this, a float64 holds every integer."""


class WordType(NamedTuple):
    """A number type, such as int8 or bfloat16. A *word* is one stored value of that type."""

    kind: str
    """int, uint, float or bfloat."""
    bits: int

    @classmethod
    def named(cls, name: str) -> WordType | None:
        """Return the type with this name, or None if there is none. Integers have 2 to 64 bits."""
        if match := re.fullmatch(r"(u?int)([2-9]|[1-5]\d|6[0-4])|(float)(16|32|64)|(bfloat)(16)", name):
            kind, bits = filter(None, match.groups())
            return cls(kind, int(bits))
        return None

    @classmethod
    def of(cls, dtype: np.dtype) -> WordType:
        return cls({"i": "int", "u": "uint", "f": "float"}[dtype.kind], 8 * dtype.itemsize)

    def __str__(self) -> str:
        return f"{self.kind}{self.bits}"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Whether this is an integer type that does not fill its NumPy type, such as int12."""
        return self.is_integer and self.bits < 8 * self.bytes

    @property
    def extent(self) -> tuple[int, int]:
        """The minimum and maximum of an integer type."""
        low = -(2 ** (self.bits - 1)) if self.kind == "int" else 0
        return low, low + 2**self.bits - 1

    @property
    def bytes(self) -> int:
        """The number of bytes that a value takes in a raw file."""
        return next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)

    @property
    def dtype(self) -> np.dtype:
        """The smallest NumPy type that holds every value of this type."""
        return np.dtype("float32" if self.kind == "bfloat" else f"{self.kind}{8 * self.bytes}")

    def from_bits(self, words: Array) -> Array:
        """Interpret unsigned bit patterns as values of this type. No pattern may be wider than the type."""
        size = self.dtype.itemsize
        spare_bits = 8 * size - self.bits
        left_aligned = (words.astype(f"u{size}") << spare_bits).view(self.dtype)
        # Shifting back extends an integer's sign. A bfloat16 is the top half of a float32, so it stays there.
        return left_aligned >> spare_bits if self.is_integer else left_aligned

    def holding(self, values: Array, exactly: bool = False) -> Array:
        """Convert `values` to this type, or raise an error if one does not fit.

        A float type may round them, unless `exactly` is set. No other change is allowed.
        """
        if values.dtype.name == str(self):
            return values
        with np.errstate(all="ignore"):
            converted = self._rounded(values)
            if self.is_integer:
                low, high = self.extent
                does_not_fit = (converted != values) | (values < low) | (values >= high + 1)
                if values.dtype.kind == "f" and not exactly:  # Reading it as a float may have changed its digits.
                    does_not_fit |= np.abs(values) >= EXACT_FLOATS
            elif exactly:
                does_not_fit = (converted.astype(values.dtype) != values) & ~np.isnan(values)
            else:
                does_not_fit = np.isinf(converted) & np.isfinite(values)
        if does_not_fit.any():
            index = int(does_not_fit.argmax())
            raise ConvError(f"value {index + 1:,} is {values.flat[index]}, which does not fit {self}")
        return converted

    def _rounded(self, values: Array) -> Array:
        if self.kind != "bfloat":
            return values.astype(self.dtype)
        from ml_dtypes import bfloat16

        return values.astype(np.float64).astype(bfloat16).astype(self.dtype)


def bits_needed(low: int, high: int) -> int:
    """The number of bits that hold every integer from `low` to `high` in two's complement."""
    negative_bits = (~low).bit_length() if low < 0 else 0
    positive_bits = max(high, 0).bit_length()
    return 1 + max(negative_bits, positive_bits)
