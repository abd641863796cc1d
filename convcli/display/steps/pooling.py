"""The steps of pooling."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from convcli.analysis.cells import position_of, winner_at
from convcli.display import matrices
from convcli.display.document import Cell, Matrix, Section
from convcli.display.steps.view import View, shape_note
from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.tiles import PLANAR, Tile
from convcli.layers.frames import Frame
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Gradients


class PoolView(View):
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
