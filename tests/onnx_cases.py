"""A small ONNX model for each operator. Those on floats read an x of shape (2, 4, 9, 8), and quantised ones any."""

from math import prod

import numpy as np

from tests.runtimes import Onnx


def floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def one(operator, *shapes, **attributes):
    """A shape stands for a random constant, and anything else for itself."""

    def add(model, random):
        constants = [floats(random, *each) if isinstance(each, tuple) else each for each in shapes]
        return model.add(operator, "x", *constants, **attributes)

    return add


def squeeze_and_excite(model, random):
    gate = model.add("Conv", model.add("ReduceMean", "x", np.int64([2, 3])), floats(random, 4, 4, 1, 1))
    return model.add("Mul", model.add("HardSigmoid", gate, alpha=1 / 6), "x")


def view_by_its_own_shape(model, random):
    """As PyTorch exports x.view(x.size(0), -1)."""
    images = model.add("Unsqueeze", model.add("Gather", model.add("Shape", "x"), np.int64(0)), np.int64([0]))
    rows = model.add("Reshape", "x", model.add("Concat", images, model.add("Constant", value_ints=[-1]), axis=0))
    weights = model.add("Transpose", model.add("Identity", floats(random, 5, 288)))
    return model.add(
        "Softmax", model.add("Add", model.add("MatMul", model.add("Dropout", rows), weights), floats(random, 5))
    )


def channel_shuffle(model, random):
    groups = model.add("Transpose", model.add("Reshape", "x", np.int64([0, 2, 2, 9, 8])), perm=[0, 2, 1, 3, 4])
    return model.add("Conv", model.add("Reshape", groups, np.int64([2, -1, 9, 8])), floats(random, 3, 4, 2, 2))


def signal(model, random):
    line = model.add("Conv", model.add("Reshape", "x", np.int64([2, 4, 72])), floats(random, 3, 4, 5), pads=[4, 0])
    return model.add(
        "Squeeze", model.add("Unsqueeze", model.add("MaxPool", line, kernel_shape=[3]), np.int64([2])), np.int64([2])
    )


