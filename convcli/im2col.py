"""Convolution as a matrix product. Read this file first.

im2col ("image to columns") copies every window of the input into one row of a matrix, `col`. Each filter becomes one
column of a second matrix, `col_W`. The forward and backward passes are then three matrix products:

    out = col @ col_W
    dW  = col.T @ dout
    dx  = col2im(dout @ col_W.T)

`dout`, `dW` and `dx` are the gradients of the loss with respect to the output, the weights and the input.

The first half of this file is a plain 2-D version, in the names of docs/tutorial.md. It is here to be read, and the
tests check that convcli gives the same results. The second half is the general version that the engine runs.

    N       images in the batch
    C       input channels          H, W     height and width of the input
    FN      filters                 FH, FW   height and width of a filter
                                    OH, OW   height and width of the output
    stride  the step from one window to the next
    pad     how many zeros are added on each side of the input
"""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convcli.geometry import Shape, WindowGeometry

# The plain 2-D version. The input `x` is (N, C, H, W), and `weights` is (FN, C, FH, FW).


def output_size(input_size: int, filter_size: int, stride: int, pad: int) -> int:
    """Count the windows that fit along one axis: OH = (H + 2 * pad - FH) // stride + 1."""
    return (input_size + 2 * pad - filter_size) // stride + 1


def im2col_2d(x: np.ndarray, FH: int, FW: int, stride: int = 1, pad: int = 0) -> np.ndarray:
    """Copy each window of `x` into one row of `col`, which is (N * OH * OW, C * FH * FW)."""
    N, C, H, W = x.shape
    OH = output_size(H, FH, stride, pad)
    OW = output_size(W, FW, stride, pad)
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])

    col = np.empty((N, OH, OW, C, FH, FW), x.dtype)
    for oh in range(OH):
        for ow in range(OW):
            top = oh * stride
            left = ow * stride
            col[:, oh, ow] = padded[:, :, top : top + FH, left : left + FW]
    return col.reshape(N * OH * OW, C * FH * FW)


def col2im_2d(col: np.ndarray, input_shape: Shape, FH: int, FW: int, stride: int = 1, pad: int = 0) -> np.ndarray:
    """Add each row of `col` to the window that `im2col_2d` copies it from. The result is (N, C, H, W).

    This does not undo `im2col_2d`: a cell that lies in several windows gets a sum, with one term from each.
    """
    N, C, H, W = input_shape
    OH = output_size(H, FH, stride, pad)
    OW = output_size(W, FW, stride, pad)
    col = col.reshape(N, OH, OW, C, FH, FW)

    padded = np.zeros((N, C, H + 2 * pad, W + 2 * pad), col.dtype)
    for oh in range(OH):
        for ow in range(OW):
            top = oh * stride
            left = ow * stride
            padded[:, :, top : top + FH, left : left + FW] += col[:, oh, ow]
    return padded[:, :, pad : pad + H, pad : pad + W]


def conv_forward_2d(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, stride: int = 1, pad: int = 0) -> np.ndarray:
    """Convolve `x` with each filter, and add that filter's bias. The result is (N, FN, OH, OW)."""
    N, C, H, W = x.shape
    FN, C, FH, FW = weights.shape
    OH = output_size(H, FH, stride, pad)
    OW = output_size(W, FW, stride, pad)

    col = im2col_2d(x, FH, FW, stride, pad)  # (N * OH * OW, C * FH * FW)
    col_W = weights.reshape(FN, C * FH * FW).T  # (C * FH * FW, FN)
    out = col @ col_W + bias  # (N * OH * OW, FN)
    return out.reshape(N, OH, OW, FN).transpose(0, 3, 1, 2)


