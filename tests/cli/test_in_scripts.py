import io
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from convcli import limits

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX shell")
CONVCLI = [sys.executable, "-m", "convcli"]


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def test_pipes_carry_tensors_pictures_and_text(cli, samples):
    first = cli.process("conv - --kernel 1,1 -o -", b"1;2;3\n4;5;6\n")
    assert np.load(io.BytesIO(first.stdout)).tolist() == [[3, 5], [9, 11]] and b"(2, 2)" in first.stderr
    assert cli.process("pool - -o - --format csv", first.stdout).stdout == b"11\n"
    for extension in ("png", "tif"):
        done = cli.process(f"pool - -o - --format {extension}", (samples / "photo.jpg").read_bytes())
        assert Image.open(io.BytesIO(done.stdout)).size == (160, 120)


def on_a_terminal(*words):
    import pty

    master, slave = pty.openpty()
    process = subprocess.Popen([*CONVCLI, *words], stdout=slave, stderr=slave, env=os.environ | {"TERM": "xterm"})
    os.close(slave)
    return master, process


def read_until(master, wanted):
    seen = b""
    while wanted not in seen:
        seen += os.read(master, 4096)  # An error here means that the program ended without printing it.
    return seen


def test_binary_never_goes_to_a_terminal(cli):
    master, process = on_a_terminal("show", "1,2", "-o", "-")
    assert b"NUMPY" not in read_until(master, b"terminal") and process.wait() == 2


@pytest.mark.parametrize(
    "line", ["show 1,2", "show 1,2 -o -", "show 1,2 --json", "conv --help", "conv 1 --kernel 1 --check 2"]
)
def test_a_closed_pipe_ends_the_program_silently(cli, line):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*CONVCLI, *line.split()], stdout=writer, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_devices_named_pipes_and_links(cli):
    cli.ok("show 1,2 -o /dev/null")
    os.mkfifo("pipe.csv")
    reader = os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)
    cli.ok("show 1,2 -o pipe.csv")
    Path("link.csv").symlink_to("real.csv")
    cli.ok("show 3,4 -o link.csv")
    assert (os.read(reader, 99), Path("real.csv").read_text(), Path("link.csv").is_symlink()) == (
        b"1,2\n",
        "3,4\n",
        True,
    )


def test_permissions_follow_the_umask_and_a_private_file_stays_private(cli):
    Path("private.npy").touch(0o600)
    cli.process("show 1,2 -o new.npy", before="umask 027;")
    cli.ok("show 1,2 -o private.npy")
    assert [Path(name).stat().st_mode & 0o777 for name in ("new.npy", "private.npy")] == [0o640, 0o600]


def test_inputs_are_overwritten_only_by_force(cli):
    for name in ("x", "k"):
        np.save(name, [[1, 2]])
    os.link("k.npy", "alias.npy")
    for target in ("./x.npy", "k.npy", "alias.npy", "."):
        assert "--force" in cli.error(f"conv x.npy --kernel k.npy -o {target}")
    assert "--force" in cli.error("conv 1,2 --kernel 1 --check x.npy -o x.npy")
    cli.ok("conv x.npy --kernel k.npy -o x.npy --force")
    assert np.load("x.npy").tolist() == [[5]]


def test_a_result_too_large_for_the_disk_is_refused(cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert "has only 1.0 kB free" in cli.error("conv 1,2 --kernel 1 --pad 9000,9000 -o y.npy")


def test_a_failed_write_leaves_the_old_file(cli):
    Path("y.npy").write_text("old")
    done = cli.process("conv 1,2 --kernel 1 --pad 200,200 -o y.npy", before="ulimit -f 8;")
    assert done.returncode == 2 and b"y.npy" in done.stderr
    assert (names(), Path("y.npy").read_text()) == (["y.npy"], "old")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_file(cli, stop):
    Path("y.csv").write_text("old")
    line = "conv 1,2 --kernel 0.3 --pad 2500,2500 --pad-mode wrap -o y.csv"
    process = subprocess.Popen(
        [*CONVCLI, *line.split()], stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)
    )
    while len(names()) < 2 and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(stop)
    assert (process.communicate()[1], process.returncode) == (b"", 128 + stop)
    assert (names(), Path("y.csv").read_text()) == (["y.csv"], "old")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("moment", ["compiling", "Finalizing"])
