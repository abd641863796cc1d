"""Each operator against the outputs that `record_runtimes.py` stored from LiteRT and ONNX Runtime."""

import tarfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

from convcli import ConvError, Mismatch, Model
from tests.models.record_runtimes import ARCHIVE, FLOAT_TFLITE, QUANTIZED_ONNX, QUANTIZED_TFLITE, REFUSED_TFLITE
from tests.runtimes import RESOLVERS
from tests.tflite_cases import REFUSALS


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root)
    return root


def load(folder, runtime):
    """The model, its input, and the runtime's output."""
    (path,) = folder.glob("model.*")
    return Model(path, runtime=runtime), np.load(folder / "x.npy"), np.load(folder / f"{runtime}.npy")


def assert_reproduces(folder, runtime, atol=0):
    model, x, expected = load(folder, runtime)
    if "softmax" in folder.name and expected.dtype.kind != "f":
        atol = 1  # The runtimes approximate exp, each in its own way.
    assert_allclose(model(x), expected, atol=atol, rtol=0, strict=True)
    model(x, check=expected)


@pytest.mark.parametrize("name", FLOAT_TFLITE)
def test_float_tflite(recorded, name):
    assert_reproduces(recorded / name, "tflite", atol=1e-5)


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize("name", QUANTIZED_TFLITE)
def test_quantised_tflite(recorded, name, runtime):
    assert_reproduces(recorded / name, runtime, atol=2e-6 if name.endswith("float32") else 0)


@pytest.mark.parametrize("name", QUANTIZED_ONNX)
def test_quantised_onnx(recorded, name):
    assert_reproduces(recorded / name, "onnxruntime")


@pytest.mark.parametrize(
    "name", ["tflite-conv-int8-int32", "tflite-multiply-int8-int32", "tflite-mean_kept-int8-int32"]
)
def test_the_output_of_another_runtime_is_a_mismatch(recorded, name):
    model, x, expected = load(recorded / name, "tflite")
    other = np.load(recorded / name / "xnnpack.npy")
    assert np.abs(other.astype(int) - expected).max() == 1
    with pytest.raises(Mismatch):
        model(x, check=other)


@pytest.mark.parametrize(("name", "operator"), REFUSED_TFLITE.items())
def test_a_tflite_option_that_is_not_read_refuses_the_operator(recorded, name, operator):
    _, reason = REFUSALS[operator]
    with pytest.raises(ConvError, match=f"{operator} is not supported: .*{reason}"):
        Model(recorded / name / "model.tflite")(np.load(recorded / name / "x.npy"))
