import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference

ONE = ((1, 1), (1, 1))


@pytest.fixture
def arrays(cli, random):
    by_name = {
        "x": random.integers(-9, 9, (2, 4, 5, 6)),
        "w": random.integers(-9, 9, (6, 2, 3, 3)),
        "b": random.integers(-9, 9, 6),
    }
    for name, array in by_name.items():
        np.save(name, array)
    return by_name.values()


LAYER = "conv --kernel w.npy --kernel-layout oihw --bias b.npy --groups 2 --pad 1 --pad-mode reflect"


def test_explain_a_convolution(cli, arrays):
    x, w, b = arrays
    line = f"{LAYER} x.npy --layout nchw --activation relu --explain 1,4,0,-1"
    facts = cli.json(line)["explain"]
    value = reference.conv(x, w, b, 2, pad=ONE, mode="reflect")[1, 4, 0, 5]
    assert (facts["value"], facts["col_row"], sum(facts["channel_sums"]) + b[4]) == (max(value, 0), 35, value)
    assert all(
        words in cli.ok(line)
        for words in ("channel 2", "channel 3", "marks padding", "row 35 of col", f"relu of {value}")
    )


def test_explain_pooling(cli):
    assert "*5" in cli.ok("pool '4,-1,0;-1,5,1' --explain 0,0")
    assert "9 / 2 cells" in cli.ok("pool 3,6,9 --mode avg --size 1,3 --stride 1 --pad 0,1 --explain 0,0")
    assert "(1, 1)" in cli.error("pool '1,2;3,4' --explain 0,1")
    assert "one number per axis" in cli.error("pool '1,2;3,4' --explain 0,0,0")


def test_looking_inside_a_huge_result_computes_only_what_is_shown(cli):
    line = "conv '1,2;3,4' --kernel ones2x2 --pad 100000 --pad-mode edge"
    assert cli.json(f"{line} --explain 100000,100000")["explain"]["value"] == 10
    assert "(200001, 200001)" in cli.ok(line)


def test_a_dump_holds_every_stage(cli, arrays):
    x, w, b = arrays
    cli.ok(f"{LAYER} x.npy --layout nchw --dump stages --dout ones")
    stages = {path.stem: np.load(path) for path in Path("stages").iterdir()}
    gradients = reference.conv_gradients(x, w, np.ones((2, 6, 5, 6)), 2, pad=ONE, mode="reflect")
    expected = {"x": x, "W": w, "b": b, "col": reference.im2col(x, (3, 3), pad=ONE, mode="reflect"), "dout": 1}
    for name, array in (expected | dict(zip(("dx", "dW", "db"), gradients, strict=True))).items():
        assert_array_equal(stages[name], array)
    assert_array_equal(stages["col"] @ stages["col_W"] + b, stages["out"].transpose(0, 2, 3, 1).reshape(-1, 6))
    assert all(array.dtype.kind == "i" for array in stages.values())


def test_a_raw_dump_states_its_shapes_beside_it(cli):
    cli.ok("pool '1,2;3,4' --dump stages --format bin -o y.npy")
    assert np.fromfile("stages/col.bin", "<i8").tolist() == [1, 2, 3, 4] and np.load("y.npy").tolist() == [[4]]
    assert "col.bin: shape (1, 4)" in Path("stages/shapes.txt").read_text()


def test_a_dump_does_not_write_over_its_input(cli, arrays):
    assert "--force" in cli.error(f"{LAYER} x.npy --layout nchw --dump .")


