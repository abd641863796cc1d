"""Choosing a backend for each convolution, gradient and pooling.

    im2col         engine/convolution.py   NumPy and BLAS. It always applies.
    gathered       engine/gathered.py      small layers of a model that runs many times
    indirect GEMM  native/gemm.py          layers with many filters
    Winograd       native/winograd.py      large 3x3 layers
    stencil        native/stencil.py       one filter per channel or few filters, and pooling
    separable      engine/separable.py     a product of lines, one axis at a time
    FFT            native/fft.py           large kernels, one per channel

GEMM and Winograd can also work on packed int16: two channels of short integers in each 32-bit cell. The printed name of
such a backend ends with "in pairs". A compiled backend is imported only when it is chosen, because LLVM is slow to
load.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from convcli.engine import convolution, gathered, policy, pooling, separable
from convcli.engine.arrays import Array, LazyArray, Readable, Scratch, memory_order
from convcli.engine.backend import Backend, TileTransform, fill
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.rounding import Requantization, TileStatistics
from convcli.engine.tiles import MAX_WORKER_BYTES, Index, Tile, interleaved, planar
from convcli.geometry import Axis, Shape, WindowGeometry, ceil_div

_SEPARABLE_TAPS = range(25, 400**2)  # Kernels of these sizes are tested for being separable.
_MIN_SEPARATED_MACS = 2**22  # A smaller volume is done sooner than its kernel is separated.
_FFT_COST = 80  # in multiply-adds of whole vectors, per input cell
_MAX_POOLED_TAPS = 32**2
_COPIES_PER_REQUANTIZED = 10  # NumPy takes as long to requantise one value as to copy this many.
_FEW_FILTERS = 4  # In GEMM, so few filters would leave most of a vector empty.
# If `col` has fewer rows than this, packing the weights is most of GEMM's work.
_ROWS_PER_PACKED_MEGABYTE = 256
_MAX_ROWS_NEEDED = 256
_PACKED_INT16 = np.dtype(np.int32)


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Choose the backend for `region` of a convolution's output."""
    if gathered.is_worthwhile(source, filters, region):
        return gathered.forward(source, filters)

    geometry = source.geometry
    backend = None
    is_planar = memory_order(source.x) == planar(len(region))
    # A thin layer has too few filters in each group for a matrix product to be fast.
    is_thin = _is_per_channel(filters) or (is_planar and filters.per_group <= _FEW_FILTERS)
    if is_thin and len(geometry) in (1, 2) and source.dtype.kind == "f" and not filters.plain:
        backend = _as_two_axes(source, region, lambda source, region: _stencil_or_fft(source, filters, region))
    elif _is_per_channel(filters) and len(geometry) == 3 and source.dtype.kind == "f" and not filters.plain:
        backend = _separable_volume(source, filters, region)
    elif filters.per_group > 1 and _gemm_is_worthwhile(geometry, filters, region.shape):
        from convcli.native import gemm, winograd

        is_float32 = source.dtype == np.float32 and not filters.exact
        allows_winograd = policy.current().winograd and not policy.current().keeps_ties
        if is_float32 and allows_winograd and winograd.is_worthwhile(source, filters, region):
            backend = _if_memory_allows(winograd.forward(source, filters, region))
        if backend is None:
            backend = _if_memory_allows(gemm.forward(source, filters, region))
    if backend is not None:
        return backend

    if policy.current().keeps_ties and source.dtype == np.float32:
        # BLAS can give identical windows slightly different sums. From float64, that difference is rounded away.
        wide_filters = filters._replace(weights=filters.weights.astype(np.float64))
        backend = convolution.forward(source._replace(dtype=wide_filters.weights.dtype), wide_filters, region)
        return _with_transform(backend, lambda sums, tile: sums.astype(np.float32))._replace(dtype=source.dtype)
    return convolution.forward(source, filters, region)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """Choose the backend for `region` of a transposed convolution's output.

    `filters` and `geometry` describe the ordinary convolution that goes the other way.
    """
    backend = None
    channels = filters.weights.shape[1]
    if _gemm_is_worthwhile(geometry, filters, _outputs_touching(filters, geometry, region)):
        from convcli.native import gemm

        has_wide_vectors = channels >= 16 or _is_per_channel(filters)
        # At stride 1, this is an ordinary convolution of a padded input. The padding must add nothing to the sums, so
        # the weights must be finite: zero times infinity is NaN.
        if has_wide_vectors and all(axis.stride == 1 for axis in geometry) and np.isfinite(filters.weights.sum()):
            source = PaddedInput(x, _adjoint_geometry(geometry), filters.weights.dtype)
            return forward(source, _adjoint_filters(filters), region)
        if not _is_per_channel(filters):
            backend = gemm.transposed(x, filters, geometry, region)
    return _if_memory_allows(backend) or convolution.transposed(x, filters, geometry, region)


