import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest


def test_digits_depend_only_on_the_seed(cli):
    x = cli.array("show random:20x20")
    assert x.shape == (20, 20) and set(x.flat) == set(range(10))
    assert (x == cli.array("show random:20x20 --seed 0")).all()
    assert (x != cli.array("show random:20x20 --seed 1")).any()
    assert json.loads(cli.process("show random:20x20 --json").stdout)["output"] == x.tolist()


@pytest.mark.parametrize(
    ("name", "low", "high"), [("int4", -8, 7), ("uint2", 0, 3), ("int8", -128, 127), ("int9", -256, 255)]
)
def test_integers_cover_their_type(cli, name, low, high):
    assert set(cli.array(f"show random:{name}:100x100").flat) == set(range(low, high + 1))


def test_the_widest_integers(cli):
    assert cli.array("show random:uint64:10x10").max() > 2**63
    assert cli.array("show random:10x10:int64").min() < -(2**62)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", "f2"), ("bfloat16", "f4"), ("float32", "f4"), ("float64", "f8")]
)
def test_floats_are_standard_normal(cli, name, dtype):
    x = cli.array(f"show random:{name}:100x100")
    assert x.dtype == dtype and abs(x.mean(dtype=float)) < 0.05 and abs(x.std(dtype=float) - 1) < 0.05
    if name == "bfloat16":
        assert not (x.view(np.uint32) & 0xFFFF).any()


def test_show_and_kernels_print_what_conv_uses(cli):
    x = cli.array("show random:3x3 --seed 4")
    kernel = np.array(cli.json("kernels random:3x3 --seed 4")["kernel"])
    assert cli.array("conv random:3x3 -k random:3x3 --seed 4").item() == (x * kernel).sum()


def test_each_argument_gets_other_values(cli):
    layer = "--layer 'conv -k random:5x5 --pad 2 --bias random:float32:1'"
    cli.ok(f"run random:5x5 {layer} {layer} --dout random:5x5 --dump d")
    arrays = {path.stem: np.load(path) for path in Path("d").glob("*.npy")}
    for first, second in combinations(["x", "1.W", "2.W", "dout"], 2):
        assert (arrays[first].ravel() != arrays[second].ravel()).any()
    assert arrays["1.b"] != arrays["2.b"]
    assert cli.run("conv random:5x5 -k 1 --check random:5x5")[0] == 1


def test_several_inputs_differ_whatever_the_threads(cli):
    line = "show random:4x4 random:4x4 random:4x4 --json"
    out = cli.ok(f"{line} --threads 1")
    assert len(set(out.splitlines())) == 3 and cli.ok(f"{line} --threads 3") == out


@pytest.mark.parametrize(
    "line",
    [
        "conv random:6x6 -k 'median(3)'",
        "conv random:6x6 -k sobel",
        "conv '1,2;3,4' -k 1 --bias random:float32:1",
        "pool random:6x6",
        "run '1,2;3,4' --layer 'conv -k random:float32:2x2' --layer relu --layer 'add --with 1'",
        "im2col random:4x4 --size 2",
        "col2im random:4x4 --shape 3,3 --size 2",
    ],
)
def test_every_command_takes_the_seed(cli, line):
    assert (cli.array(f"{line} --seed 1") != cli.array(line)).any()


def test_filter_takes_a_random_kernel(cli, samples):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        cli.ok(f"filter {samples}/image.png -k random:3x3 --seed {seed} -o {name}.png")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes() != Path("c.png").read_bytes()


def test_the_seed_of_an_initializer(cli):
    weight = np.random.default_rng([5, 0]).standard_normal()
    layer = "--filters 1 --size 1 --kernel-initializer 'normal(0, 1)'"
    for line in [
        f"conv 1 {layer} --seed 5",
        f'run 1 --layer "conv {layer}" --seed 5',
        f'run 1 --layer "conv {layer} --seed 5" --seed 6',
    ]:
        assert cli.array(line).item() == pytest.approx(weight)


def test_an_existing_file_wins(cli):
    Path("random").write_text("1,2,3,4\n")
    assert cli.array("show random:2x2").tolist() == [[1, 2], [3, 4]]
    assert cli.array("conv 1,1,1,1 -k random").item() == 10


def test_the_name_in_an_output_folder(cli):
    cli.ok("show random:int8:2x2 -o out/")
    assert np.load("out/random.npy").shape == (2, 2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("show random", "need a shape"),
        ("conv 1,2 -k random:int8", "need a shape"),
        ("show random:0x4", "at least 1"),
        ("show random:999999x999999", "smaller shape"),
        (f"show random:{10**30}x2", "smaller shape"),
        ("show random:1x1x1x1x1x1", "fewer axes"),
        ("show random:2x2:hex", "does not apply"),
        ("show random:2x2:int1", "not a known modifier"),
        ("show random:2x2 --seed -1", "--seed must be at least 0"),
        ("kernels random:2x2 --seed -1", "--seed must be at least 0"),
    ],
)
def test_bad_arguments(cli, line, words):
    assert words in cli.error(line)
