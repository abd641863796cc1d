"""What the panels of a figure hold, said for a reader who has not met names such as `col` and `dout`."""

from convcli.explain.excerpt import Excerpt
from convcli.figures.description import Panel
from convcli.figures.panels import Equation

_PRODUCT = "The sign @ means matrix multiplication."


def with_meanings(equations: list[Equation], excerpt: Excerpt, is_backward: bool) -> list[Equation]:
    """Give the panels their meanings. Of several panels with the same title, only the first gets one."""
    meanings = _meanings(excerpt, is_backward)
    return [
        [part._replace(meaning=meanings.pop(part.title, "")) if isinstance(part, Panel) else part for part in parts]
        for parts in equations
    ]


def _meanings(excerpt: Excerpt, is_backward: bool) -> dict[str, str]:
    """Return the meaning of each panel, by its title."""
    layer = excerpt.layer
    is_transposed = layer.description.transposed
    # The filters of a transposed layer's matrices are the input's channels, and the other way round.
    filters = "input channel (c0, c1, …)" if is_transposed else "filter (f0, f1, …)"
    meanings = {
        "dout": "The gradient of the loss with respect to the output. It comes back from the next layer.",
        "dz": "The gradient from the next layer (dout), after it has gone back through the activation.",
        "dx": "The gradient of the loss with respect to the input.",
        "dW": "The gradient of the loss with respect to the kernel's weights.",
        "sums": "The result before the bias, the activation and any rounding.",
        "x": "The input, with one row for each position.",
        "col_W": f"The kernel, written as one column for each {filters}. {_PRODUCT}",
        "col_W.T": f"The kernel, written as one row for each {filters}. {_PRODUCT}",
        "col @ col_W": "A row of col times a column of col_W gives the sum for one window.",
    }
    matrix = "dcol" if is_backward else "col"
    if is_backward == is_transposed:
        source = "dout" if is_backward else "the input"
        meanings[matrix] = f"Each row is one window of {source}, written in a line. This is called im2col."
    else:
        target = "dx" if is_backward else "the output"
        meanings[matrix] = f"Each row is added to one window of {target}. This is called col2im."
    meanings[matrix] += " A row's label is its window's position."
    if len(excerpt.group_channels) > 1:
        first = excerpt.channels[0]
        meanings[matrix] += f" f{first} is filter {first}." if is_transposed else f" c{first} is channel {first}."
    if layer.reduction.is_pooling:
        noun = layer.reduction.noun
        meanings[noun] = f"The {noun} of each row of col. c{excerpt.filter} is channel {excerpt.filter}."
    return meanings
