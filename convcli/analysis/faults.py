"""The ways in which another program's convolution may differ from ours, each with the flags that imitate it.

A family lists faults that exclude each other. To teach `--check` a new fault, add a row to a family, or a family to
`LAYER_FAMILIES` or `INPUT_FAMILIES`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from convcli import notation
from convcli.analysis.problem import Problem
from convcli.errors import MisfitError
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep
from convcli.layers.weights import spelled

COMMON, RARE = 1.0, 2.2


class Fault(NamedTuple):
    explanation: str
    flags: str
    tools: str = ""
    cost: float = COMMON
    """How surprising it is. The cheapest combination that fits is named first."""
    layers: tuple[int, ...] = ()
    """The layers that it changes, counted from 0; none if it concerns the input or output."""


Faults = Iterator[Fault]
AnyStep = ConvStep | PoolStep

_BORDERS = {
    "zeros": ("zeros", "PyTorch, Keras, scipy.signal"),
    "edge": ("copies of the edge", "vips, ImageMagick, PyTorch's replicate, scipy.ndimage's nearest"),
    "symmetric": ("a mirror image that repeats the edge", "scipy.ndimage, OpenCV's BORDER_REFLECT"),
    "reflect": ("a mirror image that skips the edge", "OpenCV, PyTorch's reflect, scipy.ndimage's mirror"),
    "wrap": ("the opposite side", "FFT convolution without padding, PyTorch's circular"),
}
_PADDINGS = {
    "valid": ("there is no padding", "PyTorch's and Keras's default"),
    "same": ("it is padded to the same size, with any odd cell at the bottom and right", "Keras, PyTorch's same"),
    "same-lower": (
        "it is padded to the same size, with any odd cell at the top and left",
        "OpenCV, scipy.ndimage.correlate, vips",
    ),
    "full": ("it is fully padded, so every overlap gives an output", "scipy.signal's and MATLAB's default"),
}
_ACTIVATIONS = [
    "relu",
    "relu6",
    "sigmoid",
    "tanh",
    "leaky_relu(0.01)",
    "leaky_relu(0.1)",
    "leaky_relu",
    "leaky_relu(0.3)",
]
_ACTIVATIONS += ["elu", "selu", "gelu", "silu", "mish", "hard_sigmoid", "hard_silu", "softplus", "softsign", "softmax"]


def orientation(step: AnyStep) -> Faults:
    if not isinstance(step, ConvStep):
        return
    turn, kernels = step.layer.turn, step.kernels
    mirrors = {
        "turned by 180 degrees (true convolution)": (True, True, COMMON),
        "flipped top to bottom": (True, False, 1.3),
        "flipped left to right": (False, True, 1.3),
    }
    for words, (rows, columns, cost) in mirrors.items():
        if not np.array_equal(kernels, kernels[:, :, :: -1 if rows else 1, :: -1 if columns else 1]):
            wanted = (turn.flip_rows != rows, turn.flip_columns != columns)
            flags = {(1, 1): "--flip", (0, 0): "--no-flip", (1, 0): "--flip-axis h", (0, 1): "--flip-axis w"}[wanted]
            if turn.flip_rows != turn.flip_columns and wanted[0] == wanted[1]:
                flags += " --flip-axis none"
            if not any(wanted):
                yield Fault(
                    "the kernel is not flipped (cross-correlation)", flags, "PyTorch, Keras, OpenCV, vips", cost
                )
            else:
                tools = "SciPy's convolve functions, MATLAB's conv2, ImageMagick's Convolve" if rows and columns else ""
                yield Fault(f"the kernel is {words}", flags, tools, cost)
    if not np.array_equal(kernels, kernels.swapaxes(2, 3)):
        flag = "--no-transpose-kernel" if turn.transpose else "--transpose-kernel"
        yield Fault(
            "the kernel is transposed: rows and columns are swapped", flag, "column-major code, [x][y] indexing", 1.1
        )
    if kernels.shape[0] * kernels.shape[1] > 1 or kernels.shape[2] != kernels.shape[3]:
        yield from _flattenings(step)


def _flattenings(step: ConvStep) -> Faults:
    usual, others = ["oihw", "hwio", "ohwi"], ["iohw", "ihwo", "hwoi", "whio", "oiwh"]
    pairs = [(a, b) for a in usual for b in usual if a != b] + [
        each for b in others for each in (("oihw", b), (b, "oihw"))
    ]
    for written, read in pairs:
        words = f"the weights were flattened as {spelled(written)} but read as {spelled(read)}"
        tools = "a reshape where a transpose was needed, as between Keras and PyTorch"
        yield Fault(words, f"--reflatten {written}:{read}", tools, 1.9 if read in usual and written in usual else 2.9)


def padding(step: AnyStep) -> Faults:
    top, bottom, left, right = step.plan.pad
    rows, columns = (axis.span - 1 for axis in step.plan)
    seen = {step.plan.pad}
    options = [(name, *notes, COMMON) for name, notes in _PADDINGS.items()]
    for name in dict.fromkeys(
        [f"{rows // 2},{columns // 2}", f"{(rows + 1) // 2},{(columns + 1) // 2}", "1", "2", "3", "4"]
    ):
        options.append((name, f"the padding is {name} on both sides", "PyTorch's numeric padding", 1.1))
    for high, wide in dict.fromkeys([(top + bottom, left + right), (rows, columns), (1, 1)]):
        options.append((f"{high},0,{wide},0", "all the padding is at the top and left", "causal filters", 1.3))
        options.append(
            (f"0,{high},0,{wide}", "all the padding is at the bottom and right", "loops that start at the pixel", 1.3)
        )
    options.append(
        (
            f"{left},{right},{top},{bottom}",
            "the paddings of height and width are swapped",
            "PyTorch's F.pad order",
            RARE,
        )
    )
    for name, words, tools, cost in options:
        with suppress(MisfitError):
            pad = step.layer.window._replace(pad=notation.padding(name)).bind(step.input.shape[2:], step.plan.size).pad
            if pad not in seen:
                seen.add(pad)
                if name == "same" and pad[0] == pad[1] and pad[2] == pad[3]:  # No cell is odd, so all tools agree.
                    words, tools = "it is padded to keep the size", "image tools, and same in Keras and PyTorch"
                yield Fault(words, f"--pad {name}", tools, cost)


def sliding(step: AnyStep) -> Faults:
    window = step.layer.window
    if window.stride != (1, 1):
        yield Fault("the stride is 1", "--stride 1", "ONNX's default for pooling, the textbook's Pooling", RARE)
    for name, (down, across) in (("stride", window.stride), ("dilation", window.dilation)):
        if down != across:
            yield Fault(f"the {name}s of height and width are swapped", f"--{name} {across},{down}", "", RARE)
    if window.dilation != (1, 1):
        yield Fault("the dilation is ignored", "--dilation 1", "", RARE)


def rounding(step: AnyStep) -> Faults:
    if isinstance(step, PoolStep) and step.layer.window.ceil:
        yield Fault("the output size is rounded down, not up", "--no-ceil", "Keras, PyTorch's default")
    elif isinstance(step, PoolStep):
        yield Fault("the output size is rounded up (ceil), not down", "--ceil", "Caffe, PyTorch's ceil_mode")


def summing(step: AnyStep) -> Faults:
    channels = step.input.colours
    if not isinstance(step, ConvStep) or channels == 1 or step.layer.kernel is None or step.layer.kernel.ndim > 2:
        return
    if step.per_channel:
        yield Fault("the channels are summed into one", "--filters 1", "any CNN layer")
        yield Fault("the channels are summed in every output channel", f"--filters {channels}", "any CNN layer", 1.1)
    elif step.groups == 1:
        flags = f"--filters {channels} --groups {channels}"
        yield Fault("the channels are filtered one by one, not summed", flags, "image tools, depthwise layers")


def border(step: AnyStep) -> Faults:
    current = step.layer.window.border
    for mode, (words, tools) in _BORDERS.items():
        if mode != current.mode and current.value is None:
            yield Fault(f"the padding holds {words}", f"--pad-mode {mode}", tools, 1.2 if mode == "wrap" else COMMON)
    is_max_pool = isinstance(step, PoolStep) and not step.layer.average
    if current.value or (is_max_pool and current == ("zeros", None)):
        yield Fault(
            "the padding holds zeros" + (", which beat negative values" if is_max_pool else ""),
            "--pad-value 0",
            "the textbook's Pooling, ZeroPadding2D before a pool" if is_max_pool else "",
        )
    if isinstance(step, PoolStep) and step.layer.average:
        if step.padding_counts:
            yield Fault("the padding does not count in the average", "--no-count-pad", "Keras, ONNX")
        else:
            yield Fault("the padding counts in the average", "--count-pad", "PyTorch's default")


def bias(step: AnyStep) -> Faults:
    if isinstance(step, ConvStep) and step.biased:
        yield Fault("the bias is missing", "--no-use-bias")


def normalizing(step: AnyStep) -> Faults:
    if isinstance(step, PoolStep):
        other, words = (
            ("max", "maximum, not the average") if step.layer.average else ("avg", "average, not the maximum")
        )
        yield Fault(f"it takes each window's {words}", f"--mode {other}", "", RARE)
    elif step.layer.normalize:
        yield Fault("the kernel is not normalised", "--no-normalize-kernel")
    elif step.layer.kernel is not None and abs(step.kernels[0].sum() - 1) > 1e-6:
        yield Fault(
            "the kernel is normalised to sum to 1",
            "--normalize-kernel",
            "Pillow's ImageFilter.Kernel, box filters",
            1.2,
        )


def activation(step: AnyStep) -> Faults:
    if not isinstance(step, ConvStep):
        return
    current = step.layer.activation.name
    if current != LINEAR.name:
        yield Fault(f"the activation {current} is missing", "--activation linear")
    for name in _ACTIVATIONS:
        if name != current:
            words = (
                f"the activation {name} is added"
                if current == LINEAR.name
                else f"the activation is {name}, not {current}"
            )
            yield Fault(words, f"--activation {name}", "", COMMON if name == "relu" else 2.7)


def output_order(problem: Problem) -> Faults:
    if problem.chain.output.shape[1] > 1:
        other, words, tools = (
            ("nhwc", "last", "Keras, OpenCV")
            if problem.output_frame.layout == "nchw"
            else ("nchw", "first", "PyTorch, ONNX")
        )
        yield Fault(
            f"the output has its axes in another order: channels {words} ({other})",
            f"--output-layout {other}",
            tools,
            0.9,
        )


def colour_order(problem: Problem) -> Faults:
    if problem.chain.input.colours > 1:
        yield Fault(
            "the channels are in reverse order (BGR, not RGB)",
            "--no-bgr" if problem.reading.bgr else "--bgr",
            "OpenCV's imread, Caffe",
        )


def input_scale(problem: Problem) -> Faults:
    if problem.reading.scaling is None:
        yield Fault("the input is divided by 255", "--scale 1/255", "torchvision's ToTensor, Keras's Rescaling", 1.4)
    else:
        yield Fault("the input is not scaled", "--scale 1 --mean 0 --std 1", "", 1.4)


def pixel_range() -> Faults:
    yield Fault("the values are clamped to the pixel range", "--range clip", "OpenCV, Pillow, ImageMagick, vips")
    yield Fault("the pixels are absolute values", "--range abs", "OpenCV's convertScaleAbs", 1.2)
    yield Fault(
        "the result's own range is stretched over the pixel range", "--range stretch", "matplotlib, cv2.normalize", 1.2
    )


LAYER_FAMILIES: list[Callable[[AnyStep], Faults]] = [
    *(orientation, padding, sliding, rounding, summing),
    *(border, bias, normalizing, activation),
]
INPUT_FAMILIES: list[Callable[[Problem], Faults]] = [colour_order, input_scale]
# The families that can change the output's shape, so that most of their faults are ruled out without any arithmetic.
SHAPING = {padding, sliding, rounding, summing}
