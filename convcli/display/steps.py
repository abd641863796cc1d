"""One layer as a learner follows it: input, col, col_W, product, output; then the same way back."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from convcli.analysis.cells import position_of, sums_at, winner_at
from convcli.display import matrices
from convcli.display.document import Cell, Matrix, Section
from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.source import Source
from convcli.engine.tiles import PLANAR, Tile
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.frames import Frame
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Gradients, Step


def view_of(step: Step, x: Readable, frame: Frame) -> "ConvView | PoolView":
    if isinstance(step, ConvStep):
        return ConvView(step, x, frame)
    assert isinstance(step, PoolStep)
    return PoolView(step, x, frame)


def shape_note(x: Readable, frame: Frame) -> str:
    return str(frame.holding(x.shape).arrange(x.shape))


def shown_source(step: Step, x: Readable) -> Source:
    """Padding that takes no part is shown without a value."""
    source = step.source(x)
    if isinstance(step, PoolStep) and not step.padding_counts and any(step.plan.pad + (step.layer.window.ceil,)):
        return source._replace(dtype=np.dtype(np.float64), fill=-np.inf)
    return source


class _View:
    def __init__(self, step: Step, x: Readable, frame: Frame) -> None:
        self.x, self.frame, self.plan, self.images = x, frame, step.plan, x.shape[0]
        self.source = shown_source(step, x)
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


class ConvView(_View):
    def __init__(self, step: ConvStep, x: Readable, frame: Frame) -> None:
        super().__init__(step, x, frame)
        self.step = step
        # With groups, the first one stands for all.
        self.channels, self.filters = step.kernels.shape[1], step.filters // step.groups
        self.col_w = step.kernels[: self.filters].reshape(self.filters, -1).T
        self.sums = cache(lambda row: sums_at(step, x, position_of(row, step.plan, step.filters)))

    def forward(self, out: Readable, output_frame: Frame) -> Iterator[Section]:
        step = self.step
        yield self._input()
        yield matrices.col_section(self.source, self.channels)._replace(lines=self._group_notes())
        yield Section(
            "col_W",
            f"{self.col_w.shape}: one column per filter, holding its weights",
            matrices=[self._like_col_w(self.col_w)],
        )
        product = self._by_filter(lambda row, column: self.sums(row)[0, column].item())
        yield Section("col @ col_W", f"{product.shape}: each window times each filter, summed", matrices=[product])
        if step.biased and step.bias is not None:
            yield Section("b", f"{step.bias.shape}: added to every row", matrices=[self._filter_row(step.bias)])
        then = (["plus b"] if step.biased else []) + (
            [f"through {step.layer.activation.name}"] if step.layer.activation is not LINEAR else []
        )
        note = ", ".join(
            [
                "the product",
                *(["divided by alpha"] if self.weighted else []),
                *then,
                "folded back into rows and columns",
            ]
        )
        yield matrices.planes("output", f"{shape_note(out, output_frame)}: {note}", out)

    def backward(self, dout: Readable, found: Gradients) -> Iterator[Section]:
        step, training = self.step, self.step.layer.training

        def position(row: int) -> Tile:
            return position_of(row, self.plan, step.filters)

        @cache
        def dsums(row: int) -> Array:
            sums = self.sums(row).astype(np.float64)
            with np.errstate(all="ignore"):
                return step.slope(sums, dout[position(row).slices], position(row)).ravel()[: self.filters]

        matrix = self._by_filter(lambda row, column: dout[position(row).slices][0, column].item())
        yield Section("dout", f"{matrix.shape}: the output's gradient, one row per position", matrices=[matrix])
        name = "dout"
        if step.layer.activation is not LINEAR or training.activity:
            name, penalty = "dz", " and the activity penalty" if training.activity else ""
            note = f"dout{penalty}, back through {step.layer.activation.name}"
            yield Section(
                name,
                f"{matrix.shape}: {note}",
                matrices=[self._by_filter(lambda row, column: dsums(row)[column].item())],
            )
        assert found.dW is not None
        dw = (
            step.layer.turn.apply(step.given._replace(values=found.dW).oihw)[: self.filters].reshape(self.filters, -1).T
        )
        note = f"{found.dW.shape}, shown like col_W: col.T @ {name}" + (
            ", summed over the channels" if step.per_channel and step.filters > 1 else ""
        )
        yield Section(
            "dW", note + (", plus the regularizer's" if training.kernel else ""), matrices=[self._like_col_w(dw)]
        )
        if found.db is not None:
            note = f"{found.db.shape}: the sum of each column of {name}" + (
                ", plus the regularizer's" if training.bias else ""
            )
            yield Section("db", note, matrices=[self._filter_row(found.db)])
        col = matrices.col_matrix(self.source, self.channels)
        dcol = col._replace(cell=lambda row, column: (float(dsums(row) @ self.col_w[column]), col.cell(row, column)[1]))
        yield Section("dcol", f"{dcol.shape}: {name} @ col_W.T", matrices=[dcol])
        yield self._dx(found)

    def _group_notes(self) -> list[str]:
        if self.step.groups == 1:
            return []
        if self.step.per_channel:
            return ["This is channel 0: each channel is filtered on its own. --filters would sum the channels."]
        return [f"This is group 0 of {self.step.groups}: each group has its own col and col_W."]

    def _by_filter(self, value: Callable[[int, int], float]) -> Matrix:
        return matrices.by_position(
            self.plan, self.images, self.filters, lambda row, column: (value(row, column), ""), _filter_label
        )

    def _like_col_w(self, values: Array) -> Matrix:
        row_label = partial(matrices.tap_label, self.plan, self.source.x.shape[1], " ")
        return matrices.of_array(values)._replace(corner="fh,fw", row_label=row_label, column_label=_filter_label)

    def _filter_row(self, values: Array) -> Matrix:
        return matrices.of_array(values[None])._replace(row_label=lambda row: "", column_label=_filter_label)


class PoolView(_View):
    def __init__(self, step: PoolStep, x: Readable, frame: Frame) -> None:
        super().__init__(step, x, frame)
        self.step, self.channels = step, x.shape[1]
        self.winner = cache(lambda row: None if step.layer.average else winner_at(step, x, self._cell(row)))

    def forward(self, out: Readable, output_frame: Frame) -> Iterator[Section]:
        col = self._by_window(self._window_cell)
        yield self._input()
        yield Section("col", f"{col.shape}: one row per output value, holding its window", matrices=[col])
        taken = "average" if self.step.layer.average else "maximum"
        yield matrices.planes(
            "output", f"{shape_note(out, output_frame)}: each row's {taken}, folded back into rows and columns", out
        )

    def backward(self, dout: Readable, found: Gradients) -> Iterator[Section]:
        @cache
        def shares(row: int) -> Array:
            cell = self._cell(row)
            return pooling.gradient_col(
                self.step.job(self.x), cell, dout[cell.slices].astype(np.float64), Scratch(), PLANAR
            ).ravel()

        column = self._by_window(lambda row, _: (dout[self._cell(row).slices].item(), ""))
        column = column._replace(shape=(column.shape[0], 1), column_label=lambda _: "dout")
        yield Section("dout", f"{column.shape}: the output's gradient, one row per window", matrices=[column])
        dcol = self._by_window(lambda row, tap: (shares(row)[tap].item(), self._window_cell(row, tap)[1]))
        how = (
            "shared evenly among its window's cells"
            if self.step.layer.average
            else "given to the cell that won its window"
        )
        yield Section("dcol", f"{dcol.shape}: each gradient, {how}", matrices=[dcol])
        yield self._dx(found)

    def _cell(self, row: int) -> Tile:
        position, channel = divmod(row, self.channels)
        return position_of(position, self.plan, 0)._replace(channels=range(channel, channel + 1))

    def _window_cell(self, row: int, tap: int) -> Cell:
        position, channel = divmod(row, self.channels)
        value, mark = matrices.window_cell(self.source, position, channel * self.plan.taps + tap)
        return value, "winner" if tap == self.winner(row) else mark

    def _by_window(self, cell: Callable[[int, int], Cell]) -> Matrix:
        matrix = matrices.by_position(
            self.plan, self.images, self.plan.taps, cell, partial(matrices.tap_label, self.plan, 1, "")
        )
        if self.channels == 1:
            return matrix
        return matrix._replace(
            shape=self.step.costs.col_shape,
            corner=f"{matrix.corner} c",
            row_label=lambda row: f"{matrix.row_label(row // self.channels)} c{row % self.channels}",
        )


def _filter_label(column: int) -> str:
    return f"f{column}"
