"""Whole models through `Model`."""

from pathlib import Path

import numpy as np

from convcli import Model
from tests.benchmarks.functions import agree, floats
from tests.benchmarks.timing import Case, is_installed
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


def resnets(folder, batches):
    if not (is_installed("PyTorch") and is_installed("ONNX Runtime")):
        return
    import onnxruntime

    for images in batches:
        model = resnet18(x := floats(images, 3, 224, 224))
        path = model.save(folder / "resnet18.onnx")
        ours, session = Model(path), onnxruntime.InferenceSession(path)
        peers = {"PyTorch": in_pytorch(model), "ONNX Runtime": lambda x=x, run=session.run: run(None, {"x": x})[0]}
        yield Case(f"batch of {images}", lambda x=x, ours=ours: ours(x), peers, agree)


def small_model():
    """The int8 sample, whose six layers are all Python's time."""
    if not is_installed("LiteRT"):
        return
    from ai_edge_litert.interpreter import Interpreter

    path, x = SAMPLES / "tiny.tflite", np.load(SAMPLES / "x.npy")
    ours, theirs = Model(path, runtime="xnnpack"), Interpreter(str(path))
    theirs.allocate_tensors()

    def invoke():
        theirs.set_tensor(theirs.get_input_details()[0]["index"], x)
        theirs.invoke()
        return theirs.get_tensor(theirs.get_output_details()[0]["index"])

    def within_one(peer, ours, theirs):
        assert np.abs(ours.astype(int) - theirs).max() <= 1, peer

    yield Case("tiny.tflite", lambda: ours(x), {"LiteRT": invoke}, within_one)


def mobilenets(folder, batches):
    """Depthwise and 1x1 layers on 96x96 pictures."""
    if not is_installed("ONNX Runtime"):
        return
    import onnxruntime

    for images in batches:
        model, channels = Onnx(x := floats(images, 3, 96, 96)), 8
        maps = model.add(
            "Relu", model.add("Conv", "x", floats(8, 3, 3, 3) / 4, floats(8), strides=[2, 2], pads=[1] * 4)
        )
        for filters, stride in ((16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2)):
            window = {"strides": [stride] * 2, "pads": [1] * 4, "group": channels}
            maps = model.add("Relu", model.add("Conv", maps, floats(channels, 1, 3, 3) / 2, floats(channels), **window))
            weights, channels = floats(filters, channels, 1, 1) / np.float32(channels**0.5), filters
            maps = model.add("Relu", model.add("Conv", maps, weights, floats(filters)))
        path = model.save(folder / "mobilenet.onnx")
        ours, run = Model(path), onnxruntime.InferenceSession(path).run
        peers = {"ONNX Runtime": lambda x=x, run=run: run(None, {"x": x})[0]}
        yield Case(f"batch of {images}", lambda x=x, ours=ours: ours(x), peers, agree)


def groups(folder, other):
    return {
        "ResNet-18": resnets(folder, (1, 6) if other else (1, 8)),
        "a small MobileNet": mobilenets(folder, (1, 48) if other else (1, 64)),
        "a small int8 model": small_model(),
    }
