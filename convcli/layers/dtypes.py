"""Choosing the types in which a layer works and stores its result, so that integers stay exact and nothing wraps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.engine.rounding import ROUNDINGS, TileStatistics, fitted
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
_TORCH_FLOATS_IN_NUMPY = ("torch.float16", "torch.float32", "torch.float64")


class Types(NamedTuple):
    """The types of a layer, and the rules for converting its sums to its result."""

    work: np.dtype
    """The type that the sums are computed in. A float type may do exact work, if it holds every partial sum."""
    result: np.dtype
    bound: int | None = None
    """If the work is exact, a bound on the absolute value of its results."""
    stated: WordType | None = None
    """The declared type of the result, which may have fewer bits than `result`, as int4 does."""
    rounding: str = "half-even"
    overflow: str = "error"

    @property
    def word(self) -> WordType:
        """The result's type, with its true number of bits."""
        return self.stated or WordType.of(self.result)

    @property
    def exact(self) -> bool:
        """Whether every sum is an integer and is computed without rounding."""
        return self.bound is not None

    @property
    def magnitude(self) -> int:
        """A bound on the absolute value of an integer result, or 0 for floats."""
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

    def of_weights(self, dtype: np.dtype) -> np.dtype:
        """Return the type to show weights in. Integer weights that came in a narrow type keep it."""
        is_narrow = self.exact and dtype.kind != "f" and dtype.itemsize < 8
        return dtype.newbyteorder("=") if is_narrow else self.sums

    def checked(self, values: Array, seen: list[TileStatistics]) -> Array:
        """Make `values` ready to be stored in the result's type. They are rounded, and none overflows unnoticed."""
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
        return self.apply_overflow(values, seen)

    def apply_overflow(self, values: Array, seen: list[TileStatistics]) -> Array:
        """Apply the overflow rule to integer values of any type. The number of overflows is appended to `seen`."""
        low, high = self.word.extent
        if low <= values.min() and values.max() < high + 1:
            return values
        overflows = ~((values >= low) & (values < high + 1))
        if self.overflow == "error":
            self._refuse(values, overflows)
        elif values.dtype.kind == "f":
            self._refuse(values, ~np.isfinite(values))
        stored = np.where(overflows, 0, values).astype(self.result)
        stored[overflows] = fitted(values[overflows], self.word, self.overflow)
        seen.append(TileStatistics(int(np.count_nonzero(overflows))))
        return stored

    def _refuse(self, values: Array, does_not_fit: Array) -> None:
        """Raise an error about the first value that the mask `does_not_fit` marks, if there is one."""
        if not does_not_fit.any():
            return
        value = values[does_not_fit][0]
        if values.dtype.kind == "f" and np.isnan(value):
            raise ConvError(
                f"the result has missing cells, but {self.word} cannot hold NaN",
                f"Remove {setting('dtype')}. A TIFF output then marks them with the no-data value of the input. "
                f"Or fill in small holes with {setting('missing', 'fill')}.",
            )
        remedy = f"Choose a larger type with {setting('dtype')}, or remove {setting('dtype')}."
        if self.result.kind != "f" and abs(value) < np.inf:
            remedy = (
                f"Choose a larger type with {setting('dtype')}. Or add {setting('overflow', 'saturate')} to clamp "
                f"such values, or {setting('overflow', 'wrap')} to wrap them around."
            )
        written = f"{value:.15g}" if values.dtype.kind == "f" else value
        raise ConvError(f"the result holds {written}, which does not fit in {self.word}", remedy)


def without_torch(values: Any) -> Any:
    """Convert a PyTorch tensor to a NumPy array, even if it requires a gradient. Anything else is returned as it is."""
    if not hasattr(values, "requires_grad"):
        return values
    if values.is_floating_point() and str(values.dtype) not in _TORCH_FLOATS_IN_NUMPY:
        values = values.float()  # float32 holds every bfloat16 and float8 value.
    return values.numpy(force=True)


