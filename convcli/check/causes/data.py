"""Changes in how the input is read and the output is stored."""

from collections.abc import Iterator
from fractions import Fraction

from convcli.check.causes.change import LESS_COMMON, Change
from convcli.network import Network

PIXEL_RANGES = [
    Change("the values are clamped to the pixel range", {"range": "clip"}, "OpenCV, Pillow, ImageMagick, vips"),
    Change("the pixels are absolute values", {"range": "abs"}, "OpenCV's convertScaleAbs", LESS_COMMON),
    Change("the result is stretched over the pixel range", {"range": "stretch"}, "matplotlib, cv2.normalize", 1.1),
]


def output_order(network: Network) -> Iterator[Change]:
    if network.output.shape[1] > 1 and network.output.rank:
        other = network.output_layout._replace(channels_last=not network.output_layout.channels_last)
        place, tools = ("last", "Keras, OpenCV") if other.channels_last else ("first", "PyTorch, ONNX")
        yield Change(
            f"the output has its axes in another order: channels {place}", {"output_layout": other.name}, tools
        )


def colour_order(network: Network) -> Iterator[Change]:
    if network.infos[0].data_channels > 1:
        words = "the channels are in reverse order (BGR, not RGB)"
        yield Change(words, {"bgr": not network.input.bgr}, "OpenCV's imread, Caffe")


def input_scale(network: Network) -> Iterator[Change]:
    if network.input.scaling is None:
        tools = "torchvision's ToTensor, Keras's Rescaling"
        yield Change("the input is divided by 255", {"scale": Fraction(1, 255)}, tools, LESS_COMMON)
    else:
        yield Change("the input is not scaled", {"scale": 1, "mean": 0, "std": 1}, cost=LESS_COMMON)
