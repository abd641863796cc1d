"""Which files of a folder hold which stage of which layer."""

import re
from pathlib import Path
from typing import NamedTuple

from convcli.errors import ConvError, setting
from convcli.formats import reading
from convcli.formats.tensor import Tensor
from convcli.trace.stages import STAGE_NAMES, Run, Stage, is_gradient

TENSORS = ("x", "out")
"""The stages that layers hand to each other."""


_STAGE_LIKE = re.compile(rf"(?:(\d+)_)?({'|'.join(STAGE_NAMES)})", re.IGNORECASE)


class StageFile(NamedTuple):
    path: Path
    tensor: Tensor
    number: int
    """That of its layer, where 0 is the input."""
    stage: str
    """Without the layer's number: out, acc, multiplier, dW and so on, or x."""


class Ignored(NamedTuple):
    path: Path
    reason: str = ""
    """Why it is not compared, if its name looks like a stage's."""


def read_folder(folder: Path, run: Run) -> tuple[list[StageFile], list[Ignored]]:
    """The files in the order in which a program computes them, and those that are not compared."""
    paths, stages, last = sorted(folder.iterdir()), _by_name(run), len(run.network.layers)
    if any(_layer_number(path) > last for path in paths):  # Then these belong to the end of a longer network.
        stages = {name: found for name, found in stages.items() if name != "out" and not is_gradient(found[1].name)}
    files, ignored = [], []
    for path in paths:
        name = _plain(path.stem)
        if name == "0_out":
            raise ConvError(f"{path} is of no layer: they are numbered from 1", "Add 1 to each number. The input is x.")
        if name not in stages or not path.is_file():
            ignored.append(Ignored(path, _why_ignored(path, run)))
            continue
        number, stage = stages[name]
        tensor = reading.read(str(path), dump_type=stage.type)
        files.append(StageFile(path, tensor, number, stage.name.rpartition(".")[2]))
    if not any(file.number for file in files):
        reasons = [f"{each.path.name} is {each.reason}." for each in ignored if each.reason]
        remedy = reasons[0] if reasons else "Name the files like 3.out.bin, or after their tensors."
        raise ConvError(f"{folder} holds no layer's output", remedy)
    return sorted(files, key=_computing_order), ignored


def _computing_order(file: StageFile) -> tuple[int, int]:
    """Forward from the input to the output, and then backward."""
    if not is_gradient(file.stage):
        return 0, file.number
    return {"dout": 1, "dx": 3}.get(file.stage, 2), -file.number


def _by_name(run: Run) -> dict[str, tuple[int, Stage]]:
    """Each stage with its layer's number, under every name that its file may have."""
    network, found = run.network, {}
    last = len(network.layers)
    for stage in run.stages:
        prefix, _, name = stage.name.rpartition(".")
        number = int(prefix or {"x": 0, "dx": 1}.get(name, last))
        if name in TENSORS:
            stage = stage._replace(word=network.infos[number].word)
        found[_plain(stage.name)] = number, stage
        if last == 1 and number:  # A single layer's number may be written or not.
            found[_plain(name)] = found[_plain(f"1.{name}")] = number, stage
    tensors = [_plain(description.name) for description in network.descriptions]
    by_tensor = {
        name: found[f"{number}_out"] for number, name in enumerate(tensors, 1) if name and tensors.count(name) == 1
    }
    return by_tensor | found


def _why_ignored(path: Path, run: Run) -> str:
    match, last = _STAGE_LIKE.fullmatch(_plain(path.stem)), len(run.network.layers)
    if match is None or not path.is_file():
        return ""
    if _layer_number(path) > last:
        return f"of a layer after layer {last}, the last that is run"
    if is_gradient(match[2]) and run.dout is None:
        return f"a gradient, which needs {setting('dout')}"
    if _plain(path.stem) in _by_name(run):
        return "of the whole network, which has more layers than are run"
    return "of a stage that the network does not have"


def _layer_number(path: Path) -> int:
    match = _STAGE_LIKE.fullmatch(_plain(path.stem))
    return int(match[1] or 0) if match else 0


def _plain(name: str) -> str:
    """A stage's or a tensor's name, as it may have become a file's."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
