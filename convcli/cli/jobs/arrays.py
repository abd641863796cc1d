"""The jobs without layers: show, im2col and col2im."""

from collections.abc import Iterator
from typing import Any

from convcli.analysis.problem import Problem, Reading, pose
from convcli.cli.jobs import results
from convcli.cli.jobs.batch import Job, Report, shape_facts
from convcli.cli.options.files import InputOptions, OutputOptions
from convcli.display import matrices, summary
from convcli.display.document import Section
from convcli.display.preview import describe_range, preview
from convcli.display.shapes import describe_window, unread_note
from convcli.engine.arrays import Array, extent
from convcli.engine.source import Source
from convcli.errors import ConvError
from convcli.formats.outbox import Outbox, anywhere
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PICTURE_FORMATS, Destination
from convcli.geometry import Pair, Plan, Shape, Window
from convcli.layers import layouts, unfolding
from convcli.layers.frames import Frame
from convcli.notation import times

_PREVIEW_FROM_SIDE = 12


class _ArrayJob(Job):
    def deliver(
        self, problem: Problem, destination: Destination | None, outbox: Outbox
    ) -> tuple[dict[str, Any], list[tuple[str, str]]]:
        """Write a problem without layers, or put it in the JSON. Returns the facts and the summary's last lines."""
        facts, notes = shape_facts(problem), []
        if destination:
            notes = results.produce(problem, outbox, destination, self.style, keep=False).notes
        elif self.options.json:
            results.require_printable(problem.output_shape)
            facts["output"] = results.as_json(problem, problem.x)
        return facts, [*summary.output_facts(problem, destination.name if destination else ""), *notes]


class ShowJob(_ArrayJob):
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        problem, has_layout = self._pose(tensor, destination)
        facts, written = self.deliver(problem, destination, outbox)
        lines = list(summary.input_facts(name, problem, has_layout))
        if destination:
            lines += written
        elif not self.reading.scaling:
            facts["range"] = extent(tensor.array)
            lines.append(("range", describe_range(tensor.array, facts["range"])))
        sections = self._sections(Section(facts=lines), problem, has_layout)
        return Report(facts if has_layout else facts | {"layout": None}, sections)

    def _pose(self, tensor: Tensor, destination: Destination | None) -> tuple[Problem, bool]:
        try:
            return pose(tensor, self.reading), True
        except ConvError:
            scaling, makes_picture = self.reading.scaling, destination and destination.format in PICTURE_FORMATS
            per_channel = self.reading.bgr or (scaling and max(each.size for each in scaling) > 1)
            if makes_picture or per_channel or self.reading.output_layout:
                raise
        # Nothing here depends on which axis holds the channels, so it is left open.
        return pose(tensor, self.reading._replace(layout="nchw")), False

    def _sections(self, head: Section, problem: Problem, has_layout: bool) -> Iterator[Section]:
        yield head
        if not self.shows_steps:
            return
        values = matrices.planes("values", str(problem.input_shape), problem.x)
        if not has_layout:
            leading = "0, " * (problem.frame.rank - 3)
            titled = [each._replace(title=f"[{leading}{index}]") for index, each in enumerate(values.matrices)]
            values = values._replace(note="the last two axes; --layout would name them", matrices=titled)
        yield values
        if has_layout and (problem.tensor.picture or min(problem.x.shape[2:]) >= _PREVIEW_FROM_SIDE):
            yield preview(problem)


class Im2colJob(_ArrayJob):
    def __init__(self, size: Pair, window: Window, input_options: InputOptions, options: OutputOptions) -> None:
        super().__init__(input_options, options)
        self.size, self.window = size, window

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        problem = pose(tensor, self.reading, fits=lambda shape: self.window.bind(shape[2:], self.size))
        source = unfolding.padded(problem.x, self.size, self.window)
        shape = source.plan.col_shape(*problem.x.shape[:2])
        facts: dict[str, Any] = {}
        lines = [("output", f"{shape} {source.dtype}")]
        if destination or self.options.json:
            if destination is None:
                results.require_printable(shape)
            facts, lines = self.deliver(
                pose(Tensor(unfolding.im2col(source, anywhere), "npy"), Reading()), destination, outbox
            )
        head = Section(facts=[*summary.input_facts(name, problem), *_window_facts(source.plan, self.window), *lines])
        facts |= {"input_shape": problem.input_shape, "layout": problem.frame.layout}
        return Report(facts, self._sections(head, problem, source))

    def _sections(self, head: Section, problem: Problem, source: Source) -> Iterator[Section]:
        yield head
        if self.shows_steps:
            yield matrices.planes("input", str(problem.input_shape), problem.x, source)
            yield matrices.col_section(source, problem.x.shape[1])


class Col2imJob(_ArrayJob):
    def __init__(
        self, shape: Shape, size: Pair, window: Window, input_options: InputOptions, options: OutputOptions
    ) -> None:
        super().__init__(input_options, options)
        self.shape, self.size, self.window = shape, size, window

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        col, layout, reason = tensor.array, self.reading.layout, ""
        if layout is None and len(self.shape) > 2:
            layout, reason = layouts.infer(self.shape, lambda layout: self._plan(col, layout))
        frame, (shape, plan) = Frame(layout or "nhwc", len(self.shape)), self._plan(col, layout or "nhwc")
        x = frame.from_engine(unfolding.col2im(col, shape, plan, self.window.border.mode, frame.order, anywhere))
        problem = pose(Tensor(x, "npy"), self.reading._replace(layout=frame.layout))
        facts, lines = self.deliver(problem, destination, outbox)
        layout_line = [("layout", f"{frame.layout}: {reason}" if reason else frame.layout)] if frame.rank > 2 else []
        head = Section(
            facts=[
                ("input", f"{name}: {col.shape} {col.dtype.name}"),
                *layout_line,
                *_window_facts(plan, self.window),
                *lines,
            ]
        )
        unfolded = matrices.col_section(Source(problem.x, plan, problem.x.dtype), shape[1])
        labelled = unfolded.matrices[0]
        steps = [
            unfolded._replace(
                matrices=[
                    labelled._replace(cell=lambda row, column: (col[row, column].item(), labelled.cell(row, column)[1]))
                ]
            ),
            matrices.planes(
                "output", f"{self.shape}: each cell of col, added to the place that it came from", problem.x
            ),
        ]
        return Report(facts | {"input_shape": col.shape}, [head, *steps] if self.shows_steps else [head])

    def _plan(self, col: Array, layout: str) -> tuple[Shape, Plan]:
        shape = Frame(layout, len(self.shape)).to_nchw(self.shape)
        return shape, unfolding.plan_for(col, shape, self.size, self.window)


def _window_facts(plan: Plan, window: Window) -> Iterator[tuple[str, str]]:
    yield "window", f"{times(plan.size)}, {describe_window(plan)}{summary.describe_border(window)}"
    if note := unread_note(plan):
        yield "note", note
