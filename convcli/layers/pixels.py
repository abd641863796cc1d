"""Changes made to each pixel as it is read: scaling, channel order and alpha."""

from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Computed, Readable, Scratch, along_channels, memory_order
from convcli.engine.source import Source
from convcli.engine.tiles import Index, Tile
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Axis, Plan
from convcli.layers.numbers import FLOAT64, fits, precision


class Scaling(NamedTuple):
    """(x * scale - mean) / std, each one number or one per colour channel."""

    scale: Array
    mean: Array
    std: Array

    def apply(self, x: Readable, colours: int, dtype: np.dtype | None = None) -> Computed:
        dtype = precision(x.dtype) if dtype is None else dtype
        if not self.std.all():
            raise ConvError("--std cannot be 0")
        work = dtype if all(fits(given, dtype) for given in self) else FLOAT64
        scale, mean, std = (np.full(x.shape[1], neutral, work) for neutral in (1, 0, 1))
        for flag, given, vector in zip(self._fields, self, (scale, mean, std), strict=True):
            if given.size not in (1, colours):
                message = f"--{flag} has {given.size} values and the input {colours} channels"
                raise MisfitError(message, "Give one value, or one per channel.")
            vector[:colours] = given.ravel()

        def read(index: Index) -> Array:
            values = x[index].astype(work)
            for operation, vector in ((np.multiply, scale), (np.subtract, mean), (np.divide, std)):
                operation(values, along_channels(vector[index[1]], values), out=values)
            return values.astype(dtype, copy=False)

        return Computed(x.shape, dtype, memory_order(x), read)


def reversed_colours(x: Array, colours: int) -> Readable:
    if colours == x.shape[1]:
        return x[:, ::-1]
    order = np.r_[np.arange(colours)[::-1], colours]
    return Computed(x.shape, x.dtype, memory_order(x), lambda index: x[index[0], :, *index[2:]][:, order[index[1]]])


def without_alpha(x: Readable) -> Readable:
    shape = (x.shape[0], x.shape[1] - 1, *x.shape[2:])
    return Computed(shape, x.dtype, memory_order(x), x.__getitem__)


def premultiplied(x: Readable, opaque: float, dtype: np.dtype) -> Computed:
    """Colour weighted by alpha, so that hidden colour adds nothing to a sum."""

    def read(index: Index) -> Array:
        values = x[index[0], slice(0, x.shape[1]), *index[2:]].astype(dtype)
        cover = values[:, -1] / opaque
        for channel in range(x.shape[1] - 1):
            values[:, channel] *= cover
        return values[:, index[1]]

    return Computed(x.shape, dtype, memory_order(x), read)


def unpremultiply(values: Array, opaque: float, gain: float) -> None:
    """`gain` is the sum of the weights: colour keeps it, and alpha does not."""
    alpha = values[:, -1]
    alpha /= gain
    factor = np.divide(opaque, alpha, out=np.zeros(alpha.shape, alpha.dtype), where=alpha > 0)
    for channel in range(values.shape[1] - 1):
        values[:, channel] *= factor


def centre_alpha(x: Readable, plan: Plan, tile: Tile) -> Array:
    """(N, OH, OW): the input's alpha at each window's centre."""
    alpha = range(x.shape[1] - 1, x.shape[1])
    cells = Tile(tile.images, alpha, _centres(plan.rows, tile.rows), _centres(plan.columns, tile.columns))
    return Source(x, plan, x.dtype, "edge").read(cells, Scratch())[:, 0]


def _centres(axis: Axis, outputs: range) -> range:
    # An even window has two centres: take the one that `same` or `same-lower` leaves in place.
    offset = axis.span // 2 if axis.before > axis.after else (axis.span - 1) // 2
    starts = axis.tap(0, outputs)
    return range(starts.start + offset, starts.stop + offset, starts.step)
