"""Large kernels, one per channel: multiply spectra, a tile at a time, in float64.

An FFT spreads each cell's rounding error, and any NaN, over its whole tile. So a tile is kept only where that error is
as small as a direct sum's would be. Other tiles are computed directly.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod, sqrt

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend, fill
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, pieces_of, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.native.llvm import Code, Memory, Rows, Value, kernel, lanes_of
from convcli.native.tables import Table, grid, inside, run_of, steps

_MOST_TAPS = 512  # A larger square is applied in pieces, which bounds the memory.
_LENGTH = 384
_HEIGHTS = [2**power for power in range(11)]
_WIDTHS = sorted(odd << power for odd in (1, 3, 5) for power in range(2, 21))
_EXACT_BELOW = 2.0**44  # Up to here the error is far below one half.

Transform = Callable[[Array], Array]


def _nonzero(values: Array) -> Array:
    return np.asarray(values != 0, np.float64)


def _lengths(geometry: WindowGeometry, region: Tile) -> tuple[Shape, Shape]:
    """The transform's height and width, and the largest piece of the kernel that it takes."""

    def length(axis: Axis, outputs: range, usual: int, most: int, choices: list[int]) -> tuple[int, int]:
        taps = min(axis.kernel, most // 2)
        wanted = min(len(axis.cells(outputs)) - axis.kernel + taps, most, max(usual, 4 * taps))
        return next(choice for choice in choices if choice >= wanted), taps

    down, across = geometry
    high, taps_down = length(down, region[2], min(_LENGTH, 16 * down.kernel), 2 * _MOST_TAPS, _HEIGHTS)
    most = max(2 * _MOST_TAPS, (2 * _MOST_TAPS) ** 2 // high)
    wide, taps_across = length(across, region[3], max(_LENGTH, _LENGTH**2 // 4 // high), most, _WIDTHS)
    return (high, wide), (taps_down, taps_across)


def forward(
    source: PaddedInput, kernels: Array, exact: bool, region: Tile, least_channels: int, direct: Backend
) -> Backend:
    """`kernels` is (C, FH, FW), or (1, FH, FW) for all channels."""
    spectral, least = _Spectral(source, kernels, exact, region, direct), least_channels
    cells = prod(spectral.lengths)
    sizes = zip(source.geometry, spectral.lengths, spectral.piece, strict=True)
    sides = [(length - taps) // axis.stride + 1 for axis, length, taps in sizes]
    most = (*tile_shape(region.shape[:2], _LENGTH**2 // cells, least=(1, least)), *sides)
    return Backend("fft", source.dtype, spectral.compute, most, 64 * cells * least + direct.worker_bytes)


class _Spectral:
    def __init__(self, source: PaddedInput, kernels: Array, exact: bool, region: Tile, direct: Backend) -> None:
        self.kernels, self.exact, self.direct, self.dtype = kernels, exact, direct, source.dtype
        self.source = source
        self.lengths, self.piece = _lengths(source.geometry, region)
        self.gain = float(np.abs(self.kernels).sum((1, 2), dtype=np.float64).max())
        self.noise = np.finfo(np.float64).eps / np.finfo(self.dtype).eps / sqrt(source.geometry.taps)
        self.spectra: dict[Transform, Array] = {}

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums, peak = self._correlate(tile, scratch, np.asarray)
        out = scratch.array("out", tile.shape, self.dtype) if target is None else target
        if self.exact and peak * self.gain < _EXACT_BELOW:
            np.add(np.rint(sums, out=sums), 0.0, out=out, casting="unsafe")  # Adding 0 turns -0 into 0.
        elif not self.exact and self._settle(sums, peak * self.gain, tile, scratch):
            np.copyto(out, sums, casting="unsafe")
        else:
            fill(out, tile, self.direct)
        return out

    def _settle(self, sums: Array, largest: float, tile: Tile, scratch: Scratch) -> bool:
        """Whether every sum's terms are large enough to hide the FFT's error. Sums of nothing but zeros become 0."""
        if not (largest == 0 or 1e-280 < largest < 1e280):
            return False
        floor = largest * self.noise
        if np.abs(sums).min() >= floor:
            return True
        faint = self._correlate(tile, scratch, np.abs)[0] < floor
        if faint.any() and (self._correlate(tile, scratch, _nonzero)[0][faint] > 0.5).any():
            return False
        sums[faint] = 0
        return True

    def _correlate(self, tile: Tile, scratch: Scratch, transform: Transform) -> tuple[Array, float]:
        """The tile's sums of transform(x) * transform(w), and the largest |x| that was read."""
        (high, wide), (rows, columns) = self.lengths, tile.shape[2:]
        sums, peak = None, np.float64(0)
        spectrum = scratch.array("spectrum", (*tile.shape[:2], high, wide // 2 + 1), np.complex128)
        down, across = geometry = self.source.geometry
        for taps in pieces_of(geometry.size, self.piece):
            cells = self.source._replace(geometry=geometry.with_taps(taps)).under(tile, scratch)
            # NumPy transforms several rows at once only if they have their full length.
            padded = scratch.array("padded", (*cells.shape[:3], wide), np.float64)
            padded[..., cells.shape[3] :] = 0
            patch = padded[..., : cells.shape[3]]
            patch[...] = cells
            if transform is not np.asarray:
                patch[...] = transform(patch)
            peak = np.max([peak, padded.max(), -padded.min()])
            np.fft.rfft(padded, out=spectrum[:, :, : patch.shape[2]])
            spectrum[:, :, patch.shape[2] :] = 0
            filter_columns(spectrum, self._kernel_spectrum(tile, taps, transform), scratch)
            wanted = spectrum[:, :, :: down.stride][:, :, :rows]
            values = np.fft.irfft(wanted, wide)[..., :: across.stride][..., :columns]
            sums = values if sums is None else np.add(sums, values, out=sums)
        assert sums is not None
        return sums, float(peak)

    def _kernel_spectrum(self, tile: Tile, taps: Tile, transform: Transform) -> Array:
        if transform in self.spectra:
            return self.spectra[transform]
        kernels = self.kernels if len(self.kernels) == 1 else self.kernels[tile.slices[1]]
        piece = kernels[:, *taps.slices].astype(np.float64)
        spectrum = prepared(np.fft.rfft2(transform(piece), self.lengths).conj())
        if piece.shape == self.kernels.shape:
            self.spectra[transform] = spectrum
        return spectrum


# The FFT down the columns of a tile, the product with a kernel's spectrum, and the way back.
#
# NumPy would gather each column on its own. Here a strip of columns, one vector wide, does all three in L1 cache.
# The spectrum stays in the bit-reversed order that the butterflies leave it in, and the way back undoes that.


_FLOAT64 = np.dtype(np.float64)


def prepared(spectra: Array) -> Array:
    """(kernels, height, columns) complex numbers, in the butterflies' order and with the inverse's scale."""
    order = np.zeros(1, int)
    while len(order) < spectra.shape[1]:
        order = np.concatenate([2 * order, 2 * order + 1])
    return np.ascontiguousarray(spectra[:, order] / len(order))


def filter_columns(planes: Array, spectra: Array, scratch: Scratch) -> None:
    """`planes` is (N, C, height, columns), and its height a power of two. There is one spectrum, or one per channel."""
    lanes, cells = lanes_of(_FLOAT64), planes.view(_FLOAT64)
    factors = np.broadcast_to(spectra, planes.shape).view(_FLOAT64)
    height, width = cells.shape[2:]
    places = grid(cells.shape[:2], steps(cells)[:2], steps(factors)[:2])
    _filter_columns(
        _FLOAT64,
        inside(cells, places.reaches[0], run_of(height * width)),
        inside(factors, places.reaches[1], run_of(height * width)),
        scratch.array("strip", (height, lanes), _FLOAT64),
        *_turns(height, lanes),
        places,
        height,
        width,
    )


@lru_cache(16)
def _turns(height: int, lanes: int) -> tuple[Array, Array, Table]:
    """The roots of unity as pairs of vectors, the signs of a product with i, and each stage's span and step."""
    angles, signs = -2 * np.pi * np.arange(height // 2 + 1) / height, np.tile([-1.0, 1.0], lanes // 2)
    roots = np.stack([np.outer(np.cos(angles), np.ones(lanes)), np.outer(np.sin(angles), signs)], 1)
    spans = height >> np.arange(1, height.bit_length())
    return roots, signs, Table(spans * lanes, height // spans)


@kernel
def _filter_columns(
    code: Code,
    cells: Memory,
    factors: Memory,
    strip: Memory,
    roots: Memory,
    signs: Memory,
    stages: Rows,
    planes: Rows,
    height: Value,
    width: Value,
) -> None:
    lanes = code.lanes
    for cells_at, factors_at in planes:
        for left in code.loop(0, width, lanes):
            column, own = cells + (cells_at + left), factors + (factors_at + left)
            for (mask,) in code.masks(width - left):
                for row in code.loop(0, height):
                    strip.store(row * lanes, column.vector(row * width, mask))
                for number in code.loop(0, stages.count):
                    _stage(code, strip, height, roots, stages.row(number), is_forward=True)
                for row in code.loop(0, height):
                    value, factor = strip.vector(row * lanes), own.vector(row * width, mask)
                    real, imaginary = (factor.pick([lane & ~1 | part for lane in range(lanes)]) for part in (0, 1))
                    strip.store(
                        row * lanes, (value * real).plus_product(_swapped(code, value), imaginary * signs.vector())
                    )
                for number in code.loop(0, stages.count):
                    _stage(code, strip, height, roots, stages.row(stages.count - number - 1), is_forward=False)
                for row in code.loop(0, height):
                    column.store(row * width, strip.vector(row * lanes), mask)


def _stage(code: Code, strip: Memory, height: Value, roots: Memory, stage: list[Value], is_forward: bool) -> None:
    span, step = stage
    for first in code.loop(0, span, code.lanes):
        cosine, sine = roots.vector(first * step), roots.vector(first * step + code.lanes)
        for at in code.loop(first, height * code.lanes, span * 2):
            a, b = strip.vector(at), strip.vector(at + span)
            if is_forward:
                a, b = a + b, ((a - b) * cosine).plus_product(_swapped(code, a - b), sine)
            else:
                turned = b * cosine - _swapped(code, b) * sine
                a, b = a + turned, a - turned
            strip.store(at, a)
            strip.store(at + span, b)


def _swapped(code: Code, numbers: Value) -> Value:
    """Each real part changes places with its imaginary part."""
    return numbers.pick([lane ^ 1 for lane in range(code.lanes)])
