"""A `Change` is one way in which another program may differ from ours, and a `Cause` is a set of them that fits a file.

Most changes are just other settings. The second half of this file plants the bugs that no setting describes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convcli.check.interval import Interval
from convcli.engine.arrays import Allocate, Array, Readable, mapped, order_like
from convcli.engine.backend import Backend, elementwise_backend
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.geometry import Shape
from convcli.layers.activations import Function
from convcli.layers.dtypes import Types
from convcli.layers.layer import Layer, Step
from convcli.layers.records import Gradients
from convcli.layers.settings import SETTINGS

# The usual costs of a change. Costs in between put similar changes in order.
COMMON = 1.0
LESS_COMMON = 1.3
RARE = 2.0
VERY_RARE = 2.8

_HEADROOM = 2**8  # No bug makes an exact sum grow by more, except a sum that is never reset.

type Changes = tuple[Change, ...]
type Bug = Callable[[Layer], Layer]
"""A bug turns a correct layer into a faulty copy."""
type Effect = Callable[[Interval, Tile], Interval]
"""An effect alters a tile of a finished result."""
type WrongSums = Callable[[Layer, list[Readable], Tile], Array]
"""Such a function makes a tile's sums from the correct layer and its inputs, of which it may read any part."""
type WrongGradients = Callable[[Layer, list[Readable], Readable, Types], Gradients]
"""Such a function makes the gradients from the correct layer, its inputs and the gradient of its sums."""


class Change(NamedTuple):
    """One difference between another program and ours.

    It acts through its `bug`, its `effect`, or its way to read the file (`axes` or `lag`). If it has none of those, it
    acts through its `settings`.
    """

    explanation: str
    settings: Mapping[str, Any] = {}
    """Settings of layers, the input or the comparison. Beside an effect, `axes` or `lag` they only approximate it."""
    tools: str = ""
    """The tools that are known to behave like this."""
    cost: float = COMMON
    """How surprising the change is. The cheapest cause is named first."""
    layers: tuple[int, ...] = ()
    """The numbers of the layers that it changes."""
    family: str = ""
    """The changes of one family exclude each other."""
    bug: Bug | None = None
    parts: tuple[Change, ...] = ()
    """For a change in several layers, the change of each. A bug may hold numbers that belong to its own layer."""
    effect: Effect | None = None
    axes: str = ""
    """The order in which the file holds its values."""
    lag: int | None = None
    """How many of the file's words come before the first value."""
    fitted_numbers: float = 0
    """How many of its numbers were estimated from the file."""
    made_for: tuple[Shape, Tile] | None = None
    """A change that a sample suggested applies only to results with that sample's `shape_and_interior`."""

    @property
    def recomputes(self) -> bool:
        """Whether the network has to run again to show this change."""
        return not (self.effect or self.axes or self.lag is not None)

    @property
    def has_flags(self) -> bool:
        """Whether it has settings that a user could type."""
        return bool(self.settings) and not any(isinstance(value, np.ndarray) for value in self.settings.values())


class Cause(NamedTuple):
    """One computation that reproduces the file."""

    changes: Changes
    imitable: bool = True
    """The settings of its changes are enough to reproduce the file."""
    remedy: str = ""

    @property
    def explanation(self) -> str:
        return "; ".join(change.explanation for change in self.changes)

    def __repr__(self) -> str:
        return f"Cause({self.explanation!r})"


def cost_of(changes: Sequence[Change]) -> float:
    return round(sum(change.cost for change in changes), 2)


def settings_by_layer(changes: Sequence[Change], last_layer: int) -> dict[int | None, dict[str, Any]]:
    """The settings of these changes under the numbers of their layers. Those that are no layer's are under None."""
    merged: dict[int | None, dict[str, Any]] = {}
    for change in changes:
        for number, settings in _split_settings(change, last_layer):
            merged[number] = merged.get(number, {}) | settings
    return merged


def _split_settings(change: Change, last_layer: int) -> Iterator[tuple[int | None, dict[str, Any]]]:
    layer_settings = {name: value for name, value in change.settings.items() if name in SETTINGS}
    other_settings = {name: value for name, value in change.settings.items() if name not in SETTINGS}
    if layer_settings:
        for number in change.layers or (last_layer,):  # An effect names no layer, and acts after the last.
            yield number, layer_settings
    if other_settings:
        yield None, other_settings


# Planting a bug in a layer.


def bug_in_sums(wrong_sums: WrongSums) -> Bug:
    return lambda layer: with_headroom(layer).replace(steps=(_ReplaceSums(wrong_sums), *layer.steps))


def bug_in_inputs(misread: Function, dtype: np.dtype | None = None) -> Bug:
    """A bug that changes each input cell as it is read, to a value of this type or else of the input's."""

    def wrong_sums(layer: Layer, xs: list[Readable], tile: Tile) -> Array:
        return layer.sums([mapped(x, misread, dtype or x.dtype) for x in xs], tile)

    return bug_in_sums(wrong_sums)


def bug_in_gradients(wrong_gradients: WrongGradients) -> Bug:
    return lambda layer: layer.replace(steps=(_ReplaceGradients(wrong_gradients), *layer.steps))


def with_kernels(layer: Layer, kernels: Array) -> Layer:
    return layer.replace(parameters=layer.parameters._replace(kernels=kernels))


def with_epilogue(layer: Layer, **fields: Any) -> Layer:
    return layer.replace(epilogue=layer.epilogue._replace(**fields))


def with_headroom(layer: Layer) -> Layer:
    """A copy with wider integer types. The layer's own were chosen for the right sums, and wrong sums may be larger."""
    if layer.types.bound is None or layer.input.dtype.kind == "f":
        return layer
    bound = min(max(layer.types.bound * _HEADROOM, 2**52), 2**63 - 1)
    types = layer.types._replace(work=np.dtype(np.float64 if bound <= 2**53 else np.int64), bound=bound)
    wide_input = layer.input._replace(magnitude=2 * layer.input.magnitude + 2**16, stated=WordType("int", 64))
    return with_epilogue(layer, types=types).replace(input=wide_input)


def indices(tile: Tile) -> tuple[Array, ...]:
    """The indices along each axis, in a form that broadcasts to the tile."""
    return np.ix_(*(np.arange(side.start, side.stop) for side in tile))


class _ReplaceSums(Step):
    def __init__(self, wrong_sums: WrongSums) -> None:
        self.wrong_sums = wrong_sums

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return [Tile.whole(info.shape) for info in layer.inputs]

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        order = order_like(xs[0], len(region))
        return elementwise_backend(lambda tile: self.wrong_sums(layer, xs, tile), region.shape, layer.types.work, order)


class _ReplaceGradients(Step):
    def __init__(self, wrong_gradients: WrongGradients) -> None:
        self.wrong_gradients = wrong_gradients

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        return self.wrong_gradients(layer, xs, dsums, types)
