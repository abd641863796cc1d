"""One value worked out in a line or two, such as "output[1, 1] = 9×10 + 6×0 + 3×0 + 5×(-1) = 85"."""

from collections.abc import Iterator, Sequence

from convcli.display.arithmetic import TERMS_SHOWN, Term, Writer, joined, product, relation, sign_before
from convcli.display.document import Sentence
from convcli.display.palette import Role
from convcli.display.worked import GROUPS_SHOWN, after_the_sum
from convcli.explain.worked_sum import TermGroup, WorkedSum

MAX_TERMS = 2**14
"""A value with more terms than this is not worked out unless the user asks for it."""


def working(worked: WorkedSum, write: Writer) -> list[Sentence]:
    """Work out a value. It gets more than one line if it has several channels, or if steps follow its sum."""
    value: Sentence = [(write(worked.value), "result")]
    name: Sentence = [(worked.name, "result"), (" = ", "")]
    if worked.is_copied_alpha:
        return [[*name, *value, (", copied from the centre of the window", "")]]
    lines = list(_group_lines(worked, write))
    expression, sign, total = _expression(worked, write)
    steps: list[Sentence] = [[(f"{label or 'then'}: {text}", "")] for label, text in after_the_sum(worked, write)]
    is_converted = worked.layer.output.dtype.kind != "f" and total != worked.value
    if not steps and not is_converted:
        _, sign, _ = _expression(worked, write, worked.value)
        return [*lines, [*name, *expression, (f" {sign} ", ""), *value]]
    if not steps:
        value.append((f", when it is stored as {worked.layer.output.word}", ""))
    label = "sum: " if worked.operation == "sum" else ""
    return [*lines, [(label, ""), *expression, (f" {sign} {write(total)}", "")], *steps, [*name, *value]]


def in_one_line(worked: WorkedSum, write: Writer) -> str | None:
    """Write "= 9×10 + 6×0" to follow a value. It is None if the value takes more than one line to work out."""
    if worked.is_copied_alpha or len(working(worked, write)) > 1:
        return None
    expression, sign, _ = _expression(worked, write, worked.value)
    return f"{sign} {''.join(text for text, _ in expression)}"


def _group_lines(worked: WorkedSum, write: Writer) -> Iterator[Sentence]:
    """Give each channel's sum a line, if there are several."""
    if len(worked.groups) > 1 and worked.cells:
        for group in worked.groups[:GROUPS_SHOWN]:
            terms = _terms(group)
            total = f" {relation(terms, group.total, write)} {write(group.total)}"
            yield [(f"{group.label}: ", ""), *_sum(terms, _roles(worked), write), (total, "")]


def _expression(worked: WorkedSum, write: Writer, result: float | None = None) -> tuple[Sentence, str, float]:
    """Write how the terms are combined. Also give the sign that leads to the result, and the result.

    The result is that of the terms themselves, unless one is given.
    """
    groups = worked.groups
    if len(groups) > 1 and worked.cells:
        terms: list[Term] = [[subtotal] for subtotal in worked.subtotals]
        roles: Sequence[Role] = [""]
    else:
        terms = [term for group in groups for term in _terms(group)]
        roles = _roles(worked)

    if worked.winner is not None:
        return _call(worked.operation, terms, roles[0], write), "=", groups[0].values.item(worked.winner)
    if worked.operation == "hypot":
        return _call("hypot", terms, "", write), sign_before(worked.total, write), worked.total
    expression = _sum(terms, roles, write)
    total = worked.total
    divisor = 1
    if worked.divisor and not worked.requantizing:  # An integer layer divides while it rounds.
        divisor = worked.divisor
        expression = [("(", ""), *expression, (f") / {divisor}", "")]
        total /= divisor
    return expression, relation(terms, total if result is None else result, write, divisor), total


def _terms(group: TermGroup) -> list[Term]:
    arrays = [group.values] if group.factors is None else [group.values, group.factors]
    if group.takes_part is not None:
        arrays = [array[group.takes_part] for array in arrays]
    return list(zip(*(array.ravel().tolist() for array in arrays), strict=True))


def _roles(worked: WorkedSum) -> list[Role]:
    if worked.gradient:
        return ["gradient", "input" if worked.gradient == "dW" else "weights"]
    return ["input", "weights"]


def _sum(terms: Sequence[Term], roles: Sequence[Role], write: Writer) -> Sentence:
    products = [product(term, roles, write) for term in terms[:TERMS_SHOWN]]
    if len(terms) > TERMS_SHOWN:
        products.append([("...", "")])
    return joined(products, " + ") or [("0", "")]


def _call(function: str, terms: Sequence[Term], role: Role, write: Writer) -> Sentence:
    """Write something like "max(1, 9, 4)"."""
    arguments: list[Sentence] = [[(write(term[0]), role)] for term in terms[:TERMS_SHOWN]]
    if len(terms) > TERMS_SHOWN:
        arguments.append([("...", "")])
    return [(f"{function}(", ""), *joined(arguments, ", "), (")", "")]
