import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests import reference


@pytest.mark.parametrize(
    ("shape", "flags", "layout"),
    [
        ((1, 4, 4, 1), "--kernel ones2x2", "nhwc"),
        ((3, 8, 8), "--kernel ones2x2", "nchw"),
        ((8, 8, 3), "--kernel ones2x2", "nhwc"),
        ((2, 2, 9, 9), "--kernel ones3x3", "nchw"),
        ((2, 9, 9, 5), "--kernel w.npy", "nhwc"),
        ((2, 9, 9, 5), "--kernel ones1x1 --mean 1,2,3,4,5", "nhwc"),
    ],
)
def test_a_layout_is_taken_from_evidence(cli, shape, flags, layout):
    np.save("x.npy", np.ones(shape))
    np.save("w.npy", np.ones((7, 5, 2, 2)))
    if "w.npy" in flags:
        flags += " --kernel-layout oihw"
    assert cli.json(f"conv x.npy {flags}")["layout"] == layout
    assert f"layout {layout}" in " ".join(cli.ok(f"conv x.npy {flags} -o y.npy").split())


def test_two_plausible_layouts_are_both_shown(cli, monkeypatch):
    np.save("x.npy", np.ones((2, 16, 8, 4)))
    message = cli.error("pool x.npy -o y.npy")
    assert "16 channels of 8x4" in message and "4 channels of 16x8" in message and "--layout" in message
    assert cli.json("show x.npy")["layout"] is None
    monkeypatch.setenv("CONVCLI_LAYOUT", "channels_first")
    assert cli.array("pool x.npy").shape == (2, 16, 4, 2)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (2, 3, 1, 0)])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_weights_that_fit_one_way_need_no_flag_and_keep_their_shape_in_the_gradient(cli, random, axes, layout):
    x, w = random.integers(-9, 9, (1, 5, 6, 7)), random.integers(-9, 9, (4, 5, 2, 3))
    order = (0, 1, 2, 3) if layout == "nchw" else (0, 2, 3, 1)
    np.save("x.npy", x.transpose(order))
    np.save("w.npy", w.transpose(axes))
    out = cli.array(f"conv x.npy --layout {layout} --kernel w.npy --dout ones --grads g.npz")
    assert_array_equal(out, reference.conv(x, w).transpose(order))
    assert_array_equal(np.load("g.npz")["dW"], reference.conv_gradients(x, w, np.ones((1, 4, 5, 5)))[1].transpose(axes))


def test_weights_that_fit_both_ways(cli):
    np.save("x.npy", np.ones((1, 3, 9, 9)))
    np.save("keras.npy", np.ones((3, 3, 3, 8)))
    np.save("cube.npy", np.ones((3, 3, 3, 3)))
    Image.new("RGB", (9, 9)).save("x.png")
    assert "--kernel-layout" in cli.error("conv x.npy --layout nchw --kernel keras.npy")
    assert "--kernel-layout" in cli.error("conv x.png --kernel cube.npy")
    assert cli.array("conv x.png --kernel keras.npy").shape == (7, 7, 8)
    assert cli.array("conv x.npy --kernel keras.npy --kernel-layout hwio").shape == (1, 8, 7, 7)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [("", (2, 2)), ("--filters 1", (2, 2)), ("--filters 5", (2, 2, 5)), ("--filters 5 --layout nchw", (5, 2, 2))],
)
def test_the_output_keeps_the_rank_where_it_can(cli, flags, shape):
    assert cli.array(f"conv '1,2,3;4,5,6' --kernel 1,1 {flags}").shape == shape


def test_a_seed_gives_the_same_layer_in_either_layout(cli, samples):
    line = f"conv {samples}/image.png --filters 4 --kernel-size 3 --seed 5"
    assert_allclose(cli.array(f"{line} --layout nchw").transpose(1, 2, 0), cli.array(line), atol=1e-3)


@pytest.mark.parametrize("flags", ["--flip-axis h --transpose-kernel", "--reflatten hwio:oihw --flip"])
def test_the_gradient_of_rearranged_weights_belongs_to_the_given_ones(cli, random, flags):
    w = random.normal(size=(2, 3, 2, 1))
    np.save("x.npy", random.normal(size=(1, 3, 4, 4)))
    line = f"conv x.npy --layout nchw --kernel w.npy {flags} --activation tanh"

    def loss():
        np.save("w.npy", w)
        return cli.array(line).sum()

    expected = reference.numerical_gradient(loss, w)
    assert_allclose(cli.json(f"{line} --dout ones")["gradients"]["dW"], expected, atol=1e-4)


@pytest.mark.parametrize("flags", ["", "--layout nhwc", "--kernel-layout hwio"])
def test_weights_for_alpha_too_are_weighed_against_those_for_the_colours(cli, random, flags):
    x, w = random.integers(0, 256, (8, 9, 4), np.uint8), random.integers(-9, 9, (3, 3, 4, 5))
    Image.fromarray(x).save("x.png")
    np.save("w.npy", w)
    expected = reference.conv(x.astype(int).transpose(2, 0, 1)[None], w.transpose(3, 2, 0, 1))
    assert_array_equal(cli.array(f"conv x.png -k w.npy {flags}"), expected[0].transpose(1, 2, 0))
    assert "3 filters of 4x5) or as hwio (5 filters of 3x3" in cli.error("conv x.png -k w.npy --layout nchw")
    assert cli.array("conv x.png -k w.npy --kernel-layout oihw").shape == (5, 5, 3)


@pytest.mark.parametrize("layout", ["dhw", "cdhw", "ndhwc", "ncw", "wc", "w", "hw"])
def test_a_picture_keeps_its_axes(cli, monkeypatch, layout):
    Image.new("RGBA", (8, 6)).save("x.png")
    assert "axes of a picture" in cli.error(f"pool x.png --layout {layout}")
    monkeypatch.setenv("CONVCLI_LAYOUT", layout)
    cli.ok("pool x.png -o y.png")
    with Image.open("y.png") as written:
        assert (written.size, written.mode) == ((4, 3), "RGBA")


def test_the_default_layout_yields_to_a_known_rank_and_is_named_in_errors(cli, monkeypatch):
    np.save("five.npy", np.ones((1, 2, 4, 4, 4)))
    np.save("four.npy", np.ones((1, 2, 4, 4)))
    monkeypatch.setenv("CONVCLI_LAYOUT", "nchw")
    assert cli.json("shape --w 8 --fw 3 --filters 2")["output_shape"] == [1, 2, 6]
    assert cli.ok("shape --d 8 --h 8 --fh 3 --plain") == "6 6 6\n"
    assert cli.json("show five.npy")["layout"] == "ncdhw" and cli.array("pool five.npy").shape == (1, 2, 2, 2, 2)
    assert "CONVCLI_LAYOUT" in cli.error("pool four.npy --size 5")
    assert "CONVCLI_LAYOUT" not in cli.error("pool five.npy --layout nchw")
    monkeypatch.setenv("CONVCLI_LAYOUT", "ncw")
    assert "CONVCLI_LAYOUT" in cli.error("pool four.npy") and cli.json("show four.npy")["layout"] is None
    monkeypatch.setenv("CONVCLI_LAYOUT", "chanels")
    assert "CONVCLI_LAYOUT: unknown layout" in cli.error("pool four.npy")


def test_three_axes_may_be_signals(cli):
    np.save("x.npy", np.ones((8, 16, 50)))
    assert "--layout ncw or --layout nwc" in cli.error("conv x.npy -k 1,2,1 --pad causal")
    assert "ncw" not in cli.error("conv x.npy -k ones3x3")
