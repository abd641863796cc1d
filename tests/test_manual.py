"""The manual's examples run, and print what it shows. In a console block, `...` stands for lines left out."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, block)
        for page in PAGES
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    return [pytest.param(block, id=f"{page.stem}-{index}") for index, (page, block) in enumerate(found)]


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX shell")
@pytest.mark.parametrize("block", blocks("console"))
def test_console_examples(cli, samples, monkeypatch, block):
    for program in re.findall(r"[$|] (cc|iverilog|parallel) ", block):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    shutil.copytree(samples, "samples")
    Path(".bin").mkdir()
    Path(".bin/convcli").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -X utf8 -m convcli "$@"')
    Path(".bin/convcli").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath(".bin"), prepend=os.pathsep)
    monkeypatch.setenv("PARALLEL_HOME", os.path.abspath(".bin"))
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
        done = subprocess.run(command, shell=True, capture_output=True, encoding="utf-8")
        assert done.returncode == ("--check" in command and not re.search("(?m)^match", shown)), done.stderr
        assert re.match(".*".join(map(re.escape, shown.split("...\n"))), done.stdout, re.S), done.stdout


@pytest.mark.parametrize("block", blocks("python"))
def test_python_examples(block, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "assert " in block, "an example should state what it gives"
    exec(block, {})


@pytest.mark.parametrize(("page", "function"), [("commands.md", "reference"), ("glossary.md", "glossary")])
def test_generated_pages_are_current(page, function):
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))[function]()
    assert (ROOT / "docs" / page).read_text("utf-8") == generated, "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")))
