"""The rules that pick a backend for each product. The compiled ones are imported only where they are taken."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from convcli.engine import convolution, gathered, policy, pooling
from convcli.engine.arrays import Array, LazyArray, Readable, Scratch, memory_order
from convcli.engine.backend import Backend, fill
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.rounding import Requantization, Seen
from convcli.engine.tiles import MOST_WORKER_BYTES, Index, Tile, interleaved, planar
from convcli.geometry import Axis, Shape, WindowGeometry

_SEPARABLE_TAPS = range(25, 400**2)
_SPLIT_TAPS = 11**2
_FFT_COST = 80  # in multiply-adds of whole vectors, per input cell
_MOST_POOLED_TAPS = 32**2
_COPIES_PER_REQUANTIZED = 10  # NumPy takes as long over one value as over this many copies.
_FEW_FILTERS = 4  # They would leave most of a vector empty.
_ROWS_PER_PACKED_MEGABYTE, _MOST_ROWS_NEEDED = 256, 256  # With fewer, packing the weights is most of the work.


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    geometry, found = source.geometry, None
    if gathered.pays(source, filters, region):
        return gathered.forward(source, filters)
    is_planar = memory_order(source.x) == planar(len(region))
    is_thin = _is_per_channel(filters) or (is_planar and filters.per_group <= _FEW_FILTERS)
    if is_thin and len(geometry) in (1, 2) and source.dtype.kind == "f" and not filters.plain:
        found = as_two_axes(source, region, lambda source, region: _by_planes(source, filters, region))
    elif filters.per_group > 1 and _compiles(geometry, filters, region.shape):
        from convcli.native import gemm, winograd

        is_float32 = source.dtype == np.float32 and not filters.exact
        may_transform = policy.current().winograd and not policy.current().keeps_ties
        if is_float32 and may_transform and winograd.pays(source, filters, region):
            found = winograd.forward(source, filters, region)
        found = _bounded(found) or _bounded(gemm.forward(source, filters, region))
    if found is None and policy.current().keeps_ties and source.dtype == np.float32:
        wide = filters._replace(weights=filters.weights.astype(np.float64))  # What BLAS varies is then rounded away.
        backend = convolution.forward(source._replace(dtype=wide.weights.dtype), wide, region)
        return _then(backend, lambda sums, tile: sums.astype(np.float32))._replace(dtype=source.dtype)
    return found or convolution.forward(source, filters, region)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """`filters` and `geometry` are those of the convolution that this is the adjoint of."""
    found, channels = None, filters.weights.shape[1]
    if _compiles(geometry, filters, _touched(filters, geometry, region)):
        from convcli.native import gemm

        has_wide_vectors = channels >= 16 or _is_per_channel(filters)
        # Padding must add nothing, and zero times infinity is not nothing.
        if has_wide_vectors and all(axis.stride == 1 for axis in geometry) and np.isfinite(filters.weights.sum()):
            return forward(PaddedInput(x, _reversed(geometry), filters.weights.dtype), _mirrored(filters), region)
        if not _is_per_channel(filters):
            found = gemm.transposed(x, filters, geometry, region)
    return _bounded(found) or convolution.transposed(x, filters, geometry, region)


def forward_in_pairs(source: PaddedInput, filters: Filters, region: Tile, has_room: bool) -> Backend | None:
    """For values of up to 16 bits whose sums fit 32. None where the usual paths are no slower.

    `has_room` says that they all have some bits to spare, as Winograd's transforms need.
    """
    summed = filters.weights.shape[1]
    if gathered.pays(source, filters, region):
        return None
    if filters.per_group <= _FEW_FILTERS or not _pairs_pay(source.geometry, filters, summed, region.shape):
        return None
    from convcli.native import gemm, winograd

    by_squares = has_room and winograd.pays(source, filters, region)
    paired = filters.once("pairs", partial(of_array, filters.weights, 1))
    source, filters = of_source(source), filters._replace(weights=paired)
    found = _bounded(winograd.forward(source, filters, region) if by_squares else None)
    found = found or _bounded(gemm.forward(source, filters, region))
    return found and found._replace(name=f"{found.name} in pairs")


def transposed_in_pairs(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend | None:
    if not _pairs_pay(geometry, filters, filters.per_group, _touched(filters, geometry, region)):
        return None
    from convcli.native import gemm

    paired = filters._replace(weights=of_array(filters.weights, 0))
    return _bounded(gemm.transposed(of_maps(x), paired, geometry, region)._replace(name="compiled col2im in pairs"))


def requantizer(
    bias: Array | None, how: Requantization, largest_sum: int, like: Array, channels: slice, cells: int | None
) -> Callable[[Array], tuple[Array, Seen]] | None:
    """For tiles `like` this one, in a job of `cells`, or in one that is repeated. None leaves them to NumPy."""
    pays = cells is None or policy.current().compiles(_COPIES_PER_REQUANTIZED * cells, 0)
    if not (pays and policy.can_compile()):
        return None
    from convcli.native import requantize

    if not requantize.applies(how, largest_sum, channels):
        return None
    return requantize.for_tiles(like, np.zeros(1) if bias is None else bias[channels], how, largest_sum, channels)


def input_gradient(dout: Readable, filters: Filters, geometry: WindowGeometry, mode: str, dx: Array) -> None:
    if (mode == "zeros" or not any(geometry.pad)) and _compiles(geometry, filters, dout.shape):
        fill(dx, Tile.whole(dx.shape), transposed(dout, filters, geometry, Tile.whole(dx.shape)))
    else:
        convolution.input_gradient(dout, filters, geometry, mode, dx, Tile.whole(dout.shape))


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    if filters.per_group > 1 and _compiles(source.geometry, filters, dout.shape):
        from convcli.native import gemm

        if gemm.gemm_tile(source.geometry, filters, dout.shape)[1] <= MOST_WORKER_BYTES:
            return gemm.weights_gradient(source, dout, filters)
    return convolution.weights_gradient(source, dout, filters)


def pool(pooled: pooling.Pooled, region: Tile, whole_channels: bool) -> Backend:
    source, geometry, found = pooled.source, pooled.source.geometry, None
    overhangs = any(axis.cells(range(axis.outputs)).stop > axis.length + axis.after for axis in geometry)
    is_plain = source.dtype.kind == "f" and len(geometry) <= 2 and not (overhangs and pooled.padding_counts)
    slides = geometry.taps <= _MOST_POOLED_TAPS and geometry[-1].outputs > 1 and not _skips_cells(geometry)
    if is_plain and slides and policy.current().compiles(prod(region.shape) * geometry.taps // 4, 0):
        from convcli.native.stencil import Stencil, stencil_backend

        def backend_for(source: PaddedInput, region: Tile) -> Backend | None:
            has_two_passes = min(source.geometry.size) > 1 and geometry.taps > 4
            column = np.zeros(source.geometry[0].kernel, source.dtype) if has_two_passes else None
            stencil = Stencil("sum" if pooled.average else "max", None, column)
            return stencil_backend(
                "compiled lines", source, stencil, region, _least(region, whole_channels), _line_order(source, region)
            )

        found = _bounded(as_two_axes(source, region, backend_for))
    if found and pooled.average and pooled.divides:
        return _then(found, lambda sums, tile: np.divide(sums, pooled.divisors(tile, sums.dtype), out=sums))
    return found or pooling.forward(pooled, region, whole_channels)


def _by_planes(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """As a matrix product, this would be too thin to be fast."""
    geometry, (rows, columns) = source.geometry, source.geometry
    macs = prod(region.shape) * filters.weights[0].size
    if _skips_cells(geometry) or not policy.current().compiles(macs // filters.per_group, macs):
        return None
    from convcli.native import fft, llvm
    from convcli.native.stencil import Stencil, stencil_backend

    kernels, least = (
        filters.weights.reshape(len(filters.weights), -1, *geometry.size),
        _least(region, filters.whole_channels),
    )

    def backend(name: str, stencil: Stencil, order: Shape) -> Backend | None:
        return _bounded(stencil_backend(name, source, stencil, region, least, order))

    if not _is_per_channel(filters):
        return backend("compiled lines", Stencil("weight", kernels, None, filters.per_group), planar(4))
    kernels = kernels[:1] if kernels.strides[0] == 0 or (kernels == kernels[0]).all() else kernels
    stencil, order = Stencil("weight", kernels), _line_order(source, region)
    may_separate = len(kernels) == 1 and min(geometry.size) > 1 and geometry.taps in _SEPARABLE_TAPS

    def separated(column: Array, row: Array) -> Backend | None:
        two_passes = Stencil("weight", row[None, None, None], column)
        return backend("separable", two_passes, order) or backend("separable", two_passes, planar(4))

    if may_separate and (pair := factors(kernels[0, 0], filters.exact)) and (found := separated(*pair)):
        return found
    # Two parts would make a NaN of an infinity, and whole numbers have none.
    may_split = may_separate and geometry.taps >= _SPLIT_TAPS and source.x.dtype.kind != "f" and not filters.exact
    if may_split and (parts := factors_less_centre(kernels[0, 0])) and (found := separated(*parts[:2])):
        return _plus_centre(found, source, parts[2])
    cells_read = prod(region.shape[:2]) * len(rows.cells(region[2])) * len(columns.cells(region[3]))
    is_large = not policy.current().keeps_ties and macs > _FFT_COST * llvm.lanes_of(source.dtype) * cells_read
    if is_large and rows.dilation == columns.dilation == 1 and np.isfinite(kernels).all():
        plain = filters._replace(weights=filters.weights.reshape(-1, 1, *geometry.size))
        direct = backend("compiled lines", stencil, planar(4)) or convolution.forward(source, plain, region)
        return fft.forward(source, kernels[:, 0], filters.exact, region, least, direct)
    return backend("compiled lines", stencil, order) or backend("compiled lines", stencil, planar(4))


def _plus_centre(backend: Backend, source: PaddedInput, weight: float) -> Backend:
    middle = source.geometry.with_taps(tuple(range(size // 2, size // 2 + 1) for size in source.geometry.size))
    centres = source._replace(geometry=middle, dtype=source.x.dtype if source.fill == 0 else source.dtype)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums = backend.compute(tile, scratch, target)
        cells, _ = centres.patch(tile, scratch, order := memory_order(sums))
        sums += np.multiply(
            cells, weight, out=scratch.array("centres", sums.shape, sums.dtype, order), dtype=sums.dtype
        )
        scratch.known_finite = False
        return sums

    return backend._replace(
        compute=compute, worker_bytes=backend.worker_bytes + 2 * prod(backend.max_tile) * source.dtype.itemsize
    )


def _line_order(source: PaddedInput, region: Tile) -> Shape:
    """Interleaved channels are simply a longer line, if all of them are wanted."""
    return memory_order(source.x) if len(region.channels) == source.x.shape[1] else planar(4)


def _least(region: Tile, whole_channels: bool) -> int:
    return len(region.channels) if whole_channels else 1


def _compiles(geometry: WindowGeometry, filters: Filters, shape: Shape, in_pairs: bool = False) -> bool:
    """For a convolution with this shape of outputs."""
    rows, depth = prod(shape) // shape[1], filters.weights[0].size
    rows_needed = min(_MOST_ROWS_NEEDED, _ROWS_PER_PACKED_MEGABYTE * filters.weights.nbytes >> 20)
    rows_needed = rows_needed if filters.prepared is None else 0
    has_kernel = in_pairs or (filters.weights.dtype.kind == "f" and rows > rows_needed)
    if filters.plain or not geometry or not has_kernel:
        return False
    return policy.current().compiles(rows * depth * filters.groups, prod(shape) * depth)


def _pairs_pay(geometry: WindowGeometry, filters: Filters, summed: int, shape: Shape) -> bool:
    """`summed` is the number of channels in each sum. No pair may straddle two groups."""
    can_pair = summed % 2 == 0 or (filters.groups == 1 and summed > 1)
    return can_pair and _compiles(geometry, filters, shape, in_pairs=True)


def _touched(filters: Filters, geometry: WindowGeometry, region: Tile) -> Shape:
    """The shape of the convolution's outputs whose windows reach a region of its input."""
    sides = (len(axis.outputs_touching(cells)) for axis, cells in zip(geometry, region.sides, strict=True))
    return len(region.images), len(region.channels) // filters.weights.shape[1] * filters.per_group, *sides


