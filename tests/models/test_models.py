"""Model files through the commands. Expected values are LiteRT's, stored with the samples, and onnx's evaluator's."""

import json
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from PIL import Image
from safetensors.numpy import save_file

from convcli import ConvError, Mismatch, Model
from tests import reference
from tests.onnx_cases import FLOAT_CASES, floats
from tests.runtimes import Onnx

TINY = "run x.npy --model tiny.tflite"


@pytest.fixture(autouse=True)
def models(cli, samples):
    shutil.copytree(samples / "models", ".", dirs_exist_ok=True)


def evaluated(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


def folder_verdict(cli, flags=""):
    status, out, err = cli.run(f"{TINY} {flags} --check litert --json")
    found = json.loads(out)["check"]
    assert (status, err) == (not found["match"], "")
    return found


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_each_operator_is_computed_shown_explained_checked_and_differentiated(cli, random, name):
    model = Onnx(x := floats(random, 2, 4, 9, 8), opset=20)
    FLOAT_CASES[name](model, random)
    np.save("x.npy", x)
    command = f"run x.npy --model {model.save('m.onnx')}"
    out = cli.array(command)
    if name != "transposed":  # The evaluator fails on its groups. The peers' tests hold it against ONNX Runtime.
        assert_allclose(out, evaluated(model.proto(), x), atol=1e-5, rtol=1e-5)
    assert "output" in cli.ok(f"{command} --steps")
    assert cli.json(f"{command} --explain {','.join(['-1'] * out.ndim)}")["explain"]["value"] == pytest.approx(
        out.flat[-1], abs=1e-5
    )
    np.save("dout.npy", dout := floats(random, *out.shape))
    cli.ok(f"{command} --dout dout.npy --dump d")
    assert cli.json(f"{command} --dout dout.npy --check d --check dx=d/dx.npy")["check"]["match"]
    np.save("wrong.npy", out + floats(random, *out.shape))
    assert cli.run(f"{command} --check wrong.npy")[0] == 1
    direction, step, function = floats(random, *x.shape), 1e-3, Model("m.onnx")
    slope = ((function(x + step * direction) - function(x - step * direction)) * dout).sum() / (2 * step)
    assert (np.load("d/dx.npy") * direction).sum() == pytest.approx(slope, rel=0.05, abs=0.2)


def test_an_int8_model_equals_litert_in_every_layer(cli):
    cli.ok(f"{TINY} --runtime xnnpack --dump golden")
    for number in range(1, 7):
        assert_allclose(
            np.load(f"golden/{number}.out.npy"), np.load(f"litert/{number}.out.npy"), 0, number == 6, strict=True
        )
    layers = cli.json("shape --model tiny.tflite")["layers"]
    assert [each["layer"] for each in layers] == ["conv", "conv", "add", "mean", "dense", "activation"]
    assert (layers[0]["name"], layers[0]["parameters"]) == ("stem/Relu;stem/Conv2D", 8 * 27 + 8)
    for until in range(1, 7):
        assert "output" in cli.ok(f"{TINY} --until {until} --steps --explain {'0,0' if until > 3 else '0,0,0,0'}")


def test_the_runtime_of_a_folder_is_named(cli):
    found = folder_verdict(cli)
    assert found["runtimes"] == ["xnnpack", "onnxruntime"] and found["first_mismatch"] == found["mismatches"][0]
    assert folder_verdict(cli, "--runtime xnnpack")["first_mismatch"] is None


def test_a_folder_s_files_may_be_missing_renamed_and_in_any_form(cli):
    first, second, third = (np.load(f"litert/{number}.out.npy") for number in (1, 2, 3))
    for number in (1, 2, 3, 5):
        Path(f"litert/{number}.out.npy").unlink()
    np.save("litert/stem_Relu_stem_Conv2D.npy", first.transpose(0, 3, 1, 2))
    np.savetxt("litert/3.out.txt", third.ravel(), "%d")
    Path("litert/notes.md").write_text("not an array")
    out = cli.ok(f"{TINY} --runtime xnnpack --check litert")
    assert out.count("no file") == 2 and "notes.md" in out
    second.transpose(0, 3, 1, 2).tofile("litert/2.out.bin")
    found = folder_verdict(cli, "--runtime xnnpack")
    assert found["first_mismatch"] == 2 and "channels first" in found["causes"][0]["explanation"]


@pytest.mark.parametrize("missing", ["", "2"])
def test_a_fault_does_not_spread_and_its_flags_reproduce_it(cli, missing):
    shutil.rmtree("litert")
    cli.ok(f"{TINY} --amend '2: --flip' --dump litert")
    for path in Path("litert").glob(f"{missing}.*"):
        path.unlink()
    found = folder_verdict(cli)
    assert (
        found["mismatches"] == [3 if missing else 2]
        and "in layer 2, the kernel is flipped" in found["causes"][0]["explanation"]
    )
    assert folder_verdict(cli, shlex.join(found["causes"][0]["flags"]))["match"]


def test_a_softmax_may_be_one_off_but_not_two(cli):
    ours = cli.array(TINY)
    for step, status in ((1, 0), (2, 1)):
        np.save("y.npy", ours + np.int8(step))
        assert cli.run(f"{TINY} --check y.npy")[0] == status


def test_a_picture_is_put_into_the_model_s_layout(cli, samples):
    pixels = np.asarray(Image.open(samples / "image.png"), np.float32)[None] / 255
    expected = evaluated(onnx.load("tiny.onnx"), pixels.transpose(0, 3, 1, 2))
    assert_allclose(cli.array(f"run {samples}/image.png --model tiny.onnx --scale 1/255"), expected, atol=1e-5)
    assert_allclose(Model("tiny.onnx", layout="nhwc")(pixels.repeat(3, 0)), expected.repeat(3, 0), atol=1e-5)
    from_keras = Onnx(pixels)
    from_keras.add("Relu", from_keras.add("Transpose", "x", perm=[0, 3, 1, 2]))
    out = cli.array(f"run {samples}/image.png --model {from_keras.save('k.onnx')} --scale 1/255 --mean 0,0,0.5")
    assert_allclose(out, (pixels - np.float32([0, 0, 0.5])).clip(0).transpose(0, 3, 1, 2), atol=1e-6)


def test_a_wrong_input_is_told_what_the_model_takes(cli, samples):
    x = np.load("x.npy")
    for wrong in (x[:, :5], x.repeat(2, 0), x / 3, x.view(np.uint8) // 2, x.astype(int) * 9):
        np.save("wrong.npy", wrong)
        assert "takes (1, 12, 12, 3) int8" in cli.error("run wrong.npy --model tiny.tflite")
    assert "takes (any, 3, 48, 64) float32" in cli.error(f"run {samples}/photo.jpg --model tiny.onnx")
    np.save("wide.npy", x[0].astype(float))
    assert_array_equal(cli.array("run wide.npy --model tiny.tflite"), cli.array(TINY))


def test_another_operator_is_listed_and_refused(cli, random):
    model = Onnx(x := floats(random, 1, 2, 6, 6))
    model.add("Relu", model.add("DepthToSpace", model.add("Conv", "x", w := floats(random, 4, 2, 3, 3)), blocksize=2))
    np.save("x.npy", x)
    command = f"run x.npy --model {model.save('m.onnx')}"
    assert "layer 2: DepthToSpace is not supported" in cli.error(f"{command} --dump d")
    assert [each["output_shape"] for each in cli.json("shape --model m.onnx")["layers"][1:]] == [[1, 1, 8, 8]] * 2
    assert "2 DepthToSpace" in cli.ok("shape --model m.onnx")
    assert_allclose(cli.array(f"{command} --until 1"), reference.conv(x, w), atol=1e-5)
    with pytest.raises(ConvError, match="add until=1"):
        Model("m.onnx")(x)


@pytest.mark.parametrize("name", ["tiny.tflite", "tiny.onnx"])
def test_a_damaged_file_is_refused_or_read_but_never_crashes(cli, name, random):
    data, damaged = Path(name).read_bytes(), Path(f"damaged{Path(name).suffix}")
    for size in (0, 7, 100, len(data) // 2, len(data) - 9):
        damaged.write_bytes(data[:size])
        assert damaged.name in cli.error(f"shape --model {damaged}")
    if name.endswith("onnx"):
        np.save("x.npy", np.zeros((1, 3, 48, 64), np.float32))
    for _ in range(150):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=2)] = random.integers(256, size=2)
        damaged.write_bytes(changed.tobytes())
        status, _, err = cli.run(f"run x.npy --model {damaged} -q")
        assert status in (0, 2) and "internal" not in err, err


def test_cycles_huge_constants_and_outside_data_are_refused(cli, random):
    cycle, huge, outside = (Onnx(floats(random, 1, 2, 4, 4)) for _ in range(3))
    cycle.add("Relu", cycle.add("Add", "x", "t1"))
    assert "cycle" in cli.error(f"shape --model {cycle.save('m.onnx')}")
    huge.add("Add", "x", huge.add("ConstantOfShape", np.int64([10**5, 10**5])))
    assert "but the limit is" in cli.error(f"shape --model {huge.save('m.onnx')}")
    outside.add("Add", "x", floats(random, 1, 2, 4, 4))
    Path("inner").mkdir()
    onnx.save(proto := outside.proto(), "inner/m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    cli.ok("shape --model inner/m.onnx")
    Path("inner/data").rename("data")
    Path("inner/data").symlink_to("../data")
    assert "outside the model's folder" in cli.error("shape --model inner/m.onnx")
    next(each for each in proto.graph.initializer[0].external_data if each.key == "location").value = "../data"
    Path("inner/m.onnx").write_bytes(proto.SerializeToString())
    assert "outside the model's folder" in cli.error("shape --model inner/m.onnx")


def test_names_stay_text(cli, random):
    model, name = Onnx(floats(random, 1, 2, 4, 4)), "../[red]*/ \x1b[2J"
    model.add("Relu", "x", name=name)
    np.save("x.npy", model.x)
    out = cli.ok(f"show {model.save('m.onnx')}")
    assert "../[red]*/ \\x1b[2J" in out and "\x1b" not in out
    cli.ok("run x.npy --model m.onnx --dump d --format h")
    assert sorted(path.name for path in Path("d").iterdir()) == ["1.out.h", "out.h", "x.h"]


def test_show_lists_an_archive(cli):
    arrays = {f"block{number}.weight": np.zeros((2, 3), np.float16) for number in range(300)}
    np.savez("a.npz", **arrays)
    save_file(arrays, "a.safetensors")
    for name in ("a.npz", "a.safetensors"):
        assert cli.ok(f"show {name}").count("2x3") == len(cli.json(f"show {name}")["arrays"]) == 300
        assert len(cli.error(f"conv {name} -k 1")) < 400


def test_flags_that_do_not_go_together(cli):
    assert "both --model and layers" in cli.error(f"{TINY} --layer pool")
    assert "Add --model" in cli.error("run x.npy --layer pool --runtime xnnpack")
    assert "a number from 1 to 6" in cli.error(f"{TINY} --until 7")
    assert "did you mean xnnpack" in cli.error(f"{TINY} --runtime xnpack")
    assert "is an input" in cli.error(f"{TINY} --check litert -o litert/6.out.npy")
    Path("empty").mkdir()
    assert "has no file with the output of a layer" in cli.error(f"{TINY} --check empty")


def test_a_model_in_python_can_be_called_again_and_checked(random):
    model, proto = Model("tiny.onnx"), onnx.load("tiny.onnx")
    for images in (1, 3, 1):
        x = floats(random, images, 3, 48, 64)
        assert_allclose(model(x, check=evaluated(proto, x)), evaluated(proto, x), atol=1e-5)
    with pytest.raises(Mismatch, match="flip"):
        stem = onnx.numpy_helper.to_array(proto.graph.initializer[0])[..., ::-1, ::-1]
        proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(stem.copy(), "c0"))
        model(x, check=evaluated(proto, x))


@pytest.mark.parametrize("is_read_twice", [False, True])
def test_an_activation_leaves_what_another_layer_reads(random, is_read_twice):
    """Its filters are many for its maps, so the cores share them out too."""
    model = Onnx(x := floats(random, 1, 64, 6, 6))
    maps = model.add("Conv", "x", floats(random, 384, 64, 3, 3), floats(random, 384))
    clipped = model.add("Clip", maps, np.float32(-1), np.float32(6))
    model.add("Add", clipped, maps if is_read_twice else clipped)
    assert_allclose(Model(model.save("m.onnx"))(x), evaluated(model.proto(), x), atol=2e-4)


@pytest.fixture
def tiny(cli, samples):
    """The command for the sample int8 model, whose dump is in `dump`."""
    line = f"run {samples}/models/x.npy --model {samples}/models/tiny.tflite"
    cli.ok(f"{line} --dump dump")
    return line


@pytest.mark.parametrize("stage", ["1.acc", "1.multiplier", "2.W"])
def test_every_stage_in_a_folder_is_checked(cli, tiny, stage):
    assert "tflite" in cli.json(f"{tiny} --check dump")["check"]["runtimes"]
    np.save(f"dump/{stage}", np.load(f"dump/{stage}.npy") // 2)
    status, out, _ = cli.run(f"{tiny} --check dump --json")
    found = json.loads(out)["check"]
    assert (status, found["stage"], found["runtimes"]) == (1, stage, [])


def test_flat_files_with_channels_first_match_once_that_is_said(cli, tiny):
    os.mkdir("port")
    for number in (1, 2):
        np.load(f"dump/{number}.out.npy").transpose(0, 3, 1, 2).tofile(f"port/{number}.out.bin")
    assert "add: --output-layout nchw" in cli.run(f"{tiny} --check port")[1]
    cli.ok(f"{tiny} --check port --output-layout nchw")
    os.rename("port/1.out.bin", "port/0.out.bin")
    assert "numbered from 1" in cli.error(f"{tiny} --check port")


def test_a_raw_input_takes_the_model_s_type_and_shape(cli, tiny, samples):
    np.load("dump/x.npy").tofile("x.bin")
    assert np.array_equal(cli.array(f"run x.bin --model {samples}/models/tiny.tflite"), np.load("dump/out.npy"))


def test_a_model_keeps_nothing_of_one_call_for_the_next(cli, random):
    model = Onnx(floats(random, 1, 3, 6, 5))
    padded = model.add("Pad", "x", np.int64([0, 0, 1, 0, 0, 0, 0, 2]))
    maps = model.add("Relu", model.add("Conv", padded, floats(random, 4, 3, 3, 3), floats(random, 4)))
    model.add("Flatten", model.add("Add", maps, model.add("Conv", maps, floats(random, 4, 1, 1, 1), group=4)))
    function, inputs = Model(model.save("m.onnx")), [floats(random, 1, 3, 6, 5) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(function, inputs))
    assert_allclose(results, [evaluated(model.proto(), x) for x in inputs], atol=1e-4)


def test_a_softmax_keeps_its_slack_when_it_is_dequantised(random):
    model, inner, outer = (
        Onnx(x := 2 * floats(random, 1, 10)),
        (np.float32(0.05), np.uint8(128)),
        (np.float32(1 / 256), np.uint8(0)),
    )
    scores = model.add("DequantizeLinear", model.add("QuantizeLinear", "x", *inner), *inner)
    model.add("DequantizeLinear", model.add("QuantizeLinear", model.add("Softmax", scores), *outer), *outer)
    function = Model(model.save("m.onnx"))
    function(x, check=function(x) + np.float32(1 / 256))
    with pytest.raises(Mismatch):
        function(x, check=function(x) + np.float32(2 / 256))


def test_a_saturated_softmax_of_another_class_has_no_cause(cli):
    classes = cli.array(TINY).size
    for winner in range(classes):
        np.save("y.npy", np.where(np.arange(classes) == winner, 127, -128).astype(np.int8))
        assert json.loads(cli.run(f"{TINY} --check y.npy --json")[1])["check"]["causes"] == []
