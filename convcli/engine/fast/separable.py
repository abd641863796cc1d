"""A kernel that is a column times a row, such as a box or a Gaussian, can be applied in two thin passes."""

import numpy as np

from convcli.engine.arrays import Array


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
