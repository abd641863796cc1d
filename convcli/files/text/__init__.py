"""Arrays as text: tables, brackets, C source, memory files and kernel notations. This file tells them apart."""

import json
import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting
from convcli.files.modifiers import Declaration
from convcli.files.tensor import Tensor
from convcli.files.text import brackets, bulk, table
from convcli.files.text.cells import Row, decode, matrix, plain, rows_of, split_loosely, without_comments
from convcli.files.text.table import lines_of, skipped
from convcli.files.vectors import ShapeLine

__all__ = ["array_names", "decode", "parse", "read"]

_NOTHING_SAID = Declaration()
_MEMORY_ENDINGS = (".hex", ".mem", ".coe", ".mif")
_MEMORY_KEYWORDS = r"(memory_initialization_vector|coefdata|data_radix)\s*=|content\s+begin"
_UNKNOWN_WORD = re.compile(r"(?i)(?<![^\s,])(?!0x[\da-f_]+\b)[\da-f_]*[xz][\da-fxz_]*(?![^\s,])")
_REMARKS = (
    r"(?<!\S)(?:\"?#(?![A-Z/0]+[!?]|N/A|##+[,;\t])|//|%|```).*"  # A spreadsheet's #N/A or #DIV/0! is a cell.
    r"|(?m:^\[\d+ rows x \d+ columns\]$)"
)


def read(
    file: BinaryIO, suffix: str, declared: Declaration = _NOTHING_SAID, dump_type: WordType | None = None
) -> Tensor:
    text = decode(file).rstrip("\0")
    if re.search(r"[\0-\x08]", text[:4096]):
        raise ConvError(
            "this is not a picture, a tensor file or a text matrix",
            "For plain bytes, add :raw, a type and a shape after the name, like :raw:uint8:28x28.",
        )
    if dump_type and _has_unknown_words(text, is_memory=suffix in _MEMORY_ENDINGS or bool(declared.radix)):
        low, high = (parse(_with_digits(text, digit), False, suffix, declared, dump_type) for digit in "01")
        return replace(low, unknown=low.array.ravel() != high.array.ravel())
    return parse(text, suffix=suffix, declared=declared, dump_type=dump_type)


def _has_unknown_words(text: str, is_memory: bool) -> bool:
    """A simulator prints x or z for what has no value. Among decimals, an x at the very start is a title."""
    if not any(letter in text for letter in "xXzZ"):
        return False
    if is_memory:
        return bool(_UNKNOWN_WORD.search(without_comments(text, r"(?://|#).*", "//", "#")))
    return bool(re.search(r"\s[xXzZ]\s", text)) and not re.search(r"[^-\d\sxXzZ]", text)


def _with_digits(text: str, digit: str) -> str:
    return _UNKNOWN_WORD.sub(lambda word: re.sub("[xXzZ]", digit, word[0]), text)


def array_names(file: BinaryIO) -> list[str]:
    from convcli.files.text.c_arrays import CSource

    return [array.name for array in CSource(plain(decode(file))).arrays]


def parse(
    text: str,
    typed: bool = False,
    suffix: str = "",
    declared: Declaration = _NOTHING_SAID,
    dump_type: WordType | None = None,
) -> Tensor:
    """The caller still has to give the result the `declared` type and shape."""
    text = plain(text)
    if "{" in text:
        from convcli.files.text.c_arrays import CSource

        if (source := CSource(text)).arrays:
            return source.read(declared)
    stated = ShapeLine.of(text)
    is_our_dump = stated and stated.is_ours and stated.marker == "//" and suffix != ".h"
    if is_our_dump or declared.radix or suffix in _MEMORY_ENDINGS or re.search(_MEMORY_KEYWORDS, text[:8192].lower()):
        from convcli.files.text import memories

        tensor = memories.parse(text, suffix, declared, stated, dump_type)
    else:
        if stated and stated.is_ours and re.match(r"[-+.\w]", text[-1]):
            remedy = "If the file is whole, end its last line."
            raise ConvError("its last line is not ended, so its last number may be cut short", remedy)
        tensor = _matrix(text, typed, suffix, declared, has_shape_line=stated is not None)
        tensor = replace(tensor, array=np.atleast_2d(tensor.array))
    return stated.applied_to(tensor) if stated else tensor


