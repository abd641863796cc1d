"""Layers as text: `--layer`, `--layer-file`, and `--amend`, which adds flags to them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.onnx_cases import floats
from tests.runtimes import Onnx

TWO_LAYERS = "run 1,2,3 --layer 'conv --kernel 2' --layer relu"


@pytest.fixture
def x(cli, random):
    """The contents of x.npy."""
    values = random.integers(-9, 10, (1, 1, 6, 6))
    np.save("x.npy", values)
    return values


@pytest.fixture
def kernel(cli, random):
    """The contents of w.npy."""
    values = random.integers(-9, 10, (1, 1, 2, 2))
    np.save("w.npy", values)
    return values


def test_all_amends_each_conv_and_dense_and_no_other_layer(cli, x, kernel, random):
    matrix = random.integers(-9, 10, (4, 3))
    np.save("matrix.npy", matrix)
    layers = "--layer 'conv --kernel w.npy' --layer 'pool --size 2' --layer flatten --layer 'dense --kernel matrix.npy'"
    pooled, _ = reference.pool(reference.conv(x, kernel) + 5, (2, 2), stride=(2, 2))
    actual = cli.array(f"run x.npy --layout nchw {layers} --amend 'all: --bias 5'")
    assert_array_equal(actual, pooled.reshape(1, 4) @ matrix + 5)


def test_amendments_add_up_and_the_later_one_wins(cli, x, kernel):
    command = "run x.npy --layout nchw --layer 'conv --kernel w.npy --bias 1' --layer 'conv --kernel w.npy'"
    amendments = "--amend 'all: --flip --bias 2' --amend ' 2 : --no-flip'"
    expected = reference.conv(reference.conv(x, kernel[..., ::-1, ::-1]) + 2, kernel) + 2
    assert_array_equal(cli.array(f"{command} {amendments}"), expected)


def test_all_amends_the_layers_of_a_model(cli, random):
    x = floats(random, 1, 2, 6, 6)
    model = Onnx(x)
    first, second = floats(random, 3, 2, 2, 2), floats(random, 2, 3, 2, 2)
    model.add("Conv", model.add("Relu", model.add("Conv", "x", first)), second)
    np.save("x.npy", x)
    expected = reference.conv(reference.conv(x, first[..., ::-1, ::-1]).clip(0), second[..., ::-1, ::-1])
    actual = cli.array(f"run x.npy --model {model.save('m.onnx')} --amend 'all: --flip'")
    assert_allclose(actual, expected.astype(float), atol=1e-5)


def test_a_kind_of_layer_that_only_models_have_can_be_amended(cli, random):
    x = floats(random, 1, 2, 3, 3)
    model = Onnx(x)
    model.add("Mul", "x", "x")
    np.save("x.npy", x)
    actual = cli.array(f"run x.npy --model {model.save('m.onnx')} --amend '1: --activation tanh'")
    assert_allclose(actual, np.tanh(x * x), atol=1e-6)


@pytest.mark.parametrize("amendment", ["0: --flip", "3: --flip", "first: --flip", "--flip"])
def test_an_amendment_has_to_name_a_layer(cli, amendment):
    assert f"--amend '{amendment}' must start with a layer number from 1 to 2" in cli.error(
        f"{TWO_LAYERS} --amend='{amendment}'"
    )


@pytest.mark.parametrize("flags", ["--amend '1: --scale 2'", "--amend 'all: --scale 2'", "--layer 'pool --scale 2'"])
def test_a_flag_of_the_whole_network_is_refused_in_a_layer(cli, flags):
    assert "--scale applies to the whole network" in cli.error(f"{TWO_LAYERS} {flags}")


def test_an_error_in_an_amendment_names_its_layer(cli):
    message = cli.error(f"{TWO_LAYERS} --amend '2: --flip'")
    assert "layer 2" in message and "--flip" in message


@pytest.mark.parametrize(
    "layer", ["leaky_relu(0.5)", "activation leaky_relu(0.5)", "activation --activation leaky_relu(0.5)"]
)
def test_each_way_to_write_an_activation(cli, x, layer):
    assert_array_equal(cli.array(f"run x.npy --layout nchw --layer '{layer}'"), np.maximum(x, x / 2))


def test_an_activation_needs_a_name(cli):
    assert "layer 3: the activation layer needs the name" in cli.error(f"{TWO_LAYERS} --layer activation")


def test_a_file_of_only_comments_has_no_layers(cli):
    Path("net.txt").write_text("# conv --kernel 2\n\n")
    assert "there are no layers" in cli.error("run 1,2,3 --layer-file net.txt")


def test_a_layer_file_has_comments_quotes_and_names_that_start_from_its_folder(cli, x, kernel):
    Path("net").mkdir()
    Path("w.npy").rename("net/kernel #1.npy")
    Path("net/layers.txt").write_text("# The stem\n\nconv --kernel 'kernel #1.npy'  # it's 2x2\n")
    actual = cli.array("run x.npy --layout nchw --layer-file net/layers.txt --layer relu --amend '1: --bias 3'")
    assert_array_equal(actual, (reference.conv(x, kernel) + 3).clip(0))


def test_an_open_quote_is_reported_with_its_layer_and_line(cli):
    Path("net.txt").write_text("# The stem\nrelu\nconv --kernel '1,2\n")
    message = cli.error("run 1,2,3 --layer-file net.txt")
    assert "layer 2 (net.txt, line 3)" in message and "no closing quotation" in message
