"""A figure in a terminal: its tables, a step at a time."""

import io
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import TextIO

import typer

from convcli.display.document import Matrix, Section
from convcli.display.terminal import has_colour, show
from convcli.figures.description import Box, Figure, Heading, Key, Panel, Step, Table, spoken

_STYLES = {"input": "color(32)", "weights": "color(172)", "result": "color(36)", "gradient": "color(99)"}
_MOST_BOXES = 10  # along an axis; of more, those from the window on
_HELP = "→ or space: next   ←: back   Home, End   q: quit"
_MOVES = {
    **dict.fromkeys(("\x1b[C", "\x1bOC", "\x1b[B", "\x1bOB", "\xe0M", " ", "\r", "\n", "l", "j", "n"), 1),
    **dict.fromkeys(("\x1b[D", "\x1bOD", "\x1b[A", "\x1bOA", "\xe0K", "\x7f", "h", "k", "p"), -1),
    **dict.fromkeys(("\x1b[H", "\x1bOH", "\x1b[1~", "\xe0G", "g"), -sys.maxsize),
    **dict.fromkeys(("\x1b[F", "\x1bOF", "\x1b[4~", "\xe0O", "G"), sys.maxsize),
}
_OWN_SCREEN, _OLD_SCREEN, _CLEAR = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l", "\x1b[H\x1b[J"


def play(figure: Figure, stream: TextIO) -> None:
    """Without a terminal, every frame is printed."""
    frames = list(figure.frames())
    if not stream.isatty():
        for index, frame in enumerate(frames):
            stream.write("\n" * bool(index))
            show(_sections(figure, index, *frame, in_full=True), stream)
        return
    index = next((index for index, step in enumerate(figure.steps) if step is figure.still), 0)
    stream.write(_OWN_SCREEN)
    try:
        while True:
            stream.write(_CLEAR + _screen(figure, index, *frames[index], has_colour(stream)))
            stream.flush()
            if (key := typer.getchar()) in ("q", "Q", "\x1b"):
                return
            index = min(max(index + _MOVES.get(key, 0), 0), len(frames) - 1)
    except KeyboardInterrupt, EOFError:
        return
    finally:
        stream.write(_OLD_SCREEN)
        stream.flush()


def _screen(figure: Figure, index: int, step: Step, texts: Mapping[Key, str], colour: bool) -> str:
    """With the short working, where the long one does not fit."""
    room = shutil.get_terminal_size().lines - 1
    for in_full in (True, False):
        show(_sections(figure, index, step, texts, in_full), text := io.StringIO(), colour)
        if len(lines := text.getvalue().splitlines()) <= room:
            break
    return "\n".join([*lines[:room], *[""] * (room > len(lines)), _HELP])


def _sections(figure: Figure, index: int, step: Step, texts: Mapping[Key, str], in_full: bool) -> Iterator[Section]:
    yield Section(f"step {index + 1} of {len(figure.steps)}", f"{figure.title}: {figure.note}")
    has_tables = in_full and bool(step.tables)
    for parts in figure.equations if in_full and not has_tables else figure.equations[:1]:
        matrices = [_matrix(each, step, texts) for each in parts if isinstance(each, Panel)]
        yield Section(matrices=matrices, signs=[each for each in parts if isinstance(each, str)])
    yield from (step.tables if has_tables else [Section(lines=list(map(spoken, step.working)))])


def _matrix(panel: Panel, step: Step, texts: Mapping[Key, str]) -> Matrix:
    """The page and the plane that the step begins in. Brackets mark what is lit, and every box has room for them."""
    lit = step.lit
    table = max(panel.pages, key=lambda page: sum(box.key in lit for box in page.every_box()))
    rows, columns, plane = _plane(table, lit)
    width = max(
        len(_marked(box, text, False)) for box in table.every_box() for text in (box.text, texts.get(box.key, ""))
    )

    def painted(row: int, column: int) -> tuple[str, str]:
        if (box := table.boxes[rows[row]][columns[column]]) is None:
            return "… ", "dim"
        text = _marked(box, texts.get(box.key, box.text), box.key in step.winner).rjust(width)
        if box.key in lit:
            return f"[{text}]", f"bold {_STYLES[panel.role]}"
        return f"{text} ".rjust(width + 2), "dim" if box.is_padding else ""

    return Matrix(
        (len(rows), len(columns)),
        painted,
        panel.title + f", {plane}" * bool(plane),
        row_label=lambda row: _label(table.rows[rows[row]]),
        column_label=lambda column: _label(table.columns[columns[column]]) + " ",
        is_painted=True,
    )


def _marked(box: Box, text: str, has_won: bool) -> str:
    return "·" * box.is_padding + "*" * has_won + text or "."


def _plane(table: Table, lit: set[Key]) -> tuple[list[int], list[int], str]:
    """The rows and the columns of the first group that has a lit box, and that group's name."""
    places = [(row, column, box) for row, boxes in enumerate(table.boxes) for column, box in enumerate(boxes) if box]
    row, column, _ = next((each for each in places if each[2].key in lit), places[0])
    found, names = [], []
    for headings, place in ((table.rows, row), (table.columns, column)):
        chosen = headings[place]
        assert chosen is not None
        members = [index for index, each in enumerate(headings) if each and each.group == chosen.group]
        first = max(members[0], min(place - 1, members[-1] + 1 - _MOST_BOXES))
        found.append(list(range(first, members[-1] + 1))[:_MOST_BOXES])
        names.append(chosen.group)
    return found[0], found[1], ", ".join(filter(None, names))


def _label(heading: Heading | None) -> str:
    return heading.label if heading else "…"
