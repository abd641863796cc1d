"""Whole models through `Model`."""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from convcli import Model
from convcli.engine.workers import available_threads
from tests.benchmarks.functions import agree, floats
from tests.benchmarks.timing import Case, is_installed, time_function
from tests.runtimes import Onnx

SAMPLES = Path(__file__).parents[2] / "samples/models"


def resnet18(x):
    """With random weights, and batch norm folded in as exporters leave it."""
    model = Onnx(x)

    def conv(source, channels, filters, size, stride):
        weights = floats(filters, channels, size, size) / np.float32(size * channels**0.5)
        return model.add("Conv", source, weights, floats(filters) / 9, strides=[stride] * 2, pads=[size // 2] * 4)

    maps, channels = model.add("Relu", conv("x", 3, 64, 7, 2)), 64
    maps = model.add("MaxPool", maps, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        branch = conv(model.add("Relu", conv(maps, channels, filters, 3, stride)), filters, filters, 3, 1)
        shortcut = conv(maps, channels, filters, 1, stride) if stride > 1 else maps
        maps, channels = model.add("Relu", model.add("Add", branch, shortcut)), filters
    rows = model.add("Flatten", model.add("GlobalAveragePool", maps))
    model.add("Gemm", rows, floats(1000, 512), floats(1000), transB=1)
    return model


def in_pytorch(model):
    import torch
    from onnx import numpy_helper
    from torch.nn import functional

    def conv(x, weights, bias):
        is_first_of_its_width = weights.shape[0] != weights.shape[1]
        return functional.conv2d(x, weights, bias, 2 if is_first_of_its_width else 1, weights.shape[2] // 2)

    operators = {
        "Conv": conv,
        "Relu": torch.relu_,
        "Add": torch.Tensor.add_,
        "MaxPool": lambda x: functional.max_pool2d(x, 3, 2, 1),
        "GlobalAveragePool": lambda x: x.mean((2, 3)),
        "Flatten": lambda x: x,
        "Gemm": functional.linear,
    }
    known = {each.name: torch.tensor(numpy_helper.to_array(each)) for each in model.constants}

    def run():
        tensors = known | {"x": torch.from_numpy(model.x)}
        for node in model.nodes:
            out = tensors[node.output[0]] = operators[node.op_type](*(tensors[name] for name in node.input))
        return out.numpy()

    return run


class MobileNet:
    """It adds the layers of a MobileNet with random weights to `model`."""

    def __init__(self, x, width):
        self.model, self.width, self.channels = Onnx(x), width, 3
        self.maps = "x"
        self.conv(int(32 * width), size=3, stride=2)

    def conv(self, filters, size=1, stride=1, groups=1, clips=True):
        depth = self.channels // groups
        weights = floats(filters, depth, size, size) / np.float32(size * depth**0.5)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        self.maps = self.model.add("Conv", self.maps, weights, floats(filters) / 9, **window)
        self.channels = filters
        if clips:
            self.maps = self.model.add("Clip", self.maps, np.float32(0), np.float32(6))

    def depthwise(self, stride):
        self.conv(self.channels, size=3, stride=stride, groups=self.channels)

    def with_classifier(self):
        rows = self.model.add("Flatten", self.model.add("GlobalAveragePool", self.maps))
        self.model.add("Gemm", rows, floats(1000, self.channels), floats(1000), transB=1)
        return self.model


def mobilenet_v1(x, width):
    net = MobileNet(x, width)
    for filters, count in ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2)):
        for number in range(count):
            net.depthwise(stride=2 if number == 0 and filters > 64 else 1)
            net.conv(int(filters * width))
    return net.with_classifier()


def mobilenet_v2(x, width):
    net = MobileNet(x, width)
    net.depthwise(stride=1)
    net.conv(int(16 * width), clips=False)
    for filters, count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for number in range(count):
            shortcut = net.maps
            net.conv(6 * net.channels)
            net.depthwise(stride if number == 0 else 1)
            net.conv(int(filters * width), clips=False)
            if number:
                net.maps = net.model.add("Add", net.maps, shortcut)
    net.conv(1280)
    return net.with_classifier()


def onnx_case(name, path, x=None):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    (input,) = session.get_inputs()
    if x is None:
        x = floats(*(size if isinstance(size, int) else 1 for size in input.shape))
    return Case(name, partial(Model(path), x), {"ONNX Runtime": lambda: session.run(None, {input.name: x})[0]}, agree)


def tflite_case(name, path):
    """The peer is LiteRT with XNNPACK, on one thread or on all: whichever is faster."""
    from ai_edge_litert.interpreter import Interpreter

    def invoker(threads):
        interpreter = Interpreter(str(path), num_threads=threads)
        interpreter.allocate_tensors()
        output = interpreter.get_output_details()[0]["index"]

        def invoke():
            interpreter.set_tensor(input["index"], x)
            interpreter.invoke()
            return interpreter.get_tensor(output)

        return invoke

    def within_one(peer, ours, theirs):
        assert np.abs(ours.astype(float) - theirs).max() <= (1e-4 if ours.dtype.kind == "f" else 1), peer

    (input,) = Interpreter(str(path)).get_input_details()
    x = (30 * floats(*input["shape"])).astype(input["dtype"])
    fastest = min(map(invoker, (1, available_threads())), key=time_function)
    return Case(name, partial(Model(path, runtime="xnnpack"), x), {"LiteRT": fastest}, within_one)


def resnets(folder, batches):
    if not (is_installed("PyTorch") and is_installed("ONNX Runtime")):
        return
    for images in batches:
        model = resnet18(floats(images, 3, 224, 224))
        case = onnx_case(f"batch of {images}", model.save(folder / "resnet18.onnx"), model.x)
        case.peers["PyTorch"] = in_pytorch(model)
        yield case


def mobilenets(folder, table):
    if not is_installed("ONNX Runtime"):
        return
    for (make, width, side), images in product(table, (1, 16)):
        model = make(floats(images, 3, side, side), width)
        name = f"{make.__name__} {width}, {side}x{side}, batch of {images}"
        yield onnx_case(name, model.save(folder / "mobilenet.onnx"), model.x)


def model_files(paths):
    for path in paths:
        if path.suffix == ".tflite" and is_installed("LiteRT"):
            yield tflite_case(path.name, path)
        if path.suffix == ".onnx" and is_installed("ONNX Runtime"):
            yield onnx_case(path.name, path)


def groups(folder, other, paths):
    tuned_mobilenets = [(mobilenet_v1, 0.5, 96), (mobilenet_v1, 1, 224), (mobilenet_v2, 1, 128)]
    other_mobilenets = [(mobilenet_v1, 0.25, 128), (mobilenet_v1, 0.75, 160), (mobilenet_v2, 0.75, 192)]
    return {
        "ResNet-18": resnets(folder, (1, 6) if other else (1, 8)),
        "MobileNets": mobilenets(folder, other_mobilenets if other else tuned_mobilenets),
        "model files": model_files(paths or [SAMPLES / "tiny.tflite"]),
    }