def _is_per_channel(filters: Filters) -> bool:
    return filters.per_group == filters.weights.shape[1] == 1


def _skips_cells(geometry: WindowGeometry) -> bool:
    return any(axis.stride > axis.span for axis in geometry)


def _bounded(backend: Backend | None) -> Backend | None:
    return backend if backend and backend.worker_bytes <= MOST_WORKER_BYTES else None


def _then(backend: Backend, change: Callable[[Array, Tile], Array]) -> Backend:
    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        return change(backend.compute(tile, scratch, target), tile)

    return backend._replace(compute=compute)


def _reversed(geometry: WindowGeometry) -> WindowGeometry:
    """At stride 1, the adjoint is itself a convolution: of the outputs, with the mirrored filters."""
    return WindowGeometry(
        axis._replace(
            length=axis.outputs,
            outputs=axis.length,
            before=axis.span - 1 - axis.before,
            after=axis.span - 1 - axis.after,
        )
        for axis in geometry
    )


def _mirrored(filters: Filters) -> Filters:
    weights = filters.weights.reshape(filters.groups, -1, *filters.weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(weights, tuple(range(3, weights.ndim)))
    return filters._replace(weights=flipped.reshape(-1, *flipped.shape[2:]), prepared=None)


# A signal is a plane of one row.


def as_two_axes(
    source: PaddedInput, region: Tile, backend_for: Callable[[PaddedInput, Tile], Backend | None]
) -> Backend | None:
    """A backend for a window of one axis or two, from one that knows only two."""
    if len(source.geometry) == 2:
        return backend_for(source, region)
    geometry = WindowGeometry((Axis(1, 1, 1, 1, 0, 0, 1), *source.geometry))
    if (backend := backend_for(source._replace(x=_with_row(source.x), geometry=geometry), _lifted(region))) is None:
        return None

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        row = None if target is None else target[:, :, None]
        values = backend.compute(_lifted(tile), scratch, row)
        return target if target is not None and values is row else values[:, :, 0]

    return backend._replace(compute=compute, max_tile=(*backend.max_tile[:2], backend.max_tile[3]))


def _lifted(tile: Tile) -> Tile:
    return Tile((*tile[:2], range(1), tile[2]))


def _with_row(x: Readable) -> Readable:
    if isinstance(x, np.ndarray):
        return x[:, :, None]
    order = planar(4) if x.order == planar(3) else interleaved(4)
    return LazyArray((*x.shape[:2], 1, x.shape[2]), x.dtype, order, lambda index: x[*index[:2], index[3]][:, :, None])


# Integers of up to 16 bits, with two channels in each 32-bit cell. The product kernel then does two terms at once.


PAIR = np.dtype(np.int32)


def of_array(values: Array, axis: int) -> Array:
    """Neighbours along `axis` become one cell. An odd one out is paired with 0."""
    last = np.moveaxis(values, axis, -1)
    if last.shape[-1] % 2 == 0 and last.strides[-1] == last.itemsize:
        return np.moveaxis(np.ascontiguousarray(last, np.int16).view(PAIR), -1, axis)
    first = np.moveaxis(values, axis, 0)
    pairs = first[::2].astype(np.uint16).astype(PAIR)
    pairs[: len(first) // 2] |= np.left_shift(first[1::2], 16, dtype=PAIR, casting="unsafe")
    return np.moveaxis(pairs, 0, axis)


def of_maps(x: Readable) -> Readable:
    images, channels, *sides = x.shape

    def read(index: Index) -> Array:
        return of_array(x[index[0], slice(2 * index[1].start, min(2 * index[1].stop, channels)), *index[2:]], 1)

    return LazyArray((images, -(-channels // 2), *sides), PAIR, memory_order(x), read)


def of_source(source: PaddedInput) -> PaddedInput:
    return source._replace(x=of_maps(source.x), dtype=PAIR, fill=of_array(np.full(2, int(source.fill)), 0).item())


# A kernel that is a column times a row, such as a box or a Gaussian, can be applied in two thin passes.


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
