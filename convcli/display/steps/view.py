"""What the steps of convolution and pooling have in common."""

import numpy as np

from convcli.display import matrices
from convcli.display.document import Section
from convcli.engine.arrays import Readable
from convcli.engine.source import Source
from convcli.layers.frames import Frame
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Gradients, Step


def shape_note(x: Readable, frame: Frame) -> str:
    return str(frame.holding(x.shape).arrange(x.shape))


def _shown_source(step: Step, x: Readable) -> Source:
    """Padding that takes no part is shown without a value."""
    source = step.source(x)
    if isinstance(step, PoolStep) and not step.padding_counts and any(step.plan.pad + (step.layer.window.ceil,)):
        return source._replace(dtype=np.dtype(np.float64), fill=-np.inf)
    return source


class View:
    def __init__(self, step: Step, x: Readable, frame: Frame) -> None:
        self.x, self.frame, self.plan, self.images = x, frame, step.plan, x.shape[0]
        self.source = _shown_source(step, x)
        self.weighted = step.alpha == "weighted"

    def _input(self) -> Section:
        note = (
            shape_note(self.x, self.frame)
            + (", with its padding" if any(self.plan.pad) else "")
            + (", colour times alpha" if self.weighted else "")
        )
        return matrices.planes("input", note, self.source.x, self.source)

    def _dx(self, found: Gradients) -> Section:
        note = f"{shape_note(found.dx, self.frame)}: col2im(dcol), each cell added to the input cell that it came from"
        return matrices.planes("dx", note, found.dx)
