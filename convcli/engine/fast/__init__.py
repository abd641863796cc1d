"""The rules that pick a path for each product. The compiled ones are imported only where they are taken."""

from collections.abc import Callable
from math import prod

import numpy as np

from convcli.engine import convolution, pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.convolution import Filters
from convcli.engine.fast import policy
from convcli.engine.fast.one_row import as_two_axes
from convcli.engine.fast.separable import factors
from convcli.engine.path import Path, fill
from convcli.engine.source import Source
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile
from convcli.geometry import Plan, Shape

_SEPARABLE_TAPS = range(25, 400**2)
_FFT_FROM_TAPS = 1200  # An FFT costs about this many multiply-adds per input cell.
_MOST_POOLED_TAPS = 32**2
_LEAST_COLUMNS = 2
_LEAST_ROWS = 16  # With fewer, packing the weights would be most of the work.


def forward(source: Source, filters: Filters, region: Tile) -> Path:
    plan, found = source.plan, None
    if _is_per_channel(filters) and len(plan) in (1, 2) and source.dtype.kind == "f" and not filters.plain:
        found = as_two_axes(source, region, lambda source, region: _per_channel(source, filters, region))
    elif filters.per_group >= _LEAST_COLUMNS and _compiles(plan, filters, region.shape):
        from convcli.engine.compiled import layer, winograd

        if policy.current().winograd and winograd.pays(source, filters, region):
            found = winograd.forward(source, filters, region)
        found = _bounded(found) or _bounded(layer.forward(source, filters, region))
    return found or convolution.forward(source, filters, region)


