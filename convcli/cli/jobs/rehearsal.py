"""Compiling while a large picture decodes: the first layer is tried on a corner of a blank one of the same size."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from convcli.engine.arrays import Scratch
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.files.tensor import PictureInfo, Tensor
from convcli.network.network import Network

_WORTH_REHEARSING = ("compiled lines", "separable", "compiled im2col")
_CORNER = 64


def rehearse(bind: Callable[[Tensor], Network], height: int, width: int, pixel_bytes: int) -> None:
    """It changes no result: if the real picture turns out otherwise, its own kernel is compiled afterwards."""
    row = np.zeros((width,) if pixel_bytes == 1 else (width, 3), np.uint8)
    with suppress(ConvError), np.errstate(all="ignore"):
        network = bind(Tensor(np.broadcast_to(row, (height, *row.shape)), "png", PictureInfo()))
        layer, whole = network.layers[0], Tile.whole(network.layers[0].output.shape)
        path = layer.backend([network.x] * len(layer.inputs), whole)
        most = (*path.max_tile[:2], *(min(side, _CORNER) for side in path.max_tile[2:]))
        if path.name in _WORTH_REHEARSING:
            path.compute(Tile.whole(most), Scratch(), None)
