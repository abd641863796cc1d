"""A folder of layers' outputs. Each layer is checked on the inputs that it holds, so that no fault spreads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convcli import loading
from convcli.check.change import Cause
from convcli.check.comparison import Rules
from convcli.check.theirs import File
from convcli.check.verdict import Verdict, check
from convcli.engine.arrays import Array
from convcli.errors import ConvError, about, setting
from convcli.explain.stages import STAGE_NAMES, Stage, every_stage, is_gradient, prefix
from convcli.files.tensor import Tensor
from convcli.layers.dtypes import is_integer_valued
from convcli.layers.settings import Description
from convcli.layout import Layout, is_channels_last, is_flat, layout_name, reorder
from convcli.network.network import Network
from convcli.network.run import Run


class Checked(NamedTuple):
    number: int
    stage: str
    path: Path
    verdict: Verdict
    unseen: Sequence[int] = ()
    """Earlier layers that had to be computed for it, as no file of theirs could be used."""


def check_folder(run: Run, files: Sequence[StageFile], rules: Rules, diagnoses: bool = True) -> list[Checked]:
    """Only the first mismatch is diagnosed. Without `diagnoses`, it is the last to be checked."""
    network = run.network
    given: dict[int, Array] = {}
    found: list[Checked] = []
    for path, tensor, number, stage in files:
        searches = diagnoses and all(each.verdict.match for each in found)
        with about(str(path)):
            if is_gradient(stage):  # It depends on the whole network.
                name = stage if stage in ("dx", "dout") else prefix(network, number) + stage
                found.append(Checked(number, stage, path, check(run, tensor, rules, name, searches)))
            else:
                earlier = {source: values for source, values in given.items() if source < number}
                part, numbers = _part(network, number, earlier) if number else (network, [0])
                if stage in TENSORS:
                    verdict, tensor = _in_either_layout(
                        part, _in_said_order(network, number, tensor), rules, stage, searches
                    )
                else:
                    verdict = check(Run(part), tensor, rules, f"{len(part.layers)}.{stage}", searches)
                causes = tuple(_renumbered(each, numbers) for each in verdict.causes)
                unseen = [each for each in numbers[1:-1] if each not in given]
                found.append(Checked(number, stage, path, verdict._replace(causes=causes), unseen))
        if not (found[-1].verdict.match or diagnoses):
            break
        values = _as_input(network, number, tensor) if stage in TENSORS else None
        if values is not None:
            given.setdefault(number, values)
    return found


def _in_said_order(network: Network, number: int, tensor: Tensor) -> Tensor:
    """A layer's flat file is in the network's order, unless an output layout is given."""
    said, shape, layout = network.input.output_layout, network.infos[number].shape, _layout(network, number)
    if not (said and number and is_flat(tensor.array.shape) and tensor.array.size == prod(shape)):
        return tensor
    other = layout._replace(channels_last=is_channels_last(layout_name(said)))

    def turned(flat: Array) -> Array:
        return reorder(flat.reshape(other.to_user_axes(shape)), other.axes, layout.axes).ravel()

    return replace(
        tensor, array=turned(tensor.array), unknown=None if tensor.unknown is None else turned(tensor.unknown)
    )


def _layout(network: Network, number: int) -> Layout:
    return network.layout.holding(network.infos[number].shape)


def _in_either_layout(
    part: Network, tensor: Tensor, rules: Rules, stage: str, searches: bool
) -> tuple[Verdict, Tensor]:
    """A file that states its shape may have its channels at the other end."""
    info, layout = part.infos[-1 if stage == "out" else 0], _layout(part, -1 if stage == "out" else 0)
    other = layout._replace(channels_last=not layout.channels_last)
    other_shape = other.to_user_axes(info.shape)
    if tensor.array.ndim > 2 and tensor.array.squeeze().shape == tuple(size for size in other_shape if size > 1):
        turned = Tensor(reorder(tensor.array.reshape(other_shape), other.axes, layout.axes), tensor.format)
        is_only_reading = not File(tensor).holds(layout.to_user_axes(info.shape))
        verdict = check(Run(part), turned, rules, stage, searches=searches and is_only_reading)
        if verdict.match or is_only_reading:
            return verdict, turned
    return check(Run(part), tensor, rules, stage, searches), tensor


def _as_input(network: Network, number: int, tensor: Tensor) -> Array | None:
    """None if later layers cannot take it."""
    info, layout, values = network.infos[number], _layout(network, number), tensor.array
    if tensor.unknown is not None or tensor.picture or not File(tensor).holds(layout.to_user_axes(info.shape)):
        return None
    if info.dtype.kind != "f" and not (
        is_integer_valued(values) and info.word.extent[0] <= values.min() and values.max() <= info.word.extent[1]
    ):
        return None
    return layout.to_engine(np.ascontiguousarray(values, info.dtype).reshape(layout.to_user_axes(info.shape)))


def _part(network: Network, last: int, given: Mapping[int, Array]) -> tuple[Network, list[int]]:
    """The layers that lead to the `last` from given tensors, as a network of their own, and their old numbers."""
    needed = {last}
    for number in range(last, 0, -1):
        if number in needed and number not in given:
            needed.update(network.sources[number - 1])
    numbers = [0, *sorted(needed - ({0} - given.keys()))]
    new = {number: index for index, number in enumerate(numbers)}
    descriptions = []
    for number in numbers[1:]:
        if number in given:
            descriptions.append(
                Description("given", from_=0, constant=given[number], dtype=str(network.infos[number].word))
            )
        else:
            first, *others = (new[source] for source in network.sources[number - 1])
            descriptions.append(network.descriptions[number - 1].replace(from_=first, with_=tuple(others)))
    return Network(network.input._replace(output_layout=None), network.layout, descriptions, numbered=True), numbers


def _renumbered(cause: Cause, numbers: list[int]) -> Cause:
    changes = (each._replace(layers=tuple(numbers[layer] for layer in each.layers or (-1,))) for each in cause.changes)
    return cause._replace(changes=tuple(changes))


# Which files of a folder hold which stage of which layer.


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
        tensor = loading.read(str(path), dump_type=stage.type)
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
    for stage in every_stage(run):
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
