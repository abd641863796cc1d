"""A whole job in order: the layers forward, then backward, then the descent step."""

from collections.abc import Iterator

from convcli.analysis.problem import Problem
from convcli.analysis.stages import gradient_stages
from convcli.display import matrices, shapes
from convcli.display.document import Section
from convcli.display.steps.convolution import ConvView
from convcli.display.steps.pooling import PoolView
from convcli.display.steps.view import shape_note
from convcli.engine.arrays import Readable
from convcli.layers.chain import Backward
from convcli.layers.convolution import ConvStep
from convcli.layers.frames import Frame, reorder
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step


def forward(problem: Problem, stages: list[Readable], every_step: bool) -> Iterator[Section]:
    chain = problem.chain
    if chain.numbered:
        yield shapes.chain_section([step.costs for step in chain.steps], chain.input.shape, problem.frame.layout)
    if not every_step:
        yield matrices.planes("output", shape_note(stages[-1], problem.output_frame), stages[-1])
        return
    for index, step in enumerate(chain.steps):
        frame = problem.output_frame if step is chain.steps[-1] else problem.frame
        yield from _numbered(
            _view(step, stages[index], problem.frame).forward(stages[index + 1], frame), problem, index
        )


def backward_steps(problem: Problem, stages: list[Readable], backward: Backward) -> Iterator[Section]:
    dout = backward.dout
    for index, step in reversed(list(enumerate(problem.chain.steps))):
        found = backward.gradients[index]
        yield from _numbered(_view(step, stages[index], problem.frame).backward(dout, found), problem, index)
        dout = found.dx
    yield from (section for section in gradients(problem, backward) if _is_parameter(section.title))


def gradients(problem: Problem, backward: Backward) -> Iterator[Section]:
    """Each as a tensor, and the parameters after the descent step."""
    for stage in gradient_stages(problem, backward):
        name, values, axes = stage.name, stage.values(), stage.axes
        letters = "w" if values.ndim == 1 else axes.replace("o", "n").replace("i", "c")
        note = f"{values.shape}: after one step of --lr {backward.rate}" if _is_parameter(name) else str(values.shape)
        yield matrices.planes(name, note, reorder(values, letters, "nchw"), first="filter" if "o" in axes else "image")


def _is_parameter(name: str) -> bool:
    return name.rpartition(".")[2] in ("W", "b")


def _view(step: Step, x: Readable, frame: Frame) -> ConvView | PoolView:
    if isinstance(step, ConvStep):
        return ConvView(step, x, frame)
    assert isinstance(step, PoolStep)
    return PoolView(step, x, frame)


def _numbered(sections: Iterator[Section], problem: Problem, index: int) -> Iterator[Section]:
    return (each._replace(title=f"{index + 1}.{each.title}") if problem.chain.numbered else each for each in sections)