def conv_backward_2d(
    x: np.ndarray, weights: np.ndarray, dout: np.ndarray, stride: int = 1, pad: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return dx, dW and db, which have the shapes of `x`, `weights` and the bias. `dout` is (N, FN, OH, OW)."""
    FN, C, FH, FW = weights.shape
    col = im2col_2d(x, FH, FW, stride, pad)
    col_W = weights.reshape(FN, C * FH * FW).T
    dout = dout.transpose(0, 2, 3, 1).reshape(-1, FN)  # (N * OH * OW, FN), like col @ col_W

    db = dout.sum(axis=0)
    dW = (col.T @ dout).T.reshape(FN, C, FH, FW)
    dcol = dout @ col_W.T
    dx = col2im_2d(dcol, x.shape, FH, FW, stride, pad)
    return dx, dW, db


def max_pool_forward_2d(x: np.ndarray, FH: int, FW: int, stride: int) -> np.ndarray:
    """Take the maximum of each window, in each channel separately. The result is (N, C, OH, OW).

    There is no `pad` here, because a zero in the padding would win over negative inputs.
    """
    N, C, H, W = x.shape
    OH = output_size(H, FH, stride, pad=0)
    OW = output_size(W, FW, stride, pad=0)

    col = im2col_2d(x, FH, FW, stride).reshape(-1, FH * FW)  # a row for each window and channel
    out = col.max(axis=1)
    return out.reshape(N, OH, OW, C).transpose(0, 3, 1, 2)


def max_pool_backward_2d(x: np.ndarray, dout: np.ndarray, FH: int, FW: int, stride: int) -> np.ndarray:
    """Return dx. Each output's gradient goes to the cell that was its window's maximum, or the first one in a tie."""
    col = im2col_2d(x, FH, FW, stride).reshape(-1, FH * FW)
    argmax = col.argmax(axis=1)

    dcol = np.zeros(col.shape, dout.dtype)
    dcol[np.arange(len(col)), argmax] = dout.transpose(0, 2, 3, 1).ravel()
    return col2im_2d(dcol, x.shape, FH, FW, stride)


# The general version, which the engine runs on one tile of the input at a time. It differs in three ways:
#
# - The window has any number of axes. `x` is (N, C, ...), and `geometry` holds the sizes, strides and dilations.
# - `x` already has its padding, and the caller adds the bias.
# - The channels may be split into groups, so the weights `W` are (FN, C / groups, ...). Each group has its own `col`
#   and `col_W`. These matrices are stacked: `@` multiplies each pair, and `.mT` transposes each matrix.


def conv_forward(x: np.ndarray, W: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    """Compute `out = col @ col_W`, and return it as (N, FN, ...)."""
    col = _split_groups(im2col(x, geometry), groups)
    col_W = _split_groups(as_columns(W), groups)
    out = col @ col_W
    return as_maps(_join_groups(out), len(x), geometry.outputs)


def conv_weights_gradient(x: np.ndarray, dout: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    """Compute `dW = col.T @ dout`, and return it in the shape of the weights."""
    col = _split_groups(im2col(x, geometry), groups)
    dW = col.mT @ _split_groups(as_rows(dout), groups)
    return _join_groups(dW).T.reshape(dout.shape[1], -1, *geometry.size)


def conv_input_gradient(dout: np.ndarray, W: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    """Compute `dx = col2im(dout @ col_W.T)`. This is also the transposed convolution of `dout`."""
    col_W = _split_groups(as_columns(W), groups)
    dcol = _split_groups(as_rows(dout), groups) @ col_W.mT
    return col2im(_join_groups(dcol), geometry)


def im2col(x: np.ndarray, geometry: WindowGeometry) -> np.ndarray:
    """Return `col`: a row for each image and output position, and a column for each channel and cell of the window."""
    N, C = x.shape[:2]
    # Copying a column at a time reads long runs of the input, so the matrix is built transposed.
    row_axes = len(geometry) + 1
    col_T = np.moveaxis(windows(x, geometry), range(row_axes), range(-row_axes, 0))  # (C, cells..., N, positions...)
    return col_T.reshape(C * geometry.taps, N * prod(geometry.outputs)).T


def col2im(col: np.ndarray, geometry: WindowGeometry) -> np.ndarray:
    """Add each cell of `col` to the input cell that im2col would have copied it from."""
    N = len(col) // prod(geometry.outputs)
    C = col.shape[1] // geometry.taps
    x = np.zeros((N, C, *geometry.lengths), col.dtype)
    targets = windows(x, geometry, writeable=True)
    values = col.reshape(targets.shape)
    # Windows overlap, and one `+=` must not reach an input cell twice. So it takes either one cell of every window,
    # or every cell of one window, whichever makes the shorter loop.
    if geometry.taps <= prod(geometry.outputs):
        for cell in np.ndindex(geometry.size):
            targets[..., *cell] += values[..., *cell]
    else:
        for position in np.ndindex(geometry.outputs):
            targets[:, *position] += values[:, *position]
    return x


def windows(x: np.ndarray, geometry: WindowGeometry, writeable: bool = False) -> np.ndarray:
    """Return a view of `x` as (N, output positions..., C, window cells...). Nothing is copied."""
    spans = [axis.span for axis in geometry]
    all_windows = sliding_window_view(x, spans, tuple(range(2, x.ndim)), writeable=writeable)
    # The stride skips some of these windows, and the dilation skips some cells within each.
    strides = [slice(None, None, axis.stride) for axis in geometry]
    dilations = [slice(None, None, axis.dilation) for axis in geometry]
    return np.moveaxis(all_windows[:, :, *strides, *dilations], 1, len(geometry) + 1)


def as_columns(W: np.ndarray) -> np.ndarray:
    """Reshape the weights into `col_W`, which has a column for each filter."""
    return W.reshape(len(W), -1).T


def as_rows(maps: np.ndarray) -> np.ndarray:
    """Reshape (N, C, ...) into a matrix with a row for each image and position, and a column for each channel."""
    return np.moveaxis(maps, 1, -1).reshape(-1, maps.shape[1])


def as_maps(rows: np.ndarray, images: int, positions: Shape) -> np.ndarray:
    """Reshape a matrix back into feature maps, (N, C, ...). This undoes `as_rows`."""
    return np.moveaxis(rows.reshape(images, *positions, -1), -1, 1)


def _split_groups(matrix: np.ndarray, groups: int) -> np.ndarray:
    """Split a matrix into a stack of matrices, each with one group's columns."""
    return matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1)


def _join_groups(stack: np.ndarray) -> np.ndarray:
    """Put a stack of matrices side by side. This undoes `_split_groups`."""
    return stack.swapaxes(0, 1).reshape(stack.shape[1], -1)
