"""A figure as one self-contained HTML page. Pointing at a box highlights the boxes that share a sum with it.

This module writes the SVG and the steps' data. `page.js` reads both in the browser, and `page.css` styles them.
"""

import json
from collections.abc import Iterable
from importlib.resources import files
from itertools import groupby
from typing import Any

from convcli.figures.description import AnimationStep, BoxKey
from convcli.figures.drawing import (
    BACKGROUND,
    BASELINE_DROP,
    COLOURS,
    TEXT_COLOUR,
    WORKING_SIZE,
    Drawing,
    PlacedBox,
    as_svg,
    escaped,
    svg_document,
    svg_element,
)
from convcli.figures.layout import LINE_HEIGHT, MARGIN, FigureMark, Sheet

_CONTROLS = """<p>
<button type="button" data-do="previous">Previous</button>
<button type="button" data-do="play">Play</button>
<button type="button" data-do="next">Next</button>
<span>Point at any number. Keys: ← → step, space plays; Tab enters a panel, and the arrows move in it.</span>
</p>"""


def html_document(body: str, title: str) -> str:
    lines = [
        "<!doctype html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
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
    return f'<div class="convcli-still"><style>{_read_asset("page.css")}</style>\n{as_svg(drawing)}</div>'


def interactive(sheet: Sheet, source: str = "") -> str:
    """Return a figure as an HTML fragment, for a page or a notebook. `source` is the name of the input.

    If the viewer strips scripts, the still picture remains.
    """
    key_numbers = _number_keys(sheet)
    data = json.dumps(_script_data(sheet, key_numbers), separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # No text in the data may close its script element.
    lines = [
        f'<div class="convcli-figure" tabindex="0"><style>{_read_asset("page.css")}{_colour_rules()}</style>',
        _interactive_svg(sheet, key_numbers),
        _CONTROLS,
        f"<p><span>Input: {escaped(source)}</span></p>" if source else "",
        f'<script type="application/json">{data}</script>',
        f"<script>{_read_asset('page.js')}</script></div>",
    ]
    return "\n".join(lines)


def _read_asset(name: str) -> str:
    return files("convcli.figures").joinpath(name).read_text("utf-8")


def _number_keys(sheet: Sheet) -> dict[BoxKey, int]:
    """Give the key of every box a number, by which the script knows it."""
    key_numbers: dict[BoxKey, int] = {}
    for _, mark in sheet.marks:
        if isinstance(mark, PlacedBox):
            key_numbers.setdefault(mark.key, len(key_numbers))
    return key_numbers


def _colour_rules() -> str:
    """Return the CSS that colours boxes and text by their role."""
    rules = []
    for role, (ink, outline, tint) in COLOURS.items():
        role_class = role or "plain"
        lit = f".convcli-figure .{role_class}.lit"
        winner = f".convcli-figure .{role_class}.winner"
        rules += [
            f"{lit} rect {{ fill: {tint}; stroke: {outline}; stroke-width: 2 }} {lit} text {{ fill: {TEXT_COLOUR} }}",
            f"{winner} rect {{ fill: {ink}; stroke: {ink} }} {winner} text {{ fill: {BACKGROUND} }}",
            f".convcli-figure tspan.{role_class} {{ fill: {ink} }}",
        ]
    # The class is repeated so that this rule is more specific than those above.
    rules.append(f".convcli-figure g.pointed.pointed rect {{ stroke: {TEXT_COLOUR}; stroke-width: 3 }}")
    return "\n".join(rules)


def _interactive_svg(sheet: Sheet, key_numbers: dict[BoxKey, int]) -> str:
    """Draw the still step. The other pages are there too, hidden, so that the script can show them."""
    figure = sheet.figure
    shown_page = sheet.page_of(figure.still)
    elements = []
    for page, marks in groupby(sheet.marks, key=lambda paged_mark: paged_mark[0]):
        content = "\n".join(_mark_element(mark, key_numbers, figure.still) for _, mark in marks)
        if page is None:
            elements.append(content)
        else:
            hidden = "" if page == shown_page else " hidden"
            elements.append(f'<g data-page="{page}"{hidden}>{content}</g>')
    working = "".join(map(svg_element, sheet.working_lines(figure.still.working)))
    elements.append(f'<g class="working" aria-live="polite">{working}</g>')
    return svg_document(sheet.width, sheet.height, f"{figure.title}: {figure.note}", elements)


def _mark_element(mark: FigureMark, key_numbers: dict[BoxKey, int], step: AnimationStep) -> str:
    if not isinstance(mark, PlacedBox):
        return svg_element(mark)
    classes: str = mark.role
    if mark.key in step.lit:
        classes += " lit"
    if mark.key in step.winner:
        classes += " winner"
    attributes = f'class="{classes}" data-key="{key_numbers[mark.key]}" data-panel="{mark.panel}"'
    return f"<g {attributes}>{svg_element(mark.rectangle)}{svg_element(mark.text)}</g>"


def _script_data(sheet: Sheet, key_numbers: dict[BoxKey, int]) -> dict[str, Any]:
    """Return the data for `page.js`. It lists each step once, the animation's first, and refers to steps by index."""
    figure = sheet.figure
    steps_by_id = {id(step): step for step in (*figure.steps, *figure.answers.values(), figure.still)}
    index_by_id = {step_id: index for index, step_id in enumerate(steps_by_id)}

    def numbers_of(keys: Iterable[BoxKey]) -> list[int]:
        return [key_numbers[key] for key in keys if key in key_numbers]

    def step_data(step: AnimationStep) -> dict[str, Any]:
        return {
            "terms": [numbers_of(term) for term in step.terms],
            "working": step.working,
            "writes": {key_numbers[key]: text for key, text in step.writes.items() if key in key_numbers},
            "winner": numbers_of(step.winner),
        }

    answers = {key_numbers[key]: index_by_id[id(step)] for key, step in figure.answers.items() if key in key_numbers}
    first_baseline = sheet.working_top + BASELINE_DROP * WORKING_SIZE
    return {
        "steps": [step_data(step) for step in steps_by_id.values()],
        "animated": len(figure.steps),
        "answers": answers,
        "still": index_by_id[id(figure.still)],
        "working": {"x": MARGIN, "y": first_baseline, "line": LINE_HEIGHT, "size": WORKING_SIZE},
    }
