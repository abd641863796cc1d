"""Xilinx's coefficient files."""

import re

from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.tensor import Tensor
from convcli.formats.text.characters import line_at
from convcli.formats.text.memories import words

VECTOR = r"(?im)^[ \t]*(?:\w+[ \t]*=[^;\n]*;[ \t]*)*?(memory_initialization_vector|coefdata)\s*="


def parse(text: str, vector: re.Match[str], declared: Declaration, dump_type: WordType | None) -> Tensor:
    head = text[: vector.start(1)]
    if (radix := _setting(head, r"\w*radix") or declared.radix) not in (2, 10, 16):
        raise ConvError("this .coe file states no radix of 2, 10 or 16", "Add :hex or :binary after its name.")
    words.require_radix(radix, declared)
    body, semicolon, rest = text[vector.end() :].partition(";")
    if not (semicolon or declared.shape):
        remedy = "If it is whole, add its shape after the file's name, like :3x3."
        raise ConvError(f"{vector[1]} does not end with ';', so the file may be cut short", remedy)
    if more := _more_values(rest, radix):
        line = line_at(text, len(text) - len(rest) + more.start() + 1)
        raise ConvError(f"line {line} has values after the ';' that ends {vector[1]}", "Part values with commas.")
    body = "\n" * (line_at(text, vector.end()) - 1) + body
    if radix == 10:
        return Tensor(words.decimals(body), "text")
    own_type = WordType.named(f"int{_setting(head, 'coef(ficient)?_width')}")  # Coefficients are signed.
    word = (
        (words.type_of_width(own_type.bits, declared) or own_type)
        if own_type
        else words.known_type(declared.type or dump_type)
    )
    return Tensor(
        word.from_bits(words.in_text(body, radix, word)[0]), "hex", stated_type=str(word) if own_type else None
    )


def _setting(head: str, keyword: str) -> int | None:
    """What follows a `;` is a comment, unless it is nothing but another statement."""
    values = set()
    for line in re.sub(r"=\s+(?=\d)", "=", head.lower()).split("\n"):
        for index, statement in enumerate(line.split(";")):
            found = re.match(r"\s*(\w+)\s*=\s*(\w*)(.*)", statement)
            if not found or (index and found[3].strip()):
                break
            if re.fullmatch(keyword, found[1]) and re.fullmatch(r"\d{1,3}", found[2]):
                values.add(int(found[2]))
                if len(values) > 1:
                    raise ConvError(f"{found[1]} is both {min(values)} and {max(values)}", "Keep one of them.")
    return values.pop() if values else None


def _more_values(rest: str, radix: int) -> re.Match[str] | None:
    """After the closing `;`: numbers where its comment would be, a line of them, or a second vector."""
    number = r"[\da-f]++" if radix == 16 else r"[-+]?\.?\d[\d.e]*+"
    return (
        re.match(rf"(?im)[ \t;]*+(?:{number}[ \t]*+)++(?:[,;]|$)", rest)
        or re.search(r"(?m)\n[ \t]*[-\w][^=\n]*$", rest)
        or re.search(VECTOR, rest)
    )
