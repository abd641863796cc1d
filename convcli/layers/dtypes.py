"""Which type work is done in and which it ends in, so that integers are exact and nothing wraps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.engine.rounding import ROUNDINGS, TileStatistics, fitted
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_TORCH_FLOATS_IN_NUMPY = ("torch.float16", "torch.float32", "torch.float64")


class Types(NamedTuple):
    work: np.dtype
    result: np.dtype
    bound: int | None = None
    """If the work is exact, a bound on the absolute value of its results."""
    stated: WordType | None = None
    """The result's type, which may have fewer bits than `result`."""
    rounding: str = "half-even"
    overflow: str = "error"

    @property
    def word(self) -> WordType:
        return self.stated or WordType.of(self.result)

    @property
    def exact(self) -> bool:
        return self.bound is not None

    @property
    def magnitude(self) -> int:
        if self.result.kind == "f":
            return 0
        low, high = self.word.extent
        widest = max(-low, high)
        may_wrap_upwards = self.overflow == "wrap" and low == 0
        return widest if self.bound is None or may_wrap_upwards else min(widest, self.bound)

    @property
    def sums(self) -> np.dtype:
        """The type to show sums in. Exact ones are integers, though floats may do the work."""
        return self.work if self.bound is None else integer_type(self.bound)

    def of_weights(self, given: np.dtype) -> np.dtype:
        """The type to show weights in. Whole ones that came as a narrow type keep it."""
        is_narrow = self.exact and given.kind != "f" and given.itemsize < 8
        return given.newbyteorder("=") if is_narrow else self.sums

    def checked(self, values: Array, seen: list[TileStatistics]) -> Array:
        """`values`, ready to be stored in the result's type without a silent change."""
        if self.result == values.dtype and not self.word.is_narrow:
            return values
        if self.result.kind == "f":
            stored = values.astype(self.result)
            self._refuse(values, np.isinf(stored) & np.isfinite(values))
            return stored
        low, high = self.word.extent
        if self.bound is not None and self.bound <= min(-low, high):
            return values
        if self.bound is None and values.dtype.kind == "f":
            if self.overflow == "saturate":
                values.clip(-(2.0**65), 2.0**65, out=values)  # Infinity saturates too.
            values = ROUNDINGS[self.rounding].of_floats(values)
        return self.in_word(values, seen)

    def in_word(self, whole: Array, seen: list[TileStatistics]) -> Array:
        """Whole numbers of any type, after the rule for overflow."""
        low, high = self.word.extent
        if low <= whole.min() and whole.max() < high + 1:
            return whole
        misfits = ~((whole >= low) & (whole < high + 1))
        if self.overflow == "error" or whole.dtype.kind == "f":
            self._refuse(whole, misfits if self.overflow == "error" else ~np.isfinite(whole))
        stored = np.where(misfits, 0, whole).astype(self.result)
        stored[misfits] = fitted(whole[misfits], self.word, self.overflow)
        seen.append(TileStatistics(int(np.count_nonzero(misfits))))
        return stored

    def _refuse(self, values: Array, misfits: Array) -> None:
        if misfits.any():
            value = values[misfits][0]
            remedy = f"Choose a wider {setting('dtype')}, or leave it out."
            if self.result.kind != "f" and abs(value) < np.inf:
                remedy = f"Choose a wider {setting('dtype')}, or {setting('overflow', 'saturate')} or wrap."
            written = f"{value:.15g}" if values.dtype.kind == "f" else value
            raise ConvError(f"the result holds {written}, which does not fit {self.word}", remedy)


def without_torch(values: Any) -> Any:
    """A PyTorch tensor as a NumPy array, also if it requires a gradient. Anything else is returned as it is."""
    if not hasattr(values, "requires_grad"):
        return values
    if values.is_floating_point() and str(values.dtype) not in _TORCH_FLOATS_IN_NUMPY:
        values = values.float()  # float32 holds every bfloat16 and float8 value.
    return values.numpy(force=True)


