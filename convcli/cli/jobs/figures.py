"""Writing the figure of `--figure`, and playing that of `--play`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np

from convcli.cli.building import Builder
from convcli.cli.flags import as_typed
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import FigureOptions, FilterAndWindowFlags
from convcli.costs import Costs
from convcli.display.document import Section
from convcli.display.summary import source_name
from convcli.display.terminal import show
from convcli.figures.description import Figure
from convcli.figures.files import figure_format, write_figure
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
            write_figure(file, figure_format(path), figure, public_name(source))
        lines.append(("figure", f"{figure.title.lower()} -> {path}"))
    return lines, partial(play, figure) if options.play else None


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
