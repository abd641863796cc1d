"""Which files of a folder hold which stage of which layer."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.tensor import Tensor
from convcli.network import Network
from convcli.trace.stages import Stage, every_stage

TENSORS = ("x", "out")
"""The stages that layers hand to each other."""


class Found(NamedTuple):
    path: Path
    tensor: Tensor
    stage: str
    """Without the layer's number: out, acc, multiplier and so on, or x."""


Files = Mapping[int, Sequence[Found]]
"""Under the numbers of their layers, where 0 is the input."""


def read_folder(folder: Path, network: Network) -> tuple[Files, list[Path]]:
    """And the files that are named after no stage."""
    files: dict[int, list[Found]] = {}
    others, stages = [], _by_name(network)
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        if _plain(path.stem) == "0_out":
            raise ConvError(f"{path} is of no layer: they are numbered from 1", "Add 1 to each number. The input is x.")
        if (found := stages.get(_plain(path.stem))) is None:
            others.append(path)
            continue
        number, stage = found
        tensor = reading.read(str(path), dump_type=stage.type)
        files.setdefault(number, []).append(Found(path, tensor, stage.name.rpartition(".")[2]))
    if not files.keys() - {0}:
        raise ConvError(f"{folder} holds no layer's output", "Name the files like 3.out.bin, or after their tensors.")
    return dict(sorted(files.items())), others


def _by_name(network: Network) -> dict[str, tuple[int, Stage]]:
    last, found = len(network.layers), {}
    for stage in every_stage(network, None):
        prefix, _, own = stage.name.rpartition(".")
        number = int(prefix or (0 if own == "x" else last))
        if own in TENSORS:
            stage = stage._replace(word=network.infos[number].word)
        found[_plain(stage.name)] = number, stage
    found.setdefault(f"{last}_out", found["out"])
    tensors = [_plain(each.name) for each in network.descriptions]
    by_tensor = {
        name: found[f"{number}_out"] for number, name in enumerate(tensors, 1) if name and tensors.count(name) == 1
    }
    return by_tensor | found


def _plain(name: str) -> str:
    """A tensor's name, as it may have become a file's."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
