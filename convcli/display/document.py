"""What is to be shown in a terminal, before any choice of width or colour."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_UNPRINTABLE = r"[\0-\x1f\x7f-\x9f\ud800-\udfff]"  # control characters and lone surrogates

Facts = Iterator[tuple[str, str]]
"""Lines of a summary, each a label and its text."""


class Matrix(NamedTuple):
    """A table of numbers. It is read one cell at a time, so that only the cells that are shown are ever computed."""

    shape: tuple[int, int]
    cell: Callable[[int, int], Any]
    """Given a row and a column, it returns a `Cell` or, if the matrix `is_painted`, a text and its style."""
    title: str = ""
    corner: str = ""
    """The text above the rows' labels."""
    row_label: Callable[[int], str] = str
    column_label: Callable[[int], str] = str
    """A column's label may have two lines. The upper one then names a group of columns, such as a channel."""
    is_painted: bool = False
    """The cells are already formatted and styled."""


class Listing(NamedTuple):
    """A table of text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_aligned: int = 1
    """How many of the first columns are aligned to the left. The others are aligned to the right."""


class Section(NamedTuple):
    """One paragraph of output. Every part is optional."""

    title: str = ""
    note: str = ""
    """Text beside the title."""
    facts: Sequence[tuple[str, str]] = ()
    """Lines that each have a label and a text."""
    quiet_labels: bool = True
    """The facts' labels are dim. Otherwise they are coloured."""
    matrices: Sequence[Matrix] = ()
    alike: bool = True
    """The matrices hold the same kind of values, so they share one number format and one colour scale."""
    signs: Sequence[str] = ()
    """If the matrices make an equation, the signs between them."""
    otherwise: Sequence[Section] = ()
    """Sections that replace this one if its matrices do not fit side by side."""
    listing: Listing | None = None
    picture: Callable[[int], Any] | None = None
    """Given a width in characters, it returns rows of (red, green, blue) pixels."""
    lines: Sequence[str] = ()
    """Text at the end of the section, which is wrapped to the terminal's width."""
    verbatim: Sequence[str] = ()
    """Lines that are never wrapped."""


def figure(value: float) -> str:
    """Format a number for use in a sentence."""
    if isinstance(value, int):
        return str(value)
    return f"{value + 0.0:.7g}"  # Adding 0.0 turns -0.0 into 0.0.


def printable(text: str) -> str:
    """Escape control characters, such as those in a file's name, so that a terminal does not obey them."""
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0]).strip("'"), text)
