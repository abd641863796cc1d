"""Convolution and pooling in plain loops. It shares no code with the package, and its arrays are (N, C, ...)."""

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
    def __init__(self, shape, size, stride=None, dilation=None, pad=None, mode="zeros", ceil=False):
        axes = range(len(size))
        self.size, self.stride, self.dilation = size, stride or [1] * len(size), dilation or [1] * len(size)
        pad = pad or [(0, 0)] * len(size)
        self.sources = [source_cells(shape[2 + a], pad[a], mode) for a in axes]
        self.outputs = [
            output_size(shape[2 + a], size[a], self.stride[a], self.dilation[a], pad[a], ceil) for a in axes
        ]

    def taps(self, position):
        """(tap, cell) for one window, where cell is None on constant padding. Taps past the padding are left out."""
        for tap in cells(*self.size):
            places = [position[a] * self.stride[a] + tap[a] * self.dilation[a] for a in range(len(tap))]
            if all(place < len(sources) for place, sources in zip(places, self.sources, strict=True)):
                cell = tuple(sources[place] for place, sources in zip(places, self.sources, strict=True))
                yield tap, None if min(cell) < 0 else cell


def conv(x, w, b=None, groups=1, value=0, **window):
    """Sums of Python numbers, so integers are exact at any size."""
    windows = Windows(x.shape, w.shape[2:], **window)
    out = np.zeros((len(x), len(w), *windows.outputs), object)
    for position in cells(*windows.outputs):
        taps = list(windows.taps(position))
        for n, f in cells(*out.shape[:2]):
            first = f // (len(w) // groups) * w.shape[1]
            total = 0 if b is None else b[f].item()
            for (tap, cell), c in itertools.product(taps, range(w.shape[1])):
                total += (value if cell is None else x[n, first + c][cell].item()) * w[f, c][tap].item()
            out[n, f][position] = total
    return np.array(out.tolist())


def stamps(x, w, groups, stride, dilation, pad, output_padding):
    """The shape of a transposed convolution's output, and each (input, weight, output) that meet in it."""
    axes, filters = range(x.ndim - 2), w.shape[1]
    lengths = [
        (x.shape[2 + a] - 1) * stride[a] - sum(pad[a]) + dilation[a] * (w.shape[2 + a] - 1) + 1 + output_padding[a]
        for a in axes
    ]
    meetings = []
    for position, tap in itertools.product(cells(*x.shape[2:]), cells(*w.shape[2:])):
        cell = [position[a] * stride[a] + tap[a] * dilation[a] - pad[a][0] for a in axes]
        if all(0 <= cell[a] < lengths[a] for a in axes):
            for n, c, f in cells(len(x), len(w), filters):
                meetings.append(((n, c, *position), (c, f, *tap), (n, c // (len(w) // groups) * filters + f, *cell)))
    return (len(x), groups * filters, *lengths), meetings


def conv_transpose(x, w, dout=None, **window):
    """The output and, for `dout`, dx and dW. `w` is (C, FN / groups, ...)."""
    shape, meetings = stamps(x, w, **window)
    out, dx, dw = np.zeros(shape), np.zeros(x.shape), np.zeros(w.shape)
    for cell, weight, target in meetings:
        out[target] += float(x[cell]) * w[weight]
        if dout is not None:
            dx[cell] += dout[target] * float(w[weight])
            dw[weight] += dout[target] * float(x[cell])
    return out, dx, dw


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
    for position in cells(*dout.shape[2:]):
        for (tap, cell), (n, f, c) in itertools.product(windows.taps(position), cells(*dout.shape[:2], w.shape[1])):
            channel, gradient = f // (len(w) // groups) * w.shape[1] + c, dout[n, f][position]
            dw[f, c][tap] += gradient * (value if cell is None else float(x[n, channel][cell]))
            if cell is not None:
                dx[n, channel][cell] += gradient * float(w[f, c][tap])
    return dx, dw, dout.sum((0, *range(2, dout.ndim)))


def pool(x, size, average=False, value=None, dout=None, **window):
    """The output and, for `dout`, dx. Constant padding takes part only if it has a `value`."""
    windows = Windows(x.shape, size, **window)
    out, dx = np.zeros((*x.shape[:2], *windows.outputs)), np.zeros(x.shape)
    for position in cells(*windows.outputs):
        members = [cell for _, cell in windows.taps(position) if cell is not None or value is not None]
        for n, c in cells(*x.shape[:2]):
            values = [value if cell is None else x[n, c][cell].item() for cell in members]
            out[n, c][position] = sum(values) / len(values) if average else max(values)
            chosen = members if average else [members[values.index(max(values))]]
            for cell in chosen:
                if dout is not None and cell is not None:
                    dx[n, c][cell] += dout[n, c][position] / len(chosen)
    return out, dx


def im2col(x, size, value=0, **window):
    windows = Windows(x.shape, size, **window)
    return np.array(
        [
            [value if cell is None else plane[cell] for plane in x[n] for _, cell in windows.taps(position)]
            for n, *position in cells(len(x), *windows.outputs)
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