def test_a_signal_is_not_lost(name, moment):
    script = f"""
import time
from convcli.cli import main

def compiling():
    print(flush=True)
    for _ in range(5):
        compile("2**63\\n" * 20_000, "module", "exec")

class Finalizing:
    def __del__(self):
        print(flush=True)
        for _ in range(500):
            time.sleep(0.01)

def run(words):
    {moment}()
    for _ in range(500):
        time.sleep(0.01)
    print("finished")
    return 0

main.run = run
main.main()
"""
    stop = getattr(signal, name)
    process = subprocess.Popen(
        [sys.executable, "-u", "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
    )
    process.stdout.readline()
    time.sleep(0.02)
    process.send_signal(stop)
    assert (*process.communicate(), process.returncode) == (b"", b"", 128 + stop)


def test_a_long_job_shows_progress_on_a_terminal(cli):
    master, process = on_a_terminal(
        *["conv", "1,2", "--kernel", "ones60x60", "--pad", "2000", "--algorithm", "im2col", "-o", "y.npy"]
    )
    assert b"working" in read_until(master, b"%")
    process.terminate()
    assert (process.wait(), names()) == (143, [])


def test_a_batch_goes_on_past_a_bad_file_and_reports_in_order(cli):
    for index in range(9):
        Image.new("L", (200 // (index + 1), 9), index).save(f"{index}.png")
    Path("4.png").write_bytes(Path("4.png").read_bytes()[:40])
    status, out, err = cli.run(f"conv {' '.join(names())} missing.png --kernel box3 -o out/deep/ --json")
    good = [f"{index}.png" for index in range(9) if index != 4]
    assert status == 2 and "4.png" in err and "missing.png" in err
    assert [line.split('"')[3] for line in out.splitlines()] == names("out/deep") == good
    assert np.asarray(Image.open("out/deep/8.png")).max() == 8


def test_a_picture_under_any_name_stays_a_picture(cli):
    Image.new("L", (4, 4)).save("download", "JPEG")
    assert "2 of 2 files written" in cli.ok("pool download '1,2;3,4' -o out/")
    assert names("out") == ["download.jpg", "matrix.npy"]


def test_a_large_picture_is_read_early_with_the_same_result_or_error(cli, random):
    pixels = random.integers(0, 256, (500, 500, 3), np.uint8)
    path = Path("x.png")
    Image.fromarray(pixels).save(path)
    assert cli.process("conv x.png --kernel 2 -o y.npy").returncode == 0 and (np.load("y.npy") == 2.0 * pixels).all()
    path.write_bytes(path.read_bytes()[:400_000])
    assert "incomplete" in cli.error("conv x.png --kernel 2")


def test_two_inputs_with_one_output_name_are_refused_first(cli):
    for name in ("a.png", "b.png", "b.jpg"):
        Image.new("L", (4, 4)).save(name)
    assert "b.png and b.jpg" in cli.error("pool a.png b.png b.jpg -o out/ --format npy")


@pytest.mark.parametrize("target", ["y.npy", "y.bin"])
def test_results_larger_than_memory_go_through_files(cli, monkeypatch, target):
    monkeypatch.setattr(limits, "memory_bytes", lambda: 64)
    cli.ok(f"run 1,2,3 --layer 'conv -k 1,1 --pad 9,9 --pad-mode edge' --layer 'pool --size 1 --stride 9' -o {target}")
    assert (np.load(target) if target == "y.npy" else np.fromfile(target, np.int32)).ravel().tolist() == [2, 3, 6] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -d limits mappings only on Linux")
def test_a_file_larger_than_memory_streams(cli):
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (9000, 9000))[-1, -1] = 3
    done = cli.process("conv x.npy --kernel 1,2 --threads 2 -o y.npy", before="ulimit -d 300000;")
    assert done.returncode == 0, done.stderr
    assert np.load("y.npy", "r")[-1, -2:].tolist() == [0, 6]


def test_it_starts_without_the_calls_that_windows_lacks(cli, samples):
    program = """
import os, signal, sys, types
import numpy, PIL.Image, typer
for name in ("sysconf", "posix_fallocate", "fork"):
    os.__dict__.pop(name, None)
del signal.SIGHUP, signal.SIGPIPE
sys.modules["resource"] = None
sys.modules["psutil"] = types.SimpleNamespace(virtual_memory=lambda: types.SimpleNamespace(total=2**33))
from convcli import limits
from convcli.cli.main import main
limits.sys = type("sys", (), {"platform": "win32"})
main()
"""
    subprocess.run(
        [sys.executable, "-c", program, "conv", samples / "image.png", "-k", "box3", "-o", "y.png"], check=True
    )
    assert Image.open("y.png").size == (62, 46)
