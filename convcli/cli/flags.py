"""The words of a command line: spelling settings as flags, hints for common mistakes, and the exit statuses."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from itertools import pairwise, takewhile

from convcli.errors import ConvError, MisfitError
from convcli.notation import commas

_LOOKS_LIKE_A_FLAG = r"-(\.?\d|inf)([-+.,;/\s\deE]|inf|nan)*|-:.*"

_ARRAY_COMMANDS = ("conv", "pool", "run", "im2col", "col2im")
_PYTHON_KEYWORDS = "strides?|pad|padding|dilation|dilation_rate|size|kernel_size|pool_size|filters|activation|units"

# What people type from habit, and what to type here. Each key lists several words with the same hint.
_COMMAND_HINTS = {
    "blur sharpen edges edge convert": "Use filter. For example: convcli filter a.jpg -k 'gaussian(2)' -o b.jpg",
    "check diff compare": "Add --check FILE to conv, pool or run.",
    "backward backprop gradient": "To run the backward pass, add --dout ones to conv or pool.",
}
# The names that Keras and PyTorch give to layers, without an ending such as 2D.
_LAYER_HINTS = {
    "conv convolution": "Use conv. For example: conv --filters 32 --size 3",
    "deconv upconv transposed convtranspose": "Use conv with --transposed.",
    "maxpool maxpooling pooling": "Use pool. It takes the maximum. For the average, add --mode avg.",
    "avgpool averagepooling": "Use pool with --mode avg.",
    "dense linear fc": "Use --layer 'dense --units 10' in the command run or shape.",
}
# Values that are no spelling mistakes, so the most similar name would be a wrong suggestion.
_VALUE_HINTS = {
    "--mode=mean": "The mean is the average: use --mode avg.",
    "--mode=min": "There is no minimum pooling. Choose from: max, avg, median.",
    "--pad=zero --pad=zeros --padding=zero --padding=zeros": "For one cell of zeros on each side, use --pad 1.",
}
_FLAG_HINTS = {
    "--backward --grad --gradient --backprop": "To run the backward pass, add --dout ones, or --dout FILE.",
    "--relu --sigmoid --tanh": "Use --activation in a convolution, as in --activation relu.",
    "--no-bias": "Use --no-use-bias.",
    "--filter": "In conv, --kernel gives the weights, and --filters gives the number of filters.",
    "--out-channels": "Use --filters. Each filter makes one output channel.",
    "--in-channels": "In shape, use --c. The other commands take the number of channels from the input.",
    "--out-features": "Use --units in a dense layer, as in 'dense --units 10'.",
    "--step": "Use --stride for the step of the window. Use --steps to show every table.",
    "--avg --average --max": "In pool, use --mode avg for the average. The default is the maximum.",
    "--k --f --K --F --filter-size": "Use --size for the size of the filter, as in --size 3.",
    "--input --input-shape --height --width --channels": (
        "In shape, give the size of the input with --h, --w and --c. In other commands, write the file name with "
        "no flag."
    ),
    "--figure": "The commands conv, pool, run, shape and kernels can draw figures.",
    "--blank": "The commands conv, pool, run and shape can make exercises.",
    "--play --delay": "Only the figure of one layer moves. Draw it with conv, pool or shape.",
    "--in-place --overwrite": "To replace an input file, give its name to -o and add --force.",
    "--strip": "Use --metadata none.",
    "--blur --sharpen --sigma --radius": "Use a kernel, such as -k 'gaussian(3)' or -k 'unsharp(2, 0.7)'.",
    "--recursive -r -R": "You do not need it: filter always includes the subfolders.",
    "--jobs -j": "Use --threads N. By default, convcli uses all processor cores.",
    "--resize --crop": "convcli cannot resize or crop. To halve a picture, use 'convcli pool --mode avg --size 2'.",
    "--rounding": "For a model, use --runtime. For a model or a network, you can use --amend 'all: --rounding RULE'.",
    "--kernel -k": "To give the size of the window, use --size. Only conv and filter take weights with --kernel.",
    "-s": "Use --stride for the step, or --size for the size of the window.",
    "-p": "Use --pad.",
    "-Q": "Use --quality.",
}

# A shell ends a command at a semicolon. So if a user types `conv 1,2;3,4 --kernel box3`, convcli gets only `conv 1,2`.
# The only trace is a line that ends with one row of numbers. That may be on purpose, so the hint starts with "If".
QUOTE_HINT = "If you typed more rows after a ';', the shell cut them off. Put the matrix in quotes: '1,2;3,4'."

# A row with a space inside it was in quotes, so it does not match. The first space is from `protect_from_parser`.
_ROW = r" ?[-+./\d]+(,[-+./\d]+)+"

_command_line: ContextVar[Sequence[str]] = ContextVar("command_line", default=())


class Status(IntEnum):
    """The exit statuses."""

    DONE = 0
    DIFFERENT = 1
    ERROR = 2
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def protect_from_parser(word: str) -> str:
    """Put a space before an argument such as -1,0,1 or -:raw, so that it is not read as a flag."""
    return f" {word}" if re.fullmatch(_LOOKS_LIKE_A_FLAG, word) else word


def as_typed(argument: str) -> str:
    """Remove the space that `protect_from_parser` added. A space that is part of a file's name stays."""
    was_protected = argument == protect_from_parser(argument[1:]) and not os.path.lexists(argument)
    return argument[1:] if was_protected else argument


