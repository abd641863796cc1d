"""One way to differ, and a cause made of several."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from convcli.check.interval import Interval
from convcli.engine.tiles import Tile
from convcli.layers.layer import Layer
from convcli.layers.settings import SETTINGS

COMMON, LESS_COMMON, RARE, VERY_RARE = 1.0, 1.3, 2.0, 2.8


class Change(NamedTuple):
    """It acts through its `slip`, its `effect` or its way to read the file. With none, it acts through its settings."""

    explanation: str
    settings: Mapping[str, Any] = {}
    """Of layers, of the input or of the comparison. Beside an effect or a reading, they may only come near it."""
    tools: str = ""
    """Those that are known to behave so."""
    cost: float = COMMON
    """How surprising it is. The cheapest cause is named first."""
    layers: tuple[int, ...] = ()
    """The numbers of the layers that it changes."""
    family: str = ""
    """The changes of one family exclude each other."""
    slip: Callable[[Any], Layer] | None = None
    """From a layer to one with a fault that no setting describes."""
    parts: tuple[Change, ...] = ()
    """For one that is made in several layers, the change of each. A slip may hold numbers of its own layer."""
    effect: Callable[[Interval, Tile], Interval] | None = None
    """What is done to a result afterwards, which needs no recomputing."""
    axes: str = ""
    """The order in which the file holds its values."""
    lag: int | None = None
    """How many of the file's words come before the first value."""
    fitted: float = 0
    """How many of its numbers were taken from the file."""
    made_for: object = None
    """What a sample suggests holds only for results of that sample's `geometry`."""

    @property
    def recomputes(self) -> bool:
        return not (self.effect or self.axes or self.lag is not None)

    @property
    def has_words(self) -> bool:
        """Whether a user could give its settings."""
        return bool(self.settings) and not any(isinstance(value, np.ndarray) for value in self.settings.values())

    def by_layer(self, last: int) -> Iterator[tuple[int | None, dict[str, Any]]]:
        """Its settings under the numbers of their layers, or under None. An effect acts in the `last` layer."""
        own = {name: value for name, value in self.settings.items() if name in SETTINGS}
        if own:
            yield from ((number, own) for number in self.layers or (last,))
        if others := {name: value for name, value in self.settings.items() if name not in own}:
            yield None, others


Changes = tuple[Change, ...]


def cost_of(changes: Sequence[Change]) -> float:
    return round(sum(change.cost for change in changes), 2)


def merged_settings(changes: Sequence[Change], last: int) -> dict[int | None, dict[str, Any]]:
    """As `by_layer`, for several changes."""
    merged: dict[int | None, dict[str, Any]] = {}
    for number, settings in (pair for change in changes for pair in change.by_layer(last)):
        merged[number] = merged.get(number, {}) | settings
    return merged


class Cause(NamedTuple):
    """One computation that reproduces the file."""

    changes: Changes
    imitable: bool = True
    """The settings of its changes reproduce the file."""
    remedy: str = ""

    @property
    def explanation(self) -> str:
        return "; ".join(change.explanation for change in self.changes)

    def __repr__(self) -> str:
        return f"Cause({self.explanation!r})"
