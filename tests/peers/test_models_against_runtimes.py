"""Each operator of a model file against its runtime: integers to the bit, and floats to rounding."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convcli import Model
from tests import tflite_cases
from tests.onnx_cases import FLOAT_CASES, QUANTIZED_CASES, floats, quantized_model
from tests.runtimes import RESOLVERS, Onnx, Tflite

pytestmark = pytest.mark.peers
SHAPE = (2, 23, 20, 16)


def second_call(model, x):
    """Nothing of an earlier input may stay in what the model keeps."""
    model(np.flip(x))
    return model(x)


@pytest.mark.parametrize("name", tflite_cases.FLOAT_CASES)
def test_float_tflite(cli, random, name):
    model = tflite_cases.float_model(random, SHAPE, name)
    model.save("m.tflite")
    assert_allclose(second_call(Model("m.tflite"), model.x), model.runner("tflite")(), atol=1e-4, strict=True)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(("name", "dtype", "bias_type"), tflite_cases.INTEGER_CASES)
def test_integer_tflite(cli, random, name, dtype, bias_type, runtime):
    for _ in range(12 if dtype == np.int8 else 4):
        model = tflite_cases.integer_model(random, SHAPE, name, dtype, bias_type)
        model.save("m.tflite")
        actual = second_call(Model("m.tflite", runtime=runtime), model.x)
        assert_allclose(actual, model.runner(runtime)(), atol=name == "softmax", rtol=0, strict=True)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(("old_type", "new_type"), tflite_cases.CONVERSIONS)
def test_tflite_s_conversions(cli, random, old_type, new_type, runtime):
    for _ in range(12):
        model = tflite_cases.conversion_model(random, SHAPE, old_type, new_type)
        model.save("m.tflite")
        expected = model.runner(runtime)()
        actual = Model("m.tflite", runtime=runtime)(model.x, check=expected)
        assert_allclose(actual, expected, atol=2e-6, rtol=0, strict=True)


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_float_onnx(cli, random, name):
    model = Onnx(floats(random, 2, 4, 9, 8), opset=20)
    FLOAT_CASES[name](model, random)
    assert_allclose(second_call(Model(model.save("m.onnx")), model.x), model.run(), atol=1e-5, rtol=1e-5, strict=True)


@pytest.mark.parametrize(("form", "name", "dtype"), QUANTIZED_CASES)
def test_quantised_onnx(cli, random, form, name, dtype):
    for _ in range(12):
        model = quantized_model(random, (2, 16, 23, 20), form, name, dtype)
        actual = second_call(Model(model.save("m.onnx")), model.x)
        assert_allclose(actual, model.run(), atol=name == "softmax", rtol=0, strict=True)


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
