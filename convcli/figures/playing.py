"""A figure in a terminal. Its panels are printed as tables, and the user steps through them with the keyboard."""

import shutil
from collections.abc import Iterator, Mapping
from typing import TextIO

import typer

from convcli.display.document import CellText, Matrix, Section
from convcli.display.screen import Screen
from convcli.display.terminal import lines_of, show
from convcli.figures.description import AnimationStep, Box, BoxKey, BoxTable, Figure, Heading, Panel

_MAX_BOXES_PER_AXIS = 10
_BOXES_IN_SHORT_FORMS = (_MAX_BOXES_PER_AXIS, 7, 5, 4, 3)
_HELP = "→ or space: next   ←: back   Home, End   q: quit"

# Terminals send several different sequences for one key. Those that start with \xe0 come from Windows.
_NEXT_KEYS = ("\x1b[C", "\x1bOC", "\x1b[B", "\x1bOB", "\xe0M", " ", "\r", "\n", "l", "j", "n")  # right, down
_BACK_KEYS = ("\x1b[D", "\x1bOD", "\x1b[A", "\x1bOA", "\xe0K", "\x7f", "h", "k", "p")  # left, up, backspace
_HOME_KEYS = ("\x1b[H", "\x1bOH", "\x1b[1~", "\xe0G", "g")
_END_KEYS = ("\x1b[F", "\x1bOF", "\x1b[4~", "\xe0O", "G")
_QUIT_KEYS = ("q", "Q", "\x1b")

_ENTER_FULL_SCREEN = "\x1b[?1049h\x1b[?25l"  # Switch to the alternate screen, and hide the cursor.
_LEAVE_FULL_SCREEN = "\x1b[?25h\x1b[?1049l"
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def play(figure: Figure, stream: TextIO) -> None:
    """Let the user step through a figure. If the stream is not a terminal, print every frame instead."""
    frames = list(figure.frames())
    if not stream.isatty():
        for index, (step, box_texts) in enumerate(frames):
            if index > 0:
                stream.write("\n")
            show(_frame_sections(figure, index, step, box_texts, in_full=True, max_boxes=_MAX_BOXES_PER_AXIS), stream)
        return

    index = next((index for index, step in enumerate(figure.steps) if step is figure.still), 0)
    stream.write(_ENTER_FULL_SCREEN)
    try:
        while True:
            step, box_texts = frames[index]
            stream.write(_CLEAR_SCREEN + _render_screen(figure, index, step, box_texts, Screen.of(stream)))
            stream.flush()
            key = typer.getchar()
            if key in _QUIT_KEYS:
                return
            index = _index_after_key(key, index, last=len(frames) - 1)
    except KeyboardInterrupt, EOFError:
        return
    finally:
        stream.write(_LEAVE_FULL_SCREEN)
        stream.flush()


def _index_after_key(key: str, index: int, last: int) -> int:
    if key in _NEXT_KEYS:
        return min(index + 1, last)
    if key in _BACK_KEYS:
        return max(index - 1, 0)
    if key in _HOME_KEYS:
        return 0
    if key in _END_KEYS:
        return last
    return index


def _render_screen(
    figure: Figure, index: int, step: AnimationStep, box_texts: Mapping[BoxKey, str], screen: Screen
) -> str:
    """Render one frame, followed by a line of help. It is made shorter, bit by bit, until it fits the terminal."""

    def render(in_full: bool, max_boxes: int) -> list[str]:
        return list(lines_of(_frame_sections(figure, index, step, box_texts, in_full, max_boxes), screen))

    max_lines = shutil.get_terminal_size().lines - 1
    lines = render(True, _MAX_BOXES_PER_AXIS)
    for max_boxes in _BOXES_IN_SHORT_FORMS:
        if len(lines) > max_lines:
            lines = render(False, max_boxes)
    lines = lines[-max_lines:]  # The arithmetic is at the end, and matters most.
    if len(lines) < max_lines:
        lines.append("")
    return "\n".join([*lines, screen.spell(_HELP)])


