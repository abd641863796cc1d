"""Checking a folder with a file for each layer's output, and perhaps for other stages.

`read_folder` finds out which stage each file holds. `check_folder` then checks each layer on the inputs that the folder
has for it, so that an error in one layer does not make the later ones look wrong.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convcli import loading
from convcli.check.actual import ActualFile
from convcli.check.change import Cause
from convcli.check.comparison import Rules, StageName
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

TENSOR_STAGES = ("x", "out")
"""The stages that layers hand to each other."""

_LOOKS_LIKE_A_STAGE = re.compile(rf"(?:(?P<layer>\d+)_)?(?P<array>{'|'.join(STAGE_NAMES)})", re.IGNORECASE)


class StageFile(NamedTuple):
    path: Path
    tensor: Tensor
    number: int
    """The number of its layer, where 0 is the input."""
    stage: str
    """The stage's name without that number, such as x, out, acc or dW."""


class IgnoredFile(NamedTuple):
    path: Path
    reason: str = ""
    """Why it is not compared, if its name looks like a stage's."""


class CheckedFile(NamedTuple):
    number: int
    stage: str
    path: Path
    verdict: Verdict
    layers_without_file: Sequence[int] = ()
    """The earlier layers that had to be computed for this one, because the folder has no usable output of theirs."""


def read_folder(folder: Path, run: Run) -> tuple[list[StageFile], list[IgnoredFile]]:
    """Read the files of stages, in the order in which a program computes them. Also list the other files."""
    paths = sorted(folder.iterdir())
    stages = _stages_by_file_name(run)
    if any(_layer_in_name(path) > len(run.network.layers) for path in paths):
        # The files come from a longer network, so its output and its gradients are not those of this one.
        stages = {
            name: (number, stage)
            for name, (number, stage) in stages.items()
            if name != "out" and not is_gradient(stage.name)
        }
    files = []
    ignored = []
    for path in paths:
        name = _normalized(path.stem)
        if name == "0_out":
            raise ConvError(
                f"{path} is named after layer 0, but layers are numbered from 1",
                "Add 1 to the number in each file name. The file of the input is named x.",
            )
        if name not in stages or not path.is_file():
            ignored.append(IgnoredFile(path, _why_ignored(path, run)))
            continue
        number, stage = stages[name]
        tensor = loading.read(str(path), dump_type=stage.type)
        files.append(StageFile(path, tensor, number, StageName.parse(stage.name).array))
    if not any(file.number for file in files):
        reasons = [f"{file.path.name} is {file.reason}." for file in ignored if file.reason]
        remedy = (
            reasons[0] if reasons else "Name the files like 3.out.bin, or use the names of the tensors in the model."
        )
        raise ConvError(f"{folder} has no file with the output of a layer", remedy)
    return sorted(files, key=_computing_order), ignored


def check_folder(run: Run, files: Sequence[StageFile], rules: Rules, diagnose: bool = True) -> list[CheckedFile]:
    """Check every file, and look for the cause of the first mismatch. Without `diagnose`, just stop at that one."""
    network = run.network
    actual_tensors: dict[int, Array] = {}
    checked = []
    has_mismatch = False
    for path, tensor, number, stage in files:
        searches = diagnose and not has_mismatch
        with about(str(path)):
            if is_gradient(stage):  # A gradient depends on the whole network.
                name = stage if stage in ("dx", "dout") else prefix(network, number) + stage
                verdict = check(run, tensor, rules, name, searches)
                without_file = []
            else:
                part, old_numbers = _part_ending_at(network, number, actual_tensors)
                if stage in TENSOR_STAGES:
                    tensor = _in_network_order(network, number, tensor)
                    verdict, tensor = _check_in_either_layout(part, tensor, rules, stage, searches)
                else:
                    verdict = check(Run(part), tensor, rules, f"{len(part.layers)}.{stage}", searches)
                verdict = verdict._replace(causes=tuple(_renumbered(cause, old_numbers) for cause in verdict.causes))
                without_file = [earlier for earlier in old_numbers[1:-1] if earlier not in actual_tensors]
        checked.append(CheckedFile(number, stage, path, verdict, without_file))
        if not verdict.match:
            has_mismatch = True
            if not diagnose:
                break
        values = _as_layer_input(network, number, tensor) if stage in TENSOR_STAGES else None
        if values is not None:
            actual_tensors.setdefault(number, values)
    return checked


# Which stage a file holds.


def _stages_by_file_name(run: Run) -> dict[str, tuple[int, Stage]]:
    """Each stage with its layer's number, under every name that its file may have."""
    network = run.network
    last = len(network.layers)
    stages = {}
    for stage in every_stage(run):
        number, array = StageName.parse(stage.name)
        if number is None:
            number = {"x": 0, "dx": 1}.get(array, last)
        if array in TENSOR_STAGES:
            stage = stage._replace(word=network.infos[number].word)
        stages[_normalized(stage.name)] = number, stage
        if last == 1 and number:  # A single layer's number may be written or not.
            stages[_normalized(array)] = stages[_normalized(f"1.{array}")] = number, stage
    tensor_names = [_normalized(description.name) for description in network.descriptions]
    by_tensor_name = {
        name: stages[f"{number}_out"]
        for number, name in enumerate(tensor_names, 1)
        if name and tensor_names.count(name) == 1
    }
    return by_tensor_name | stages


