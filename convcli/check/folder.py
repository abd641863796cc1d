"""A folder of layers' outputs. Each layer is checked on the inputs that it holds, so that no fault spreads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convcli.check.change import Cause
from convcli.check.comparison import Rules
from convcli.check.folder_files import TENSORS, StageFile
from convcli.check.theirs import File
from convcli.check.verdict import Verdict, check
from convcli.engine.arrays import Array
from convcli.errors import about
from convcli.formats.tensor import Tensor
from convcli.layers.description import Description
from convcli.layers.numbers import is_whole
from convcli.layout import Layout, is_channels_last, is_flat, layout_name, reorder
from convcli.network import Network
from convcli.trace.stages import Run, is_gradient, prefix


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
        return reorder(flat.reshape(other.own(shape)), other.axes, layout.axes).ravel()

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
    other_shape = other.own(info.shape)
    if tensor.array.ndim > 2 and tensor.array.squeeze().shape == tuple(size for size in other_shape if size > 1):
        turned = Tensor(reorder(tensor.array.reshape(other_shape), other.axes, layout.axes), tensor.format)
        is_only_reading = not File(tensor).holds(layout.own(info.shape))
        verdict = check(Run(part), turned, rules, stage, searches=searches and is_only_reading)
        if verdict.match or is_only_reading:
            return verdict, turned
    return check(Run(part), tensor, rules, stage, searches), tensor


def _as_input(network: Network, number: int, tensor: Tensor) -> Array | None:
    """None if later layers cannot take it."""
    info, layout, values = network.infos[number], _layout(network, number), tensor.array
    if tensor.unknown is not None or tensor.picture or not File(tensor).holds(layout.own(info.shape)):
        return None
    if info.dtype.kind != "f" and not (
        is_whole(values) and info.word.extent[0] <= values.min() and values.max() <= info.word.extent[1]
    ):
        return None
    return layout.to_engine(np.ascontiguousarray(values, info.dtype).reshape(layout.own(info.shape)))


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
            descriptions.append(Description("given", 0, constant=given[number], dtype=str(network.infos[number].word)))
        else:
            first, *others = (new[source] for source in network.sources[number - 1])
            descriptions.append(network.descriptions[number - 1]._replace(from_=first, with_=tuple(others)))
    return Network(network.input._replace(output_layout=None), network.layout, descriptions, numbered=True), numbers


def _renumbered(cause: Cause, numbers: list[int]) -> Cause:
    changes = (each._replace(layers=tuple(numbers[layer] for layer in each.layers or (-1,))) for each in cause.changes)
    return cause._replace(changes=tuple(changes))
