"""Arrays as text: tables, brackets, C source, memory files and kernel notations. This file tells them apart."""

import json
import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.shape_line import ShapeLine
from convcli.formats.tensor import Tensor
from convcli.formats.text import brackets, bulk, kernel_notations, table
from convcli.formats.text.cells import matrix, rows_of
from convcli.formats.text.characters import decode, plain, without_comments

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
    from convcli.formats.text.c_arrays import CSource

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
        from convcli.formats.text.c_arrays import CSource

        if (source := CSource(text)).arrays:
            return source.read(declared)
    stated = ShapeLine.of(text)
    is_our_dump = stated and stated.is_ours and stated.marker == "//" and suffix != ".h"
    if is_our_dump or declared.radix or suffix in _MEMORY_ENDINGS or re.search(_MEMORY_KEYWORDS, text[:8192].lower()):
        from convcli.formats.text import memories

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
    if kernel := kernel_notations.magick(text):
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
    return (None if is_table else kernel_notations.vips(text, suffix)) or table.parse(text, suffix, declared)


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
