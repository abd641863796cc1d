"""`kernels`."""

import sys
from pathlib import Path

from convcli.cli.jobs.targets import Guard
from convcli.display import kernels
from convcli.display.document import Section
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.formats.kernels import read_kernel
from convcli.formats.outbox import Outbox
from convcli.formats.vectors import jsonable
from convcli.formats.watch import file_of
from convcli.layers.kernels import PURPOSES
from convcli.layers.weight_orders import weights_alone
from convcli.layers.weights import Weights


def list_kernels(as_json: bool) -> None:
    if as_json:
        show_json({"kernels": PURPOSES}, sys.stdout)
    else:
        show([kernels.listing()], sys.stdout)


def show_kernel(name: str, order: str | None, figure: str | None, as_json: bool) -> None:
    kernel = read_kernel(name).array
    facts = {"name": name, "shape": kernel.shape}
    if figure is not None:
        _draw(name, weights_alone(kernel, order), Path(figure))
    if as_json:
        show_json(facts | ({"kernel": jsonable(kernel)} if figure is None else {"figure": figure}), sys.stdout)
    elif figure is not None:
        show([Section(facts=[("figure", f"{name} {kernel.shape} -> {figure}")])], sys.stdout)
    else:
        show([kernels.weights_section(name, weights_alone(kernel, order))], sys.stdout)


def _draw(name: str, weights: Weights, path: Path) -> None:
    from convcli.cli.jobs.figures import public_name
    from convcli.display.figures.files import figure_format, write_drawing
    from convcli.display.figures.filters import weights_drawing

    format_name = figure_format(path)
    if Guard([file for file in [file_of(name)] if file is not None], force=False).is_input(path):
        raise ConvError(f"{path} is the kernel, and would be overwritten", "Choose another name.")
    with Outbox() as outbox, outbox.open(path) as file:
        write_drawing(file, format_name, weights_drawing(public_name(name), weights))
