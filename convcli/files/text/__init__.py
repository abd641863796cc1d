"""Reading arrays from text. This module tells the notations apart, and hands the text to the right reader.

Tables, named columns, brackets, C source and memory files each have a module. The kernels of ImageMagick and vips are
read here.
"""

import io
import json
import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting
from convcli.files.modifiers import Modifiers, unknown_modifier
from convcli.files.tensor import Tensor
from convcli.files.text import blank_lines, brackets, bulk, table
from convcli.files.text.cells import (
    Row,
    decode,
    line_number_at,
    normalise,
    split_loosely,
    split_rows,
    to_matrix,
    with_unix_line_ends,
    without_comments,
)
from convcli.files.text.table import content_lines, skipped_notes
from convcli.files.vectors import ShapeLine

__all__ = ["array_names", "column_names", "decode", "parse", "read"]

_NO_MODIFIERS = Modifiers()
_HEAD_BYTES = 2**20
_JSON_OBJECT = r'\s*\{\s*"'
_MEMORY_EXTENSIONS = (".hex", ".mem", ".coe", ".mif")
_MEMORY_KEYWORDS = r"(memory_initialization_vector|coefdata|data_radix)\s*=|content\s+begin"
# A word with an x or z digit, which is what a simulator prints for bits that have no value.
_UNKNOWN_WORD = re.compile(r"(?i)(?<![^\s,])(?!0x[\da-f_]+\b)[\da-f_]*[xz][\da-fxz_]*(?![^\s,])")
_COMMENTS = (
    r"(?<!\S)(?:\"?#(?![A-Z/0]+[!?]|N/[AD]|NV\b|##+[,;\t])|//|%|```).*"  # A spreadsheet's #N/A or #DIV/0! is a cell.
    r"|(?m:^\[\d+ rows x \d+ columns\]$)"
)
# WIDTH, an optional xHEIGHT, an optional origin or rotation, and a colon, as in `3x3+1+1:`.
_MAGICK_HEADER = re.compile(
    r"^[ \t]*(\d{1,9})(?:x(\d{1,9}))?([-+@<>][-+@<>\d]*)?[ \t]*:(?=\s*(?:[-+.\d]|nan)[^:]*\Z)", re.M
)


def read(
    file: BinaryIO, extension: str, modifiers: Modifiers = _NO_MODIFIERS, dump_type: WordType | None = None
) -> Tensor:
    """Read a text file in any notation. With a `dump_type`, words with x or z digits are marked as unknown."""
    text = decode(file).rstrip("\0")
    if _is_binary(text):
        raise ConvError(
            "this is not a picture, a tensor file or a text matrix",
            "For raw bytes, add :raw, a type and a shape after the file's name, like :raw:uint8:28x28.",
        )
    if modifiers.name is not None and _may_be_table(text, extension):
        from convcli.files.text import columns, headers

        text = with_unix_line_ends(text)
        if header := headers.find(text, [modifiers.name], modifiers):
            return columns.read(text, header, modifiers, dump_type)

    def parse_file(contents: str) -> Tensor:
        try:
            return parse(contents, extension=extension, modifiers=modifiers, dump_type=dump_type)
        except ConvError as error:
            raise _with_column_advice(error, contents, extension, modifiers) from None

    is_memory = extension in _MEMORY_EXTENSIONS or bool(modifiers.radix)
    if dump_type and _has_unknown_words(text, is_memory):
        # The unknown words are those whose value depends on the digit that replaces x and z.
        with_zeros = parse_file(_replace_unknown_digits(text, "0"))
        with_ones = parse_file(_replace_unknown_digits(text, "1"))
        return replace(with_zeros, unknown=with_zeros.array.ravel() != with_ones.array.ravel())
    return parse_file(text)


def parse(
    text: str,
    typed: bool = False,
    extension: str = "",
    modifiers: Modifiers = _NO_MODIFIERS,
    dump_type: WordType | None = None,
) -> Tensor:
    """Parse text in any notation. `typed` says that it comes from the command line, and not from a file.

    The caller still has to apply the type and the shape of the `modifiers` to the result.
    """
    text = normalise(text)
    if "{" in text:
        from convcli.files.text.c_arrays import CSource

        source = CSource(text)
        if source.arrays:
            return source.read(modifiers)
    shape_line = ShapeLine.find(text)
    if _is_memory_file(text, extension, modifiers, shape_line):
        from convcli.files.text import memories

        tensor = memories.parse(text, extension, modifiers, shape_line, dump_type)
    else:
        if shape_line and shape_line.is_generated and re.match(r"[-+.\w]", text[-1]):
            remedy = "If the file is complete, add a line break at its end."
            raise ConvError("the file does not end with a line break, so its last number may be incomplete", remedy)
        tensor = _parse_matrix(text, typed, extension, modifiers, shape_line)
        tensor = replace(tensor, array=np.atleast_2d(tensor.array))
    return shape_line.applied_to(tensor) if shape_line else tensor


