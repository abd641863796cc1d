"""The steps of a convolution."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from convcli.analysis.cells import position_of, sums_at
from convcli.display import matrices
from convcli.display.document import Matrix, Section
from convcli.display.steps.view import View, shape_note
from convcli.engine.arrays import Array, Readable
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.frames import Frame
from convcli.layers.step import Gradients


class ConvView(View):
    def __init__(self, step: ConvStep, x: Readable, frame: Frame) -> None:
        super().__init__(step, x, frame)
        self.step = step
        # With groups, the first one stands for all.
        self.channels, self.filters = step.kernels.shape[1], step.filters // step.groups
        self.col_w = self._columns(step.kernels)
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

        @cache
        def dsums(row: int) -> Array:
            position, sums = self._position(row), self.sums(row).astype(np.float64)
            with np.errstate(all="ignore"):
                return step.slope(sums, dout[position.slices], position).ravel()[: self.filters]

        name, matrix = "dout", self._by_filter(lambda row, column: dout[self._position(row).slices][0, column].item())
        yield Section(name, f"{matrix.shape}: the output's gradient, one row per position", matrices=[matrix])
        if step.layer.activation is not LINEAR or training.activity:
            name, matrix = "dz", self._by_filter(lambda row, column: dsums(row)[column].item())
            sources = "dout and the activity penalty" if training.activity else "dout"
            yield Section(
                name, f"{matrix.shape}: {sources}, back through {step.layer.activation.name}", matrices=[matrix]
            )
        yield from self._parameter_gradients(found, name)
        col = matrices.col_matrix(self.source, self.channels)
        dcol = col._replace(cell=lambda row, column: (float(dsums(row) @ self.col_w[column]), col.cell(row, column)[1]))
        yield Section("dcol", f"{dcol.shape}: {name} @ col_W.T", matrices=[dcol])
        yield self._dx(found)

    def _parameter_gradients(self, found: Gradients, source: str) -> Iterator[Section]:
        step, training, penalty = self.step, self.step.layer.training, ", plus the regularizer's"
        assert found.dW is not None
        applied = step.layer.turn.apply(step.given._replace(values=found.dW).oihw)
        note = f"{found.dW.shape}, shown like col_W: col.T @ {source}"
        note += ", summed over the channels" if step.per_channel and step.filters > 1 else ""
        yield Section(
            "dW", note + (penalty if training.kernel else ""), matrices=[self._like_col_w(self._columns(applied))]
        )
        if found.db is not None:
            note = f"{found.db.shape}: the sum of each column of {source}"
            yield Section("db", note + (penalty if training.bias else ""), matrices=[self._filter_row(found.db)])

    def _position(self, row: int) -> Tile:
        return position_of(row, self.plan, self.step.filters)

    def _columns(self, weights: Array) -> Array:
        return weights[: self.filters].reshape(self.filters, -1).T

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


def _filter_label(column: int) -> str:
    return f"f{column}"
