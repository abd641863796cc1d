import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from convcli.cli.main import run

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class Cli:
    """Runs a command line in this process, which is quick. `process` starts a real one."""

    def __init__(self, capture):
        self.capture = capture

    def run(self, line):
        status = run(shlex.split(line))
        return status, *self.capture.readouterr()

    def ok(self, line):
        status, out, err = self.run(line)
        assert (status, err) == (0, "")
        return out

    def json(self, line):
        return json.loads(self.ok(f"{line} --json"))

    def array(self, line):
        self.ok(f"{line} -o result.npy")
        return np.load("result.npy")

    def error(self, line):
        before = set(Path().rglob("*"))
        status, _, err = self.run(line)
        assert status == 2 and 1 <= len(err.splitlines()) <= 2 and "internal" not in err, err
        assert set(Path().rglob("*")) == before
        return err

    @staticmethod
    def process(line, stdin=b"", before=""):
        command = f"{before} {shlex.quote(sys.executable)} -m convcli {line}"
        return subprocess.run(command, shell=True, input=stdin, capture_output=True, timeout=100)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name in ("CONVCLI_LAYOUT", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
    return Cli(capfd)


@pytest.fixture
def random():
    return np.random.default_rng(7)


@pytest.fixture
def samples():
    return Path(__file__).parent.parent / "samples"
