"""The ways to compute a forward convolution, and the rule that picks one."""

from math import prod

import numpy as np

from convcli.engine.job import ConvJob, Path
from convcli.engine.paths.im2col import Im2col
from convcli.engine.paths.rows import Rows
from convcli.engine.paths.separable import Separable, factors
from convcli.engine.paths.spectral import Spectral
from convcli.engine.tiles import Tile

ALGORITHMS = ("auto", "im2col")

_SMALL_JOB_MACS = 2**16
_ROWS_FROM_WIDTH = 96  # Narrower lines make BLAS calls too short to pay.
_SEPARABLE_TAPS = range(20, 400**2)
_FFT_FROM_TAPS = 200  # An FFT costs about this many multiply-adds per input cell.


def choose_path(job: ConvJob, region: Tile, algorithm: str = "auto") -> Path:
    """A layer is one matrix product. With one filter per channel that product is thin, and other paths pay."""
    rows, columns = plan = job.source.plan
    per_channel = len(job.weights) == job.groups == job.source.x.shape[1]
    small = prod(region.shape) * plan.taps < _SMALL_JOB_MACS
    sparse = any(axis.dilation > 1 or axis.stride > axis.kernel for axis in plan)
    if algorithm == "im2col" or not per_channel or small or sparse or job.source.dtype.kind != "f":
        return Im2col(job)
    by_rows = Rows(job, region)
    direct = by_rows if by_rows.width >= _ROWS_FROM_WIDTH and by_rows.fits else Im2col(job)
    if plan.taps in _SEPARABLE_TAPS and (pair := factors(job)) and (separable := Separable(job, *pair, direct)).fits:
        return separable
    cells_read = len(rows.cells(region.rows)) * len(columns.cells(region.columns))
    if plan.taps * prod(region.shape[2:]) > _FFT_FROM_TAPS * cells_read and np.isfinite(job.weights).all():
        return Spectral(job, region, direct)
    return direct
