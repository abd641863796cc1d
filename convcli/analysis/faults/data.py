"""Faults in how the input is read and the output is stored."""

from convcli.analysis.faults.fault import LESS_COMMON, Fault, Faults
from convcli.analysis.problem import Problem

PIXEL_RANGES = [
    Fault("the values are clamped to the pixel range", "--range clip", "OpenCV, Pillow, ImageMagick, vips"),
    Fault("the pixels are absolute values", "--range abs", "OpenCV's convertScaleAbs", LESS_COMMON),
    Fault("the result is stretched over the pixel range", "--range stretch", "matplotlib, cv2.normalize", 1.1),
]
_OTHER_LAYOUT = {
    "nchw": Fault("the output has its axes in another order: channels last", "--output-layout nhwc", "Keras, OpenCV"),
    "nhwc": Fault("the output has its axes in another order: channels first", "--output-layout nchw", "PyTorch, ONNX"),
}


def output_order(problem: Problem) -> Faults:
    if problem.chain.output.shape[1] > 1:
        yield _OTHER_LAYOUT[problem.output_frame.layout]


def colour_order(problem: Problem) -> Faults:
    if problem.chain.input.colours > 1:
        flag = "--no-bgr" if problem.reading.bgr else "--bgr"
        yield Fault("the channels are in reverse order (BGR, not RGB)", flag, "OpenCV's imread, Caffe")


def input_scale(problem: Problem) -> Faults:
    if problem.reading.scaling is None:
        tools = "torchvision's ToTensor, Keras's Rescaling"
        yield Fault("the input is divided by 255", "--scale 1/255", tools, LESS_COMMON)
    else:
        yield Fault("the input is not scaled", "--scale 1 --mean 0 --std 1", cost=LESS_COMMON)