def as_flag(name: str, value: object) -> str:
    """Spell one setting as a flag. This is the `Spelling` of the commands' messages."""
    return shlex.join(_words_for({name: value}))


def command_words(settings: Mapping[int | None, Mapping[str, object]], numbered: bool) -> list[str]:
    """Return the words that give each layer these settings. A `numbered` layer gets them through --amend."""
    words = []
    for number, layer_settings in settings.items():
        flags = _words_for(layer_settings)
        if numbered and number is not None:
            words += ["--amend", f"{number}: {shlex.join(flags)}"]
        else:
            words += flags
    return words


def hint_for_command(word: str) -> str | None:
    return _hint(_COMMAND_HINTS, word.lower()) or hint_for_layer(word)


def hint_for_layer(word: str) -> str | None:
    """Return the hint for a layer of another library, such as MaxPooling2D or nn.Conv2d(3,8,5)."""
    name = word.lower().partition("(")[0].rpartition(".")[2]
    return _hint(_LAYER_HINTS, re.sub(r"[123]d|[-_]", "", name))


def hint_for_flag(word: str) -> str | None:
    return _hint(_FLAG_HINTS, word)


def catch_common_mistakes(command: str, words: list[str]) -> None:
    """Catch the mistakes that the parser would accept, or would refuse without a useful message."""
    if command == "shape" and any(word.startswith(("-h", "-H")) for word in words):
        raise ConvError(
            "shape has no flag -h or -H",
            "For the height of the input, write --h with two dashes. For help, write --help.",
        )
    catch_misspelled_settings(words)
    if command in _ARRAY_COMMANDS:
        _catch_mistaken_inputs(command, words)
    if command == "shape" and words and words[0].endswith(".txt"):
        remedy = f"For example: convcli shape --h 28 --layer-file {words[0]}"
        raise ConvError("shape needs --layer-file before the name of a file of layers", remedy)
    if command == "shape" and words and words[0].endswith((".tflite", ".onnx")):
        raise ConvError(
            "shape needs --model before the name of a model", f"For example: convcli shape --model {words[0]}"
        )
    if command in ("shape", "conv") and any(word.startswith(("--pool-size", "--pool_size")) for word in words):
        remedy = "Use the command pool. To get only the sizes, run: convcli shape --h 32 --layer 'pool --size 2'"
        raise ConvError(f"--pool-size is for pooling, but {command} computes a convolution here", remedy)
    if command == "conv" and sum(word in ("-k", "--kernel") for word in words) > 1 and sys.stderr.isatty():
        print("note: conv uses only the last --kernel. To apply several, use filter or run.", file=sys.stderr)


