"""Matrices in brackets, as JSON, NumPy, PyTorch, MATLAB and others write them.

Examples are `[[1, 2], [3, 4]]`, `tensor([[1., 2.]], dtype=torch.float64)` and `k = 1/9 * [1 1 1; 1 1 1; 1 1 1];`.
"""

import re
from itertools import batched
from typing import Any, NamedTuple

from convcli import limits
from convcli.errors import ConvError
from convcli.files.tensor import Tensor
from convcli.files.text.cells import (
    Row,
    as_integers_if_exact,
    is_label,
    line_number_at,
    parse_number,
    split_rows,
    to_matrix,
)
from convcli.files.text.table import skipped_notes

# These patterns are not compiled here: compiling them all would slow every command that reads a plain table.
_FACTOR = r"\(?(?P<{}>[-+]?[\d.]{{1,30}}(?: ?/ ?[\d.]{{1,30}})?)\)?"
_CALL = r"(?:\w{1,12}\.){0,2}(?:(?:as)?array|[Tt]ensor|matrix|constant|u?int\d\d?|float\d\d)\("
# Everything before the first bracket or call: an optional `name =`, and an optional factor.
_START = (
    rf"(?m)^[ \t]{{0,80}}(?:[^=\n]{{1,200}}=\s{{0,80}})?(?:{_FACTOR.format('factor')} ?[*×·]? ?)?"
    rf"(?=(?:{_CALL}|[\[({{])[\s\[({{]{{0,999}}"
    rf"(?:{_CALL}|[-+.\"]{{0,3}}(?:\d|(?i:nan|inf|true|false|null))|[-\])}}\[]))"
)
# Everything after the last bracket: an optional factor or divisor, and semicolons.
_END = rf"(?<=[\])}}])(?: ?(?P<operator>[*/]) ?{_FACTOR.format('by')})?[\s;]*\Z"
_KEYWORD_ARGUMENT = r",\s{0,80}\w{1,20}=(?:\([^()]*\)|[^,()]*)"  # such as `, dtype=int8`
_NUMPY_SCALAR = r"np\.\w{1,12}\(([^()\[\],]*)\)"  # such as `np.float32(1.5)`
_TOKEN = rf"({_CALL}|[\[\]{{}}()])"
_BRACKET = r"([\[\]{})])"  # much quicker, where there are no calls
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_NUMPY_LINE_WIDTH = 75


class _OpenGroup(NamedTuple):
    """A bracket or a call that is not closed yet, and the items that it holds so far."""

    opener: str
    """The text that opened the group, such as `[` or `array(`. It is empty for the text as a whole."""
    items: list[Any]


def is_bracketed(text: str) -> bool:
    """Return whether `text` is a matrix in brackets. Brackets in a title do not count, so the last line decides."""
    last_line = text.rstrip("; \t\n").rpartition("\n")[2]
    has_brackets = any(bracket in last_line for bracket in "[]{}()") or text.lstrip()[:2] == "[["
    return has_brackets and bool(re.search(_START, text))


def parse(text: str) -> Tensor:
    """Parse a text for which `is_bracketed` is true."""
    start = re.search(_START, text)
    assert start
    titles = split_rows(text[: start.start()], 1)
    for row in titles:
        if not any(map(is_label, row.cells)) and any(parse_number(cell) is not None for cell in row.cells):
            raise ConvError(f"{row.place} has numbers outside the brackets")
    end = re.compile(_END).search(text, max(start.end(), len(text.rstrip("; \t\n")) - 80))
    body = text[start.end() : end.start() if end else len(text)]
    if "np." in body:
        body = re.sub(_NUMPY_SCALAR, r"\1", body)
    if "=" in body:
        body = re.sub(_KEYWORD_ARGUMENT, lambda argument: "\n" * argument[0].count("\n"), body)
    items = _parse_groups(body, line_number_at(text, start.end()))
    rows: list[Row] = []
    outer_shape = _collect_rows(items[0] if len(items) == 1 else items, rows)
    array = to_matrix(rows).reshape(*outer_shape, -1)
    limits.enforce(array.ndim, limits.TEXT_NESTING, "levels of brackets")
    if start["factor"]:
        array = array * _parse_factor(start["factor"])
    if end and end["by"]:
        factor = _parse_factor(end["by"])
        array = array * factor if end["operator"] == "*" else array / factor
    return Tensor(as_integers_if_exact(array), "text", notes=skipped_notes(titles, "a title"))


def _parse_factor(text: str) -> float:
    value = parse_number(text.replace(" ", ""))
    if not value:
        raise ConvError(f"cannot scale the matrix by '{text}'")
    return float(value)


