"""A figure as one self-contained page, in which pointing at a box lights all that it is tied to."""

import json
from importlib.resources import files
from itertools import groupby
from typing import Any

from convcli.figures import drawing
from convcli.figures.description import Key, Step
from convcli.figures.drawing import COLOURS, INK, PAPER, WORKING, Drawing, Tile, as_svg
from convcli.figures.layout import LINE, MARGIN, Mark, Sheet

_CONTROLS = """<p>
<button type="button" data-do="previous">Previous</button>
<button type="button" data-do="play">Play</button>
<button type="button" data-do="next">Next</button>
<span>Point at any number. Keys: ← → step, space plays; Tab enters a panel, and the arrows move in it.</span>
</p>"""


def as_page(body: str, title: str) -> str:
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{drawing.safe(title)}</title>",
    ]
    return "\n".join(
        ['<!doctype html>\n<html lang="en">\n<head>', *head, "</head>\n<body>", body, "</body>\n</html>\n"]
    )


def still(drawing: Drawing) -> str:
    return f'<div class="convcli-still"><style>{_asset("page.css")}</style>\n{as_svg(drawing)}</div>'


def interactive(sheet: Sheet, source: str = "") -> str:
    """A fragment, which also suits a notebook. Where scripts are stripped, the still picture is left."""
    figure = sheet.figure
    numbers: dict[Key, int] = {}
    for _, mark in sheet.marks:
        if isinstance(mark, Tile):
            numbers.setdefault(mark.key, len(numbers))
    elements, shown = [], sheet.page_of(figure.still)
    for page, marks in groupby(sheet.marks, key=lambda each: each[0]):
        own = "\n".join(_element(mark, numbers, figure.still) for _, mark in marks)
        elements.append(own if page is None else f'<g data-page="{page}"{" hidden" * (page != shown)}>{own}</g>')
    working = "".join(map(drawing.element, sheet.working(figure.still.working)))
    elements.append(f'<g class="working" aria-live="polite">{working}</g>')
    picture = drawing.document(sheet.width, sheet.height, f"{figure.title}: {figure.note}", elements)
    data = json.dumps(_data(sheet, numbers), separators=(",", ":")).replace("<", "\\u003c")
    parts = [
        f'<div class="convcli-figure" tabindex="0"><style>{_asset("page.css")}{_colours()}</style>',
        picture,
        _CONTROLS,
        f"<p><span>Input: {drawing.safe(source)}</span></p>" * bool(source),
        f'<script type="application/json">{data}</script>',
        f"<script>{_asset('page.js')}</script></div>",
    ]
    return "\n".join(parts)


def _asset(name: str) -> str:
    return files("convcli.figures").joinpath(name).read_text("utf-8")


def _colours() -> str:
    rules = []
    for role, (ink, outline, tint) in COLOURS.items():
        own = f".convcli-figure .{role or 'plain'}"
        rules += [
            f"{own}.lit rect {{ fill: {tint}; stroke: {outline}; stroke-width: 2 }} {own}.lit text {{ fill: {INK} }}",
            f"{own}.winner rect {{ fill: {ink}; stroke: {ink} }} {own}.winner text {{ fill: {PAPER} }}",
            f".convcli-figure tspan.{role or 'plain'} {{ fill: {ink} }}",
        ]
    return "\n".join([*rules, f".convcli-figure g.pointed.pointed rect {{ stroke: {INK}; stroke-width: 3 }}"])


def _element(mark: Mark, numbers: dict[Key, int], step: Step) -> str:
    if not isinstance(mark, Tile):
        return drawing.element(mark)
    classes = mark.role + " lit" * (mark.key in step.lit) + " winner" * (mark.key in step.winner)
    start = f'<g class="{classes}" data-key="{numbers[mark.key]}" data-panel="{mark.panel}">'
    return f"{start}{drawing.element(mark.rectangle)}{drawing.element(mark.text)}</g>"


def _data(sheet: Sheet, numbers: dict[Key, int]) -> dict[str, Any]:
    """Steps are listed once, and known by their place in that list."""
    figure = sheet.figure
    steps = {id(step): step for step in (*figure.steps, *figure.answers.values(), figure.still)}
    places = {identity: place for place, identity in enumerate(steps)}

    def numbered(keys: Any) -> list[int]:
        return [numbers[key] for key in keys if key in numbers]

    return {
        "steps": [
            {
                "terms": [numbered(term) for term in step.terms],
                "working": step.working,
                "writes": {numbers[key]: text for key, text in step.writes.items() if key in numbers},
                "winner": numbered(step.winner),
            }
            for step in steps.values()
        ],
        "animated": len(figure.steps),
        "answers": {numbers[key]: places[id(step)] for key, step in figure.answers.items() if key in numbers},
        "still": places[id(figure.still)],
        "working": {"x": MARGIN, "y": sheet.working_top + 0.35 * WORKING, "line": LINE, "size": WORKING},
    }
