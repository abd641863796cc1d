"""How a table's numbers are formatted and coloured."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from convcli.display.document import CellText

if TYPE_CHECKING:
    from convcli.explain.matrices import Cell

_MARK_SYMBOLS = {"": "", "padding": "·", "winner": "*"}
# These go from weakest to strongest. They are mid tones, which can be read on both light and dark backgrounds.
_POSITIVE_STYLES = ("", "color(137)", "color(173)", "color(166)")
_NEGATIVE_STYLES = ("", "color(67)", "color(32)", "color(33)")


def number_format(values: Sequence[float]) -> Callable[[float], str]:
    """Choose one format for all of the values, so that their decimal points line up."""
    magnitudes = [abs(value) for value in values if math.isfinite(value)]
    if all(map(_prints_as_integer, magnitudes)):
        return lambda value: str(int(value)) if math.isfinite(value) else str(value)
    largest = max(magnitudes)
    if not 1e-3 <= largest < 1e9:
        return lambda value: f"{value:.3e}" if value else "0"
    return _fixed_point_format(magnitudes, largest)


def cell_formatter(cells: Sequence[Cell], shows_size: bool) -> Callable[[Cell], CellText]:
    """Make a function that formats any of these cells. With `shows_size`, positive is warm and negative is cool."""
    format_number = number_format([value for value, _ in cells])
    values = [value for value, mark in cells if mark != "padding" and math.isfinite(value)]
    low = min(values, default=0)
    high = max(values, default=0)
    neutral = min(max(0, low), high)  # the point of low..high that is nearest to zero, which gets no colour
    max_distance = max(high - neutral, neutral - low)

    def padding_text(value: float) -> str:
        if value == -math.inf:  # Max pooling pads with this, so that padding never wins.
            return ""
        return "0" if value == 0 else format_number(value)

    def format_cell(cell: Cell) -> CellText:
        value, mark = cell
        symbol = _MARK_SYMBOLS[mark]
        if mark == "padding":
            return CellText(symbol + padding_text(value), "dim")
        strength = 0
        if shows_size and max_distance and math.isfinite(value):
            strength = round(3 * (abs(value - neutral) / max_distance))
        colour = _POSITIVE_STYLES[strength] if value > 0 else _NEGATIVE_STYLES[strength]
        return CellText(symbol + format_number(value), f"bold {colour}" if mark else colour)

    return format_cell


def _prints_as_integer(magnitude: float) -> bool:
    """Whether to print a value as an integer. A float from 1e15 on is not, because its last digits mean nothing."""
    return magnitude == int(magnitude) and (magnitude < 1e15 or isinstance(magnitude, int))


def _fixed_point_format(magnitudes: list[float], largest: float) -> Callable[[float], str]:
    """Give the largest value four significant digits. Use fewer, or one more, if that shows every value exactly."""
    usual_places = max(1, 3 - math.floor(math.log10(largest)))
    noise = min(5e-7 * largest, 0.1 ** (usual_places + 2))  # the rounding error of sums in float32

    def is_exact(places: int) -> bool:
        return all(abs(round(magnitude, places) - magnitude) <= noise for magnitude in magnitudes)

    places = next(filter(is_exact, range(1, usual_places + 2)), usual_places)

    def format_number(value: float) -> str:
        would_round_to_zero = noise < abs(value) < 0.5 * 0.1**places
        return f"{value:.0e}" if would_round_to_zero else f"{value:z.{places}f}"

    return format_number