def test_a_chain_forward_and_backward(cli, arrays, random):
    x, w, b = arrays
    Path("net").mkdir()
    Path("net/k #1.csv").write_text("1,-2")
    layer = LAYER.replace(" w.", " ../w.").replace(" b.", " ../b.")
    Path("net/layers.txt").write_text(
        f"# a comment\r\n\r\n{layer} # it's first\r\npool --size 2\r\nconv -k 'k #1.csv'",
        "utf-16",
    )
    dout = random.normal(size=(2, 6, 2, 2))
    np.save("dout.npy", dout)
    line = "run x.npy --layout nchw --layer-file net/layers.txt"
    out = cli.array(f"{line} --dout dout.npy --grads g.npz --lr 0.5")
    first = reference.conv(x, w, b, 2, pad=ONE, mode="reflect")
    last = np.tile([1, -2], (6, 1, 1, 1))
    pooled = reference.pool(first, (2, 2), stride=(2, 2))[0]
    dpooled, dlast, _ = reference.conv_gradients(pooled, last, dout, 6)
    dfirst = reference.pool(first, (2, 2), dout=dpooled, stride=(2, 2))[1]
    dx, dw, db = reference.conv_gradients(x, w, dfirst, 2, pad=ONE, mode="reflect")
    assert_array_equal(out, reference.conv(pooled, last, groups=6))
    for name, expected in {
        "dx": dx,
        "1.dW": dw,
        "1.db": db,
        "1.W": w - dw / 2,
        "1.b": b - db / 2,
        "3.dW": dlast.sum(0)[0],
    }.items():
        assert_allclose(np.load("g.npz")[name], expected, atol=1e-9)
    assert cli.json(f"{line} --explain 1,2,1,0")["explain"]["value"] == out[1, 2, 1, 0]
    assert "2.dcol" in cli.ok(f"{line} --dout ones --steps")


def test_a_chain_is_planned_before_any_work_and_errors_name_their_layer(cli):
    assert "layer 2: the window does not fit" in cli.error("run '1,2;3,4' --layer pool --layer pool -o y.npy")
    assert "layer 1: the flag --kernel" in cli.error("run 1,2 --layer 'pool --kernel 3'")
    assert "layer 2: --kernel: unknown kernel" in cli.error("shape --h 9 --layer pool --layer 'conv --kernel sobl-x'")


def test_the_sample_networks(cli, samples):
    lenet = cli.json(f"shape --h 28 --layer-file {samples}/lenet.txt")
    assert (lenet["output_shape"], lenet["parameters"], lenet["receptive_field"]) == (
        [1, 10],
        156 + 2416 + 48120 + 10164 + 850,
        [32, 32],
    )
    stem = cli.json(f"shape --h 224 --c 3 --layer-file {samples}/resnet_stem.txt")
    assert (stem["oh"], stem["parameters"], stem["macs"], stem["receptive_field"]) == (
        56,
        9408,
        112 * 112 * 9408,
        [11, 11],
    )


def test_a_raw_dump_lists_its_stages_in_the_order_of_the_work(cli):
    cli.ok("conv 1,2 -k 1 --dump d --format bin")
    names = [line.partition(".")[0] for line in Path("d/shapes.txt").read_text().splitlines()[1:]]
    assert names == ["x", "col", "W", "col_W", "b", "out"]


@pytest.mark.parametrize("extension", ["npy", "bin"])
def test_the_zeros_of_a_depthwise_col_w_are_never_held(cli, random, extension):
    channels = 1024
    np.save("x.npy", np.ones((1, channels, 3, 3), np.float32))
    w = random.normal(size=(channels, 1, 3, 3)).astype(np.float32)
    np.save("w.npy", w)
    tracemalloc.start()
    try:
        cli.ok(f"conv x.npy --layout nchw -k w.npy --depthwise --dump d --format {extension} -q")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    col_w = np.load("d/col_W.npy") if extension == "npy" else np.fromfile("d/col_W.bin", "<f4").reshape(-1, channels)
    assert col_w.shape == (9 * channels, channels) and np.count_nonzero(col_w) == w.size and peak < col_w.nbytes / 2
    assert_array_equal(np.einsum("ctc->ct", col_w.reshape(channels, 9, channels)), w.reshape(channels, 9))
