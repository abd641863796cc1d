"""The pieces of the sentences under a figure, with each number in the colour of its box."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convcli.display import arithmetic
from convcli.display.worked import origin
from convcli.display.working import Style, working
from convcli.explain.excerpt import Excerpt
from convcli.explain.worked_sum import TermGroup, WorkedSum
from convcli.figures.description import Phrase, Role, Sentence, plain_text, short
from convcli.geometry import Shape

_LINE_LENGTH = 112


class _RoundedNumber(NamedTuple):
    """A `Phrase` that shows a number with fewer digits than it has."""

    text: str
    role: Role


def plain(text: str) -> Phrase:
    return text, ""


def number(value: float, role: Role, in_brackets: bool = False) -> Phrase:
    text = f"({short(value)})" if in_brackets else short(value)
    return _RoundedNumber(text, role) if arithmetic.is_rounded(value, short) else (text, role)


def operand(value: float, role: Role) -> Phrase:
    """Write a number that stands in a sum or a product. A negative one gets brackets."""
    return number(value, role, in_brackets=value < 0)


def equals(*phrases: Phrase) -> Phrase:
    """Choose the sign that stands beside these phrases: "≈" if any of their numbers is rounded, and otherwise "="."""
    return plain(" ≈ " if any(isinstance(phrase, _RoundedNumber) for phrase in phrases) else " = ")


def with_result(terms: Sentence, value: float) -> Sentence:
    """Write "terms = value". If the terms are only that value, it is written once."""
    result = number(value, "result")
    if plain_text(terms).strip("()") == short(value):
        return [result]
    return [*terms, equals(*terms, result), result]


def equation(name: str, terms: Sentence, value: float) -> Sentence:
    """Write "name = terms = value"."""
    return [plain(name), equals(*terms), *with_result(terms, value)]


def value_of(name: str, value: float, role: Role) -> Sentence:
    """Write "name = value" for a value that is given, such as an input."""
    written = number(value, role)
    return [(name, role), equals(written), written]


def joined(terms: Iterable[Sentence], separator: str = " + ") -> Sentence:
    """Join as many terms as a line of a figure has room for. No terms at all are written as 0."""
    return arithmetic.joined(terms, separator, _LINE_LENGTH) or [plain("0")]


def style_for(group: TermGroup, taps: Iterable[Shape]) -> Style:
    """Make the style that writes out only the terms at these taps of a window."""
    terms = [int(np.ravel_multi_index(tap, group.values.shape)) for tap in taps]
    return Style(short, terms=terms, line_length=_LINE_LENGTH)


def of_origin(worked: WorkedSum) -> list[Sentence]:
    """Say where an output comes from, without any numbers."""
    return [[plain(f"{worked.name} comes from "), (origin(worked), "input")]]


def of_output(worked: WorkedSum, excerpt: Excerpt) -> list[Sentence]:
    """Work out the output of one window."""
    window = worked.groups[0]
    if worked.layer.reduction.is_pooling:
        style = Style(short, terms=range(window.term_count), line_length=_LINE_LENGTH)
    else:
        channels = [excerpt.group_channels.index(channel) for channel in excerpt.channels]
        style = style_for(window, excerpt.main_taps())._replace(groups=channels)
    first_lines = _finding_the_median(window) if worked.operation == "median" else []
    return [*first_lines, *working(worked, style)]


def _finding_the_median(window: TermGroup) -> list[Sentence]:
    """Sort the values of a window, and say which of them is the median. NaN has no place in that order."""
    if np.isnan(window.terms).any():
        return []
    in_order = joined(([number(value.item(), "input")] for value in np.sort(window.terms)), ", ")
    middle = "the middle one" if window.term_count % 2 else "the larger of the two middle ones"
    return [[plain("Sorted, the values are "), *in_order, plain(f". The median is {middle}.")]]
