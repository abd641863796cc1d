"""Intel's and Altera's memory initialization files."""

import re

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.tensor import Tensor
from convcli.formats.text.characters import line_at
from convcli.formats.text.memories import words

_RADIXES = {"bin": 2, "oct": 8, "dec": 10, "uns": 10, "hex": 16}


def parse(text: str, declared: Declaration) -> Tensor:
    begin, end = re.search(r"(?i)\bcontent\s+begin\b", text), re.search(r"(?i)\bend\b[\s;]*\Z", text[-4096:])
    if not begin or not end:
        raise ConvError("its values are not between CONTENT BEGIN and END", "Was the file cut short?")
    settings = dict(re.findall(r"(\w+)\s*=\s*(\w{1,18})", text[: begin.start()].lower()))
    try:
        width, depth = int(settings["width"]), int(settings["depth"])
        address_radix, radix = (_RADIXES[settings.get(f"{name}_radix", "hex")] for name in ("address", "data"))
    except KeyError, ValueError:
        raise ConvError("a .mif file needs a WIDTH, a DEPTH and radixes of BIN, OCT, DEC, UNS or HEX") from None
    limits.enforce(width, 64, "bits in a word")
    limits.enforce(depth, limits.TEXT_RESULT_VALUES, "values as text")
    words.require_radix(radix, declared)
    entries, sources = _entries(text, begin.end(), len(text) - len(end[0]), depth, address_radix)
    unsigned, signed = WordType("uint", width), WordType("int", width)
    if radix == 10:
        values = words.decimals(" ".join(entries))[sources]
        word = unsigned if settings["data_radix"] == "uns" or int(values.max()) >= 2 ** (width - 1) else signed
        return Tensor(word.holding(values), "text", stated_type=str(word))
    bits = words.patterns(entries, radix, unsigned, text)[sources]
    if declared.type is None and width > 1 and int(bits.max()) >= 2 ** (width - 1):
        remedy = f"Add :{signed} or :{unsigned} after the file's name."
        raise ConvError("it does not state whether its words are signed", remedy)
    word = words.type_of_width(width, declared) or (signed if width > 1 else unsigned)
    return Tensor(word.from_bits(bits), "hex", stated_type=str(word))


def _entries(text: str, start: int, stop: int, depth: int, radix: int) -> tuple[list[str], Array]:
    """The words, and which of them each address holds. As in Quartus, a later entry replaces an earlier one."""
    entries: list[str] = []
    sources = np.full(depth, -1)
    for entry in re.compile(r"[^;\s][^;]*").finditer(text, start, stop):
        found = re.fullmatch(r"(?:(\w+)|\[\s*(\w+)\s*\.\.\s*(\w+)\s*\])\s*:([-\w\s]*\w)\s*", entry[0])
        try:
            values = found[4].split() if found else []
            first = int(found[1] or found[2], radix) if found else depth
            last = int(found[3], radix) if found and found[3] else first + len(values) - 1
        except ValueError:
            found = None
        if not found or not first <= last < depth:
            message = f"line {line_at(text, entry.start())}: '{' '.join(entry[0][:40].split())}' is not an entry"
            raise ConvError(f"{message} within DEPTH = {depth}", "Write entries like '0 : 1F;' or '[0..7] : 0;'.")
        sources[first : last + 1] = len(entries) + (np.arange(last + 1 - first) % len(values) if last > first else 0)
        entries += values
    if not depth or sources.min() < 0:
        given = np.count_nonzero(sources >= 0)
        raise ConvError(
            f"it has DEPTH = {depth}, and values for {given} addresses", "Fill the rest, like '[8..F] : 0;'."
        )
    return entries, sources
