"""The rules that pick a path for each product. The compiled ones are imported only where they are taken."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from convcli.engine import convolution, pooling
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.convolution import Filters
from convcli.engine.fast import gathered, pairs, policy
from convcli.engine.fast.one_row import as_two_axes
from convcli.engine.fast.separable import factors, factors_less_centre
from convcli.engine.path import Path, fill
from convcli.engine.requantize import Requantization, Seen
from convcli.engine.source import Source
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile, planar
from convcli.geometry import Plan, Shape

_SEPARABLE_TAPS = range(25, 400**2)
_SPLIT_TAPS = 11**2
_FFT_COST = 80  # in multiply-adds of whole vectors, per input cell
_MOST_POOLED_TAPS = 32**2
_COPIES_PER_REQUANTIZED = 10  # NumPy takes as long over one value as over this many copies.
_FEW_FILTERS = 4  # They would leave most of a vector empty.
_ROWS_PER_PACKED_MEGABYTE, _MOST_ROWS_NEEDED = 256, 256  # With fewer, packing the weights is most of the work.


def forward(source: Source, filters: Filters, region: Tile) -> Path:
    plan, found = source.plan, None
    if gathered.pays(source, filters, region):
        return gathered.forward(source, filters)
    is_planar = memory_order(source.x) == planar(len(region))
    is_thin = _is_per_channel(filters) or (is_planar and filters.per_group <= _FEW_FILTERS)
    if is_thin and len(plan) in (1, 2) and source.dtype.kind == "f" and not filters.plain:
        found = as_two_axes(source, region, lambda source, region: _by_planes(source, filters, region))
    elif filters.per_group > 1 and _compiles(plan, filters, region.shape):
        from convcli.engine.compiled import layer, winograd

        is_float32 = source.dtype == np.float32 and not filters.exact
        may_transform = policy.current().winograd and not policy.current().keeps_ties
        if is_float32 and may_transform and winograd.pays(source, filters, region):
            found = winograd.forward(source, filters, region)
        found = _bounded(found) or _bounded(layer.forward(source, filters, region))
    if found is None and policy.current().keeps_ties and source.dtype == np.float32:
        wide = filters._replace(weights=filters.weights.astype(np.float64))  # What BLAS varies is then rounded away.
        path = convolution.forward(source._replace(dtype=wide.weights.dtype), wide, region)
        return _then(path, lambda sums, tile: sums.astype(np.float32))._replace(dtype=source.dtype)
    return found or convolution.forward(source, filters, region)


def transposed(x: Readable, filters: Filters, plan: Plan, region: Tile) -> Path:
    """`filters` and `plan` are those of the convolution that this is the adjoint of."""
    found, channels = None, filters.weights.shape[1]
    if _compiles(plan, filters, _touched(filters, plan, region)):
        from convcli.engine.compiled import layer

        has_wide_vectors = channels >= 16 or _is_per_channel(filters)
        # Padding must add nothing, and zero times infinity is not nothing.
        if has_wide_vectors and all(axis.stride == 1 for axis in plan) and np.isfinite(filters.weights.sum()):
            return forward(Source(x, _reversed(plan), filters.weights.dtype), _mirrored(filters), region)
        if not _is_per_channel(filters):
            found = layer.transposed(x, filters, plan, region)
    return _bounded(found) or convolution.transposed(x, filters, plan, region)


def forward_in_pairs(source: Source, filters: Filters, region: Tile, has_room: bool) -> Path | None:
    """For values of up to 16 bits whose sums fit 32. None where the usual paths are no slower.

    `has_room` says that they all have some bits to spare, as Winograd's transforms need.
    """
    summed = filters.weights.shape[1]
    if gathered.pays(source, filters, region):
        return None
    if filters.per_group <= _FEW_FILTERS or not _pairs_pay(source.plan, filters, summed, region.shape):
        return None
    from convcli.engine.compiled import layer, winograd

    by_squares = has_room and winograd.pays(source, filters, region)
    paired = filters.once("pairs", partial(pairs.of_array, filters.weights, 1))
    source, filters = pairs.of_source(source), filters._replace(weights=paired)
    found = _bounded(winograd.forward(source, filters, region) if by_squares else None)
    found = found or _bounded(layer.forward(source, filters, region))
    return found and found._replace(name=f"{found.name} in pairs")


def transposed_in_pairs(x: Readable, filters: Filters, plan: Plan, region: Tile) -> Path | None:
    if not _pairs_pay(plan, filters, filters.per_group, _touched(filters, plan, region)):
        return None
    from convcli.engine.compiled import layer

    paired = filters._replace(weights=pairs.of_array(filters.weights, 0))
    return _bounded(layer.transposed(pairs.of_maps(x), paired, plan, region)._replace(name="compiled col2im in pairs"))


def requantizer(
    bias: Array | None, how: Requantization, largest_sum: int, like: Array, channels: slice, cells: int | None
) -> Callable[[Array], tuple[Array, Seen]] | None:
    """For tiles `like` this one, in a job of `cells`, or in one that is repeated. None leaves them to NumPy."""
    pays = cells is None or policy.current().compiles(_COPIES_PER_REQUANTIZED * cells, 0)
    if not (pays and policy.can_compile()):
        return None
    from convcli.engine.compiled import requantize

    if not requantize.applies(how, largest_sum, channels):
        return None
    return requantize.for_tiles(like, np.zeros(1) if bias is None else bias[channels], how, largest_sum, channels)


def input_gradient(dout: Readable, filters: Filters, plan: Plan, mode: str, dx: Array) -> None:
    if (mode == "zeros" or not any(plan.pad)) and _compiles(plan, filters, dout.shape):
        fill(dx, Tile.whole(dx.shape), transposed(dout, filters, plan, Tile.whole(dx.shape)))
    else:
        convolution.input_gradient(dout, filters, plan, mode, dx, Tile.whole(dout.shape))


def weights_gradient(source: Source, dout: Readable, filters: Filters) -> Array:
    if filters.per_group > 1 and _compiles(source.plan, filters, dout.shape):
        from convcli.engine.compiled import layer

        if layer.tile_shape(source.plan, filters, dout.shape)[1] <= MOST_WORKER_BYTES:
            return layer.weights_gradient(source, dout, filters)
    return convolution.weights_gradient(source, dout, filters)


def pool(pooled: pooling.Pooled, region: Tile, whole_channels: bool) -> Path:
    source, plan, found = pooled.source, pooled.source.plan, None
    overhangs = any(axis.cells(range(axis.outputs)).stop > axis.length + axis.after for axis in plan)
    is_plain = source.dtype.kind == "f" and len(plan) <= 2 and not (overhangs and pooled.padding_counts)
    slides = plan.taps <= _MOST_POOLED_TAPS and plan[-1].outputs > 1 and not _skips_cells(plan)
    if is_plain and slides and policy.current().compiles(prod(region.shape) * plan.taps // 4, 0):
        from convcli.engine.compiled import planes

        def path_for(source: Source, region: Tile) -> Path | None:
            has_two_passes = min(source.plan.size) > 1 and plan.taps > 4
            column = np.zeros(source.plan[0].kernel, source.dtype) if has_two_passes else None
            stencil = planes.Stencil("sum" if pooled.average else "max", None, column)
            return planes.forward(
                "compiled lines", source, stencil, region, _least(region, whole_channels), _line_order(source, region)
            )

        found = _bounded(as_two_axes(source, region, path_for))
    if found and pooled.average and pooled.divides:
        return _then(found, lambda sums, tile: np.divide(sums, pooled.divisors(tile, sums.dtype), out=sums))
    return found or pooling.forward(pooled, region, whole_channels)


def _by_planes(source: Source, filters: Filters, region: Tile) -> Path | None:
    """As a matrix product, this would be too thin to be fast."""
    plan, (rows, columns) = source.plan, source.plan
    macs = prod(region.shape) * filters.weights[0].size
    if _skips_cells(plan) or not policy.current().compiles(macs // filters.per_group, macs):
        return None
    from convcli.engine.compiled import fft, llvm, planes

    kernels, least = (
        filters.weights.reshape(len(filters.weights), -1, *plan.size),
        _least(region, filters.whole_channels),
    )

    def path(name: str, stencil: planes.Stencil, order: Shape) -> Path | None:
        return _bounded(planes.forward(name, source, stencil, region, least, order))

    if not _is_per_channel(filters):
        return path("compiled lines", planes.Stencil("weight", kernels, None, filters.per_group), planar(4))
    kernels = kernels[:1] if kernels.strides[0] == 0 or (kernels == kernels[0]).all() else kernels
    stencil, order = planes.Stencil("weight", kernels), _line_order(source, region)
    may_separate = len(kernels) == 1 and min(plan.size) > 1 and plan.taps in _SEPARABLE_TAPS

    def separated(column: Array, row: Array) -> Path | None:
        two_passes = planes.Stencil("weight", row[None, None, None], column)
        return path("separable", two_passes, order) or path("separable", two_passes, planar(4))

    if may_separate and (pair := factors(kernels[0, 0], filters.exact)) and (found := separated(*pair)):
        return found
    # Two parts would make a NaN of an infinity, and whole numbers have none.
    may_split = may_separate and plan.taps >= _SPLIT_TAPS and source.x.dtype.kind != "f" and not filters.exact
    if may_split and (parts := factors_less_centre(kernels[0, 0])) and (found := separated(*parts[:2])):
        return _plus_centre(found, source, parts[2])
    cells_read = prod(region.shape[:2]) * len(rows.cells(region[2])) * len(columns.cells(region[3]))
    is_large = not policy.current().keeps_ties and macs > _FFT_COST * llvm.lanes_of(source.dtype) * cells_read
    if is_large and rows.dilation == columns.dilation == 1 and np.isfinite(kernels).all():
        plain = filters._replace(weights=filters.weights.reshape(-1, 1, *plan.size))
        direct = path("compiled lines", stencil, planar(4)) or convolution.forward(source, plain, region)
        return fft.forward(source, kernels[:, 0], filters.exact, region, least, direct)
    return path("compiled lines", stencil, order) or path("compiled lines", stencil, planar(4))


def _plus_centre(path: Path, source: Source, weight: float) -> Path:
    middle = source.plan.with_taps(tuple(range(size // 2, size // 2 + 1) for size in source.plan.size))
    centres = source._replace(plan=middle, dtype=source.x.dtype if source.fill == 0 else source.dtype)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums = path.compute(tile, scratch, target)
        cells, _ = centres.patch(tile, scratch, order := memory_order(sums))
        sums += np.multiply(
            cells, weight, out=scratch.array("centres", sums.shape, sums.dtype, order), dtype=sums.dtype
        )
        scratch.known_finite = False
        return sums

    return path._replace(compute=compute, worker_bytes=path.worker_bytes + 2 * prod(path.most) * source.dtype.itemsize)


def _line_order(source: Source, region: Tile) -> Shape:
    """Interleaved channels are simply a longer line, if all of them are wanted."""
    return memory_order(source.x) if len(region.channels) == source.x.shape[1] else planar(4)


def _least(region: Tile, whole_channels: bool) -> int:
    return len(region.channels) if whole_channels else 1


def _compiles(plan: Plan, filters: Filters, shape: Shape, in_pairs: bool = False) -> bool:
    """For a convolution with this shape of outputs."""
    rows, depth = prod(shape) // shape[1], filters.weights[0].size
    rows_needed = min(_MOST_ROWS_NEEDED, _ROWS_PER_PACKED_MEGABYTE * filters.weights.nbytes >> 20)
    rows_needed = rows_needed if filters.prepared is None else 0
    has_kernel = in_pairs or (filters.weights.dtype.kind == "f" and rows > rows_needed)
    if filters.plain or not plan or not has_kernel:
        return False
    return policy.current().compiles(rows * depth * filters.groups, prod(shape) * depth)


def _pairs_pay(plan: Plan, filters: Filters, summed: int, shape: Shape) -> bool:
    """`summed` is the number of channels in each sum. No pair may straddle two groups."""
    can_pair = summed % 2 == 0 or (filters.groups == 1 and summed > 1)
    return can_pair and _compiles(plan, filters, shape, in_pairs=True)


def _touched(filters: Filters, plan: Plan, region: Tile) -> Shape:
    """The shape of the convolution's outputs whose windows reach a region of its input."""
    sides = (len(axis.outputs_touching(cells)) for axis, cells in zip(plan, region.sides, strict=True))
    return len(region.images), len(region.channels) // filters.weights.shape[1] * filters.per_group, *sides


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
    return filters._replace(weights=flipped.reshape(-1, *flipped.shape[2:]), prepared=None)
