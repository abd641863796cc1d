import io
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from tests import reference


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", ">i8", "u8", "f2", ">f4", ">f8", "longdouble"])
@pytest.mark.parametrize("order", "CF")
def test_npy_of_any_real_type_and_order(cli, dtype, order):
    x = np.array([[1, 0, 1], [1, 1, 0]], dtype, order=order)
    np.save("x.npy", x)
    assert cli.array("conv x.npy --kernel 300,-300").tolist() == [[300, -300], [0, 300]]
    assert_array_equal(cli.array("show x.npy"), x)
    assert cli.array("pool x.npy --size 2,1").tolist() == [[1, 1, 1]]


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (npy_bytes(np.ones((9, 9)))[:-8], "incomplete"),
        (npy_bytes(np.ones((9, 9))).replace(b"(9, 9), }      ", b"(9999999, 99), }"[:15]), "damaged"),
        (npy_bytes(np.array([[None]])), "pickled"),
        (pickle.dumps(np.ones((2, 2))), "pickle"),
        (npy_bytes(np.ones((2, 2), complex)), "complex"),
        (npy_bytes(np.array([["a"]])), "U1"),
        (npy_bytes(np.ones((0, 3))), "empty"),
        (npy_bytes(np.ones((1,) * 6)), "6 axes"),
        (npy_bytes(3.0), "0 axes"),
        (b"PK\x03\x04 not a zip", "damaged"),
        (b"\0\1\2\3\4\5\6\7\x08", "not a picture"),
    ],
    ids=range(12),
)
def test_bad_files(cli, content, words):
    Path("x.npy").write_bytes(content)
    assert words in cli.error("show x.npy -o y.npy")


def test_npz_members(cli):
    np.savez_compressed("many.npz", first=np.eye(2), **{"a:b": np.ones((1, 2))}, objects=np.array([None]))
    np.savez("one.npz", np.eye(2))
    assert "first (2, 2)" in cli.error("conv many.npz -k 1")
    assert "did you mean first" in cli.error("show many.npz:frist")
    assert "pickled" in cli.error("show many.npz:objects")
    assert cli.array("conv one.npz --kernel many.npz:a:b").tolist() == [[1], [1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_models_layer_brings_its_bias(cli, random, dtype):
    x, w, b = random.integers(0, 256, (1, 3, 6, 6), np.uint8), random.integers(-9, 9, (4, 3, 2, 2)) / 4, np.arange(4.0)
    np.save("x.npy", x)
    save_file(
        {"conv1.weight": w.astype(dtype), "conv1.bias": b.astype(dtype), "fc.weight": np.ones((2, 2))}, "m.safetensors"
    )
    line = "conv x.npy --kernel m.safetensors:conv1.weight --scale 1/255 --mean 0.5,0.4,0.3 --std 0.2"
    scaled = (x / 255 - np.reshape([0.5, 0.4, 0.3], (3, 1, 1))) / 0.2
    assert_allclose(cli.array(line), reference.conv(scaled, w, b), atol=1e-4)
    assert_allclose(cli.array(f"{line} --no-use-bias"), reference.conv(scaled, w), atol=1e-4)
    assert "conv1.weight (4, 3, 2, 2)" in cli.error("conv x.npy --kernel m.safetensors")


def extremes(dtype):
    if np.dtype(dtype).kind == "f":
        values = [np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal, 0.1, np.nan, np.inf, -np.inf]
    else:
        values = [np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1), 0, 1, 2, 100]
    return np.array(values * 2, dtype).reshape(2, 3, 2)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("ending", ["csv", "json", "hex", "mem", "h"])
def test_values_survive_the_round_trip(cli, dtype, ending):
    np.save("x.npy", x := extremes(dtype))
    cli.ok(f"show x.npy -o x.{ending}")
    assert_array_equal(cli.array(f"show x.{ending}"), x)
    assert cli.json(f"pool x.npy --layout nchw --size 1 --check x.{ending}")["check"]["match"]


def test_others_can_read_our_files(cli):
    for ending in ("csv", "json", "bin", "hex"):
        cli.ok(f"conv '1,3,1;0,0,300' --kernel 1,-1 --dtype int16 -o y.{ending}")
    assert np.loadtxt("y.csv", delimiter=",").tolist() == json.loads(Path("y.json").read_text()) == [[-2, 2], [0, -300]]
    assert np.fromfile("y.bin", "<i2").tolist() == [-2, 2, 0, -300]
    assert (
        Path("y.hex").read_text() == "// shape (2, 2), axes hw, last axis fastest, type int16\nfffe\n0002\n0000\nfed4\n"
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("dtype", "name"),
    [("int8", "int"), ("int64", "1.col_W"), ("uint64", "é a*b"), ("float32", "y1"), ("float64", "x\nint z;")],
)
def test_a_c_compiler_reads_the_header_back(cli, dtype, name):
    np.save("x.npy", x := extremes(dtype))
    cli.ok(f"show x.npy -o '{name}.h'")
    Path(f"{name}.h").rename("vector.h")
    array = Path("vector.h").read_text().split("[")[0].split()[-1]
    Path("main.c").write_text(
        f'#include <stdio.h>\n#include "vector.h"\nint main(void) {{ fwrite({array}, sizeof {array}, 1, stdout); }}\n'
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", "-o", "main"], check=True)
    assert_array_equal(np.frombuffer(subprocess.run(["./main"], capture_output=True).stdout, dtype), x.ravel())
