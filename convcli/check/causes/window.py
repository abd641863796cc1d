"""Changes in where the windows lie and what their padding holds."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

from convcli import notation
from convcli.check.change import LESS_COMMON, RARE, Change
from convcli.check.comparison import Comparison
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.layer import Layer
from convcli.layers.pool import Pool
from convcli.layers.sliding import place_windows
from convcli.notation import Sizes, commas

_SAME = "it is padded to keep the size"
_BORDERS = {
    "zeros": ("zeros", "PyTorch, Keras, scipy.signal"),
    "edge": ("copies of the edge", "vips, ImageMagick, PyTorch's replicate, scipy.ndimage's nearest"),
    "symmetric": ("a mirror image that repeats the edge", "scipy.ndimage, OpenCV's BORDER_REFLECT"),
    "reflect": ("a mirror image that skips the edge", "OpenCV, PyTorch's reflect, scipy.ndimage's mirror"),
    "wrap": ("the opposite side", "FFT convolution without padding, PyTorch's circular"),
}


def padding(layer: Layer) -> Iterator[Change]:
    """Each other padding once, under its first description."""
    seen = {layer.geometry.pad, None}
    for change in _paddings(layer):
        if (pad := _sides(layer, change.settings["pad"])) not in seen:
            seen.add(pad)
            yield _for_transposed(change) if layer.description.transposed else change


def _for_transposed(change: Change) -> Change:
    """The tools that pad in these ways have no such layers. An output padding is the likelier cause."""
    is_unusual = change.settings["pad"] in ("same-lower", "full", "causal")
    return change._replace(tools="", cost=LESS_COMMON) if is_unusual else change


def _paddings(layer: Layer) -> Iterator[Change]:
    geometry, reaches = layer.geometry, [axis.span - 1 for axis in layer.geometry]
    start, end = ("start", "end") if len(geometry) != 2 else ("top and left", "bottom and right")
    for step in (1, -1) if layer.description.transposed else ():
        moved = tuple(side for axis in geometry for side in (axis.before + step, axis.after - step))
        yield Change(f"the output is cropped one cell too {'late' if step > 0 else 'early'}", {"pad": moved}, cost=1.1)
    yield Change("there is no padding", {"pad": "valid"}, "PyTorch's and Keras's default")
    if _sides(layer, "same") == _sides(layer, "same-lower"):
        yield Change(_SAME, {"pad": "same"}, "image tools, and same in Keras and PyTorch")
    yield Change(f"{_SAME}, with the odd cell at the {end}", {"pad": "same"}, "Keras, PyTorch's same")
    yield Change(f"{_SAME}, with the odd cell at the {start}", {"pad": "same-lower"}, "OpenCV, scipy.ndimage, vips")
    halves = [tuple((reach + odd) // 2 for reach in reaches) for odd in (0, 1)]
    for both in ((1,), (2,), (3,), (4,), *halves):
        if _sides(layer, both) != _sides(layer, "full"):
            yield Change(
                f"the padding is {commas(both)} on both sides", {"pad": both}, "PyTorch's numeric padding", 1.1
            )
    yield Change(
        "it is fully padded, so every overlap gives an output", {"pad": "full"}, "scipy.signal, MATLAB's conv2"
    )
    if len(geometry) == 1 or layer.input.is_row:
        yield Change("the padding is causal: all of it comes first", {"pad": "causal"}, "Keras's causal, an FIR filter")
    for totals in ([axis.before + axis.after for axis in geometry], reaches, [1] * len(geometry)):
        before, after = (tuple(side for total in totals for side in (total, 0)[::step]) for step in (1, -1))
        yield Change(f"all the padding is at the {start}", {"pad": before}, cost=LESS_COMMON)
        yield Change(f"all the padding is at the {end}", {"pad": after}, cost=LESS_COMMON)
    swapped = tuple(side for axis in geometry[::-1] for side in (axis.before, axis.after))
    yield Change(f"the paddings of {_ends(layer)} are swapped", {"pad": swapped}, "PyTorch's F.pad order", RARE)


def _sides(layer: Layer, pad: Sizes) -> Shape | None:
    with suppress(ConvError):
        return place_windows(layer.description.replace(pad=pad), layer.input, layer.geometry.size).pad
    return None


def _ends(layer: Layer) -> str:
    return "depth and width" if len(layer.geometry) == 3 else "height and width"


def sliding(layer: Layer) -> Iterator[Change]:
    strides, dilations = (tuple(getattr(axis, name) for axis in layer.geometry) for name in ("stride", "dilation"))
    if max(strides) > 1:
        yield Change("the stride is 1", {"stride": 1}, "ONNX's default for pooling, the textbook's Pooling", RARE)
    elif isinstance(layer, Pool):
        yield Change("the stride is the window's size", {"stride": layer.geometry.size}, "Keras, PyTorch", RARE)
    else:
        yield Change("the stride is 2", {"stride": 2}, cost=RARE)
    if max(dilations) > 1:
        yield Change("the dilation is ignored", {"dilation": 1}, cost=RARE)
    for name, values in (("stride", strides), ("dilation", dilations)):
        if values != values[::-1]:
            yield Change(f"the {name}s of {_ends(layer)} are swapped", {name: values[::-1]}, cost=RARE)
    if layer.description.transposed:
        yield from _output_paddings(layer, strides)


def _output_paddings(layer: Layer, strides: Shape) -> Iterator[Change]:
    """The same along every axis that has room for it."""
    given = notation.per_axis(layer.description.output_padding, "output padding", len(strides), least=0)
    for most in sorted({min(cells, max(strides) - 1) for cells in (0, 1, 2, max(strides))}):
        if (extra := tuple(min(most, stride - 1) for stride in strides)) != given:
            words = notation.one_or_each(extra)
            settings = {"output_padding": extra if len(set(extra)) > 1 else most}
            yield Change(f"the output padding is {words}", settings, "PyTorch's and Keras's output_padding")


def rounding(layer: Layer) -> Iterator[Change]:
    if layer.description.ceil:
        yield Change("the output size is rounded down (floor), not up", {"ceil": False}, "Keras, PyTorch's default")
    else:
        yield Change("the output size is rounded up (ceil), not down", {"ceil": True}, "Caffe, PyTorch's ceil_mode")


def border(layer: Layer) -> Iterator[Change]:
    if layer.padding.value is None:  # A pad value rules out the other modes.
        for mode, (words, tools) in _BORDERS.items():
            if mode != layer.padding.mode:
                yield Change(f"the padding holds {words}", {"pad_mode": mode}, tools)
    elif layer.padding.value:
        yield Change("the padding holds zeros", {"pad_value": 0})


def counting(layer: Layer) -> Iterator[Change]:
    if layer.reduction.is_average and layer.padding.counts:
        yield Change("the padding does not count in the average", {"count_pad": False}, "Keras, ONNX")
    elif layer.reduction.is_average:
        yield Change("the padding counts in the average", {"count_pad": True}, "PyTorch's default")
    elif not layer.padding.counts:
        tools = "the textbook's Pooling, ZeroPadding2D before a pool"
        yield Change("the padding holds zeros, which beat negative values", {"pad_value": 0}, tools)


# Changes in how the input is read and a picture is made.


def colour_order(comparison: Comparison) -> Iterator[Change]:
    if comparison.network.infos[0].data_channels > 1:
        words = "the channels are in reverse order (BGR, not RGB)"
        yield Change(words, {"bgr": not comparison.network.input.bgr}, "OpenCV's imread, Caffe")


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
        yield Change("the result is stretched over the pixel range", {"range": "stretch"}, tools, 1.1)


FAMILIES = (colour_order, input_scale, pixel_range)
