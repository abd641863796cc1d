"""One value worked out in a line or two, such as "output[1, 1] = 9×10 + 6×0 + 3×0 + 5×(-1) = 85".

The terminal and the figures both write their sums with this module.
"""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from convcli.display.arithmetic import (
    DOTS,
    TERMS_SHOWN,
    Term,
    Writer,
    is_rounded,
    joined,
    product,
    relation,
    sign_before,
    with_gaps,
)
from convcli.display.document import Sentence
from convcli.display.palette import Role
from convcli.display.worked import GROUPS_SHOWN, after_the_sum
from convcli.explain.worked_sum import TermGroup, WorkedSum

MAX_TERMS = 2**14
"""A value with more terms than this is not worked out unless the user asks for it."""

ROLES: dict[str, Role] = {
    "input": "input",
    "window": "input",
    "weight": "weights",
    "weights": "weights",
    "kernel": "weights",
    "dout": "gradient",
    "dz": "gradient",
}
"""The role of the numbers that come from each tensor."""


class Style(NamedTuple):
    """How a sum's numbers are written, and how much of it there is room for. Dots stand for the rest."""

    write: Writer
    groups: Sequence[int] = range(GROUPS_SHOWN)
    """The numbers of the groups, such as channels, that get a line."""
    terms: Sequence[int] = range(TERMS_SHOWN)
    """The numbers of the terms that are written out."""
    line_length: float = inf


class _Expression(NamedTuple):
    """Terms that are written out, such as "1×2 + 3×4", with the signs that stand on each side of them."""

    sign_before: str
    phrases: Sentence
    sign_after: str


def working(worked: WorkedSum, style: Style) -> list[Sentence]:
    """Work out a value. It gets more than one line if it has several channels, or if steps follow its sum."""
    if worked.is_copied_alpha:
        return [[*_name_and_value(worked, style.write), (", copied from the centre of the window", "")]]
    lines = list(_group_lines(worked, style))
    total = _combined(worked)
    steps = last_steps(worked, total, style.write)
    if not steps:
        return [*lines, _equation(worked.name, _expression(worked, worked.value, style), worked.value, style)]
    label = "sum: " if worked.operation == "sum" else ""
    return [*lines, [(label, ""), *_with_result(_expression(worked, total, style), total, style)], *steps]


def in_one_line(worked: WorkedSum, write: Writer) -> str | None:
    """Write "= 9×10 + 6×0" to follow a value. It is None if the value takes more than one line to work out."""
    if worked.is_copied_alpha or len(working(worked, Style(write))) > 1:
        return None
    expression = _expression(worked, worked.value, Style(write))
    return f"{expression.sign_after} {''.join(text for text, _ in expression.phrases)}"


def group_equation(name: str, group: TermGroup, style: Style) -> Sentence:
    """Work out a value that is the sum of one group."""
    return _equation(name, _sum(_terms(group), _roles(group), group.total, style), group.total, style)


def last_steps(worked: WorkedSum, total: float, write: Writer) -> list[Sentence]:
    """Show the way from `total` to the value. There is nothing to show if they are the same thing."""
    steps: list[Sentence] = [[(f"{label or 'then'}: {text}", "")] for label, text in after_the_sum(worked, write)]
    if steps:
        return [*steps, _name_and_value(worked, write)]
    output = worked.layer.output
    if output.dtype.kind != "f" and total != worked.value:
        return [[*_name_and_value(worked, write), (f", when it is stored as {output.word}", "")]]
    return []


def _name_and_value(worked: WorkedSum, write: Writer) -> Sentence:
    return [(f"{worked.name} {_sign([[worked.value]], write)} ", ""), (write(worked.value), "result")]


def _equation(name: str, expression: _Expression, value: float, style: Style) -> Sentence:
    return [(f"{name} {expression.sign_before} ", ""), *_with_result(expression, value, style)]


def _with_result(expression: _Expression, result: float, style: Style) -> Sentence:
    return [*expression.phrases, (f" {expression.sign_after} ", ""), (style.write(result), "result")]