def real_array(values: ArrayLike, what: str = "the array") -> Array:
    """Convert `values` to a non-empty array of real numbers. It is not copied if it already is one."""
    is_fraction = hasattr(values, "denominator") and not isinstance(values, int | np.integer)
    if is_fraction:
        values = float(values)  # type: ignore[arg-type]
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ConvError(f"{what} has masked cells", "Give them a value first, with .filled().")
    try:
        array = np.asarray(without_torch(values))
    except ValueError:
        raise ConvError(f"{what} has rows of different lengths", "Every row needs the same number of values.") from None
    if array.dtype.kind not in "biuf" and np.can_cast(array.dtype, FLOAT32):  # such as the bfloat16 of ml_dtypes
        array = array.astype(FLOAT32)
    if array.dtype.kind not in "biuf":
        raise ConvError(f"{what} holds {array.dtype} values", "Only integers, floats and booleans are supported.")
    if not array.size:
        raise ConvError(f"{what} is empty: its shape is {array.shape}")
    if array.dtype.kind == "b":
        as_bytes = array.view(np.uint8)  # Any byte but 0 may stand for True.
        return as_bytes if as_bytes.max() <= 1 else array.astype(np.uint8)
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array


def magnitude(x: Readable) -> int:
    """Return a bound on the absolute value of an array of integers, or 0 for floats.

    Only for a type of more than 16 bits is it worth reading the values. Otherwise the type gives the bound.
    """
    if x.dtype.kind == "f":
        return 0
    reads_values = x.dtype.itemsize > 2 and isinstance(x, np.ndarray)
    low, high = extent(np.asarray(x)) if reads_values else type_extent(x.dtype)
    return max(-low, high)


def parse_result_type(name: DTypeLike) -> WordType:
    """Parse the type that a user wants for a result, such as int4 or `np.float32`."""
    text = name.lower() if isinstance(name, str) else np.dtype(name).name
    word = WordType.named(text)
    if word is None or word.kind == "bfloat":
        raise ConvError(
            f"unknown dtype '{text}'", "Choose from: intN or uintN of 2 to 64 bits, float16, float32, float64."
        )
    return word


def precision(dtype: np.dtype) -> np.dtype:
    """Return the float type for inexact work on input of this type."""
    needs_float64 = dtype.itemsize >= 8 if dtype.kind == "f" else dtype.itemsize >= 4
    return FLOAT64 if needs_float64 else FLOAT32


def integer_type(bound: int) -> np.dtype:
    """Return the usual type for exact results whose absolute value is at most `bound`."""
    return np.dtype(np.int32 if bound < 2**31 else np.int64)


def choose_types(dtype: np.dtype, bound: int | None, wanted: np.dtype | None = None) -> Types:
    """Choose the types of a layer whose input has the type `dtype`. `wanted` is the user's type for the result.

    `bound` limits the absolute value of every partial sum if all of them are integers, and is None otherwise.
    """
    if bound is not None and bound < 2**63:
        return Types(_exact_work_type(bound), integer_type(bound) if wanted is None else wanted, bound)
    if bound is not None and (wanted is None or wanted.kind != "f"):
        message = f"the sums could reach {min(bound, 10**308):.3g}, which is too large for int64"
        raise ConvError(message, f"Add {setting('dtype', 'float64')} to compute in floats, which may round the result.")
    needs_float64 = bound is not None or (wanted is not None and precision(wanted) == FLOAT64)
    work = FLOAT64 if needs_float64 else precision(dtype)
    return Types(work, work if wanted is None else wanted)


def _exact_work_type(bound: int) -> np.dtype:
    """Return a type that holds every integer up to `bound`. Floats are preferred, as only they go through BLAS."""
    if bound <= 2**24:
        return FLOAT32
    if bound <= 2**53:
        return FLOAT64
    return np.dtype(np.int64)


def fits(values: Array | float, dtype: np.dtype) -> bool:
    """Tell whether a float type holds these numbers to its full precision, with none lost to zero or infinity."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or array.itemsize <= dtype.itemsize:
        return True
    magnitudes = np.abs(array)
    limits = np.finfo(dtype)
    overflows = (magnitudes > limits.max) & (magnitudes < np.inf)
    underflows = (magnitudes < limits.smallest_normal) & (magnitudes > 0)
    return not (overflows | underflows).any()


def is_integer_valued(values: Array | float) -> bool:
    array = np.asarray(values)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all() and (array == np.rint(array)).all())


def largest_sum(filters: Array) -> int:
    """Return the largest sum of absolute values that any one filter has, exactly. The values must be integers."""
    filter_axes = tuple(range(1, filters.ndim))
    if filters.itemsize == 1 and filters[0].size < 2**23:
        return int(
            np.abs(filters).view(np.uint8).sum(filter_axes, np.int32).max()
        )  # -128 stays, and is 128 as a uint8.
    largest = np.abs(filters, dtype=np.float64).sum(filter_axes).max()
    if largest < 2**53:
        return int(largest)
    return max(sum(abs(int(value)) for value in weights.flat) for weights in filters)
