"""Which files of a folder hold which layer's output."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.tensor import Tensor
from convcli.network import Network

Files = Mapping[int, Sequence[tuple[Path, Tensor]]]
"""Under the numbers of their layers, where 0 is the input."""


def _plain(name: str) -> str:
    """A tensor's name, as it may have become a file's."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")


def read_folder(folder: Path, network: Network) -> tuple[Files, list[Path]]:
    """And the files that are no layer's output."""
    last = len(network.layers)
    by_tensor = [_plain(each.name) for each in network.descriptions]
    numbers = {name: number for number, name in enumerate(by_tensor, 1) if name and by_tensor.count(name) == 1}
    numbers |= {"x": 0, "out": last} | {f"{number}_out": number for number in range(1, last + 1)}
    files: dict[int, list[tuple[Path, Tensor]]] = {}
    others = []
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        if (number := numbers.get(_plain(path.stem))) is None:
            others.append(path)
        else:
            files.setdefault(number, []).append((path, reading.read(str(path), dump_type=network.infos[number].word)))
    if not files.keys() - {0}:
        raise ConvError(f"{folder} holds no layer's output", "Name the files like 3.out.bin, or after their tensors.")
    return dict(sorted(files.items())), others
