"""A sum near the top of its type can overflow on the way to a result that fits. It is done again, scaled down."""

from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Array, Computed, Scratch, extent, memory_order
from convcli.engine.job import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, Tiling

_SHRINK = 2.0**-64  # A power of two changes no digit, and what it pushes to zero is nothing beside such sums.


class OverflowProof:
    """A path whose values are linear in its source, and at most `gain` times as large as the source's."""

    def __init__(self, path_for: Callable[[Source], Path], source: Source, gain: Callable[[], float]) -> None:
        self.path_for, self.source, self.gain, self.path = path_for, source, gain, path_for(source)
        self.name, self.dtype, self.worker_bytes = self.path.name, self.path.dtype, self.path.worker_bytes

    def tiles(self, region: Tile) -> Tiling:
        return self.path.tiles(region)

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = self.path.compute(tile, scratch, target)
        if not np.isfinite(values.max() - values.min()) and self._may_overflow(tile):
            shrunk = self.path_for(self._shrunk_source()).compute(tile, Scratch(), None)
            np.divide(shrunk, _SHRINK, out=values, where=~np.isfinite(values))
        return values

    def _may_overflow(self, tile: Tile) -> bool:
        """Far more often, it is the input that holds a NaN or an infinity."""
        x, mode = self.source.x, self.source.mode
        rows, columns = (axis.sources(outputs, mode) for axis, outputs in zip(self.source.plan, tile[2:], strict=True))
        low, high = extent(x[Tile(tile.images, range(x.shape[1]), rows, columns).slices])
        return max(-low, high, abs(self.source.fill)) * self.gain() > float(np.finfo(self.dtype).max) / 2

    def _shrunk_source(self) -> Source:
        x = self.source.x
        shrunk = Computed(x.shape, self.dtype, memory_order(x), lambda index: x[index].astype(self.dtype) * _SHRINK)
        return self.source._replace(x=shrunk, fill=self.source.fill * _SHRINK)
