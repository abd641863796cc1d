"""A sum near the top of its type can overflow on the way to a result that fits. It is done again, scaled down."""

from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Array, Scratch, extent, mapped
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile

_SHRINK = 2.0**-64  # A power of two changes no digit, and what it pushes to zero is nothing beside such sums.


def without_overflow(
    path_for: Callable[[Source], Path], source: Source, needs: Callable[[Tile], Tile], gain: Callable[[], float]
) -> Path:
    """For a path whose values are linear in its source, and at most `gain` times as large as the source's."""
    path = path_for(source)

    def may_overflow(tile: Tile) -> bool:
        """Far more often, it is the input that holds a NaN or an infinity."""
        low, high = extent(source.x[needs(tile).slices])
        return max(-low, high, abs(source.fill)) * gain() > float(np.finfo(path.dtype).max) / 2

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        scratch.known_finite = False
        values = path.compute(tile, scratch, target)
        if not scratch.known_finite and not np.isfinite(values.max() - values.min()) and may_overflow(tile):
            x = mapped(source.x, lambda cells: cells.astype(path.dtype) * _SHRINK, path.dtype)
            shrunk = path_for(source._replace(x=x, fill=source.fill * _SHRINK)).compute(tile, Scratch(), None)
            np.divide(shrunk, _SHRINK, out=values, where=~np.isfinite(values))
        return values

    return path._replace(compute=compute)
