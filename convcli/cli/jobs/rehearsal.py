"""Compiling while a large picture decodes: the first layer is tried on a corner of a blank one of the same size."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from threading import Thread

import numpy as np

from convcli.engine.arrays import Scratch
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.formats.picture import Picture
from convcli.formats.tensor import Tensor
from convcli.network import Network

_LARGE_PIXELS = 2**20
_CORNER = 64


def rehearse(bind: Callable[[Tensor], Network], height: int, width: int, pixel_bytes: int) -> None:
    """It changes no result: if the real picture turns out otherwise, its own kernel is compiled afterwards."""

    def attempt() -> None:
        row = np.zeros((width,) if pixel_bytes == 1 else (width, 3), np.uint8)
        with suppress(ConvError, MemoryError), np.errstate(all="ignore"):
            network = bind(Tensor(np.broadcast_to(row, (height, *row.shape)), "png", Picture()))
            layer, whole = network.layers[0], Tile.whole(network.layers[0].output.shape)
            path = layer.path([network.x] * len(layer.inputs), whole)
            sides = (side[: min(most, _CORNER)] for side, most in zip(whole.sides, path.most[2:], strict=True))
            path.compute(Tile((*whole[:2], *sides)), Scratch(), None)

    if height * width >= _LARGE_PIXELS:
        Thread(target=copy_context().run, args=(attempt,), daemon=True).start()
