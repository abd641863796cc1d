"""The words of a memory file, and the type and radix in which they are read."""

import re
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.text import bulk
from convcli.formats.text.cells import tidy
from convcli.formats.text.characters import line_at

_ADDRESS = WordType("uint", 62)
_RADIX_NAMES = {2: "binary", 8: "octal", 10: "decimal", 16: "hex"}


def patterns(words: Sequence[str], radix: int, word_type: WordType, text: str, first_line: int = 1) -> Array:
    """The `words` as unsigned integers. They come from `text`, where a bad one is looked up for its line."""
    try:
        bits = np.fromiter(map(int, words, repeat(radix)), np.uint64, len(words))
        if not bits.size or int(bits.max()) < 2**word_type.bits:
            return bits.astype(f"u{word_type.bytes}")
    except ValueError, OverflowError:
        pass
    bad = next(word for word in words if not _fits(word, radix, word_type))
    found = re.search(rf"(?<![\w@]){re.escape(bad)}(?!\w)", text)
    line = first_line + line_at(text, found.start() if found else 0) - 1
    message = f"line {line}: '{bad[:40]}' is not a {_RADIX_NAMES[radix]} word of type {word_type}"
    raise ConvError(message, _remedy(bad))


def in_text(text: str, radix: int, word: WordType) -> tuple[Array, list[tuple[int, int]]]:
    """The bit patterns, and each @address with the number of words before it."""
    parts, addresses, count = [], [(0, 0)], 0
    for line, piece in bulk.pieces(text, "\n \t,"):
        piece = piece.replace("_", "").replace(",", " ")
        words = piece.split()
        if "@" in piece:
            marks = [index for index, each in enumerate(words) if each[0] == "@"]
            values = patterns([words[index][1:] for index in marks], 16, _ADDRESS, piece.replace("@", " "), line)
            addresses += zip(values.tolist(), (count + index - n for n, index in enumerate(marks)), strict=True)
            words = [each for each in words if each[0] != "@"]
        parts.append(patterns(words, radix, word, piece, line))
        count += len(words)
    if not count:
        raise ConvError("there are no words in it")
    return np.concatenate(parts), addresses


def decimals(text: str) -> Array:
    """Numbers between commas or spaces."""
    values = bulk.listed(re.sub(r"\s(?<=[^\s,]\s)(?=\s*[^\s,])", r",\g<0>", text), 1)
    if not values.size:
        raise ConvError("there are no numbers in it")
    return tidy(values)


def known_type(word: WordType | None) -> WordType:
    if word is None:
        remedy = "Add it after the file's name, with the shape if there is one, like :int8:3x3."
        raise ConvError("it does not state the type of its words", remedy)
    return word


def type_of_width(bits: int, declared: Declaration) -> WordType | None:
    if declared.type and declared.type.bits != bits:
        remedy = f"Write :int{bits} or :uint{bits}."
        raise ConvError(f"it states words of {bits} bits, so they are not {declared.type}", remedy)
    return declared.type


def require_radix(radix: int, declared: Declaration) -> None:
    if declared.radix not in (None, radix):
        word = _RADIX_NAMES[declared.radix or radix]
        raise ConvError(f"its numbers are {_RADIX_NAMES[radix]}, not {word}", f"Leave out :{word}.")


def _fits(word: str, radix: int, word_type: WordType) -> bool:
    try:
        return 0 <= int(word, radix) < 2**word_type.bits
    except ValueError:
        return False


def _remedy(word: str) -> str:
    if re.fullmatch(r"(?i)(?!0x)[\da-f]*[xz][\da-fxz]*", word):
        return "An x or z digit has no value."
    if word.startswith(":"):
        return "Intel HEX is not supported: convert it with objcopy -I ihex -O binary."
    if re.fullmatch(r"[01]+", word):
        return "For binary digits, add :binary after the file's name."
    return "If the words are wider, add their type after the file's name, like :int32."
