"""One and three axes, transposed and depthwise layers, from the command line."""

import ast
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import convcli
from convcli import ConvError, Convolution, Pooling, avg_pool, conv, conv2d, conv_transpose, max_pool
from convcli.layers.settings import SETTINGS_OF_KIND
from tests import reference


def saved(**arrays):
    for name, array in arrays.items():
        np.save(name, array)
    return arrays.values()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("conv 1,2,3 -k 1,1,1 --pad 1", [[3, 6, 5]]),
        ("conv 1,2,3 -k 1,1,1 --pad 1,0", [[0], [6], [0]]),
        ("conv 1,2,3 -k '1;1' --pad 1", [[0, 1, 2, 3, 0], [0, 1, 2, 3, 0]]),
        ("conv 1,2,3 -k 1,10 --pad causal", [[10, 21, 32]]),
        ("conv 1,2 -k 1,10,100 --transposed --stride 2 --output_padding 1", [[1, 10, 102, 20, 200, 0]]),
        ("conv 1,2 -k 1 --transposed --stride 2 --pad same", [[1, 0, 2, 0]]),
        ("pool 1,5,2,7 --kernel_size 2", [[5, 7]]),
        ("pool 3,6,9,12 --size 3 --pad 1 --stride 1 --mode avg --count-pad", [[3, 6, 9, 7]]),
        ("im2col 1,2,3 --size 3 --pad 1", [[0, 1, 2], [1, 2, 3], [2, 3, 0]]),
        ("im2col 1,2 --size 2,2 --pad 1,0", [[0, 0, 1, 2], [1, 2, 0, 0]]),
        ("conv 1,2,3 --filters 1 --size 3 --pad causal --kernel-initializer ones", [[1, 3, 6]]),
        ("conv 1,2 --filters 1 --size 2 --transposed --kernel-initializer ones", [[1, 3, 2]]),
        ("conv 1,2,3 -k ones3x3 --size 3 --pad 1", [[3, 6, 5]]),
        ("pool '1,5;2,7' --layout cw --global --mode avg", [[3], [4.5]]),
        ("im2col '1,2,3;4,5,6' --layout wc --size 2", [[1, 4, 2, 5, 3, 6]]),
        ("col2im '1,2;3,4' --shape 3 --layout w --size 2", [1, 5, 4]),
    ],
)
def test_worked_examples(cli, line, expected):
    assert cli.array(line).tolist() == expected


@pytest.mark.parametrize("layout", ["ncw", "nlc", "cw", "wc", "ncdhw", "ndhwc", "cdhw", "dhwc", "channels_last"])
def test_every_layout_with_its_usual_weights(cli, random, layout):
    rank, last = 1 if len(layout) < 4 else 3, layout.endswith(("c", "last"))
    x, w = random.integers(-9, 9, (1, 3, *(5, 4, 6)[:rank])), random.integers(-9, 9, (3, 3, *[3] * rank))
    expected, stored = reference.conv(x, w), np.moveaxis(w, (0, 1), (-1, -2)) if last else w
    if last:
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    image = slice(None) if layout[0] == "n" or "_" in layout else 0
    saved(x=x[image], w=stored)
    assert_array_equal(cli.array(f"conv x.npy -k w.npy --layout {layout}"), expected[image], strict=False)


