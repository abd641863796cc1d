"""Matrices in brackets, as JSON, NumPy, PyTorch, MATLAB and others write them."""

import re
from typing import Any

from convcli import limits
from convcli.errors import ConvError
from convcli.files.tensor import Tensor
from convcli.files.text.cells import Row, is_label, matrix, number, rows_of, tidy
from convcli.files.text.table import skipped

_FACTOR = r"\(?(?P<{}>[-+]?[\d.]{{1,30}}(?: ?/ ?[\d.]{{1,30}})?)\)?"
_CALL = r"(?:\w{1,12}\.){0,2}(?:(?:as)?array|[Tt]ensor|matrix|constant|u?int\d\d?|float\d\d)\("
# Patterns, not compiled ones: compiling them all would slow every command that reads a plain table.
_START = (
    rf"(?m)^[ \t]{{0,80}}(?:[^=\n]{{1,200}}=\s{{0,80}})?(?:{_FACTOR.format('factor')} ?[*×·]? ?)?"
    rf"(?=(?:{_CALL}|[\[({{])[\s\[({{]{{0,999}}"
    rf"(?:{_CALL}|[-+.\"]{{0,3}}(?:\d|(?i:nan|inf|true|false|null))|[-\])}}\[]))"
)
_END = rf"(?<=[\])}}])(?: ?(?P<operator>[*/]) ?{_FACTOR.format('by')})?[\s;]*\Z"
_KEYWORD = r",\s{0,80}\w{1,20}=(?:\([^()]*\)|[^,()]*)"
_SCALAR = r"np\.\w{1,12}\(([^()\[\],]*)\)"
_TOKEN = rf"({_CALL}|[\[\]{{}}()])"
_BRACKET = r"([\[\]{})])"  # much quicker, where there are no calls
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_NUMPY_LINE = 75


def is_bracketed(text: str) -> bool:
    """Brackets in a title do not count, so look at where the numbers end."""
    last_line = text.rstrip("; \t\n").rpartition("\n")[2]
    ends_so = any(bracket in last_line for bracket in "[]{}()") or text.lstrip()[:2] == "[["
    return ends_so and bool(re.search(_START, text))


def parse(text: str) -> Tensor:
    start = re.search(_START, text)
    assert start
    titles = rows_of(text[: start.start()], 1)
    for row in titles:
        if not any(map(is_label, row.cells)) and any(number(cell) is not None for cell in row.cells):
            raise ConvError(f"{row.place} has numbers outside the brackets")
    end = re.compile(_END).search(text, max(start.end(), len(text.rstrip("; \t\n")) - 80))
    body = text[start.end() : end.start() if end else len(text)]
    body = re.sub(_SCALAR, r"\1", body) if "np." in body else body
    body = re.sub(_KEYWORD, lambda keyword: "\n" * keyword[0].count("\n"), body) if "=" in body else body
    items = _nest(body, text.count("\n", 0, start.end()) + 1)
    rows: list[Row] = []
    shape = _shape(items[0] if len(items) == 1 else items, rows)
    array = matrix(rows).reshape(*shape, -1)
    limits.enforce(array.ndim, limits.TEXT_NESTING, "levels of brackets")
    if start["factor"]:
        array = array * _factor(start["factor"])
    if end and end["by"]:
        array = array * _factor(end["by"]) if end["operator"] == "*" else array / _factor(end["by"])
    return Tensor(tidy(array), "text", notes=skipped(titles, "a title"))


def _factor(text: str) -> float:
    if not (value := number(text.replace(" ", ""))):
        raise ConvError(f"cannot scale the matrix by '{text}'")
    return float(value)


def _nest(body: str, line: int) -> list[Any]:
    """The bracketed groups as nested lists of rows. A call such as `array(...)` adds no level."""
    stack: list[tuple[str, list[Any]]] = [("", [])]
    parts = re.split(_TOKEN if "(" in body else _BRACKET, body)
    for text, token in zip(parts[::2], [*parts[1::2], ""], strict=True):
        opener, items = stack[-1]
        closes = bool(opener) and token == _CLOSERS[opener[-1]]
        if text.strip(",; \t\n"):
            depth = sum(len(each) == 1 for each, _ in stack)
            if items or not closes:
                raise _stray(text, line, opener if not items and token[-1:] not in _CLOSERS else "")
            items.append(_leaf(text, line, outermost=depth == 1, in_call=len(stack) > 2))
        line += text.count("\n")
        if closes:
            _close(stack, line, is_leaf=bool(text.strip(",; \t\n")))
        elif token[-1:] in _CLOSERS:
            stack.append((token, []))
            limits.enforce(sum(len(each) == 1 for each, _ in stack), limits.TEXT_NESTING, "levels of brackets")
            limits.enforce(len(stack), 3 * limits.TEXT_NESTING, "levels of calls")
        elif token or opener:
            raise ConvError(f"line {line}: the brackets do not match", "Close each one that is opened.")
    return stack[0][1]


def _close(stack: list[tuple[str, list[Any]]], line: int, is_leaf: bool) -> None:
    opener, items = stack.pop()
    if not items:
        raise ConvError(f"line {line}: the brackets are empty")
    stack[-1][1].extend(items if is_leaf or len(opener) > 1 else [items])


def _stray(text: str, line: int, unclosed: str) -> ConvError:
    if unclosed:
        return ConvError(f"line {line}: '{unclosed}' is not closed")
    row = next(row for row in rows_of(text.replace(",", " "), line))
    if "..." in row.cells:
        matrix([row])
    return ConvError(
        f"{row.place}: '{row.cells[0][:40]}' is outside the rows' brackets", "Give one matrix and nothing else."
    )


def _leaf(text: str, line: int, outermost: bool, in_call: bool) -> Row | list[Row]:
    """Innermost brackets hold one row, which may be wrapped, or MATLAB's rows."""
    rows = rows_of(text, line)
    if len(rows) > 1 and (";" in text or (outermost and not in_call and not _is_wrapped(text, rows))):
        return rows
    return Row(rows[0].line, [cell for row in rows for cell in row.cells])


def _is_wrapped(text: str, rows: list[Row]) -> bool:
    lines = text.strip("\n").split("\n")
    widths = [len(row.cells) for row in rows]
    if lines[0].rstrip().endswith(","):  # a flat list, unless it is laid out as a matrix
        return len(set(widths)) > 1 or widths[0] == 1
    full = _NUMPY_LINE - 2 - len(lines[0]) / widths[0] <= len(lines[0]) < _NUMPY_LINE
    if not (full and lines[1].startswith(" ") and len(set(widths[:-1])) == 1 and "," not in text):
        return False
    if widths[-1] == widths[0]:
        message = f"line {rows[0].line}: this may be {len(rows)} rows, or one row that NumPy wrapped"
        raise ConvError(message, "End each row with ';', or put one row on one line.")
    return widths[-1] < widths[0]


def _shape(item: Any, rows: list[Row]) -> tuple[int, ...]:
    """The shape above the rows, which are added to `rows`."""
    if isinstance(item, Row):
        rows.append(item)
        return ()
    shapes = []
    for position, child in enumerate(item, 1):
        if isinstance(child, Row) and len(item) > 1 and (not rows or rows[-1].line == child.line) and not child.part:
            child = child._replace(part=position)
        shapes.append(_shape(child, rows))
        if shapes[-1] != shapes[0]:
            raise ConvError(f"{rows[-1].place}: this block differs in shape from the first one beside it")
    return len(item), *shapes[0]
