"""The ways to compute a forward convolution, and the rule that picks one."""

from math import prod

import numpy as np

from convcli.engine.arrays import memory_order
from convcli.engine.job import ConvJob, Path
from convcli.engine.paths.columns import Columns
from convcli.engine.paths.im2col import Im2col
from convcli.engine.paths.lanes import Lanes
from convcli.engine.paths.rows import Rows
from convcli.engine.paths.separable import Separable, factors
from convcli.engine.paths.spectral import Spectral
from convcli.engine.tiles import INTERLEAVED, Tile

ALGORITHMS = ("auto", "im2col")

_SMALL_JOB_MACS = 2**16
_SEPARABLE_TAPS = range(20, 400**2)
_COLUMNS_FROM_TAPS = 64
_FFT_FROM_TAPS = 330  # An FFT costs about this many multiply-adds per input cell.


def choose_path(job: ConvJob, region: Tile, algorithm: str = "auto") -> Path:
    """A layer is one matrix product. With one filter per channel that product is thin, and other paths pay."""
    rows, columns = plan = job.source.plan
    per_channel = len(job.weights) == job.groups == job.source.x.shape[1]
    small = prod(region.shape) * plan.taps < _SMALL_JOB_MACS
    skips_cells = any(axis.stride > axis.kernel for axis in plan)
    if algorithm == "im2col" or not per_channel or small or skips_cells or job.source.dtype.kind != "f":
        return Im2col(job)
    if rows.dilation > 1 or columns.dilation > 1:
        return _by_columns(job, region) or Im2col(job)
    direct = _direct_path(job, region)
    if plan.taps in _SEPARABLE_TAPS and (pair := factors(job)) and (separable := Separable(job, *pair, direct)).pays:
        return separable
    cells_read = len(rows.cells(region.rows)) * len(columns.cells(region.columns))
    if plan.taps * prod(region.shape[2:]) > _FFT_FROM_TAPS * cells_read and np.isfinite(job.weights).all():
        return Spectral(job, region, direct)
    return direct


def _direct_path(job: ConvJob, region: Tile) -> Path:
    """The best of the paths that touch only each window's own cells."""
    few_taps = job.source.plan.taps < _COLUMNS_FROM_TAPS
    if not few_taps and (by_columns := _by_columns(job, region)):
        return by_columns
    by_rows = Rows(job, region)
    if memory_order(job.source.x) == INTERLEAVED != by_rows.order and len(job.weights) >= 16 and few_taps:
        return Lanes(job, region)
    return by_rows if by_rows.pays else Im2col(job)


def _by_columns(job: ConvJob, region: Tile) -> Columns | None:
    if job.source.plan.columns.stride > 1:
        return None
    path = Columns(job, region)
    return path if path.pays else None
