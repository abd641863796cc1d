"""Any stage can be checked, and any gradient explained."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests import reference

NETWORKS = {
    "one layer": "conv x.npy -k w.npy --bias 1,2 --pad 1 --pad-mode reflect --stride 2 --flip --activation tanh",
    "transposed": "conv x.npy -k w.npy --transposed --stride 2 --kernel-regularizer l2",
    "a filter": "conv x.npy -k '1,2;3,4.5'",
    "integers": "conv whole.npy -k 1,-2 --activation relu",
    "pooling": "pool x.npy --size 3 --stride 2 --pad 1",
    "a network": "run x.npy "
    + shlex.join(
        word
        for layer in (
            "conv -k w.npy --pad 1 --activation relu",
            "batchnorm",
            "add --with 0",
            "pool --mode avg",
            "flatten",
            "dense --units 3 --activation softmax",
        )
        for word in ("--layer", layer)
    ),
}


@pytest.fixture(autouse=True)
def files(cli, random):
    np.save("x.npy", random.standard_normal((2, 2, 6, 7), np.float32))
    np.save("w.npy", random.standard_normal((2, 2, 3, 3), np.float32))
    np.save("whole.npy", random.integers(-99, 99, (2, 2, 6, 7)))


def command_for(cli, name, random):
    command = f"{NETWORKS[name]} --layout nchw"
    out = cli.array(command)
    np.save("dout.npy", random.integers(-9, 9, out.shape).astype(out.dtype))
    cli.ok(f"{command} --dout dout.npy --dump d")
    return f"{command} --dout dout.npy"


@pytest.mark.parametrize("name", NETWORKS)
def test_each_stage_of_a_dump_passes_and_a_changed_one_does_not(cli, name, random):
    command, paths = command_for(cli, name, random), sorted(Path("d").iterdir())
    assert cli.json(f"{command} " + " ".join(f"--check {path.stem}={path}" for path in paths))["check"]["match"]
    for path in paths[:: 1 + len(paths) // 9]:
        values = np.load(path)
        np.save("wrong.npy", np.full_like(values, 0 if values.any() else 1))
        status, out, _ = cli.run(f"{command} --check {path.stem}=wrong.npy --json")
        assert status == 1 and json.loads(out)["check"]["stage"] == path.stem


@pytest.mark.parametrize("name", NETWORKS)
def test_each_gradient_is_explained(cli, name, random):
    command = command_for(cli, name, random)
    for path in (path for path in sorted(Path("d").iterdir()) if path.stem.endswith(("dx", "dW", "db"))):
        values = np.load(path)
        place = np.unravel_index(np.abs(values).argmax(), values.shape)
        line = f"{command} --explain {path.stem}:{','.join(map(str, place))}"
        assert cli.json(line)["explain"]["value"] == values[place]
        lines = cli.ok(line).replace("≈", "=").replace("\n  ", " ").splitlines()
        *_, total, value = (text.rpartition("=")[2] for text in lines if " = " in text)
        assert float(total.split()[0]) == pytest.approx(float(value), rel=1e-4, abs=1e-5)


def test_the_working_of_a_gradient(cli):
    out = cli.ok("conv '1,2,0;4,9,6;7,3,5' -k '1,0;0,-2' --dout '1,2;3,4' --explain dW:1,0")
    assert "sum: 4 + 18 + 21 + 12 = 55" in out


def test_a_file_of_another_stage_is_named(cli, random):
    command = command_for(cli, "one layer", random)
    status, out, _ = cli.run(f"{command} --check d/dW.npy")
    assert status == 1 and "they equal dW, not out" in out


def test_accumulators_get_a_diagnosis(cli, random):
    x = random.integers(-128, 128, (1, 2, 6, 7), np.int8)
    np.save("x.npy", x)
    w = random.integers(-128, 128, (2, 2, 3, 3), np.int8)
    np.save("w.npy", w)
    np.save("acc.npy", reference.conv(x.astype(int) + 5, w, pad=((1, 1), (1, 1)), value=5))
    line = "conv x.npy --layout nchw -k w.npy --pad 1 --input-zero -5 --right-shift 9 --check acc=acc.npy"
    assert "--pad-value 0" in cli.run(line)[1]
    assert cli.json(f"{line} --pad-value 0")["check"]["match"]


def test_either_side_of_a_corner_passes(cli):
    """The first sum is 0 but for rounding."""
    np.save("x.npy", np.float32([[0.1, 0.2, 0.3, 5, 6, 7]]))
    line = "conv x.npy -k 1,1,-1 --stride 3 --activation relu --dout 1,1 --check dx="
    assert all(cli.run(f"{line}{first},1,1,-1")[0] == 0 for first in ("1,1,-1", "0,0,0"))
    assert cli.run(f"{line}1,1,-1,0,0,0")[0] == 1


def test_refusals(cli):
    line = "conv 1,2,3 -k 1,1"
    assert "Add --dout" in cli.error(f"{line} --check dx=1,2,1") + cli.error(f"{line} --explain dx:0,0")
    assert "did you mean col" in cli.error(f"{line} --check cols=1,2")
    assert "outside dW" in cli.error(f"{line} --dout ones --explain dW:0,2")
    Path("dx=y.csv").write_text("3,5\n")
    assert cli.json(f"{line} --check dx=y.csv")["check"]["stage"] == "out"


SMALL = "conv '1,2,0;4,9,6;7,3,5' -k '1,0;0,-2' --bias 1"
TWO_LAYERS = "run '1,2,0;4,9,6;7,3,5' --layer 'conv -k 1,-2 --bias 1' --layer 'conv -k 3,1'"


@pytest.mark.parametrize(
    ("line", "stage"),
    [*((SMALL, stage) for stage in ("dx", "dW", "db", "dout")), *((TWO_LAYERS, stage) for stage in ("1.db", "2.dW"))],
)
def test_a_folder_s_gradients_are_checked(cli, line, stage):
    cli.ok(f"{line} --dout ones --dump d")
    assert cli.json(f"{line} --dout ones --check d")["check"]["ignored"] == []
    np.save(f"d/{stage.lower()}", np.load(f"d/{stage}.npy") + 5)
    status, out, _ = cli.run(f"{line} --dout ones --check d --json")
    assert status == 1 and json.loads(out)["check"]["stage"].endswith(stage)
    assert "first bad gradient" in cli.run(f"{line} --dout ones --check d")[1]


def test_no_file_of_a_folder_is_skipped_silently(cli):
    cli.ok(f"{TWO_LAYERS} --dout ones --dump d")
    np.save("d/1.acc", np.zeros(3))
    Path("d/notes.txt").write_text("no array")
    names = sorted(Path(name).name for name in cli.json(f"{TWO_LAYERS} --until 1 --check d")["check"]["ignored"])
    compared = {f"{stage}.npy" for stage in ("x", "1.col", "1.W", "1.col_W", "1.b", "1.out")}
    assert names == sorted({path.name for path in Path("d").iterdir()} - compared)
    summary = " ".join(cli.ok(f"{TWO_LAYERS} --until 1 --check d").split())
    assert all(name in summary for name in names) and "needs --dout" in summary and "layers up to 1" in summary


@pytest.mark.parametrize("level", [0, 0.37])
@pytest.mark.parametrize("activation", ["linear", "relu"])
def test_identical_windows_are_exact_ties(cli, random, level, activation):
    x, w = random.random((1, 3, 20, 20), np.float32), random.standard_normal((16, 3, 3, 3), np.float32)
    x[:, :, :12] = level
    dout = random.standard_normal((1, 16, 9, 9), np.float32)
    np.savez("a", x=x, w=w, dout=dout)
    layers = f"--layer 'conv -k a.npz:w --activation {activation}' --layer pool"
    line = f"run a.npz:x --layout nchw {layers} --dout a.npz:dout"

    def gradient(last_wins):
        """With plain sums over the taps, which round all windows alike."""
        taps = [(c, h, v) for c in range(3) for h in range(3) for v in range(3)]
        z = sum(w[:, c, h, v, None, None].astype(float) * x[0, c, h : h + 18, v : v + 18] for c, h, v in taps)
        dz, dx = np.zeros_like(z), np.zeros(x.shape)
        for f, row, column in np.ndindex(16, 9, 9):
            window = z[f, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].ravel()
            winner = 3 - window[::-1].argmax() if last_wins else window.argmax()
            if activation == "linear" or window[winner] > 0:
                dz[f, 2 * row + winner // 2, 2 * column + winner % 2] = dout[0, f, row, column]
        for c, h, v in taps:
            dx[0, c, h : h + 18, v : v + 18] += np.tensordot(w[:, c, h, v], dz, 1)
        return dx.astype(np.float32)

    right = gradient(last_wins=False)
    np.save("right", right)
    cli.ok(f"{line} --check dx=right.npy")
    cli.ok(f"{line} --dump d")
    np.testing.assert_allclose(np.load("d/dx.npy"), right, atol=1e-4)
    right[:, :, 3:7, 4:-4] += 0.01
    np.save("wrong", right)
    status, out, _ = cli.run(f"{line} --check dx=wrong.npy --json")
    assert status == 1 and "ties" not in json.loads(out)["check"]["pattern"]
    if level:
        np.save("other", gradient(last_wins=True))
        assert "equal maxima" in json.loads(cli.run(f"{line} --check dx=other.npy --json")[1])["check"]["pattern"]
