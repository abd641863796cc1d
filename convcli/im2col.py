"""Convolution as a matrix product. Read this file first.

im2col copies every window of the input into one row of a matrix, `col`. With each filter as one column of `col_W`:

    out = col @ col_W
    dW  = col.T @ dout
    dx  = col2im(dout @ col_W.T)

`x` is (N, C, ...) with any number of further axes, and already has its padding. `W` is (FN, C / groups, ...). Each
group of channels has a `col` and a `col_W` of its own, so the matrices come as a stack, and `.mT` transposes each.
"""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convcli.geometry import Shape, WindowGeometry


def conv_forward(x: np.ndarray, W: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    col = _split(im2col(x, geometry), groups)
    col_W = _split(as_columns(W), groups)
    out = col @ col_W
    return as_maps(_joined(out), len(x), geometry.outputs)


def conv_weights_gradient(x: np.ndarray, dout: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    col = _split(im2col(x, geometry), groups)
    dW = col.mT @ _split(as_rows(dout), groups)
    return _joined(dW).T.reshape(dout.shape[1], -1, *geometry.size)


def conv_input_gradient(dout: np.ndarray, W: np.ndarray, geometry: WindowGeometry, groups: int = 1) -> np.ndarray:
    """This is also the transposed convolution of `dout`."""
    col_W = _split(as_columns(W), groups)
    dcol = _split(as_rows(dout), groups) @ col_W.mT
    return col2im(_joined(dcol), geometry)


def im2col(x: np.ndarray, geometry: WindowGeometry) -> np.ndarray:
    """A row for each image and output position, and a column for each channel and cell of the window."""
    images, channels = x.shape[:2]
    # Copying a column at a time reads long runs of the input, so the matrix is made transposed.
    columns = np.moveaxis(windows(x, geometry), range(len(geometry) + 1), range(-len(geometry) - 1, 0))
    return columns.reshape(channels * geometry.taps, images * prod(geometry.outputs)).T


def col2im(col: np.ndarray, geometry: WindowGeometry) -> np.ndarray:
    """Add each cell of `col` to the input cell that im2col would have copied it from."""
    images, channels = len(col) // prod(geometry.outputs), col.shape[1] // geometry.taps
    x = np.zeros((images, channels, *geometry.lengths), col.dtype)
    targets = windows(x, geometry, writeable=True)
    values = col.reshape(targets.shape)
    # Windows overlap, so one addition may take only one cell of every window, or else every cell of one window.
    if geometry.taps <= prod(geometry.outputs):
        for cell in np.ndindex(geometry.size):
            targets[..., *cell] += values[..., *cell]
    else:
        for position in np.ndindex(geometry.outputs):
            targets[:, *position] += values[:, *position]
    return x


def windows(x: np.ndarray, geometry: WindowGeometry, writeable: bool = False) -> np.ndarray:
    """A view of `x` as (N, output positions..., C, window cells...). Nothing is copied."""
    spans = [axis.span for axis in geometry]
    everywhere = sliding_window_view(x, spans, tuple(range(2, x.ndim)), writeable=writeable)
    strides = [slice(None, None, axis.stride) for axis in geometry]
    dilations = [slice(None, None, axis.dilation) for axis in geometry]
    return np.moveaxis(everywhere[:, :, *strides, *dilations], 1, len(geometry) + 1)


def as_columns(W: np.ndarray) -> np.ndarray:
    """`col_W`: a column for each filter."""
    return W.reshape(len(W), -1).T


def as_rows(maps: np.ndarray) -> np.ndarray:
    """(N, C, ...) as a row for each image and position, and a column for each channel."""
    return np.moveaxis(maps, 1, -1).reshape(-1, maps.shape[1])


def as_maps(rows: np.ndarray, images: int, positions: Shape) -> np.ndarray:
    return np.moveaxis(rows.reshape(images, *positions, -1), -1, 1)


def _split(matrix: np.ndarray, groups: int) -> np.ndarray:
    """A stack of matrices, each with one group's columns."""
    return matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1)


def _joined(stack: np.ndarray) -> np.ndarray:
    return stack.swapaxes(0, 1).reshape(stack.shape[1], -1)