def _matrix(text: str, typed: bool, suffix: str, declared: Declaration, has_shape_line: bool) -> Tensor:
    if re.match(r'\s*\{\s*"', text):
        text, declared = _from_json_object(text, declared), declared._replace(name=None)
    text = without_comments(text, _REMARKS, "#", "%", "`", "//", " rows x ")
    if kernel := magick(text):
        declared.allow("an ImageMagick kernel")
        return kernel
    if brackets.is_bracketed(text):
        declared.allow("a matrix in brackets")
        array = bulk.nested_lists(text) if len(text) > bulk.FROM_CHARACTERS else None
        return brackets.parse(text) if array is None else Tensor(array, "text")
    if typed:
        return Tensor(matrix([row for index, line in table.lines_of(text) for row in rows_of(line, index)]), "text")
    declared.allow("a table", "header", "decimal_comma")
    if has_shape_line and declared.header is None:
        declared = declared._replace(header=False)
    is_table = declared.header is not None or declared.decimal_comma
    return (None if is_table else vips(text, suffix)) or table.parse(text, suffix, declared)


def _from_json_object(text: str, declared: Declaration) -> str:
    try:
        entries = json.loads(text)
        if ignored := {"divisor", "scale", "factor", "offset", "bias"}.intersection(
            entries if not declared.name else ()
        ):
            raise ConvError(f"this JSON object's '{ignored.pop()}' would be ignored", "Work it into the numbers.")
        lists = {key: "" for key, value in entries.items() if isinstance(value, list)}
        return json.dumps(entries["output" if "output" in lists and not declared.name else declared.chosen(lists)])
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConvError(f"this is not valid JSON: {error}") from None


# Kernels as ImageMagick and vips write them.


_MAGICK = re.compile(r"^[ \t]*(\d{1,9})(?:x(\d{1,9}))?([-+@<>][-+@<>\d]*)?[ \t]*:(?=\s*(?:[-+.\d]|nan)[^:]*\Z)", re.M)


def magick(text: str) -> Tensor | None:
    if not (header := _MAGICK.search(text[:4096])):
        return None
    wide, high, first = int(header[1]), int(header[2] or header[1]), text.count("\n", 0, header.start()) + 1
    if header[3] and header[3] != f"+{(wide - 1) // 2}+{(high - 1) // 2}":
        remedy = f"Leave it out; {setting('pad')} with TOP,BOTTOM,LEFT,RIGHT places the window."
        raise ConvError(f"line {first}: ImageMagick's origin or rotation '{header[3]}' is not supported", remedy)
    body = text[header.end() :].rstrip("; \t\n")
    if ";" in body:
        raise ConvError(f"line {first}: ';' starts another ImageMagick kernel", "Give one kernel at a time.")
    rows = [Row(number, split_loosely(line)) for number, line in enumerate(body.split("\n"), first) if line.strip()]
    for row in rows:
        if "nan" in map(str.lower, row.cells):
            raise ConvError(f"line {row.line} has a masked cell (nan)", "Write 0 for a cell that should not count.")
    values = np.concatenate([matrix([row])[0] for row in rows])
    if values.size != wide * high:
        raise ConvError(f"line {first}: {wide}x{high} needs {wide * high} values, and there are {values.size}")
    titles = rows_of(text[: header.start()], 1)
    return Tensor(values.reshape(high, wide), "text", notes=skipped(titles, "a title"))


def vips(text: str, suffix: str) -> Tensor | None:
    """A first line `width height [scale [offset]]`. Only the ending tells it from a row of the same length."""
    first = re.match(r"\s*(\d{1,9}[ \t,]+\d{1,9}(?:[ \t,]+[-+.\deE]+){0,2})[ \t]*\n\s*(.{0,999})", text)
    if not first:
        return None
    if suffix not in (".mat", ".con") and ("," in first[1] or len(first[1].split()) == len(split_loosely(first[2]))):
        return None
    lines = lines_of(text)
    head, last = (split_loosely(line) for _, line in (lines[0], lines[-1]))
    if (int(head[0]), int(head[1])) != (len(last), len(lines) - 1):
        return None
    numbers = matrix([Row(lines[0][0], head)])[0]
    scale, offset = numbers[2] if len(head) > 2 else 1, numbers[3] if len(head) > 3 else 0
    if not scale:
        raise ConvError(f"line {lines[0][0]}: a vips matrix cannot have a scale of 0")
    array = matrix([Row(number, split_loosely(line)) for number, line in lines[1:]])
    return Tensor(array if scale == 1 else array / scale, "text", bias=np.array([offset]) if offset else None)
