"""Writing a figure in the format that a file's ending names."""

from pathlib import Path
from typing import BinaryIO

from convcli.errors import ConvError
from convcli.figures import page, raster
from convcli.figures.description import Figure
from convcli.figures.drawing import Drawing, as_svg
from convcli.figures.layout import Sheet

FORMATS = ("gif", "png", "svg", "html")


def figure_format(path: Path) -> str:
    if (name := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise ConvError(
            f"a figure cannot be written as {path.name or path}", "End its name in .gif, .png, .svg or .html."
        )
    return name


def write_figure(file: BinaryIO, name: str, figure: Figure, source: str = "") -> None:
    """`source` names the input."""
    sheet = Sheet(figure, is_still=name in ("png", "svg"))
    if name == "html":
        file.write(
            page.as_page(
                page.interactive(sheet, source), f"{figure.title} of {source}" if source else figure.title
            ).encode()
        )
    elif name == "gif":
        raster.write_gif(file, [sheet.drawing(step, texts) for step, texts in figure.frames()])
    else:
        write_drawing(file, name, sheet.drawing(figure.still, {}))


def write_drawing(file: BinaryIO, name: str, drawing: Drawing) -> None:
    if name == "gif":
        raster.write_gif(file, [drawing])
    elif name == "png":
        raster.write_png(file, drawing)
    else:
        file.write(
            (as_svg(drawing) if name == "svg" else page.as_page(page.still(drawing), drawing.description)).encode()
        )
