"""Choosing a backend for each convolution, gradient and pooling.

`CONVOLUTION_BACKENDS` is the table that decides: a layer takes the first row that applies and can be built. Each
compiled backend is imported only when it is chosen, because LLVM is slow to load.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convcli.engine import convolution, policy, pooling, separable
from convcli.engine.arrays import Array, LazyArray, Readable, Scratch, Shifted, memory_order
from convcli.engine.backend import Backend, TileTransform, fill, without_axes
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.policy import Unplannable
from convcli.engine.rounding import Requantization, TileStatistics
from convcli.engine.tiles import MAX_WORKER_BYTES, Tile, interleaved, planar, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry

_SEPARABLE_TAPS = range(25, 400**2)  # Kernels of these sizes are tested for being separable.
_MIN_SEPARATED_MACS = 2**22  # A smaller volume is done sooner than its kernel is separated.
_FFT_COST = 80  # in multiply-adds of whole vectors, per input cell
_MAX_POOLED_TAPS = 32**2
_MAX_NETWORK_TAPS = 5**3  # A sorting network for a larger window takes too long to compile.
_COPIES_PER_SORTED = 4  # NumPy takes as long for each cell that it sorts as to copy this many.
_COPIES_PER_REQUANTIZED = 10  # NumPy takes as long to requantise one value as to copy this many.
_FEW_FILTERS = 4  # In GEMM, so few filters would leave most of a vector empty.
_MANY_CHANNELS = 8  # From this many on, the channels of one pixel fill a vector.
# If `col` has fewer rows than this, packing the weights is most of GEMM's work.
_ROWS_PER_PACKED_MEGABYTE = 256
_MAX_ROWS_NEEDED = 256
_HYPOT_CELLS = 2**19


class Job(NamedTuple):
    """A region of a convolution's output that is to be computed."""

    source: PaddedInput
    filters: Filters
    region: Tile

    @property
    def macs(self) -> int:
        return prod(self.region.shape) * self.filters.weights[0].size

    @property
    def is_per_channel(self) -> bool:
        return _is_per_channel(self.filters)

    @property
    def is_planar(self) -> bool:
        return memory_order(self.source.x) == planar(len(self.region))

    @property
    def is_in_floats(self) -> bool:
        """Whether the sums are made in a float type, which exact ones may be too."""
        return self.source.dtype.kind == "f"

    def in_work_type(self) -> Job:
        """The job with its weights in the type of the sums."""
        return self._replace(filters=_with_dtype(self.filters, self.source.dtype))

    def read_as(self, dtype: np.dtype) -> Job:
        return self._replace(source=self.source._replace(dtype=dtype))


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Choose the backend for `region` of a convolution's output."""
    job = Job(source, filters, region)
    if _may_gain_from_separating(job) and not _are_known(filters):
        raise Unplannable
    if not filters.plain:
        for applies, build in CONVOLUTION_BACKENDS:
            if applies(job) and (backend := build(job)):
                return backend
    return _im2col(job.in_work_type())


def _may_gain_from_separating(job: Job) -> bool:
    """The kernel is large, and all channels may share it. A network's depthwise layers, up to 7x7, seldom do."""
    taps = job.source.geometry.taps
    is_large = job.is_per_channel and job.macs >= _MIN_SEPARATED_MACS and taps >= _SEPARABLE_TAPS.start
    return is_large and (taps > 7 * 7 or _has_one_kernel(job.filters))


def _is_separable_volume(job: Job) -> bool:
    is_allowed = job.is_in_floats and not policy.current().keeps_ties
    is_large_volume = len(job.source.geometry) == 3 and _may_gain_from_separating(job)
    return is_allowed and is_large_volume and _has_one_kernel(job.filters)


def _suits_channel_vectors(job: Job) -> bool:
    """Each channel has a filter, and a pixel's channels lie together, or they fill a vector where a row does not.

    One large kernel for all channels is left to the stencil, as it may be separable.
    """
    if not (job.is_per_channel and job.is_in_floats and job.source.geometry):
        return False
    if job.is_planar and not job.region.shape[-1] < _MANY_CHANNELS <= job.region.shape[1]:
        return False
    suits_stencil = job.region.shape[1] < _MANY_CHANNELS or job.source.geometry.taps in _SEPARABLE_TAPS
    is_small_window = job.source.geometry.taps <= _MAX_POOLED_TAPS
    return (
        is_small_window
        and policy.current().compiles(job.macs, job.macs)
        and not (suits_stencil and len(job.source.geometry) < 3 and _has_one_kernel(job.filters))
    )


