"""Each operator of a model file against its runtime: integers to the bit, and floats to rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import Model
from tests.onnx_cases import FLOAT_CASES, floats
from tests.runtimes import RESOLVERS, Onnx, Quantized, Tflite

pytestmark = pytest.mark.peers
SHAPE = (2, 23, 20, 16)
STRIDES = {"strideH": 2, "strideW": 1}
POOL = ("Pool2DOptions", STRIDES | {"filterHeight": 3, "filterWidth": 2})


def second_call(model, x):
    """Nothing of an earlier input may stay in what the model keeps."""
    model(np.flip(x))
    return model(x)


def tflite_cases(tensor, weights, x):
    """Each gives its operator, options and operands, and whether it keeps the scale."""
    return {
        "conv": lambda: (
            "CONV_2D",
            ("Conv2DOptions", STRIDES | {"fusedActivationFunction": 3}),
            [x, *weights((8, 3, 2, 16))],
        ),
        "grouped": lambda: ("CONV_2D", ("Conv2DOptions", STRIDES | {"padding": 1}), [x, *weights((8, 3, 2, 8))]),
        "depthwise": lambda: (
            "DEPTHWISE_CONV_2D",
            ("DepthwiseConv2DOptions", STRIDES | {"depthMultiplier": 2}),
            [x, *weights((1, 3, 3, 32), 3)],
        ),
        "transposed": lambda: (
            "TRANSPOSE_CONV",
            ("TransposeConvOptions", STRIDES),
            [np.int32([2, 46, 20, 8]), (w := weights((8, 3, 2, 16)))[0], x, w[1]],
        ),
        "transposed, valid": lambda: (
            "TRANSPOSE_CONV",
            ("TransposeConvOptions", STRIDES | {"padding": 1}),
            [np.int32([2, 47, 21, 8]), (w := weights((8, 3, 2, 16)))[0], x, w[1]],
        ),
        "dense": lambda: ("FULLY_CONNECTED", ("FullyConnectedOptions", {}), [x, *weights((300, 23 * 20 * 16))]),
        "max": lambda: ("MAX_POOL_2D", POOL, [x], True),
        "average": lambda: ("AVERAGE_POOL_2D", POOL, [x], True),
        "mean": lambda: ("MEAN", ("ReducerOptions", {}), [x, np.int32([1, 2])]),
        "mean, kept": lambda: ("MEAN", ("ReducerOptions", {"keepDims": True}), [x, np.int32([1, 2])]),
        "add": lambda: ("ADD", ("AddOptions", {"fusedActivationFunction": 3}), [x, tensor(SHAPE)]),
        "add, broadcast": lambda: ("ADD", ("AddOptions", {}), [tensor((16,)), x]),
        "multiply": lambda: ("MUL", ("MulOptions", {}), [x, tensor(SHAPE)]),
        "multiply, broadcast": lambda: ("MUL", ("MulOptions", {}), [x, tensor((2, 1, 1, 16))]),
        "relu": lambda: ("RELU", None, [x]),
        "relu6": lambda: ("RELU6", None, [x]),
        "sigmoid": lambda: ("LOGISTIC", None, [x], (1 / 256, -128)),
        "tanh": lambda: ("TANH", None, [x], (1 / 128, 0)),
        "softmax": lambda: ("SOFTMAX", ("SoftmaxOptions", {"beta": 1}), [x], (1 / 256, -128)),
        "reshape": lambda: ("RESHAPE", None, [x, np.int32([2, 46, 160])], True),
        "transpose": lambda: ("TRANSPOSE", None, [x, np.int32([0, 3, 1, 2])], True),
        "concat": lambda: ("CONCATENATION", ("ConcatenationOptions", {"axis": 3}), [x, x], True),
        "pad": lambda: ("PAD", None, [x, np.int32([[0, 0], [1, 2], [0, 3], [0, 1]])], True),
        "upsample": lambda: (
            "RESIZE_NEAREST_NEIGHBOR",
            ("ResizeNearestNeighborOptions", {"halfPixelCenters": True}),
            [x, np.int32([69, 40])],
            True,
        ),
    }


TFLITE_CASES = list(tflite_cases(None, None, None))


def int8(random, shape):
    return Quantized(
        random.integers(-128, 128, shape, np.int8), random.uniform(0.02, 0.06), int(random.integers(-99, 99))
    )


@pytest.mark.parametrize("name", TFLITE_CASES)
def test_float_tflite(cli, random, name):
    def weights(shape, axis=0):
        return floats(random, *shape) / 9, floats(random, shape[axis])

    model = Tflite()
    x = model.input(floats(random, *SHAPE))
    model.add(*tflite_cases(lambda shape: floats(random, *shape), weights, x)[name]()[:3], np.float32(0))
    model.save("m.tflite")
    assert_allclose(second_call(Model("m.tflite"), model.inputs[x]), model.runner("tflite")(), atol=1e-4, strict=True)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize("name", TFLITE_CASES)
def test_int8_tflite(cli, random, name, runtime):
    for _ in range(12):
        source, model = int8(random, SHAPE), Tflite()

        def weights(shape, axis=0, source=source):
            scales = random.uniform(0.01, 0.02, shape[axis]) / np.sqrt(np.prod(shape) / shape[axis])
            bias = Quantized(
                random.integers(-999, 999, len(scales), np.int32), np.float32(scales) * np.float32(source.scale)
            )
            return Quantized(random.integers(-127, 128, shape, np.int8), scales, 0, axis), bias

        x = model.input(source)
        operator, options, operands, *own = tflite_cases(lambda shape: int8(random, shape), weights, x)[name]()
        output = int8(random, ()) if not own else source if own[0] is True else Quantized(source.values, *own[0])
        model.add(operator, options, operands, output._replace(scale=output.scale * (4 if "multiply" in name else 1)))
        model.save("m.tflite")
        ours, theirs = second_call(Model("m.tflite", runtime=runtime), source.values), model.runner(runtime)()
        assert_allclose(ours, theirs, atol=name == "softmax", rtol=0, strict=True)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize("name", ["quantize", "requantize", "to uint8", "dequantize"])
def test_tflite_s_conversions(cli, random, name, runtime):
    for _ in range(12):
        source, model, output = int8(random, SHAPE), Tflite(), int8(random, ())
        if name == "quantize":
            source = np.float32(random.integers(-300, 300, SHAPE) / 2) * np.float32(output.scale)  # many near ties
        elif name == "to uint8":
            output = Quantized(np.uint8(0), output.scale, output.zero + 128)
        x = model.input(source)
        model.add(
            "DEQUANTIZE" if name == "dequantize" else "QUANTIZE",
            None,
            [x],
            np.float32(0) if name == "dequantize" else output,
        )
        model.save("m.tflite")
        ours = Model("m.tflite", runtime=runtime)(model.inputs[x], check=(theirs := model.runner(runtime)()))
        assert_allclose(ours, theirs, atol=2e-6, rtol=0, strict=True)


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_float_onnx(cli, random, name):
    model = Onnx(floats(random, 2, 4, 9, 8), opset=20)
    FLOAT_CASES[name](model, random)
    assert_allclose(second_call(Model(model.save("m.onnx")), model.x), model.run(), atol=1e-5, rtol=1e-5, strict=True)


def qdq_cases(model, random, dtype):
    def quantization(scale=1):
        return np.float32(scale * random.uniform(0.02, 0.06)), dtype(random.integers(40, 200) + np.iinfo(dtype).min)

    def pair(name, own=None):
        own = own or quantization()
        return model.add("DequantizeLinear", model.add("QuantizeLinear", name, *own), *own)

    def weighted(operator, x, shape, **attributes):
        """Seven bits, as ONNX Runtime's kernels for AVX2 saturate on eight."""
        scales = np.float32(random.uniform(0.02, 0.04, shape[0]) / np.sqrt(np.prod(shape[1:])))
        w = model.add(
            "DequantizeLinear", random.integers(-63, 64, shape, np.int8), scales, np.zeros(shape[0], np.int8), axis=0
        )
        b = model.add("DequantizeLinear", random.integers(-999, 999, shape[0], np.int32), scales * first[0], axis=0)
        return model.add(operator, x, w, b, **attributes)

    x = pair("x", first := quantization())
    return {
        "conv": lambda: pair(weighted("Conv", x, (8, 16, 3, 3), pads=[1, 0, 0, 1])),
        "dense": lambda: pair(weighted("Gemm", pair(model.add("Flatten", x), first), (200, 16 * 23 * 20), transB=1)),
        "add": lambda: pair(model.add("Add", x, pair(model.add("Transpose", "x", perm=[0, 1, 2, 3])))),
        "multiply": lambda: pair(model.add("Mul", x, pair(model.add("Tanh", "x"))), quantization(2)),
        "mean": lambda: pair(model.add("GlobalAveragePool", x), quantization(0.05)),
        "max": lambda: pair(model.add("MaxPool", x, kernel_shape=[2, 2]), first),
        "sigmoid": lambda: pair(model.add("Sigmoid", x), quantization(0.2)),
        "leaky": lambda: pair(model.add("LeakyRelu", x, alpha=0.1)),
        "relu": lambda: pair(model.add("Relu", x)),
        "concat": lambda: pair(model.add("Concat", x, pair("x"), axis=1)),
    }


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", list(qdq_cases(Onnx(np.float32(0)), np.random.default_rng(0), np.uint8)))
def test_onnx_s_qdq_form(cli, random, name, dtype):
    for _ in range(12):
        model = Onnx(2 * floats(random, 2, 16, 23, 20))
        qdq_cases(model, random, dtype)[name]()
        assert_array_equal(second_call(Model(model.save("m.onnx")), model.x), model.run(), strict=True)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnx_runtime_s_own_quantiser_makes(cli, random, form):
    from onnxruntime import quantization

    model = Onnx(floats(random, 1, 3, 32, 32))
    stem = model.add(
        "MaxPool",
        model.add("Relu", model.add("Conv", "x", floats(random, 16, 3, 3, 3) / 4, floats(random, 16))),
        kernel_shape=[2, 2],
    )
    branch = model.add("Conv", stem, floats(random, 16, 16, 3, 3) / 9, floats(random, 16), pads=[1] * 4)
    pooled = model.add("Flatten", model.add("GlobalAveragePool", model.add("Relu", model.add("Add", stem, branch))))
    model.add("Gemm", pooled, floats(random, 40, 16), floats(random, 40), transB=1)
    batches = iter([{"x": model.x}])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(
        model.save("floats.onnx"),
        "m.onnx",
        reader,
        getattr(quantization.QuantFormat, form),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    import onnxruntime

    assert_array_equal(Model("m.onnx")(model.x), onnxruntime.InferenceSession("m.onnx").run(None, {"x": model.x})[0])
