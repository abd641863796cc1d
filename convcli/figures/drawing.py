"""The few graphics that a figure is drawn with, their colours, and how they are written as SVG.

Lengths are in points, measured from the top left. In the SVG, numbers stay text. It uses no style sheet, because slide
programs would ignore one.
"""

import base64
import io
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Literal, NamedTuple

from PIL import Image, ImageFont

from convcli.display.document import printable
from convcli.display.palette import ROLE_COLOURS, RoleColours
from convcli.engine.arrays import Array
from convcli.figures.description import BoxKey, Role

BACKGROUND = "#ffffff"
TEXT_COLOUR = "#1f2328"
MUTED_COLOUR = "#656d76"
BOX_COLOUR = "#f0f2f4"
BORDER_COLOUR = "#afb8c1"

TITLE_SIZE = 26
WORKING_SIZE = 19  # for the arithmetic below the panels
PANEL_TITLE_SIZE = 18
NUMBER_SIZE = 16
NOTE_SIZE = 14
LABEL_SIZE = 12

PADDING_LOOK = "dashed cells"
THUMBNAIL_NOTE = "the tables show the framed part"

BASELINE_DROP = 0.35
"""How far a text's baseline lies below its middle, as a fraction of the font size."""

_SVG_FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"

Anchor = Literal["start", "middle", "end"]
Point = tuple[float, float]

COLOURS: dict[Role, RoleColours] = {"": RoleColours(TEXT_COLOUR, BORDER_COLOUR, BOX_COLOUR), **ROLE_COLOURS}


class TextLine(NamedTuple):
    """One line of text, whose parts may have different colours."""

    x: float
    y: float
    """The height of the line's middle, not of its baseline."""
    parts: tuple[tuple[str, str], ...]
    """Pairs of a text and its colour."""
    size: int
    anchor: Anchor = "start"
    bold: bool = False


class Rectangle(NamedTuple):
    """A rectangle with rounded corners."""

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
        return 1 if self.outline == BORDER_COLOUR else 2


class Polyline(NamedTuple):
    """A line through several points."""

    points: Sequence[Point]
    colour: str


class Bitmap(NamedTuple):
    """An array of pixels, scaled to a width and a height. Enlarged pixels stay square: they are not smoothed."""

    x: float
    y: float
    width: float
    height: float
    pixels: Array
    """RGB bytes of shape (H, W, 3)."""


Graphic = TextLine | Rectangle | Polyline | Bitmap


class PlacedBox(NamedTuple):
    """A panel's box, once it has its place. Each step of the animation may change its colours and its text."""

    key: BoxKey
    role: Role
    rectangle: Rectangle
    text: TextLine


class Drawing(NamedTuple):
    """One finished picture. Later graphics are drawn over earlier ones."""

    width: int
    height: int
    graphics: list[Graphic]
    description: str
    """Alternative text, for readers who cannot see the picture."""


def text_line(
    x: float, y: float, text: str, size: int, colour: str = TEXT_COLOUR, anchor: Anchor = "start", bold: bool = False
) -> TextLine:
    """Make a line of text that has only one colour."""
    return TextLine(x, y, ((text, colour),), size, anchor, bold)


@cache
def font(size: float) -> ImageFont.FreeTypeFont:
    """Load the font that comes with Pillow, so that a figure looks the same on every machine."""
    default_font = ImageFont.load_default(size)
    assert isinstance(default_font, ImageFont.FreeTypeFont)
    return default_font


@cache
def text_width(text: str, size: int) -> float:
    """Measure a text, and add 4% because a browser's font may be wider."""
    measurable = text.replace("×", "+").replace("≈", "=")  # Pillow's font lacks these signs.
    return 1.04 * font(100).getlength(measurable) * size / 100


def as_svg(drawing: Drawing) -> str:
    width, height = drawing.width, drawing.height
    size = f'width="{width}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="{_SVG_FONTS}">',
        f"<desc>{escaped(drawing.description)}</desc>",
        f'<rect {size} fill="{BACKGROUND}"/>',
        *map(_svg_element, drawing.graphics),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _svg_element(graphic: Graphic) -> str:
    match graphic:
        case TextLine():
            return _svg_text(graphic)
        case Rectangle():
            return _svg_rectangle(graphic)
        case Polyline():
            return _svg_polyline(graphic)
        case Bitmap():
            return _svg_bitmap(graphic)


def escaped(text: str) -> str:
    """Make any text, such as a file's name, safe to put in SVG or HTML."""
    return escape(printable(text))


def _svg_text(line: TextLine) -> str:
    (first_text, first_colour), *other_parts = line.parts
    baseline = line.y + BASELINE_DROP * line.size
    attributes = f'x="{line.x:.1f}" y="{baseline:.1f}" font-size="{line.size}" fill="{first_colour}"'
    if line.anchor != "start":
        attributes += f' text-anchor="{line.anchor}"'
    if line.bold:
        attributes += ' font-weight="bold"'
    spans = "".join(f'<tspan fill="{colour}">{escaped(text)}</tspan>' for text, colour in other_parts)
    return f"<text {attributes}>{escaped(first_text)}{spans}</text>"


def _svg_rectangle(rectangle: Rectangle) -> str:
    fill = rectangle.fill or "none"
    attributes = f'{_position_attributes(rectangle)} rx="{rectangle.radius:g}" fill="{fill}"'
    if rectangle.outline:
        attributes += f' stroke="{rectangle.outline}" stroke-width="{rectangle.outline_width}"'
    if rectangle.dashed:
        attributes += ' stroke-dasharray="4 3"'
    return f"<rect {attributes}/>"


def _svg_polyline(polyline: Polyline) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in polyline.points)
    return f'<polyline points="{points}" fill="none" stroke="{polyline.colour}" stroke-width="2"/>'


def png_address(pixels: Array, wanted_width: float) -> str:
    """Put RGB levels in a data address. A small picture is enlarged, because not every viewer keeps pixels square."""
    image = Image.fromarray(pixels.astype("uint8"))
    factor = max(1, int(wanted_width / image.width))
    enlarged = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    png = io.BytesIO()
    enlarged.save(png, "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _svg_bitmap(bitmap: Bitmap) -> str:
    address = png_address(bitmap.pixels, 2 * bitmap.width)
    return f'<image {_position_attributes(bitmap)} preserveAspectRatio="none" href="{address}"/>'


def _position_attributes(graphic: Rectangle | Bitmap) -> str:
    lengths = {"x": graphic.x, "y": graphic.y, "width": graphic.width, "height": graphic.height}
    return " ".join(f'{name}="{round(length, 1):g}"' for name, length in lengths.items())
