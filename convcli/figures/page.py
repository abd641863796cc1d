"""A figure as one self-contained HTML page. Pointing at a box explains it.

This module writes the panels as tables, and the steps as data. `page.js` reads both in the browser, and `page.css`
styles them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from typing import Any

from convcli.figures.description import (
    AnimationStep,
    Box,
    BoxKey,
    BoxTable,
    Figure,
    Heading,
    Panel,
    Sentence,
    Thumbnail,
)
from convcli.figures.drawing import COLOURS, PADDING_LOOK, THUMBNAIL_NOTE, Drawing, as_svg, escaped, png_address
from convcli.figures.pointing import explanations

_DEFAULT_DELAY = 1.2

_KEYS = """<p>Keys: ← and → move the window, and space plays or pauses. Tab enters a table, the arrow keys then move
in it, and Escape leaves it.</p>"""

_PAGER = """<div class="pager"><button type="button" data-do="earlier">↑ Earlier rows</button>
<button type="button" data-do="later">↓ Later rows</button> <span class="page-number"></span></div>"""


def html_document(body: str, title: str) -> str:
    lines = [
        "<!doctype html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta name="generator" content="convcli">',  # page.js and page.css know the figure's own page by this.
        f"<title>{escaped(title)}</title>",
        "</head>",
        "<body>",
        body,
        "</body>",
        "</html>\n",
    ]
    return "\n".join(lines)


def still_fragment(drawing: Drawing) -> str:
    """Return a drawing as an HTML fragment that has no script."""
    style = ".convcli-still svg { max-width: 100%; height: auto }"
    return f'<div class="convcli-still"><style>{style}</style>\n{as_svg(drawing)}</div>'


def interactive(figure: Figure, source: str = "", delay: float | None = None) -> str:
    """Return a figure as an HTML fragment, for a page or a notebook. `source` is the name of the input.

    Play shows each step for `delay` seconds. If the viewer strips scripts, the still picture remains.
    """
    key_numbers = {key: number for number, key in enumerate(dict.fromkeys(box.key for box in figure.every_box()))}
    data = json.dumps(_script_data(figure, key_numbers, delay or _DEFAULT_DELAY), separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # No text in the data may close its script element.
    about_source = f"<p>Input: {escaped(source)}</p>" if source else ""
    html = f"""<div class="convcli-figure" tabindex="-1"><style>{_read_asset("page.css")}{_colour_rules()}</style>
<div class="heading"><strong>{escaped(figure.title)}</strong> <span>{escaped(figure.note_with(PADDING_LOOK))}</span>
<span class="hint">Point at a cell, or tap it, for an explanation.</span></div>
<div class="controls">
<button type="button" data-do="previous">Previous</button>
<button type="button" data-do="play">Play</button>
<button type="button" data-do="next">Next</button>
<span class="caption">{escaped(figure.still.caption)}</span>
</div>
<div class="board">
<div class="equations">{"".join(_PanelWriter(figure, key_numbers).sections())}</div>
<div class="working" aria-live="polite">{"".join(map(_paragraph, figure.still.working))}</div>
</div>
<div class="help">{_KEYS}{about_source}</div>
<script type="application/json">{data}</script>
<script>{_read_asset("page.js")}</script></div>"""
    # The fragment may be pasted into a page that has another encoding, or into Markdown, where a blank line ends it.
    lines = filter(None, html.splitlines())
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _read_asset(name: str) -> str:
    return files("convcli.figures").joinpath(name).read_text("ascii")


def _colour_rules() -> str:
    """Return the CSS that gives each role its colours. The dark ones are made from the light ones."""
    rules = []
    for role, (ink, outline, tint) in COLOURS.items():
        if role:
            colours = [
                f"--ink: light-dark({ink}, oklch(from {outline} 80% c h))",
                f"--outline: light-dark({outline}, oklch(from {outline} 70% c h))",
                f"--tint: light-dark({tint}, oklch(from {outline} 34% 0.06 h))",
            ]
            rules.append(f".convcli-figure [data-role={role}] {{ {'; '.join(colours)} }}")
    return "\n".join(rules)


def _paragraph(sentence: Sentence) -> str:
    phrases = (f'<span data-role="{role}">{escaped(text)}</span>' if role else escaped(text) for text, role in sentence)
    return f"<p>{''.join(phrases)}</p>"


class _PanelWriter:
    """It writes a figure's panels as they look in the still picture."""

    def __init__(self, figure: Figure, key_numbers: Mapping[BoxKey, int]) -> None:
        self._figure = figure
        self._key_numbers = key_numbers
        self._lit = figure.still.lit
        self._shown_page = figure.page_of(figure.still)

    def sections(self) -> Iterator[str]:
        """Write a section for the thumbnails, and one for each equation."""
        if self._figure.thumbnails:
            yield _section([_thumbnail(thumbnail) for thumbnail in self._figure.thumbnails], ["→"], legend="")
        for parts in self._figure.equations:
            panels = [part for part in parts if isinstance(part, Panel)]
            signs = [part for part in parts if isinstance(part, str)]
            paged = [panel for panel in panels if len(panel.pages) > 1]
            widest = max(paged, key=lambda panel: len(panel.pages[0].columns), default=None)
            written = [self._panel(panel, has_pager=panel is widest) for panel in panels]
            legend = "".join(
                f'<p><strong data-role="{panel.role}">{escaped(panel.title)}</strong>: {escaped(panel.meaning)}</p>'
                for panel in panels
                if panel.meaning
            )
            yield _section(written, signs, legend)

    def _panel(self, panel: Panel, has_pager: bool) -> str:
        # The boxes are wide enough for every text that they will hold, so that nothing moves during the animation.
        texts = {box.key: box.text for box in panel.every_box()}
        written = (text for step in self._figure.steps for key, text in step.writes.items() if key in texts)
        digits = max(map(len, [*texts.values(), *written]))
        tables = []
        for number, page in enumerate(panel.pages):
            attributes = f'aria-label="{escaped(panel.title)}"'
            if len(panel.pages) > 1:
                attributes += f' data-page="{number}"'
                if number != self._shown_page:
                    attributes += ' class="turned-away"'
            tables.append(f"<table {attributes}>{''.join(self._table_rows(page))}</table>")
        return (
            f'<div class="panel" data-role="{panel.role}" style="--digits: {digits}">'
            f'<strong>{escaped(panel.title)}</strong><span class="note">{escaped(panel.note)}</span>'
            f'<div class="pages">{"".join(tables)}</div>{_PAGER if has_pager else ""}</div>'
        )

    def _table_rows(self, table: BoxTable) -> Iterator[str]:
        column_groups = _groups(table.columns)

        def row(label: str, cells: list[str]) -> str:
            runs = ("".join(cells[index] for index in indices) for _, indices in column_groups)
            return f'<tr><th scope="row">{escaped(label)}</th>{"<th></th>".join(runs)}</tr>\n'

        if any(name for name, _ in column_groups):
            names = (_group_name(name, len(indices)) for name, indices in column_groups)
            yield f"<tr><th></th>{'<th></th>'.join(names)}</tr>"
        yield row("", [f'<th scope="col">{escaped(column.label if column else "")}</th>' for column in table.columns])
        for name, indices in _groups(table.rows):
            if name:
                yield f"<tr><th></th>{_group_name(name, len(table.columns))}</tr>"
            for index in indices:
                heading = table.rows[index]
                dots = f'<td class="dots">{"…" if heading else "⋮"}</td>'
                cells = [self._cell(box) if box else dots for box in table.boxes[index]]
                yield row(heading.label if heading else "", cells)

    def _cell(self, box: Box) -> str:
        still = self._figure.still
        states = {"padding": box.is_padding, "lit": box.key in self._lit, "winner": box.key in still.winner}
        classes = " ".join(name for name, applies in states.items() if applies)
        attributes = f'data-key="{self._key_numbers[box.key]}"'
        if classes:
            attributes += f' class="{classes}"'
        if box.key in still.letters:
            attributes += f' data-letter="{still.letters[box.key]}"'
        return f"<td {attributes}>{escaped(box.text)}</td>"