def _frame_sections(
    figure: Figure, index: int, step: AnimationStep, box_texts: Mapping[BoxKey, str], in_full: bool, max_boxes: int
) -> Iterator[Section]:
    """Describe one frame. Its short form has only the first equation, and the arithmetic as sentences.

    The full form has the step's tables in place of the sentences or, if there are no tables, every equation.
    """
    yield Section(f"step {index + 1} of {len(figure.steps)}", f"{figure.title}: {figure.note_with('cells with ·')}")
    equations = figure.equations if in_full and not step.tables else figure.equations[:1]
    for parts in equations:
        matrices = [_panel_matrix(part, step, box_texts, max_boxes) for part in parts if isinstance(part, Panel)]
        signs = [part for part in parts if isinstance(part, str)]
        yield Section(matrices=matrices, signs=signs)
    if in_full and step.tables:
        yield from step.tables
    else:
        yield Section(working=step.working)


def _panel_matrix(panel: Panel, step: AnimationStep, box_texts: Mapping[BoxKey, str], max_boxes: int) -> Matrix:
    """Show the part of a panel in which a step begins. Brackets mark the highlighted boxes."""
    lit = step.lit
    table = max(panel.pages, key=lambda page: sum(box.key in lit for box in page.every_box()))
    first_row, first_column = _first_lit_box(table, lit)
    rows, row_group = _visible_range(table.rows, first_row, max_boxes)
    columns, column_group = _visible_range(table.columns, first_column, max_boxes)
    width = max(
        len(_with_markers(box, text, is_winner=False))
        for box in table.every_box()
        for text in (box.text, box_texts.get(box.key, ""))
    )

    def cell_text(row: int, column: int) -> CellText:
        box = table.boxes[rows[row]][columns[column]]
        if box is None:
            return CellText("…", "dim")
        text = _with_markers(box, box_texts.get(box.key, box.text), box.key in step.winner)
        # All boxes are equally wide, so that the columns do not move from step to step.
        return CellText(text.rjust(width), "dim" if box.is_padding else "", is_marked=box.key in lit)

    group_names = [name for name in (row_group, column_group) if name]
    return Matrix(
        (len(rows), len(columns)),
        cell_text,
        ", ".join([panel.title, *group_names]),
        row_label=lambda row: _label(table.rows[rows[row]]),
        column_label=lambda column: _label(table.columns[columns[column]]),
        is_formatted=True,
        role=panel.role,
    )


def _with_markers(box: Box, text: str, is_winner: bool) -> str:
    """Put "*" before a pooling's choice and "·" before padding. A box that is still empty shows a full stop."""
    if is_winner:
        text = f"*{text}"
    if box.is_padding:
        text = f"·{text}"
    return text or "."


def _first_lit_box(table: BoxTable, lit: set[BoxKey]) -> tuple[int, int]:
    """Return the row and column of the first highlighted box or, if there is none, of the first box."""
    boxes = [(row, column, box) for row, line in enumerate(table.boxes) for column, box in enumerate(line) if box]
    for row, column, box in boxes:
        if box.key in lit:
            return row, column
    row, column, _ = boxes[0]
    return row, column


def _visible_range(headings: list[Heading | None], focus: int, max_boxes: int) -> tuple[range, str]:
    """Choose the rows, or the columns, to show: those in the same group as `focus`. Also return that group's name.

    If the group is too long, the range starts at or just before `focus`, which is where the window is.
    """
    focus_heading = headings[focus]
    assert focus_heading is not None
    group = focus_heading.group
    members = [index for index, heading in enumerate(headings) if heading and heading.group == group]
    stop = members[-1] + 1
    before_focus = 1 if max_boxes > 4 else 0
    start = max(members[0], min(focus - before_focus, stop - max_boxes))
    return range(start, min(stop, start + max_boxes)), group


def _label(heading: Heading | None) -> str:
    return heading.label if heading else "…"
