"""Finding the header of a table whose columns may hold anything: numbers, dates, words or nothing.

Each way to split lines into cells is tried on the start of the text. The header is the row that has words above the
most columns of numbers.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

from convcli.errors import ConvError
from convcli.files.modifiers import Modifiers
from convcli.files.text import bulk
from convcli.files.text.blank_lines import BLANK_LINE
from convcli.files.text.cells import Row, is_label, normalise, parse_number

_SAMPLE_CHARACTERS = 2**18
_COMMENT_SIGNS = ("#", "%", "//")
_SAMPLE_LINES = 200
_LAST_ROWS = 7  # The table's width is judged from this many rows, at the end of the sample.
_NO_SEPARATOR = "\x1f"  # No text has this character, so each line is one cell.
_NUMBER_OR_DATE = re.compile(r"[-+]?\.?\d[-+\d.,:/ '’eETZ]*")
_UNIT = r" ?[(\[].*[)\]]"


class Dialect(NamedTuple):
    """A way to split lines into cells."""

    separator: str
    cuts: tuple[int, ...] = ()
    """For aligned columns, the position of a space between each column and the next."""

    def records(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yield each record's first line and its cells. A quoted cell may continue on further lines."""
        pieces = (piece for _, piece in bulk.split_into_pieces(text, "\n"))
        lines: Iterable[str] = chain.from_iterable(map(io.StringIO, pieces))
        if self.cuts:
            yield from enumerate(self._cut(lines), 1)
            return
        if self.separator == " ":
            lines = (" ".join(line.split()) + "\n" for line in lines)
        else:
            lines = ("\n" if line.isspace() else line for line in lines)  # Then only `""` is one empty cell.
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line_number = 1
        try:
            for cells in reader:
                yield line_number, cells
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise ConvError(f"line {line_number}: {error}", "Check that each quotation mark is closed.") from None

    def _cut(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Cut aligned lines into cells. A line that is out of alignment is split at its spaces."""
        widths = [stop - start - 1 for start, stop in pairwise((-1, *self.cuts))]
        pattern = re.compile("".join(f"(.{{{width}}}) " for width in widths) + "(.*)")
        for line in lines:
            match = pattern.match(line.rstrip().ljust(self.cuts[-1] + 1))
            yield list(match.groups()) if match else line.split()


class Header(NamedTuple):
    """A table's header, and what the rows around it show about the table."""

    dialect: Dialect
    names: list[str]
    """One name for each column. A name that occurs twice is numbered: `temp#1`, `temp#2`."""
    titles: list[Row]
    rows: list[Row]
    """The header's own row, and then a row of units if there is one."""
    body: list[Row]
    """The first rows below the header."""
    named_numbers: int
    """How many columns of numbers have a word as their name. A higher count is better evidence of a header."""

    @property
    def may_be_title(self) -> bool:
        """Whether it could be a title or a comment that happens to have as many cells as a matrix has columns."""
        if is_comment(self.rows[0]) or self.dialect.separator == _NO_SEPARATOR:
            return True
        has_only_numbers = all(parse_number(cell) is not None for row in self.body for cell in row.cells)
        return self.dialect.separator == " " and has_only_numbers

    def columns_named(self, name: str) -> list[int]:
        return _matching_indices(self.names, name)


def find(text: str, wanted: Collection[str], modifiers: Modifiers) -> Header | None:
    """Return the table's header, if it has one. Where several rows could be it, one with a `wanted` name wins."""
    lines = text[:_SAMPLE_CHARACTERS].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if len(text) > _SAMPLE_CHARACTERS and len(lines) > 2:
        lines.pop()  # It may be cut short.

    def headers_for(dialects: Iterable[Dialect]) -> list[Header]:
        return [header for dialect in dialects if (header := _find_with(dialect, lines, wanted, modifiers))]

    has_unquoted_decimal_commas = modifiers.decimal_comma and not any('"' in line for line in lines)
    separators = "\t;|" if has_unquoted_decimal_commas else "\t;|,"
    headers = headers_for([*map(Dialect, separators), *_aligned_dialects(lines, text)])
    if not any(header.named_numbers for header in headers):  # Otherwise, spaces are inside the cells.
        headers += headers_for([Dialect(" ")])
    headers += headers_for([Dialect(_NO_SEPARATOR)])
    for header in headers:
        if any(header.columns_named(name) for name in wanted):
            return header
    return max(headers, key=lambda header: header.named_numbers, default=None)


def is_number_or_date(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def is_comment(row: Row) -> bool:
    """Return whether a row is a comment or Markdown's code fence. A cell such as `#1` or `#N/A` starts no comment."""
    return row.cells[0].partition(" ")[0] in _COMMENT_SIGNS or row.cells[0].startswith("```")


def _is_word(cell: str) -> bool:
    return not is_number_or_date(cell) and is_label(cell)


def _find_with(dialect: Dialect, lines: list[str], wanted: Collection[str], modifiers: Modifiers) -> Header | None:
    """Return the header that the `lines` have if `dialect` splits them."""
    rows = []
    with suppress(ConvError):  # Reading the column reports the error.
        for line, cells in dialect.records("\n".join(lines)):
            if cells and not re.fullmatch(BLANK_LINE, lines[line - 1]):
                rows.append(Row(line, [normalise(" ".join(cell.split())) for cell in cells], text=lines[line - 1]))
    data_rows = [row for row in rows if not is_comment(row)]
    if len(rows) < 2 or not data_rows:
        return None
    width = Counter(len(row.cells) for row in reversed(data_rows[-_LAST_ROWS:])).most_common(1)[0][0]
    if width == 1 and dialect.separator != _NO_SEPARATOR:
        return None
    full_rows = [row for row in data_rows if len(row.cells) == width]
    columns = zip(*(row.cells for row in full_rows[-_LAST_ROWS:]), strict=True)
    numeric = [index for index, cells in enumerate(columns) if _holds_numbers(cells[1:] or cells)]
    names_of_rows = [_names_in(row, dialect, full_rows[-1]) for row in rows[:-1]]

    def rank(names: list[str]) -> tuple[int, bool, int]:
        """Rank a row as the header. The last count tells a title from a header such as `country,2020,2021`."""
        if len(names) != width:
            return -1, False, 0
        words = sum(_is_word(names[index]) for index in numeric)
        is_wanted = words > 0 and any(_matching_indices(names, name) for name in wanted)
        return words, is_wanted, sum(bool(names[index]) for index in numeric if index > 0)

    ranks = list(map(rank, names_of_rows))
    position = ranks.index(max(ranks))
    named_numbers, is_wanted, _ = ranks[position]
    for later in range(position + 1, len(ranks)):  # Of equal rows above the numbers, the upper ones are titles.
        if ranks[later][0] == 0:
            break
        may_be_units = not is_wanted and rows[later].line == rows[position].line + 1
        if ranks[later] == ranks[position] and not may_be_units:
            position = later
    names = names_of_rows[position]
    below = rows[position + 1]
    has_row_labels = _is_word(names[0]) or (not names[0] and bool(below.cells[0]))
    if named_numbers < 0 or not (named_numbers or modifiers.header or (has_row_labels and width > 1)):
        return None
    has_units = width > 1 and not modifiers.radix and _holds_units(below, full_rows)
    end = position + (2 if has_units else 1)
    return Header(dialect, _numbered(names), rows[:position], rows[position:end], rows[end:], named_numbers)


def _holds_numbers(cells: tuple[str, ...]) -> bool:
    """Return whether the last cell that is not empty or masked is a number, or most such cells are."""
    are_numbers = [is_number_or_date(cell) for cell in cells if is_number_or_date(cell) or is_label(cell)]
    return not are_numbers or are_numbers[-1] or 2 * sum(are_numbers) > len(are_numbers)


def _holds_units(row: Row, full_rows: list[Row]) -> bool:
    """Return whether a row is like `s,°C,%`: it has no number, and it has a word above a number."""
    if any(map(is_number_or_date, row.cells)):
        return False
    pairs = (pair for other in full_rows for pair in zip(row.cells, other.cells, strict=False) if other.line > row.line)
    return any(is_number_or_date(below) and _is_word(cell) for cell, below in pairs)


def _names_in(row: Row, dialect: Dialect, last_row: Row) -> list[str]:
    """Return the names that `row` gives to the columns of `last_row`, if it is their header."""
    width = len(last_row.cells)
    names = [re.sub(r"^# ?(?=\w)", "", row.cells[0]), *row.cells[1:]]  # numpy.savetxt writes a header as a comment.
    if dialect == Dialect(" "):
        names = _with_units_joined(names[1:] if names[0] in _COMMENT_SIGNS else names)
    if len(names) == width + 1 and not names[-1]:
        return names[:-1]
    if len(names) == width - 1 and dialect.separator in " \t" and row.text[0] == last_row.text[0] == '"':
        return ["", *names]  # R has no name for its row labels.
    if len(names) == width - 1 and not last_row.cells[-1]:
        return [*names, ""]
    return names or [""]


def _with_units_joined(words: list[str]) -> list[str]:
    """Return the names in a header that was split at spaces. A unit in brackets belongs to the word before it."""
    names: list[str] = []
    for word in words:
        if names and re.fullmatch(_UNIT, word):
            names[-1] += f" {word}"
        else:
            names.append(word)
    return names


def _numbered(names: list[str]) -> list[str]:
    """Return the names, with a number after each one that occurs more than once."""
    totals = Counter(names)
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name}#{seen[name]}" if name and totals[name] > 1 else name)
    return numbered


def _matching_indices(names: list[str], wanted: str) -> list[int]:
    """Return the indices of the names that `wanted` spells. Failing that, case and a unit in brackets are ignored."""
    if wanted in names:
        return [names.index(wanted)]
    wanted = _folded(wanted)
    indices = []
    for index, name in enumerate(map(_folded, names)):
        unnumbered = re.sub(r"#\d+$", "", name)
        spellings = {name, unnumbered, re.sub(f"{_UNIT}$", "", unnumbered)}
        if any(_spells(wanted, spelling) for spelling in spellings):
            indices.append(index)
    return indices


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", normalise(" ".join(name.split()))).lower()


def _spells(wanted: str, name: str) -> bool:
    """Compare two names. In a file that is not Unicode, a letter such as ° was decoded as U+FFFD."""
    if len(wanted) != len(name):
        return False
    return all(a == b or (b == "\ufffd" and not a.isascii()) for a, b in zip(wanted, name, strict=True))


# Columns that are aligned with spaces. Their cells may be empty or hold spaces, so only positions tell them apart.


def _aligned_dialects(lines: list[str], text: str) -> list[Dialect]:
    """Return the dialect of the first of the `lines` that has aligned columns below it, if there is one."""
    lines = [line for line in lines if not re.fullmatch(BLANK_LINE, line)]
    for index, line in enumerate(lines):
        if "  " in line.rstrip() and "\t" not in line and any(map(_is_word, line.split())):
            body = [line for line in lines[index + 1 :] if not line.startswith("# ")]
            if body and (cuts := _cuts_below(line, body)):
                later_lines = text.split("\n")[_SAMPLE_LINES:]  # Their values may be wider.
                body += later_lines[:: 1 + len(later_lines) // _SAMPLE_LINES]
                return [Dialect(" ", _cuts_below(line, body) or cuts)]
    return []


def _cuts_below(header: str, body: list[str]) -> tuple[int, ...]:
    """Return the positions that separate the columns, or nothing if the `body` is not aligned with the `header`."""
    length = max(map(len, [header, *body]))
    columns = zip(*(line.ljust(length) for line in body), strict=True)
    values = "".join("x" if "".join(column).strip() else " " for column in columns)  # where any row has text
    outline = "".join("x" if (a + b).strip() else " " for a, b in zip(header.ljust(length), values, strict=True))

    cuts = []
    spaces = list(re.finditer(r" +(?=\S)", header))
    for space in spaces:
        gaps = [gap.span() for gap in re.compile(" +").finditer(outline, *space.span()) if gap.start() > 0]
        if gaps:
            start, stop = max(reversed(gaps), key=lambda gap: gap[1] - gap[0])
            cuts.append((start + stop - 1) // 2)
    # One space is inside a name, such as `max temp`, unless there are values on both sides of it.
    for cut in cuts.copy():
        bounds = [0, *cuts, length]
        index = cuts.index(cut) + 1
        has_both_sides = "x" in values[bounds[index - 1] : cut] and "x" in values[cut : bounds[index + 1]]
        if not has_both_sides and re.fullmatch(r"\S \S", header[cut - 1 : cut + 2]):
            cuts.remove(cut)

    spans = list(pairwise([0, *cuts, length]))
    has_merged_cells = any("  " in line[start:stop].strip() for line in [header, *body] for start, stop in spans)
    has_empty_column = any("x" not in values[start:stop] for start, stop in spans)
    has_word_per_name = all(len(line.split()) == len(header.split()) for line in body)
    return () if has_merged_cells or (has_empty_column and has_word_per_name) else tuple(cuts)
