"""A drawing as SVG. Its numbers stay text, and it uses no style sheet, which slide programs would ignore."""

import base64
import io
from html import escape

from PIL import Image

from convcli.display.document import printable
from convcli.display.figures.drawing import PAPER, Drawing, Picture, Rectangle, Shape, Stroke, Text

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
