"""Faults in where the windows lie and what their padding holds."""

from contextlib import suppress

from convcli import notation
from convcli.analysis.faults.fault import LESS_COMMON, RARE, Fault, Faults
from convcli.errors import MisfitError
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step

_SAME = "it is padded to keep the size"
_BORDERS = {
    "zeros": ("zeros", "PyTorch, Keras, scipy.signal"),
    "edge": ("copies of the edge", "vips, ImageMagick, PyTorch's replicate, scipy.ndimage's nearest"),
    "symmetric": ("a mirror image that repeats the edge", "scipy.ndimage, OpenCV's BORDER_REFLECT"),
    "reflect": ("a mirror image that skips the edge", "OpenCV, PyTorch's reflect, scipy.ndimage's mirror"),
    "wrap": ("the opposite side", "FFT convolution without padding, PyTorch's circular"),
}


def padding(step: Step) -> Faults:
    """Each other padding once, under its first description."""
    seen = {step.plan.pad}
    for fault in _paddings(step):
        with suppress(MisfitError):
            if (pad := _sides(step, fault.flags.removeprefix("--pad "))) not in seen:
                seen.add(pad)
                yield fault


def _paddings(step: Step) -> Faults:
    top, bottom, left, right = step.plan.pad
    high, wide = (axis.span - 1 for axis in step.plan)
    yield Fault("there is no padding", "--pad valid", "PyTorch's and Keras's default")
    if _sides(step, "same") == _sides(step, "same-lower"):
        yield Fault(_SAME, "--pad same", "image tools, and same in Keras and PyTorch")
    yield Fault(f"{_SAME}, with the odd cell at the bottom and right", "--pad same", "Keras, PyTorch's same")
    yield Fault(f"{_SAME}, with the odd cell at the top and left", "--pad same-lower", "OpenCV, scipy.ndimage, vips")
    for both in ("1", "2", "3", "4", f"{high // 2},{wide // 2}", f"{(high + 1) // 2},{(wide + 1) // 2}"):
        if both != str(high) or high != wide:
            yield Fault(f"the padding is {both} on both sides", f"--pad {both}", "PyTorch's numeric padding", 1.1)
    yield Fault("it is fully padded, so every overlap gives an output", "--pad full", "scipy.signal, MATLAB's conv2")
    for down, across in ((top + bottom, left + right), (high, wide), (1, 1)):
        yield Fault("all the padding is at the top and left", f"--pad {down},0,{across},0", cost=LESS_COMMON)
        yield Fault("all the padding is at the bottom and right", f"--pad 0,{down},0,{across}", cost=LESS_COMMON)
    swapped = f"--pad {left},{right},{top},{bottom}"
    yield Fault("the paddings of height and width are swapped", swapped, "PyTorch's F.pad order", RARE)


def _sides(step: Step, pad: str) -> tuple[int, int, int, int]:
    return step.layer.window._replace(pad=notation.padding(pad)).bind(step.input.shape[2:], step.plan.size).pad


def sliding(step: Step) -> Faults:
    window = step.layer.window
    if window.stride != (1, 1):
        yield Fault("the stride is 1", "--stride 1", "ONNX's default for pooling, the textbook's Pooling", RARE)
    elif isinstance(step, PoolStep):
        yield Fault("the stride is the window's size", "--stride {},{}".format(*step.plan.size), "Keras, PyTorch", RARE)
    else:
        yield Fault("the stride is 2", "--stride 2", cost=RARE)
    if window.dilation != (1, 1):
        yield Fault("the dilation is ignored", "--dilation 1", cost=RARE)
    for name, (down, across) in (("stride", window.stride), ("dilation", window.dilation)):
        if down != across:
            yield Fault(f"the {name}s of height and width are swapped", f"--{name} {across},{down}", cost=RARE)


def rounding(step: PoolStep) -> Faults:
    if step.layer.window.ceil:
        yield Fault("the output size is rounded down (floor), not up", "--no-ceil", "Keras, PyTorch's default")
    else:
        yield Fault("the output size is rounded up (ceil), not down", "--ceil", "Caffe, PyTorch's ceil_mode")


def border(step: Step) -> Faults:
    mode, value = step.layer.window.border
    if value is None:  # A pad value rules out the other modes.
        for other, (words, tools) in _BORDERS.items():
            if other != mode:
                yield Fault(f"the padding holds {words}", f"--pad-mode {other}", tools)
    elif value:
        yield Fault("the padding holds zeros", "--pad-value 0")


def counting(step: PoolStep) -> Faults:
    if step.layer.average and step.padding_counts:
        yield Fault("the padding does not count in the average", "--no-count-pad", "Keras, ONNX")
    elif step.layer.average:
        yield Fault("the padding counts in the average", "--count-pad", "PyTorch's default")
    elif not step.padding_counts:
        tools = "the textbook's Pooling, ZeroPadding2D before a pool"
        yield Fault("the padding holds zeros, which beat negative values", "--pad-value 0", tools)
