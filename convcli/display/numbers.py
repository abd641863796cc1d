"""How a table's numbers are written and coloured."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convcli.explain.matrices import Cell

_MARKS = {"": "", "padding": "·", "winner": "*"}
# Mid tones, which read on a light and on a dark background alike.
_WARM, _COOL = ("", "color(137)", "color(173)", "color(166)"), ("", "color(67)", "color(32)", "color(33)")


def number_format(values: Sequence[float]) -> Callable[[float], str]:
    """One way to write all of the values, so that their points line up."""
    finite = [abs(value) for value in values if math.isfinite(value)]
    largest = max(finite, default=0)
    if all(value == int(value) and (value < 1e15 or isinstance(value, int)) for value in finite):
        return lambda value: str(int(value)) if math.isfinite(value) else str(value)
    if not 1e-3 <= largest < 1e9:
        return lambda value: f"{value:.3e}" if value else "0"
    usual = max(1, 3 - math.floor(math.log10(largest)))  # four significant digits
    noise = min(5e-7 * largest, 0.1 ** (usual + 2))  # of sums in float32
    exact = (places for places in range(1, usual + 2) if all(abs(round(v, places) - v) <= noise for v in finite))
    places = next(exact, usual)
    return lambda value: f"{value:.0e}" if noise < abs(value) < 0.5 * 0.1**places else f"{value:z.{places}f}"


def painter(cells: Sequence[Cell]) -> Callable[[Cell], tuple[str, str]]:
    """From a cell to its text and its style: warmer above zero, cooler below."""
    values = [value for value, mark in cells if mark != "padding" and math.isfinite(value)]
    written = number_format([value for value, _ in cells])
    low, high = min(values, default=0), max(values, default=0)
    base = min(max(0, low), high)  # the value nearest to zero
    reach = max(high - base, base - low)

    def paint(cell: Cell) -> tuple[str, str]:
        value, mark = cell
        if mark == "padding":
            return _MARKS[mark] + ("" if value == -math.inf else "0" if value == 0 else written(value)), "dim"
        heat = round(3 * (abs(value - base) / reach)) if reach and math.isfinite(value) else 0
        colour = (_WARM if value > 0 else _COOL)[heat]
        return _MARKS[mark] + written(value), f"bold underline {colour}" if mark else colour

    return paint
