"""Drop-in replacements for the layers of Saito's *Deep Learning from Scratch*, which take `conv`'s keywords too."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli.api.checking import Theirs, require_match
from convcli.api.running import batch, gradients, one_layer, working
from convcli.engine import pooling
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.layers import unfolding
from convcli.layers.conv import Conv
from convcli.layers.numbers import real_array
from convcli.layers.pool import Pool
from convcli.layers.records import Gradients
from convcli.network import Network
from convcli.notation import Sizes


class _Layer:
    _network: Network | None = None
    settings: dict[str, Any] = {}
    threads: int | None = None

    @property
    def x(self) -> Array | None:
        """The input of the last forward pass: that very array, which `backward` reads again."""
        return self._network.input.array if self._network else None

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied layer keeps its weights, but not its last input."""
        return vars(self) | {"_network": None}

    def forward(self, x: ArrayLike, check: Theirs | None = None, **tolerance: float) -> Array:
        out = self._result(x)
        with working(self.threads):
            require_match(self._network, check, None, **tolerance)
        return out

    def backward(self, dout: ArrayLike, check: Theirs | None = None, **tolerance: float) -> Array:
        """Return dx, and set any `dW` and `db`."""
        with working(self.threads):
            dx, found = gradients(self._network, dout)
            self._keep(found)
            require_match(self._network, check, dout, **tolerance)
        return dx

    def _result(self, x: ArrayLike) -> Array:
        raise NotImplementedError

    def _keep(self, found: Gradients) -> None:
        """The gradients of its parameters, if it has any."""

    def _forward(self, kind: str, x: ArrayLike, rank: int | None, **own: Any) -> Array:
        with working(self.threads):
            network = one_layer(kind, x, rank, **(own | self.settings))
            out = network.result()
        self._network = network
        return out


class Convolution(_Layer):
    """A convolution layer that keeps `W` (FN, C, ...) and `b` (FN,) themselves, so updates in place are seen."""

    def __init__(
        self,
        W: Array,
        b: Array | None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        *,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        self.W, self.b, self.stride, self.pad, self.threads, self.settings = W, b, stride, pad, threads, settings
        self.dW: Array | None = None
        self.db: Array | None = None

    def _result(self, x: ArrayLike) -> Array:
        weights, array = self.W if isinstance(self.W, str) else real_array(self.W, "W"), real_array(x, "x")
        if "layout" not in self.settings and not isinstance(weights, str) and not 3 <= weights.ndim == array.ndim <= 5:
            message = (
                f"x must be (N, C, ...) and W (FN, C, ...), and their shapes are {array.shape} and {weights.shape}"
            )
            raise ConvError(message, "Give both four axes, or three or five; or name another layout.")
        # Float64 weights give a float64 result, as NumPy would promote it in the book's code.
        dtype = "float64" if getattr(weights, "dtype", None) == np.float64 else None
        return self._forward(
            "conv", array, None, kernel=weights, bias=self.b, stride=self.stride, pad=self.pad, dtype=dtype
        )

    def _keep(self, found: Gradients) -> None:
        _, self.dW, self.db = found

    @property
    def col(self) -> Array | None:
        if (
            self._network is None
            or not isinstance(layer := self._network.layers[0], Conv)
            or layer.description.transposed
        ):
            return None
        with working(self.threads):
            return unfolding.im2col(layer.source(self._network.x))

    @property
    def col_W(self) -> Array:
        if self._network is not None and self.settings and isinstance(layer := self._network.layers[0], Conv):
            return layer.kernels.reshape(len(layer.kernels), -1).T
        return real_array(self.W, "W").reshape(len(self.W), -1).T


class Pooling(_Layer):
    """A max pooling layer. Unlike the book's, padding counts in the output's size and never wins.

    Without `pool_w`, `pool_h` is the size of a window of any rank: one number, or one for each axis.
    """

    def __init__(
        self,
        pool_h: Sizes | None = None,
        pool_w: int | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        *,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        self.pool_h, self.pool_w, self.stride, self.pad = pool_h, pool_w, stride, pad
        self.threads, self.settings = threads, settings

    def _result(self, x: ArrayLike) -> Array:
        if self.settings.get("global_"):
            return self._forward("pool", x, None)
        if self.pool_w is None:
            return self._forward("pool", x, None, size=self.pool_h, stride=self.stride, pad=self.pad)
        x = x if "layout" in self.settings else batch(x)
        return self._forward("pool", x, 2, size=(self.pool_h, self.pool_w), stride=self.stride, pad=self.pad)

    @property
    def arg_max(self) -> Array | None:
        """The winning cell of each window, in the order (N, output positions..., C)."""
        if self._network is None or not isinstance(layer := self._network.layers[0], Pool) or layer.average:
            return None
        with working(self.threads):
            won = pooling.winners(layer.pooled(self._network.x), Tile.whole(layer.output.shape), Scratch())
        return np.moveaxis(won, 1, -1).astype(np.intp).ravel()