def _group_lines(worked: WorkedSum, style: Style) -> Iterator[Sentence]:
    """Give each channel's sum a line, if there are several."""
    if not _has_subtotals(worked):
        return
    for number, group in enumerate(worked.groups):
        if number in style.groups:
            expression = _sum(_terms(group), _roles(group), group.total, style)
            yield [(f"{group.label}: ", ""), *_with_result(expression, group.total, style)]


def _has_subtotals(worked: WorkedSum) -> bool:
    return len(worked.groups) > 1 and bool(worked.cells)


def _divisor(worked: WorkedSum) -> int | None:
    """Return what the sum is divided by. An integer layer divides later, while it rounds."""
    return None if worked.requantizing else worked.divisor


def _combined(worked: WorkedSum) -> float:
    """Return the result of the terms themselves, before any further step."""
    if worked.winner is not None:
        return worked.groups[0].values.item(worked.winner)
    divisor = _divisor(worked)
    return worked.total / divisor if divisor else worked.total


def _expression(worked: WorkedSum, result: float, style: Style) -> _Expression:
    """Write how the terms are combined into a `result`."""
    if _has_subtotals(worked):
        terms: list[Term] = [[subtotal] for subtotal in worked.subtotals]
        roles: Sequence[Role] = ["result"]
        style = style._replace(terms=range(TERMS_SHOWN))
    else:
        terms = [term for group in worked.groups for term in _terms(group)]
        roles = _roles(worked.groups[0]) if worked.groups else []
    if worked.winner is not None or worked.operation == "hypot":
        return _call(worked.operation, terms, roles[0], result, style)
    return _sum(terms, roles, result, style, _divisor(worked))


def _terms(group: TermGroup) -> list[Term]:
    arrays = [group.values] if group.factors is None else [group.values, group.factors]
    if group.takes_part is not None:
        arrays = [array[group.takes_part] for array in arrays]
    return list(zip(*(array.ravel().tolist() for array in arrays), strict=True))


def _roles(group: TermGroup) -> list[Role]:
    return [ROLES.get(name, "") for name in (group.values_name, group.factors_name)]


def _shown(terms: Sequence[Term], style: Style) -> list[Term | None]:
    """Pick the terms that are written out. None stands for those that are left out."""
    numbers = [number for number in style.terms if number < len(terms)]
    return [None if number is None else terms[number] for number in with_gaps(numbers, range(len(terms)))]


def _sum(
    terms: Sequence[Term], roles: Sequence[Role], result: float, style: Style, divisor: int | None = None
) -> _Expression:
    """Write something like "1×2 + 3×4" or, with a divisor, "(1 + 3) / 2"."""
    shown = _shown(terms, style)
    products = ([DOTS] if term is None else product(term, roles, style.write) for term in shown)
    phrases = joined(products, " + ", style.line_length) or [("0", "")]
    if divisor:
        phrases = [("(", ""), *phrases, (f") / {divisor}", "")]
    if DOTS in phrases:
        sign_after = _sign([*shown, [result]], style.write)
    else:
        sign_after = relation(terms, result, style.write, divisor or 1)
    return _Expression(_sign(shown, style.write), phrases, sign_after)


def _call(function: str, terms: Sequence[Term], role: Role, result: float, style: Style) -> _Expression:
    """Write something like "max(1, 9, 4)"."""
    shown = _shown(terms, style)
    arguments: list[Sentence] = [[DOTS if term is None else (style.write(term[0]), role)] for term in shown]
    phrases: Sentence = [(f"{function}(", ""), *joined(arguments, ", ", style.line_length), (")", "")]
    sign_after = sign_before(result, style.write) if function == "hypot" else "="
    return _Expression(_sign(shown, style.write), phrases, sign_after)


def _sign(terms: Sequence[Term | None], write: Writer) -> str:
    """Return "≈" if any of these numbers is rounded when it is written, and otherwise "="."""
    return "≈" if any(is_rounded(number, write) for term in terms if term for number in term) else "="