def catch_misspelled_settings(words: Sequence[str]) -> None:
    """Catch a setting that is written as in Python, such as stride=2, and a value that has a hint."""
    for before, word in pairwise(["", *words]):
        if hint := _hint(_VALUE_HINTS, word) or _hint(_VALUE_HINTS, f"{before}={word}"):
            typed = word if "=" in word else f"{before} {word}"
            raise ConvError(f"{typed} is not a possible choice", hint)
        keyword = re.fullmatch(rf"({_PYTHON_KEYWORDS})=([\w,()]+)", word)
        if keyword and not before.startswith("-") and not os.path.lexists(word):
            remedy = f"A flag starts with two dashes: {as_flag(keyword[1], keyword[2])}"
            raise ConvError(f"{word} is not a flag", remedy)


def _catch_mistaken_inputs(command: str, words: list[str]) -> None:
    """Look at the words before the first flag. Each of them would be read as an input."""
    inputs = list(takewhile(lambda word: not word.startswith("-"), words))
    typed = [word for word in inputs if not os.path.lexists(word)]
    if len(typed) > 1 and all(re.fullmatch(r" ?-?[\d.]+,?", word) for word in typed):
        raise ConvError("the spaces split the matrix into several inputs", "Put the matrix in quotes: '1,2;3,4'.")
    for word in typed:
        if re.fullmatch(r"[1-9]\d*(x\d+)+", word):
            remedy = f"For random values of this size, write random:{word}. Or type a matrix, such as '1,2;3,4'."
            raise ConvError(f"{word} is a size, but the input needs values", remedy)
    has_weights = any(word.startswith(("-k", "--kernel", "--size")) for word in words)
    if command == "conv" and len(inputs) == 2 and not has_weights and {"-h", "--help"}.isdisjoint(words):
        remedy = f"If the second one is the kernel, write: --kernel {shlex.quote(as_typed(inputs[1]))}"
        raise ConvError("there are two inputs, but there is no kernel", remedy)


@contextmanager
def watching_for_cut_matrix(words: Sequence[str]) -> Iterator[None]:
    """Remember the command line, and add the hint to errors that a cut input would explain."""
    token = _command_line.set(words)
    try:
        yield
    except ConvError as error:
        raise with_hint_for_cut_input(error) from None
    finally:
        _command_line.reset(token)


def last_row_of(*flags: str) -> list[str]:
    """If the command line ends with one of these flags and one row of numbers, return those numbers."""
    words = [part for word in _command_line.get()[-2:] for part in word.split("=", 1)]
    if len(words) >= 2 and words[-2] in flags and _is_row(words[-1]):
        return words[-1].split(",")
    return []


def with_quote_hint(error: ConvError) -> ConvError:
    return ConvError(error.message, f"{error.remedy} {QUOTE_HINT}".strip())


def with_hint_for_cut_input(error: ConvError) -> ConvError:
    """Add the hint if the line ends with an input of one row, and either no flag arrived or the window does not fit."""
    words = _command_line.get()
    if len(words) < 2 or words[0] not in _ARRAY_COMMANDS:
        return error
    ends_with_input_row = _is_row(words[-1]) and not words[-2].startswith("-")
    if ends_with_input_row and (len(words) == 2 or isinstance(error, MisfitError)):
        return with_quote_hint(error)
    return error


def _is_row(word: str) -> bool:
    return bool(re.fullmatch(_ROW, word)) and not os.path.exists(word)


def _words_for(settings: Mapping[str, object]) -> list[str]:
    """Spell settings as the words of a command line."""
    words = []
    for name, value in settings.items():
        flag = name.removesuffix("_").replace("_", "-")
        if value is None or isinstance(value, bool):
            words.append(f"--no-{flag}" if value is False else f"--{flag}")
        else:
            words += [f"--{flag}", commas(value) if isinstance(value, tuple) else str(value)]
    return words


def _hint(table: dict[str, str], word: str) -> str | None:
    return next((hint for words, hint in table.items() if word in words.split()), None)
