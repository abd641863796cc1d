"""Sums as a plain loop makes them: one term after another, into one accumulator."""

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.im2col import windows
from convcli.engine.tiles import Tile, Tiling, block
from convcli.layers.conv import Conv
from convcli.layers.layer import Layer
from convcli.layers.numbers import Types
from convcli.layers.pool import Pool

ORDERS = ("channel by channel", "pixel by pixel")
_TERMS_AT_ONCE = 2**20
_SHORT_SUM = 8  # Up to here, no order of adding strays past the usual tolerance.


def applies(layer: Layer) -> bool:
    is_plain = isinstance(layer, Conv | Pool) and not layer.description.transposed and not layer.output.extra
    return is_plain and not layer.requantization and layer.sum_length > _SHORT_SUM


def plain_sums(layer: Layer, x: Readable, region: Tile, dtype: np.dtype, order: str) -> Array:
    """The values before the activation and, beside them, the size of their largest partial sums."""
    assert isinstance(layer, Conv | Pool)
    found, source, rank = np.empty((2, *region.shape)), layer.source(x)._replace(dtype=dtype), len(layer.plan)
    sums, peaks = found
    filters = layer.engine_filters(Types(dtype, dtype)) if isinstance(layer, Conv) else None
    per_group = filters.per_group if filters else 1
    most = block(region.shape, max(1, _TERMS_AT_ONCE // layer.sum_length))
    for tile in Tiling(region, (most[0], per_group, *most[2:]), per_group):
        cells = windows(*source.patch(filters.inputs_of(tile) if filters else tile, Scratch()))
        images, _, *sides = tile.within(region)
        for channel in tile.channels:
            terms = cells * filters.weights[channel] if filters else cells
            terms = terms if order == ORDERS[0] else np.moveaxis(terms, rank + 1, -1)
            partial = terms.reshape(*terms.shape[: rank + 1], -1).cumsum(-1)
            sums[images, channel][:, *sides], peaks[images, channel][:, *sides] = partial[..., -1], abs(partial).max(-1)
    if isinstance(layer, Pool):
        return found / layer.pooled(x).divisors(region, found.dtype)
    layer.add_bias(sums, region)
    return found