KINDS = {
    "1-D": ((2, 4, 9), (6, 2, 3), "--layout ncw --groups 2 --pad 1"),
    "3-D": ((2, 2, 4, 5, 4), (3, 2, 2, 3, 2), "--layout ncdhw --pad same --stride 1,2,1"),
    "transposed": ((2, 4, 3, 4), (4, 3, 3, 2), "--layout nchw --transposed --groups 2 --stride 2 --pad 1,0"),
    "transposed 3-D": ((1, 2, 2, 3, 2), (2, 3, 2, 2, 3), "--layout ncdhw --transposed --dilation 2"),
    "depthwise": ((2, 4, 5, 5), (8, 1, 3, 2), "--layout nchw --depthwise"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_look_inside(cli, random, kind):
    x_shape, w_shape, flags = KINDS[kind]
    _, w = saved(x=random.integers(-9, 9, x_shape), w=random.integers(-9, 9, w_shape))
    line = f"conv x.npy -k w.npy {flags} --bias 3"
    out = cli.array(f"{line} --dump d --dout ones")
    for index in [tuple(random.integers(out.shape)) for _ in range(6)]:
        found = cli.json(f"{line} --explain {','.join(map(str, index))}")["explain"]
        assert found["value"] == out[index] == np.multiply(found["window"], found["weights"]).sum() + 3
        assert f"= {out[index]}" in cli.ok(f"{line} --explain {','.join(map(str, index))}")
    col, col_w, x = (np.load(f"d/{name}.npy") for name in ("col", "col_W", "x"))
    if "transposed" in kind:
        assert_array_equal(col, np.moveaxis(x, 1, -1).reshape(len(col), -1) @ col_w.T)
    else:
        assert_array_equal(col @ col_w + 3, np.moveaxis(out, 1, -1).reshape(len(col), -1))
    assert all(f"\n{title}  " in cli.ok(f"{line} --dout ones --activation relu") for title in ("col_W", "dcol", "dx"))
    np.save("flipped.npy", np.flip(w, range(2, w.ndim)))
    np.save("theirs.npy", cli.array(line.replace("w.npy", "flipped.npy")).astype(np.float32))
    cause = json.loads(cli.run(f"{line} --check theirs.npy --json")[1])["check"]["causes"][0]
    assert cause["flags"] == ["--flip"] and cli.json(f"{line} --flip --check theirs.npy")["check"]["match"]


@pytest.mark.parametrize("sides", [(9,), (4, 5, 4)])
def test_pooling_of_any_rank_explains_and_checks(cli, random, sides):
    (x,) = saved(x=random.normal(size=(2, 2, *sides)))
    line, window = f"pool x.npy --layout nc{'dhw'[-len(sides) :]} --pad 1", {"stride": [2] * len(sides)}
    out = reference.pool(x, [2] * len(sides), pad=[(1, 1)] * len(sides), **window)[0]
    assert cli.json(f"{line} --explain {','.join('1' * x.ndim)}")["explain"]["value"] == out[(1,) * x.ndim]
    assert "*" in cli.ok(f"{line} --dout ones --dump d") and np.load("d/col.npy").shape == (out.size, 2 ** len(sides))
    saved(theirs=reference.pool(x, [2] * len(sides), value=0, pad=[(1, 1)] * len(sides), **window)[0])
    assert "--pad-value 0" in cli.run(f"{line} --check theirs.npy")[1]


@pytest.mark.parametrize("multiplier", [1, 2])
@pytest.mark.parametrize("stored", ["keras", "tflite", "torch"])
def test_depthwise_weights_in_each_frameworks_order(cli, random, stored, multiplier):
    x, w = random.integers(-9, 9, (1, 4, 6, 5)), random.integers(-9, 9, (4 * multiplier, 1, 3, 2))

    def as_stored(w):
        return {"keras": w.transpose(2, 3, 1, 0).reshape(3, 2, 4, -1), "tflite": w.transpose(1, 2, 3, 0), "torch": w}[
            stored
        ]

    saved(x=x.transpose(0, 2, 3, 1), w=as_stored(w))
    out = cli.array("conv x.npy --layout nhwc -k w.npy --depthwise --dout ones --grads g.npz")
    expected = reference.conv(x, w, groups=4)
    assert_array_equal(out.transpose(0, 3, 1, 2), expected)
    assert_array_equal(np.load("g.npz")["dW"], as_stored(reference.conv_gradients(x, w, np.ones_like(expected), 4)[1]))


@pytest.mark.parametrize(
    ("x", "w", "flags", "words"),
    [
        ((4, 3, 12), (4, 3, 3), "", "chw (4 channels of 3x12) or ncw"),
        ((4, 3, 12), (4, 3, 3), "--layout nchw", "--layout ncw"),
        ((4, 3, 12), (4, 3, 3), "--layout channels_first", "--layout ncw"),
        ((2, 3, 12), (5, 3, 3), "--layout nchw", "--layout ncw"),
        ((12,), (5, 1, 3), "--layout w", "--kernel-layout oiw or"),
        ((1, 1, 100, 64), (1, 2), "", "64 channels of 1x100"),
        ((1, 7, 7, 4), (1, 3, 3, 4), "--layout nhwc", "--depthwise"),
        ((1, 7, 7, 4), (3, 3, 4, 1), "--layout nhwc --groups 4", "--depthwise in place of --groups"),
        ((1, 7, 7, 3), (1, 3, 3, 3), "--layout nhwc --depthwise", "--kernel-layout hwio or --kernel-layout ihwo"),
        ((1, 7, 7, 4), (3, 3, 5, 1), "--layout nhwc --depthwise", "(FH, FW, 4, M)"),
        ((1, 6, 6, 3), (3, 1, 3, 3), "--depthwise", "oihw (3 filters of 3x3) or as hwio (9 filters of 3x1)"),
        ((1, 6, 6, 3), (3, 5, 3, 3), "--transposed", "iohw (5 filters of 3x3) or as hwoi (3 filters of 3x5)"),
        ((1, 3, 6, 6, 6), (3, 3, 3, 3, 5), "--layout ncdhw", "--kernel-layout dhwio"),
        ((1, 4, 6, 6), (3, 3), "--layout nchw --depthwise --filters 2", "2 on each channel, give --filters 8"),
        ((1, 3, 8, 8), (3, 3), "--layout ncw", "3 axes, and the array 4 axes"),
        ((1, 3, 8, 8), (3, 3), "--layout ncdhw", "--layout cdhw"),
        ((3, 8), (3,), "--layout cw --stride 2,2", "2 numbers, but the window has 1 axis"),
        ((3, 8, 8), (3, 3), "--layout chw --kernel-layout oiw --filters 2", "window with 1 axis"),
        ((4, 4), (3, 3), "--transposed --stride 2 --output-padding 2", "smaller than the stride (2)"),
        ((4, 4), (3, 3), "--transposed --pad 3", "removes 6 cells"),
        ((4, 4), (3, 3), "--transposed --pad 1 --pad-mode edge", "--pad-mode"),
        ((4, 4), (3, 3), "--output-padding 1", "--output-padding does not apply"),
    ],
)
def test_nothing_is_guessed(cli, x, w, flags, words):
    saved(x=np.ones(x), w=np.ones(w))
    assert words in cli.error(f"conv x.npy -k w.npy {flags}")


@pytest.mark.parametrize(
    ("x", "w", "flags", "shape"),
    [
        ((2, 3, 12), (5, 3, 3), "", (2, 5, 10)),
        ((4, 3, 12), (4, 3, 3), "--layout chw", (1, 1, 10)),
        ((3, 9, 9), (3, 3, 3), "--layout nchw", (1, 7, 7)),
        ((12,), (5, 1, 3), "--kernel-layout oiw", (5, 10)),
        ((1, 12), (5, 1, 3), "--layout nwc", (3, 8)),
        ((1, 9, 2), (1, 1, 2), "--layout nwc --depthwise", (1, 9, 2)),
        ((1, 1, 28, 28), (3, 3), "", (1, 1, 26, 26)),
        ((1, 3, 6, 6, 6), (3, 3, 3), "", (1, 3, 4, 4, 4)),
    ],
)
def test_what_the_evidence_settles(cli, x, w, flags, shape):
    saved(x=np.ones(x), w=np.ones(w))
    assert cli.array(f"conv x.npy -k w.npy {flags}").shape == shape


def test_a_stack_of_pictures_as_a_volume(cli, random):
    tifffile.imwrite("x.tif", x := random.integers(0, 256, (5, 6, 7), np.uint8), photometric="minisblack")
    cli.ok("pool x.tif --layout dhwc --size 2,1,1 -o y.tif")
    assert_array_equal(tifffile.imread("y.tif"), np.maximum(x[0:4:2], x[1:4:2]))


@pytest.mark.parametrize(
    ("flags", "sides", "parameters"),
    [
        ("--w 9 --size 3 --pad causal --c 2 --filters 4", "9", 28),
        ("--d 4 --h 5 --w 6 --fh 2 --fw 3", "3 4 4", 13),
        ("--h 7 --fh 4 --stride 2 --pad 1 --transposed --c 6 --filters 4 --groups 2", "14 14", 196),
        ("--h 7 --fh 3 --c 8 --depthwise", "5 5", 80),
    ],
)
def test_shape(cli, flags, sides, parameters):
    assert (cli.ok(f"shape {flags} --plain").strip(), cli.json(f"shape {flags}")["parameters"]) == (sides, parameters)
    assert f"= {sides.split()[-1]}\n" in cli.ok(f"shape {flags}")


@pytest.mark.parametrize(
    "flags",
    [
        "--depthwise --groups 3",
        "--depthwise --filters 2",
        "--groups 3 --filters 3",
        "--groups 2 --filters 3",
        "--transposed --filters 1 --pad-mode edge",
    ],
)
def test_shape_refuses_what_conv_does(cli, flags):
    saved(x=np.ones((1, 4, 8, 8)))
    assert cli.error(f"shape --h 8 --c 4 --size 3 {flags}") == cli.error(f"conv x.npy --layout nchw --size 3 {flags}")


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_each_filter_of_a_transposed_layer_is_normalized_on_its_own(random, groups):
    x, w = np.ones((1, 4, 4, 4)), random.uniform(1, 9, (4, 3, 2, 2))
    out = conv_transpose(x, w, groups=groups, normalize_kernel=True)
    assert_allclose(out[..., 1:-1, 1:-1], np.ones((1, 3 * groups, 3, 3)))


def test_grouped_transposed_weights_are_reflattened_as_they_are_stored(random):
    x, w = random.integers(-9, 9, (1, 4, 3, 3)), random.integers(-9, 9, (4, 3, 2, 2))
    misread = w.reshape(2, 2, 3, 4).transpose(3, 2, 0, 1)
    assert_array_equal(conv_transpose(x, w, groups=2, reflatten="iohw:hwoi"), conv_transpose(x, misread, groups=2))


def test_in_python_channels_first_means_pytorchs_order_wherever_that_fits():
    assert conv_transpose(np.ones((1, 3, 4, 4)), np.ones((3, 3, 1, 3))).shape == (1, 3, 4, 6)
    assert conv(np.ones((1, 4, 5, 5)), np.ones((1, 3, 3, 4)), depthwise=True).shape == (1, 4, 3, 3)


def test_python_takes_the_flags_as_keywords(cli, random):
    x, w = saved(x=random.normal(size=(2, 9, 3)), w=random.normal(size=(2, 3, 4)))
    settings = {"layout": "nwc", "pad": "causal", "flip": True, "mean": 1, "activation": "celu", "output_layout": "ncw"}
    flags = "--layout nwc --pad causal --flip --mean 1 --activation celu --output-layout ncw"
    expected = cli.array(f"conv x.npy -k w.npy {flags}")
    assert_array_equal(conv(x, w, **settings), expected)
    assert_array_equal(Convolution(w, None, **settings).forward(x), expected)
    assert_allclose(avg_pool(x, global_=True), x.mean(2, keepdims=True))
    assert max_pool([1, 5, 2, 7]).tolist() == [5, 7] and conv(np.ones((3, 3)), "ones2x2").tolist() == [[4, 4], [4, 4]]
    assert conv_transpose([[[1, 2]]], [[[1, 10]]]).tolist() == [[[1, 12, 20]]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: conv2d(np.ones((2, 2)), np.ones((3, 3))), "pad='same'"),
        (lambda: conv(np.ones((1, 5, 5, 4)), np.ones((1, 3, 3, 4)), layout="nhwc"), "depthwise=True"),
        (lambda: max_pool(np.ones((1, 1, 4)), flip=True), "flip does not apply"),
        (lambda: conv([1], [1], 1, bias=2), "already sets bias"),
        (lambda: max_pool([1, 2], mode="avg"), "already sets mode"),
        (lambda: conv_transpose([1], [1], transposed=False), "already sets transposed"),
        (lambda: conv([1], [1], pad=1, pad_value="a"), "pad_value must be one number"),
        (lambda: max_pool([1, 2], pad=1, pad_value=[1, 2]), "pad_value must be one number"),
        (lambda: conv([1], [1], output_padding=[1]), "output_padding does not apply"),
        (lambda: conv([1], "sobl-x"), "did you mean sobel-x"),
    ],
)
def test_pythons_errors_name_keywords(call, words):
    with pytest.raises(ConvError, match=words):
        call()


