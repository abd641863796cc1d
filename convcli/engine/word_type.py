"""The types that values can have in a file or in hardware. NumPy lacks some, such as int20 and bfloat16."""

import re
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError

EXACT_FLOATS = 2**53
"""Below this, a float64 holds every whole number."""


class WordType(NamedTuple):
    kind: str
    """int, uint, float or bfloat."""
    bits: int

    @classmethod
    def named(cls, name: str) -> WordType | None:
        if found := re.fullmatch(r"(u?int)([2-9]|[1-5]\d|6[0-4])|(float)(16|32|64)|(bfloat)(16)", name):
            kind, bits = filter(None, found.groups())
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
        """Whether it is an integer that does not fill its NumPy type."""
        return self.is_integer and self.bits < 8 * self.bytes

    @property
    def extent(self) -> tuple[int, int]:
        """An integer type's least and greatest value."""
        low = -(2 ** (self.bits - 1)) if self.kind == "int" else 0
        return low, low + 2**self.bits - 1

    @property
    def bytes(self) -> int:
        """How much room a value takes in a raw file."""
        return next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)

    @property
    def dtype(self) -> np.dtype:
        """The smallest NumPy type that holds it."""
        return np.dtype("float32" if self.kind == "bfloat" else f"{self.kind}{8 * self.bytes}")

    def from_bits(self, words: Array) -> Array:
        """The values of unsigned bit patterns, none of which is wider than this type."""
        size = self.dtype.itemsize
        spare = 8 * size - self.bits
        at_top = (words.astype(f"u{size}") << spare).view(self.dtype)
        return at_top >> spare if self.is_integer else at_top

    def holding(self, values: Array, exactly: bool = False) -> Array:
        """`values` in this type. Floats are rounded to it unless `exactly`; no other change is allowed."""
        if values.dtype.name == str(self):
            return values
        with np.errstate(all="ignore"):
            held = self._rounded(values)
            if self.is_integer:
                low, high = self.extent
                misfits = (held != values) | (values < low) | (values >= high + 1)
                if values.dtype.kind == "f" and not exactly:  # Reading it as a float may have changed its digits.
                    misfits |= np.abs(values) >= EXACT_FLOATS
            elif exactly:
                misfits = (held.astype(values.dtype) != values) & ~np.isnan(values)
            else:
                misfits = np.isinf(held) & np.isfinite(values)
        if misfits.any():
            index = int(misfits.argmax())
            raise ConvError(f"value {index + 1:,} is {values.flat[index]}, which does not fit {self}")
        return held

    def _rounded(self, values: Array) -> Array:
        if self.kind != "bfloat":
            return values.astype(self.dtype)
        from ml_dtypes import bfloat16

        return values.astype(np.float64).astype(bfloat16).astype(self.dtype)
