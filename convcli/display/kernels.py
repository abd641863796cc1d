"""The list of named kernels, and one kernel's weights."""

import sys

from convcli.display import matrices
from convcli.display.document import Listing, Section, figure
from convcli.display.terminal import show, show_json
from convcli.formats.kernels import read_kernel
from convcli.formats.vectors import jsonable
from convcli.layers import kernels
from convcli.layout import Layout


def print_kernels(name: str | None, as_json: bool) -> None:
    purposes = kernels.SIZED | {known: purpose for known, (purpose, _) in kernels.FIXED.items()}
    if name is None:
        facts: dict[str, object] = {"kernels": purposes}
        section = Section(listing=Listing(["name", "what it does"], list(purposes.items()), left_aligned=2))
    else:
        kernel = read_kernel(name).array
        facts = {"name": name, "shape": kernel.shape, "kernel": jsonable(kernel)}
        note = f"{kernel.shape}, sum {figure(round(kernel.sum().item(), 12))}"
        section = matrices.planes(name, note, Layout.named("channels_first", kernel.shape).to_engine(kernel))
    if as_json:
        show_json(facts, sys.stdout)
    else:
        show([section], sys.stdout)
