"""Inputs, logs and dumps survive whatever a script does around the command."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from convcli.cli.jobs import inputs, outputs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX shell")


@pytest.mark.parametrize(
    "line", ["conv - -k 1,1", "conv /dev/stdin -k 1,1", "conv 1,2 -k -", "conv 1,2 -k 1 --check -"]
)
def test_a_file_on_standard_input_is_an_input_too(cli, line):
    np.save("x.npy", [[1, 2]])
    done = cli.process(f"{line} -o x.npy < x.npy")
    assert (done.returncode, np.load("x.npy").tolist()) == (2, [[1, 2]]) and b"--force" in done.stderr


@pytest.mark.parametrize("target", ["/dev/stdout >>", "/dev/fd/3 3>>", "/dev/stderr 2>>", "link.csv >>"])
def test_an_open_file_is_appended_to(cli, target):
    Path("log").write_text("old\n")
    Path("link.csv").symlink_to("/dev/stdout")
    assert cli.process(f"show 1,2 -q --format csv -o {target} log").returncode == 0
    assert Path("log").read_text() == "old\n1,2\n"


def test_gradients_on_standard_output_are_a_whole_archive(cli):
    assert cli.process("conv 1,2 -k 3 --dout ones --grads /dev/stdout >> g.npz").returncode == 0
    assert np.load("g.npz")["dx"].tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("conv 1,2 -k 3 -o y.npy <&- >&- 2>&-", 0),
        ("conv 1,2 -k 3 --check 3,7 >&-", 1),
        ("conv 1,2 -k 3 -o - >&-", 2),
        ("conv - -k 3 <&-", 2),
        ("conv missing.npy -k 3 2>&-", 2),
    ],
)
def test_closed_standard_streams(cli, line, status):
    done = cli.process(line)
    assert done.returncode == status and b"internal" not in done.stderr + done.stdout
    assert status or np.load("y.npy").tolist() == [[3, 6]]


def test_a_dump_folder_never_mixes_two_runs(cli):
    cli.ok("conv 1,2 -k 3 --dout ones --dump d --format hex")
    Path("d/out.bin").write_text("from the device")
    assert "dW.hex" in cli.error("conv 5,6 -k 3 --dump d --format hex")
    assert "x.hex" in cli.error("conv 5,6 -k 3 --dout ones --dump d --format h")
    cli.ok("conv 5,6 -k 3 --dout ones --dump d --format hex")
    for extension in ("h", "csv", "npy"):
        cli.ok(f"conv 5,6 -k 3 --dout ones --dump d --format {extension}")
    assert np.load("d/out.npy").tolist() == [[15, 18]] and Path("d/out.bin").read_text() == "from the device"


def test_a_dump_past_a_limit_is_refused_before_any_work(cli, monkeypatch):
    monkeypatch.delattr(outputs, "compute_once")
    assert "col.csv" in cli.error("conv 1,2 -k ones9x9 --pad 1000 --dump d --format csv")


@pytest.mark.parametrize("changed", ["x.npy", "k.npy"])
def test_an_input_that_is_rewritten_during_the_run(cli, monkeypatch, changed):
    for name in ("x.npy", "k.npy"):
        np.save(name, [[1, 2]])
        os.utime(name, (0, 0))
    write_result = outputs.write_result

    def rewrite_input_first(*arguments):
        np.save(changed, [[7, 8]])
        return write_result(*arguments)

    monkeypatch.setattr(outputs, "write_result", rewrite_input_first)
    assert f"{changed} was changed" in cli.error("conv x.npy -k k.npy -o out/ --dump d")


def test_a_mapped_input_that_is_cut_during_the_run(cli):
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (4000, 4000)).flush()
    line = "conv x.npy -k ones40x40 --algorithm im2col -o out/"
    process = subprocess.Popen([sys.executable, "-m", "convcli", *line.split()], stderr=subprocess.PIPE)
    while not os.path.exists("out"):
        time.sleep(0.01)
    time.sleep(0.3)
    os.truncate("x.npy", 4096)
    error = process.communicate(timeout=60)[1]
    assert (process.returncode, os.listdir()) == (2, ["x.npy"]) and (b"was changed" in error or b"cut short" in error)


def test_wildcards_are_expanded_where_the_shell_does_not(cli, monkeypatch):
    for name in ("a[1].csv", "b.csv", "1"):
        Path(name).write_text("1,2")
    monkeypatch.setattr(inputs, "sys", type("sys", (), {"platform": "win32"}))
    expanded = inputs.InputFiles(["*.csv", "a[1].cs?", "[1]", "none*.png"], None).arguments
    assert expanded == ["a[1].csv", "b.csv", "a[1].csv", "[1]", "none*.png"]


def test_a_dump_does_not_replace_a_users_own_file(cli):
    Path("d").mkdir()
    np.save("d/x.npy", [[9]])
    assert "--force" in cli.error("conv 1,2 -k 3 --dump d") and np.load("d/x.npy").tolist() == [[9]]


def test_standard_output_may_not_lead_into_an_input(cli):
    Path("x.csv").write_text("1,2\n")
    assert cli.process("show x.csv -o - --format csv >> x.csv").returncode == 2 and Path("x.csv").read_text() == "1,2\n"
