"""Tables: matrices as lines of separated values, with whatever a spreadsheet or pandas puts around them.

Reading a table has three steps: find the separator, find the numbers among the titles, the header, the row labels and
the empty margins, and then convert those numbers.
"""

import csv
import re
from itertools import islice
from typing import NamedTuple

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.files.modifiers import Modifiers
from convcli.files.tensor import Tensor
from convcli.files.text import bulk
from convcli.files.text.blank_lines import BLANK_LINE
from convcli.files.text.cells import DIGITS_REMEDY, Row, is_label, parse_number, split_rows, to_matrix
from convcli.files.vectors import starts_like_a_header

NumberedLines = list[tuple[int, str]]

# The form of a large table is judged from its top left corner, which has this size.
_CORNER_LINES = 500
_CORNER_CHARACTERS = 1000
_CORNER_CELLS = 8
_DIGIT_MARKS = r"[, '’]"  # a decimal comma, or a mark between groups of digits
# Numbers such as 1,234,567 and 1,234. `format` fills in the marks that may separate the groups.
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_ONE_GROUP = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"
_INDEX_NAMES = ("", "unnamed: 0", "index")  # what a header has above the row labels
_MAX_NOTED_LINES = 5
_MAX_REMARK_WORDS = 2
_ESTIMATE = r"(?i)about|approx\w*\.?|around|roughly|nearly|maybe|circa|ca?\.|est\.|over|under|above|below|less|more"


class _TableBody(NamedTuple):
    """The part of a table that holds the numbers."""

    rows: list[Row]
    has_header: bool = False
    """Whether a line that is certainly a header was skipped."""
    notes: tuple[str, ...] = ()


def parse(text: str, extension: str, modifiers: Modifiers) -> Tensor:
    """Parse a table into a 2-D array. The result's notes say which lines and columns were skipped."""
    large_table = _parse_large(text, extension, modifiers) if len(text) > bulk.MIN_CHARACTERS else None
    array, body = large_table or _parse_small(content_lines(text), extension, modifiers)
    may_have_header = modifiers.header is None and not body.has_header
    if may_have_header and body.rows[0].cells[:3] == ["0", "1", "2"] and starts_like_a_header(array):
        raise _ambiguous_header_error(body.rows[0].line)
    return Tensor(array, "text", notes=body.notes)


def content_lines(text: str) -> NumberedLines:
    """Return the lines that hold anything but separators and rules such as `---`, each with its number."""
    numbered = enumerate(text.split("\n"), 1)
    return [
        (line_number, line.rstrip(" "))
        for line_number, line in numbered
        if not re.fullmatch(BLANK_LINE, line) or line == '""'
    ]


def skipped_notes(rows: list[Row], role: str) -> tuple[str, ...]:
    """Return the notes which say that `rows` were skipped. `role` is "a title" or "a header"."""
    notes = []
    for row in rows[:_MAX_NOTED_LINES]:
        line = row.text or " ".join(row.cells)
        excerpt = " ".join(line[:200].split()).rstrip(",;")
        if len(excerpt) > 40:
            excerpt = excerpt[:37] + "..."
        notes.append(f"line {row.line} was skipped as {role}: {excerpt}")
    if len(rows) > _MAX_NOTED_LINES:
        notes.append(f"the next lines, up to line {rows[-1].line}, were also skipped")
    return tuple(notes)


def _parse_small(lines: NumberedLines, extension: str, modifiers: Modifiers) -> tuple[Array, _TableBody]:
    """Split every line into cells, and convert those."""
    if not lines:
        raise ConvError("no numbers were found", "Write a matrix like '1,2;3,4'.")
    separator = _detect_separator(lines, extension, modifiers)
    body = _find_body(_split_lines(lines, separator), separator, modifiers)
    array = to_matrix(with_plain_numbers(body.rows, separator, bool(modifiers.decimal_comma)))
    refuse_leading_zeros(body.rows, modifiers)
    return array, body


