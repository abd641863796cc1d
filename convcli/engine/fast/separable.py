"""A kernel that is a column times a row, such as a box or a Gaussian, can be applied in two thin passes."""

import numpy as np

from convcli.engine.arrays import Array


def factors_less_centre(kernel: Array) -> tuple[Array, Array, float] | None:
    """For an unsharp mask: a column times a row, and what its centre has beyond their product."""
    (row, column), blur = (side // 2 for side in kernel.shape), kernel.copy()
    if not kernel[row - 1, column - 1]:
        return None
    blur[row, column] = (
        float(kernel[row - 1, column]) * float(kernel[row, column - 1]) / float(kernel[row - 1, column - 1])
    )
    pair = factors(blur, exact=False)
    is_a_peak = abs(blur[row, column]) <= abs(kernel[row, column])  # Otherwise the two parts would cancel.
    return (*pair, float(kernel[row, column]) - float(blur[row, column])) if pair and is_a_peak else None


def factors(kernel: Array, exact: bool) -> tuple[Array, Array] | None:
    """The column and the row, if their product is the kernel to within its rounding, and exactly for integers."""
    wide = kernel.astype(np.float64)
    if not wide.any() or not np.isfinite(wide).all():
        return None
    top, left = np.unravel_index(np.abs(wide).argmax(), wide.shape)
    unit = np.gcd.reduce(wide[:, left].astype(np.int64)) if exact else np.abs(wide[:, left]).sum()
    column = wide[:, left] / unit
    row = wide[top] / column[top]
    slack = 0 if exact else 3 * np.finfo(kernel.dtype).eps
    if (np.abs(np.outer(column, row) - wide) > slack * np.abs(wide)).any():
        return None
    return column.astype(kernel.dtype), row.astype(kernel.dtype)
