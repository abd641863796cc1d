"""A network's input as a small picture."""

import numpy as np

from convcli.engine.arrays import Array, Computed, extent, memory_order, type_extent
from convcli.engine.tiles import Tile
from convcli.layers.description import Description
from convcli.layers.pool import Pool
from convcli.network import Network
from convcli.pictures.alpha import opaque_level


def thumbnail(network: Network, most_rows: int, most_columns: int, image: int = 0) -> Array:
    """(H, W, 3) levels of 0..255, of one image of an input with two axes."""
    x, info = network.x, network.infos[0]
    opaque, colours = opaque_level(info), info.data_channels
    shrink = max(-(-x.shape[3] // most_columns), -(-x.shape[2] // most_rows))
    one = Computed((1, *x.shape[1:]), x.dtype, memory_order(x), lambda index: x[image : image + 1, *index[1:]])
    average = Description("pool", mode="avg", size=[min(shrink, side) for side in x.shape[2:]], ceil=True)
    inputs = [info._replace(shape=one.shape)]
    layer = info.extra.bind(average, inputs) if info.extra else Pool(average, inputs)
    values = np.nan_to_num(layer.sums([one], Tile.whole(layer.output.shape))[0].astype(float), posinf=0, neginf=0)
    shown = values[: 3 if colours == 3 else 1]
    low, high = type_extent(x.dtype) if x.dtype.kind == "u" and network.input.is_picture else extent(shown)
    levels = (shown - low) / ((high - low) or 1)
    if opaque:
        levels = 0.5 + (levels - 0.5) * values[-1] / opaque
    return np.broadcast_to(np.rint(255 * levels.clip(0, 1)).astype(int), (3, *levels.shape[1:])).transpose(1, 2, 0)
