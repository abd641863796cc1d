"""Large kernels, one per channel: multiply spectra, a tile at a time, in float64.

An FFT spreads each cell's rounding error, and any NaN, over its whole tile. So a tile is kept only where that error is
as small as a direct sum's would be. Other tiles are computed directly.
"""

from collections.abc import Callable
from math import prod, sqrt

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.compiled import butterflies
from convcli.engine.path import Path, fill
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, block, pieces_of
from convcli.geometry import Axis, Plan, Shape

_MOST_TAPS = 512  # A larger square is applied in pieces, which bounds the memory.
_LENGTH = 384
_HEIGHTS = [2**power for power in range(11)]
_WIDTHS = sorted(odd << power for odd in (1, 3, 5) for power in range(2, 21))
_EXACT_BELOW = 2.0**44  # Up to here the error is far below one half.

Transform = Callable[[Array], Array]


def _nonzero(values: Array) -> Array:
    return np.asarray(values != 0, np.float64)


def _lengths(plan: Plan, region: Tile) -> tuple[Shape, Shape]:
    """The transform's height and width, and the largest piece of the kernel that it takes."""

    def length(axis: Axis, outputs: range, usual: int, most: int, choices: list[int]) -> tuple[int, int]:
        taps = min(axis.kernel, most // 2)
        wanted = min(len(axis.cells(outputs)) - axis.kernel + taps, most, max(usual, 4 * taps))
        return next(choice for choice in choices if choice >= wanted), taps

    down, across = plan
    high, taps_down = length(down, region[2], min(_LENGTH, 16 * down.kernel), 2 * _MOST_TAPS, _HEIGHTS)
    most = max(2 * _MOST_TAPS, (2 * _MOST_TAPS) ** 2 // high)
    wide, taps_across = length(across, region[3], max(_LENGTH, _LENGTH**2 // 4 // high), most, _WIDTHS)
    return (high, wide), (taps_down, taps_across)


def forward(source: Source, kernels: Array, exact: bool, region: Tile, least_channels: int, direct: Path) -> Path:
    """`kernels` is (C, FH, FW), or (1, FH, FW) for all channels."""
    spectral, least = _Spectral(source, kernels, exact, region, direct), least_channels
    cells = prod(spectral.lengths)
    sizes = zip(source.plan, spectral.lengths, spectral.piece, strict=True)
    sides = [(length - taps) // axis.stride + 1 for axis, length, taps in sizes]
    most = (*block(region.shape[:2], _LENGTH**2 // cells, least=(1, least)), *sides)
    return Path("fft", source.dtype, spectral.compute, most, 64 * cells * least + direct.worker_bytes)


class _Spectral:
    def __init__(self, source: Source, kernels: Array, exact: bool, region: Tile, direct: Path) -> None:
        self.kernels, self.exact, self.direct, self.dtype = kernels, exact, direct, source.dtype
        self.source = source
        self.lengths, self.piece = _lengths(source.plan, region)
        self.gain = float(np.abs(self.kernels).sum((1, 2), dtype=np.float64).max())
        self.noise = np.finfo(np.float64).eps / np.finfo(self.dtype).eps / sqrt(source.plan.taps)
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
        down, across = plan = self.source.plan
        for taps in pieces_of(plan.size, self.piece):
            cells = self.source._replace(plan=plan.with_taps(taps)).under(tile, scratch)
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
            butterflies.filter_columns(spectrum, self._kernel_spectrum(tile, taps, transform), scratch)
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
        spectrum = butterflies.prepared(np.fft.rfft2(transform(piece), self.lengths).conj())
        if piece.shape == self.kernels.shape:
            self.spectra[transform] = spectrum
        return spectrum
