"""What a figure shows, before any choice of size, colour or medium."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from convcli.display.document import Section
from convcli.engine.arrays import Array

Key = tuple[Any, ...]
"""The name of a tensor and an index into it. Boxes that show the same value have the same key."""
Role = Literal["", "input", "weights", "result", "gradient"]
"""What a number is in the sum. It decides the colour."""
Phrase = tuple[str, Role]
Sentence = list[Phrase]


class Box(NamedTuple):
    key: Key
    text: str
    is_padding: bool = False


class Heading(NamedTuple):
    """Of a row or a column. Neighbours of one group, such as a channel, stand together."""

    label: str
    group: str = ""


class Table(NamedTuple):
    """None stands where rows, columns or boxes are left out."""

    rows: list[Heading | None]
    columns: list[Heading | None]
    boxes: list[list[Box | None]]

    def every_box(self) -> Iterator[Box]:
        return (box for row in self.boxes for box in row if box)


class Panel(NamedTuple):
    title: str
    note: str
    role: Role
    pages: list[Table]
    """A matrix with a row per position shows a few rows at a time."""


class Step(NamedTuple):
    """One sum or one stamp."""

    terms: Sequence[Sequence[Key]]
    """The boxes that each term ties together. All of them light up."""
    working: list[Sentence]
    writes: Mapping[Key, str] = {}
    """What this step leaves in boxes that start empty."""
    winner: Sequence[Key] = ()
    tables: Sequence[Section] = ()
    """The working at length, for a terminal."""

    @property
    def lit(self) -> set[Key]:
        return {key for term in self.terms for key in term}


class Thumbnail(NamedTuple):
    pixels: Array
    """(H, W, 3) levels."""
    crop: tuple[float, float, float, float]
    """Left, top, right and bottom of what the panels show, as parts of the whole."""


class Figure(NamedTuple):
    title: str
    note: str
    equations: list[list[Panel | str]]
    """Panels, with a sign between each two."""
    steps: list[Step]
    """The animation."""
    answers: dict[Key, Step]
    """How each result that is shown comes about."""
    still: Step
    """What a single picture shows."""
    thumbnail: Thumbnail | None = None

    def every_box(self) -> Iterator[Box]:
        panels = (part for equation in self.equations for part in equation if isinstance(part, Panel))
        return (box for panel in panels for page in panel.pages for box in page.every_box())

    def frames(self) -> Iterator[tuple[Step, dict[Key, str]]]:
        """Each step, with the text of every box that fills as the steps go by."""
        so_far = {key: "" for step in self.steps for key in step.writes}
        for step in self.steps:
            so_far = so_far | dict(step.writes)
            yield step, so_far


def spoken(sentence: Sentence) -> str:
    return "".join(words for words, _ in sentence)


def short(value: float) -> str:
    """A number in a box: in full if that takes few digits, and else about three of them."""
    if isinstance(value, int) or (abs(value) < 1e9 and value == int(value)):
        return str(int(value))
    if len(full := f"{value:.7g}") <= 6:
        return full
    if not 0.01 <= abs(value) < 1e5:
        return f"{value:.2g}"
    return f"{value:.{1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3}f}"
