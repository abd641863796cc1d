"""A signal is a plane of one row."""

from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Array, Computed, Readable, Scratch
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, interleaved, planar
from convcli.geometry import Axis, Plan


def as_two_axes(source: Source, region: Tile, path_for: Callable[[Source, Tile], Path | None]) -> Path | None:
    """A path for a window of one axis or two, from one that knows only two."""
    if len(source.plan) == 2:
        return path_for(source, region)
    plan = Plan((Axis(1, 1, 1, 1, 0, 0, 1), *source.plan))
    if (path := path_for(source._replace(x=_with_row(source.x), plan=plan), _lifted(region))) is None:
        return None

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        row = None if target is None else target[:, :, None]
        values = path.compute(_lifted(tile), scratch, row)
        return target if target is not None and values is row else values[:, :, 0]

    return path._replace(compute=compute, most=(*path.most[:2], path.most[3]))


def _lifted(tile: Tile) -> Tile:
    return Tile((*tile[:2], range(1), tile[2]))


def _with_row(x: Readable) -> Readable:
    if isinstance(x, np.ndarray):
        return x[:, :, None]
    order = planar(4) if x.order == planar(3) else interleaved(4)
    return Computed((*x.shape[:2], 1, x.shape[2]), x.dtype, order, lambda index: x[*index[:2], index[3]][:, :, None])
