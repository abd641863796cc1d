"""Writing a figure in the format that a file's extension names."""

from numbers import Real
from pathlib import Path
from typing import BinaryIO

from convcli.errors import ConvError, setting
from convcli.figures import latex, markdown, page, raster
from convcli.figures.description import Figure
from convcli.figures.drawing import Drawing, as_svg
from convcli.figures.handout import StillFigure, handout_of
from convcli.figures.layout import Sheet

FORMATS = ("gif", "png", "svg", "html", "md", "tex")

_ANIMATED_FORMATS = ("gif", "html")
_MIN_DELAY = 0.02  # Browsers slow down a GIF whose frames are shorter.
_MAX_DELAY = 600  # A GIF cannot hold much more.


def figure_format(path: Path) -> str:
    """Return the format that a path's extension names, which must be one of `FORMATS`."""
    extension = path.suffix.lower().removeprefix(".")
    if extension not in FORMATS:
        message = f"a figure cannot be written as {path.name or path}"
        raise ConvError(message, "End its name in .gif, .png, .svg, .html, .md or .tex.")
    return extension


def check_delay(delay: float | None, format_name: str) -> None:
    """Refuse a time for each step that this format cannot keep to."""
    if delay is None:
        return
    if format_name not in _ANIMATED_FORMATS:
        message = f"{setting('delay')} sets the pace of an animation, but a .{format_name} file does not move"
        raise ConvError(message, "End the figure's name in .gif or .html.")
    if not isinstance(delay, Real) or not _MIN_DELAY <= delay <= _MAX_DELAY:
        message = f"{setting('delay')} must be from {_MIN_DELAY} to {_MAX_DELAY} seconds, not {delay!r}"
        raise ConvError(message, f"For example, {setting('delay', 0.5)} shows two steps in a second.")


def write_figure(
    file: BinaryIO, format_name: str, figure: Figure, source: str = "", delay: float | None = None
) -> None:
    """Write a layer's figure. `source` is the name of the input, and `delay` the seconds for each step."""
    if format_name == "md":
        file.write(markdown.as_markdown(handout_of(figure, markdown.PADDING_LOOK, source)).encode())
    elif format_name == "tex":
        file.write(latex.as_latex(handout_of(figure, latex.PADDING_LOOK, source)).encode())
    elif format_name == "html":
        title = f"{figure.title} of {source}" if source else figure.title
        file.write(page.html_document(page.interactive(figure, source, delay), title).encode())
    elif format_name == "gif":
        sheet = Sheet(figure)
        raster.write_gif(file, [sheet.drawing(step, box_texts) for step, box_texts in figure.frames()], delay)
    else:
        _write_drawing(file, format_name, Sheet(figure, is_still=True).drawing(figure.still, {}))


def write_still(file: BinaryIO, format_name: str, figure: StillFigure) -> None:
    """Write a figure that has no animation, in any of the `FORMATS`."""
    if format_name == "md":
        file.write(markdown.as_markdown(figure.handout).encode())
    elif format_name == "tex":
        file.write(latex.as_latex(figure.handout).encode())
    else:
        _write_drawing(file, format_name, figure.drawing)


def _write_drawing(file: BinaryIO, format_name: str, drawing: Drawing) -> None:
    if format_name == "gif":
        raster.write_gif(file, [drawing])
    elif format_name == "png":
        raster.write_png(file, drawing)
    elif format_name == "svg":
        file.write(as_svg(drawing).encode())
    else:
        file.write(page.html_document(page.still_fragment(drawing), drawing.description).encode())
