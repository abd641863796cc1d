"""The list of named kernels, and one kernel's weights."""

from convcli.display import matrices
from convcli.display.document import Listing, Section, figure
from convcli.layers.kernels import PURPOSES
from convcli.layers.weights import Weights


def listing() -> Section:
    return Section(listing=Listing(["name", "what it does"], list(PURPOSES.items()), left_aligned=2))


def weights_section(name: str, weights: Weights) -> Section:
    note = f"{weights.values.shape}, sum {figure(round(weights.values.sum().item(), 12))}"
    return matrices.planes(name, note, weights.standard, first="filter")
