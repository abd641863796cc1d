"""Changes that are only other settings: for the input, the windows, the kernel or what follows the sums."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import permutations
from math import log, sqrt

import numpy as np

from convcli import notation
from convcli.check.change import COMMON, LESS_COMMON, RARE, VERY_RARE, Change
from convcli.check.comparison import Comparison
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.conv import kernels_of
from convcli.layers.kernels import named
from convcli.layers.layer import Layer
from convcli.layers.norm import epsilon_of
from convcli.layers.sliding import place_windows
from convcli.layers.weights import flipped, flipped_axes, spelled
from convcli.layout import window_letters
from convcli.notation import Sizes, commas

ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu(0.01)", "leaky_relu(0.1)", "leaky_relu(0.2)", "leaky_relu(0.3)", "elu", "selu"),
    *("sigmoid", "tanh", "gelu", "gelu(True)", "silu", "mish", "hard_sigmoid", "hard_silu", "softplus", "softmax"),
)
_PAD_MODES = {
    "zeros": ("zeros", "PyTorch, Keras, scipy.signal"),
    "edge": ("copies of the edge", "vips, ImageMagick, PyTorch's replicate, scipy.ndimage's nearest"),
    "symmetric": ("a mirror image that repeats the edge", "scipy.ndimage, OpenCV's BORDER_REFLECT"),
    "reflect": ("a mirror image that skips the edge", "OpenCV, PyTorch's reflect, scipy.ndimage's mirror"),
    "wrap": ("cells from the opposite side of the input", "FFT convolution without padding, PyTorch's circular"),
}
_FLIP_DIRECTIONS = {"d": "front to back", "h": "top to bottom", "w": "left to right"}
_SMALL_GAUSSIAN_RADII = range(16)


# How the input is read and a picture is made.


def colour_order(comparison: Comparison) -> Iterator[Change]:
    if comparison.network.infos[0].data_channels > 1:
        explanation = "the channels are in reverse order (BGR, not RGB)"
        yield Change(explanation, {"bgr": not comparison.network.input.bgr}, "OpenCV's imread, Caffe")


def input_scale(comparison: Comparison) -> Iterator[Change]:
    if comparison.network.input.scaling is None:
        tools = "torchvision's ToTensor, Keras's Rescaling"
        yield Change("the input is divided by 255", {"scale": Fraction(1, 255)}, tools, LESS_COMMON)
    else:
        yield Change("the input is not scaled", {"scale": 1, "mean": 0, "std": 1}, cost=LESS_COMMON)


def pixel_range(comparison: Comparison) -> Iterator[Change]:
    if comparison.is_picture:
        tools = "OpenCV, Pillow, ImageMagick, vips"
        yield Change("the values are clamped to the pixel range", {"range": "clip"}, tools)
        yield Change("the pixels are absolute values", {"range": "abs"}, "OpenCV's convertScaleAbs", LESS_COMMON)
        tools = "matplotlib, cv2.normalize"
        yield Change("the result is stretched over the pixel range", {"range": "stretch"}, tools, cost=1.1)


# Where the windows lie, and what their padding holds.


def padding_size(layer: Layer) -> Iterator[Change]:
    """Each other amount of padding. One that has several descriptions gets only the first."""
    seen = {layer.geometry.pad}
    for change in _usual_paddings(layer):
        pad = _resolved_pad(layer, change.settings["pad"])
        if pad is None or pad in seen:
            continue
        seen.add(pad)
        if layer.description.transposed and change.settings["pad"] in ("same-lower", "full", "causal"):
            # The tools that pad in these ways have no transposed layers. An output padding is the likelier cause.
            change = change._replace(tools="", cost=LESS_COMMON)
        yield change


def _usual_paddings(layer: Layer) -> Iterator[Change]:
    geometry = layer.geometry
    start, end = ("top and left", "bottom and right") if len(geometry) == 2 else ("start", "end")
    if layer.description.transposed:
        for step, when in ((1, "late"), (-1, "early")):
            pad = tuple(side for axis in geometry for side in (axis.before + step, axis.after - step))
            yield Change(f"the output is cropped one cell too {when}", {"pad": pad}, cost=1.1)
    yield Change("there is no padding", {"pad": "valid"}, "PyTorch's and Keras's default")

    same = "the input is padded to keep its size"
    if _resolved_pad(layer, "same") == _resolved_pad(layer, "same-lower"):
        yield Change(same, {"pad": "same"}, "image tools, and same in Keras and PyTorch")
    yield Change(f"{same}, with the extra cell at the {end}", {"pad": "same"}, "Keras, PyTorch's same")
    yield Change(f"{same}, with the extra cell at the {start}", {"pad": "same-lower"}, "OpenCV, scipy.ndimage, vips")

    same_totals = [axis.span - 1 for axis in geometry]
    half_down = tuple(total // 2 for total in same_totals)
    half_up = tuple((total + 1) // 2 for total in same_totals)
    for pad in ((1,), (2,), (3,), (4,), half_down, half_up):
        if _resolved_pad(layer, pad) != _resolved_pad(layer, "full"):
            explanation = f"the padding is {commas(pad)} on both sides"
            yield Change(explanation, {"pad": pad}, "PyTorch's numeric padding", cost=1.1)
    explanation = "the input is fully padded, so every position where the kernel touches it gives an output"
    yield Change(explanation, {"pad": "full"}, "scipy.signal, MATLAB's conv2")
    if len(geometry) == 1 or layer.input.is_row:
        yield Change(
            "the padding is causal: all of it is at the start", {"pad": "causal"}, "Keras's causal, an FIR filter"
        )

    present_totals = [axis.before + axis.after for axis in geometry]
    for totals in (present_totals, same_totals, [1] * len(geometry)):
        all_before = tuple(side for total in totals for side in (total, 0))
        all_after = tuple(side for total in totals for side in (0, total))
        yield Change(f"all the padding is at the {start}", {"pad": all_before}, cost=LESS_COMMON)
        yield Change(f"all the padding is at the {end}", {"pad": all_after}, cost=LESS_COMMON)
    swapped = tuple(side for axis in reversed(geometry) for side in (axis.before, axis.after))
    yield Change(f"the paddings of {_outer_axes(layer)} are swapped", {"pad": swapped}, "PyTorch's F.pad order", RARE)


def _resolved_pad(layer: Layer, pad: Sizes) -> Shape | None:
    """The cells that this `pad` setting would add on each side, or None if the layer cannot have it."""
    with suppress(ConvError):
        return place_windows(layer.description.replace(pad=pad), layer.input, layer.geometry.size).pad
    return None


def _outer_axes(layer: Layer) -> str:
    """Name the first and the last axis of the window."""
    return "depth and width" if len(layer.geometry) == 3 else "height and width"


def stride_and_dilation(layer: Layer) -> Iterator[Change]:
    strides = tuple(axis.stride for axis in layer.geometry)
    dilations = tuple(axis.dilation for axis in layer.geometry)
    if max(strides) > 1:
        yield Change("the stride is 1", {"stride": 1}, "ONNX's default for pooling, the textbook's Pooling", RARE)
    elif layer.reduction.is_pooling:
        yield Change("the stride is the window's size", {"stride": layer.geometry.size}, "Keras, PyTorch", RARE)
    else:
        yield Change("the stride is 2", {"stride": 2}, cost=RARE)
    if max(dilations) > 1:
        yield Change("the dilation is ignored", {"dilation": 1}, cost=RARE)
    for name, values in (("stride", strides), ("dilation", dilations)):
        swapped = tuple(reversed(values))
        if swapped != values:
            yield Change(f"the {name}s of {_outer_axes(layer)} are swapped", {name: swapped}, cost=RARE)
    if layer.description.transposed:
        yield from _output_paddings(layer, strides)


def _output_paddings(layer: Layer, strides: Shape) -> Iterator[Change]:
    """Each other output padding that is the same along every axis that has room for it."""
    present = notation.per_axis(layer.description.output_padding, "output padding", len(strides), least=0)
    largest = max(strides) - 1
    for cells in sorted({0, min(1, largest), min(2, largest), largest}):
        per_axis = tuple(min(cells, stride - 1) for stride in strides)
        if per_axis != present:
            explanation = f"the output padding is {notation.one_or_each(per_axis)}"
            settings = {"output_padding": per_axis if len(set(per_axis)) > 1 else cells}
            yield Change(explanation, settings, "PyTorch's and Keras's output_padding")


def ceil_mode(layer: Layer) -> Iterator[Change]:
    if layer.description.ceil:
        yield Change("the output size is rounded down (floor), not up", {"ceil": False}, "Keras, PyTorch's default")
    else:
        yield Change("the output size is rounded up (ceil), not down", {"ceil": True}, "Caffe, PyTorch's ceil_mode")


def padding_mode(layer: Layer) -> Iterator[Change]:
    if layer.padding.value is None:  # A pad value rules out the other modes.
        for mode, (contents, tools) in _PAD_MODES.items():
            if mode != layer.padding.mode:
                yield Change(f"the padding holds {contents}", {"pad_mode": mode}, tools)
    elif layer.padding.value:
        yield Change("the padding holds zeros", {"pad_value": 0})


def padding_in_pooling(layer: Layer) -> Iterator[Change]:
    if layer.reduction.is_average and layer.padding.counts:
        yield Change("the padding does not count in the average", {"count_pad": False}, "Keras, ONNX")
    elif layer.reduction.is_average:
        yield Change("the padding counts in the average", {"count_pad": True}, "PyTorch's default")
    elif not layer.padding.counts:
        tools = "the textbook's Pooling, ZeroPadding2D before a pool"
        effect = "are larger than the negative values" if layer.reduction.operation == "max" else "count in the median"
        yield Change(f"the padding holds zeros, which {effect}", {"pad_value": 0}, tools)


# The kernel.


def kernel_orientation(layer: Layer) -> Iterator[Change]:
    """Each flip or transposition that gives a new kernel."""
    description, kernels = layer.description, kernels_of(layer)
    letters = window_letters(len(layer.geometry))
    no_single_axis = {} if description.flip_axis == "none" else {"flip_axis": "none"}
    by_flipped_axes = {
        "": Change(
            "the kernel is not flipped (cross-correlation)",
            {"flip": False} | no_single_axis,
            "PyTorch, Keras, OpenCV, vips",
        ),
        letters: Change(
            "the kernel is flipped: turned by 180 degrees (true convolution)",
            {"flip": True} | no_single_axis,
            "SciPy's convolve functions, MATLAB's conv2, ImageMagick's Convolve",
        ),
    }
    if len(letters) > 1:
        for letter in letters:
            explanation = f"the kernel is flipped {_FLIP_DIRECTIONS[letter]}"
            by_flipped_axes[letter] = Change(explanation, {"flip_axis": letter}, cost=LESS_COMMON)

    already_flipped = set(flipped_axes(description, len(letters)))
    seen = [kernels]
    for axes, change in by_flipped_axes.items():
        candidate = flipped(kernels, set(axes) ^ already_flipped)
        if not any(np.array_equal(candidate, earlier) for earlier in seen):
            seen.append(candidate)
            yield change
    if len(letters) > 1 and not np.array_equal(kernels, kernels.swapaxes(-1, -2)):
        explanation = "the kernel is transposed: rows and columns are swapped"
        yield Change(explanation, {"transpose_kernel": not description.transpose_kernel}, "column-major code", cost=1.1)


def weight_order(layer: Layer) -> Iterator[Change]:
    """The weights were saved with their axes in one order, and loaded in another."""
    if kernels_of(layer).shape[:2] == (1, 1) and len(set(layer.geometry.size)) < 2:
        return
    window = window_letters(len(layer.geometry))
    reversed_window = window[::-1]
    usual = list(dict.fromkeys([f"oi{window}", f"{window}io", f"o{window}i"]))
    rare = [f"io{window}", f"i{window}o", f"{window}oi", f"{reversed_window}io", f"oi{reversed_window}"]
    for written, read in permutations(usual, 2):
        yield _reflattened(written, read, RARE)
    for order in dict.fromkeys(rare):
        if order not in usual:
            yield _reflattened(usual[0], order, VERY_RARE)
            yield _reflattened(order, usual[0], VERY_RARE)


def _reflattened(written: str, read: str, cost: float) -> Change:
    explanation = f"the weights were flattened as {spelled(written)} but read as {spelled(read)}"
    return Change(explanation, {"reflatten": f"{written}:{read}"}, "a reshape where a transpose was needed", cost)


def channel_summing(layer: Layer) -> Iterator[Change]:
    """A kernel without channel axes may filter each channel on its own, or sum over them."""
    is_per_channel, kernel = layer.parameters.is_per_channel, layer.description.kernel
    channels = layer.output.data_channels if is_per_channel else layer.input.shape[1]
    if channels == 1 or kernel is None or np.ndim(kernel) > len(layer.geometry):
        return
    if is_per_channel:
        yield Change("the channels are summed into one", {"filters": 1}, "any CNN layer")
        yield Change("the channels are summed in every output channel", {"filters": channels}, "any CNN layer")
    elif layer.parameters.groups == 1:
        settings = {"filters": channels, "groups": channels}
        yield Change("the channels are filtered one by one, not summed", settings, "image tools, depthwise layers")


def kernel_normalization(layer: Layer) -> Iterator[Change]:
    if layer.description.normalize_kernel:
        yield Change("the kernel is not normalized", {"normalize_kernel": False})
        return
    is_image_filter = layer.description.kernel is not None and layer.reduction.length <= 4 * layer.geometry.taps
    if is_image_filter and abs(kernels_of(layer)[0].sum() - 1) > 1e-6:
        tools = "Pillow's ImageFilter.Kernel"
        yield Change("the kernel is normalized to sum to 1", {"normalize_kernel": True}, tools, cost=1.1)


def gaussian_size(layer: Layer) -> Iterator[Change]:
    """The same Gaussian in a smaller window. Tools cut it off at different multiples of sigma."""
    sigma = _gaussian_sigma(layer)
    if sigma is None:
        return
    usual_radii = {int(sigmas * sigma + extra) for sigmas in (1, 1.5, 2, 2.5, 3, 3.5) for extra in (0, 0.5, 1)}
    for radius in sorted(usual_radii.union(_SMALL_GAUSSIAN_RADII)):
        if 0 < radius < layer.geometry.size[0] // 2:
            side = 2 * radius + 1
            explanation = f"the Gaussian is cut to a smaller window, {side}x{side}"
            settings = {"kernel": f"gaussian({sigma:g}, {side})"}
            yield Change(explanation, settings, "OpenCV's ksize, vips gaussblur", cost=1.2)


def _gaussian_sigma(layer: Layer) -> float | None:
    """The sigma of a layer that is a Gaussian blur of at least 5x5, or None for any other layer."""
    if not layer.parameters.is_per_channel or len(layer.geometry) != 2:
        return None
    height, width = layer.geometry.size
    if height != width or width < 5 or width % 2 == 0:
        return None
    kernel = kernels_of(layer)[0, 0]
    middle = width // 2
    centre, beside = kernel[middle, middle], kernel[middle, middle + 1]
    if not 0 < beside < centre:
        return None
    sigma = float(f"{sqrt(0.5 / log(centre / beside)):.7g}")
    gaussian = np.asarray(named(f"gaussian({sigma}, {width})"))
    return sigma if np.allclose(gaussian, kernel, rtol=1e-4) else None


# What is done with each window's values.


def pooling_mode(layer: Layer) -> Iterator[Change]:
    present = layer.reduction.noun
    for mode, noun in {"max": "maximum", "avg": "average", "median": "median"}.items():
        if noun != present:
            yield Change(f"the pooling takes each window's {noun}, not the {present}", {"mode": mode}, cost=RARE)


def missing_bias(layer: Layer) -> Iterator[Change]:
    if layer.epilogue.has_bias:
        yield Change("the bias is missing", {"use_bias": False})


def batchnorm_epsilon(layer: Layer) -> Iterator[Change]:
    present = epsilon_of(layer.description)
    for epsilon, tools in ((1e-5, "PyTorch, ONNX"), (1e-3, "Keras"), (0.0, "")):
        if epsilon != present:
            yield Change(f"epsilon is {epsilon:g}, not {present:g}", {"epsilon": epsilon}, tools)


def other_activation(layer: Layer) -> Iterator[Change]:
    if layer.epilogue.is_definite:
        return
    present = layer.epilogue.activation.name
    if present == LINEAR.name:
        # `afterwards.added_activation` looks for the other activations in the result itself.
        names = ("relu", "relu6") if layer.description.is_quantized else ("relu",)
        explanations = {name: f"the activation {name} is added" for name in names}
    else:
        yield Change(f"the activation {present} is missing", {"activation": "linear"})
        explanations = {name: f"the activation is {name}, not {present}" for name in ACTIVATIONS if name != present}
    for name, explanation in explanations.items():
        yield Change(explanation, {"activation": name}, cost=COMMON if name == "relu" else VERY_RARE)
