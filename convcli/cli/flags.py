"""The words of a command line: settings spelled as flags, and arguments that only look like flags."""

import os
import re
import shlex
from collections.abc import Mapping

from convcli.notation import commas

_LOOKS_LIKE_A_FLAG = r"-(\.?\d|inf)([-+.,;/\s\deE]|inf|nan)*|-:.*"


def protected(word: str) -> str:
    """A leading space keeps a matrix such as -1,0,1, or -:raw, from being read as a flag."""
    return f" {word}" if re.fullmatch(_LOOKS_LIKE_A_FLAG, word) else word


def as_typed(argument: str) -> str:
    """Without the space that `protected` added. A file's own spaces stay."""
    was_protected = argument == protected(argument[1:]) and not os.path.lexists(argument)
    return argument[1:] if was_protected else argument


def as_flag(name: str, value: object) -> str:
    """A `Spelling`."""
    return shlex.join(words_for({name: value}))


def words_for(settings: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = name.removesuffix("_").replace("_", "-")
        if value is None or isinstance(value, bool):
            words.append(f"--no-{flag}" if value is False else f"--{flag}")
        else:
            words += [f"--{flag}", commas(value) if isinstance(value, tuple) else str(value)]
    return words


def command_words(settings: Mapping[int | None, Mapping[str, object]], numbered: bool) -> list[str]:
    """What to add to a command line for these settings of each layer. Those of `run` are reached through --amend."""
    words = []
    for number, own in settings.items():
        is_amended = number is not None and numbered
        words += ["--amend", f"{number}: {shlex.join(words_for(own))}"] if is_amended else words_for(own)
    return words