def _is_thin(job: Job) -> bool:
    """Each group has too few filters for a matrix product to be fast."""
    has_few_filters = job.is_per_channel or (job.is_planar and job.filters.per_group <= _FEW_FILTERS)
    if not (has_few_filters and job.is_in_floats and len(job.source.geometry) in (1, 2)):
        return False
    return not _skips_cells(job.source.geometry) and policy.current().compiles(
        job.macs // job.filters.per_group, job.macs
    )


def _fits_int16(job: Job) -> bool:
    bounds = job.filters.bounds
    has_filters = job.filters.per_group > (1 if policy.current().plans else _FEW_FILTERS)
    return (
        bool(bounds and bounds.fit_int16())
        and has_filters
        and _gemm_pays(job.source.geometry, job.filters, job.region.shape)
    )


def _fits_bytes(job: Job) -> bool:
    if not (job.filters.bounds and job.filters.bounds.fit_bytes() and _fits_int16(job)):
        return False
    from convcli.native import llvm

    return llvm.host().has_dot4


def _fits_winograd_in_pairs(job: Job) -> bool:
    """Its transforms make the inputs 4 times as large, the weights 9 times, and the sums 4 times."""
    return bool(job.filters.bounds and job.filters.bounds.fit_int16(4, 9, 4)) and _fits_int16(job)


def _fits_gemm(job: Job) -> bool:
    has_filters = job.filters.per_group > 1 or (policy.current().plans and job.filters.groups == 1)
    has_rows = _has_enough_rows(job.filters, job.region.shape)
    return (
        has_filters and job.is_in_floats and has_rows and _gemm_pays(job.source.geometry, job.filters, job.region.shape)
    )


def _fits_winograd(job: Job) -> bool:
    is_allowed = policy.current().winograd and not policy.current().keeps_ties
    return is_allowed and job.source.dtype == np.float32 and not job.filters.exact and _fits_gemm(job)


def _depthwise(job: Job) -> Backend | None:
    from convcli.native import depthwise

    return _if_memory_allows(depthwise.forward(job.source, "sum", job.in_work_type().filters.weights, job.region))


def _stencil(job: Job) -> Backend | None:
    source, filters, region = job.in_work_type()
    return _as_two_axes(source, region, lambda source, region: _stencil_or_fft(source, filters, region))


def _gemm(job: Job) -> Backend | None:
    from convcli.native import gemm

    return _if_memory_allows(gemm.forward(*job))


def _winograd(job: Job) -> Backend | None:
    from convcli.native import winograd

    return _if_memory_allows(winograd.forward(*job)) if winograd.is_worthwhile(*job) else None


def _im2col(job: Job) -> Backend:
    source, filters, region = job
    if not (policy.current().keeps_ties and source.dtype == np.float32):
        return convolution.forward(source, filters, region)
    # BLAS can give identical windows slightly different sums. From float64, that difference is rounded away.
    backend = convolution.forward(*job.read_as(np.dtype(np.float64)).in_work_type())
    return _with_transform(backend, lambda sums, tile: sums.astype(np.float32))._replace(dtype=source.dtype)