def _parse_large(text: str, extension: str, modifiers: Modifiers) -> tuple[Array, _TableBody] | None:
    """Judge the table's form from its top left corner, and let NumPy read the rest.

    Return None if only the whole table can show its form.
    """
    line_starts = [0, *(newline.end() for newline in islice(re.finditer("\n", text), _CORNER_LINES))]
    corner = [text[start : start + _CORNER_CHARACTERS].partition("\n")[0] for start in line_starts]
    lines = content_lines("\n".join(corner))
    separator = _detect_separator(lines, extension, modifiers) if lines else None
    if separator is None:
        return None
    rows = _split_lines(lines, separator)
    # Where the corner cuts a line, the last cell may be incomplete.
    cut_widths = [len(row.cells) - 1 for row in rows if len(corner[row.line - 1]) == _CORNER_CHARACTERS]
    if cut_widths:
        width = max(_CORNER_CELLS, min(cut_widths))
        rows = [row._replace(cells=row.cells[:width]) for row in rows]
    body = _find_body(rows, separator, modifiers)
    may_be_printed_frame = cut_widths and separator == " " and body.notes
    has_margin = not rows[-1].cells[0]
    if not body.rows or not any(body.rows[0].cells) or has_margin or may_be_printed_frame:
        return None

    start = line_starts[body.rows[0].line - 1]
    cells = "|".join(cell for row in body.rows for cell in row.cells)
    has_commas = separator != "," and text.find(",", start) >= 0
    if has_commas:
        are_decimal = modifiers.decimal_comma or separator == ";" or re.search(r",(?!\d{3}\b)", cells)
        may_be_grouped = bool(re.search(r"[ '’]", cells)) or not are_decimal or text.find(".", start) >= 0
    else:
        may_be_grouped = bool(re.search(_DIGIT_MARKS, cells))
    if may_be_grouped:  # NumPy cannot read digits in groups, such as 1,234,567.
        for row in body.rows:
            if any(map(is_label, row.cells)):  # Converting it gives the error, without splitting the whole text.
                to_matrix(with_plain_numbers([row], separator, bool(modifiers.decimal_comma)))
        return None
    refuse_leading_zeros(body.rows, modifiers)

    def split_piece(piece: str, first_line: int) -> list[Row]:
        return _split_lines([(first_line + index - 1, line) for index, line in content_lines(piece)], separator)

    return bulk.parse_table(text, start, body.rows[0], separator, has_commas, split_piece), body


# Splitting lines into cells.


def _detect_separator(lines: NumberedLines, extension: str, modifiers: Modifiers) -> str | None:
    """Return the character between cells, judged from the last lines, where there are no titles.

    None means the notation of a typed matrix: commas or spaces between cells, and `;` between rows.
    """
    tail = [re.sub(r'"[^"]*"', '""', line) for _, line in lines[-50:]]
    numeric_lines = [line for line in tail if not _has_inner_label(line[:200])]
    sample = "\n".join(numeric_lines or tail[-1:])
    if modifiers.decimal_comma:
        for separator in ";|\t":
            if separator in sample:
                return separator
        return "," if re.search('",|,"', sample) else " "
    if re.search(r"; *[^\s;]", sample):
        lines_with_semicolons = sum(bool(re.search(r";.*\S", line)) for line in tail)
        return ";" if lines_with_semicolons > 1 or _is_spreadsheet_row(*lines[-1], extension) else None
    is_one_column = re.fullmatch(r"(-?(0|[1-9]\d*)(,\d+)?\n)+", f"{sample}\n")
    if is_one_column and re.search(r"(?m)^-0,|,0\d", sample):
        return ";"  # No integer is written -0 or 05, so this is one column with decimal commas.
    if "|" in sample:
        return "|"
    if re.search(r"[^\s,] *\t[^\n]*\S", sample) and not re.search(r",\s", sample):
        return "\t"
    if ";" in sample:
        return None
    if re.search(r",\s|\s,|,$", sample):
        return ","
    return " " if "," not in sample or re.search(r'[\d"] +[-+\d"]', sample) else ","


def _has_inner_label(line: str) -> bool:
    """Return whether a line has words between its first and last cells. A line without such cells is judged whole."""
    inner_cells = re.split(r"[\s,;|]+", line)[1:-1]
    return any(map(is_label, inner_cells or [line]))


