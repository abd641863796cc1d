"""One way to differ, and a cause made of several."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from convcli.check.span import Span
from convcli.layers.description import Description

COMMON, LESS_COMMON, RARE, VERY_RARE = 1.0, 1.3, 2.0, 2.8


class Change(NamedTuple):
    explanation: str
    settings: Mapping[str, Any] = {}
    """What to change in the description of layers, of the input or of the comparison."""
    tools: str = ""
    """Those that are known to behave so."""
    cost: float = COMMON
    """How surprising it is. The cheapest combination that fits is named first."""
    layers: tuple[int, ...] = ()
    """The numbers of the layers that it changes."""
    effect: Callable[[Span], Span] | None = None
    """For what is done to a right result afterwards. That needs no recomputing, and its settings may only come near."""

    def by_layer(self, last: int) -> Iterator[tuple[int | None, dict[str, Any]]]:
        """Its settings under the numbers of their layers, or under None. An effect acts in the `last` layer."""
        own = {name: value for name, value in self.settings.items() if name in Description._fields}
        if own:
            yield from ((number, own) for number in self.layers or (last,))
        if others := {name: value for name, value in self.settings.items() if name not in own}:
            yield None, others


Changes = tuple[Change, ...]


class Cause(NamedTuple):
    changes: Changes
    imitable: bool = True
    """The settings of its changes reproduce the file."""
    remedy: str = ""