CONVOLUTION_BACKENDS: list[tuple[Callable[[Job], bool], Callable[[Job], Backend | None]]] = [
    (_is_separable_volume, lambda job: _separable_volume(*job.in_work_type())),
    (_suits_channel_vectors, _depthwise),
    (_is_thin, _stencil),
    (_fits_bytes, lambda job: _gemm(job.read_as(np.dtype(np.uint8)))),
    (_fits_winograd_in_pairs, lambda job: _winograd(job.read_as(np.dtype(np.int16)))),
    (_fits_int16, lambda job: _gemm(job.read_as(np.dtype(np.int16)))),
    (_fits_winograd, lambda job: _winograd(job.in_work_type())),
    (_fits_gemm, lambda job: _gemm(job.in_work_type())),
]
"""Each row says whether a backend applies, and builds it. If none does, NumPy runs im2col.py on each tile."""


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile, dtype: np.dtype) -> Backend:
    """Choose the backend for `region` of a transposed convolution's output, whose sums have this `dtype`.

    `filters` and `geometry` describe the ordinary convolution that goes the other way.
    """
    backend = None
    outputs = _outputs_touching(filters, geometry, region)
    if not filters.plain and _gemm_pays(geometry, filters, outputs):
        from convcli.native import gemm

        has_wide_vectors = filters.weights.shape[1] >= 16 or _is_per_channel(filters)
        is_packed = filters.bounds is not None and filters.bounds.fit_int16() and filters.per_group > 1
        if is_packed:
            backend = gemm.transposed(x, filters, geometry, region, gemm.PAIRS)
        elif dtype.kind == "f" and _has_enough_rows(filters, outputs):
            filters = _with_dtype(filters, dtype)
            # At stride 1, this is an ordinary convolution of a padded input. The padding must add nothing to the sums,
            # so the weights must be finite: zero times infinity is NaN.
            if has_wide_vectors and all(axis.stride == 1 for axis in geometry) and np.isfinite(filters.weights.sum()):
                return forward(PaddedInput(x, _adjoint_geometry(geometry), dtype), _adjoint_filters(filters), region)
            if not _is_per_channel(filters):
                backend = gemm.transposed(x, filters, geometry, region, dtype)
    return _if_memory_allows(backend) or convolution.transposed(x, _with_dtype(filters, dtype), geometry, region)


def hypot(across: Backend, down: Backend, source: PaddedInput) -> Backend:
    """Return a backend for the length of the vector whose two parts come from these backends."""
    # NumPy's hypot is slow, as it guards against squares that overflow or vanish. Only float64 input has those.
    is_float_input = source.x.dtype.kind == "f"
    wide = np.dtype(np.float64) if is_float_input else source.dtype
    can_square = not is_float_input or source.dtype != wide
    order = memory_order(source.x)
    max_tile = tile_shape(across.max_tile, _HYPOT_CELLS, order, (1, across.channel_unit, 16))
    worker_bytes = across.worker_bytes + 16 * prod(max_tile)

    if can_square and across.kernels and down.kernels:
        from convcli.native import operations, tiles

        of_x, of_y = across.kernels, down.kernels

        def run(tile: Tile, scratch: Scratch, out: Array, then: Sequence[Any], flag: Array) -> None:
            x = scratch.array("across", tile.shape, source.dtype, order)
            of_x.run(tile, scratch, x, (), flag)
            of_y.run(tile, scratch, out, [operations.hypot(x, wide), *then], flag)

        kernels = of_x._replace(run=run, seconds=2 * of_x.seconds)
        return tiles.as_backend(across.name, source.dtype, kernels, max_tile, worker_bytes, across.channel_unit, order)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        x = across.compute(tile, scratch, None).astype(wide)  # The next sums may reuse its memory.
        y = down.compute(tile, scratch, target)
        if not can_square:
            return np.hypot(x, y, out=y)
        return np.sqrt(np.square(x, out=x) + np.square(y, dtype=wide), out=y, casting="same_kind")

    return across.with_compute(compute)._replace(max_tile=max_tile, worker_bytes=worker_bytes)


def requantized(
    sums: Array, bias: Array | None, how: Requantization, largest_sum: int, channels: slice, job_size: int
) -> tuple[Array, TileStatistics] | None:
    """Requantise a tile of sums with a compiled kernel, or return None to leave it to NumPy."""
    if not policy.current().compiles(_COPIES_PER_REQUANTIZED * job_size, 0):
        return None
    from convcli.native import operations, requantize

    if not operations.can_requantize(how, largest_sum):
        return None
    return requantize.requantized(sums, bias, how, largest_sum, channels)


def input_gradient(dout: Readable, filters: Filters, geometry: WindowGeometry, mode: str, dx: Array) -> None:
    """Fill `dx` with a convolution's input gradient. `mode` is the pad mode."""
    # Padding that copies input cells must send its gradient back to them. Only the NumPy backend does that.
    if (mode == "zeros" or not any(geometry.pad)) and _gemm_suits_gradient(geometry, filters, dout.shape):
        whole = Tile.whole(dx.shape)
        fill(dx, whole, transposed(dout, filters, geometry, whole, filters.weights.dtype))
    else:
        convolution.input_gradient(dout, filters, geometry, mode, dx, Tile.whole(dout.shape))


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Return a convolution's dW."""
    if filters.per_group > 1 and _gemm_suits_gradient(source.geometry, filters, dout.shape):
        from convcli.native import gemm

        _, worker_bytes = gemm.plan_tile(source.geometry, filters, dout.shape, source.dtype)
        if worker_bytes <= MAX_WORKER_BYTES:
            return gemm.weights_gradient(source, dout, filters)
    return convolution.weights_gradient(source, dout, filters)


