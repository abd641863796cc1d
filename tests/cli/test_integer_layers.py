"""Integer layers through the commands: their files, summaries and working."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests import integer_reference as exact
from tests import reference

SCALES = "--input-scale 0.5 --input-zero -3 --output-scale 7 --output-zero 2"
LAYERS = [
    f"conv -k w.npy --kernel-scale 0.1,0.2 --bias 5,-900 --pad 1 --activation relu {SCALES}",
    f"conv -k w.npy --kernel-zero 1,2 --kernel-scale 0.1 --transposed --stride 2 --rounding float32 {SCALES}",
    "conv -k 1,2,1 --right-shift 2,1 --dtype uint9 --overflow wrap",
    "conv -k 1,2,1 --dtype int9 --overflow saturate",
    f"pool --mode avg --size 3 --pad 1 --stride 1 {SCALES}",
    f"pool --pad 1 --rounding float64 {SCALES}",
    "add --with 0 --input-scale 0.1,0.3 --input-zero 1,2 --output-scale 0.5 --rounding single",
    f"activation relu {SCALES}",
]


@pytest.fixture
def x(cli, random):
    np.save("w.npy", random.integers(-128, 128, (2, 2, 3, 3), np.int8))
    x = random.integers(-128, 128, (1, 2, 5, 6), np.int8)
    np.save("x.npy", x)
    return x


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_is_shown_explained_dumped_and_checked(cli, x, layer):
    command = f"run x.npy --layout nchw --layer '{layer}'"
    out = cli.array(f"{command} --dump d --format hex")
    accumulators = cli.array("show d/1.acc.hex")
    assert_array_equal(cli.array("show d/out.hex"), out, strict=True)
    explained = cli.json(f"{command} --explain 0,1,1,2")["explain"]
    assert (explained["value"], explained["accumulator"]) == (out[0, 1, 1, 2], accumulators[0, 1, 1, 2])
    assert re.search(rf"overflow +\S+ (fits|is \w+ to {out[0, 1, 1, 2]} in)", cli.ok(f"{command} --explain 0,1,1,2"))
    assert "1.output" in cli.ok(f"{command} --steps") and cli.ok(
        f"shape --h 5 --w 6 --c 2 --layout nchw --layer '{layer}'"
    )
    np.save("floats.npy", out.astype(np.float32))
    assert cli.json(f"{command} --check d/out.hex --check floats.npy")["check"]["match"]
    np.save("floats.npy", out + np.float32(np.arange(out.size) == 7).reshape(out.shape))
    assert cli.run(f"{command} --check floats.npy")[0] == 1
    assert "has no gradient" in cli.error(f"{command} --dout ones")


def test_the_dump_is_all_that_a_kernel_needs(cli, x):
    flags = f"--kernel-zero 4 --kernel-scale 0.003,1e-12 --bias 5,-900 --pad 1 --activation relu6 {SCALES}"
    cli.ok(f"conv x.npy --layout nchw -k w.npy {flags.replace('scale 7', 'scale 0.07')} --dump d")
    d = {path.stem: np.load(path) for path in Path("d").iterdir()}
    assert_array_equal(d["col"].astype(int) @ d["col_W"] + d["b"], d["acc"].transpose(0, 2, 3, 1).reshape(-1, 2))
    assert d["clamp"].tolist() == [2, 88] and (d["multiplier"][1], d["shift"][1]) == (0, 0)
    assert (d["input_zero"].tolist(), d["kernel_zero"].tolist()) == ([-3], [4, 4])
    factors = list(map(exact.Factor, d["multiplier"], d["shift"], strict=False))
    assert_array_equal(
        np.clip(exact.finish(d["acc"], factors, "double", "int64", "error", d["output_zero"].item()), *d["clamp"]),
        d["out"],
    )
    assert "another dump" in cli.error("conv x.npy --layout nchw -k w.npy --dump d")


def test_the_summary_counts_bits_and_saturated_values(cli):
    np.save("x.npy", np.uint8([[10, 200, 0, 255]]))
    command = "conv x.npy -k 2,-1 --bias 1 --dtype int9 --overflow saturate"
    (layer,) = cli.json(command)["layers"]
    assert (layer["worst_accumulator_bits"], layer["accumulator_bits"], layer["saturated"]) == (10, 10, 1)
    summary = " ".join(cli.ok(command).split())
    assert "10 bits at worst (-254 to 511), and 10 for this input (-254 to 401)" in summary
    assert "1 of 3 values saturated to int9" in summary
    assert cli.json("conv 0.5,9.5,-9.5 -k 1 --dtype int4 --overflow wrap")["layers"][0]["wrapped"] == 2


@pytest.mark.parametrize(
    ("dtype", "words"),
    [("int2", ["1", "2"]), ("int5", ["01", "1e"]), ("uint12", ["001", "ffe"]), ("int33", ["000000001", "1fffffffe"])],
)
@pytest.mark.parametrize("extension", ["hex", "mem"])
def test_words_have_their_width(cli, dtype, words, extension):
    command = f"conv 1,-2 -k 1 --dtype {dtype} --overflow wrap"
    out = cli.array(command)
    cli.ok(f"{command} -o y.{extension}")
    assert Path(f"y.{extension}").read_text().splitlines()[1:] == words
    Path("bare.hex").write_text("\n".join(words) + "\n")
    assert cli.json(f"{command} --check bare.hex")["check"]["match"]
    cli.ok(f"pool y.{extension} --size 1 -o again.hex")
    assert Path("again.hex").read_text() == Path(f"y.{extension}").read_text()
    assert_array_equal(cli.array("show again.hex"), out, strict=True)


def test_a_declared_word_is_the_input_s_type(cli):
    Path("x.csv").write_text("2000,-2000\n")
    assert cli.array(f"conv x.csv:int12 -k 4 --multiplier {2**30} --shift 0").tolist() == [[2047, -2048]]
    assert "does not fit in the input's type, int12" in cli.error("conv x.csv:int12 -k 1 --input-zero 2048")


def test_a_chain_of_floats_and_integers_is_checked(cli, random):
    np.save("x.npy", random.normal(0, 30, (1, 2, 9, 9)).astype(np.float32))
    layers = ["activation relu --dtype int7 --overflow saturate --rounding floor", "conv -k 1,3 --right-shift 1"]
    command = f"run x.npy --layout nchw --layer '{layers[0]}' --layer '{layers[1]}' --layer 'conv -k 0.1'"
    whole = np.floor(np.load("x.npy").clip(0, 63))
    np.save("theirs.npy", (whole[..., :-1] + 3 * whole[..., 1:]) // 2 * np.float32(0.1))
    assert cli.json(f"{command} --check theirs.npy")["check"]["match"]


def test_pictures_keep_the_levels_that_the_layer_made(cli, samples):
    pixels = np.asarray(Image.open(samples / "image.png"), int)
    for flags, expected in [
        ("-k 1,3 --right-shift 2", (pixels[:, :-1] + 3 * pixels[:, 1:]) >> 2),
        ("-k -1,1 --dtype uint8 --overflow saturate", np.diff(pixels, axis=1).clip(0)),
    ]:
        cli.ok(f"conv {samples}/image.png {flags} -o out.png")
        assert_array_equal(np.asarray(Image.open("out.png")), expected)
    Image.new("RGBA", (4, 4)).save("alpha.png")
    assert "--alpha channel" in cli.error("conv alpha.png -k 1,3 --right-shift 2")


@pytest.mark.parametrize(
    "bug", ["wrong sign", "shift of the first filter", "clamped at -127", "uint8", "double-floor", "floor-double"]
)
def test_bugs_of_a_port_are_named(cli, random, bug):
    x = random.integers(-128, 128, (1, 3, 12, 12), np.int8)
    np.save("x", x)
    w = random.integers(-127, 128, (3, 3, 3, 3), np.int8)
    np.save("w", w)
    multiplier, bits = np.array([[[1500000001]], [[1200000007]], [[1900000003]]]), np.array([[[6]], [[7]], [[8]]])
    sums = reference.conv(x.astype(int) - 9, w, pad=[(1, 1)] * 2, value=-18 if bug == "wrong sign" else 0)
    high = (sums * multiplier + (0 if bug == "floor-double" else 2**30)) >> 31
    used = bits[0] if "shift" in bug else bits
    out = high >> used if bug == "double-floor" else np.sign(high) * ((abs(high) + (1 << used - 1)) >> used)
    out = out.clip(-127 if "127" in bug else -128, 127) + 128 * (bug == "uint8")
    out.astype(np.uint8).tofile("theirs.bin")
    flags = "--pad 1 --input-zero 9 --multiplier 1500000001,1200000007,1900000003 --shift -6,-7,-8"
    report = json.loads(cli.run(f"conv x.npy --layout nchw -k w.npy {flags} --check theirs.bin --json")[1])
    assert bug in report["check"]["causes"][0]["explanation"]
