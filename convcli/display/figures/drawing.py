"""The few shapes that a figure is drawn with, and its colours. Lengths are in points, from the top left."""

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from PIL import ImageFont

from convcli.display.figures.description import Key, Role
from convcli.engine.arrays import Array

PAPER, INK, QUIET, TILE, RULE = "#ffffff", "#1f2328", "#656d76", "#f0f2f4", "#afb8c1"
TITLE, HEADING, NUMBER, NOTE, LABEL, WORKING = 26, 18, 16, 14, 12, 19  # sizes of text


class Colours(NamedTuple):
    ink: str
    outline: str
    tint: str


# Okabe and Ito's hues and Tol's indigo, which colour-blind readers can tell apart. What is lit also has an outline.
COLOURS: dict[Role, Colours] = {
    "": Colours(INK, RULE, TILE),
    "input": Colours("#0063a0", "#0072b2", "#d3e8f7"),
    "weights": Colours("#a35a00", "#e69f00", "#fdebc3"),
    "result": Colours("#00704f", "#009e73", "#cdeee2"),
    "gradient": Colours("#332288", "#332288", "#d5ccf2"),
}


Anchor = Literal["start", "middle", "end"]


class Text(NamedTuple):
    x: float
    y: float
    """Of the line's middle."""
    parts: tuple[tuple[str, str], ...]
    """Each a text and its colour."""
    size: int
    anchor: Anchor = "start"
    bold: bool = False


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str | None
    outline: str | None = None
    dashed: bool = False

    @property
    def radius(self) -> float:
        return min(4, self.width / 4, self.height / 4)

    @property
    def outline_width(self) -> int:
        return 1 if self.outline == RULE else 2


class Stroke(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str


class Picture(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    pixels: Array
    """(H, W, 3) bytes. Where they are enlarged, they stay square."""


class Tile(NamedTuple):
    """A box of a panel, whose look depends on the step."""

    key: Key
    panel: int
    role: Role
    rectangle: Rectangle
    text: Text


Shape = Text | Rectangle | Stroke | Picture


class Drawing(NamedTuple):
    width: int
    height: int
    shapes: list[Shape]
    description: str
    """For those who cannot see it."""


def text(
    x: float, y: float, words: str, size: int, colour: str = INK, anchor: Anchor = "start", bold: bool = False
) -> Text:
    return Text(x, y, ((words, colour),), size, anchor, bold)


@cache
def font(size: float) -> ImageFont.FreeTypeFont:
    """Pillow's own, so that a figure looks the same on every machine."""
    found = ImageFont.load_default(size)
    assert isinstance(found, ImageFont.FreeTypeFont)
    return found


@cache
def width_of(words: str, size: int) -> float:
    """With some room for a browser's font, which may be wider."""
    return 1.04 * font(100).getlength(words.replace("×", "+")) * size / 100
