"""What a figure shows, before any choice of size, colour or medium.

A `Figure` holds equations such as `input * kernel = output`. Each term of an equation is a `Panel`, which shows a
tensor as a table of boxes. Each `AnimationStep` of the animation highlights some boxes and spells out one sum.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convcli.display.document import Phrase as Phrase
from convcli.display.document import Section
from convcli.display.document import Sentence as Sentence
from convcli.display.palette import Role as Role
from convcli.engine.arrays import Array

BoxKey = tuple[Any, ...]
"""The name of a tensor, followed by an index into it. Boxes that show the same value have the same key."""


class Box(NamedTuple):
    """One cell of a table, which shows one number."""

    key: BoxKey
    text: str
    name: str
    """What a sentence calls the box, such as "input[1, 2]" or "this cell of col"."""
    is_padding: bool = False
    original: Box | None = None
    """The box that this one is a copy of. The cells of `col` are copies, and so is reflected padding."""


class Heading(NamedTuple):
    """The heading of a row or a column. Neighbours in the same group, such as one channel, are drawn together."""

    label: str
    group: str = ""


class BoxTable(NamedTuple):
    """A grid of boxes with its headings. None marks a place where rows, columns or boxes are left out."""

    rows: list[Heading | None]
    columns: list[Heading | None]
    boxes: list[list[Box | None]]

    def every_box(self) -> Iterator[Box]:
        return (box for row in self.boxes for box in row if box)


class Panel(NamedTuple):
    """One tensor or matrix in an equation."""

    title: str
    note: str
    role: Role
    pages: list[BoxTable]
    """A matrix with a row for each window position has several pages, and shows one of them at a time."""
    meaning: str = ""
    """What the panel holds, for a reader who does not know its title."""

    def every_box(self) -> Iterator[Box]:
        return (box for page in self.pages for box in page.every_box())


class AnimationStep(NamedTuple):
    """One frame of the animation. It shows one sum, or one scaled copy of the kernel that is added to the result."""

    terms: Sequence[Sequence[BoxKey]]
    """For each term of the sum, the boxes that take part in it. The last of them is the result that it goes into."""
    working: list[Sentence]
    """The arithmetic, written out below the panels."""
    writes: Mapping[BoxKey, str] = {}
    """The text that this step writes into boxes that start empty."""
    winner: Sequence[BoxKey] = ()
    """For max or median pooling, the boxes that show the chosen value."""
    tables: Sequence[Section] = ()
    """A longer form of the arithmetic, for a terminal."""
    letters: Mapping[BoxKey, str] = {}
    """Boxes that are multiplied together have the same letter, where their places alone would not show that.

    The first sentence of `working` then explains the letters.
    """
    caption: str = ""
    """Which step of the animation this is, such as "position 3 of 9"."""

    @property
    def lit(self) -> set[BoxKey]:
        """The keys of the boxes that this step highlights."""
        return {key for term in self.terms for key in term}


class Thumbnail(NamedTuple):
    """A small picture of the whole input or output, for a figure whose panels show only a part of it."""

    title: str
    role: Role
    pixels: Array
    """RGB levels of shape (H, W, 3)."""
    crop: tuple[float, float, float, float]
    """The left, top, right and bottom of the part that the panels show, as fractions of the whole."""


class Figure(NamedTuple):
    """All that is needed to draw a figure, in any format."""

    title: str
    note: str
    equations: list[list[Panel | str]]
    """Each equation is a list of panels, with a sign such as "=" between neighbours."""
    steps: list[AnimationStep]
    """The steps of the animation."""
    answers: dict[BoxKey, AnimationStep]
    """For each result that is shown, the step that explains how it is computed."""
    still: AnimationStep
    """The step that a still picture shows."""
    thumbnails: Sequence[Thumbnail] = ()
    is_partial: bool = False
    """Whether the layer has positions, channels or filters that the panels leave out."""
    explained: BoxKey | None = None
    """The key of the value that the user asked for, if any. `still` is then its step."""
    is_exercise: bool = False
    """Whether the results are left out."""

    def note_with(self, padding_look: str) -> str:
        """Return the note. If there is padding, it also says what that looks like, such as "dashed cells"."""
        has_padding = any(box.is_padding for box in self.every_box())
        return f"{self.note}; {padding_look} are padding" if has_padding else self.note

    def panels(self) -> Iterator[Panel]:
        return (part for equation in self.equations for part in equation if isinstance(part, Panel))

    def every_box(self) -> Iterator[Box]:
        return (box for panel in self.panels() for box in panel.every_box())

    def page_of(self, step: AnimationStep) -> int:
        """Return the number of the page that has most of the boxes that a step highlights."""
        lit = step.lit
        counts: Counter[int] = Counter()
        for panel in self.panels():
            if len(panel.pages) > 1:
                for number, page in enumerate(panel.pages):
                    counts[number] += sum(box.key in lit for box in page.every_box())
        return max(counts, key=counts.__getitem__, default=0)

    def frames(self) -> Iterator[tuple[AnimationStep, dict[BoxKey, str]]]:
        """Yield each step, together with the current text of every box that the animation fills in."""
        box_texts = {key: "" for step in self.steps for key in step.writes}
        for step in self.steps:
            box_texts = box_texts | dict(step.writes)
            yield step, box_texts


def plain_text(sentence: Sentence) -> str:
    """Return the text of a sentence, without its colours."""
    return "".join(text for text, _ in sentence)


def short(value: float) -> str:
    """Format a number for a box: in full if that is short, and otherwise with about three significant digits."""
    magnitude = abs(value)
    if isinstance(value, int) or (magnitude < 1e9 and value == int(value)):
        return str(int(value))
    in_full = f"{value:.7g}"
    if len(in_full) <= 6:
        return in_full
    if not 0.01 <= magnitude < 1e5:
        return f"{value:.2g}"
    if magnitude >= 10:
        return f"{value:.1f}"
    if magnitude >= 1:
        return f"{value:.2f}"
    return f"{value:.3f}"
