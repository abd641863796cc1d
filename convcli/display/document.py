"""What is to be shown, before any choice of width or colour."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """Read cell by cell, so that only what is shown is ever computed."""

    shape: tuple[int, int]
    cell: Callable[[int, int], Any]
    """A trace's `Cell` or, if the matrix `is_painted`, a text and its style."""
    title: str = ""
    corner: str = ""
    row_label: Callable[[int], str] = str
    column_label: Callable[[int], str] = str
    """May have two lines: a group, such as the channel, above the label."""
    is_painted: bool = False


class Listing(NamedTuple):
    """A table of words."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_aligned: int = 1


class Section(NamedTuple):
    title: str = ""
    note: str = ""
    facts: Sequence[tuple[str, str]] = ()
    """Labelled lines."""
    quiet_labels: bool = True
    matrices: Sequence[Matrix] = ()
    alike: bool = True
    """The matrices hold like values, so they share one number format and one heat scale."""
    signs: Sequence[str] = ()
    """Between the matrices, if they make an equation."""
    otherwise: Sequence[Section] = ()
    """Shown in its place if the matrices do not fit side by side."""
    listing: Listing | None = None
    picture: Callable[[int], Any] | None = None
    """From a width in cells to rows of (red, green, blue)."""
    lines: Sequence[str] = ()
    verbatim: Sequence[str] = ()
    """Lines that are never wrapped."""


def figure(value: float) -> str:
    """A number in a sentence."""
    return str(value) if isinstance(value, int) else f"{value + 0.0:.7g}"


def printable(text: str) -> str:
    """Control characters, as in a file's name, are shown instead of obeyed."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
