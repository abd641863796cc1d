"""Hints for a matrix that was typed without quotes.

A shell ends a command at a semicolon. So if a user types `conv 1,2;3,4 --kernel box3`, convcli gets only `conv 1,2`.
The only trace is a line that ends with one row of numbers. That may be on purpose, so each hint starts with "If".
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from convcli.errors import ConvError, MisfitError

QUOTE_HINT = "If you typed more rows after a ';', the shell cut them off. Put the matrix in quotes: '1,2;3,4'."

# A row with a space inside it was in quotes, so it does not match. The first space is from `protect_from_parser`.
_ROW = r" ?[-+./\d]+(,[-+./\d]+)+"

_command_line: ContextVar[Sequence[str]] = ContextVar("command_line", default=())


@contextmanager
def watching_for_cut_matrix(words: Sequence[str]) -> Iterator[None]:
    """Remember the command line, and add the hint to errors that a cut input would explain."""
    token = _command_line.set(words)
    try:
        yield
    except ConvError as error:
        raise with_hint_for_cut_input(error) from None
    finally:
        _command_line.reset(token)


def last_row_of(*flags: str) -> list[str]:
    """If the command line ends with one of these flags and one row of numbers, return those numbers."""
    words = [part for word in _command_line.get()[-2:] for part in word.split("=", 1)]
    if len(words) >= 2 and words[-2] in flags and _is_row(words[-1]):
        return words[-1].split(",")
    return []


def with_quote_hint(error: ConvError) -> ConvError:
    return ConvError(error.message, f"{error.remedy} {QUOTE_HINT}".strip())


def with_hint_for_cut_input(error: ConvError) -> ConvError:
    """Add the hint if the line ends with an input of one row, and either no flag arrived or the window does not fit."""
    words = _command_line.get()
    if len(words) < 2 or words[0] not in ("conv", "pool", "run", "im2col", "col2im"):
        return error
    ends_with_input_row = _is_row(words[-1]) and not words[-2].startswith("-")
    if ends_with_input_row and (len(words) == 2 or isinstance(error, MisfitError)):
        return with_quote_hint(error)
    return error


def _is_row(word: str) -> bool:
    return bool(re.fullmatch(_ROW, word)) and not os.path.exists(word)
