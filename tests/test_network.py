"""Layers wired together: dense, flatten, batchnorm, activation, add and concat, and networks of any depth."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests import reference

ALEXNET = """conv --filters 64 --size 11 --stride 4 --pad 2 --activation relu
pool --size 3 --stride 2
conv --filters 192 --size 5 --pad 2 --activation relu
pool --size 3 --stride 2
conv --filters 384 --size 3 --pad 1 --activation relu
conv --filters 256 --size 3 --pad 1 --activation relu
conv --filters 256 --size 3 --pad 1 --activation relu
pool --size 3 --stride 2
flatten
dense --units 4096 --activation relu
dense --units 4096 --activation relu
dense --units 1000
"""
BRANCHING = [
    "conv -k w.npy --kernel-layout oihw --pad 1",
    "batchnorm --weights bn.npz:norm --epsilon 0.1",
    "activation 'leaky_relu(0.5)'",
    "add --with 0",
    "concat --with 1,0",
    "pool --mode avg",
    "flatten",
    "dense -k fc.npy --bias 1,2 --activation tanh",
]


def layers(lines):
    Path("net.txt").write_text("\n".join(lines))
    return "--layer-file net.txt"


def by_hand(x, w, norm, fc, channels_last):
    first = reference.conv(x, w, pad=((1, 1), (1, 1)))
    gain, bias, mean, variance = (each[:, None, None] for each in norm)
    z = (first - mean) / np.sqrt(variance + 0.1) * gain + bias
    joined = np.concatenate([np.maximum(z, z / 2) + x, first, x], 1)
    pooled = joined.reshape(2, 6, 2, 2, 1, 2).mean((3, 5))
    return np.tanh((np.moveaxis(pooled, 1, -1) if channels_last else pooled).reshape(2, -1) @ fc.T + [1, 2])


@pytest.fixture
def branching(cli, random):
    x, w = random.normal(size=(2, 2, 4, 2)), random.normal(size=(2, 2, 3, 3))
    norm, fc = random.uniform(0.5, 2, (4, 2)), random.normal(size=(2, 12)) / 9
    np.savez(
        "bn.npz", **dict(zip(("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"), norm, strict=True))
    )
    for name, array in {"x": x, "last": np.moveaxis(x, 1, -1), "w": w, "fc": fc}.items():
        np.save(name, array)
    return x, w, norm, fc


@pytest.mark.parametrize("source", ["x.npy --layout nchw", "last.npy --layout nhwc"])
def test_every_kind_forward_and_backward(cli, branching, source):
    (x, w, norm, fc), last = branching, "nhwc" in source
    out = cli.array(f"run {source} {layers(BRANCHING)} --dout '1,2;3,4' --grads g.npz")
    assert_allclose(out, by_hand(*branching, last))

    def loss():
        return (by_hand(*branching, last) * [[1, 2], [3, 4]]).sum()

    found = dict(np.load("g.npz"))
    found["dx"] = np.moveaxis(found["dx"], -1, 1) if last else found["dx"]
    for name, array in {"dx": x, "1.dW": w, "2.dW": norm[0], "2.db": norm[1], "8.dW": fc}.items():
        assert_allclose(found[name], reference.numerical_gradient(loss, array), atol=1e-6, err_msg=name)


@pytest.mark.parametrize("count", range(1, len(BRANCHING) + 1))
def test_every_kind_can_be_explained_shown_dumped_and_checked(cli, branching, count):
    line = f"run x.npy --layout nchw {layers(BRANCHING[:count])}"
    out = cli.array(f"{line} --dump d --dout ones --lr 0.1")
    index = ",".join(["-1"] * out.ndim)
    assert cli.json(f"{line} --explain {index}")["explain"]["value"] == pytest.approx(out.flat[-1])
    assert "value" in cli.ok(f"{line} --explain {index}") and f"{count}.dx" in cli.ok(f"{line} --steps --dout ones")
    assert_array_equal(np.load(f"d/{count}.out.npy"), out)
    for factor, status in ((1, 0), (1.001, 1)):
        np.save("theirs.npy", np.float32(out * factor))
        assert cli.run(f"{line} --check theirs.npy")[0] == status


def test_a_cause_in_a_layer_without_a_window(cli, branching):
    line = f"run x.npy --layout nchw {layers(BRANCHING)}"
    np.save("theirs.npy", cli.array(f"{line} --amend '2: --epsilon 0.001'"))
    cause = json.loads(cli.run(f"{line} --check theirs.npy --json")[1])["check"]["causes"][0]
    assert cause["flags"] == ["--amend", "2: --epsilon 0.001"]


def test_whole_numbers_stay_exact_and_a_shared_tensor_collects_its_gradients(cli):
    line = f"run {2**53 + 1},-3 " + layers(["conv -k 2", "add --with 0 --with 0", "activation relu", "flatten"])
    assert cli.array(f"{line} --dout {2**30},1 --grads g.npz").tolist() == [4 * (2**53 + 1), 0]
    assert np.load("g.npz")["dx"].tolist() == [[2**32, 0]]


def test_a_layer_that_nothing_reads_has_no_gradient(cli):
    found = cli.json("run 1,2 --dout ones " + layers(["conv -k 5", "conv --from 0 -k 3"]))
    assert (found["output"], found["gradients"]["dx"], found["gradients"]["1.dW"]) == ([[3, 6]], [[3, 3]], [[0]])


def test_dense_on_rows_and_after_global_pooling(cli):
    assert cli.array("run '1,2;3,4' --layer 'dense -k 1,10'").tolist() == [[21], [43]]
    line = "run '1,2;3,4' --layout cw " + layers(["pool --global", "dense -k 1,10"])
    found = cli.json(f"{line} --dout ones")
    assert (found["output"], found["gradients"]["dx"]) == ([42], [[0, 1], [0, 10]])


def test_keras_batchnorm_has_its_own_epsilon(cli):
    np.savez("bn.npz", **{"bn/moving_mean": [1.0], "bn/moving_variance": [0.003], "bn/beta": [7.0]})
    assert_allclose(cli.array("run 2 --layer 'batchnorm --weights bn.npz:bn'"), [[7 + 0.004**-0.5]])


def test_known_networks_have_their_known_sizes(cli, samples):
    assert cli.json(f"shape --h 224 --c 3 {layers([ALEXNET])}")["parameters"] == 61_100_840
    block = cli.json(f"shape --h 56 --c 64 --layer-file {samples}/residual_block.txt")
    assert (block["parameters"], block["output_shape"], block["receptive_field"]) == (230_144, [1, 128, 28, 28], [7, 7])


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["pool", "add --with 0"], "layer 2: add needs inputs of the same shape, but they are 1 channel of 1x1 and 1"),
        (["pool", "concat --with 0"], "2x2"),
        (["pool --from 2", "pool"], "layer 1: --from 2 is not an earlier layer"),
        (["add --with 1"], "--with 1"),
        (["add"], "second input"),
        (["activation"], "needs the name"),
        (["conv -k 1", "dense --units 2"], "flatten"),
        (["flatten", "pool"], "no axis for a window"),
        (["flatten", "dense -k '1,2,3'"], "4 values"),
        (["batchnorm --weights bn.npz:nrom"], "Choose from: norm"),
        (["batchnorm --weights bn.npz:norm"], "2 values, but the input has 1 channel"),
        (["pool --global --size 2"], "--size"),
    ],
)
def test_bad_wiring_is_refused_with_its_numbers(cli, branching, lines, words):
    assert words in cli.error(f"run '1,2;3,4' {layers(lines)}")


def test_a_pictures_default_order_is_not_forced_on_pytorchs_weights(cli):
    Image.new("RGB", (2, 1), (1, 2, 3)).save("x.png")
    line = "run x.png " + layers(["flatten", "dense -k 1,1,0,0,0,0"])
    assert "--layout nchw" in cli.error(line)
    assert [cli.array(f"{line} --layout {layout}").item() for layout in ("nchw", "nhwc")] == [2, 3]


@pytest.mark.parametrize("flags", ["--explain 1,1", "--dout ones --grads g.npz", "--check result.npy", "--dump d"])
def test_a_thousand_layers(cli, flags):
    line = "run '0.5,2;3,4' " + layers(["conv -k 1,0,0 --pad 0,1 --pad-mode wrap", "activation relu"] * 500)
    assert cli.array(line).tolist() == [[0.5, 2], [3, 4]]
    assert cli.json(f"{line} {flags}")["output_shape"] == [2, 2]


def test_a_check_does_not_hold_every_layers_output(cli, random):
    np.save("x.npy", random.random((200, 200), np.float32))
    line = "run x.npy " + layers(["conv -k box2 --pad same --pad-mode wrap"] * 150)
    cli.array(line)
    tracemalloc.start()
    cli.ok(f"{line} --check result.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 200 * 200 * 4
