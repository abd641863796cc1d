"""Which type work is done in and which it ends in, so that integers are exact and nothing wraps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.errors import ConvError, one_of, setting

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
RESULT_TYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
)


class Types(NamedTuple):
    work: np.dtype
    result: np.dtype
    bound: int | None = None
    """If the work is exact, a bound on the absolute value of its results."""

    @property
    def exact(self) -> bool:
        return self.bound is not None

    @property
    def magnitude(self) -> int:
        if self.result.kind == "f":
            return 0
        low, high = type_extent(self.result)
        widest = max(-low, high)
        return widest if self.bound is None else min(widest, self.bound)

    @property
    def sums(self) -> np.dtype:
        """The type to show sums in. Exact ones are integers, though floats may do the work."""
        return self.work if self.bound is None else whole_type(self.bound)

    def of_weights(self, given: np.dtype) -> np.dtype:
        """The type to show weights in. Whole ones that came as a narrow type keep it."""
        is_narrow = self.exact and given.kind != "f" and given.itemsize < 8
        return given.newbyteorder("=") if is_narrow else self.sums

    def checked(self, values: Array) -> Array:
        """`values`, ready to be stored in the result's type without a silent change."""
        if self.result == values.dtype:
            return values
        if self.result.kind == "f":
            stored = values.astype(self.result)
            self._refuse(values, np.isinf(stored) & np.isfinite(values))
            return stored
        low, high = type_extent(self.result)
        if self.bound is None and values.dtype.kind == "f":
            values = np.rint(values, out=values)
        if self.bound is None or self.bound > min(-low, high):
            self._refuse(values, ~((values >= low) & (values < high + 1)))
        return values

    def _refuse(self, values: Array, misfits: Array) -> None:
        if misfits.any():
            remedy = f"Choose a wider {setting('dtype')}, or leave it out."
            raise ConvError(f"the result holds {values[misfits][0]:.15g}, which does not fit {self.result}", remedy)


def real_array(values: ArrayLike, what: str = "the array") -> Array:
    """`values` as a non-empty array of real numbers, not copied if it already is one."""
    if hasattr(values, "denominator"):
        values = values if isinstance(values, int | np.integer) else float(values)  # type: ignore[arg-type]
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ConvError(f"{what} has masked cells", "Give them a value first, with .filled().")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ConvError(f"{what} is ragged: its rows differ in length") from None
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


def result_type(name: DTypeLike | None) -> np.dtype | None:
    if name is None:
        return None
    return np.dtype(one_of("dtype", name if isinstance(name, str) else np.dtype(name).name, RESULT_TYPES))


def precision(dtype: np.dtype) -> np.dtype:
    """The float type for inexact work on input of this type."""
    return FLOAT64 if dtype.itemsize >= (8 if dtype.kind == "f" else 4) else FLOAT32


def whole_type(bound: int) -> np.dtype:
    """The usual type for exact results up to this size."""
    return np.dtype(np.int32 if bound < 2**31 else np.int64)


def choose_types(dtype: np.dtype, bound: int | None, wanted: np.dtype | None = None) -> Types:
    """`bound` limits the absolute value of every partial sum if all of them are whole, and is None otherwise."""
    if bound is not None and bound < 2**63:
        # Floats hold whole numbers exactly up to these sizes, and only floats go through BLAS.
        work = FLOAT32 if bound <= 2**24 else FLOAT64 if bound <= 2**53 else np.dtype(np.int64)
        return Types(work, whole_type(bound) if wanted is None else wanted, bound)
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


def is_whole(values: Array | float) -> bool:
    array = np.asarray(values)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all() and (array == np.rint(array)).all())


def largest_sum(rows: Array) -> int:
    """The largest sum of absolute values along a row of whole numbers, exactly."""
    largest = np.abs(rows, dtype=np.float64).sum(1).max()
    return int(largest) if largest < 2**53 else max(sum(abs(int(value)) for value in row) for row in rows)
