"""Changes in how the input is read and a picture is made."""

from collections.abc import Iterator
from fractions import Fraction

from convcli.check.change import LESS_COMMON, Change
from convcli.check.comparison import Comparison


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
