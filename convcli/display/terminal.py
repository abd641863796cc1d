"""Printing sections. Plain lines do without rich, which would take a third of a quick command's time to load."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any, TextIO

import typer

from convcli.display.document import Section, printable
from convcli.errors import ConvError

_LABEL_WIDTH = 9


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or stream.isatty()


def show(sections: Iterable[Section], stream: TextIO) -> None:
    width = max(40, shutil.get_terminal_size().columns)

    def say(label: str, text: str, indent: int, **style: Any) -> None:
        head = printable(label).ljust(indent)
        wrapper = textwrap.TextWrapper(
            width, " " * len(head), " " * min(len(head), 12), break_long_words=False, break_on_hyphens=False
        )
        body = wrapper.fill(printable(text))[len(head) :]
        typer.echo(f"{typer.style(head if body else head.rstrip(), **style)}{body}", stream, color=has_colour(stream))

    for index, section in enumerate(sections):
        if index:
            typer.echo("", stream)
        if section.title:
            say(section.title, section.note, len(section.title) + 2, bold=True)
        for label, text in section.facts:
            say(label, text, max(_LABEL_WIDTH, *(len(each) + 2 for each, _ in section.facts)), dim=True)
        legend = []
        if section.matrices or section.figure:
            from convcli.display import tables

            legend = tables.draw(section, stream, width, has_colour(stream))
        for line in section.verbatim:
            typer.echo(printable(line), stream)
        for line in [*legend, *section.lines]:
            say("", line, 0)


def show_json(facts: dict[str, Any], stream: TextIO) -> None:
    import json

    print(json.dumps(facts, allow_nan=False), file=stream, flush=True)


def complain(error: ConvError) -> None:
    label = typer.style("error:", fg="red", bold=True)
    remedy = f"\n{printable(error.remedy)}" if error.remedy else ""
    typer.echo(f"{label} {printable(error.message)}{remedy}", sys.stderr, color=has_colour(sys.stderr))
