"""The working under a figure, with each number in the colour of its box."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from convcli.display import worked
from convcli.engine.arrays import Array
from convcli.explain.excerpt import Excerpt
from convcli.explain.output import Explanation
from convcli.figures.description import Phrase, Role, Sentence, short
from convcli.figures.panels import with_gaps
from convcli.geometry import Shape
from convcli.layers import alpha
from convcli.notation import indexed

_MOST_LETTERS = 112


def plain(text: str) -> Phrase:
    return text, ""


def number(value: float, role: Role) -> Phrase:
    """As an operand, so in brackets if it has a sign."""
    text = short(value)
    return f"({text})" if text.startswith("-") else text, role


def product(first: Phrase, second: Phrase) -> Sentence:
    return [first, plain("×"), second]


def joined(terms: Iterable[Sentence], joint: str = " + ", has_more: bool = False) -> Sentence:
    """As many as a line has room for."""
    found: Sentence = []
    for term in terms:
        if sum(len(text) for text, _ in [*found, *term]) > _MOST_LETTERS:
            has_more = True
            break
        found += [plain(joint), *term]
    if has_more and found[-1:] != [plain("…")]:
        found += [plain(joint), plain("…")]
    return found[1:] or [plain("0")]


def products(values: Array, weights: Array, taps: list[Shape], role: Role = "input") -> Sentence:
    """Of these taps of a window. Dots stand for the others."""
    return joined(
        _of_taps(
            values, taps, lambda tap: product(number(values.item(tap), role), number(weights.item(tap), "weights"))
        )
    )


def _of_taps(window: Array, taps: list[Shape], term: Callable[[Shape], Sentence]) -> Iterator[Sentence]:
    by_number = {int(np.ravel_multi_index(tap, window.shape)): tap for tap in taps}
    for shown in with_gaps(list(by_number), range(window.size)):
        yield [plain("…")] if shown is None else term(by_number[shown])


def equation(name: str, terms: Sentence, total: float) -> Sentence:
    return [(name, "result"), plain(" = "), *terms, plain(" = "), (short(total), "result")]


def of_origin(found: Explanation) -> list[Sentence]:
    return [[(indexed("output", found.place), "result"), plain(" comes from "), (worked.origin(found), "input")]]


def of_value(found: Explanation, excerpt: Excerpt) -> list[Sentence]:
    terms, name = found.terms, indexed("output", found.place)
    if alpha.is_copied(found.layer, found.channel):
        return [equation(name, [plain("the alpha at the window's centre")], found.value)]
    lines = []
    if terms.weights is None:
        words, total = _pooled(found)
    elif len(found.sums) == 1:
        words, total = products(terms.values[0], terms.weights[0], excerpt.main_taps()), found.total
    else:
        lines = list(_by_channel(found, excerpt))
        words, total = joined([number(each, "")] for each in found.sums), found.total
    if rest := after_the_sum(found, total):
        return [*lines, [plain("" if terms.weights is None else "sum: "), *words, plain(f" = {short(total)}")], *rest]
    return [*lines, equation(name, words, found.value)]


def after_the_sum(found: Explanation, total: float) -> list[Sentence]:
    """The way from `total` to the output, if they are not the same thing."""
    lines = [f"{label}: {text}" for label, text in worked.after_the_sum(found, short)]
    is_converted = found.layer.output.dtype.kind != "f" and total != found.value
    if not (lines or is_converted):
        return []
    value: Phrase = (f"{indexed('output', found.place)} = {short(found.value)}", "result")
    if len(in_one := "".join(f"{line}; " for line in lines)) <= _MOST_LETTERS - len(value[0]):
        return [[plain(in_one), value]]
    return [*([plain(line)] for line in lines), [value]]


def _by_channel(found: Explanation, excerpt: Excerpt) -> Iterator[Sentence]:
    terms = found.terms
    assert terms.weights is not None
    for index in map(excerpt.group_channels.index, excerpt.channels):
        summed = products(terms.values[index], terms.weights[index], excerpt.main_taps())
        yield [plain(f"{terms.labels[index]}: "), *summed, plain(f" = {short(found.sums[index])}")]


def _pooled(found: Explanation) -> tuple[Sentence, float]:
    terms = found.terms
    values = terms.values[0][terms.takes_part]
    if terms.divisor is None:
        listed = joined(([(short(each.item()), "input")] for each in values), ", ")
        return [plain("max("), *listed, plain(")")], terms.values.item(terms.winner or 0)
    summed = joined([number(each.item(), "input")] for each in values)
    return [plain("("), *summed, plain(f") / {terms.divisor}")], found.total / terms.divisor
