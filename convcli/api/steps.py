"""A layer's work, to look at: as tables when it is printed, and as a figure in a notebook."""

import io
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli.api.running import one_layer, with_own, working
from convcli.display import summary, walkthrough
from convcli.display.document import Section
from convcli.display.terminal import show
from convcli.display.worked import explained
from convcli.engine.arrays import Array, Readable
from convcli.explain.stages import find_stage
from convcli.figures import files, page
from convcli.figures.description import Figure
from convcli.figures.layout import Sheet
from convcli.figures.scenes import figure_of
from convcli.files.outbox import Outbox
from convcli.geometry import Shape
from convcli.layers.dtypes import real_array, without_torch
from convcli.network.network import Forward
from convcli.network.run import Run
from convcli.notation import Sizes, commas


class Steps:
    """What `conv_steps` and `pool_steps` return. `output` is the result, and `dx`, `dW` and `db` follow from `dout`."""

    def __init__(self, kind: str, x: ArrayLike, settings: dict[str, Any]) -> None:
        dout, explain, self._threads = (settings.pop(name, None) for name in ("dout", "explain", "threads"))
        self._explain = explain if explain is None or isinstance(explain, str) else commas(np.ravel(explain))
        with working(self._threads):
            # Copies, so that it shows the same after the caller's arrays have changed.
            own = {name: copy(without_torch(value)) for name, value in settings.items()}
            self._network = network = one_layer(kind, np.array(real_array(x, "x")), None, **own)
            self.output = network.result()
            self._tensors: list[Readable] = [network.x, network.output_layout.to_engine(self.output)]
            upstream = None if dout is None else network.upstream(_ones_or(dout, network.output_shape))
            self._backward = None if upstream is None else network.backward(self._tensors, upstream)
            self._answer = [] if self._explain is None else explained(network, upstream, self._explain)[1]
        found = self._backward.layers[0] if self._backward else None
        self.dx = found and network.layout.from_engine(found.inputs[0])
        self.dW, self.db = found and found.dW, found and found.db

    @property
    def col(self) -> Array:
        return find_stage(Run(self._network), "col").values()

    @property
    def col_W(self) -> Array:
        return find_stage(Run(self._network), "col_W").values()

    def save(self, path: str | PathLike[str], col: bool = True) -> None:
        """Write the figure as .gif, .png, .svg or .html; without `col`, it has no matrices."""
        name, figure = files.figure_format(Path(path)), self._figure(col)
        with Outbox() as outbox, outbox.open(Path(path)) as file:
            files.write_figure(file, name, figure)

    def __repr__(self) -> str:
        network, sections = self._network, self._answer
        with working(self._threads):
            if not sections:
                sections = list(walkthrough.forward(network, self._tensors, every_step=True))
                sections += (
                    walkthrough.backward_steps(network, self._tensors, self._backward, None) if self._backward else []
                )
            show(
                [Section(facts=list(summary.layer_facts(network, Forward([], {}, {})))), *sections],
                text := io.StringIO(),
            )
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str | None:
        """None leaves a notebook with the tables."""
        return None if self._network.descriptions[0].kind == "edges" else page.interactive(Sheet(self._figure()))

    def _figure(self, with_col: bool = True) -> Figure:
        with working(self._threads):
            return figure_of(self._network, self._backward, self._explain, with_col=with_col)


def conv_steps(x: ArrayLike, w: ArrayLike | None = None, b: ArrayLike | None = None, **settings: Any) -> Steps:
    """`conv`, step by step. `dout` adds the backward pass, and `explain` picks a value, such as (0, 1) or "dW:0,1"."""
    return Steps("conv", x, with_own(settings, kernel=w, bias=b))


def pool_steps(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Steps:
    """`max_pool` or, with `mode="avg"`, `avg_pool`, step by step. `dout` and `explain` are as in `conv_steps`."""
    return Steps("pool", x, with_own(settings, size=size))


def _ones_or(dout: ArrayLike, shape: Shape) -> Array:
    return np.ones(shape, np.int32) if isinstance(dout, str) and dout == "ones" else np.array(real_array(dout, "dout"))