def _section(panels: list[str], signs: list[str], legend: str) -> str:
    """Put panels in a row that can wrap. Each sign stays with the panel that follows it."""
    first, *others = panels
    signed = (
        f'<div class="signed"><span class="sign">{sign}</span>{panel}</div>'
        for sign, panel in zip(signs, others, strict=False)
    )
    return f'<section><div class="equation">{first}{"".join(signed)}</div><div class="legend">{legend}</div></section>'


def _thumbnail(thumbnail: Thumbnail) -> str:
    left, top, right, bottom = thumbnail.crop
    place = f"left: {(left + right) / 2:.2%}; top: {(top + bottom) / 2:.2%}"
    size = f"width: {right - left:.2%}; height: {bottom - top:.2%}"
    rows, columns = thumbnail.pixels.shape[:2]
    width = columns / max(rows, columns)
    title = escaped(thumbnail.title)
    return (
        f'<div class="thumbnail" data-role="{thumbnail.role}"><strong>{title}</strong>'
        f'<span class="note">{THUMBNAIL_NOTE}</span>'
        f'<div class="photo" style="--width: {width:.3f}">'
        f'<img alt="{title}" src="{png_address(thumbnail.pixels, wanted_width=400 * width)}">'
        f'<span class="frame" style="{place}; {size}"></span></div></div>'
    )


def _groups(headings: list[Heading | None]) -> list[tuple[str, list[int]]]:
    """Give the name and the indices of each group of rows or columns. A gap belongs to the group before it."""
    groups: dict[str, list[int]] = {}
    name = next(heading.group for heading in headings if heading)
    for index, heading in enumerate(headings):
        if heading:
            name = heading.group
        groups.setdefault(name, []).append(index)
    return list(groups.items())


def _group_name(name: str, columns: int) -> str:
    return f'<th class="group" colspan="{columns}">{escaped(name)}</th>'


def _script_data(figure: Figure, key_numbers: Mapping[BoxKey, int], delay: float) -> dict[str, Any]:
    """Return the data for `page.js`. It lists each step once, the animation's first, and refers to steps by index."""
    steps_by_key = explanations(figure)
    steps_by_id = {id(step): step for step in (*figure.steps, *steps_by_key.values(), figure.still)}
    index_by_id = {step_id: index for index, step_id in enumerate(steps_by_id)}

    def numbers_of(keys: Iterable[BoxKey]) -> list[int]:
        return sorted(key_numbers[key] for key in keys if key in key_numbers)

    def by_number(texts: Mapping[BoxKey, str]) -> dict[int, str]:
        return {key_numbers[key]: text for key, text in texts.items() if key in key_numbers}

    def step_data(step: AnimationStep) -> dict[str, Any]:
        return {
            "lit": numbers_of(step.lit),
            "winner": numbers_of(step.winner),
            "letters": by_number(step.letters),
            "writes": by_number(step.writes),
            "working": step.working,
            "caption": step.caption,
        }

    return {
        "steps": [step_data(step) for step in steps_by_id.values()],
        "stepMilliseconds": round(1000 * delay),
        "animated": len(figure.steps),
        "explanations": [index_by_id[id(steps_by_key[key])] for key in key_numbers],
        "still": index_by_id[id(figure.still)],
    }