def _is_spreadsheet_row(line_number: int, line: str, extension: str) -> bool:
    """Return whether the semicolons in a single line separate cells, as a spreadsheet's do, rather than rows."""
    if extension not in (".csv", ".tsv") or re.search(r"\d +[-\d]|,[^;]*,", line):
        return False
    if {len(row.cells) for row in split_rows(line, 0)} == {2}:
        message = f"line {line_number} may be one row with decimal commas, or rows that end at ';'"
        raise ConvError(message, "Add :decimal-comma after the file's name, or put each row on its own line.")
    return True


def _split_lines(lines: NumberedLines, separator: str | None) -> list[Row]:
    if separator is None:
        return [row for line_number, line in lines for row in split_rows(line, line_number)]
    return [Row(line_number, _split_line(line, separator, line_number), text=line) for line_number, line in lines]


def _split_line(line: str, separator: str, line_number: int) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise ConvError(f"line {line_number}: {error}") from None


# Finding the numbers among titles, the header, row labels and empty margins.


def _find_body(rows: list[Row], separator: str | None, modifiers: Modifiers) -> _TableBody:
    """Return the cells that hold the numbers."""
    has_header = modifiers.header  # This is None if the table itself has to show it.
    width = rows[-1].filled_length
    first = _count_headings(rows, width, separator)
    if first == len(rows):
        return _TableBody(rows[-1:])  # Converting this row gives the error about its first bad cell.
    headings = [row for row in rows[:first] if any(row.cells)]
    body = rows[first:]
    if separator == " " and has_header is None:
        _refuse_hex_words(headings, body)
    if separator == " " and has_header is not False:
        frame_rows = _rows_under_printed_header(headings, body)
        if frame_rows:
            notes = skipped_notes(rows[: len(rows) - len(frame_rows)], "a header")
            return _TableBody([row.without_first() for row in frame_rows], True, notes + _row_label_notes(1))

    has_names = bool(headings) and len(headings[-1].cells) == len(body[0].cells) and headings[-1].filled_length >= width
    if width == 1 and headings and _is_directly_above(headings[-1], body):
        has_names = _is_column_name(headings[-1], body[0], modifiers) or has_names
    if has_names and has_header is False:
        return _TableBody([headings[-1], *body])
    headers = [headings.pop()] if has_names else []
    names, body = _without_margins(headers[0].cells[: len(body[0].cells)] if has_names else [], body)

    # The first row of numbers may be a header too.
    if has_header is None:
        has_numeric_header = _starts_with_numbered_header(body)
        if not (has_numeric_header or has_names) and _counts_from_zero(body[0].cells) and _has_float_column(body[1:]):
            raise _ambiguous_header_error(body[0].line)
    else:
        has_numeric_header = has_header and not has_names
    if has_numeric_header:
        names = body[0].cells
        headers.append(body.pop(0))

    body, label_columns = _without_row_labels(names, body)
    notes = skipped_notes(headings, "a title") + skipped_notes(headers, "a header") + _row_label_notes(label_columns)
    # Between spaces, a title can have as many words as the table has columns.
    is_header_certain = has_numeric_header or (has_names and separator != " ")
    return _TableBody(body, is_header_certain, notes)


