"""A small TFLite model for each operator, at any input shape (N, H, W, C). Building one needs LiteRT."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tests.onnx_cases import floats
from tests.runtimes import Quantized, Tflite

STRIDES = {"strideH": 2, "strideW": 1}
VALID = {"padding": 1}
RELU6 = {"fusedActivationFunction": 3}
POOL = ("Pool2DOptions", STRIDES | {"filterHeight": 3, "filterWidth": 2})
FLOAT = np.float32(0)
"""It stands for an output of floats."""


class Operator(NamedTuple):
    name: str
    options: tuple[str, dict] | None
    operands: Sequence
    keeps_scale: bool = False
    fixed_quantization: tuple[float, int] | None = None
    """The scale and the int8 zero point that TFLite prescribes for the output."""


def operators(x, shape, tensor, weights):
    """The operators that take floats and integers. `tensor` makes a constant, and `weights` a kernel and a bias."""
    images, height, width, channels = shape
    # LiteRT's optimised kernels for x86 work on 8 filters at a time, and round the rest as the reference kernels do.
    filters = 8

    def transposed(options, output_height, output_width):
        kernel, bias = weights((filters, 3, 2, channels))
        output_shape = np.int32([images, output_height, output_width, filters])
        return Operator("TRANSPOSE_CONV", ("TransposeConvOptions", options), [output_shape, kernel, x, bias])

    return {
        "conv": lambda: Operator(
            "CONV_2D", ("Conv2DOptions", STRIDES | RELU6), [x, *weights((filters, 3, 2, channels))]
        ),
        "grouped": lambda: Operator(
            "CONV_2D", ("Conv2DOptions", STRIDES | VALID), [x, *weights((filters, 3, 2, channels // 2))]
        ),
        "depthwise": lambda: Operator(
            "DEPTHWISE_CONV_2D",
            ("DepthwiseConv2DOptions", STRIDES | {"depthMultiplier": 2}),
            [x, *weights((1, 3, 3, 2 * channels), 3)],
        ),
        "transposed": lambda: transposed(STRIDES, 2 * height, width),
        "transposed, valid": lambda: transposed(STRIDES | VALID, 2 * height + 1, width + 1),
        "dense": lambda: Operator(
            "FULLY_CONNECTED", ("FullyConnectedOptions", {}), [x, *weights((height * width // 2, prod(shape[1:])))]
        ),
        "max": lambda: Operator("MAX_POOL_2D", POOL, [x], keeps_scale=True),
        "average": lambda: Operator("AVERAGE_POOL_2D", POOL, [x], keeps_scale=True),
        "mean": lambda: Operator("MEAN", ("ReducerOptions", {}), [x, np.int32([1, 2])]),
        "mean, kept": lambda: Operator("MEAN", ("ReducerOptions", {"keepDims": True}), [x, np.int32([1, 2])]),
        "add": lambda: Operator("ADD", ("AddOptions", RELU6), [x, tensor(shape)]),
        "add, broadcast": lambda: Operator("ADD", ("AddOptions", {}), [tensor((channels,)), x]),
        "multiply": lambda: Operator("MUL", ("MulOptions", {}), [x, tensor(shape)]),
        "multiply, broadcast": lambda: Operator("MUL", ("MulOptions", {}), [x, tensor((images, 1, 1, channels))]),
        "relu": lambda: Operator("RELU", None, [x]),
        "relu6": lambda: Operator("RELU6", None, [x]),
        "sigmoid": lambda: Operator("LOGISTIC", None, [x], fixed_quantization=(1 / 256, -128)),
        "tanh": lambda: Operator("TANH", None, [x], fixed_quantization=(1 / 128, 0)),
        "softmax": lambda: Operator(
            "SOFTMAX", ("SoftmaxOptions", {"beta": 1}), [x], fixed_quantization=(1 / 256, -128)
        ),
        "reshape": lambda: Operator(
            "RESHAPE", None, [x, np.int32([images, 2 * height, width * channels // 2])], keeps_scale=True
        ),
        "transpose": lambda: Operator("TRANSPOSE", None, [x, np.int32([0, 3, 1, 2])], keeps_scale=True),
        "concat": lambda: Operator("CONCATENATION", ("ConcatenationOptions", {"axis": 3}), [x, x], keeps_scale=True),
        "pad": lambda: Operator("PAD", None, [x, np.int32([[0, 0], [1, 2], [0, 3], [0, 1]])], keeps_scale=True),
        "upsample": lambda: Operator(
            "RESIZE_NEAREST_NEIGHBOR",
            ("ResizeNearestNeighborOptions", {"halfPixelCenters": True}),
            [x, np.int32([3 * height, 2 * width])],
            keeps_scale=True,
        ),
    }


def float_graphs(model, x, shape, random):
    """Operators that are read only for floats, and graphs of several operators."""
    images, height, width, channels = shape

    def add(name, options, *operands):
        return model.add(name, options, operands, FLOAT)

    def computed(*sizes):
        """Converters leave such arithmetic on shapes in a model whose batch size is free."""
        halves = np.int32(sizes[:1]), np.int32(sizes[1:])
        return model.add("CONCATENATION", ("ConcatenationOptions", {}), halves, np.int32(0))

    def with_stated_shape(output, *sizes):
        model.graph.tensors[output].shape = list(sizes)

    def conv_with_stored(kernel):
        return add("CONV_2D", ("Conv2DOptions", STRIDES), x, add("DEQUANTIZE", None, kernel), floats(random, 3))

    def conv_3d():
        volume = add("EXPAND_DIMS", None, x, np.int32(4))
        options = "Conv3DOptions", STRIDES | {"strideD": 1, "dilationWFactor": 2}
        return add("CONV_3D", options, volume, floats(random, 2, 3, 2, 1, 2), floats(random, 2))

    kernel_shape = 3, 3, 2, channels
    return {
        "subtract": lambda: add("SUB", ("SubOptions", RELU6), x, floats(random, channels)),
        "hard tanh": lambda: add("RELU_N1_TO_1", None, x),
        "hard swish": lambda: add("HARD_SWISH", None, x),
        "elu": lambda: add("ELU", None, x),
        "leaky relu": lambda: add("LEAKY_RELU", ("LeakyReluOptions", {"alpha": 0.15}), x),
        "pad with a value": lambda: add("PADV2", None, x, np.int32([[0, 0], [1, 0], [0, 2], [0, 0]]), np.float32(1.5)),
        "reshape by an option": lambda: add("RESHAPE", ("ReshapeOptions", {"newShape": [images, -1, channels]}), x),
        "squeeze": lambda: add(
            "SQUEEZE", ("SqueezeOptions", {"squeezeDims": [2]}), add("EXPAND_DIMS", None, x, np.int32(2))
        ),
        "3-D conv": conv_3d,
        "float16 weights": lambda: conv_with_stored(np.float16(floats(random, *kernel_shape))),
        "int8 weights": lambda: conv_with_stored(
            Quantized(random.integers(-127, 128, kernel_shape, np.int8), random.uniform(0.002, 0.004, 3))
        ),
        "reshape to a computed shape": lambda: with_stated_shape(
            add("RESHAPE", None, x, computed(images, width, height, channels)), images, width, height, channels
        ),
        "upsample to a computed size": lambda: with_stated_shape(
            add("RESIZE_NEAREST_NEIGHBOR", None, x, computed(2 * height, width)), images, 2 * height, width, channels
        ),
    }


_ANY_SHAPE = (1, 1, 1, 1)
OPERATORS = list(operators(None, _ANY_SHAPE, None, None))
FLOAT_CASES = [*OPERATORS, *float_graphs(None, None, _ANY_SHAPE, None)]
INTEGER_CASES = [
    *((name, dtype, np.int32) for name in OPERATORS for dtype in (np.int8, np.uint8)),
    *((name, np.int16, np.int64) for name in OPERATORS if name not in ("sigmoid", "tanh", "softmax")),
    *((name, np.int16, np.int32) for name in ("conv", "transposed", "dense")),
    *((name, np.int16, None) for name in ("transposed", "dense")),
]
"""Each has an operator, the type of its input and output, and the type of its bias."""
CONVERSIONS = [
    *((np.float32, dtype) for dtype in (np.int8, np.uint8, np.int16)),
    *((dtype, np.float32) for dtype in (np.int8, np.uint8, np.int16)),
    *((np.int8, dtype) for dtype in (np.int8, np.uint8)),
    *((dtype, np.int8) for dtype in (np.uint8, np.int16)),
    (np.int16, np.int16),
]
REFUSALS = {
    "MAX_POOL_2D": ((POOL[0], POOL[1] | {"fusedActivationFunction": 1}), "fused_activation_function = 1"),
    "SOFTMAX": (("SoftmaxOptions", {"beta": 2}), "its beta is not 1"),
}
"""For each operator, options that convcli does not implement, and the reason that it gives."""


def quantized(random, shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    values = random.integers(limits.min, limits.max + 1, shape, dtype)
    scale = random.uniform(0.02, 0.06)
    if dtype == np.int16:
        return Quantized(values, scale / 256)
    return Quantized(values, scale, limits.min + int(random.integers(29, 227)))


def float_model(random, shape, name):
    def weights(kernel_shape, filter_axis=0):
        return floats(random, *kernel_shape) / 9, floats(random, kernel_shape[filter_axis])

    model = Tflite()
    x = model.input(floats(random, *shape))
    if name in OPERATORS:
        operator = operators(x, shape, lambda sizes: floats(random, *sizes), weights)[name]()
        model.add(operator.name, operator.options, operator.operands, FLOAT)
    else:
        float_graphs(model, x, shape, random)[name]()
    return model


def integer_model(random, shape, name, dtype, bias_type):
    source = quantized(random, shape, dtype)

    def weights(kernel_shape, filter_axis=0):
        filters = kernel_shape[filter_axis]
        scales = random.uniform(0.01, 0.02, filters) / np.sqrt(prod(kernel_shape) / filters)
        kernel = Quantized(random.integers(-127, 128, kernel_shape, np.int8), scales, 0, filter_axis)
        if dtype == np.uint8:
            kernel = Quantized(kernel.values.view(np.uint8), scales[0], 120)
        if bias_type is None:
            return kernel, -1
        bias = random.integers(-999, 999, filters, bias_type)
        return kernel, Quantized(bias, np.float32(kernel.scale) * np.float32(source.scale))

    model = Tflite()
    operator = operators(model.input(source), shape, lambda sizes: quantized(random, sizes, dtype), weights)[name]()
    output = quantized(random, (), dtype)
    if operator.keeps_scale:
        output = source
    elif operator.fixed_quantization:
        scale, int8_zero = operator.fixed_quantization
        output = Quantized(source.values, scale, int8_zero + 128 + np.iinfo(dtype).min)
    elif operator.name == "MUL":
        output = output._replace(scale=4 * output.scale)
    model.add(operator.name, operator.options, operator.operands, output)
    return model


def conversion_model(random, shape, old_type, new_type):
    output = FLOAT if new_type == np.float32 else quantized(random, (), new_type)
    if old_type == np.float32:
        source = np.float32(random.integers(-300, 300, shape) / 2) * np.float32(output.scale)  # many near ties
    else:
        source = quantized(random, shape, old_type)
    model = Tflite()
    model.add("DEQUANTIZE" if new_type == np.float32 else "QUANTIZE", None, [model.input(source)], output)
    return model


def refused_model(random, shape, operator):
    model = Tflite()
    options, _ = REFUSALS[operator]
    model.add(operator, options, [model.input(floats(random, *shape))], FLOAT)
    return model
