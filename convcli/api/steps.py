"""A layer's work, to look at: as tables when it is printed, and as a figure in a notebook."""

import io
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli.api.running import one_layer, with_arguments, working
from convcli.display import summary, walkthrough
from convcli.display.document import Section
from convcli.display.terminal import show
from convcli.display.worked import explained
from convcli.engine.arrays import Array
from convcli.explain.stages import find_stage
from convcli.figures import files, page
from convcli.figures.description import Figure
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
        dout = settings.pop("dout", None)
        explain = settings.pop("explain", None)
        self._threads = settings.pop("threads", None)
        self._explain = explain if explain is None or isinstance(explain, str) else commas(np.ravel(explain))
        self.dx: Array | None = None
        self.dW: Array | None = None
        self.db: Array | None = None
        with working(self._threads):
            # The arrays are copied, so that the steps stay the same after the caller has changed them.
            settings = {name: copy(without_torch(value)) for name, value in settings.items()}
            network = one_layer(kind, np.array(real_array(x, "x")), None, **settings)
            upstream = None if dout is None else network.upstream(_dout_array(dout, network.output_shape))
            self._run = run = Run(network, upstream)
            self.output = run.compute()
            if upstream is not None:
                self.dx = run.dx
                _, self.dW, self.db = run.backward.layers[0]
            self._explanation: list[Section] = []
            if self._explain is not None:
                _, self._explanation = explained(run, self._explain)

    @property
    def col(self) -> Array:
        return self._forward_stage("col")

    @property
    def col_W(self) -> Array:
        return self._forward_stage("col_W")

    def save(
        self, path: str | PathLike[str], col: bool = True, *, blank: bool = False, delay: float | None = None
    ) -> None:
        """Write the figure as .gif, .png, .svg, .html, .md or .tex.

        Without `col`, it has no matrices. `blank` leaves out every result, and `delay` is the seconds for each step.
        """
        format_name = files.figure_format(Path(path))
        files.check_delay(delay, format_name)
        figure = self._figure(col, blank)
        with Outbox() as outbox, outbox.open(Path(path)) as file:
            files.write_figure(file, format_name, figure, delay=delay)

    def __repr__(self) -> str:
        text = io.StringIO()
        with working(self._threads):
            sections = self._explanation or self._tables()
            # An empty pass leaves the backend and the statistics out of the summary.
            facts = list(summary.layer_facts(self._run.network, Forward([], {}, {})))
            show([Section(facts=facts), *sections], text)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str | None:
        """Return the figure for a notebook. Edge strength has none, so the notebook then shows the tables."""
        if self._run.network.layers[0].reduction.operation == "hypot":
            return None
        return page.interactive(self._figure())

    def _forward_stage(self, name: str) -> Array:
        return find_stage(Run(self._run.network), name).values()

    def _tables(self) -> list[Section]:
        run = self._run
        sections = list(walkthrough.forward(run.network, run.tensors, every_step=True))
        if run.dout is not None:
            sections += walkthrough.backward_steps(run.network, run.tensors, run.backward, None)
        return sections

    def _figure(self, with_col: bool = True, blank: bool = False) -> Figure:
        with working(self._threads):
            backward = None if self._run.dout is None else self._run.backward
            return figure_of(self._run.network, backward, self._explain, with_col=with_col, blank=blank)


def conv_steps(x: ArrayLike, w: ArrayLike | None = None, b: ArrayLike | None = None, **settings: Any) -> Steps:
    """`conv`, step by step. `dout` adds the backward pass, and `explain` picks a value, such as (0, 1) or "dW:0,1"."""
    return Steps("conv", x, with_arguments(settings, kernel=w, bias=b))


def pool_steps(x: ArrayLike, size: Sizes | None = None, **settings: Any) -> Steps:
    """`max_pool` or, with `mode="avg"`, `avg_pool`, step by step. `dout` and `explain` are as in `conv_steps`."""
    return Steps("pool", x, with_arguments(settings, size=size))


def _dout_array(dout: ArrayLike, output_shape: Shape) -> Array:
    """Copy the user's `dout`, which may be the word "ones"."""
    if isinstance(dout, str) and dout == "ones":
        return np.ones(output_shape, np.int32)
    return np.array(real_array(dout, "dout"))
