"""Printing sections, JSON, errors and a progress bar.

Plain lines are printed without rich, because loading it would take a third of a quick command's time.
"""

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

_MIN_WIDTH = 40
_MIN_LABEL_WIDTH = 7
_MAX_LABEL_WIDTH = 29  # A longer label gets a line of its own.
_LABEL_GAP = 2

_PROGRESS_DELAY_SECONDS = 0.5
_PROGRESS_INTERVAL_SECONDS = 0.1


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or stream.isatty()


def show(sections: Iterable[Section], stream: TextIO, colour: bool | None = None) -> None:
    """Print sections with a blank line between them. By default, the stream decides whether colour is used."""
    width = max(_MIN_WIDTH, shutil.get_terminal_size().columns)
    if colour is None:
        colour = has_colour(stream)
    for index, section in enumerate(_sections_that_fit(sections, width)):
        if index > 0:
            typer.echo("", stream)
        _print_section(section, stream, width, colour)


def show_json(facts: dict[str, Any], stream: TextIO) -> None:
    import json

    print(json.dumps(facts, allow_nan=False), file=stream, flush=True)


def show_error(error: ConvError) -> None:
    """Print an error and its remedy on standard error."""
    text = f"{typer.style('error:', fg='red', bold=True)} {printable(error.message)}"
    if error.remedy:
        text += f"\n{printable(error.remedy)}"
    typer.echo(text, sys.stderr, color=has_colour(sys.stderr))


class ProgressBar:
    """A progress bar on standard error. It appears only in a terminal, and only once the wait is long enough."""

    def __init__(self, label: str, wanted: bool) -> None:
        self._label = label
        self._is_enabled = wanted and sys.stderr.isatty()
        self._next_redraw = time.monotonic() + _PROGRESS_DELAY_SECONDS
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if not self._is_enabled or time.monotonic() < self._next_redraw:
            return
        self._next_redraw = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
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
        """Remove the bar to make way for other output. The next update brings it back."""
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()
            self._next_redraw = 0


def _sections_that_fit(sections: Iterable[Section], width: int) -> Iterator[Section]:
    """Replace each section whose matrices do not fit side by side with its narrower alternative, if it has one."""
    for section in sections:
        if not section.otherwise:
            yield section
            continue
        from convcli.display import tables

        if tables.fit_side_by_side(section, width):
            yield section
        else:
            yield from section.otherwise


def _print_section(section: Section, stream: TextIO, width: int, colour: bool) -> None:
    def print_labelled(label: str, text: str, indent: int, **label_style: Any) -> None:
        typer.echo(_wrap_beside_label(label, text, indent, width, label_style), stream, color=colour)

    if section.title:
        print_labelled(section.title, section.note, len(section.title) + _LABEL_GAP, bold=True)

    label_widths = [len(label) for label, _ in section.facts if len(label) <= _MAX_LABEL_WIDTH]
    indent = max([_MIN_LABEL_WIDTH, *label_widths]) + _LABEL_GAP
    label_style = {"dim": True} if section.quiet_labels else {"fg": "cyan"}
    for label, text in section.facts:
        print_labelled(label, text, indent, **label_style)

    legend = []
    if section.matrices or section.listing or section.picture:
        from convcli.display import tables

        legend = tables.print_tables(section, stream, width, colour)
    for line in section.verbatim:
        typer.echo(printable(line), stream)
    for line in [*legend, *section.lines]:
        print_labelled("", line, indent=0)


def _wrap_beside_label(label: str, text: str, indent: int, width: int, label_style: dict[str, Any]) -> str:
    """Wrap text with an indent, and put a label in that margin. A label that is too long goes above the text."""
    margin = " " * indent
    wrapped = textwrap.fill(
        printable(text),
        width,
        initial_indent=margin,
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    )
    if not label:
        return wrapped
    label = printable(label)
    styled_label = typer.style(label, **label_style)
    if len(label) + _LABEL_GAP > indent:
        return f"{styled_label}\n{wrapped}"
    return styled_label + wrapped[len(label) :]