def real_array(values: ArrayLike, what: str = "the array") -> Array:
    """`values` as a non-empty array of real numbers, not copied if it already is one."""
    if hasattr(values, "denominator"):
        values = values if isinstance(values, int | np.integer) else float(values)  # type: ignore[arg-type]
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ConvError(f"{what} has masked cells", "Give them a value first, with .filled().")
    try:
        array = np.asarray(without_torch(values))
    except ValueError:
        raise ConvError(f"{what} is ragged: its rows differ in length") from None
    if array.dtype.kind not in "biuf" and np.can_cast(array.dtype, FLOAT32):  # such as the bfloat16 of ml_dtypes
        array = array.astype(FLOAT32)
    if array.dtype.kind not in "biuf":
        raise ConvError(f"{what} holds {array.dtype} values", "Only integers, floats and booleans are supported.")
    if not array.size:
        raise ConvError(f"{what} is empty: its shape is {array.shape}")
    if array.dtype.kind == "b":
        return array.view(np.uint8) if array.view(np.uint8).max() <= 1 else array.astype(np.uint8)
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array


def magnitude(x: Readable) -> int:
    """A bound on the absolute value of integers, and 0 for floats. Only wide types are worth reading through."""
    if x.dtype.kind == "f":
        return 0
    wide = x.dtype.itemsize > 2 and isinstance(x, np.ndarray)
    low, high = extent(np.asarray(x)) if wide else type_extent(x.dtype)
    return max(-low, high)


def result_word(name: DTypeLike) -> WordType:
    text = name.lower() if isinstance(name, str) else np.dtype(name).name
    if (word := WordType.named(text)) is None or word.kind == "bfloat":
        raise ConvError(
            f"unknown dtype '{text}'", "Choose from: intN or uintN of 2 to 64 bits, float16, float32, float64."
        )
    return word


def precision(dtype: np.dtype) -> np.dtype:
    """The float type for inexact work on input of this type."""
    return FLOAT64 if dtype.itemsize >= (8 if dtype.kind == "f" else 4) else FLOAT32


def integer_type(bound: int) -> np.dtype:
    """The usual type for exact results up to this size."""
    return np.dtype(np.int32 if bound < 2**31 else np.int64)


def choose_types(dtype: np.dtype, bound: int | None, wanted: np.dtype | None = None) -> Types:
    """`bound` limits the absolute value of every partial sum if all of them are whole, and is None otherwise."""
    if bound is not None and bound < 2**63:
        # Floats hold whole numbers exactly up to these sizes, and only floats go through BLAS.
        work = FLOAT32 if bound <= 2**24 else FLOAT64 if bound <= 2**53 else np.dtype(np.int64)
        return Types(work, integer_type(bound) if wanted is None else wanted, bound)
    if bound is not None and (wanted is None or wanted.kind != "f"):
        message = f"exact sums could reach {min(bound, 10**308):.3g}, which is past int64"
        raise ConvError(message, f"Add {setting('dtype', 'float64')} to accept rounding.")
    wide = bound is not None or (wanted is not None and precision(wanted) == FLOAT64)
    work = FLOAT64 if wide else precision(dtype)
    return Types(work, work if wanted is None else wanted)


def fits(values: Array | float, dtype: np.dtype) -> bool:
    """Whether a float type holds these numbers to its full precision, with none lost to zero or infinity."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or array.itemsize <= dtype.itemsize:
        return True
    sizes, limits = np.abs(array), np.finfo(dtype)
    return not (((sizes > limits.max) & (sizes < np.inf)) | ((sizes < limits.smallest_normal) & (sizes > 0))).any()


def is_integer_valued(values: Array | float) -> bool:
    array = np.asarray(values)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all() and (array == np.rint(array)).all())


def largest_sum(filters: Array) -> int:
    """The largest sum of absolute values over all axes but the first, exactly. The values are whole."""
    others = tuple(range(1, filters.ndim))
    if filters.itemsize == 1 and filters[0].size < 2**23:
        return int(np.abs(filters).view(np.uint8).sum(others, np.int32).max())  # -128 stays, and is 128 as a uint8.
    largest = np.abs(filters, dtype=np.float64).sum(others).max()
    return int(largest) if largest < 2**53 else max(sum(abs(int(value)) for value in each.flat) for each in filters)
