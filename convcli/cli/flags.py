"""Settings, spelled as flags."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from convcli.notation import commas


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


def command_words(changes: Iterable[Any], layers: int, numbered: bool) -> list[str]:
    """What to add to a command line to make these changes. The layers of `run` are reached through --amend."""
    words = []
    for change in changes:
        for number, settings in change.by_layer(layers):
            if number is not None and numbered:
                words += ["--amend", f"{number}: {shlex.join(words_for(settings))}"]
            else:
                words += words_for(settings)
    return words
