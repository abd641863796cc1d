"""What is to be shown in a terminal, before any choice of width or colour."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convcli.display.palette import Role

_UNPRINTABLE = r"[\0-\x1f\x7f-\x9f\ud800-\udfff]"  # control characters and lone surrogates

Facts = Iterator[tuple[str, str]]
"""Lines of a summary, each a label and its text."""
Phrase = tuple[str, Role]
"""A piece of text that has one colour."""
Sentence = list[Phrase]


class Highlight(NamedTuple):
    """The cells of a matrix that an example uses. A large matrix shows only these and their neighbours."""

    rows: Sequence[int]
    columns: Sequence[int]
    is_marked: bool = True
    """If this is false, the same part of the matrix is shown, but without brackets."""

    def marks(self, row: int, column: int) -> bool:
        return self.is_marked and row in self.rows and column in self.columns


class CellText(NamedTuple):
    """A cell as it is printed."""

    text: str
    style: str = ""
    """The name of a style in rich."""
    is_marked: bool = False


class Matrix(NamedTuple):
    """A table of numbers. It is read one cell at a time, so that only the cells that are shown are ever computed."""

    shape: tuple[int, int]
    cell: Callable[[int, int], Any]
    """Given a row and a column, it returns a `Cell` or, if the matrix `is_formatted`, a `CellText`."""
    title: str = ""
    corner: str = ""
    """The text above the rows' labels."""
    row_label: Callable[[int], str] = str
    column_label: Callable[[int], str] = str
    """A column's label may have two lines. The upper one then names a group of columns, such as a channel."""
    is_formatted: bool = False
    role: Role = ""
    """It gives the table its colour. Without a role, each number is coloured by its size."""
    highlight: Highlight | None = None
    legend: Sequence[str] = ()
    """Sentences that explain the labels. Each is printed once, below the first table that needs it."""


class Listing(NamedTuple):
    """A table of text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_aligned: int = 1
    """How many of the first columns are aligned to the left. The others are aligned to the right."""
    totals: int = 0
    """How many of the last rows are totals, with a line above them."""
    is_prose: bool = False
    """The rows hold sentences, which may be wrapped to keep the table's frame."""
    legend: Sequence[str] = ()
    roles: Mapping[str, Role] = {}
    """The colours of some texts in the first column."""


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
    working: Sequence[Sentence] = ()
    """Arithmetic below the matrices, with each number in the colour of its table."""
    lines: Sequence[str] = ()
    """Text at the end of the section, which is wrapped to the terminal's width."""
    verbatim: Sequence[str] = ()
    """Lines that are never wrapped."""


def figure(value: float) -> str:
    """Format a number for use in a sentence."""
    if isinstance(value, int):
        return str(value)
    return f"{value + 0.0:.7g}"  # Adding 0.0 turns -0.0 into 0.0.


def listed(items: Sequence[object]) -> str:
    """Write a list for a sentence, as in "0, 2 and 4"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: str) -> str:
    """Escape control characters, such as those in a file's name, so that a terminal does not obey them."""
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0]).strip("'"), text)