def array_names(file: BinaryIO) -> list[str]:
    """Return the names of the arrays that a C file defines."""
    from convcli.files.text.c_arrays import CSource

    return [array.name for array in CSource(normalise(decode(file))).arrays]


def column_names(file: BinaryIO, extension: str, modifier_parts: list[str]) -> list[str]:
    """Return the names in a table's header, so that one such as `raw` or `2020` is not taken for a modifier."""
    text = with_unix_line_ends(decode(io.BytesIO(file.read(_HEAD_BYTES))))
    if _is_binary(text) or not any(part in text for part in modifier_parts) or not _may_be_table(text, extension):
        return []
    from convcli.files.text import headers

    has_header = "header" in modifier_parts
    modifiers = Modifiers(header=has_header, decimal_comma="decimal-comma" in modifier_parts)
    header = headers.find(text, modifier_parts, modifiers)
    if header is None or "no-header" in modifier_parts:
        return []
    if has_header:
        return header.names
    if header.may_be_title:  # `Sobel 3x3 kernel` or `# hex int8` describes the numbers. Text is never raw.
        return [name for name in header.names if name == "raw" or Modifiers.parse([name]).name]
    if "hex" in modifier_parts:  # A row of hex words may look like a header.
        return [name for name in header.names if not name.isdecimal()]
    return header.names


def _is_binary(text: str) -> bool:
    return bool(re.search(r"[\0-\x08]", text[:4096]))


def _may_be_table(text: str, extension: str) -> bool:
    """Return whether a name would be that of a column, and not of an array in JSON or C."""
    if extension in _MEMORY_EXTENSIONS or re.match(_JSON_OBJECT, text):
        return False
    if extension in (".csv", ".tsv") or "{" not in text:
        return True
    from convcli.files.text.c_arrays import CSource

    return not CSource(normalise(text)).arrays


def _with_column_advice(error: ConvError, text: str, extension: str, modifiers: Modifiers) -> ConvError:
    """Return `error`, with the advice to name a column if the text is a table with a header."""
    from convcli.files.text import columns, headers

    if modifiers.radix or not _may_be_table(text, extension):
        return error
    header = headers.find(with_unix_line_ends(text), [], modifiers)
    advice = columns.suggestion(header) if header else ""
    return ConvError(error.message, f"{advice} {error.remedy}".strip())


def _has_unknown_words(text: str, is_memory: bool) -> bool:
    """Return whether a simulator's dump has x or z digits. Among decimals, an x at the very start is a title."""
    if not any(letter in text for letter in "xXzZ"):
        return False
    if is_memory:
        return bool(_UNKNOWN_WORD.search(without_comments(text, r"(?://|#).*", "//", "#")))
    return bool(re.search(r"\s[xXzZ]\s", text)) and not re.search(r"[^-\d\sxXzZ]", text)


def _replace_unknown_digits(text: str, digit: str) -> str:
    return _UNKNOWN_WORD.sub(lambda word: re.sub("[xXzZ]", digit, word[0]), text)


def _is_memory_file(text: str, extension: str, modifiers: Modifiers, shape_line: ShapeLine | None) -> bool:
    """Return whether the text holds the words of a memory, as `$readmemh`, .coe and .mif files do."""
    is_generated_hex = shape_line and shape_line.is_generated and shape_line.marker == "//" and extension != ".h"
    if is_generated_hex or modifiers.radix or extension in _MEMORY_EXTENSIONS:
        return True
    return bool(re.search(_MEMORY_KEYWORDS, text[:8192].lower()))


def _parse_matrix(text: str, typed: bool, extension: str, modifiers: Modifiers, shape_line: ShapeLine | None) -> Tensor:
    """Parse decimal numbers in a JSON object, in brackets, in a table, or in a kernel for ImageMagick or vips."""
    if re.match(_JSON_OBJECT, text):
        text = _list_in_json_object(text, modifiers)
        modifiers = modifiers._replace(name=None)
    source = text
    text = without_comments(source, _COMMENTS, "#", "%", "`", "//", " rows x ")
    if kernel := _parse_magick_kernel(text):
        modifiers.allow_only("an ImageMagick kernel")
        return kernel
    if brackets.is_bracketed(text):
        modifiers.allow_only("a matrix in brackets")
        array = bulk.parse_nested_lists(text) if len(text) > bulk.MIN_CHARACTERS else None
        return brackets.parse(text) if array is None else Tensor(array, "text")
    if typed:
        rows = [row for line_number, line in content_lines(text) for row in split_rows(line, line_number)]
        array = to_matrix(rows)
        if array.shape[1] == 1:
            blank_lines.check_text(source, text, len(array))
        return Tensor(array, "text")
    if modifiers.name is not None:
        raise unknown_modifier(modifiers.name, ", and the table has no header that matches its rows")
    modifiers.allow_only("a table", "header", "decimal_comma")
    if shape_line:
        modifiers = modifiers._replace(shape=shape_line.shape, header=bool(modifiers.header))
    may_be_vips = modifiers.header is None and not modifiers.decimal_comma
    if may_be_vips and (vips_matrix := _parse_vips_matrix(text, extension)):
        return vips_matrix
    tensor = table.parse(text, extension, modifiers)
    if tensor.array.shape[1] == 1 and not modifiers.shape:
        blank_lines.check_text(source, text, len(tensor.array))
    return tensor