@pytest.mark.parametrize(
    "settings",
    [
        {"transposed": np.False_},
        {"output_padding": [0, 0]},
        {"output_padding": np.zeros(2, int)},
        {"output_padding": "0"},
    ],
)
def test_a_default_may_be_spelled_in_any_way(settings):
    assert conv([[1, 2]], [[3]], bias=1, **settings).tolist() == [[4, 7]]


@pytest.mark.parametrize("size", [(2,), (1, 2, 3)])
def test_the_pooling_class_takes_any_rank(random, size):
    x, layer = random.normal(size=(2, 3, *[6] * len(size))), Pooling(size, stride=size)
    out = layer.forward(x)
    assert_array_equal(out, max_pool(x, size, mode="max"))
    assert_array_equal(np.sort(x[layer.backward(np.ones_like(out)) == 1]), np.sort(out, None))
    assert out.shape[2:] == tuple(6 // side for side in size) and layer.arg_max.shape == (out.size,)


@pytest.mark.parametrize("epsilon", ["inf", "nan", "-0.5"])
def test_epsilon_is_finite_and_not_negative(cli, epsilon):
    assert "--epsilon must be" in cli.error(f"run 1,2 --layer 'batchnorm --epsilon={epsilon}'")


@pytest.mark.parametrize(("stride", "extra"), [("2", "1"), ("3", "1"), ("2,1", "1,0")])
def test_a_missing_output_padding_is_the_first_cause(cli, random, stride, extra):
    saved(x=random.normal(size=(5, 5)), w=random.normal(size=(3, 3)))
    line = f"conv x.npy -k w.npy --transposed --stride {stride} --pad 1"
    saved(theirs=cli.array(f"{line} --output-padding {extra}"))
    report = cli.run(f"{line} --check theirs.npy --json")[1]
    assert json.loads(report)["check"]["causes"][0]["flags"] == ["--output-padding", extra] and "OpenCV" not in report


def strings_in(path):
    """Those that can reach a user, so not docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_only_the_command_line_knows_flags():
    """Other messages call `errors.setting`, so that Python's callers read of keywords."""
    package = Path(convcli.__file__).parent
    others = [path for path in package.rglob("*.py") if package / "cli" not in path.parents]
    others.remove(package / "layers/settings.py")  # Its table holds the help of each setting's flag.
    flag = r"(?<!-)--[a-z][a-z-]*+(?!:)"  # With a colon after it, such a name sets a CSS variable.
    assert [path.name for path in others if re.search(flag, " ".join(strings_in(path)))] == []


@pytest.mark.parametrize("command", ["run --help", "help layers"])
def test_the_help_names_every_kind_of_layer(cli, command):
    assert set(SETTINGS_OF_KIND) <= set(re.findall(r"\w+", cli.ok(command)))


def test_help_is_short_and_its_topics_hold_every_flag(cli):
    short = cli.ok("conv --help")
    topics = shlex.split(short.partition("TOPIC':")[2].replace(",", " ").replace(".", " "))
    everything = short + "".join(cli.ok(f"help {topic}") for topic in topics)
    assert len(short.splitlines()) <= 33 and {"training", "integers", "checking", "pictures"} <= set(topics)
    assert set(re.findall(r"(?m)^  (--[a-z-]+)", cli.ok("help conv"))) <= set(re.findall(r"--[a-z-]+", everything))
