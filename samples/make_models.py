"""Make the sample models, and what their runtimes give: python -m samples.make_models. It needs the peers extra."""

from pathlib import Path

import numpy as np

from tests.runtimes import Onnx, Quantized, Tflite

FOLDER = Path(__file__).parent / "models"
RANDOM = np.random.default_rng(4)


def int8_model():
    """A convolution, a depthwise one, their sum, a mean, a dense layer and a softmax."""
    model, x = Tflite(), Quantized(RANDOM.integers(-128, 128, (1, 12, 12, 3), np.int8), 1 / 128)
    np.save(FOLDER / "x.npy", x.values)

    def weights(shape, input_scale, axis=0):
        scales = np.float32(RANDOM.uniform(0.01, 0.02, shape[axis]) / np.sqrt(np.prod(shape) / shape[axis]))
        bias = Quantized(RANDOM.integers(-999, 999, len(scales), np.int32), scales * np.float32(input_scale))
        return Quantized(RANDOM.integers(-127, 128, shape, np.int8), scales, 0, axis), bias

    def layer(name, operator, options, operands, scale, zero):
        number = model.add(operator, options, operands, Quantized(np.int8(0), scale, zero), name)
        model.save(FOLDER / "tiny.tflite")  # XNNPACK only takes on layers whose shapes are filled in.
        np.save(FOLDER / "litert" / f"{len(model.graph.operators)}.out.npy", model.runner("xnnpack")())
        return number

    window = {"strideH": 1, "strideW": 1}
    options = ("Conv2DOptions", window | {"fusedActivationFunction": 1})
    stem = layer(
        "stem/Relu;stem/Conv2D", "CONV_2D", options, [model.input(x), *weights((8, 3, 3, 3), x.scale)], 0.0113, -128
    )
    options = ("DepthwiseConv2DOptions", window | {"depthMultiplier": 1})
    branch = layer("block/depthwise", "DEPTHWISE_CONV_2D", options, [stem, *weights((1, 3, 3, 8), 0.0113, 3)], 0.017, 5)
    total = layer("block/add", "ADD", ("AddOptions", {}), [stem, branch], 0.023, -20)
    mean = layer("head/Mean", "MEAN", ("ReducerOptions", {}), [total, np.int32([1, 2])], 0.007, -30)
    logits = layer(
        "head/dense", "FULLY_CONNECTED", ("FullyConnectedOptions", {}), [mean, *weights((4, 8), 0.007)], 0.01, 0
    )
    layer("head/Softmax", "SOFTMAX", ("SoftmaxOptions", {"beta": 1}), [logits], 1 / 256, -128)


def float_model():
    """It takes a batch of any size."""
    model = Onnx(RANDOM.random((2, 3, 12, 12), np.float32), shape=["n", 3, 48, 64])

    def floats(*shape):
        return RANDOM.standard_normal(shape, np.float32) / 4

    stem = model.add(
        "Relu", model.add("Conv", "x", floats(8, 3, 3, 3), floats(8), pads=[1] * 4, name="conv"), name="relu"
    )
    pooled = model.add("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2], name="pool")
    rows = model.add("Flatten", model.add("GlobalAveragePool", pooled, name="mean"), name="flat")
    model.add("Gemm", rows, floats(4, 8), floats(4), transB=1, name="logits")
    model.save(FOLDER / "tiny.onnx")


if __name__ == "__main__":
    (FOLDER / "litert").mkdir(parents=True, exist_ok=True)
    int8_model()
    float_model()
