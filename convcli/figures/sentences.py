"""The working under a figure: a `WorkedSum` in sentences, with each number in the colour of its box."""

from collections.abc import Iterable, Iterator

import numpy as np

from convcli.display.worked import after_the_sum, origin
from convcli.explain.excerpt import Excerpt
from convcli.explain.worked_sum import TermGroup, WorkedSum
from convcli.figures.description import Phrase, Role, Sentence, plain_text, short
from convcli.figures.panels import with_gaps
from convcli.geometry import Shape

_LINE_LENGTH = 112
_DOTS: Phrase = ("…", "")
# The colour of the numbers that come from each tensor.
ROLES: dict[str, Role] = {
    "input": "input",
    "window": "input",
    "weights": "weights",
    "dout": "gradient",
    "dz": "gradient",
    "stamp": "result",
}


def plain(text: str) -> Phrase:
    return text, ""


def operand(value: float, role: Role) -> Phrase:
    """Write a number that stands in a sum or a product. A negative one gets brackets."""
    text = short(value)
    return f"({text})" if text.startswith("-") else text, role


def term(group: TermGroup, number: int = 0) -> Sentence:
    """Write one term of a group, such as "3×(-1)". The `number` is its flat index."""
    value = operand(group.values.item(number), ROLES[group.values_name])
    if group.factors is None:
        return [value]
    return [value, plain("×"), operand(group.factors.item(number), ROLES[group.factors_name])]


def joined(terms: Iterable[Sentence], separator: str = " + ", has_more: bool = False) -> Sentence:
    """Join as many terms as a line has room for. Dots follow if some are left out, or if `has_more` is set."""
    sentence: Sentence = []
    for phrases in terms:
        if len(plain_text([*sentence, *phrases])) > _LINE_LENGTH:
            has_more = True
            break
        sentence += [plain(separator), *phrases]
    if has_more and sentence[-1:] != [_DOTS]:
        sentence += [plain(separator), _DOTS]
    return sentence[1:] or [plain("0")]


def window_sum(group: TermGroup, taps: list[Shape]) -> Sentence:
    """Write the sum of a window's terms at these taps. Dots stand for the other taps."""
    numbers = [int(np.ravel_multi_index(tap, group.values.shape)) for tap in taps]
    shown = with_gaps(numbers, range(group.values.size))
    return joined([_DOTS] if number is None else term(group, number) for number in shown)


def equation(worked: WorkedSum, terms: Sentence) -> Sentence:
    """Write "name = terms = value"."""
    return [(worked.name, "result"), plain(" = "), *terms, plain(" = "), (short(worked.value), "result")]


def of_origin(worked: WorkedSum) -> list[Sentence]:
    """Say where an output comes from, without any numbers."""
    return [[(worked.name, "result"), plain(" comes from "), (origin(worked), "input")]]


def of_output(worked: WorkedSum, excerpt: Excerpt) -> list[Sentence]:
    """Work out the output of one window."""
    if worked.is_copied_alpha:
        return [equation(worked, [plain("the alpha at the window's centre")])]
    is_pooling = worked.layer.reduction.is_pooling
    channel_lines = []
    total = worked.total
    if is_pooling:
        terms, total = _pooling(worked)
    elif len(worked.groups) == 1:
        terms = window_sum(worked.groups[0], excerpt.main_taps())
    else:
        channel_lines = list(_channel_sums(worked, excerpt))
        terms = joined([operand(subtotal, "")] for subtotal in worked.subtotals)

    last_steps = of_last_steps(worked, total)
    if not last_steps:
        return [*channel_lines, equation(worked, terms)]
    total_line = [plain("" if is_pooling else "sum: "), *terms, plain(f" = {short(total)}")]
    return [*channel_lines, total_line, *last_steps]


def of_last_steps(worked: WorkedSum, total: float) -> list[Sentence]:
    """Show the way from `total` to the output. There is nothing to show if they are the same thing."""
    steps = [f"{label}: {text}" for label, text in after_the_sum(worked, short)]
    is_converted = worked.layer.output.dtype.kind != "f" and total != worked.value
    if not steps and not is_converted:
        return []
    result = f"{worked.name} = {short(worked.value)}"
    one_line = "".join(f"{step}; " for step in steps)
    if len(one_line) + len(result) <= _LINE_LENGTH:
        return [[plain(one_line), (result, "result")]]
    return [*([plain(step)] for step in steps), [(result, "result")]]


def _channel_sums(worked: WorkedSum, excerpt: Excerpt) -> Iterator[Sentence]:
    for channel in excerpt.channels:
        group = worked.groups[excerpt.group_channels.index(channel)]
        yield [plain(f"{group.label}: "), *window_sum(group, excerpt.main_taps()), plain(f" = {short(group.total)}")]


def _pooling(worked: WorkedSum) -> tuple[Sentence, float]:
    """Write the maximum, the median or the average of a window, and give its result too."""
    (group,) = worked.groups
    if worked.divisor is None:
        listed = joined(([(short(value.item()), "input")] for value in group.terms), ", ")
        return [plain(f"{worked.operation}("), *listed, plain(")")], group.values.item(worked.winning_tap)
    added = joined([operand(value.item(), "input")] for value in group.terms)
    return [plain("("), *added, plain(f") / {worked.divisor}")], worked.total / worked.divisor