def pool(pooled: pooling.PoolingInput, region: Tile, whole_channels: bool) -> Backend:
    """Choose the backend for `region` of a pooling layer's output."""
    if pooled.sorts:
        by_network = _if_memory_allows(_compiled_median(pooled, region, whole_channels))
        return by_network or pooling.by_sorting(pooled, region, whole_channels)
    backend = _if_memory_allows(_compiled_pooling(pooled, region, whole_channels))
    if backend is None:
        return pooling.forward(pooled, region, whole_channels)
    if not (pooled.average and pooled.divides):
        return backend
    from convcli.native import operations

    assert backend.kernels
    of_sums = backend.kernels

    def run(tile: Tile, scratch: Scratch, out: Array, then: Sequence[Any], flag: Array) -> None:
        divisors = pooled.divisors(tile, backend.dtype)
        by_position = divisors[None, None] if divisors.ndim else divisors
        of_sums.run(tile, scratch, out, [operations.divide(by_position), *then], flag)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums = backend.compute(tile, scratch, target)
        return np.divide(sums, pooled.divisors(tile, sums.dtype), out=sums)

    return backend._replace(compute=compute, kernels=of_sums._replace(run=run))


def _compiled_median(pooled: pooling.PoolingInput, region: Tile, whole_channels: bool) -> Backend | None:
    """Return a backend for the median of small windows that are all full, or None if NumPy should sort them."""
    geometry = pooled.source.geometry
    reached = ((pooled.counted(axis), axis.cells(range(axis.outputs))) for axis in geometry)
    are_full = all(cells[0] in counted and cells[-1] in counted for counted, cells in reached)
    is_small = geometry.taps <= _MAX_NETWORK_TAPS and prod(axis.stride for axis in geometry) <= 4
    if pooled.skips_nan or not (are_full and is_small) or pooled.source.dtype.char not in "bBhHiIfd":
        return None
    if not policy.current().compiles(_COPIES_PER_SORTED * prod(region.shape) * geometry.taps, 0):
        return None
    from convcli.native import median

    return median.forward(pooled.source, region, _min_channels(region, whole_channels))