def _list_in_json_object(text: str, modifiers: Modifiers) -> str:
    """Return the JSON text of the list that the modifiers name, or else of "output" or the object's only list."""
    try:
        entries = json.loads(text)
        ignored_keys = [key for key in entries if key in ("divisor", "scale", "factor", "offset", "bias")]
        if ignored_keys and not modifiers.name:
            raise ConvError(
                f"convcli cannot apply the key '{ignored_keys[0]}' of this JSON object",
                "Apply it to the numbers yourself, and remove the key.",
            )
        lists = {key: "" for key, value in entries.items() if isinstance(value, list)}
        key = "output" if "output" in lists and not modifiers.name else modifiers.choose_array(lists)
        return json.dumps(entries[key])
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConvError(f"this is not valid JSON: {error}") from None


def _parse_magick_kernel(text: str) -> Tensor | None:
    """Parse an ImageMagick kernel such as `3x1: 1,2,1`. Return None if the text is not one."""
    header = _MAGICK_HEADER.search(text[:4096])
    if not header:
        return None
    width = int(header[1])
    height = int(header[2] or header[1])
    origin = header[3]
    first_line = line_number_at(text, header.start())
    if origin and origin != f"+{(width - 1) // 2}+{(height - 1) // 2}":
        remedy = f"Remove '{origin}'. To move the window, use {setting('pad')} with TOP,BOTTOM,LEFT,RIGHT."
        raise ConvError(f"line {first_line}: ImageMagick's origin or rotation '{origin}' is not supported", remedy)
    body = text[header.end() :].rstrip("; \t\n")
    if ";" in body:
        raise ConvError(f"line {first_line}: ';' starts another ImageMagick kernel", "Give one kernel at a time.")
    lines = enumerate(body.split("\n"), first_line)
    rows = [Row(line_number, split_loosely(line)) for line_number, line in lines if line.strip()]
    for row in rows:
        if "nan" in map(str.lower, row.cells):
            raise ConvError(f"line {row.line} has a masked cell (nan)", "Write 0 for a cell that should not count.")
    values = np.concatenate([to_matrix([row])[0] for row in rows])
    if values.size != width * height:
        raise ConvError(
            f"line {first_line}: a {width}x{height} kernel needs {width * height} values, but there are {values.size}"
        )
    titles = split_rows(text[: header.start()], 1)
    return Tensor(values.reshape(height, width), "text", notes=skipped_notes(titles, "a title"))


def _parse_vips_matrix(text: str, extension: str) -> Tensor | None:
    """Parse a vips matrix, whose first line is `width height [scale [offset]]`. Return None if the text is not one."""
    start = re.match(r"\s*(\d{1,9}[ \t,]+\d{1,9}(?:[ \t,]+[-+.\deE]+){0,2})[ \t]*\n\s*(.{0,999})", text)
    if not start:
        return None
    first_line, second_line = start.groups()
    # Only the extension tells a header from an ordinary row of the same length.
    may_be_a_row = "," in first_line or len(first_line.split()) == len(split_loosely(second_line))
    if may_be_a_row and extension not in (".mat", ".con"):
        return None
    lines = content_lines(text)
    header_line_number, header_line = lines[0]
    body = lines[1:]
    header = split_loosely(header_line)
    if not header[1]:  # A line such as `0,,1` gives no height.
        return None
    last_row = split_loosely(lines[-1][1])
    if (int(header[0]), int(header[1])) != (len(last_row), len(body)):
        return None
    header_values = to_matrix([Row(header_line_number, header)])[0]
    scale = header_values[2] if len(header) > 2 else 1
    offset = header_values[3] if len(header) > 3 else 0
    if not scale:
        raise ConvError(f"line {header_line_number}: a vips matrix cannot have a scale of 0")
    array = to_matrix([Row(line_number, split_loosely(line)) for line_number, line in body])
    return Tensor(array if scale == 1 else array / scale, "text", bias=np.array([offset]) if offset else None)