def _parse_groups(body: str, line: int) -> list[Any]:
    """Return the bracketed groups as nested lists of rows. A call such as `array(...)` adds no level."""
    stack = [_OpenGroup("", [])]
    # Splitting gives texts and tokens in turn. The last text gets an empty token.
    parts = re.split(_TOKEN if "(" in body else _BRACKET, body)
    for text, token in batched([*parts, ""], 2, strict=True):
        opener, items = stack[-1]
        opens = token[-1:] in _CLOSERS
        closes = bool(opener) and token == _CLOSERS[opener[-1]]
        has_values = bool(re.search(r"[^,;\s]", text))
        if has_values:
            if items or not closes:
                raise _stray_text_error(text, line, unclosed="" if items or opens else opener)
            items.append(_innermost_rows(text, line, outermost=_bracket_depth(stack) == 1, in_call=len(stack) > 2))
        line += text.count("\n")
        if closes:
            _close_group(stack, line, is_innermost=has_values)
        elif opens:
            stack.append(_OpenGroup(token, []))
            limits.enforce(_bracket_depth(stack), limits.TEXT_NESTING, "levels of brackets")
            limits.enforce(len(stack), 3 * limits.TEXT_NESTING, "levels of function calls")
        elif token or opener:
            raise ConvError(
                f"line {line}: the brackets do not match",
                "Each opening bracket needs a closing bracket of the same kind.",
            )
    return stack[0].items


def _bracket_depth(stack: list[_OpenGroup]) -> int:
    """Count the open brackets, but not the open calls."""
    return sum(len(group.opener) == 1 for group in stack)


def _close_group(stack: list[_OpenGroup], line: int, is_innermost: bool) -> None:
    """Pop the top group, and add its contents to the group around it."""
    opener, items = stack.pop()
    if not items:
        raise ConvError(f"line {line}: the brackets are empty")
    is_call = len(opener) > 1
    if is_innermost or is_call:
        stack[-1].items.extend(items)
    else:
        stack[-1].items.append(items)


def _stray_text_error(text: str, line: int, unclosed: str) -> ConvError:
    """Return the error for values that are not inside a pair of innermost brackets."""
    if unclosed:
        return ConvError(f"line {line}: '{unclosed}' is not closed")
    row = next(iter(split_rows(text.replace(",", " "), line)))
    if "..." in row.cells:
        to_matrix([row])  # This raises the error about a shortened printout, which is the better explanation.
    return ConvError(
        f"{row.place}: '{row.cells[0][:40]}' is outside the brackets of the rows", "Give one matrix and nothing else."
    )


def _innermost_rows(text: str, line: int, outermost: bool, in_call: bool) -> Row | list[Row]:
    """Split the text of innermost brackets. It is one row, which may be wrapped, or several rows as in MATLAB."""
    rows = split_rows(text, line)
    if len(rows) > 1 and (";" in text or (outermost and not in_call and not _is_wrapped(text, rows))):
        return rows
    return Row(rows[0].line, [cell for row in rows for cell in row.cells])


def _is_wrapped(text: str, rows: list[Row]) -> bool:
    """Return whether the lines of `text` are one long row that was wrapped, rather than the rows of a matrix."""
    lines = text.strip("\n").split("\n")
    widths = [len(row.cells) for row in rows]
    if lines[0].rstrip().endswith(","):  # This is a flat list, unless it is laid out as a matrix.
        return len(set(widths)) > 1 or widths[0] == 1
    characters_per_cell = len(lines[0]) / widths[0]
    is_line_full = _NUMPY_LINE_WIDTH - 2 - characters_per_cell <= len(lines[0]) < _NUMPY_LINE_WIDTH
    looks_like_numpy = is_line_full and lines[1].startswith(" ") and len(set(widths[:-1])) == 1 and "," not in text
    if not looks_like_numpy:
        return False
    if widths[-1] == widths[0]:
        message = (
            f"line {rows[0].line}: this may be {len(rows)} rows, or one long row that NumPy printed on several lines"
        )
        raise ConvError(message, "End each row with ';', or write the long row on one line.")
    return widths[-1] < widths[0]


def _collect_rows(item: Any, rows: list[Row]) -> tuple[int, ...]:
    """Append the rows in a nested list to `rows`, and return the list's shape without the last axis."""
    if isinstance(item, Row):
        rows.append(item)
        return ()
    shapes = []
    for position, child in enumerate(item, 1):
        if isinstance(child, Row) and len(item) > 1 and (not rows or rows[-1].line == child.line) and not child.part:
            child = child._replace(part=position)
        shapes.append(_collect_rows(child, rows))
        if shapes[-1] != shapes[0]:
            raise ConvError(
                f"{rows[-1].place}: this block has shape {shapes[-1]}, but the first block has shape {shapes[0]}"
            )
    return len(item), *shapes[0]
