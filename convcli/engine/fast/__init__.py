"""Quicker ways than plain im2col to compute a forward convolution, and the rule that picks one."""

from math import prod
from typing import Any

import numpy as np

from convcli.engine import convolution, pooling
from convcli.engine.arrays import Array, Computed, Readable, Scratch, memory_order
from convcli.engine.convolution import Filters
from convcli.engine.fast.columns import Columns
from convcli.engine.fast.fft import Spectral
from convcli.engine.fast.lanes import Lanes
from convcli.engine.fast.planes import INTERLEAVED, PLANAR, Planes
from convcli.engine.fast.rows import Rows
from convcli.engine.fast.separable import Separable, factors
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, planar
from convcli.geometry import Axis, Plan

_SMALL_JOB_MACS = 2**16
_SEPARABLE_TAPS = range(20, 400**2)
_COLUMNS_FROM_TAPS = 64
_FFT_FROM_TAPS = 330  # An FFT costs about this many multiply-adds per input cell.


def forward(source: Source, filters: Filters, region: Tile) -> Path:
    """A layer is one matrix product. With one filter per channel that product is thin, and other paths pay."""
    plan, plain = source.plan, convolution.forward(source, filters, region)
    per_channel = len(filters.weights) == filters.groups == source.x.shape[1]
    small = prod(region.shape) * plan.taps < _SMALL_JOB_MACS
    skips_cells = any(axis.stride > axis.kernel for axis in plan)
    if filters.plain or not per_channel or small or skips_cells or source.dtype.kind != "f" or len(plan) > 2:
        return plain
    if len(plan) == 1:
        return _as_one_row(source, filters, region)
    rows, columns = plan
    job = Planes(source, filters.weights, filters.exact, filters.whole_channels)
    if rows.dilation > 1 or columns.dilation > 1:
        return _by_columns(job, region) or plain
    direct = _direct_path(job, region) or plain
    is_long_line = min(plan.size) == 1 and plan.taps > _FFT_FROM_TAPS
    pair = factors(job) if plan.taps in _SEPARABLE_TAPS and not is_long_line else None
    if pair and (separable := Separable(job, region, *pair, direct)).pays:
        return _path(separable)
    cells_read = len(rows.cells(region[2])) * len(columns.cells(region[3]))
    if plan.taps * prod(region.shape[2:]) > _FFT_FROM_TAPS * cells_read and np.isfinite(job.weights).all():
        return _path(Spectral(job, region, direct))
    return direct


transposed, weights_gradient, pool = convolution.transposed, convolution.weights_gradient, pooling.forward


def input_gradient(dout: Readable, filters: Filters, plan: Plan, mode: str, dx: Array) -> None:
    convolution.input_gradient(dout, filters, plan, mode, dx, Tile.whole(dout.shape))


def _as_one_row(source: Source, filters: Filters, region: Tile) -> Path:
    def lifted(tile: Tile) -> Tile:
        return Tile((*tile[:2], range(1), tile[2]))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        row = None if target is None else target[:, :, None]
        values = path.compute(lifted(tile), scratch, row)
        return target if target is not None and values is row else values[:, :, 0]

    x, order = source.x, PLANAR if memory_order(source.x) == planar(3) else INTERLEAVED
    rows = Computed((*x.shape[:2], 1, x.shape[2]), x.dtype, order, lambda index: x[*index[:2], index[3]][:, :, None])
    source = source._replace(x=rows, plan=Plan((Axis(1, 1, 1, 1, 0, 0, 1), *source.plan)))
    path = forward(source, filters._replace(weights=filters.weights[:, :, None]), lifted(region))
    return path._replace(compute=compute, most=(*path.most[:2], path.most[3]))


def _direct_path(job: Planes, region: Tile) -> Path | None:
    """The best of the paths that touch only each window's own cells."""
    few_taps = job.source.plan.taps < _COLUMNS_FROM_TAPS
    if not few_taps and (by_columns := _by_columns(job, region)):
        return by_columns
    by_rows = Rows(job, region)
    if memory_order(job.source.x) == INTERLEAVED != by_rows.order and len(job.weights) >= 16 and few_taps:
        return _path(Lanes(job, region))
    return _path(by_rows) if by_rows.pays else None


def _by_columns(job: Planes, region: Tile) -> Path | None:
    if job.source.plan[1].stride > 1:
        return None
    columns = Columns(job, region)
    return _path(columns) if columns.pays else None


def _path(way: Any) -> Path:
    return Path(way.name, way.dtype, way.compute, way.most, way.worker_bytes)
