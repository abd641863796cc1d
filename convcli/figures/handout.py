"""A figure as a document of tables and sentences, which `markdown` and `latex` write."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from convcli.display.document import Listing
from convcli.figures.description import AnimationStep, BoxKey, BoxTable, Figure, Panel, Sentence
from convcli.figures.drawing import Drawing

_MAX_ROWS = 36  # More rows of a matrix would not be readable on one sheet of paper.
_RESULTS = ("output", "dx", "dW")

Paragraph = Sequence[Sentence]
"""Lines that belong together, such as those of one sum."""


class Part(NamedTuple):
    """One section of a handout. Everything in it is optional."""

    heading: str = ""
    equation: Sequence[Panel | str] = ()
    """Panels of one page each, with a sign between neighbours. An empty sign is only a space."""
    listing: Listing | None = None
    paragraphs: Sequence[Paragraph] = ()


class Handout(NamedTuple):
    """All that is needed to write a document, in any markup language."""

    title: str
    note: str
    parts: Sequence[Part]
    lit: Set[BoxKey] = frozenset()
    """The keys of the boxes that are highlighted."""


class StillFigure(NamedTuple):
    """A figure that has no animation, such as that of a network, in its two forms."""

    drawing: Drawing
    handout: Handout


def handout_of(figure: Figure, padding_look: str, source: str = "") -> Handout:
    """Lay out a layer's figure as a document. `padding_look` describes padding cells, and `source` names the input."""
    parts = [Part(paragraphs=as_paragraphs([f"Input: {source}"]))] if source else []
    if figure.is_exercise:
        parts.append(Part("Exercise", paragraphs=[figure.still.working]))
    parts += map(_equation_part, figure.equations)
    if not figure.is_exercise:
        parts.append(Part("Step by step", paragraphs=list(map(_without_letters, _worked_steps(figure)))))
    lit = set() if figure.explained is None else figure.still.lit
    return Handout(figure.title, figure.note_with(padding_look), parts, lit)


def as_paragraphs(texts: Sequence[str]) -> list[Paragraph]:
    """Make a paragraph without colours of each text."""
    return [[[(text, "")]] for text in texts]


def _equation_part(equation: Sequence[Panel | str]) -> Part:
    """Show an equation under its formula, such as "col @ col_W = col @ col_W", with the legend below it."""
    words = [part.title if isinstance(part, Panel) else part or "and" for part in equation]
    if words[-1] == " ".join(words[:3]):  # The result is named after the formula, so it need not be repeated.
        words = words[:3]
    whole = [_on_one_page(part) if isinstance(part, Panel) else part for part in equation]
    panels = [part for part in equation if isinstance(part, Panel)]
    legend: list[Paragraph] = [
        [[(panel.title, panel.role), (f": {panel.meaning}", "")]] for panel in panels if panel.meaning
    ]
    return Part(" ".join(words), whole, paragraphs=legend)


def _on_one_page(panel: Panel) -> Panel:
    """Join the pages of a matrix. Each page but the last ends with a gap, which only says that more rows follow."""
    *earlier, last = panel.pages
    if not earlier:
        return panel
    rows = [row for page in earlier for row in page.rows[:-1]] + last.rows
    boxes = [line for page in earlier for line in page.boxes[:-1]] + last.boxes
    if len(rows) > _MAX_ROWS:
        rows = [*rows[:_MAX_ROWS], None]
        boxes = [*boxes[:_MAX_ROWS], [None] * len(last.columns)]
    return panel._replace(pages=[BoxTable(rows, last.columns, boxes)])


def _worked_steps(figure: Figure) -> Iterator[AnimationStep]:
    """Give the sum that the user asked for or, by default, that of every result."""
    if figure.explained is not None:
        yield figure.still
    else:
        yield from (step for key, step in figure.answers.items() if key[0] in _RESULTS)


def _without_letters(step: AnimationStep) -> Paragraph:
    """A document's tables have no letters, so the sentence about them is left out."""
    return step.working[1:] if step.letters else step.working
