"""One way to differ."""

from collections.abc import Iterator
from typing import NamedTuple

COMMON, LESS_COMMON, RARE, VERY_RARE = 1.0, 1.3, 2.0, 2.8


class Fault(NamedTuple):
    explanation: str
    flags: str
    tools: str = ""
    """Those that are known to behave so."""
    cost: float = COMMON
    """How surprising it is. The cheapest combination that fits is named first."""
    layers: tuple[int, ...] = ()
    """The layers that it changes, counted from 0; none if it concerns the input or output."""


Faults = Iterator[Fault]
