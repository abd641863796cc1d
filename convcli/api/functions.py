"""Convolution, pooling and unfolding as plain functions. None of them changes its arguments.

Their further keywords are the commands' flags: `stride`, `pad`, `dilation`, `layout`, `activation`, `dtype` and so on.
With `check=array`, they raise `Mismatch` unless that array agrees with the result.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import notation
from convcli.api.checking import require_match
from convcli.api.running import batch_of_images, one_layer, one_layer_output, with_arguments, working
from convcli.engine.arrays import Array
from convcli.layers import sliding
from convcli.layers.dtypes import real_array
from convcli.layers.layer import Layer
from convcli.layers.settings import Description
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.run import Run
from convcli.notation import Sizes


def conv(x: ArrayLike, w: ArrayLike | None, b: ArrayLike | None = None, **settings: Any) -> Array:
    """Cross-correlate `x` with `w`, add the bias `b` and apply the activation.

    `x` is (N, C, ...) with one to three more axes, or in another `layout`, which the result keeps. A layer's weights
    are (FN, C, ...), or (..., C, FN) for channels last. A name, or a kernel with only the window's axes, filters each
    channel on its own.
    """
    return _apply("conv", x, None, settings, kernel=w, bias=b)


def conv_transpose(x: ArrayLike, w: ArrayLike | None, b: ArrayLike | None = None, **settings: Any) -> Array:
    """The adjoint of `conv` with the same window and weights, which are (C, FN / groups, ...) or (..., FN, C)."""
    return _apply("conv", x, None, settings, kernel=w, bias=b, transposed=True)


def max_pool(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Array:
    """The maximum of each window, in the type of `x`. The size is 2 and the stride the size, unless given."""
    return _apply("pool", x, None, settings, size=size, mode="max")


def avg_pool(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Array:
    """The average of each window. Padding counts only with `count_pad`, or once it is given a value."""
    return _apply("pool", x, None, settings, size=size, mode="avg")


def conv2d(x: ArrayLike, w: ArrayLike | None, b: ArrayLike | None = None, **settings: Any) -> Array:
    """`conv` with a window of two axes. `x` may lack its images, and then its channels too."""
    return _apply("conv", x, 2, settings, kernel=w, bias=b)


def max_pool2d(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Array:
    """`max_pool` with a window of two axes."""
    return _apply("pool", x, 2, settings, size=size, mode="max")


def avg_pool2d(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Array:
    """`avg_pool` with a window of two axes."""
    return _apply("pool", x, 2, settings, size=size, mode="avg")


@working()
def im2col(
    x: ArrayLike, filter_h: int, filter_w: int, stride: Sizes = 1, pad: Sizes = 0, *, dilation: Sizes = 1
) -> Array:
    """Unfold (N, C, H, W) into a matrix with a row per output position (N, OH, OW) and a column per (C, FH, FW)."""
    x = batch_of_images(x)
    layer = _window_layer(x, (filter_h, filter_w), stride, pad, dilation)
    return sliding.unfold(sliding.in_own_type(sliding.padded_input(layer, x)))


@working()
def col2im(
    col: ArrayLike,
    input_shape: Sizes,
    filter_h: int,
    filter_w: int,
    stride: Sizes = 1,
    pad: Sizes = 0,
    *,
    dilation: Sizes = 1,
) -> Array:
    """The adjoint of `im2col`: fold `col` into (N, C, H, W), adding up where windows overlap."""
    shape = notation.parse_integers(input_shape, "input_shape", [4], 1, "(N, C, H, W)")
    col = real_array(col, "col")
    blank = np.broadcast_to(np.float32(0), shape)
    return sliding.fold(col, _window_layer(blank, (filter_h, filter_w), stride, pad, dilation))


def _window_layer(x: Array, size: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes) -> Layer:
    """Make a layer that is never run, and only places windows on `x`."""
    description = sliding.bare_window(Description("pool", size=size, stride=stride, pad=pad, dilation=dilation))
    return bind(Input(x, "nchw"), [description]).layers[0]


def _apply(kind: str, x: ArrayLike, rank: int | None, settings: dict[str, Any], **arguments: Any) -> Array:
    """Compute one layer's output, and compare it with the `check` keyword if there is one."""
    settings = with_arguments(settings, **arguments)
    if settings.keys().isdisjoint(("check", "rtol", "atol")):
        return one_layer_output(kind, x, rank, settings)
    __tracebackhide__ = True  # pytest leaves this frame out of its report.
    actual = settings.pop("check", None)
    rtol = settings.pop("rtol", None)
    atol = settings.pop("atol", None)
    out = one_layer_output(kind, x, rank, dict(settings))
    with working(settings.pop("threads", None)):
        require_match(Run(one_layer(kind, x, rank, **settings)), actual, rtol, atol)
    return out
