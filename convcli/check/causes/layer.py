"""Changes in what is done with each window."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from convcli.check.change import COMMON, LESS_COMMON, RARE, VERY_RARE, Change
from convcli.layers.activations import LINEAR
from convcli.layers.conv import kernels_of
from convcli.layers.layer import Layer
from convcli.layers.norm import epsilon_of
from convcli.layers.weights import flipped, flipped_axes, spelled
from convcli.layout import window_letters

_TRUE_CONVOLUTION = "SciPy's convolve functions, MATLAB's conv2, ImageMagick's Convolve"
_ONE_FLIP = {"d": "front to back", "h": "top to bottom", "w": "left to right"}
ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu(0.01)", "leaky_relu(0.1)", "leaky_relu(0.2)", "leaky_relu(0.3)", "elu", "selu"),
    *("sigmoid", "tanh", "gelu", "gelu(True)", "silu", "mish", "hard_sigmoid", "hard_silu", "softplus", "softmax"),
)


def orientation(layer: Layer) -> Iterator[Change]:
    given, kernels, letters = layer.description, kernels_of(layer), window_letters(len(layer.geometry))
    no_axis = {} if given.flip_axis == "none" else {"flip_axis": "none"}
    whole = "the kernel is flipped: turned by 180 degrees (true convolution)"
    flips = {
        "": Change(
            "the kernel is not flipped (cross-correlation)", {"flip": False} | no_axis, "PyTorch, Keras, OpenCV, vips"
        ),
        letters: Change(whole, {"flip": True} | no_axis, _TRUE_CONVOLUTION),
    }
    for letter in letters:
        flips.setdefault(
            letter, Change(f"the kernel is flipped {_ONE_FLIP[letter]}", {"flip_axis": letter}, cost=LESS_COMMON)
        )
    seen = [kernels]
    for axes, change in flips.items():
        turned = flipped(kernels, set(axes) ^ set(flipped_axes(given, len(letters))))
        if not any(np.array_equal(turned, each) for each in seen):
            seen.append(turned)
            yield change
    if len(letters) > 1 and not np.array_equal(kernels, kernels.swapaxes(-1, -2)):
        words = "the kernel is transposed: rows and columns are swapped"
        yield Change(words, {"transpose_kernel": not given.transpose_kernel}, "column-major code", 1.1)


def flattening(layer: Layer) -> Iterator[Change]:
    if kernels_of(layer).shape[:2] == (1, 1) and len(set(layer.geometry.size)) < 2:
        return
    window = window_letters(len(layer.geometry))
    usual = list(dict.fromkeys([f"oi{window}", f"{window}io", f"o{window}i"]))
    rare = [f"io{window}", f"i{window}o", f"{window}oi", f"{window[::-1]}io", f"oi{window[::-1]}"]
    yield from (_flattened(*orders, RARE) for orders in permutations(usual, 2))
    for order in dict.fromkeys(order for order in rare if order not in usual):
        yield from (_flattened(usual[0], order, VERY_RARE), _flattened(order, usual[0], VERY_RARE))


def _flattened(written: str, read: str, cost: float) -> Change:
    words = f"the weights were flattened as {spelled(written)} but read as {spelled(read)}"
    return Change(words, {"reflatten": f"{written}:{read}"}, "a reshape where a transpose was needed", cost)


def summing(layer: Layer) -> Iterator[Change]:
    channels, kernel = (
        layer.output.data_channels if layer.parameters.is_per_channel else layer.input.shape[1],
        layer.description.kernel,
    )
    if channels == 1 or kernel is None or np.ndim(kernel) > len(layer.geometry):
        return
    if layer.parameters.is_per_channel:
        yield Change("the channels are summed into one", {"filters": 1}, "any CNN layer")
        yield Change("the channels are summed in every output channel", {"filters": channels}, "any CNN layer")
    elif layer.parameters.groups == 1:
        settings = {"filters": channels, "groups": channels}
        yield Change("the channels are filtered one by one, not summed", settings, "image tools, depthwise layers")


def pooling_mode(layer: Layer) -> Iterator[Change]:
    if layer.reduction.is_average:
        yield Change("it takes each window's maximum, not the average", {"mode": "max"}, cost=RARE)
    else:
        yield Change("it takes each window's average, not the maximum", {"mode": "avg"}, cost=RARE)


def bias(layer: Layer) -> Iterator[Change]:
    if layer.epilogue.has_bias:
        yield Change("the bias is missing", {"use_bias": False})


def normalizing(layer: Layer) -> Iterator[Change]:
    if layer.description.normalize_kernel:
        yield Change("the kernel is not normalised", {"normalize_kernel": False})
    elif (
        layer.description.kernel is not None
        and layer.reduction.length <= layer.geometry.taps * 4
        and abs(kernels_of(layer)[0].sum() - 1) > 1e-6
    ):
        yield Change(
            "the kernel is normalised to sum to 1", {"normalize_kernel": True}, "Pillow's ImageFilter.Kernel", 1.1
        )


def epsilon(layer: Layer) -> Iterator[Change]:
    for value, tools in ((1e-5, "PyTorch, ONNX"), (1e-3, "Keras"), (0.0, "")):
        if value != epsilon_of(layer.description):
            yield Change(f"epsilon is {value:g}, not {epsilon_of(layer.description):g}", {"epsilon": value}, tools)


def activation(layer: Layer) -> Iterator[Change]:
    current = layer.epilogue.activation.name
    if layer.epilogue.is_definite:
        return
    if current != LINEAR.name:
        yield Change(f"the activation {current} is missing", {"activation": "linear"})
    # The others are looked for in the result itself, where that is linear.
    for name in ACTIVATIONS if current != LINEAR.name else ACTIVATIONS[: 2 if layer.description.is_quantized else 1]:
        if name != current:
            words = f"{name} is added" if current == LINEAR.name else f"is {name}, not {current}"
            yield Change(f"the activation {words}", {"activation": name}, cost=COMMON if name == "relu" else VERY_RARE)
