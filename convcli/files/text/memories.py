"""Memory contents for FPGAs and simulators: Verilog's `$readmemh` and `$readmemb` files, `.coe` and `.mif`.

Most of these hold "words": the bit patterns of the values, in hex or binary digits. A word's type says what it means.
"""

import re
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.files.modifiers import Modifiers
from convcli.files.tensor import Tensor
from convcli.files.text import blank_lines, bulk
from convcli.files.text.cells import Row, as_integers_if_exact, line_number_at, without_comments
from convcli.files.text.table import skipped_notes
from convcli.files.vectors import ShapeLine

_ADDRESS_TYPE = WordType("uint", 62)
_RADIX_NAMES = {2: "binary", 8: "octal", 10: "decimal", 16: "hex"}
_MIF_RADIXES = {"bin": 2, "oct": 8, "dec": 10, "uns": 10, "hex": 16}
_SAMPLE_CHARACTERS = 4096
# The start of the statement that lists a .coe file's values.
_COE_VECTOR = r"(?im)^[ \t]*(?:\w+[ \t]*=[^;\n]*;[ \t]*)*?(memory_initialization_vector|coefdata)\s*="


def parse(
    text: str, extension: str, modifiers: Modifiers, shape_line: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    """Parse a memory file in any of the three formats."""
    modifiers.allow_only("a file of hex, binary or memory words", "radix", "header")
    if "=" in text:
        if vector := re.search(_COE_VECTOR, text):
            modifiers.allow_only("a .coe file", "radix")
            return _parse_coe(text, vector, modifiers, dump_type)
        if extension == ".mif" or re.search(r"(?i)data_radix\s*=|content\s+begin", text[:8192]):
            modifiers.allow_only("a .mif file", "radix")
            return _parse_mif(without_comments(text, r"--.*|%[^%]*%|//.*", "--", "%", "//"), modifiers)
    if extension == ".coe":
        raise ConvError("this .coe file has no memory_initialization_vector or coefdata")
    return _parse_readmem(text, extension, modifiers, shape_line, dump_type)


# Verilog's `$readmemh` and `$readmemb` files, and tables of hex or binary words.


def _parse_readmem(
    source: str, extension: str, modifiers: Modifiers, shape_line: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    """Parse words between spaces or commas. An `@address` among them says where the next word goes."""
    text = without_comments(source, r"(?://|#).*", "//", "#")
    stated_type = shape_line.type if shape_line else None
    if stated_type and modifiers.type not in (None, stated_type):
        raise ConvError(
            f"the file says that its type is {stated_type}, not {modifiers.type}", f"Remove :{modifiers.type}."
        )
    word_type = _require_type(stated_type or modifiers.type or dump_type)
    if shape_line and shape_line.is_generated:
        _require_radix(16 if shape_line.marker == "//" else 10, modifiers)
    radix = modifiers.radix or (2 if extension == ".mif" else 16)  # Xilinx's .mif is bare binary words.

    may_be_table = extension not in (".hex", ".mem", ".mif") and not shape_line and "@" not in text
    notes: tuple[str, ...] = ()
    if modifiers.header:
        text, notes = _without_header(text)
    elif may_be_table and modifiers.header is None:
        _refuse_likely_header(text)

    first_words = re.findall(r"([^\s,]+)[\s,]", text[:_SAMPLE_CHARACTERS].replace("_", ""))
    sample = [word for word in first_words if word[0] != "@"]
    is_hex_by_default = radix == 16 and not modifiers.radix
    if is_hex_by_default and sample and all(re.fullmatch(f"[01]{{{word_type.bits}}}", word) for word in sample):
        message = f"the values may be binary or hex: each has {word_type.bits} digits, and all digits are 0 or 1"
        raise ConvError(message, "Add :binary or :hex after the file's name.")
    _require_complete_last_word(text, sample, is_generated=bool(shape_line and shape_line.is_generated))

    bits, addresses = _parse_words_and_addresses(text, radix, word_type)
    bits, first_address = _in_address_order(bits, addresses)
    if may_be_table and not (dump_type or modifiers.shape):
        bits = _as_table(bits, text)
        if not re.search(r"\w[ \t,]+\w", text):  # Each line has one word.
            blank_lines.check_text(source, text, bits.size)
    if first_address:
        notes += (f"the first word is at address @{first_address:x}",)
    return Tensor(word_type.from_bits(bits), "hex", notes=notes)


def _without_header(text: str) -> tuple[str, tuple[str, ...]]:
    """Return the text with its first line left blank, and the note that says so."""
    header = _first_content_line(text)
    if not header:
        return text, ()
    row = Row(line_number_at(text, header.start()), [], text=header[0])
    return text[: header.start()] + text[header.end() :], skipped_notes([row], "a header")


def _refuse_likely_header(text: str) -> None:
    """Refuse a first line that is probably a header, although its names may read as words.

    Where all other words have one length, a first line without any word of that length stands out.
    """
    first_line = _first_content_line(text)
    if not first_line:
        return
    names = _split_words(first_line[0])
    sample = text[first_line.end() : first_line.end() + _SAMPLE_CHARACTERS]
    words = _split_words(sample)
    if len(sample) == _SAMPLE_CHARACTERS:
        words = words[:-1]  # The sample may end inside its last word.
    lengths = set(map(len, words))
    if len(lengths) != 1 or lengths & set(map(len, names)):
        return
    are_padded = any(word[0] == "0" for word in words if word != "0")
    are_column_numbers = len(names) > 1 and names == [str(index) for index in range(len(names))]
    if are_padded or are_column_numbers or all(name[0].isalpha() for name in names):
        line = line_number_at(text, first_line.start())
        raise ConvError(
            f"line {line} may be a header, because its values do not have the same number of digits as the others",
            "Add :header after the file's name to skip it, or :no-header to keep it.",
        )


def _first_content_line(text: str) -> re.Match[str] | None:
    """Find the first line that is not empty. Refuse it if it looks like a header above row labels."""
    line = re.search(r"(?m)^[ \t,]*+[^\s,].*", text)
    if line and line[0].startswith(",") and re.compile(r"\s*[^\s,]").match(text, line.end()):
        message = (
            f"line {line_number_at(text, line.start())} begins with an empty cell, "
            "so the first column may hold row labels"
        )
        raise ConvError(message, "Save the table without row labels.")
    return line


def _split_words(text: str) -> list[str]:
    """Split `text` into words, without `0x` prefixes and underscores."""
    return re.sub(r"\b0[xX](?=\w)|_", "", text).replace(",", " ").split()


def _require_complete_last_word(text: str, sample: list[str], is_generated: bool) -> None:
    """Refuse a file that was cut inside its last word. That shows where all words are padded to one length."""
    is_padded = len(set(map(len, sample))) == 1 and (is_generated or any(word[0] == "0" for word in sample))
    last = re.split(r"[\s,]", text[-200:].replace("_", ""))[-1]
    if is_padded and 0 < len(last) < len(sample[0]):
        raise ConvError(f"the last value, '{last}', is shorter than the others", "Check that the file is complete.")


def _as_table(bits: Array, text: str) -> Array:
    """Make each line a row, as in a table of decimal numbers, if all lines have the same number of words."""
    width = 0
    for line in re.finditer(r"[^\s,].*", text):
        count = len(line[0].replace(",", " ").split())
        width = width or count
        if count in (1, bits.size) or count != width:
            return bits
    return bits.reshape(-1, width)


def _in_address_order(bits: Array, addresses: list[tuple[int, int]]) -> tuple[Array, int]:
    """Sort the words by address, and return them with the lowest address. Overlaps and gaps are refused."""
    # Each @address starts a run of words. `starts` are the runs' addresses, and `offsets` their indices in `bits`.
    starts, offsets = np.array(addresses).T
    lengths = np.diff(offsets, append=bits.size)
    nonempty = np.flatnonzero(lengths)
    order = nonempty[np.argsort(starts[nonempty], kind="stable")]
    starts, offsets, lengths = starts[order], offsets[order], lengths[order]
    misplaced = np.flatnonzero(np.diff(starts) != lengths[:-1])
    if misplaced.size:
        run = misplaced[0]
        end = starts[run] + lengths[run]
        next_start = starts[run + 1]
        if next_start < end:
            raise ConvError(f"address @{next_start:x} has two values", "Keep one of them.")
        raise ConvError(
            f"address @{end:x} has no value", "Give a value for every address. Addresses count values, not bytes."
        )
    if len(order) > 1:
        sorted_offsets = starts - starts[0]
        bits = bits[np.arange(bits.size) + np.repeat(offsets - sorted_offsets, lengths)]
    return bits, int(starts[0])


# Xilinx's coefficient files (.coe).


def _parse_coe(text: str, vector: re.Match[str], modifiers: Modifiers, dump_type: WordType | None) -> Tensor:
    """Parse a file such as `radix=16; coefdata=01,ff;`. `vector` is the match of `_COE_VECTOR`."""
    keyword = vector[1]
    head = text[: vector.start(1)]
    radix = _coe_setting(head, r"\w*radix") or modifiers.radix
    if radix not in (2, 10, 16):
        raise ConvError("this .coe file does not give a radix of 2, 10 or 16", "Add :hex or :binary after its name.")
    _require_radix(radix, modifiers)
    body, semicolon, rest = text[vector.end() :].partition(";")
    if not (semicolon or modifiers.shape):
        remedy = "If the file is complete, add the shape after its name, like :3x3."
        raise ConvError(f"{keyword} does not end with ';', so the file may be incomplete", remedy)
    if stray := _find_stray_values(rest, radix):
        line = line_number_at(text, len(text) - len(rest) + stray.start() + 1)
        raise ConvError(f"line {line} has values after the ';' that ends {keyword}", "Separate the values with commas.")
    body = "\n" * (line_number_at(text, vector.end()) - 1) + body  # Every value keeps its line number.
    if radix == 10:
        return Tensor(_parse_decimals(body), "text")
    stated_type = WordType.named(f"int{_coe_setting(head, 'coef(ficient)?_width')}")  # Coefficients are signed.
    if stated_type:
        word_type = _user_type_of_width(stated_type.bits, modifiers) or stated_type
    else:
        word_type = _require_type(modifiers.type or dump_type)
    bits, _ = _parse_words_and_addresses(body, radix, word_type)
    return Tensor(word_type.from_bits(bits), "hex", stated_type=str(word_type) if stated_type else None)


def _coe_setting(head: str, name_pattern: str) -> int | None:
    """Return the number in the statement `name = number;` whose name matches `name_pattern`, if there is one."""
    values = set()
    for line in re.sub(r"=\s+(?=\d)", "=", head.lower()).split("\n"):
        for index, statement in enumerate(line.split(";")):
            match = re.match(r"\s*(\w+)\s*=\s*(\w*)(.*)", statement)
            if not match:
                break
            name, value, rest = match.groups()
            if index > 0 and rest.strip():  # What follows a `;` is a comment, unless it is nothing but a statement.
                break
            if re.fullmatch(name_pattern, name) and re.fullmatch(r"\d{1,3}", value):
                values.add(int(value))
                if len(values) > 1:
                    raise ConvError(f"{name} is both {min(values)} and {max(values)}", "Keep one of them.")
    return values.pop() if values else None


def _find_stray_values(rest: str, radix: int) -> re.Match[str] | None:
    """Find values after the closing `;`: numbers in place of its comment, a line of them, or a second vector."""
    number = r"[\da-f]++" if radix == 16 else r"[-+]?\.?\d[\d.e]*+"
    return (
        re.match(rf"(?im)[ \t;]*+(?:{number}[ \t]*+)++(?:[,;]|$)", rest)
        or re.search(r"(?m)\n[ \t]*[-\w][^=\n]*$", rest)
        or re.search(_COE_VECTOR, rest)
    )


# Intel's and Altera's memory initialization files (.mif).


def _parse_mif(text: str, modifiers: Modifiers) -> Tensor:
    """Parse a file such as `WIDTH=8; DEPTH=2; CONTENT BEGIN 0 : 1F; 1 : 20; END;`."""
    begin = re.search(r"(?i)\bcontent\s+begin\b", text)
    end = re.search(r"(?i)\bend\b[\s;]*\Z", text[-4096:])
    if not begin or not end:
        raise ConvError("the values are not between CONTENT BEGIN and END", "Check that the file is complete.")
    settings = dict(re.findall(r"(\w+)\s*=\s*(\w{1,18})", text[: begin.start()].lower()))
    try:
        width = int(settings["width"])
        depth = int(settings["depth"])
        address_radix = _MIF_RADIXES[settings.get("address_radix", "hex")]
        radix = _MIF_RADIXES[settings.get("data_radix", "hex")]
    except KeyError, ValueError:
        raise ConvError("a .mif file needs a WIDTH, a DEPTH and radixes of BIN, OCT, DEC, UNS or HEX") from None
    limits.enforce(width, 64, "bits in one value")
    limits.enforce(depth, limits.TEXT_RESULT_VALUES, "values for a text file")
    _require_radix(radix, modifiers)
    words, word_indices = _parse_mif_entries(text, begin.end(), len(text) - len(end[0]), depth, address_radix)
    unsigned = WordType("uint", width)
    signed = WordType("int", width)
    if radix == 10:
        values = _parse_decimals(" ".join(words))[word_indices]
        word_type = unsigned if settings["data_radix"] == "uns" or int(values.max()) >= 2 ** (width - 1) else signed
        return Tensor(word_type.holding(values), "text", stated_type=str(word_type))
    bits = _to_bit_patterns(words, radix, unsigned, text)[word_indices]
    if modifiers.type is None and width > 1 and int(bits.max()) >= 2 ** (width - 1):
        remedy = f"Add :{signed} or :{unsigned} after the file's name."
        raise ConvError("the file does not say whether its values are signed", remedy)
    word_type = _user_type_of_width(width, modifiers) or (signed if width > 1 else unsigned)
    return Tensor(word_type.from_bits(bits), "hex", stated_type=str(word_type))


def _parse_mif_entries(text: str, start: int, stop: int, depth: int, address_radix: int) -> tuple[list[str], Array]:
    """Return the words, and the index of the word at each address. As in Quartus, a later entry wins."""
    words: list[str] = []
    word_indices = np.full(depth, -1)
    for entry in re.compile(r"[^;\s][^;]*").finditer(text, start, stop):
        try:
            first, last, entry_words = _parse_mif_entry(entry[0], depth, address_radix)
        except ValueError:
            message = (
                f"line {line_number_at(text, entry.start())}: '{' '.join(entry[0][:40].split())}' is not a valid entry"
            )
            remedy = "Write entries like '0 : 1F;' or '[0..7] : 0;'."
            raise ConvError(f"{message} for DEPTH = {depth}", remedy) from None
        if first == last:
            word_indices[first] = len(words)
        else:  # The entry's words repeat until the range is full.
            word_indices[first : last + 1] = len(words) + np.arange(last + 1 - first) % len(entry_words)
        words += entry_words
    if not depth or word_indices.min() < 0:
        filled = np.count_nonzero(word_indices >= 0)
        message = f"the file says DEPTH = {depth}, but it has values for {filled} addresses"
        raise ConvError(message, "Give values for the other addresses, like '[8..F] : 0;'.")
    return words, word_indices


def _parse_mif_entry(entry: str, depth: int, address_radix: int) -> tuple[int, int, list[str]]:
    """Return the first address, the last address and the words of an entry such as `0 : 1F 20` or `[0..7] : 0`."""
    match = re.fullmatch(r"(?:(\w+)|\[\s*(\w+)\s*\.\.\s*(\w+)\s*\])\s*:([-\w\s]*\w)\s*", entry)
    if not match:
        raise ValueError("it is not an entry")
    address, range_start, range_end, contents = match.groups()
    words = contents.split()
    first = int(address or range_start, address_radix)
    last = int(range_end, address_radix) if range_end else first + len(words) - 1
    if not first <= last < depth:
        raise ValueError("its addresses are out of range")
    return first, last, words


# Words, their type and their radix, in every format.


def _parse_words_and_addresses(text: str, radix: int, word_type: WordType) -> tuple[Array, list[tuple[int, int]]]:
    """Return the words' bit patterns, and each @address with the number of words that come before it."""
    blocks = []
    addresses = [(0, 0)]
    word_count = 0
    for line, piece in bulk.split_into_pieces(text, "\n \t,"):
        piece = piece.replace("_", "").replace(",", " ")
        words = piece.split()
        if "@" in piece:
            indices = [index for index, word in enumerate(words) if word[0] == "@"]
            digits = [words[index][1:] for index in indices]
            values = _to_bit_patterns(digits, 16, _ADDRESS_TYPE, piece.replace("@", " "), line)
            words_before = [word_count + index - earlier_addresses for earlier_addresses, index in enumerate(indices)]
            addresses += zip(values.tolist(), words_before, strict=True)
            words = [word for word in words if word[0] != "@"]
        blocks.append(_to_bit_patterns(words, radix, word_type, piece, line))
        word_count += len(words)
    if not word_count:
        raise ConvError("no values were found")
    return np.concatenate(blocks), addresses


def _to_bit_patterns(words: Sequence[str], radix: int, word_type: WordType, text: str, first_line: int = 1) -> Array:
    """Convert `words` to unsigned integers. They come from `text`, which is searched for the line of a bad word."""
    try:
        bits = np.fromiter(map(int, words, repeat(radix)), np.uint64, len(words))
        if not bits.size or int(bits.max()) < 2**word_type.bits:
            return bits.astype(f"u{word_type.bytes}")
    except ValueError, OverflowError:
        pass
    bad_word = next(word for word in words if not _fits(word, radix, word_type))
    match = re.search(rf"(?<![\w@]){re.escape(bad_word)}(?!\w)", text)
    line = first_line + line_number_at(text, match.start() if match else 0) - 1
    message = f"line {line}: '{bad_word[:40]}' is not a {_RADIX_NAMES[radix]} value of type {word_type}"
    raise ConvError(message, _remedy_for_bad_word(bad_word))


def _fits(word: str, radix: int, word_type: WordType) -> bool:
    try:
        return 0 <= int(word, radix) < 2**word_type.bits
    except ValueError:
        return False


def _remedy_for_bad_word(word: str) -> str:
    if re.fullmatch(r"(?i)(?!0x)[\da-f]*[xz][\da-fxz]*", word):
        return "A simulator writes x or z for an unknown digit. Replace it with a number."
    if word.startswith(":"):
        return "Intel HEX is not supported: convert it with objcopy -I ihex -O binary."
    if re.fullmatch(r"[01]+", word):
        return "For binary digits, add :binary after the file's name."
    return "If the values have more bits, add their type after the file's name, like :int32."


def _parse_decimals(text: str) -> Array:
    """Parse decimal numbers between commas or spaces."""
    values = bulk.parse_list(re.sub(r"\s(?<=[^\s,]\s)(?=\s*[^\s,])", r",\g<0>", text), 1)
    if not values.size:
        raise ConvError("no numbers were found")
    return as_integers_if_exact(values)


def _require_type(word_type: WordType | None) -> WordType:
    if word_type is None:
        remedy = "Add the type after the file's name, like :int8. You can also add a shape, like :int8:3x3."
        raise ConvError("the file does not say the type of its values", remedy)
    return word_type


def _user_type_of_width(bits: int, modifiers: Modifiers) -> WordType | None:
    """Return the type that the modifiers give, if any. It must have as many `bits` as the file states."""
    if modifiers.type and modifiers.type.bits != bits:
        remedy = f"Write :int{bits} or :uint{bits}."
        raise ConvError(f"the file says that its values have {bits} bits, so they cannot be {modifiers.type}", remedy)
    return modifiers.type


def _require_radix(radix: int, modifiers: Modifiers) -> None:
    """Refuse a :hex or :binary modifier that contradicts the file's own `radix`."""
    if modifiers.radix not in (None, radix):
        modifier = _RADIX_NAMES[modifiers.radix or radix]
        raise ConvError(f"the numbers in the file are {_RADIX_NAMES[radix]}, not {modifier}", f"Remove :{modifier}.")
