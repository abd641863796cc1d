"""Layers as text. A line goes through the same parser as a command does."""

import io
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from convcli.cli.groups import given
from convcli.errors import ConvError, about, one_of
from convcli.layers.settings import GROUPS_OF_KIND

_WHOLE_COMMAND = {
    "--layout",
    "--data-format",
    "--alpha",
    "--scale",
    "--mean",
    "--std",
    "--grey",
    "--range",
    "--dout",
    "-o",
}


class LayerLine(NamedTuple):
    kind: str
    settings: dict[str, Any]
    """As they were typed, so files are still names."""
    folder: Path = Path()
    """Where those names start from."""

    def amended(self, words: Sequence[str]) -> LayerLine:
        if misplaced := _WHOLE_COMMAND.intersection(words):
            message = f"{misplaced.pop()} concerns the whole network"
            raise ConvError(message, "Move it out of the layer, to the command line.")
        kind = self.kind if self.kind in GROUPS_OF_KIND else "activation"  # A model has further kinds.
        return self._replace(settings=self.settings | given(kind, tuple(words), "help layers"))


def read_layers(layer_file: str | None, layers: Sequence[str], amendments: Sequence[str] = ()) -> list[LayerLine]:
    lines: list[LayerLine] = []
    for place, text, folder in _texts(layer_file, layers):
        with about(f"layer {len(lines) + 1}{place}"):
            if words := _words(text):
                lines.append(_line(words, folder))
    if not lines:
        raise ConvError(
            "there are no layers", "Give --layer 'conv --kernel sobel-x', --layer-file FILE or --model FILE."
        )
    return with_amendments(lines, amendments)


def with_amendments(lines: list[LayerLine], amendments: Sequence[str]) -> list[LayerLine]:
    for amendment in amendments:
        number, _, flags = (part.strip() for part in amendment.partition(":"))
        if number == "all":
            lines = _all_amended(lines, _words(flags))
            continue
        if not (number.isdecimal() and 1 <= int(number) <= len(lines)):
            raise ConvError(
                f"--amend '{amendment}' names no layer from 1 to {len(lines)}", "Write it like '1: --flip'."
            )
        with about(f"layer {number}"):
            lines[int(number) - 1] = lines[int(number) - 1].amended(_words(flags))
    return lines


def _all_amended(lines: list[LayerLine], words: list[str]) -> list[LayerLine]:
    """`all` is every layer with weights."""
    return [line.amended(words) if line.kind in ("conv", "dense") else line for line in lines]


def _line(words: list[str], folder: Path) -> LayerLine:
    if words[0].partition("(")[0] in ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "softmax", "gelu"):
        words = ["activation", *words]
    kind, flags = one_of("layer", words[0], GROUPS_OF_KIND), words[1:]
    if kind == "activation" and flags and not flags[0].startswith("-"):
        flags = ["--activation", *flags]
    line = LayerLine(kind, {}, folder).amended(flags)
    if kind == "activation" and "activation" not in line.settings:
        raise ConvError("the activation has no name", "Write it like 'activation relu'.")
    return line


def _texts(layer_file: str | None, layers: Sequence[str]) -> Iterator[tuple[str, str, Path]]:
    if layer_file is not None:
        from convcli.files.text import decode

        with about(layer_file), open(layer_file, "rb") as file:
            lines = decode(file).splitlines()
        for number, line in enumerate(lines, 1):
            yield f" ({layer_file}, line {number})", line, Path(layer_file).parent
    for line in layers:
        yield "", line, Path()


def _words(line: str) -> list[str]:
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.sep == "\\" else lexer.escape  # A Windows path is full of backslashes.
    words = []
    try:
        while not line[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError as error:
        raise ConvError(f"cannot read '{line}': {str(error).lower()}") from None
    return words
