"""Memory contents for FPGAs and simulators: `$readmemh` and `$readmemb` files, `.coe` and `.mif`."""

import re
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.files.modifiers import Declaration
from convcli.files.tensor import Tensor
from convcli.files.text import bulk
from convcli.files.text.cells import Row, line_at, tidy, without_comments
from convcli.files.text.table import skipped
from convcli.files.vectors import ShapeLine


def parse(
    text: str, suffix: str, declared: Declaration, stated: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    declared.allow("a file of hex, binary or memory words", "radix", "header")
    if "=" in text:
        if vector := re.search(VECTOR, text):
            declared.allow("a .coe file", "radix")
            return parse_coe(text, vector, declared, dump_type)
        if suffix == ".mif" or re.search(r"(?i)data_radix\s*=|content\s+begin", text[:8192]):
            declared.allow("a .mif file", "radix")
            return parse_mif(without_comments(text, r"--.*|%[^%]*%|//.*", "--", "%", "//"), declared)
    if suffix == ".coe":
        raise ConvError("this .coe file has no memory_initialization_vector or coefdata")
    return parse_readmem(without_comments(text, r"(?://|#).*", "//", "#"), suffix, declared, stated, dump_type)


# The words of a memory file, and the type and radix in which they are read.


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


# The header of a table of hex or binary words, whose names may themselves read as words.


_SAMPLE_CHARACTERS = 4096


def without(text: str) -> tuple[str, tuple[str, ...]]:
    """The text with its first line left blank, and the note that says so."""
    if not (top := _first_line(text)):
        return text, ()
    row = Row(line_at(text, top.start()), [], text=top[0])
    return text[: top.start()] + text[top.end() :], skipped([row], "a header")


def refuse_if_likely(text: str) -> None:
    """Where all other words have one length, a first line without any of that length stands out."""
    if not (top := _first_line(text)):
        return
    names = _words(top[0])
    below = text[top.end() : top.end() + _SAMPLE_CHARACTERS]
    others = _words(below)[: -1 if len(below) == _SAMPLE_CHARACTERS else None]
    lengths = set(map(len, others))
    if len(lengths) != 1 or lengths & set(map(len, names)):
        return
    are_padded = any(word[0] == "0" for word in others if word != "0")
    are_column_numbers = len(names) > 1 and names == [str(index) for index in range(len(names))]
    if are_padded or are_column_numbers or all(name[0].isalpha() for name in names):
        raise ConvError(
            f"line {line_at(text, top.start())} may be a header: its words differ in length from the others",
            "Add :header after the file's name to skip it, or :no-header to keep it.",
        )


def _first_line(text: str) -> re.Match[str] | None:
    top = re.search(r"(?m)^[ \t,]*+[^\s,].*", text)
    if top and top[0].startswith(",") and re.compile(r"\s*[^\s,]").match(text, top.end()):
        message = f"line {line_at(text, top.start())} begins with an empty cell, as it does above row labels"
        raise ConvError(message, "Save the table without them.")
    return top


def _words(text: str) -> list[str]:
    return re.sub(r"\b0[xX](?=\w)|_", "", text).replace(",", " ").split()


# Words as Verilog's `$readmemh` and `$readmemb` take them.


def parse_readmem(
    text: str, suffix: str, declared: Declaration, stated: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    own_type = stated.type if stated else None
    if own_type and declared.type not in (None, own_type):
        raise ConvError(f"it states the type {own_type}, not {declared.type}", f"Leave out :{declared.type}.")
    word = known_type(own_type or declared.type or dump_type)
    if stated and stated.is_ours:
        require_radix(16 if stated.marker == "//" else 10, declared)
    radix = declared.radix or (2 if suffix == ".mif" else 16)  # Xilinx's .mif is bare binary words.
    may_be_table = suffix not in (".hex", ".mem", ".mif") and not stated and "@" not in text
    if may_be_table and declared.header is None:
        refuse_if_likely(text)
    text, notes = without(text) if declared.header else (text, ())
    sample = [each for each in re.findall(r"([^\s,]+)[\s,]", text[:4096].replace("_", "")) if each[0] != "@"]
    if radix != 2 and not declared.radix and sample and all(re.fullmatch(f"[01]{{{word.bits}}}", w) for w in sample):
        raise ConvError(f"its words have {word.bits} digits, all 0 or 1", "Add :binary or :hex after the file's name.")
    _require_whole_last_word(text, sample, bool(stated and stated.is_ours))
    bits, first = _in_address_order(*in_text(text, radix, word))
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


# Xilinx's coefficient files.


VECTOR = r"(?im)^[ \t]*(?:\w+[ \t]*=[^;\n]*;[ \t]*)*?(memory_initialization_vector|coefdata)\s*="


def parse_coe(text: str, vector: re.Match[str], declared: Declaration, dump_type: WordType | None) -> Tensor:
    head = text[: vector.start(1)]
    if (radix := _setting(head, r"\w*radix") or declared.radix) not in (2, 10, 16):
        raise ConvError("this .coe file states no radix of 2, 10 or 16", "Add :hex or :binary after its name.")
    require_radix(radix, declared)
    body, semicolon, rest = text[vector.end() :].partition(";")
    if not (semicolon or declared.shape):
        remedy = "If it is whole, add its shape after the file's name, like :3x3."
        raise ConvError(f"{vector[1]} does not end with ';', so the file may be cut short", remedy)
    if more := _more_values(rest, radix):
        line = line_at(text, len(text) - len(rest) + more.start() + 1)
        raise ConvError(f"line {line} has values after the ';' that ends {vector[1]}", "Part values with commas.")
    body = "\n" * (line_at(text, vector.end()) - 1) + body
    if radix == 10:
        return Tensor(decimals(body), "text")
    own_type = WordType.named(f"int{_setting(head, 'coef(ficient)?_width')}")  # Coefficients are signed.
    word = (type_of_width(own_type.bits, declared) or own_type) if own_type else known_type(declared.type or dump_type)
    return Tensor(word.from_bits(in_text(body, radix, word)[0]), "hex", stated_type=str(word) if own_type else None)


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


# Intel's and Altera's memory initialization files.


_RADIXES = {"bin": 2, "oct": 8, "dec": 10, "uns": 10, "hex": 16}


def parse_mif(text: str, declared: Declaration) -> Tensor:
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
    require_radix(radix, declared)
    entries, sources = _entries(text, begin.end(), len(text) - len(end[0]), depth, address_radix)
    unsigned, signed = WordType("uint", width), WordType("int", width)
    if radix == 10:
        values = decimals(" ".join(entries))[sources]
        word = unsigned if settings["data_radix"] == "uns" or int(values.max()) >= 2 ** (width - 1) else signed
        return Tensor(word.holding(values), "text", stated_type=str(word))
    bits = patterns(entries, radix, unsigned, text)[sources]
    if declared.type is None and width > 1 and int(bits.max()) >= 2 ** (width - 1):
        remedy = f"Add :{signed} or :{unsigned} after the file's name."
        raise ConvError("it does not state whether its words are signed", remedy)
    word = type_of_width(width, declared) or (signed if width > 1 else unsigned)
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
