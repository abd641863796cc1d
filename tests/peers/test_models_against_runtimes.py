"""Each operator of a model file against its runtime: integers to the bit, and floats to rounding."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import ConvError, Model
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


def quantized(random, shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    values, scale = random.integers(limits.min, limits.max + 1, shape, dtype), random.uniform(0.02, 0.06)
    if dtype == np.int16:
        return Quantized(values, scale / 256)
    return Quantized(values, scale, limits.min + int(random.integers(29, 227)))


@pytest.mark.parametrize("name", TFLITE_CASES)
def test_float_tflite(cli, random, name):
    def weights(shape, axis=0):
        return floats(random, *shape) / 9, floats(random, shape[axis])

    model = Tflite()
    x = model.input(floats(random, *SHAPE))
    model.add(*tflite_cases(lambda shape: floats(random, *shape), weights, x)[name]()[:3], np.float32(0))
    model.save("m.tflite")
    assert_allclose(second_call(Model("m.tflite"), model.inputs[x]), model.runner("tflite")(), atol=1e-4, strict=True)


INTEGER_CASES = [
    *((name, dtype, np.int32) for name in TFLITE_CASES for dtype in (np.int8, np.uint8)),
    *((name, np.int16, np.int64) for name in TFLITE_CASES if name not in ("sigmoid", "tanh", "softmax")),
    *((name, np.int16, np.int32) for name in ("conv", "transposed", "dense")),
    *((name, np.int16, None) for name in ("transposed", "dense")),
]


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(("name", "dtype", "bias_type"), INTEGER_CASES)
def test_integer_tflite(cli, random, name, dtype, bias_type, runtime):
    for _ in range(12 if dtype == np.int8 else 4):
        source, model = quantized(random, SHAPE, dtype), Tflite()

        def weights(shape, axis=0, source=source):
            scales = random.uniform(0.01, 0.02, shape[axis]) / np.sqrt(np.prod(shape) / shape[axis])
            kernel = Quantized(random.integers(-127, 128, shape, np.int8), scales, 0, axis)
            if dtype == np.uint8:
                kernel = Quantized(kernel.values.view(np.uint8), scales[0], 120)
            if bias_type is None:
                return kernel, -1
            bias = random.integers(-999, 999, shape[axis], bias_type)
            return kernel, Quantized(bias, np.float32(kernel.scale) * np.float32(source.scale))

        x = model.input(source)
        operator, options, operands, *rest = tflite_cases(lambda shape: quantized(random, shape, dtype), weights, x)[
            name
        ]()
        output = quantized(random, (), dtype)
        if rest == [True]:
            output = source
        elif rest:
            output = Quantized(source.values, rest[0][0], rest[0][1] + 128 + np.iinfo(dtype).min)
        model.add(operator, options, operands, output._replace(scale=output.scale * (4 if "multiply" in name else 1)))
        model.save("m.tflite")
        ours, theirs = second_call(Model("m.tflite", runtime=runtime), source.values), model.runner(runtime)()
        assert_allclose(ours, theirs, atol=name == "softmax", rtol=0, strict=True)


CONVERSIONS = [
    *((np.float32, dtype) for dtype in (np.int8, np.uint8, np.int16)),
    *((dtype, np.float32) for dtype in (np.int8, np.uint8, np.int16)),
    *((np.int8, dtype) for dtype in (np.int8, np.uint8)),
    *((dtype, np.int8) for dtype in (np.uint8, np.int16)),
    (np.int16, np.int16),
]


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(("old", "new"), CONVERSIONS)
def test_tflite_s_conversions(cli, random, old, new, runtime):
    for _ in range(12):
        model, output = Tflite(), np.float32(0) if new == np.float32 else quantized(random, (), new)
        if old == np.float32:
            source = np.float32(random.integers(-300, 300, SHAPE) / 2) * np.float32(output.scale)  # many near ties
        else:
            source = quantized(random, SHAPE, old)
        x = model.input(source)
        model.add("DEQUANTIZE" if new == np.float32 else "QUANTIZE", None, [x], output)
        model.save("m.tflite")
        theirs = model.runner(runtime)()
        ours = Model("m.tflite", runtime=runtime)(model.inputs[x], check=theirs)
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


def test_an_operator_s_code_may_be_in_either_field_and_buffer_0_an_empty_vector(cli, random):
    model = Tflite()
    x = model.input(floats(random, *SHAPE))
    model.add("MUL", ("MulOptions", {}), [x, factor := floats(random, 16)], np.float32(0))
    model.save("m.tflite")
    model.model.buffers[0].data = np.zeros(0, np.uint8)
    model.graph.tensors[x].buffer = model.graph.tensors[-1].buffer = 0
    for older, newer in ((0, 18), (18, 0)):
        model.model.operatorCodes[0].deprecatedBuiltinCode, model.model.operatorCodes[0].builtinCode = older, newer
        Path("m.tflite").write_bytes(model.packed())
        assert_array_equal(Model("m.tflite")(model.inputs[x]), model.inputs[x] * factor)


@pytest.mark.parametrize(
    ("operator", "options", "reason"),
    [
        ("MAX_POOL_2D", (POOL[0], POOL[1] | {"fusedActivationFunction": 1}), "fused_activation_function = 1"),
        ("SOFTMAX", ("SoftmaxOptions", {"beta": 2}), "its beta is not 1"),
    ],
)
def test_a_tflite_option_that_is_not_read_refuses_the_operator(cli, random, operator, options, reason):
    model = Tflite()
    x = model.input(floats(random, *SHAPE))
    model.add(operator, options, [x], np.float32(0))
    model.save("m.tflite")
    with pytest.raises(ConvError, match=f"{operator} is not supported: .*{reason}"):
        Model("m.tflite")(model.inputs[x])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
def test_onnx_runtime_s_ties_on_every_pair_of_bytes(cli, random, operator, dtype):
    first, second = (np.iinfo(dtype).min + np.indices((256, 256))).astype(dtype)
    for _ in range(60):
        scales, zeros = np.float32(random.uniform(0.02, 0.06, 3) * [1, 1, 3]), first[random.integers(20, 230, 3), 0]
        model = Onnx(first)
        steps = list(zip(scales, zeros, strict=True))
        model.add(operator, "x", *steps[0], second, *steps[1], *steps[2], domain="com.microsoft")
        assert_array_equal(Model(model.save("m.onnx"))(first), model.run())
