"""A reader accounts for all that a model file says: it gives the right values, or refuses the operator by name."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from PIL import Image

from convcli import ConvError, Model
from tests import reference
from tests.onnx_cases import FLOAT_CASES, floats
from tests.runtimes import Onnx


def refusal(cli, model):
    np.save("x.npy", model.x)
    return cli.error(f"run x.npy --model {model.save('m.onnx')}")


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_no_operator_overlooks_an_unknown_attribute_or_input(cli, random, name):
    model = Onnx(floats(random, 2, 4, 9, 8), opset=20)
    FLOAT_CASES[name](model, random)
    last = model.nodes[-1]
    last.attribute.append(helper.make_attribute("novelty", 3))
    assert f"{last.op_type} is not supported: it has novelty = 3" in refusal(cli, model)
    if last.op_type != "Concat":
        last.attribute.pop()
        last.input.extend([""] * (7 - len(last.input)) + ["x"])
        assert f"{last.op_type} is not supported: it has an extra input, number 8" in refusal(cli, model)


@pytest.mark.parametrize(
    ("operator", "constants", "attributes", "reason"),
    [
        ("Gemm", [(6, 4), (3, 4)], {}, "its bias differs from row to row"),
        ("Gemm", [(6, 4)], {"alpha": 2.0}, "it has alpha = 2.0"),
        ("Gemm", [(6, 4), (4,)], {"beta": 0.5}, "it has beta = 0.5"),
        ("Gemm", [(3, 6)], {"transA": 1}, ""),
        ("QuantizeLinear", [(3, 2)], {"block_size": 3}, ""),
        ("QuantizeLinear", [(3,)], {"axis": 0}, "a scale for each channel"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(cli, random, operator, constants, attributes, reason):
    model = Onnx(floats(random, 3, 6), opset=21)
    model.add(operator, "x", *(abs(floats(random, *shape)) for shape in constants), **attributes)
    message = refusal(cli, model)
    assert f"layer 1: {operator} is not supported" in message and reason in message


def test_an_attribute_at_its_default_changes_nothing(cli, random):
    model = Onnx(x := floats(random, 3, 6))
    model.add("Gemm", "x", w := floats(random, 6, 4), b := floats(random, 1, 4), alpha=1.0, beta=1.0, transA=0)
    assert_allclose(Model(model.save("m.onnx"))(x), x @ w + b, atol=1e-5)


def test_output_dtype_gives_the_type_of_a_quantised_tensor(cli, random):
    model = Onnx(x := floats(random, 1, 2, 4, 4), opset=21)
    model.add("QuantizeLinear", "x", np.float32(0.01), output_dtype=TensorProto.INT8)
    expected = np.rint(x / np.float32(0.01)).clip(-128, 127).astype(np.int8)
    assert_array_equal(Model(model.save("m.onnx"))(x), expected, strict=True)


@pytest.mark.parametrize("opset", [10, 13, 18, 19])
def test_quantised_weights_on_floats_at_any_opset(cli, random, opset):
    model, stored = Onnx(x := floats(random, 1, 2, 5, 5), opset), random.integers(-128, 128, (3, 2, 3, 3), np.int8)
    model.add("Conv", "x", model.add("DequantizeLinear", stored, np.float32(0.01), np.int8(3)))
    assert_allclose(Model(model.save("m.onnx"))(x), reference.conv(x, (stored - 3.0) * 0.01), atol=1e-5)


@pytest.mark.parametrize(("bias_scale", "axis"), [(0.05, 0), (0.001, 1)])
def test_a_bias_s_own_scale_and_the_axis_of_scales_count(cli, random, bias_scale, axis):
    model, steps = Onnx(x := floats(random, 1, 3, 5, 5), opset=19), (np.float32(0.1), np.int8(0))
    scales = np.float32([0.01, 0.01, 0.01] if axis == 0 else [0.01, 0.02, 0.005])
    inner = model.add("DequantizeLinear", model.add("QuantizeLinear", "x", *steps), *steps)
    w = model.add("DequantizeLinear", random.integers(-99, 99, (3, 3, 2, 2), np.int8), scales, axis=axis)
    b = model.add("DequantizeLinear", np.int32([40, -70, 90]), np.float32(bias_scale))
    model.add("QuantizeLinear", model.add("Conv", inner, w, b), np.float32(0.137), np.int8(0))
    expected = ReferenceEvaluator(model.proto()).run(None, {"x": x})[0]
    assert_array_equal(Model(model.save("m.onnx"))(x), expected)


@pytest.mark.parametrize("free", ["batch", None, -1])
def test_each_way_to_write_a_free_size(cli, random, free):
    model = Onnx(x := floats(random, 3, 2, 4, 5), shape=[free, 2, free, free])
    model.add("Relu", "x")
    assert_array_equal(Model(model.save("m.onnx"))(x), x.clip(0))


def test_one_of_several_outputs_has_to_be_chosen(cli, random):
    model = Onnx(x := floats(random, 1, 2, 4, 4))
    model.add("Tanh", model.add("Relu", "x", name="scores"), name="boxes")
    proto = model.proto()
    proto.graph.output.append(helper.make_empty_tensor_value_info("scores"))
    onnx.save(proto, "m.onnx")
    np.save("x.npy", x)
    assert "--until 2 for 'boxes', --until 1 for 'scores'" in cli.error("run x.npy --model m.onnx -o y.npy")
    assert_array_equal(cli.array("run x.npy --model m.onnx --until 1"), x.clip(0))
    cli.ok("run x.npy --model m.onnx --dump d")
    cli.ok("run x.npy --model m.onnx --check d")
    with pytest.raises(ConvError, match="until=1 for 'scores'"):
        Model("m.onnx")(x)


def test_a_quantised_average_pool_is_refused(cli, random):
    model, quantization = Onnx(floats(random, 1, 2, 4, 4)), (np.float32(0.1), np.uint8(128))
    x = model.add("DequantizeLinear", model.add("QuantizeLinear", "x", *quantization), *quantization)
    model.add("QuantizeLinear", model.add("AveragePool", x, kernel_shape=[2, 2]), *quantization)
    assert "layer 2: AveragePool is not supported" in refusal(cli, model)


def test_an_operator_whose_second_output_is_used_is_refused(cli, random):
    model = Onnx(floats(random, 1, 2, 4, 4))
    model.add("MaxPool", "x", kernel_shape=[2, 2])
    model.nodes[-1].output.append("indices")
    model.add("Cast", "indices", to=TensorProto.FLOAT)
    assert "MaxPool is not supported: the model uses more than its first output" in refusal(cli, model)


def test_an_identity_may_stand_between_dequantised_weights_and_their_layer(cli, random):
    model, stored = Onnx(x := floats(random, 1, 2, 5, 5)), random.integers(-128, 128, (3, 2, 3, 3), np.int8)
    model.add("Conv", "x", model.add("Identity", model.add("DequantizeLinear", stored, np.float32(0.01))))
    assert_allclose(Model(model.save("m.onnx"))(x), reference.conv(x, stored * 0.01), atol=1e-5)


def test_weights_from_an_unknown_operator_are_refused(cli, random):
    model = Onnx(floats(random, 1, 2, 4, 4))
    model.add("Conv", "x", model.add("RandomNormalLike", floats(random, 3, 2, 2, 2)))
    message = refusal(cli, model)
    assert "Conv is not supported" in message and "RandomNormalLike" in message


def test_a_missing_file_of_weights_is_named(cli, random):
    model = Onnx(floats(random, 1, 2, 4, 4))
    model.add("Add", "x", floats(random, 1, 2, 4, 4))
    onnx.save(model.proto(), "m.onnx", save_as_external_data=True, location="weights.data", size_threshold=0)
    Path("weights.data").unlink()
    assert "weights are in the file weights.data, which is missing" in cli.error("shape --model m.onnx")


def test_shape_invents_nothing_behind_an_unknown_operator(cli, random):
    model = Onnx(floats(random, 1, 2, 8, 8))
    unknown = model.add("Mystery", model.add("Relu", "x"), domain="com.microsoft")
    model.add("Relu", model.add("Conv", unknown, floats(random, 4, 7, 3, 3)))
    layers = cli.json(f"shape --model {model.save('m.onnx')}")["layers"]
    assert [layer["output_shape"] for layer in layers] == [[1, 2, 8, 8], None, None, None]
    assert re.findall(r"Layer \d.*", cli.ok("shape --model m.onnx")) == ["Layer 2: Mystery is not supported."]
    assert "not known" in cli.error("shape --model m.onnx --plain")


def test_the_total_of_folded_constants_is_limited(cli, random, monkeypatch):
    monkeypatch.setattr("convcli.limits.FOLDED_VALUES", 10**6)
    model = Onnx(floats(random, 1, 1, 4, 4))
    for _ in range(3):
        model.add("ConstantOfShape", np.int64([600_000]))
    model.add("Relu", "x")
    assert "but the limit is" in cli.error(f"show {model.save('m.onnx')}")


@pytest.mark.parametrize("flags", ["", "--scale 1/255", "--mean 3"])
def test_the_hint_for_a_picture_and_an_int8_model_works(cli, random, samples, flags):
    pixels = random.integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    command = f"run a.png --model {samples}/models/tiny.tflite"
    message = cli.error(f"{command} {flags}")
    assert not flags or f"Remove {flags.split()[0]}" in message
    advice = re.search(r"Add (--\S+ \d+)", message)[1]
    cli.ok(f"{command} {advice} --dump d")
    assert_array_equal(np.load("d/x.npy")[0], pixels.astype(int) - 128)


def test_the_hints_for_other_inputs_work(cli, random, samples):
    model = f"--model {samples}/models/tiny.tflite"
    Image.fromarray(random.integers(0, 256, (20, 30, 3), np.uint8)).save("a.png")
    assert "Resize the picture to 12 by 12 pixels" in cli.error(f"run a.png {model}")

    stored = np.load(samples / "models/x.npy")
    scale, zero = re.search(r"scale (\S+), zero point (\S+)", cli.ok(f"show {model.split()[1]}")).groups()
    np.save("real.npy", real := (stored - float(zero)) * float(scale))
    formula = re.search(r"round\(x / \S+\) \+ -?\d+", cli.error(f"run real.npy {model}"))[0]
    assert_array_equal(eval(formula, {"round": np.rint, "x": real}), stored)

    grey = Onnx(floats(random, 1, 1, 20, 30))
    grey.add("Relu", "x")
    command = f"run a.png --model {grey.save('m.onnx')}"
    advice = re.search(r"Add (--\w+)", cli.error(command))[1]
    expected = np.asarray(Image.open("a.png")) @ [0.299, 0.587, 0.114]
    assert_allclose(json.loads(cli.ok(f"{command} {shlex.quote(advice)} --json"))["output"], [[expected]], atol=1e-3)
