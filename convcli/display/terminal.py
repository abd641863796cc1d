"""Printing sections. Plain lines do without rich, which would take a third of a quick command's time to load."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import typer

from convcli.display.document import Section, printable
from convcli.errors import ConvError

_LONGEST_LABEL = 29


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or stream.isatty()


def show(sections: Iterable[Section], stream: TextIO, colour: bool | None = None) -> None:
    width, colour = max(40, shutil.get_terminal_size().columns), has_colour(stream) if colour is None else colour

    def say(label: str, text: str, indent: int, **style: Any) -> None:
        """A label, and text that wraps beside it, or below it if the label is too long."""
        margin, label = " " * indent, printable(label)
        body = textwrap.fill(
            printable(text),
            width,
            initial_indent=margin,
            subsequent_indent=margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
        body = f"\n{body}" if label and len(label) + 2 > indent else body[len(label) :]
        typer.echo(typer.style(label, **style) + body if label else body, stream, color=colour)

    for index, section in enumerate(_fitting(sections, width)):
        if index:
            typer.echo("", stream)
        if section.title:
            say(section.title, section.note, len(section.title) + 2, bold=True)
        indent = max([7, *(len(label) for label, _ in section.facts if len(label) <= _LONGEST_LABEL)]) + 2
        for label, text in section.facts:
            say(label, text, indent, **({"dim": True} if section.quiet_labels else {"fg": "cyan"}))
        legend = []
        if section.matrices or section.listing or section.picture:
            from convcli.display import tables

            legend = tables.draw(section, stream, width, colour)
        for line in section.verbatim:
            typer.echo(printable(line), stream)
        for line in [*legend, *section.lines]:
            say("", line, 0)


def _fitting(sections: Iterable[Section], width: int) -> Iterator[Section]:
    for section in sections:
        if section.otherwise:
            from convcli.display import tables

            yield from [section] if tables.fit_side_by_side(section, width) else section.otherwise
        else:
            yield section


def show_json(facts: dict[str, Any], stream: TextIO) -> None:
    import json

    print(json.dumps(facts, allow_nan=False), file=stream, flush=True)


def complain(error: ConvError) -> None:
    label = typer.style("error:", fg="red", bold=True)
    remedy = f"\n{printable(error.remedy)}" if error.remedy else ""
    typer.echo(f"{label} {printable(error.message)}{remedy}", sys.stderr, color=has_colour(sys.stderr))


# A progress bar on standard error, for a terminal only and once the wait is long enough to notice.


_PATIENCE_SECONDS = 0.5


class ProgressBar:
    def __init__(self, label: str, wanted: bool) -> None:
        self._label, self._wanted = label, wanted and sys.stderr.isatty()
        self._next_drawing = time.monotonic() + _PATIENCE_SECONDS
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if not self._wanted or time.monotonic() < self._next_drawing:
            return
        self._next_drawing = time.monotonic() + 0.1
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._label)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        self._bar.start()
        self._bar.refresh()

    def clear(self) -> None:
        """Make way for other output. The next update brings the bar back."""
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()
            self._next_drawing = 0
