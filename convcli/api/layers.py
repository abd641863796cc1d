"""Layer objects with a forward and a backward pass.

`Convolution` and `Pooling` are drop-in replacements for the layers of Saito's *Deep Learning from Scratch*, and take
`conv`'s keywords too. `Conv2D` has the arguments of Keras's layer.
"""

from collections.abc import Sequence, Sized
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import notation
from convcli.api.checking import ActualValues, require_gradient_match, require_match
from convcli.api.running import batch_of_images, gradients, one_layer, working
from convcli.costs import count_filters
from convcli.engine import pooling
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.forks import with_lock
from convcli.layers import sliding
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.dtypes import FLOAT32, real_array
from convcli.layers.pool import pooled_input
from convcli.layers.records import Gradients
from convcli.layers.settings import Description
from convcli.layers.sliding import padded_input
from convcli.layers.training import Training
from convcli.layers.weights import Weights
from convcli.layout import is_channels_last, layout_name
from convcli.network.network import Network
from convcli.network.run import Run
from convcli.notation import Sizes

_building = RLock()  # All Conv2D layers share it, because a layer that held a lock could not be copied.


class _Layer:
    """What `Convolution` and `Pooling` have in common."""

    _network: Network | None = None
    """The network of the last forward pass. Its `Run` is not kept, as that would keep the output alive."""
    settings: dict[str, Any] = {}
    threads: int | None = None

    @property
    def x(self) -> Array | None:
        """The input of the last forward pass. It is not a copy, and `backward` reads it again."""
        return self._network.input.array if self._network else None

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied layer keeps its weights, but not its last input."""
        return vars(self) | {"_network": None}

    def forward(self, x: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        """Return the output. If `check` is given and differs from it, raise `Mismatch`."""
        with working(self.threads):
            run = Run(self._bind(x))
            out = run.compute()
            self._network = run.network
            require_match(run, check, **tolerance)
        return out

    def backward(self, dout: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        """Return dx, and set any `dW` and `db`."""
        with working(self.threads):
            dx, layer_gradients = gradients(self._network, dout)
            self._store_gradients(layer_gradients)
            require_gradient_match(self._network, dout, check, **tolerance)
        return dx

    def _bind(self, x: ArrayLike) -> Network:
        """Make the network that applies this layer to `x`."""
        raise NotImplementedError

    def _store_gradients(self, layer_gradients: Gradients) -> None:
        """Store the gradients of the layer's parameters, if it has any."""

    def _one_layer(self, kind: str, x: ArrayLike, rank: int | None, **arguments: Any) -> Network:
        return one_layer(kind, x, rank, **(arguments | self.settings))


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
        self.W = W
        self.b = b
        self.stride = stride
        self.pad = pad
        self.threads = threads
        self.settings = settings
        self.dW: Array | None = None
        self.db: Array | None = None

    @property
    def col(self) -> Array | None:
        """The unfolded input of the last forward pass. A transposed convolution has none."""
        if self._network is None:
            return None
        layer = self._network.layers[0]
        if layer.reduction.operation != "dot" or layer.description.transposed:
            return None
        with working(self.threads):
            return sliding.unfold(padded_input(layer, self._network.x))

    @property
    def col_W(self) -> Array:
        """The weights as a matrix with one column per filter."""
        # Further settings, such as `flip`, can make the applied kernels differ from `W`.
        if self._network is not None and self.settings and self._network.layers[0].reduction.operation == "dot":
            kernels = kernels_of(self._network.layers[0])
        else:
            kernels = real_array(self.W, "W")
        return kernels.reshape(len(kernels), -1).T

    def _bind(self, x: ArrayLike) -> Network:
        weights = self.W if isinstance(self.W, str) else real_array(self.W, "W")
        x = real_array(x, "x")
        if "layout" not in self.settings and not isinstance(weights, str) and not 3 <= weights.ndim == x.ndim <= 5:
            raise ConvError(
                "x must have shape (N, C, ...) and W must have shape (FN, C, ...), "
                f"but their shapes are {x.shape} and {weights.shape}",
                "Give both the same number of axes: 3, 4 or 5. For another order of axes, add the keyword layout.",
            )
        # Float64 weights give a float64 result, as NumPy would promote it in the book's code.
        dtype = "float64" if getattr(weights, "dtype", None) == np.float64 else None
        return self._one_layer(
            "conv", x, None, kernel=weights, bias=self.b, stride=self.stride, pad=self.pad, dtype=dtype
        )

    def _store_gradients(self, layer_gradients: Gradients) -> None:
        self.dW = layer_gradients.dW
        self.db = layer_gradients.db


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
        self.pool_h = pool_h
        self.pool_w = pool_w
        self.stride = stride
        self.pad = pad
        self.threads = threads
        self.settings = settings

    @property
    def arg_max(self) -> Array | None:
        """The winning cell of each window, in the order (N, output positions..., C)."""
        if self._network is None:
            return None
        layer = self._network.layers[0]
        if not layer.reduction.picks:
            return None
        with working(self.threads):
            winners = pooling.winners(pooled_input(layer, self._network.x), Tile.whole(layer.output.shape), Scratch())
        return np.moveaxis(winners, 1, -1).astype(np.intp).ravel()

    def _bind(self, x: ArrayLike) -> Network:
        if self.settings.get("global_"):
            return self._one_layer("pool", x, None)
        if self.pool_w is None:
            return self._one_layer("pool", x, None, size=self.pool_h, stride=self.stride, pad=self.pad)
        if "layout" not in self.settings:
            x = batch_of_images(x)
        return self._one_layer("pool", x, 2, size=(self.pool_h, self.pool_w), stride=self.stride, pad=self.pad)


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
        channel_axis = -1 if self._layout == "nhwc" else -3
        channels = notation.count(input_shape[channel_axis] or 0, "the number of channels")
        with_lock(_building, lambda: self._make_weights(channels))

    def _make_weights(self, channels: int) -> None:
        """Run the initializers, by binding the layer to an input of one pixel."""
        if self.kernel is None:
            pixel = np.zeros((1, channels, 1, 1), FLOAT32)
            (layer,) = one_layer("conv", pixel, 2, **(self._settings | {"pad": "same"})).layers
            bias = layer.epilogue.bias
            self.bias = None if bias is None else bias.astype(FLOAT32)
            self.kernel = weights_of(layer).values.astype(FLOAT32)

    @working()
    def forward(self, x: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        x = batch_of_images(x, self._layout)
        self.build(x.shape)
        network = one_layer("conv", x, 2, layout=self._layout, kernel=self.kernel, bias=self.bias, **self._settings)
        run = Run(network)
        out = run.compute()
        self._network = network
        self.penalty = run.penalty or 0.0
        require_match(run, check, **tolerance)
        return out

    __call__ = forward

    @working()
    def backward(self, dout: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        """Return dx, and set `dW` and `db`. The regularizers' gradients are included."""
        dx, (_, self.dW, self.db) = gradients(self._network, dout)
        require_gradient_match(self._network, dout, check, **tolerance)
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
        arrays = [real_array(array, "weights") for array in weights]
        filters = self._settings["filters"]
        use_bias = self._settings["use_bias"]
        # A layer that is not built yet takes its number of channels from the new kernel.
        kernel = arrays[0] if self.kernel is None and arrays else self.kernel
        channels = kernel.shape[2] if kernel is not None and kernel.ndim == 4 else "C"
        expected = [(*self._settings["size"], channels, filters)]
        if use_bias:
            expected.append((filters,))
        shapes = [array.shape for array in arrays]
        if shapes != expected:
            raise ConvError(f"the weights have shapes {shapes}, but the layer needs {expected}")
        copies = [array.astype(np.promote_types(array.dtype, FLOAT32)) for array in arrays]
        self.kernel = copies[0]
        self.bias = copies[1] if use_bias else None
