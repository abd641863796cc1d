"""Writing the figure of `--figure`, and playing that of `--play`."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np

from convcli.cli.building import Builder
from convcli.cli.flags import as_typed
from convcli.cli.jobs.outputs import Guard
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import FigureOptions, FilterAndWindowFlags
from convcli.costs import Costs
from convcli.display.document import Section
from convcli.display.shapes import NetworkOutline
from convcli.display.summary import source_name
from convcli.display.terminal import show
from convcli.errors import ConvError
from convcli.figures.description import Figure
from convcli.figures.files import figure_format, write_figure, write_still
from convcli.figures.handout import StillFigure
from convcli.figures.network_drawing import network_drawing
from convcli.figures.network_table import network_handout, network_table
from convcli.figures.playing import play
from convcli.figures.scenes import figure_of
from convcli.files.outbox import Outbox
from convcli.geometry import Shape
from convcli.layout import Layout
from convcli.loading import file_of
from convcli.network.inputs import Input
from convcli.network.network import Network

DeliveredFigure = tuple[list[tuple[str, str]], Callable[[TextIO], None] | None]
"""The summary's lines, and the function that plays the figure once they are printed."""


def public_name(argument: str) -> str:
    """Name an input without the user's folders, because a figure is made for showing to others."""
    path = file_of(argument) if argument else None
    if not isinstance(path, Path):
        return source_name(as_typed(argument))
    return argument[argument.rfind(path.name) :]


def deliver_figure(figure: Figure, options: FigureOptions, outbox: Outbox, source: str = "") -> DeliveredFigure:
    """Write the figure if --figure is given. It is played later, by the caller."""
    lines = []
    if options.figure is not None:
        path = Path(options.figure)
        with outbox.open(path) as file:
            write_figure(file, figure_format(path), figure, public_name(source), options.delay)
        lines.append(_summary_line(figure.title, path, options))
    if figure.is_exercise and figure.is_partial:
        lines.append(
            ("note", "the exercise shows only a part of the layer. Check that it has all that its results need")
        )
    return lines, partial(play, figure) if options.play else None


def write_network(outline: NetworkOutline, options: FigureOptions, outbox: Outbox) -> list[tuple[str, str]]:
    """Write the figure of a network, and return the summary's lines."""
    assert options.figure is not None
    path = Path(options.figure)
    table = network_table(outline, options.blank)
    with outbox.open(path) as file:
        write_still(file, figure_format(path), StillFigure(network_drawing(table), network_handout(table)))
    return [_summary_line(table.title, path, options)]


def _summary_line(title: str, path: Path, options: FigureOptions) -> tuple[str, str]:
    kind = ", as an exercise" if options.blank else ""
    return "figure", f"{title.lower()}{kind} -> {path}"


def require_not_a_source(path: Path, sources: Iterable[Path | int | None]) -> None:
    """Refuse a figure's name if it is one of the files that the figure is made from."""
    if Guard([file for file in sources if file is not None], force=False).is_input(path):
        raise ConvError(f"the figure would overwrite {path}, which is an input", "Choose another name for the figure.")


def show_network(
    outline: NetworkOutline, options: FigureOptions, sources: Iterable[Path | int | None], quiet: bool
) -> None:
    """Draw the figure of `shape` for a network, which was read from the files `sources`."""
    assert options.figure is not None
    require_not_a_source(Path(options.figure), sources)
    with Outbox() as outbox:
        lines = write_network(outline, options, outbox)
    if not quiet:
        show([Section(), Section(facts=lines)], sys.stdout)


def show_geometry(
    costs: Costs, shape: Shape, settings: FilterAndWindowFlags, options: FigureOptions, quiet: bool
) -> None:
    """Draw the figure of `shape`. That command has no values, so zeros stand in for them."""
    (description,) = Builder().descriptions([LayerLine("conv", settings)], numbered=False)
    description = description.replace(size=costs.geometry.size, filters=costs.output[1], kernel_initializer="zeros")
    rank = len(costs.geometry)
    layout = Layout(rank, channels_last=False, ndim=rank).holding(shape)
    zeros = np.broadcast_to(np.float32(0), layout.to_user_axes(shape))
    network = Network(Input(zeros, layout.name), layout, [description])
    with Outbox() as outbox:
        lines, play_figure = deliver_figure(figure_of(network, bare=True, with_col=options.col), options, outbox)
    if not quiet:
        show([Section(), Section(facts=lines)], sys.stdout)
    if play_figure:
        play_figure(sys.stdout)