FLOAT_CASES = {
    "conv": one("Conv", (6, 2, 3, 2), (6,), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    "conv, same": one("Conv", (4, 1, 2, 2), group=4, auto_pad="SAME_LOWER"),
    "transposed": one(
        "ConvTranspose", (4, 3, 3, 2), (6,), group=2, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]
    ),
    "max": one("MaxPool", kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 0], ceil_mode=1),
    "average": one("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "average with its padding": one("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "global": one("GlobalAveragePool"),
    "global max": one("GlobalMaxPool"),
    "mean": one("ReduceMean", np.int64([-1, -2]), keepdims=0),
    "batch norm": one("BatchNormalization", (4,), (4,), (4,), np.float32([1, 2, 3, 0.1]), epsilon=0.01),
    "subtract": one("Sub", (4, 1, 1)),
    "divide": one("Div", np.float32(3)),
    "clip": one("Clip", np.float32(-0.25), np.float32(1e-5)),
    "clip above": one("Clip", "", np.float32(0.5)),
    **{
        name: one(name)
        for name in ("Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Elu", "Gelu", "Softplus", "Mish")
    },
    "softmax": one("LogSoftmax", axis=1),
    "flatten": one("Flatten", axis=2),
    "concat": one("Concat", "x", axis=1),
    "pad": one("Pad", np.int64([0, 1, 2, 0, 0, 0, 1, 3]), np.float32(1.5)),
    "upsample": one(
        "Resize", "", np.float32([1, 1, 2, 3]), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "upsample to a size": one("Resize", "", "", np.int64([2, 4, 27, 16])),
    "squeeze and excite": squeeze_and_excite,
    "a view by its own shape": view_by_its_own_shape,
    "channel shuffle": channel_shuffle,
    "1-D": signal,
}


def random_quantization(random, dtype, gain=1):
    """A scale and a zero point."""
    return np.float32(gain * random.uniform(0.02, 0.06)), dtype(random.integers(40, 200) + np.iinfo(dtype).min)


def random_weights(random, shape):
    """The int8 weights, a scale and a zero point for each filter, and a bias.

    The weights have seven bits, as ONNX Runtime's kernels for AVX2 saturate on eight.
    """
    filters = shape[0]
    scales = np.float32(random.uniform(0.02, 0.04, filters) / np.sqrt(prod(shape[1:])))
    weights = random.integers(-63, 64, shape, np.int8)
    return weights, scales, np.zeros(filters, np.int8), random.integers(-999, 999, filters, np.int32)


def qdq_graphs(model, random, dtype):
    """Operators on floats, each between a DequantizeLinear and a QuantizeLinear."""
    _, channels, height, width = model.x.shape
    first = random_quantization(random, dtype)

    def pair(name, quantization=None, gain=1):
        quantization = quantization or random_quantization(random, dtype, gain)
        return model.add("DequantizeLinear", model.add("QuantizeLinear", name, *quantization), *quantization)

    def weighted(operator, source, shape, **attributes):
        weights, scales, zeros, bias = random_weights(random, shape)
        w = model.add("DequantizeLinear", weights, scales, zeros, axis=0)
        b = model.add("DequantizeLinear", bias, scales * first[0], axis=0)
        return pair(model.add(operator, source, w, b, **attributes))

    x = pair("x", first)
    kernel_shape = 8, channels, 3, 3
    matrix_shape = height * width // 2, channels * height * width
    return {
        "conv": lambda: weighted("Conv", x, kernel_shape, pads=[1, 0, 0, 1]),
        "conv of a sigmoid": lambda: weighted("Conv", pair(model.add("Sigmoid", x), first), kernel_shape),
        "dense": lambda: weighted("Gemm", pair(model.add("Flatten", x), first), matrix_shape, transB=1),
        "add": lambda: pair(model.add("Add", x, pair(model.add("Transpose", "x", perm=[0, 1, 2, 3])))),
        "multiply": lambda: pair(model.add("Mul", x, pair(model.add("Tanh", "x"))), gain=2),
        "mean": lambda: pair(model.add("GlobalAveragePool", x), gain=0.2),
        "max": lambda: pair(model.add("MaxPool", x, kernel_shape=[2, 2]), first),
        "sigmoid": lambda: pair(model.add("Sigmoid", x), gain=0.2),
        "leaky": lambda: pair(model.add("LeakyRelu", x, alpha=0.1)),
        "relu": lambda: pair(model.add("Relu", x)),
        "concat": lambda: pair(model.add("Concat", x, pair("x"), axis=1)),
    }


def qlinear_graphs(model, random, dtype):
    """Operators on integers, which take their scales and zero points as inputs."""
    _, channels, height, width = model.x.shape
    first = random_quantization(random, dtype)
    x = model.add("QuantizeLinear", "x", *first)

    def output(gain=1):
        return random_quantization(random, dtype, gain)

    def microsoft(operator, *operands, **attributes):
        return model.add(operator, x, *first, *operands, domain="com.microsoft", **attributes)

    def constant():
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max + 1, model.x.shape, dtype), *random_quantization(random, dtype)

    def conv():
        *weights, bias = random_weights(random, (6, channels // 2, 3, 2))
        return model.add("QLinearConv", x, *first, *weights, *output(), bias, group=2, pads=[1, 0, 0, 1])

    def matmul():
        weights, scales, zeros, _ = random_weights(random, (8, channels * height * width))
        return model.add("QLinearMatMul", model.add("Flatten", x), *first, weights.T, scales, zeros, *output())

    def gemm():
        weights_and_bias = random_weights(random, (8, channels * height * width))
        rows = model.add("Flatten", x)
        return model.add("QGemm", rows, *first, *weights_and_bias, *output(), transB=1, domain="com.microsoft")

    def softmax():
        return microsoft("QLinearSoftmax", np.float32(1 / 256), dtype(np.iinfo(dtype).min), axis=1, opset=13)

    return {
        "conv": conv,
        "matmul": matmul,
        "gemm": gemm,
        "add": lambda: microsoft("QLinearAdd", *constant(), *output()),
        "multiply": lambda: microsoft("QLinearMul", *constant(), *output(3)),
        "mean": lambda: microsoft("QLinearGlobalAveragePool", *output(0.2), channels_last=0),
        "sigmoid": lambda: microsoft("QLinearSigmoid", *output(0.2)),
        "leaky": lambda: microsoft("QLinearLeakyRelu", *output(), alpha=0.1),
        "softmax": softmax,
    }


QUANTIZED_FORMS = {"QDQ": qdq_graphs, "QLinear": qlinear_graphs}
QUANTIZED_CASES = [
    (form, name, dtype)
    for form, graphs in QUANTIZED_FORMS.items()
    for name in graphs(Onnx(np.zeros((1, 1, 1, 1))), np.random.default_rng(0), np.uint8)
    for dtype in (np.uint8, np.int8)
]


def quantized_model(random, shape, form, name, dtype):
    model = Onnx(2 * floats(random, *shape))
    QUANTIZED_FORMS[form](model, random, dtype)[name]()
    return model
