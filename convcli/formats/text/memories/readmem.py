"""Words as Verilog's `$readmemh` and `$readmemb` take them."""

import re

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.shape_line import ShapeLine
from convcli.formats.tensor import Tensor
from convcli.formats.text.memories import header, words


def parse(
    text: str, suffix: str, declared: Declaration, stated: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    own_type = stated.type if stated else None
    if own_type and declared.type not in (None, own_type):
        raise ConvError(f"it states the type {own_type}, not {declared.type}", f"Leave out :{declared.type}.")
    word = words.known_type(own_type or declared.type or dump_type)
    if stated and stated.is_ours:
        words.require_radix(16 if stated.marker == "//" else 10, declared)
    radix = declared.radix or (2 if suffix == ".mif" else 16)  # Xilinx's .mif is bare binary words.
    may_be_table = suffix not in (".hex", ".mem", ".mif") and not stated and "@" not in text
    if may_be_table and declared.header is None:
        header.refuse_if_likely(text)
    text, notes = header.without(text) if declared.header else (text, ())
    sample = [each for each in re.findall(r"([^\s,]+)[\s,]", text[:4096].replace("_", "")) if each[0] != "@"]
    if radix != 2 and not declared.radix and sample and all(re.fullmatch(f"[01]{{{word.bits}}}", w) for w in sample):
        raise ConvError(f"its words have {word.bits} digits, all 0 or 1", "Add :binary or :hex after the file's name.")
    _require_whole_last_word(text, sample, bool(stated and stated.is_ours))
    bits, first = _in_address_order(*words.in_text(text, radix, word))
    if may_be_table and not (dump_type or declared.shape):
        bits = _as_table(bits, text)
    if first:
        notes += (f"the first word is at address @{first:x}",)
    return Tensor(word.from_bits(bits), "hex", notes=notes)


def _require_whole_last_word(text: str, sample: list[str], is_ours: bool) -> None:
    """Where words are padded to one length, a short one in an unended line was cut."""
    is_padded = len(set(map(len, sample))) == 1 and (is_ours or any(each[0] == "0" for each in sample))
    last = re.split(r"[\s,]", text[-200:].replace("_", ""))[-1]
    if is_padded and 0 < len(last) < len(sample[0]):
        raise ConvError(f"its last word, '{last}', is shorter than the others", "Was the file cut short?")


def _as_table(bits: Array, text: str) -> Array:
    """Lines with the same number of words are rows, as they are in a table of decimal numbers."""
    width = 0
    for line in re.finditer(r"[^\s,].*", text):
        count = len(line[0].replace(",", " ").split())
        if count in (1, bits.size) or count != (width := width or count):
            return bits
    return bits.reshape(-1, width)


def _in_address_order(bits: Array, addresses: list[tuple[int, int]]) -> tuple[Array, int]:
    """The words, and the lowest address."""
    starts, offsets = np.array(addresses).T
    lengths = np.diff(offsets, append=bits.size)
    order = np.flatnonzero(lengths)[np.argsort(starts[lengths > 0], kind="stable")]
    starts, offsets, lengths = starts[order], offsets[order], lengths[order]
    if (misplaced := np.flatnonzero(np.diff(starts) != lengths[:-1])).size:
        end, start = starts[misplaced[0]] + lengths[misplaced[0]], starts[misplaced[0] + 1]
        if start < end:
            raise ConvError(f"address @{start:x} is given two words")
        raise ConvError(f"no word is given for address @{end:x}", "Addresses count words, and may leave no gap.")
    if len(order) > 1:
        bits = bits[np.arange(bits.size) + np.repeat(offsets - (starts - starts[0]), lengths)]
    return bits, int(starts[0])