def _why_ignored(path: Path, run: Run) -> str:
    name = _normalized(path.stem)
    match = _LOOKS_LIKE_A_STAGE.fullmatch(name)
    if match is None or not path.is_file():
        return ""
    last = len(run.network.layers)
    if _layer_in_name(path) > last:
        return f"for a later layer, but only the layers up to {last} are run"
    if is_gradient(match["array"]) and run.dout is None:
        return f"a gradient, which needs {setting('dout')}"
    if name in _stages_by_file_name(run):
        return "for the whole network, but only some of its layers are run"
    return "for a stage that the network does not have"


def _layer_in_name(path: Path) -> int:
    """The layer's number in a name such as 3.out.bin, or else 0."""
    match = _LOOKS_LIKE_A_STAGE.fullmatch(_normalized(path.stem))
    return int(match["layer"] or 0) if match else 0


def _normalized(name: str) -> str:
    """A name without the case and the punctuation that it may lose as a file's name: "3.dW" becomes "3_dw"."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _computing_order(file: StageFile) -> tuple[int, int]:
    """A sort key that goes forward from the input to the output, and then backward."""
    if not is_gradient(file.stage):
        return 0, file.number
    return {"dout": 1, "dx": 3}.get(file.stage, 2), -file.number


# Checking one layer on the folder's own inputs.


def _part_ending_at(network: Network, last: int, actual_tensors: Mapping[int, Array]) -> tuple[Network, list[int]]:
    """Make a network of just the layers that lead from the actual tensors to the `last` layer.

    The list gives the old number of each of its tensors.
    """
    if last == 0:
        return network, [0]
    constants = {number: values for number, values in actual_tensors.items() if number < last}
    needed = {last}
    for number in range(last, 0, -1):
        if number in needed and number not in constants:
            needed.update(network.sources[number - 1])
    if 0 not in constants:  # The input needs a layer of its own only if the folder replaces it.
        needed.discard(0)
    old_numbers = [0, *sorted(needed)]
    new_numbers = {old: new for new, old in enumerate(old_numbers)}
    descriptions = []
    for number in old_numbers[1:]:
        if number in constants:
            dtype = str(network.infos[number].word)
            descriptions.append(Description("given", from_=0, constant=constants[number], dtype=dtype))
        else:
            first, *others = (new_numbers[source] for source in network.sources[number - 1])
            descriptions.append(network.descriptions[number - 1].replace(from_=first, with_=tuple(others)))
    network_input = network.input._replace(output_layout=None)
    return Network(network_input, network.layout, descriptions, numbered=True), old_numbers


def _renumbered(cause: Cause, old_numbers: list[int]) -> Cause:
    """Give a cause the layer numbers of the whole network. A change without a layer belongs to the last one."""
    changes = (
        change._replace(layers=tuple(old_numbers[number] for number in change.layers or (-1,)))
        for change in cause.changes
    )
    return cause._replace(changes=tuple(changes))


def _in_network_order(network: Network, number: int, tensor: Tensor) -> Tensor:
    """Put a layer's flat file into the network's layout, if the user said that outputs have another."""
    output_layout, shape = network.input.output_layout, network.infos[number].shape
    if not (output_layout and number and is_flat(tensor.array.shape) and tensor.array.size == prod(shape)):
        return tensor
    layout = _layout_of(network, number)
    file_layout = layout._replace(channels_last=is_channels_last(layout_name(output_layout)))

    def reordered(flat: Array) -> Array:
        return reorder(flat.reshape(file_layout.to_user_axes(shape)), file_layout.axes, layout.axes).ravel()

    unknown = None if tensor.unknown is None else reordered(tensor.unknown)
    return replace(tensor, array=reordered(tensor.array), unknown=unknown)


def _check_in_either_layout(
    part: Network, tensor: Tensor, rules: Rules, stage: str, searches: bool
) -> tuple[Verdict, Tensor]:
    """Check a file whose shape may have the channels at the other end. Also return it as it was understood."""
    number = -1 if stage == "out" else 0
    shape = part.infos[number].shape
    layout = _layout_of(part, number)
    other = layout._replace(channels_last=not layout.channels_last)
    other_shape = other.to_user_axes(shape)
    if tensor.array.ndim > 2 and tensor.array.squeeze().shape == tuple(size for size in other_shape if size > 1):
        reordered = Tensor(reorder(tensor.array.reshape(other_shape), other.axes, layout.axes), tensor.format)
        fits_only_other = not ActualFile(tensor).fits_shape(layout.to_user_axes(shape))
        verdict = check(Run(part), reordered, rules, stage, searches=searches and fits_only_other)
        if verdict.match or fits_only_other:
            return verdict, reordered
    return check(Run(part), tensor, rules, stage, searches), tensor


def _as_layer_input(network: Network, number: int, tensor: Tensor) -> Array | None:
    """A file's values as (N, C, ...) in the type of the tensor with this number, or None if they cannot replace it."""
    info, values = network.infos[number], tensor.array
    layout = _layout_of(network, number)
    user_shape = layout.to_user_axes(info.shape)
    if tensor.unknown is not None or tensor.picture or not ActualFile(tensor).fits_shape(user_shape):
        return None
    if info.dtype.kind != "f":
        low, high = info.word.extent
        if not (is_integer_valued(values) and low <= values.min() and values.max() <= high):
            return None
    return layout.to_engine(np.ascontiguousarray(values, info.dtype).reshape(user_shape))


def _layout_of(network: Network, number: int) -> Layout:
    return network.layout.holding(network.infos[number].shape)
