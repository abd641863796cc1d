"""Printing sections, JSON, errors and a progress bar.

Plain lines are printed without rich, because loading it would take a third of a quick command's time.
"""

import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import typer

from convcli.display.document import Section, printable
from convcli.display.screen import Screen
from convcli.errors import ConvError

_MIN_LABEL_WIDTH = 7
_MAX_LABEL_WIDTH = 29  # A longer label gets a line of its own.
_LABEL_GAP = 2

_PROGRESS_DELAY_SECONDS = 0.5
_PROGRESS_INTERVAL_SECONDS = 0.1


def show(sections: Iterable[Section], stream: TextIO) -> None:
    """Print sections with a blank line between them."""
    screen = Screen.of(stream)
    for line in lines_of(sections, screen):
        typer.echo(line, stream, color=screen.has_colour)


def lines_of(sections: Iterable[Section], screen: Screen) -> Iterator[str]:
    """Give the lines that `show` prints."""
    explained: set[str] = set()
    for index, section in enumerate(_sections_that_fit(sections, screen)):
        if index > 0:
            yield ""
        yield from _section_lines(section, screen, explained)


def show_json(facts: dict[str, Any], stream: TextIO) -> None:
    import json

    print(json.dumps(facts, allow_nan=False), file=stream, flush=True)


def show_error(error: ConvError) -> None:
    """Print an error and its remedy on standard error."""
    screen = Screen.of(sys.stderr)
    text = f"{typer.style('error:', fg='red', bold=True)} {screen.spell(error.message)}"
    if error.remedy:
        text += f"\n{screen.spell(error.remedy)}"
    typer.echo(text, sys.stderr, color=screen.has_colour)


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


def _sections_that_fit(sections: Iterable[Section], screen: Screen) -> Iterator[Section]:
    """Replace each section whose matrices do not fit side by side with its narrower alternative, if it has one."""
    for section in sections:
        if not section.otherwise:
            yield section
            continue
        from convcli.display import tables

        if tables.fit_side_by_side(section, screen):
            yield section
        else:
            yield from section.otherwise


def _section_lines(section: Section, screen: Screen, explained: set[str]) -> Iterator[str]:
    """Give one section's lines. `explained` collects the sentences of legend that have been printed."""
    if section.title:
        yield from _beside_label(section.title, section.note, len(section.title) + _LABEL_GAP, screen, bold=True)

    max_label_width = min(_MAX_LABEL_WIDTH, screen.width // 2)
    label_widths = [len(label) for label, _ in section.facts if len(label) <= max_label_width]
    indent = max([_MIN_LABEL_WIDTH, *label_widths]) + _LABEL_GAP
    label_style = {"dim": True} if section.quiet_labels else {"fg": "cyan"}
    for label, text in section.facts:
        yield from _beside_label(label, text, indent, screen, **label_style)

    legend: list[str] = []
    if section.matrices or section.listing or section.picture or section.working:
        from convcli.display import tables

        table_lines, legend = tables.section_lines(section, screen)
        yield from table_lines
    yield from map(printable, section.verbatim)
    for line in section.lines:
        yield from _wrap(line, screen)

    unexplained = [sentence for sentence in dict.fromkeys(legend) if sentence not in explained]
    explained.update(unexplained)
    for line in _wrap(" ".join(unexplained), screen):
        yield _styled(line, screen, dim=True)


def _beside_label(label: str, text: str, indent: int, screen: Screen, **label_style: Any) -> list[str]:
    """Wrap text with an indent, and put a label in that margin. A label that is too long goes above the text."""
    label = screen.spell(label)
    if indent > screen.width // 2 + _LABEL_GAP:
        indent = _LABEL_GAP
    lines = _wrap(text, screen, indent)
    if not label:
        return lines
    styled_label = _styled(label, screen, **label_style)
    if not lines or len(label) + _LABEL_GAP > indent:
        return [styled_label, *lines]
    return [styled_label + lines[0][len(label) :], *lines[1:]]


def _wrap(text: str, screen: Screen, indent: int = 0) -> list[str]:
    """Wrap text only at spaces, so that numbers, flags and paths stay whole."""
    margin = " " * indent
    return textwrap.wrap(
        screen.spell(text),
        screen.width,
        initial_indent=margin,
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _styled(text: str, screen: Screen, **style: Any) -> str:
    return typer.style(text, **style) if screen.has_colour else text
