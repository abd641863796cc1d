"""The header of a table of hex or binary words, whose names may themselves read as words."""

import re

from convcli.errors import ConvError
from convcli.formats.text.cells import Row
from convcli.formats.text.characters import line_at
from convcli.formats.text.labels import skipped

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
