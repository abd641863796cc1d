"""From a file's bytes to plain text without comments. Every line keeps its number."""

import json
import re
from itertools import islice
from typing import BinaryIO

from convcli import limits
from convcli.errors import ConvError

_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\x1a"),
        **dict(zip("，、；［］（）．＋⁄“”", ',,;[]().+/""', strict=True)),
    }
)
_BLOCK_COMMENT = r"/\*(?s:.*?)\*/"


def decode(file: BinaryIO) -> str:
    """UTF-8, -16 or -32. Other encodings differ only outside ASCII, where there are no numbers."""
    data = b"".join(islice(iter(lambda: file.read(2**20), b""), limits.TEXT_BYTES // 2**20 + 1))
    if len(data) > limits.TEXT_BYTES:
        raise ConvError(f"a text file may hold at most {limits.in_bytes(limits.TEXT_BYTES)}", "Save it as .npy.")
    return data.decode(json.detect_encoding(data), errors="replace")


def plain(text: str) -> str:
    """With ASCII's signs and Unix's line ends."""
    text = text if text.isascii() else text.translate(_PLAIN)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\x1a", "")


def without_comments(text: str, pattern: str, *signs: str) -> str:
    """Without /* */ and whatever matches `pattern`, each match of which ends on a line that has one of the `signs`."""
    last = max(text.rfind(sign) for sign in ("*/", *signs))
    if last < 0:
        return text
    end = text.find("\n", last) + 1 or len(text)  # Searching all the numbers of a large file would be slow.
    return (
        re.sub(f"{_BLOCK_COMMENT}|{pattern}", lambda found: " " + "\n" * found[0].count("\n"), text[:end]) + text[end:]
    )


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