def _without_margins(names: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Remove the empty columns on both sides of `rows`. Return the column names from the new first column, too."""
    start = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in rows)
    stop = max(row.filled_length for row in rows)
    names = names[start:]
    if all(names):  # A column that has a name is no margin, even if it is empty.
        stop = max(stop, start + len(names))
    return names, [row._replace(cells=row.cells[start:stop], column=start) for row in rows]


def _without_row_labels(names: list[str], rows: list[Row]) -> tuple[list[Row], int]:
    """Remove the columns of row labels from a table with these column names. Return their number, too."""
    count = 0
    for name in names[:-1]:
        if not rows or not (name.lower() in _INDEX_NAMES or all(map(is_label, _first_cells(rows)))):
            break
        rows = [row.without_first() for row in rows]
        count += 1
    return rows, count


def _row_label_notes(columns: int) -> tuple[str, ...]:
    if columns == 0:
        return ()
    subject = "column was" if columns == 1 else f"{columns} columns were"
    return (f"the first {subject} skipped as row labels",)


def _count_headings(rows: list[Row], width: int, separator: str | None) -> int:
    """Count the rows up to the last title or header. A `""` is a missing sample, unless a heading follows it."""
    count = 0
    for index, row in enumerate(rows):
        if _is_heading(row, width, separator):
            count = index + 1
        elif any(row.cells):
            break
    return count


def _is_heading(row: Row, width: int, separator: str | None) -> bool:
    """Return whether a row is a title or a header. One bad cell in a full row of numbers is an error, not a title."""
    labels = [cell for cell in row.cells if is_label(cell) and not re.match(r"[-+.]?\d", cell)]
    if not labels:
        return False
    if separator != " " and width > 1 and sum(parse_number(cell) is not None for cell in row.cells) >= width:
        return False  # This is a full row of numbers, with a remark beside it.
    if row.filled_length != width:
        has_only_labels = len(labels) == sum(map(bool, row.cells))
        return has_only_labels or bool(re.search(r"[^\W\d_]{3}|\ufffd", " ".join(labels)))
    if separator == " " and re.fullmatch(r"[A-Z][a-z]{3,}:?", row.cells[0]):
        return True
    return not any(re.fullmatch(r"[-+\d.,eE/]*\d\.?", cell) for cell in row.cells)


def _is_directly_above(heading: Row, body: list[Row]) -> bool:
    """Return whether a heading is no further from the first row than that is from the second."""
    spacing = body[1].line - body[0].line if len(body) > 1 else 1
    return body[0].line - heading.line <= spacing


def _is_column_name(heading: Row, first_row: Row, modifiers: Modifiers) -> bool:
    """Return whether :header means this heading of a single column. Otherwise, refuse one that may be a sample."""
    if not _may_be_a_sample(heading):
        return bool(modifiers.header) and first_row.cells != ["0"]  # 0 is the name that pandas gives to a column.
    if not (modifiers.header or modifiers.shape):
        message = f"{heading.place}: '{heading.text.strip()[:40]}' may be a title or the first sample"
        raise ConvError(message, "Write only the number, or add :header after the file's name to skip the line.")
    return bool(modifiers.header)


def _may_be_a_sample(heading: Row) -> bool:
    """Return whether a line is a number with a remark, such as `about 0.018`, and not a title such as `Channel 2`."""
    words = heading.text.strip('",; \t').split()
    numbers = [word for word in words if re.fullmatch(r"[~<>≈]?[-+]?[.,]?\d[-+\d.,eE]*[,;?*]?", word)]
    if len(numbers) != 1 or len(words) > _MAX_REMARK_WORDS + 1 or "=" in words:
        return False
    has_fraction = re.search(r"[.,]\d", numbers[0])
    return bool(has_fraction or words[0] == numbers[0] or re.fullmatch(_ESTIMATE, words[0]))


def _refuse_hex_words(headings: list[Row], body: list[Row]) -> None:
    """Refuse a first line that may be hex words. In a list such as ff, 12, 34 the first word is no title."""
    lengths = {len(cell) for row in [*headings[-1:], *body] for cell in row.cells}
    if headings and len(lengths) == 1 and re.fullmatch(r"(?i)([\da-f]{2,} )+", " ".join(headings[-1].cells) + " "):
        remedy = f"{DIGITS_REMEDY} For a header, add :header."
        raise ConvError(f"line {headings[-1].line} may be a header or hex words", remedy)


def _rows_under_printed_header(headings: list[Row], body: list[Row]) -> list[Row]:
    """Return the rows of a data frame as pandas or R print it, or an empty list if the table is not one.

    Such a table's header has no cell for the index, so it is one cell shorter than the rows.
    """
    candidates = [(heading, body) for heading in headings[-2:]]
    candidates.append((body[0], body[1:]))
    for header, rows in candidates:
        if rows and len(header.cells) == len(rows[0].cells) - 1:
            has_names = all(map(is_label, header.cells)) or _counts_from_zero(header.cells)
            is_aligned = header.text.startswith("  ") and len(header.text) == len(rows[0].text)
            is_quoted = header.text.startswith('"') and rows[0].text.startswith('"')
            if has_names and (is_aligned or is_quoted):
                return rows
    return []


def _starts_with_numbered_header(body: list[Row]) -> bool:
    """Return whether the first row is a header of numbers. By default, pandas names the columns 0, 1, 2, ..."""
    top = body[0].cells
    rest = body[1:]
    if len(top) < 2 or not rest:
        return False
    if not top[0]:
        row_labels = _first_cells(rest)
        return _counts_from_zero(top[1:]) or _counts_from_zero(row_labels) or all(map(is_label, row_labels))
    if not _counts_from_zero(top):
        return False
    cells = [cell for row in rest for cell in row.cells]
    all_floats = all(re.search(r"[.,eE]", cell) for cell in cells)
    # A program that writes 1.0 or seven decimals would have written a top row of values as 0.0, 1.0, ...
    written_by_program = any(re.search(r"[.,](0$|\d{7})", cell) for cell in cells)
    if all_floats != written_by_program:
        raise _ambiguous_header_error(body[0].line)
    return all_floats


def _has_float_column(rows: list[Row]) -> bool:
    """Return whether some column is written entirely as floats.

    pandas writes every value of a float column that way, so an integer above such a column may be its name.
    """
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(all(re.search(r"\d[.,]\d|\de[-+]|inf", cell) for cell in column) for column in columns)


def _first_cells(rows: list[Row]) -> list[str]:
    return [row.cells[0] if row.cells else "" for row in rows]


def _counts_from_zero(cells: list[str]) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells))


def _ambiguous_header_error(line: int) -> ConvError:
    message = f"line {line} may be a row of values, or the column numbers that pandas writes"
    return ConvError(message, "Add :header after the file's name to skip it, or :no-header to keep it.")


# Converting the numbers.


def with_plain_numbers(rows: list[Row], separator: str | None, decimal_comma: bool) -> list[Row]:
    """Return `rows` with decimal points for decimal commas, and without marks between groups of digits."""
    marked_rows = [row for row in rows if re.search(_DIGIT_MARKS, "".join(row.cells))]
    if not marked_rows and not decimal_comma:
        return rows
    decimal_comma = decimal_comma or _are_commas_decimal(marked_rows, separator)
    group_marks = " '’." if decimal_comma else " '’,"
    fraction = r"(,\d*)?" if decimal_comma else r"(\.\d*)?"
    grouped_number = re.compile(_GROUPED.format(group_marks) + fraction)

    def plain_number(cell: str) -> str:
        plain = re.sub(f"[{group_marks}]", "", cell) if grouped_number.fullmatch(cell) else cell
        if decimal_comma:
            plain = plain.replace(",", ".")
        return cell if parse_number(plain) is None else plain

    return [row._replace(cells=list(map(plain_number, row.cells))) for row in rows]


def _are_commas_decimal(rows: list[Row], separator: str | None) -> bool:
    """Return whether the commas inside cells are decimal commas, rather than thousands separators."""
    with_commas = [(row, cell) for row in rows for cell in row.cells if "," in cell]
    if not with_commas:
        return False
    if all(re.fullmatch(_ONE_GROUP.format(","), cell) for _, cell in with_commas):  # such as 1,234
        if separator == ";":
            return True
        row, cell = with_commas[0]
        message = f"{row.place}: '{cell}' may be {cell.replace(',', '')} or {cell.replace(',', '.')}"
        raise ConvError(message, "Add :decimal-comma after the file's name, or save it without thousands separators.")
    return not all(re.fullmatch(_GROUPED.format(",") + r"(\.\d*)?", cell) for _, cell in with_commas)


def refuse_leading_zeros(rows: list[Row], modifiers: Modifiers) -> None:
    """Refuse numbers with leading zeros, which may be hex or binary words.

    A sign, a point or a type modifier shows that they are decimal after all.
    """
    cells = " ".join(cell for row in rows for cell in row.cells)
    padded = re.search(r"(?<!\S)0(\d+|\d*[eE]\d+)(?!\S)", cells)
    if padded and not re.search(r"[-.,/]", cells) and not (modifiers.type and re.search(r"[2-9]", cells)):
        row = next(row for row in rows if padded[0] in row.cells)
        message = f"{row.place}: '{padded[0][:40]}' has a leading zero, so it may not be decimal"
        raise ConvError(message, f"{DIGITS_REMEDY} For decimal, add only the type, or :decimal-comma.")
