"""Xilinx's coefficient files."""

import re

from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.tensor import Tensor
from convcli.formats.text.characters import line_at
from convcli.formats.text.memories import words
from convcli.formats.word_type import WordType

VECTOR = r"(?im)^[ \t]*(?:[^;\n]+;[ \t]*)*?(memory_initialization_vector|coefdata)\s*="


def parse(text: str, vector: re.Match[str], declared: Declaration, dump_type: WordType | None) -> Tensor:
    head = re.sub(r"(?m)^\s*;.*", "", text[: vector.end()])
    settings = {name.lower(): int(value) for name, value in re.findall(r"(?i)(radix|_width)\s*=\s*(\d{1,3})\b", head)}
    if (radix := settings.get("radix", declared.radix)) not in (2, 10, 16):
        raise ConvError("this .coe file states no radix of 2, 10 or 16", "Add :hex or :binary after its name.")
    words.require_radix(radix, declared)
    body, semicolon, rest = text[vector.end() :].partition(";")
    if not (semicolon or declared.shape):
        remedy = "If it is whole, add its shape after the file's name, like :3x3."
        raise ConvError(f"{vector[1]} does not end with ';', so the file may be cut short", remedy)
    if more := re.search(r"(?m)\n[ \t]*[-\w][^=\n]*$", rest):
        line = line_at(text, len(text) - len(rest) + more.start() + 1)
        raise ConvError(f"line {line} has values after the ';' that ends {vector[1]}")
    body = "\n" * (line_at(text, vector.end()) - 1) + body
    if radix == 10:
        return Tensor(words.decimals(body), "text")
    own_type = WordType.named(f"int{settings.get('_width')}")  # A filter's coefficients are signed.
    word = (
        (words.type_of_width(own_type.bits, declared) or own_type)
        if own_type
        else words.known_type(declared.type or dump_type)
    )
    return Tensor(
        word.from_bits(words.in_text(body, radix, word)[0]), "hex", stated_type=str(word) if own_type else None
    )
