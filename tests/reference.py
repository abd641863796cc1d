"""Convolution and pooling in plain loops. It shares no code with the package, and its arrays are (N, C, H, W)."""

import itertools
import math

import numpy as np


def cells(*sizes):
    return itertools.product(*map(range, sizes))


def source_cells(size, pad, mode):
    """For each cell of a padded axis, the input cell that it shows, or -1 for a constant."""
    if mode == "zeros":
        return np.pad(np.arange(size), pad, constant_values=-1)
    return np.pad(np.arange(size), pad, mode)


def output_size(size, kernel, stride, dilation, pad, ceil=False):
    starts = (size + sum(pad) - dilation * (kernel - 1) - 1) / stride
    count = (math.ceil(starts) if ceil else math.floor(starts)) + 1
    return count - 1 if ceil and (count - 1) * stride >= size + pad[0] else count


class Windows:
    def __init__(self, shape, size, stride=(1, 1), dilation=(1, 1), pad=((0, 0), (0, 0)), mode="zeros", ceil=False):
        self.size, self.stride, self.dilation = size, stride, dilation
        self.sources = [source_cells(shape[2 + axis], pad[axis], mode) for axis in (0, 1)]
        self.outputs = [output_size(shape[2 + a], size[a], stride[a], dilation[a], pad[a], ceil) for a in (0, 1)]

    def taps(self, row, column):
        """(i, j, cell) for one window, where cell is None on constant padding. Taps past the padding are left out."""
        for i, j in cells(*self.size):
            y, x = row * self.stride[0] + i * self.dilation[0], column * self.stride[1] + j * self.dilation[1]
            if y < len(self.sources[0]) and x < len(self.sources[1]):
                cell = self.sources[0][y], self.sources[1][x]
                yield i, j, None if min(cell) < 0 else cell


def conv(x, w, b=None, groups=1, value=0, **window):
    """Sums of Python numbers, so integers are exact at any size."""
    windows = Windows(x.shape, w.shape[2:], **window)
    out = np.zeros((len(x), len(w), *windows.outputs), object)
    for n, f, row, column in cells(*out.shape):
        first = f // (len(w) // groups) * w.shape[1]
        total = 0 if b is None else b[f].item()
        for i, j, cell in windows.taps(row, column):
            for c in range(w.shape[1]):
                total += (value if cell is None else x[n, first + c][cell].item()) * w[f, c, i, j].item()
        out[n, f, row, column] = total
    return np.array(out.tolist())


def conv_by_taps(x, w, stride=(1, 1), pad=((0, 0), (0, 0)), mode="zeros"):
    """One filter per channel, looping over the kernel only: for inputs too large for `conv`."""
    x = np.pad(x, ((0, 0), (0, 0), *pad), "constant" if mode == "zeros" else mode)
    high, wide = x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
    with np.errstate(invalid="ignore"):
        out = sum(x[:, :, i : i + high, j : j + wide] * w[:, :, i, j, None] for i, j in cells(*w.shape[2:]))
    return out[:, :, :: stride[0], :: stride[1]]


def conv_gradients(x, w, dout, groups=1, value=0, **window):
    windows = Windows(x.shape, w.shape[2:], **window)
    dx, dw = np.zeros(x.shape), np.zeros(w.shape)
    for n, f, row, column in cells(*dout.shape):
        first = f // (len(w) // groups) * w.shape[1]
        for (i, j, cell), c in itertools.product(windows.taps(row, column), range(w.shape[1])):
            dw[f, c, i, j] += dout[n, f, row, column] * (value if cell is None else float(x[n, first + c][cell]))
            if cell is not None:
                dx[n, first + c][cell] += dout[n, f, row, column] * float(w[f, c, i, j])
    return dx, dw, dout.sum((0, 2, 3))


def pool(x, size, average=False, value=None, dout=None, **window):
    """The output and, for `dout`, dx. Constant padding takes part only if it has a `value`."""
    windows = Windows(x.shape, size, **window)
    out, dx = np.zeros((*x.shape[:2], *windows.outputs)), np.zeros(x.shape)
    for n, c, row, column in cells(*out.shape):
        members = [cell for _, _, cell in windows.taps(row, column) if cell is not None or value is not None]
        values = [value if cell is None else x[n, c][cell].item() for cell in members]
        out[n, c, row, column] = sum(values) / len(values) if average else max(values)
        chosen = members if average else [members[values.index(max(values))]]
        for cell in chosen:
            if dout is not None and cell is not None:
                dx[n, c][cell] += dout[n, c, row, column] / len(chosen)
    return out, dx


def im2col(x, size, value=0, **window):
    windows = Windows(x.shape, size, **window)
    return np.array(
        [
            [value if cell is None else plane[cell] for plane in x[n] for _, _, cell in windows.taps(row, column)]
            for n, row, column in cells(len(x), *windows.outputs)
        ]
    )


def numerical_gradient(loss, array, step=1e-6):
    """Central differences of `loss()`, which must read `array`."""
    gradient = np.zeros(array.shape)
    for index in cells(*array.shape):
        kept = array[index]
        array[index] = kept + step
        above = loss()
        array[index] = kept - step
        gradient[index] = (above - loss()) / (2 * step)
        array[index] = kept
    return gradient
