"""What the place where text is printed can show: its width, colours and characters."""

import os
import shutil
from typing import NamedTuple, TextIO

from convcli.display.document import printable

_MIN_WIDTH = 24
# Padding cannot be marked with a full stop, because ".5" is another number than 5.
_IN_ASCII = str.maketrans({"×": "*", "≈": "~=", "→": "->", "←": "<-", "…": "...", "·": "p"})


class Screen(NamedTuple):
    width: int
    has_colour: bool
    is_ascii: bool

    @classmethod
    def of(cls, stream: TextIO) -> Screen:
        width = max(_MIN_WIDTH, shutil.get_terminal_size().columns)
        is_unicode = (stream.encoding or "utf-8").lower().startswith("utf")
        return cls(width, _has_colour(stream), is_ascii=not is_unicode)

    def spell(self, text: str) -> str:
        """Write one line of text in characters that this screen can show."""
        text = printable(text)
        return text.translate(_IN_ASCII) if self.is_ascii else text


def _has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or stream.isatty()
