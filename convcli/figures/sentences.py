"""The working under a figure: a `WorkedSum` in sentences, with each number in the colour of its box."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from convcli.display.worked import after_the_sum, origin
from convcli.explain.excerpt import Excerpt
from convcli.explain.worked_sum import TermGroup, WorkedSum
from convcli.figures.description import Phrase, Role, Sentence, is_rounded, plain_text, short
from convcli.figures.panels import with_gaps
from convcli.geometry import Shape

_LINE_LENGTH = 112
DOTS: Phrase = ("…", "")
# The colour of the numbers that come from each tensor.
ROLES: dict[str, Role] = {
    "input": "input",
    "window": "input",
    "weights": "weights",
    "kernel": "weights",
    "dout": "gradient",
    "dz": "gradient",
}


class _RoundedNumber(NamedTuple):
    """A `Phrase` that shows a number with fewer digits than it has."""

    text: str
    role: Role


def plain(text: str) -> Phrase:
    return text, ""


def number(value: float, role: Role, in_brackets: bool = False) -> Phrase:
    text = f"({short(value)})" if in_brackets else short(value)
    return _RoundedNumber(text, role) if is_rounded(value) else (text, role)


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
    """Write "name = value"."""
    written = number(value, role)
    return [plain(name) if role == "result" else (name, role), equals(written), written]


def term(group: TermGroup, index: int) -> Sentence:
    """Write one term of a group, such as "3×(-1)". The `index` is a flat one."""
    value = operand(group.values.item(index), ROLES[group.values_name])
    if group.factors is None:
        return [value]
    return [value, plain("×"), operand(group.factors.item(index), ROLES[group.factors_name])]


def joined(terms: Iterable[Sentence], separator: str = " + ") -> Sentence:
    """Join as many terms as a line has room for. Dots follow if some are left out."""
    sentence: Sentence = []
    has_more = False
    for phrases in terms:
        if sentence and len(plain_text([*sentence, *phrases])) > _LINE_LENGTH:
            has_more = True
            break
        sentence += [plain(separator), *phrases]
    if has_more and sentence[-1:] != [DOTS]:
        sentence += [plain(separator), DOTS]
    return sentence[1:] or [plain("0")]


def window_sum(group: TermGroup, taps: list[Shape]) -> Sentence:
    """Write the sum of a window's terms at these taps. Dots stand for the other taps."""
    indices = [int(np.ravel_multi_index(tap, group.values.shape)) for tap in taps]
    shown = with_gaps(indices, range(group.values.size))
    return joined([DOTS] if index is None else term(group, index) for index in shown)


def of_origin(worked: WorkedSum) -> list[Sentence]:
    """Say where an output comes from, without any numbers."""
    return [[plain(f"{worked.name} comes from "), (origin(worked), "input")]]


def of_output(worked: WorkedSum, excerpt: Excerpt) -> list[Sentence]:
    """Work out the output of one window."""
    if worked.is_copied_alpha:
        return [equation(worked.name, [plain("the alpha at the centre of the window")], worked.value)]
    is_pooling = worked.layer.reduction.is_pooling
    first_lines = []
    total = worked.total
    if is_pooling:
        terms, total = _pooling(worked)
        if worked.operation == "median":
            first_lines = _finding_the_median(worked.groups[0])
    elif len(worked.groups) == 1:
        terms = window_sum(worked.groups[0], excerpt.main_taps())
    else:
        first_lines = list(_channel_sums(worked, excerpt))
        terms = joined([operand(subtotal, "result")] for subtotal in worked.subtotals)

    last_steps = of_last_steps(worked, total)
    if not last_steps:
        return [*first_lines, equation(worked.name, terms, worked.value)]
    return [*first_lines, [plain("" if is_pooling else "sum: "), *with_result(terms, total)], *last_steps]


def of_last_steps(worked: WorkedSum, total: float) -> list[Sentence]:
    """Show the way from `total` to the output. There is nothing to show if they are the same thing."""
    steps: list[Sentence] = [[plain(f"{label}: "), (text, "result")] for label, text in after_the_sum(worked, short)]
    is_converted = worked.layer.output.dtype.kind != "f" and total != worked.value
    if not steps and not is_converted:
        return []
    lines = [*steps, value_of(worked.name, worked.value, "result")]
    one_line = joined(lines, "; ")
    return lines if one_line[-1] == DOTS else [one_line]


def _channel_sums(worked: WorkedSum, excerpt: Excerpt) -> Iterator[Sentence]:
    for channel in excerpt.channels:
        group = worked.groups[excerpt.group_channels.index(channel)]
        yield [plain(f"{group.label}: "), *with_result(window_sum(group, excerpt.main_taps()), group.total)]


def _pooling(worked: WorkedSum) -> tuple[Sentence, float]:
    """Write the maximum, the median or the average of a window, and give its result too."""
    (group,) = worked.groups
    if worked.divisor is None:
        listed = joined(([number(value.item(), "input")] for value in group.terms), ", ")
        return [plain(f"{worked.operation}("), *listed, plain(")")], group.values.item(worked.winning_tap)
    added = joined([operand(value.item(), "input")] for value in group.terms)
    return [plain("("), *added, plain(f") / {worked.divisor}")], worked.total / worked.divisor


def _finding_the_median(window: TermGroup) -> list[Sentence]:
    """Sort the values of a window, and say which of them is the median. NaN has no place in that order."""
    if np.isnan(window.terms).any():
        return []
    in_order = joined(([number(value.item(), "input")] for value in np.sort(window.terms)), ", ")
    middle = "the middle one" if window.term_count % 2 else "the larger of the two middle ones"
    return [[plain("Sorted, the values are "), *in_order, plain(f". The median is {middle}.")]]
