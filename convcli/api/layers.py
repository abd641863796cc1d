"""Drop-in replacements for the layers of Saito's *Deep Learning from Scratch*, which take `conv`'s keywords too."""

from collections.abc import Sequence, Sized
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import notation
from convcli.api.checking import Theirs, require_match
from convcli.api.running import batch, gradients, one_layer, working
from convcli.costs import count_filters
from convcli.engine import pooling
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.forks import with_lock
from convcli.layers import sliding
from convcli.layers.conv import Conv, kernels_of, weights_of
from convcli.layers.dtypes import FLOAT32, real_array
from convcli.layers.layer import penalty
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.records import Gradients
from convcli.layers.settings import Description
from convcli.layers.sliding import padded_input
from convcli.layers.training import Training
from convcli.layers.weights import Weights
from convcli.layout import is_channels_last, layout_name
from convcli.network.network import Network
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
            return sliding.unfold(padded_input(layer, self._network.x))

    @property
    def col_W(self) -> Array:
        if self._network is not None and self.settings and isinstance(layer := self._network.layers[0], Conv):
            return kernels_of(layer).reshape(len(kernels_of(layer)), -1).T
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
        if (
            self._network is None
            or not isinstance(layer := self._network.layers[0], Pool)
            or layer.reduction.is_average
        ):
            return None
        with working(self.threads):
            won = pooling.winners(pooled_input(layer, self._network.x), Tile.whole(layer.output.shape), Scratch())
        return np.moveaxis(won, 1, -1).astype(np.intp).ravel()


# A layer with the arguments of Keras's Conv2D.


_building = RLock()  # Shared by all layers, so that a layer can be copied.


class Conv2D:
    """Keras's Conv2D, forward and backward. Named things are strings, such as "relu" or "l2(0.01)".

    `kernel` (FH, FW, C / groups, filters) and `bias` are made from `input_shape`, or else on the first call. Without a
    `seed`, every layer draws other weights.
    """

    @working()
    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = (1, 1),
        padding: Sizes = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = (1, 1),
        groups: int = 1,
        activation: str | None = None,
        use_bias: bool = True,
        kernel_initializer: str = "glorot_uniform",
        bias_initializer: str = "zeros",
        kernel_regularizer: str | None = None,
        bias_regularizer: str | None = None,
        activity_regularizer: str | None = None,
        kernel_constraint: str | None = None,
        bias_constraint: str | None = None,
        *,
        input_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name
        self._layout = "nhwc" if is_channels_last(layout_name(data_format or "channels_last"), 2) else "nchw"
        self._settings: dict[str, Any] = {
            "filters": notation.count(filters, "filters"),
            "size": notation.per_axis(kernel_size, "kernel_size", 2),
            "stride": strides,
            "pad": padding,
            "dilation": dilation_rate,
            "groups": notation.count(groups, "groups"),
            "kernel_layout": "hwio",
            "use_bias": use_bias,
            "activation": activation,
            "kernel_initializer": kernel_initializer,
            "bias_initializer": bias_initializer,
            "seed": seed,
            "kernel_regularizer": kernel_regularizer,
            "bias_regularizer": bias_regularizer,
            "activity_regularizer": activity_regularizer,
            "kernel_constraint": kernel_constraint,
            "bias_constraint": bias_constraint,
        }
        Description("conv", **self._settings).check()
        count_filters(self._settings["filters"], self._settings["groups"])
        self.kernel: Array | None = None
        self.bias: Array | None = None
        self.dW: Array | None = None
        self.db: Array | None = None
        self.penalty = 0.0
        """The regularizers' sum in the last forward pass."""
        self._network: Network | None = None
        if input_shape is not None:
            self.build(input_shape)

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied layer keeps its weights and gradients, but not its last input."""
        return vars(self) | {"_network": None}

    @working()
    def build(self, input_shape: Sequence[int | None]) -> None:
        """Make the weights, unless they exist, for inputs of this shape. The batch axis may be left out."""
        if not isinstance(input_shape, Sized) or len(input_shape) not in (3, 4):
            raise ConvError(f"input_shape must have 3 or 4 axes, but it is {input_shape}")
        channels = notation.count(input_shape[self._layout.index("c") - 4] or 0, "the number of channels")
        with_lock(_building, lambda: self._make_weights(channels))

    def _make_weights(self, channels: int) -> None:
        if self.kernel is None:
            pixel = np.zeros((1, channels, 1, 1), FLOAT32)
            (layer,) = one_layer("conv", pixel, 2, **(self._settings | {"pad": "same"})).layers
            assert layer.parameters.weights is not None
            self.bias = None if layer.epilogue.bias is None else layer.epilogue.bias.astype(FLOAT32)
            self.kernel = weights_of(layer).values.astype(FLOAT32)

    @working()
    def forward(self, x: ArrayLike, check: Theirs | None = None, **tolerance: float) -> Array:
        x = batch(x, self._layout)
        self.build(x.shape)
        network = one_layer("conv", x, 2, layout=self._layout, kernel=self.kernel, bias=self.bias, **self._settings)
        out = network.result()
        self._network, self.penalty = network, penalty(network.layers[0], out) or 0.0
        require_match(network, check, None, **tolerance)
        return out

    __call__ = forward

    @working()
    def backward(self, dout: ArrayLike, check: Theirs | None = None, **tolerance: float) -> Array:
        """Return dx, and set `dW` and `db`. The regularizers' gradients are included."""
        dx, (_, self.dW, self.db) = gradients(self._network, dout)
        require_match(self._network, check, dout, **tolerance)
        return dx

    @working()
    def step(self, lr: float) -> None:
        """Take one descent step along `dW` and `db`, in place, and apply the constraints."""
        if self.kernel is None or self.dW is None:
            raise ConvError("step needs gradients first", "Call forward(x) and backward(dout), then step(lr).")
        training = Training.of(Description("conv", **self._settings))
        self.kernel[...] = training.descend_kernel(Weights(self.kernel, "hwio", 2), self.dW, lr)
        if self.bias is not None and self.db is not None:
            self.bias[...] = training.descend_bias(self.bias, self.db, lr)

    def get_weights(self) -> list[Array]:
        return [weights.copy() for weights in (self.kernel, self.bias) if weights is not None]

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Copy in `[kernel, bias]`, or `[kernel]` without a bias."""
        arrays = [real_array(each, "weights") for each in weights]
        settings, known = self._settings, arrays[0] if self.kernel is None and arrays else self.kernel
        channels = known.shape[2] if known is not None and known.ndim == 4 else "C"
        expected = [
            (*settings["size"], channels, settings["filters"]),
            *([(settings["filters"],)] if settings["use_bias"] else []),
        ]
        if (shapes := [array.shape for array in arrays]) != expected:
            raise ConvError(f"the weights have shapes {shapes}, but the layer needs {expected}")
        copies = [array.astype(np.promote_types(array.dtype, FLOAT32)) for array in arrays]
        self.kernel, self.bias = copies[0], copies[1] if settings["use_bias"] else None
