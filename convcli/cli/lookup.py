"""`convcli help WORD`, which finds a word among the glossary's terms, the flags, the topics and the commands."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from convcli.cli.flags import hint_for_command, hint_for_flag
from convcli.cli.glossary import GLOSSARY
from convcli.cli.groups import parser
from convcli.cli.help import TOPICS, command_sections, meaning, options_of, spelling, topic_sections
from convcli.display.document import Section
from convcli.errors import ConvError
from convcli.layers.settings import SETTINGS_OF_KIND

_TOPIC_ALIASES = {"models": "layers", "networks": "layers"}


def sections_about(word: str, root: Any) -> list[Section]:
    """Return everything that has this name. For example, im2col is both a term and a command of `root`.

    A word that starts with a dash is only looked up as a flag.
    """
    places = {"convcli": root, **root.commands, **{f"{kind} layers": parser(kind) for kind in SETTINGS_OF_KIND}}
    if word.startswith("-"):
        sections = list(_flag_sections(_flags_named(word, places), places))
    else:
        sections = list(_word_sections(_key(word), root.commands, places))
    if not sections:
        raise _not_found(word, root.commands, places)
    return sections


def _word_sections(key: str, commands: Mapping[str, Any], places: Mapping[str, Any]) -> Iterator[Section]:
    if key == "glossary":
        yield Section("Glossary", lines=[", ".join(term.name for term in GLOSSARY) + "."])
        yield Section(lines=["To read about one of these terms, run 'convcli help TERM'."])
        return
    topic = _TOPIC_ALIASES.get(key, key)
    has_page = topic in TOPICS or key in commands
    flags = _flags_named(key, places)
    for term in GLOSSARY:
        names = {_key(name) for name in (term.name, *term.aliases)}
        if key in names or (not has_page and _is_plural_or_singular(key, names)):
            yield Section(term.name, lines=[term.definition])
            yield Section("Try it:", verbatim=[f"  {term.example}"])
            if not has_page:  # The page lists the flags.
                flags += term.flags
    if topic in TOPICS:
        yield from topic_sections(topic, places.values())
    elif key in commands:
        yield from command_sections(commands[key], f"convcli {key}", in_full=True)
    else:
        yield from _flag_sections(flags, places)


def _flag_sections(flags: Iterable[str], places: Mapping[str, Any]) -> Iterator[Section]:
    """Describe each of these flags, and say where it can be used. A flag may have another meaning in some places."""
    for flag in dict.fromkeys(flags):
        by_help: dict[str, dict[str, Any]] = {}
        for place, command in places.items():
            for option in options_of(command):
                if option.opts[0] == flag:
                    by_help.setdefault(option.help, {})[place] = option
        for option_by_place in by_help.values():
            option = min(option_by_place.values(), key=lambda option: len(option.opts))
            lines = [meaning(option)]
            for place, variant in option_by_place.items():
                if aliases := [alias for alias in variant.opts if alias not in option.opts]:
                    lines.append(f"In {place}, you can also write {' or '.join(aliases)}.")
            lines.append(f"Works in: {', '.join(option_by_place)}.")
            yield Section(spelling(option), lines=lines)


def _flags_named(word: str, places: Mapping[str, Any]) -> list[str]:
    """Return the main spelling of each flag that this word names, with or without its dashes."""
    key = _key(word.partition("=")[0])
    return [flag for name, flag in _flag_spellings(places) if _key(name) == key]


def _flag_spellings(places: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield every spelling of every flag, together with that flag's main spelling."""
    for command in places.values():
        for option in options_of(command):
            for name in (*option.opts, *option.secondary_opts):
                yield name, option.opts[0]


def _key(word: str) -> str:
    """Remove the differences that do not matter: "--Pad_mode" and "pad mode" both become "pad-mode"."""
    return re.sub(r"[-_\s]+", "-", word.lower()).strip("-")


def _is_plural_or_singular(key: str, names: set[str]) -> bool:
    return len(key) > 3 and not names.isdisjoint([key.removesuffix("s"), f"{key}s"])


def _not_found(word: str, commands: Mapping[str, Any], places: Mapping[str, Any]) -> ConvError:
    """Return the error for an unknown word. It suggests names that are spelled like the word, or that contain it."""
    key = _key(word)
    names = [name for name, _ in _flag_spellings(places) if not name.startswith("--no-")]
    if not word.startswith("-"):
        names += [name for term in GLOSSARY for name in (term.name, *term.aliases)]
        names += [*TOPICS, *commands, "glossary"]
    name_by_key = {_key(name): name for name in names}
    containing = [other for other in name_by_key if key in other.split("-")]
    nearest = list(dict.fromkeys([*containing, *get_close_matches(key, name_by_key, cutoff=0.75)]))[:3]
    guess = f"; did you mean {' or '.join(name_by_key[other] for other in nearest)}?" if nearest else ""
    remedy = "'convcli help glossary' lists the terms, 'convcli help' the topics, and 'convcli kernels' the kernels."
    hint = hint_for_command(key) or hint_for_flag(word) or hint_for_flag(f"--{key}")
    return ConvError(f"there is no help on '{word}'{guess}", hint or remedy)
