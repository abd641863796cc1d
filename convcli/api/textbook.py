"""Drop-in replacements for the layers of Saito's *Deep Learning from Scratch*. Arrays are (N, C, H, W)."""

import numpy as np
from numpy.typing import ArrayLike

from convcli import forks, notation
from convcli.api.call import Call, batch, last
from convcli.engine import pooling
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import PLANAR, Tile
from convcli.errors import ConvError
from convcli.layers import unfolding
from convcli.layers.convolution import Conv
from convcli.layers.frames import real_array
from convcli.layers.numbers import FLOAT64
from convcli.layers.pooling import Pool, PoolStep
from convcli.notation import Sizes


class _Layer:
    _call: Call | None = None

    @property
    def x(self) -> Array | None:
        """The input of the last forward pass: that very array, which `backward` reads again."""
        return self._call.x if self._call else None

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied layer keeps its weights, but not its last input."""
        return vars(self) | {"_call": None}

    def _forward(self, call: Call) -> Array:
        out = call.forward()
        self._call = call
        return out


class Convolution(_Layer):
    """A convolution layer that keeps `W` (FN, C, FH, FW) and `b` (FN,) themselves, so updates in place are seen."""

    def __init__(self, W: Array, b: Array | None, stride: Sizes = 1, pad: Sizes = 0) -> None:
        self.W, self.b, self.stride, self.pad = W, b, stride, pad
        self.dW: Array | None = None
        self.db: Array | None = None

    @forks.held_off()
    def forward(self, x: ArrayLike) -> Array:
        weights = real_array(self.W, "W")
        if weights.ndim != 4:
            raise ConvError(f"W must have the four axes (FN, C, FH, FW), but its shape is {weights.shape}")
        layer = Conv(
            weights,
            None if self.b is None else real_array(self.b, "b"),
            notation.window(self.stride, self.pad),
            kernel_layout="oihw",
            dtype=FLOAT64 if weights.dtype == np.float64 else None,  # as NumPy would promote it in the book's code
        )
        return self._forward(Call(layer, batch(x), "nchw"))

    @forks.held_off()
    def backward(self, dout: ArrayLike) -> Array:
        """Return dx, and set `dW` and `db`."""
        dx, self.dW, self.db = last(self._call).backward(dout)
        return dx

    @property
    @forks.held_off()
    def col(self) -> Array | None:
        return unfolding.im2col(self._call.step.source(self._call.nchw)) if self._call else None

    @property
    def col_W(self) -> Array:
        return np.reshape(self.W, (len(self.W), -1)).T


class Pooling(_Layer):
    """A max pooling layer. Unlike the book's, padding counts in the output's size and never wins."""

    def __init__(self, pool_h: int, pool_w: int, stride: Sizes = 1, pad: Sizes = 0) -> None:
        self.pool_h, self.pool_w, self.stride, self.pad = pool_h, pool_w, stride, pad

    @forks.held_off()
    def forward(self, x: ArrayLike) -> Array:
        layer = Pool(notation.pair((self.pool_h, self.pool_w), "pool size"), notation.window(self.stride, self.pad))
        return self._forward(Call(layer, batch(x), "nchw"))

    @forks.held_off()
    def backward(self, dout: ArrayLike) -> Array:
        return last(self._call).backward(dout).dx

    @property
    @forks.held_off()
    def arg_max(self) -> Array | None:
        """The winning cell of each window, in the order (N, OH, OW, C)."""
        if self._call is None or not isinstance(step := self._call.step, PoolStep):
            return None
        won = pooling.winners(step.job(self._call.nchw), Tile.whole(step.output.shape), Scratch(), PLANAR)
        return won.transpose(0, 2, 3, 1).astype(np.intp).ravel()
