"""Faults in what is done with each window."""

from itertools import permutations

import numpy as np

from convcli.analysis.faults.fault import COMMON, LESS_COMMON, RARE, VERY_RARE, Fault, Faults
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep
from convcli.layers.weights import KERNEL_LAYOUTS, Turn, spelled

_TRUE_CONVOLUTION = "SciPy's convolve functions, MATLAB's conv2, ImageMagick's Convolve"
# By whether the rows and the columns are flipped.
_FLIPS = {
    (False, False): Fault("the kernel is not flipped (cross-correlation)", "--no-flip", "PyTorch, Keras, OpenCV, vips"),
    (True, True): Fault("the kernel is flipped: turned by 180 degrees (true convolution)", "--flip", _TRUE_CONVOLUTION),
    (True, False): Fault("the kernel is flipped top to bottom", "--flip-axis h", cost=LESS_COMMON),
    (False, True): Fault("the kernel is flipped left to right", "--flip-axis w", cost=LESS_COMMON),
}
_RARE_ORDERS = ("iohw", "ihwo", "hwoi", "whio", "oiwh")
_ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu(0.01)", "leaky_relu(0.1)", "leaky_relu(0.2)", "leaky_relu(0.3)", "elu", "selu"),
    *("sigmoid", "tanh", "gelu", "gelu(True)", "silu", "mish", "hard_sigmoid", "hard_silu", "softplus", "softmax"),
)


def orientation(step: ConvStep) -> Faults:
    turn, kernels = step.layer.turn, step.kernels
    for (rows, columns), fault in _FLIPS.items():
        change = Turn(flip_rows=rows != turn.flip_rows, flip_columns=columns != turn.flip_columns)
        if not np.array_equal(kernels, change.apply(kernels)):
            must_undo_axis = rows == columns and turn.flip_rows != turn.flip_columns
            yield fault._replace(flags=f"{fault.flags} --flip-axis none") if must_undo_axis else fault
    if not np.array_equal(kernels, kernels.swapaxes(2, 3)):
        flag = "--no-transpose-kernel" if turn.transpose else "--transpose-kernel"
        yield Fault("the kernel is transposed: rows and columns are swapped", flag, "column-major code", 1.1)
    if kernels.shape[:2] != (1, 1) or kernels.shape[2] != kernels.shape[3]:
        yield from (_flattened(*orders, RARE) for orders in permutations(KERNEL_LAYOUTS, 2))
        for order in _RARE_ORDERS:
            yield from (_flattened("oihw", order, VERY_RARE), _flattened(order, "oihw", VERY_RARE))


def _flattened(written: str, read: str, cost: float) -> Fault:
    words = f"the weights were flattened as {spelled(written)} but read as {spelled(read)}"
    return Fault(words, f"--reflatten {written}:{read}", "a reshape where a transpose was needed", cost)


def summing(step: ConvStep) -> Faults:
    channels, kernel = step.input.colours, step.layer.kernel
    if channels == 1 or kernel is None or kernel.ndim > 2:
        return
    if step.per_channel:
        yield Fault("the channels are summed into one", "--filters 1", "any CNN layer")
        yield Fault("the channels are summed in every output channel", f"--filters {channels}", "any CNN layer")
    elif step.groups == 1:
        flags = f"--filters {channels} --groups {channels}"
        yield Fault("the channels are filtered one by one, not summed", flags, "image tools, depthwise layers")


def pooling_mode(step: PoolStep) -> Faults:
    if step.layer.average:
        yield Fault("it takes each window's maximum, not the average", "--mode max", cost=RARE)
    else:
        yield Fault("it takes each window's average, not the maximum", "--mode avg", cost=RARE)


def bias(step: ConvStep) -> Faults:
    if step.biased:
        yield Fault("the bias is missing", "--no-use-bias")


def normalizing(step: ConvStep) -> Faults:
    if step.layer.normalize:
        yield Fault("the kernel is not normalised", "--no-normalize-kernel")
    elif step.layer.kernel is not None and abs(step.kernels[0].sum() - 1) > 1e-6:
        yield Fault("the kernel is normalised to sum to 1", "--normalize-kernel", "Pillow's ImageFilter.Kernel", 1.1)


def activation(step: ConvStep) -> Faults:
    current = step.layer.activation.name
    if current != LINEAR.name:
        yield Fault(f"the activation {current} is missing", "--activation linear")
    for name in _ACTIVATIONS:
        if name != current:
            words = f"{name} is added" if current == LINEAR.name else f"is {name}, not {current}"
            yield Fault(f"the activation {words}", f"--activation {name}", cost=COMMON if name == "relu" else VERY_RARE)
