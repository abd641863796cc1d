"""Layers written as text, in --layer, --layer-file and --amend. Their flags are parsed like a command's."""

import io
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from convcli.cli.flags import catch_misspelled_settings, hint_for_layer
from convcli.cli.groups import parse_layer_flags
from convcli.errors import ConvError, about, one_of
from convcli.layers.settings import SETTINGS_OF_KIND

_NETWORK_FLAGS = {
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
# Each of these may stand alone, as short for "activation NAME".
_BARE_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "softmax", "gelu")


class LayerLine(NamedTuple):
    """One layer, parsed but with none of its files read."""

    kind: str
    settings: dict[str, Any]
    """They are as they were typed, so a file is still its name."""
    folder: Path = Path()
    """The folder that those names are relative to."""
    is_from_file: bool = False

    def amended(self, words: Sequence[str]) -> LayerLine:
        """Return the line with further flags, which replace any that it has already."""
        if misplaced := _NETWORK_FLAGS.intersection(words):
            message = f"{misplaced.pop()} applies to the whole network, not to one layer"
            raise ConvError(message, "Write it on the command line, outside the layer.")
        catch_misspelled_settings(words)
        kind = self.kind if self.kind in SETTINGS_OF_KIND else "activation"  # A model has further kinds.
        return self._replace(settings=self.settings | parse_layer_flags(kind, tuple(words), "help layers"))


def read_layers(layer_file: str | None, layers: Sequence[str], amendments: Sequence[str] = ()) -> list[LayerLine]:
    """Parse the lines of --layer-file, then each --layer, and apply each --amend."""
    lines: list[LayerLine] = []
    for place, text, folder in _layer_texts(layer_file, layers):
        with about(f"layer {len(lines) + 1}{place}"):
            if words := _split_words(text):
                lines.append(_parse_line(words, folder)._replace(is_from_file=bool(place)))
    if not lines:
        raise ConvError(
            "there are no layers",
            "Add a layer, such as --layer 'conv --kernel sobel-x'. Or use --layer-file FILE or --model FILE.",
        )
    return with_amendments(lines, amendments)


def with_amendments(lines: list[LayerLine], amendments: Sequence[str]) -> list[LayerLine]:
    """Apply amendments such as '1: --flip' or 'all: --flip'."""
    for amendment in amendments:
        number, _, flags = (part.strip() for part in amendment.partition(":"))
        if number == "all":
            lines = _all_amended(lines, _split_words(flags))
            continue
        if not (number.isdecimal() and 1 <= int(number) <= len(lines)):
            raise ConvError(
                f"--amend '{amendment}' must start with a layer number from 1 to {len(lines)}",
                "For example: --amend '1: --flip'",
            )
        index = int(number) - 1
        with about(f"layer {number}"):
            lines[index] = lines[index].amended(_split_words(flags))
    return lines


def _all_amended(lines: list[LayerLine], words: list[str]) -> list[LayerLine]:
    """Amend every conv and dense layer."""
    return [line.amended(words) if line.kind in ("conv", "dense") else line for line in lines]


def _parse_line(words: list[str], folder: Path) -> LayerLine:
    if words[0].partition("(")[0] in _BARE_ACTIVATIONS:
        words = ["activation", *words]
    if words[0].lower() not in SETTINGS_OF_KIND and (hint := hint_for_layer(words[0])):
        raise ConvError(f"unknown layer '{words[0]}'", hint)
    kind = one_of("layer", words[0], SETTINGS_OF_KIND)
    flags = words[1:]
    if kind == "activation" and flags and not flags[0].startswith("-"):
        flags = ["--activation", *flags]
    line = LayerLine(kind, {}, folder).amended(flags)
    if kind == "activation" and "activation" not in line.settings:
        raise ConvError("the activation layer needs the name of a function", "For example: --layer 'activation relu'")
    return line


def _layer_texts(layer_file: str | None, layers: Sequence[str]) -> Iterator[tuple[str, str, Path]]:
    """Yield each line as its place for messages, its text, and the folder that its files are relative to."""
    if layer_file is not None:
        from convcli.files.text import decode

        with about(layer_file), open(layer_file, "rb") as file:
            lines = decode(file).splitlines()
        for number, line in enumerate(lines, 1):
            yield f" ({layer_file}, line {number})", line, Path(layer_file).parent
    for line in layers:
        yield "", line, Path()


def _split_words(line: str) -> list[str]:
    """Split a line as a shell does. A # starts a comment only at the start of a word."""
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.sep == "\\":
        lexer.escape = ""  # A Windows path is full of backslashes.
    words = []
    try:
        while not line[stream.tell() :].lstrip().startswith("#"):
            word = lexer.get_token()
            if word is None:
                break
            words.append(word)
    except ValueError as error:
        raise ConvError(
            f"cannot read the layer '{line}': {str(error).lower()}", "Check its quotes and backslashes."
        ) from None
    return words