def forward_packed_int16(source: PaddedInput, filters: Filters, region: Tile, has_room: bool) -> Backend | None:
    """Choose a packed int16 backend for a convolution, or return None if the usual backends are as fast.

    Inputs and weights must fit 16 bits, and sums must fit 32. `has_room` says that all three have some bits to spare,
    which Winograd's transforms need.
    """
    if gathered.is_worthwhile(source, filters, region) or filters.per_group <= _FEW_FILTERS:
        return None
    if not _packed_int16_is_worthwhile(source.geometry, filters, filters.weights.shape[1], region.shape):
        return None
    from convcli.native import gemm, winograd

    uses_winograd = has_room and winograd.is_worthwhile(source, filters, region)
    packed_weights = filters.once("packed int16", partial(_pack_int16, filters.weights, 1))
    source = _pack_source(source)
    filters = filters._replace(weights=packed_weights)
    backend = _if_memory_allows(winograd.forward(source, filters, region)) if uses_winograd else None
    if backend is None:
        backend = _if_memory_allows(gemm.forward(source, filters, region))
    if backend is None:
        return None
    return backend._replace(name=f"{backend.name} in pairs")


def transposed_packed_int16(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend | None:
    """Choose a packed int16 backend for a transposed convolution, or return None if the usual ones are as fast."""
    outputs = _outputs_touching(filters, geometry, region)
    if not _packed_int16_is_worthwhile(geometry, filters, filters.per_group, outputs):
        return None
    from convcli.native import gemm

    packed_filters = filters._replace(weights=_pack_int16(filters.weights, 0))
    backend = gemm.transposed(_pack_channels(x), packed_filters, geometry, region)
    return _if_memory_allows(backend._replace(name="compiled col2im in pairs"))


def requantizer(
    bias: Array | None, how: Requantization, largest_sum: int, like: Array, channels: slice, cells: int | None
) -> Callable[[Array], tuple[Array, TileStatistics]] | None:
    """Return a compiled function that requantises tiles shaped `like` this one, or None to leave them to NumPy.

    `cells` is the size of the whole job, or None for a job that is repeated.
    """
    is_worthwhile = cells is None or policy.current().compiles(_COPIES_PER_REQUANTIZED * cells, 0)
    if not (is_worthwhile and policy.can_compile()):
        return None
    from convcli.native import requantize

    if not requantize.applies(how, largest_sum, channels):
        return None
    tile_bias = np.zeros(1) if bias is None else bias[channels]
    return requantize.for_tiles(like, tile_bias, how, largest_sum, channels)


def input_gradient(dout: Readable, filters: Filters, geometry: WindowGeometry, mode: str, dx: Array) -> None:
    """Fill `dx` with a convolution's input gradient. `mode` is the pad mode."""
    # Padding that copies input cells must send its gradient back to them. Only the NumPy backend does that.
    if (mode == "zeros" or not any(geometry.pad)) and _gemm_is_worthwhile(geometry, filters, dout.shape):
        fill(dx, Tile.whole(dx.shape), transposed(dout, filters, geometry, Tile.whole(dx.shape)))
    else:
        convolution.input_gradient(dout, filters, geometry, mode, dx, Tile.whole(dout.shape))


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Return a convolution's dW."""
    if filters.per_group > 1 and _gemm_is_worthwhile(source.geometry, filters, dout.shape):
        from convcli.native import gemm

        _, worker_bytes = gemm.plan_tile(source.geometry, filters, dout.shape)
        if worker_bytes <= MAX_WORKER_BYTES:
            return gemm.weights_gradient(source, dout, filters)
    return convolution.weights_gradient(source, dout, filters)


def pool(pooled: pooling.PoolingInput, region: Tile, whole_channels: bool) -> Backend:
    """Choose the backend for `region` of a pooling layer's output."""
    if pooled.sorts:
        return pooling.by_sorting(pooled, region, whole_channels)
    source = pooled.source
    geometry = source.geometry
    backend = None
    overhangs = any(axis.cells(range(axis.outputs)).stop > axis.length + axis.after for axis in geometry)
    is_supported = source.dtype.kind == "f" and len(geometry) <= 2 and not (overhangs and pooled.padding_counts)
    slides = geometry.taps <= _MAX_POOLED_TAPS and geometry[-1].outputs > 1 and not _skips_cells(geometry)
    if is_supported and slides and policy.current().compiles(prod(region.shape) * geometry.taps // 4, 0):
        from convcli.native.stencil import Stencil, stencil_backend

        def backend_for(source: PaddedInput, region: Tile) -> Backend | None:
            has_two_passes = min(source.geometry.size) > 1 and geometry.taps > 4
            column = np.zeros(source.geometry[0].kernel, source.dtype) if has_two_passes else None
            stencil = Stencil("sum" if pooled.average else "max", None, column)
            min_channels = _min_channels(region, whole_channels)
            return stencil_backend("compiled lines", source, stencil, region, min_channels, _line_order(source, region))

        backend = _if_memory_allows(_as_two_axes(source, region, backend_for))
    if backend is None:
        return pooling.forward(pooled, region, whole_channels)
    if pooled.average and pooled.divides:
        return _with_transform(backend, lambda sums, tile: np.divide(sums, pooled.divisors(tile, sums.dtype), out=sums))
    return backend


def _stencil_or_fft(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """Choose a backend for a thin 2-D convolution, or return None if plain im2col should do it."""
    geometry = source.geometry
    macs = prod(region.shape) * filters.weights[0].size
    if _skips_cells(geometry) or not policy.current().compiles(macs // filters.per_group, macs):
        return None
    from convcli.native import fft, llvm
    from convcli.native.stencil import Stencil, stencil_backend

    kernels = filters.weights.reshape(len(filters.weights), -1, *geometry.size)
    min_channels = _min_channels(region, filters.whole_channels)

    def build(name: str, stencil: Stencil, order: Shape) -> Backend | None:
        return _if_memory_allows(stencil_backend(name, source, stencil, region, min_channels, order))

    if not _is_per_channel(filters):
        return build("compiled lines", Stencil("weight", kernels, None, filters.per_group), planar(4))

    if kernels.strides[0] == 0 or (kernels == kernels[0]).all():
        kernels = kernels[:1]  # All channels share one kernel.
    order = _line_order(source, region)

    def build_separable(column: Array, row: Array) -> Backend | None:
        two_passes = Stencil("weight", row[None, None, None], column)
        return build("separable", two_passes, order) or build("separable", two_passes, planar(4))

    if len(kernels) == 1 and min(geometry.size) > 1 and geometry.taps in _SEPARABLE_TAPS:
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
    kernels = filters.weights
    macs = prod(region.shape) * kernels[0].size
    is_shared = kernels.strides[0] == 0 or (kernels == kernels[0]).all()
    if macs < _MIN_SEPARATED_MACS or not is_shared or policy.current().keeps_ties:
        return None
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
    return separable.for_volumes(source, kernels[0, 0], filters.exact, min_channels, convolve)


def _line_order(source: PaddedInput, region: Tile) -> Shape:
    """Choose the stencil's memory order. If all channels are wanted, interleaved ones simply make a longer line."""
    return memory_order(source.x) if len(region.channels) == source.x.shape[1] else planar(4)


def _min_channels(region: Tile, whole_channels: bool) -> int:
    """Return the fewest channels that a tile may have."""
    return len(region.channels) if whole_channels else 1


def _gemm_is_worthwhile(
    geometry: WindowGeometry, filters: Filters, shape: Shape, is_packed_int16: bool = False
) -> bool:
    """Tell whether to use the compiled GEMM for a convolution whose output has this `shape`."""
    if filters.plain or not geometry:
        return False
    rows = prod(shape) // shape[1]
    depth = filters.weights[0].size
    if filters.prepared is None:
        rows_needed = min(_MAX_ROWS_NEEDED, _ROWS_PER_PACKED_MEGABYTE * filters.weights.nbytes // 2**20)
    else:
        rows_needed = 0  # The weights are packed only once.
    suits_kernel = is_packed_int16 or (filters.weights.dtype.kind == "f" and rows > rows_needed)
    return suits_kernel and policy.current().compiles(rows * depth * filters.groups, prod(shape) * depth)


def _packed_int16_is_worthwhile(geometry: WindowGeometry, filters: Filters, channels: int, shape: Shape) -> bool:
    """Tell whether to pack int16 for sums over this many `channels`. A pair of channels must not span two groups."""
    can_pair = channels % 2 == 0 or (filters.groups == 1 and channels > 1)
    return can_pair and _gemm_is_worthwhile(geometry, filters, shape, is_packed_int16=True)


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

    return backend._replace(compute=compute)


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
    return filters._replace(weights=flipped.reshape(-1, *flipped.shape[2:]), prepared=None)


# Signals. The stencil and the FFT need two spatial axes, so a signal becomes a plane with one row.


def _as_two_axes(
    source: PaddedInput, region: Tile, backend_for: Callable[[PaddedInput, Tile], Backend | None]
) -> Backend | None:
    """Return a backend for a window of one or two axes, given a `backend_for` that handles only two."""
    if len(source.geometry) == 2:
        return backend_for(source, region)
    one_row = Axis(length=1, kernel=1, stride=1, dilation=1, before=0, after=0, outputs=1)
    geometry = WindowGeometry((one_row, *source.geometry))
    backend = backend_for(source._replace(x=_array_with_row(source.x), geometry=geometry), _tile_with_row(region))
    if backend is None:
        return None

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        target_2d = None if target is None else target[:, :, None]
        values = backend.compute(_tile_with_row(tile), scratch, target_2d)
        return target if target is not None and values is target_2d else values[:, :, 0]

    return backend._replace(compute=compute, max_tile=(*backend.max_tile[:2], backend.max_tile[3]))


def _tile_with_row(tile: Tile) -> Tile:
    return Tile((*tile[:2], range(1), tile[2]))


def _array_with_row(x: Readable) -> Readable:
    if isinstance(x, np.ndarray):
        return x[:, :, None]
    order = planar(4) if x.order == planar(3) else interleaved(4)
    return LazyArray((*x.shape[:2], 1, x.shape[2]), x.dtype, order, lambda index: x[*index[:2], index[3]][:, :, None])


# Packed int16. With two channels in each 32-bit cell, the GEMM kernel computes two terms of a sum at once.


def _pack_int16(values: Array, axis: int) -> Array:
    """Pack each two neighbours along `axis` into one cell. If their number is odd, the last is paired with 0."""
    axis_last = np.moveaxis(values, axis, -1)
    if axis_last.shape[-1] % 2 == 0 and axis_last.strides[-1] == axis_last.itemsize:
        return np.moveaxis(np.ascontiguousarray(axis_last, np.int16).view(_PACKED_INT16), -1, axis)
    axis_first = np.moveaxis(values, axis, 0)
    pairs = axis_first[::2].astype(np.uint16).astype(_PACKED_INT16)
    pairs[: len(axis_first) // 2] |= np.left_shift(axis_first[1::2], 16, dtype=_PACKED_INT16, casting="unsafe")
    return np.moveaxis(pairs, 0, axis)


def _pack_channels(x: Readable) -> Readable:
    """Return a lazy array with the channels of `x` packed in pairs."""
    images, channels, *sides = x.shape

    def read(index: Index) -> Array:
        unpacked_channels = slice(2 * index[1].start, min(2 * index[1].stop, channels))
        return _pack_int16(x[index[0], unpacked_channels, *index[2:]], 1)

    return LazyArray((images, ceil_div(channels, 2), *sides), _PACKED_INT16, memory_order(x), read)


def _pack_source(source: PaddedInput) -> PaddedInput:
    packed_fill = _pack_int16(np.full(2, int(source.fill)), 0).item()
    return source._replace(x=_pack_channels(source.x), dtype=_PACKED_INT16, fill=packed_fill)