def transposed(x: Readable, filters: Filters, plan: Plan, region: Tile) -> Path:
    """`filters` and `plan` are those of the convolution that this is the adjoint of."""
    found, channels = None, filters.weights.shape[1]
    touched = (len(axis.outputs_touching(cells)) for axis, cells in zip(plan, region.sides, strict=True))
    if _compiles(plan, filters, (len(region.images), len(region.channels) // channels * filters.per_group, *touched)):
        from convcli.engine.compiled import layer

        has_wide_vectors = channels >= 16 or _is_per_channel(filters)
        # Padding must add nothing, and zero times infinity is not nothing.
        if has_wide_vectors and all(axis.stride == 1 for axis in plan) and np.isfinite(filters.weights.sum()):
            return forward(Source(x, _reversed(plan), filters.weights.dtype), _mirrored(filters), region)
        if not _is_per_channel(filters):
            found = layer.transposed(x, filters, plan, region)
    return _bounded(found) or convolution.transposed(x, filters, plan, region)


def input_gradient(dout: Readable, filters: Filters, plan: Plan, mode: str, dx: Array) -> None:
    if (mode == "zeros" or not any(plan.pad)) and _compiles(plan, filters, dout.shape):
        fill(dx, Tile.whole(dx.shape), transposed(dout, filters, plan, Tile.whole(dx.shape)))
    else:
        convolution.input_gradient(dout, filters, plan, mode, dx, Tile.whole(dout.shape))


def weights_gradient(source: Source, dout: Readable, filters: Filters) -> Array:
    if filters.per_group >= _LEAST_COLUMNS and _compiles(source.plan, filters, dout.shape):
        from convcli.engine.compiled import layer

        if layer.tile_shape(source.plan, filters, dout.shape)[1] <= MOST_WORKER_BYTES:
            return layer.weights_gradient(source, dout, filters)
    return convolution.weights_gradient(source, dout, filters)


def pool(pooled: pooling.Pooled, region: Tile, whole_channels: bool) -> Path:
    source, plan, found = pooled.source, pooled.source.plan, None
    overhangs = any(axis.cells(range(axis.outputs)).stop > axis.length + axis.after for axis in plan)
    is_plain = source.dtype.kind == "f" and len(plan) <= 2 and not (overhangs and pooled.padding_counts)
    slides = plan.taps <= _MOST_POOLED_TAPS and plan[-1].outputs > 1 and not _skips_cells(plan)
    if is_plain and slides and policy.current().compiles(prod(region.shape) * plan.taps // 4, 0, exact=False):
        from convcli.engine.compiled import planes

        def path_for(source: Source, region: Tile) -> Path | None:
            has_two_passes = min(source.plan.size) > 1 and plan.taps > 4
            column = np.zeros(source.plan[0].kernel, source.dtype) if has_two_passes else None
            stencil = planes.Stencil("sum" if pooled.average else "max", None, column)
            return planes.forward("compiled lines", source, stencil, region, whole_channels)

        found = _bounded(as_two_axes(source, region, path_for))
    if found and pooled.average:
        return _then(found, lambda sums, tile: np.divide(sums, pooled.divisors(tile, sums.dtype), out=sums))
    return found or pooling.forward(pooled, region, whole_channels)


def _per_channel(source: Source, filters: Filters, region: Tile) -> Path | None:
    """One filter on each plane. As a matrix product that is too thin to be fast."""
    plan, (rows, columns) = source.plan, source.plan
    filters = filters._replace(weights=filters.weights.reshape(-1, 1, *plan.size))
    macs, whole = prod(region.shape) * plan.taps, filters.whole_channels
    if _skips_cells(plan) or not policy.current().compiles(macs, macs, filters.exact):
        return None
    from convcli.engine.compiled import fft, planes

    kernels = filters.weights.reshape(-1, *plan.size)
    kernels = kernels[:1] if kernels.strides[0] == 0 or (kernels == kernels[0]).all() else kernels
    may_separate = len(kernels) == 1 and min(plan.size) > 1 and plan.taps in _SEPARABLE_TAPS
    if may_separate and (pair := factors(kernels[0], filters.exact)):
        two_passes = planes.Stencil("weight", pair[1][None, None], pair[0])
        if separable := _bounded(planes.forward("separable", source, two_passes, region, whole)):
            return separable
    direct = _bounded(planes.forward("compiled lines", source, planes.Stencil("weight", kernels), region, whole))
    cells_read = prod(region.shape[:2]) * len(rows.cells(region[2])) * len(columns.cells(region[3]))
    is_large = macs > _FFT_FROM_TAPS * cells_read
    if is_large and rows.dilation == columns.dilation == 1 and np.isfinite(kernels).all():
        return fft.forward(source, filters, kernels, region, direct or convolution.forward(source, filters, region))
    return direct


def _compiles(plan: Plan, filters: Filters, shape: Shape) -> bool:
    """For a convolution with this shape of outputs."""
    rows, depth = prod(shape) // shape[1], filters.weights[0].size
    if filters.plain or filters.weights.dtype.kind != "f" or not plan or rows < _LEAST_ROWS:
        return False
    return policy.current().compiles(rows * depth * filters.groups, prod(shape) * depth, filters.exact)


def _is_per_channel(filters: Filters) -> bool:
    return filters.per_group == filters.weights.shape[1] == 1


def _skips_cells(plan: Plan) -> bool:
    return any(axis.stride > axis.span for axis in plan)


def _bounded(path: Path | None) -> Path | None:
    return path if path and path.worker_bytes <= MOST_WORKER_BYTES else None


def _then(path: Path, change: Callable[[Array, Tile], Array]) -> Path:
    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        return change(path.compute(tile, scratch, target), tile)

    return path._replace(compute=compute)


def _reversed(plan: Plan) -> Plan:
    """At stride 1, the adjoint is itself a convolution: of the outputs, with the mirrored filters."""
    return Plan(
        axis._replace(
            length=axis.outputs,
            outputs=axis.length,
            before=axis.span - 1 - axis.before,
            after=axis.span - 1 - axis.after,
        )
        for axis in plan
    )


def _mirrored(filters: Filters) -> Filters:
    weights = filters.weights.reshape(filters.groups, -1, *filters.weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(weights, tuple(range(3, weights.ndim)))
    return filters._replace(weights=flipped.reshape(-1, *flipped.shape[2:]))
