"""The FFT backend, for large kernels with one per channel. It multiplies spectra in float64, one tile at a time.

An FFT spreads each cell's rounding error, and any NaN, over its whole tile. So a tile's result is used only if that
error is as small as a direct sum's would be. Other tiles are computed directly.

NumPy transforms the rows. A compiled kernel transforms the columns, multiplies by the spectrum of the weights and
transforms back. NumPy would gather each column separately, while the kernel does all three steps in L1 cache, on a
strip of columns that is one vector wide. The spectrum stays in the bit-reversed order that the butterflies leave it in,
and the inverse transform undoes that order.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod, sqrt

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend, fill
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, tap_blocks, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of
from convcli.native.program import kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, reach_of

_MOST_TAPS = 512  # A kernel with longer sides is applied in blocks of taps, which bounds the memory.
_LENGTH = 384  # the usual side of a transform
_HEIGHTS = [2**power for power in range(11)]
_WIDTHS = sorted(odd << power for odd in (1, 3, 5) for power in range(2, 21))
_EXACT_BELOW = 2.0**44  # For sums up to this size the error is far below one half, so rounding makes them exact.
_FLOAT64 = np.dtype(np.float64)

CellFunction = Callable[[Array], Array]
"""An elementwise function that is applied to the input and the weights before they are correlated."""


def forward(
    source: PaddedInput, kernels: Array, exact: bool, region: Tile, min_channels: int, direct: Backend
) -> Backend:
    """Return the FFT backend, which falls back on `direct`. `kernels` is (C, FH, FW), or (1, FH, FW) if shared."""
    convolution = _FftConvolution(source, kernels, exact, region, direct)
    cells = prod(convolution.lengths)
    sizes = zip(source.geometry, convolution.lengths, convolution.tap_block, strict=True)
    sides = [(length - taps) // axis.stride + 1 for axis, length, taps in sizes]
    planes = tile_shape(region.shape[:2], _LENGTH**2 // cells, least=(1, min_channels))
    worker_bytes = 64 * cells * min_channels + direct.worker_bytes
    return Backend("fft", source.dtype, convolution.compute, (*planes, *sides), worker_bytes)


class _FftConvolution:
    def __init__(self, source: PaddedInput, kernels: Array, exact: bool, region: Tile, direct: Backend) -> None:
        self.kernels = kernels
        self.exact = exact
        self.direct = direct
        self.dtype = source.dtype
        self.source = source
        self.lengths, self.tap_block = _transform_shape(source.geometry, region)
        self.gain = float(np.abs(self.kernels).sum((1, 2), dtype=np.float64).max())
        self.noise = np.finfo(np.float64).eps / np.finfo(self.dtype).eps / sqrt(source.geometry.taps)
        self.spectra: dict[CellFunction, Array] = {}

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums, peak = self._correlate(tile, scratch, np.asarray)
        out = scratch.array("out", tile.shape, self.dtype) if target is None else target
        if self.exact and peak * self.gain < _EXACT_BELOW:
            np.add(np.rint(sums, out=sums), 0.0, out=out, casting="unsafe")  # Adding 0 turns -0 into 0.
        elif not self.exact and self._check_accuracy(sums, peak * self.gain, tile, scratch):
            np.copyto(out, sums, casting="unsafe")
        else:
            fill(out, tile, self.direct)
        return out

    def _check_accuracy(self, sums: Array, largest: float, tile: Tile, scratch: Scratch) -> bool:
        """Tell whether every sum's terms are large enough to hide the FFT's error.

        This also sets each sum whose terms are all zero to exactly 0.
        """
        if not (largest == 0 or 1e-280 < largest < 1e280):
            return False
        noise_floor = largest * self.noise
        if np.abs(sums).min() >= noise_floor:
            return True
        is_faint = self._correlate(tile, scratch, np.abs)[0] < noise_floor
        if is_faint.any() and (self._correlate(tile, scratch, _nonzero)[0][is_faint] > 0.5).any():
            return False
        sums[is_faint] = 0
        return True

    def _correlate(self, tile: Tile, scratch: Scratch, elementwise: CellFunction) -> tuple[Array, float]:
        """Return the tile's sums of `elementwise(x) * elementwise(w)`, and the largest magnitude that was read."""
        height, width = self.lengths
        rows, columns = tile.shape[2:]
        sums = None
        peak = np.float64(0)
        spectrum = scratch.array("spectrum", (*tile.shape[:2], height, width // 2 + 1), np.complex128)
        geometry = self.source.geometry
        down, across = geometry
        for taps in tap_blocks(geometry.size, self.tap_block):
            cells = self.source._replace(geometry=geometry.with_taps(taps)).under(tile, scratch)
            # NumPy transforms several rows at once only if they have their full length.
            padded = scratch.array("padded", (*cells.shape[:3], width), np.float64)
            padded[..., cells.shape[3] :] = 0
            patch = padded[..., : cells.shape[3]]
            patch[...] = cells
            if elementwise is not np.asarray:
                patch[...] = elementwise(patch)
            peak = np.max([peak, padded.max(), -padded.min()])
            np.fft.rfft(padded, out=spectrum[:, :, : patch.shape[2]])
            spectrum[:, :, patch.shape[2] :] = 0
            _filter_columns(spectrum, self._kernel_spectrum(tile, taps, elementwise), scratch)
            output_rows = spectrum[:, :, :: down.stride][:, :, :rows]
            values = np.fft.irfft(output_rows, width)[..., :: across.stride][..., :columns]
            sums = values if sums is None else np.add(sums, values, out=sums)
        assert sums is not None
        return sums, float(peak)

    def _kernel_spectrum(self, tile: Tile, taps: Tile, elementwise: CellFunction) -> Array:
        """Return the spectrum of a block of taps. It is cached if that block is all of the weights."""
        if elementwise in self.spectra:
            return self.spectra[elementwise]
        kernels = self.kernels if len(self.kernels) == 1 else self.kernels[tile.slices[1]]
        tap_block = kernels[:, *taps.slices].astype(np.float64)
        spectrum = _bit_reversed(np.fft.rfft2(elementwise(tap_block), self.lengths).conj())
        if tap_block.shape == self.kernels.shape:
            self.spectra[elementwise] = spectrum
        return spectrum


def _transform_shape(geometry: WindowGeometry, region: Tile) -> tuple[Shape, Shape]:
    """Return the height and width of the transform, and the largest block of taps that it takes."""

    def length(axis: Axis, outputs: range, usual_length: int, max_length: int, choices: list[int]) -> tuple[int, int]:
        taps = min(axis.kernel, max_length // 2)
        min_length = min(len(axis.cells(outputs)) - axis.kernel + taps, max_length, max(usual_length, 4 * taps))
        return next(choice for choice in choices if choice >= min_length), taps

    down, across = geometry
    height, taps_down = length(down, region[2], min(_LENGTH, 16 * down.kernel), 2 * _MOST_TAPS, _HEIGHTS)
    max_length = max(2 * _MOST_TAPS, (2 * _MOST_TAPS) ** 2 // height)
    width, taps_across = length(across, region[3], max(_LENGTH, _LENGTH**2 // 4 // height), max_length, _WIDTHS)
    return (height, width), (taps_down, taps_across)


def _nonzero(values: Array) -> Array:
    return np.asarray(values != 0, np.float64)


# The compiled transform down the columns.


def _bit_reversed(spectra: Array) -> Array:
    """Put spectra of shape (kernels, height, columns) in the butterflies' order, and apply the inverse's scale."""
    order = np.zeros(1, int)
    while len(order) < spectra.shape[1]:
        order = np.concatenate([2 * order, 2 * order + 1])
    return np.ascontiguousarray(spectra[:, order] / len(order))


def _filter_columns(planes: Array, spectra: Array, scratch: Scratch) -> None:
    """Transform the columns of `planes` in place, multiply them by `spectra`, and transform them back.

    `planes` is (N, C, height, columns), and its height is a power of two. There is one spectrum, or one per channel.
    """
    lanes = lanes_of(_FLOAT64)
    cells = planes.view(_FLOAT64)
    factors = np.broadcast_to(spectra, planes.shape).view(_FLOAT64)
    height, width = cells.shape[2:]
    places = grid_table(cells.shape[:2], cell_strides(cells)[:2], cell_strides(factors)[:2])
    _column_kernel(
        _FLOAT64,
        check_bounds(cells, places.reaches[0], reach_of(height * width)),
        check_bounds(factors, places.reaches[1], reach_of(height * width)),
        scratch.array("strip", (height, lanes), _FLOAT64),
        *_twiddle_factors(height, lanes),
        places,
        height,
        width,
    )


@lru_cache(16)
def _twiddle_factors(height: int, lanes: int) -> tuple[Array, Array, OffsetTable]:
    """Return the roots of unity as pairs of vectors, the signs of a product with i, and each stage's span and step."""
    angles = -2 * np.pi * np.arange(height // 2 + 1) / height
    signs = np.tile([-1.0, 1.0], lanes // 2)
    roots = np.stack([np.outer(np.cos(angles), np.ones(lanes)), np.outer(np.sin(angles), signs)], 1)
    spans = height >> np.arange(1, height.bit_length())
    return roots, signs, OffsetTable(spans * lanes, height // spans)


@kernel
def _column_kernel(
    code: Code,
    cells: Memory,
    factors: Memory,
    strip: Memory,
    roots: Memory,
    signs: Memory,
    stages: TableRows,
    planes: TableRows,
    height: Value,
    width: Value,
) -> None:
    lanes = code.lanes
    for cells_at, factors_at in planes:
        for left in code.loop(0, width, lanes):
            column = cells + (cells_at + left)
            column_factors = factors + (factors_at + left)
            for (mask,) in code.masks(width - left):
                for row in code.loop(0, height):
                    strip.store(row * lanes, column.vector(row * width, mask))
                for number in code.loop(0, stages.count):
                    _butterflies(code, strip, height, roots, stages.row(number), is_forward=True)
                for row in code.loop(0, height):
                    value = strip.vector(row * lanes)
                    factor = column_factors.vector(row * width, mask)
                    real = factor.pick([lane // 2 * 2 for lane in range(lanes)])
                    imaginary = factor.pick([lane // 2 * 2 + 1 for lane in range(lanes)])
                    strip.store(
                        row * lanes, (value * real).plus_product(_swapped(code, value), imaginary * signs.vector())
                    )
                for number in code.loop(0, stages.count):
                    _butterflies(code, strip, height, roots, stages.row(stages.count - number - 1), is_forward=False)
                for row in code.loop(0, height):
                    column.store(row * width, strip.vector(row * lanes), mask)


def _butterflies(code: Code, strip: Memory, height: Value, roots: Memory, stage: list[Value], is_forward: bool) -> None:
    """Emit one radix-2 stage of the forward or the inverse transform."""
    span, step = stage
    for first in code.loop(0, span, code.lanes):
        cosine = roots.vector(first * step)
        sine = roots.vector(first * step + code.lanes)
        for at in code.loop(first, height * code.lanes, span * 2):
            a = strip.vector(at)
            b = strip.vector(at + span)
            if is_forward:
                a, b = a + b, ((a - b) * cosine).plus_product(_swapped(code, a - b), sine)
            else:
                rotated = b * cosine - _swapped(code, b) * sine
                a, b = a + rotated, a - rotated
            strip.store(at, a)
            strip.store(at + span, b)


def _swapped(code: Code, numbers: Value) -> Value:
    """Exchange the real and imaginary parts of each complex number."""
    return numbers.pick([lane ^ 1 for lane in range(code.lanes)])
