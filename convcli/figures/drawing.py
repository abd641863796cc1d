"""The few shapes that a figure is drawn with, and its colours. Lengths are in points, from the top left."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Literal, NamedTuple

from PIL import Image, ImageFont

from convcli.display.document import printable
from convcli.engine.arrays import Array
from convcli.figures.description import Key, Role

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


# A drawing as SVG. Its numbers stay text, and it uses no style sheet, which slide programs would ignore.


_FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"


def as_svg(drawing: Drawing) -> str:
    return document(drawing.width, drawing.height, drawing.description, [element(each) for each in drawing.shapes])


def document(width: int, height: int, description: str, elements: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="{_FONTS}">'
    lines = [start, f"<desc>{safe(description)}</desc>", f'<rect {size} fill="{PAPER}"/>', *elements, "</svg>\n"]
    return "\n".join(lines)


def safe(words: str) -> str:
    return escape(printable(words))


def element(shape: Shape) -> str:
    if isinstance(shape, Text):
        return _text(shape)
    if isinstance(shape, Stroke):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
        return f'<polyline points="{points}" fill="none" stroke="{shape.colour}" stroke-width="2"/>'
    return _rectangle(shape) if isinstance(shape, Rectangle) else _picture(shape)


def _text(text: Text) -> str:
    style = f' text-anchor="{text.anchor}"' * (text.anchor != "start") + ' font-weight="bold"' * text.bold
    (first, colour), *others = text.parts
    rest = "".join(f'<tspan fill="{own}">{safe(words)}</tspan>' for words, own in others)
    place = f'x="{text.x:.1f}" y="{text.y + 0.35 * text.size:.1f}"'
    return f'<text {place} font-size="{text.size}" fill="{colour}"{style}>{safe(first)}{rest}</text>'


def _rectangle(box: Rectangle) -> str:
    outline = f' stroke="{box.outline}" stroke-width="{box.outline_width}"' if box.outline else ""
    dashes = ' stroke-dasharray="4 3"' * box.dashed
    return f'<rect {_place(box)} rx="{box.radius:g}" fill="{box.fill or "none"}"{outline}{dashes}/>'


def _picture(picture: Picture) -> str:
    """Small pictures are enlarged here, as not every program can be told to leave pixels square."""
    image, file = Image.fromarray(picture.pixels), io.BytesIO()
    factor = max(1, int(2 * picture.width / image.width))
    image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST).save(file, "png")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<image {_place(picture)} preserveAspectRatio="none" href="data:image/png;base64,{data}"/>'


def _place(shape: Rectangle | Picture) -> str:
    return " ".join(f'{name}="{round(getattr(shape, name), 1):g}"' for name in ("x", "y", "width", "height"))
