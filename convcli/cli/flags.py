"""Settings, spelled as flags."""

import shlex
from collections.abc import Mapping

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


def command_words(settings: Mapping[int | None, Mapping[str, object]], numbered: bool) -> list[str]:
    """What to add to a command line for these settings of each layer. Those of `run` are reached through --amend."""
    words = []
    for number, own in settings.items():
        is_amended = number is not None and numbered
        words += ["--amend", f"{number}: {shlex.join(words_for(own))}"] if is_amended else words_for(own)
    return words
