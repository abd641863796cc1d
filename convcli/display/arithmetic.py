"""Writing sums and products, with "≈" wherever the printed numbers are rounded too much for "="."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

from convcli.display.document import Phrase, Sentence, figure
from convcli.display.palette import Role

TERMS_SHOWN = 9
DOTS: Phrase = ("…", "")

Writer = Callable[[float], str]
"""It formats a number."""
Term = Sequence[float]
"""Numbers that are multiplied, such as a value and its weight. There may be only one."""


def rounded(value: float) -> str:
    """Format a number with about as many digits as a table gives it."""
    in_full = figure(value)
    if isinstance(value, int) or len(in_full) <= 7:
        return in_full
    return f"{value:.1f}" if 100 <= abs(value) < 1e7 else f"{value:.4g}"


def is_rounded(value: float, write: Writer) -> bool:
    """Tell whether `write` drops digits of a value. Those past the seventh are only the rounding error of float32."""
    if isinstance(value, int) or not math.isfinite(value):
        return False
    return float(write(value)) not in (value, float(figure(value)))


def relation(terms: Sequence[Term], total: float, write: Writer, divisor: int = 1) -> str:
    """Return "=" if a reader who adds up the printed terms gets the printed total, and otherwise "≈"."""
    if not all(math.isfinite(number) for term in [*terms, [total]] for number in term):
        return "="
    printed_sum = sum(math.prod(Fraction(write(number)) for number in term) for term in terms)
    return "=" if printed_sum == Fraction(write(total)) * divisor else "≈"


def sign_before(value: float, write: Writer) -> str:
    """Return "=" if a result is printed exactly, and otherwise "≈"."""
    return "≈" if math.isfinite(value) and float(write(value)) != float(value) else "="


def addition(terms: Sequence[float], total: float, write: Writer = figure) -> str:
    """Write a sum such as "1 + 2 - 4 = -1". Dots stand for the terms that there is no room for."""
    parts = [write(terms[0])]
    for term in terms[1:TERMS_SHOWN]:
        parts += ["-" if term < 0 else "+", write(abs(term))]
    if len(terms) <= TERMS_SHOWN:
        parts.append(relation([[term] for term in terms], total, write))
    else:
        signs = {sign_before(number, write) for number in [*terms[:TERMS_SHOWN], total]}
        parts += ["+ ...", "≈" if "≈" in signs else "="]
    return " ".join([*parts, write(total)])


def product(term: Term, roles: Sequence[Role], write: Writer) -> Sentence:
    """Write a term such as "5×(-1)", with each number in the colour of its role."""
    factors: list[Sentence] = []
    for number, role in zip(term, roles, strict=False):
        text = write(number)
        factors.append([(f"({text})" if text.startswith("-") else text, role)])
    return joined(factors, "×")


def joined(parts: Iterable[Sentence], separator: str, line_length: float = math.inf) -> Sentence:
    """Join as many parts as a line has room for. Dots follow if some are left out."""
    phrases: Sentence = []
    for part in parts:
        if phrases and sum(len(text) for text, _ in [*phrases, *part]) > line_length:
            if phrases[-1] != DOTS:
                phrases += [(separator, ""), DOTS]
            break
        phrases += [(separator, ""), *part]
    return phrases[1:]


def with_gaps(shown: Sequence[int], every_number: range) -> Iterator[int | None]:
    """Give the numbers that are shown, with None in place of each run of numbers that is left out."""
    expected = every_number.start
    for number in shown:
        if number != expected:
            yield None
        yield number
        expected = number + 1
    if expected != every_number.stop:
        yield None
