"""A layer with the arguments of Keras's Conv2D."""

from collections.abc import Sequence, Sized
from threading import Lock

import numpy as np
from numpy.typing import ArrayLike

from convcli import forks, notation
from convcli.api.call import Call, batch, last
from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers import activations
from convcli.layers.convolution import Conv
from convcli.layers.frames import Signal, real_array
from convcli.layers.initializers import initializer
from convcli.layers.numbers import FLOAT32
from convcli.layers.training import Training
from convcli.layers.weights import Weights, require_even_groups
from convcli.notation import Sizes

_building = Lock()  # Shared by all layers, so that a layer can be copied.


class Conv2D:
    """Keras's Conv2D, forward and backward. Named things are strings, such as "relu" or "l2(0.01)".

    `kernel` (FH, FW, C / groups, filters) and `bias` are made from `input_shape`, or else on the first call. Without a
    `seed`, every layer draws other weights.
    """

    @forks.held_off()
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
        self.name, self._layout = name, notation.layout(data_format or "channels_last")
        self._layer = Conv(
            window=notation.window(strides, padding, dilation_rate),
            filters=notation.count(filters, "filters"),
            kernel_size=notation.pair(kernel_size, "kernel_size"),
            groups=notation.count(groups, "groups"),
            kernel_layout="hwio",
            use_bias=use_bias,
            activation=activations.activation(activation),
            kernel_initializer=initializer(kernel_initializer),
            bias_initializer=initializer(bias_initializer),
            seed=None if seed is None else notation.count(seed, "seed", least=0),
            training=Training.named(
                [kernel_regularizer, bias_regularizer, activity_regularizer], [kernel_constraint, bias_constraint]
            ),
        )
        require_even_groups(filters, groups)
        self.kernel: Array | None = None
        self.bias: Array | None = None
        self.dW: Array | None = None
        self.db: Array | None = None
        self.penalty = 0.0
        """The regularizers' sum in the last forward pass."""
        self._call: Call | None = None
        if input_shape is not None:
            self.build(input_shape)

    @forks.held_off()
    def build(self, input_shape: Sequence[int | None]) -> None:
        """Make the weights, unless they exist, for inputs of this shape. The batch axis may be left out."""
        if not isinstance(input_shape, Sized) or len(input_shape) not in (3, 4):
            raise ConvError(f"input_shape must have 3 or 4 axes, but it is {input_shape}")
        channels = notation.count(input_shape[self._layout.index("c") - 4] or 0, "the number of channels")
        with _building:
            if self.kernel is None:
                any_size = self._layer._replace(window=notation.window(pad="same"))
                step = any_size.bind(Signal((1, channels, 1, 1), FLOAT32))
                self.bias = None if step.bias is None else step.bias.astype(FLOAT32)
                self.kernel = step.given.values.astype(FLOAT32)

    @forks.held_off()
    def forward(self, x: ArrayLike) -> Array:
        x = batch(x, self._layout)
        self.build(x.shape)
        call = Call(self._layer._replace(kernel=self.kernel, bias=self.bias), x, self._layout)
        out = call.forward()
        self._call, self.penalty = call, call.step.penalty(out) or 0.0
        return out

    __call__ = forward

    @forks.held_off()
    def backward(self, dout: ArrayLike) -> Array:
        """Return dx, and set `dW` and `db`. The regularizers' gradients are included."""
        dx, self.dW, self.db = last(self._call).backward(dout)
        return dx

    @forks.held_off()
    def step(self, lr: float) -> None:
        """Take one descent step along `dW` and `db`, in place, and apply the constraints."""
        if self.kernel is None or self.dW is None:
            raise ConvError("step needs gradients first", "Call forward(x) and backward(dout), then step(lr).")
        self.kernel[...] = self._layer.training.descend_kernel(Weights(self.kernel, "hwio"), self.dW, lr)
        if self.bias is not None and self.db is not None:
            self.bias[...] = self._layer.training.descend_bias(self.bias, self.db, lr)

    def get_weights(self) -> list[Array]:
        return [weights.copy() for weights in (self.kernel, self.bias) if weights is not None]

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Copy in `[kernel, bias]`, or `[kernel]` without a bias."""
        arrays = [real_array(each, "weights") for each in weights]
        layer, known = self._layer, arrays[0] if self.kernel is None and arrays else self.kernel
        channels = known.shape[2] if known is not None and known.ndim == 4 else "C"
        expected = [
            (*(layer.kernel_size or ()), channels, layer.filters),
            *([(layer.filters,)] if layer.use_bias else []),
        ]
        if (shapes := [array.shape for array in arrays]) != expected:
            raise ConvError(f"the weights have shapes {shapes}, but the layer needs {expected}")
        copies = [array.astype(np.promote_types(array.dtype, FLOAT32)) for array in arrays]
        self.kernel, self.bias = copies[0], copies[1] if layer.use_bias else None
