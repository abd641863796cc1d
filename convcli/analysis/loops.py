"""Sums as a plain loop makes them: one term after another, into one accumulator."""

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.tiles import PLANAR, Tile, Tiling, block
from convcli.engine.unfold import unfold
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step

# For each order of the loops, the axes of a window's (C, FH, FW) terms from the outermost.
ORDERS = {"channel by channel": (0, 1, 2), "pixel by pixel": (1, 2, 0)}
_TERMS_AT_ONCE = 2**20
_SHORT_SUM = 32  # Up to here, no order of adding strays past the usual tolerance.


def sum_length(step: Step) -> int:
    if isinstance(step, ConvStep):
        return step.kernels[0].size
    return step.plan.taps if isinstance(step, PoolStep) and step.layer.average else 0


def applies(step: Step) -> bool:
    return sum_length(step) > _SHORT_SUM and not step.output.opaque


def plain_sums(step: ConvStep | PoolStep, x: Readable, region: Tile, dtype: np.dtype, order: str) -> Array:
    """The values before the activation and, beside them, the size of their largest partial sums."""
    found, scratch = np.empty((2, *region.shape)), Scratch()
    source = step.source(x)._replace(dtype=dtype)
    weights = step.weights if isinstance(step, ConvStep) else np.ones((x.shape[1], 1, 1, 1))
    depth = weights.shape[1]
    per_group = len(weights) * depth // source.x.shape[1]
    most = block(region.shape, max(1, _TERMS_AT_ONCE // sum_length(step)), PLANAR)
    for tile in Tiling(region, (most[0], per_group, *most[2:]), channel_unit=per_group):
        first = tile.channels[0] // per_group * depth
        col = np.empty((len(tile.images), depth, *step.plan.size, *tile.shape[2:]), dtype)
        unfold(source, tile._replace(channels=range(first, first + depth)), col, scratch, PLANAR)
        windows = np.ascontiguousarray(col.transpose(0, 4, 5, *(1 + axis for axis in ORDERS[order])))
        images, _, rows, columns = tile.within(region)
        for channel in tile.channels:
            terms = windows * weights[channel].transpose(ORDERS[order]).astype(dtype)
            partial = terms.reshape(*terms.shape[:3], -1).cumsum(-1)
            found[:, images, channel, rows, columns] = partial[..., -1], np.abs(partial).max(-1)
    if isinstance(step, ConvStep):
        step.add_bias(found[0], region)
        return found
    return found / step.job(x).divisors(region, found.dtype)
