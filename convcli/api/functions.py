"""Convolution, pooling and unfolding as plain functions. None of them changes its arguments."""

from numpy.typing import ArrayLike, DTypeLike

from convcli import forks, notation
from convcli.api.call import Call, batch
from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.engine.paths import ALGORITHMS
from convcli.engine.tiles import PLANAR
from convcli.errors import one_of
from convcli.layers import activations, unfolding
from convcli.layers.convolution import Conv
from convcli.layers.frames import real_array
from convcli.layers.numbers import result_type
from convcli.layers.pooling import Pool
from convcli.layers.step import Layer
from convcli.layers.weights import KERNEL_LAYOUTS, Turn
from convcli.notation import Sizes


@forks.held_off()
def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "nchw",
    kernel_layout: str | None = None,
    pad_mode: str = "zeros",
    pad_value: float | None = None,
    flip: bool = False,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    threads: int | None = None,
) -> Array:
    """Cross-correlate `x` with `w`, add the bias `b` and apply the activation.

    `x` has 2 to 4 axes, in `layout`; the result keeps that layout. A 2-D `w` filters each channel on its own.
    4-D weights are (FN, C, FH, FW); for nhwc input they may also be (FH, FW, C, FN), and `kernel_layout` says which
    where both fit. The other arguments are the flags of `convcli conv`.
    """
    if kernel_layout is None and notation.layout(layout) == "nchw":
        kernel_layout = "oihw"
    layer = Conv(
        real_array(w, "w"),
        None if b is None else real_array(b, "b"),
        notation.window(stride, pad, dilation, pad_mode, pad_value),
        groups=notation.count(groups, "groups"),
        kernel_layout=kernel_layout and one_of("kernel layout", kernel_layout, KERNEL_LAYOUTS),
        turn=Turn(flip_rows=flip, flip_columns=flip),
        use_bias=b is not None,
        activation=activations.activation(activation),
        dtype=result_type(dtype),
        algorithm=one_of("algorithm", algorithm, ALGORITHMS),
    )
    return _apply(layer, x, layout, threads)


@forks.held_off()
def max_pool2d(
    x: ArrayLike,
    size: Sizes = 2,
    *,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    layout: str = "nchw",
    ceil: bool = False,
    pad_mode: str = "zeros",
    pad_value: float | None = None,
    threads: int | None = None,
) -> Array:
    """The maximum of each window, in the type of `x`. The stride defaults to `size`, and padding never wins."""
    size = notation.pair(size, "size")
    window = notation.window(size if stride is None else stride, pad, dilation, pad_mode, pad_value, ceil)
    return _apply(Pool(size, window), x, layout, threads)


@forks.held_off()
def avg_pool2d(
    x: ArrayLike,
    size: Sizes = 2,
    *,
    stride: Sizes | None = None,
    pad: Sizes = 0,
    dilation: Sizes = 1,
    layout: str = "nchw",
    ceil: bool = False,
    count_pad: bool = False,
    threads: int | None = None,
) -> Array:
    """The average of each window. The stride defaults to `size`, and padding counts only with `count_pad`."""
    size = notation.pair(size, "size")
    window = notation.window(size if stride is None else stride, pad, dilation, ceil=ceil)
    return _apply(Pool(size, window, average=True, count_pad=count_pad), x, layout, threads)


@forks.held_off()
def im2col(
    x: ArrayLike, filter_h: int, filter_w: int, stride: Sizes = 1, pad: Sizes = 0, *, dilation: Sizes = 1
) -> Array:
    """Unfold (N, C, H, W) into a matrix with a row per output position (N, OH, OW) and a column per (C, FH, FW)."""
    size = notation.pair((filter_h, filter_w), "filter size")
    return unfolding.im2col(unfolding.padded(batch(x), size, notation.window(stride, pad, dilation)))


@forks.held_off()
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
    matrix, size = real_array(col, "col"), notation.pair((filter_h, filter_w), "filter size")
    shape = notation.whole_numbers(input_shape, "input_shape", [4], 1, "(N, C, H, W)")
    plan = unfolding.plan_for(matrix, shape, size, notation.window(stride, pad, dilation))
    return unfolding.col2im(matrix, shape, plan, "zeros", PLANAR)


def _apply(layer: Layer, x: ArrayLike, layout: str, threads: int | None) -> Array:
    with workers.using(None if threads is None else notation.count(threads, "threads")):
        return Call(layer, x, notation.layout(layout)).forward()