def _compiled_pooling(pooled: pooling.PoolingInput, region: Tile, whole_channels: bool) -> Backend | None:
    """Return a backend for each window's maximum or sum, or None if NumPy should do it."""
    source = pooled.source
    geometry = source.geometry
    overhangs = any(axis.cells(range(axis.outputs)).stop > axis.length + axis.after for axis in geometry)
    if source.dtype.kind != "f" and source.dtype.itemsize <= 2 and not pooled.average and policy.current().plans:
        source = source._replace(dtype=np.dtype(np.float32))  # That holds these integers exactly.
    if source.dtype.kind != "f" or (overhangs and pooled.padding_counts) or geometry.taps > _MAX_POOLED_TAPS:
        return None
    if not policy.current().compiles(prod(region.shape) * geometry.taps // 4, 0):
        return None
    combine = "sum" if pooled.average else "max"
    is_planar = memory_order(source.x) == planar(len(region))
    slides = len(geometry) <= 2 and geometry[-1].outputs > 1 and not _skips_cells(geometry)
    if not is_planar and (region.shape[1] >= _MANY_CHANNELS or not slides):
        from convcli.native import depthwise

        return depthwise.forward(source, combine, None, region)
    if not slides:
        return None
    from convcli.native.stencil import Stencil, stencil_backend

    def backend_for(source: PaddedInput, region: Tile) -> Backend | None:
        has_two_passes = min(source.geometry.size) > 1 and geometry.taps > 4
        column = np.zeros(source.geometry[0].kernel, source.dtype) if has_two_passes else None
        min_channels = _min_channels(region, whole_channels)
        stencil = Stencil(combine, None, column)
        return stencil_backend("compiled lines", source, stencil, region, min_channels, _line_order(source, region))

    return _as_two_axes(source, region, backend_for)


def _stencil_or_fft(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """Choose a backend for a thin 2-D convolution, or return None if plain im2col should do it."""
    geometry = source.geometry
    macs = prod(region.shape) * filters.weights[0].size
    from convcli.native import fft, llvm
    from convcli.native.stencil import Stencil, stencil_backend

    kernels = filters.weights.reshape(len(filters.weights), -1, *geometry.size)
    min_channels = _min_channels(region, filters.whole_channels)

    def build(name: str, stencil: Stencil, order: Shape) -> Backend | None:
        return _if_memory_allows(stencil_backend(name, source, stencil, region, min_channels, order))

    if not _is_per_channel(filters):
        return build("compiled lines", Stencil("weight", kernels, None, filters.per_group), planar(4))

    is_shared = _has_one_kernel(filters)
    if is_shared:
        kernels = kernels[:1]
    order = _line_order(source, region) if is_shared else planar(4)

    def build_separable(column: Array, row: Array) -> Backend | None:
        two_passes = Stencil("weight", row[None, None, None], column)
        return build("separable", two_passes, order) or build("separable", two_passes, planar(4))

    if is_shared and min(geometry.size) > 1 and geometry.taps in _SEPARABLE_TAPS and _are_known(filters):
        backend = separable.for_planes(source, kernels[0, 0], filters.exact, build_separable)
        if backend is not None:
            return backend

    stencil = Stencil("weight", kernels)
    rows, columns = geometry
    cells_read = prod(region.shape[:2]) * len(rows.cells(region[2])) * len(columns.cells(region[3]))
    prefers_fft = not policy.current().keeps_ties and macs > _FFT_COST * llvm.lanes_of(source.dtype) * cells_read
    if prefers_fft and rows.dilation == columns.dilation == 1 and np.isfinite(kernels).all():
        filters_2d = filters._replace(weights=filters.weights.reshape(-1, 1, *geometry.size))
        direct = build("compiled lines", stencil, planar(4)) or convolution.forward(source, filters_2d, region)
        return fft.forward(source, kernels[:, 0], filters.exact, region, min_channels, direct)
    return build("compiled lines", stencil, order) or build("compiled lines", stencil, planar(4))


def _separable_volume(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """Return a backend that filters a volume one axis at a time, or None if plain im2col should do it."""
    # Each pass is a small job, so whether to compile is decided here, for all of them together.
    depth, height, width = source.geometry.size
    separated_macs = prod(region.shape) * (depth + height * width)
    compiles = policy.current().compiles(separated_macs, separated_macs)
    pass_policy = policy.current()._replace(files=0)

    def convolve(planes: PaddedInput, weights: Array, region: Tile) -> Backend:
        is_plain = not compiles or weights.ndim == 3
        with policy.following(pass_policy):
            return forward(planes, Filters(weights[None, None], exact=filters.exact, plain=is_plain), region)

    min_channels = _min_channels(region, filters.whole_channels)
    return separable.for_volumes(source, filters.weights[0, 0], filters.exact, min_channels, convolve)


def _line_order(source: PaddedInput, region: Tile) -> Shape:
    """Choose the stencil's memory order. If all channels are wanted, interleaved ones simply make a longer line."""
    return memory_order(source.x) if len(region.channels) == source.x.shape[1] else planar(4)


def _min_channels(region: Tile, whole_channels: bool) -> int:
    """Return the fewest channels that a tile may have."""
    return len(region.channels) if whole_channels else 1


def _gemm_pays(geometry: WindowGeometry, filters: Filters, shape: Shape) -> bool:
    """Tell whether to compile the GEMM for a layer whose output has this `shape`. BLAS does a lone dense layer."""
    rows = prod(shape) // shape[1]
    depth = filters.weights[0].size
    has_window = bool(geometry) or policy.current().plans
    return has_window and policy.current().compiles(rows * depth * filters.groups, prod(shape) * depth)


def _has_enough_rows(filters: Filters, shape: Shape) -> bool:
    """Tell whether `col` has enough rows to repay the packing of float weights."""
    rows_needed = min(_MAX_ROWS_NEEDED, _ROWS_PER_PACKED_MEGABYTE * 4 * filters.weights.size // 2**20)
    return policy.current().plans or prod(shape) // shape[1] > rows_needed


def _gemm_suits_gradient(geometry: WindowGeometry, filters: Filters, shape: Shape) -> bool:
    is_allowed = not filters.plain and filters.weights.dtype.kind == "f"
    return is_allowed and _has_enough_rows(filters, shape) and _gemm_pays(geometry, filters, shape)


def _with_dtype(filters: Filters, dtype: np.dtype) -> Filters:
    """Convert the weights. One kernel that all channels share is converted only once."""
    weights = filters.weights
    if weights.dtype == dtype and weights.flags.aligned:
        return filters
    converted = (weights[:1] if weights.strides[0] == 0 else weights).astype(dtype)
    return filters._replace(weights=np.broadcast_to(converted, weights.shape))


def _has_one_kernel(filters: Filters) -> bool:
    """Tell whether all channels are known to share one kernel."""
    weights = filters.weights
    if len(weights) == 1 or weights.strides[0] == 0:
        return True
    return _are_known(filters) and bool((weights == weights[0]).all())


def _are_known(filters: Filters) -> bool:
    """Tell whether the weights' values can be looked at. They cannot if a program is given them in each run."""
    if not policy.current().plans:
        return True
    from convcli.native.program import is_placeholder

    return not is_placeholder(filters.weights)


def _outputs_touching(filters: Filters, geometry: WindowGeometry, region: Tile) -> Shape:
    """Return the shape of the block of outputs whose windows overlap a `region` of the convolution's input."""
    sides = (len(axis.outputs_touching(cells)) for axis, cells in zip(geometry, region.sides, strict=True))
    return len(region.images), len(region.channels) // filters.weights.shape[1] * filters.per_group, *sides


def _is_per_channel(filters: Filters) -> bool:
    """Tell whether each filter reads one channel of its own, as in a depthwise layer."""
    return filters.per_group == filters.weights.shape[1] == 1


def _skips_cells(geometry: WindowGeometry) -> bool:
    """Tell whether the stride leaves gaps between the windows."""
    return any(axis.stride > axis.span for axis in geometry)


def _if_memory_allows(backend: Backend | None) -> Backend | None:
    """Return `backend`, or None if a worker would need too much memory for it."""
    return backend if backend and backend.worker_bytes <= MAX_WORKER_BYTES else None


def _with_transform(backend: Backend, transform: TileTransform) -> Backend:
    """Extend a backend so that it applies `transform` to each tile."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        return transform(backend.compute(tile, scratch, target), tile)

    return backend.with_compute(compute)


def _adjoint_geometry(geometry: WindowGeometry) -> WindowGeometry:
    """Return the geometry of the convolution that computes this one's input gradient. The stride must be 1."""
    return WindowGeometry(
        axis._replace(
            length=axis.outputs,
            outputs=axis.length,
            before=axis.span - 1 - axis.before,
            after=axis.span - 1 - axis.after,
        )
        for axis in geometry
    )


def _adjoint_filters(filters: Filters) -> Filters:
    """Return the filters for `_adjoint_geometry`: flipped, and with input and output channels exchanged."""
    weights = filters.weights.reshape(filters.groups, -1, *filters.weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(weights, tuple(range(3, weights.ndim)))
    return filters._replace(weights=flipped.reshape(-1, *flipped.shape[2:]))


# Signals. The stencil and the FFT need two spatial axes, so a signal becomes a plane with one row.


def _as_two_axes(
    source: PaddedInput, region: Tile, backend_for: Callable[[PaddedInput, Tile], Backend | None]
) -> Backend | None:
    """Return a backend for a window of one or two axes, given a `backend_for` that handles only two."""
    if len(source.geometry) == 2:
        return backend_for(source, region)
    one_row = Axis(length=1, kernel=1, stride=1, dilation=1, before=0, after=0, outputs=1)
    geometry = WindowGeometry((one_row, *source.geometry))
    region_with_row = Tile((*region[:2], range(1), region[2]))
    backend = backend_for(source._replace(x=_array_with_row(source.x), geometry=geometry), region_with_row)
    return backend and without_axes(backend, range(2, 3))


def _array_with_row(x: Readable) -> Readable:
    if isinstance(x, np.ndarray):
        return x[:, :, None]
    if isinstance(x, Shifted):
        return Shifted(_array_with_row(x.stored), x.zero, x.dtype)
    order = planar(4) if x.order == planar(3) else interleaved(4)
    return LazyArray((*x.shape[:2], 1, x.shape[2]), x.dtype, order, lambda index: x[*index[:2], index[3]][:, :, None])
