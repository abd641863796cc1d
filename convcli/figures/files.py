"""Writing a figure in the format that a file's extension names."""

from pathlib import Path
from typing import BinaryIO

from convcli.errors import ConvError
from convcli.figures import page, raster
from convcli.figures.description import Figure
from convcli.figures.drawing import Drawing, as_svg
from convcli.figures.layout import Sheet

FORMATS = ("gif", "png", "svg", "html")


def figure_format(path: Path) -> str:
    """Return the format that a path's extension names, which must be one of `FORMATS`."""
    extension = path.suffix.lower().removeprefix(".")
    if extension not in FORMATS:
        message = f"a figure cannot be written as {path.name or path}"
        raise ConvError(message, "End its name in .gif, .png, .svg or .html.")
    return extension


def write_figure(file: BinaryIO, format_name: str, figure: Figure, source: str = "") -> None:
    """Write a figure as an interactive page, an animation or a still picture. `source` is the name of the input."""
    if format_name == "html":
        title = f"{figure.title} of {source}" if source else figure.title
        file.write(page.html_document(page.interactive(figure, source), title).encode())
    elif format_name == "gif":
        sheet = Sheet(figure)
        raster.write_gif(file, [sheet.drawing(step, box_texts) for step, box_texts in figure.frames()])
    else:
        write_drawing(file, format_name, Sheet(figure, is_still=True).drawing(figure.still, {}))


def write_drawing(file: BinaryIO, format_name: str, drawing: Drawing) -> None:
    """Write one still picture in any of the `FORMATS`."""
    if format_name == "gif":
        raster.write_gif(file, [drawing])
    elif format_name == "png":
        raster.write_png(file, drawing)
    elif format_name == "svg":
        file.write(as_svg(drawing).encode())
    else:
        file.write(page.html_document(page.still_fragment(drawing), drawing.description).encode())
