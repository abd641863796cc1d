"""A whole job in order: the layers forward, then backward, then the descent step."""

from collections.abc import Iterator

from convcli.analysis.problem import Problem
from convcli.display import matrices, shapes
from convcli.display.document import Section
from convcli.display.steps import shape_note, view_of
from convcli.engine.arrays import Readable
from convcli.layers.chain import Backward
from convcli.layers.frames import reorder


def walk_through(
    problem: Problem, stages: list[Readable], backward: Backward | None, every_step: bool
) -> Iterator[Section]:
    chain = problem.chain
    if chain.numbered:
        yield shapes.chain_section([step.costs for step in chain.steps], chain.input.shape, problem.frame.layout)
    if not every_step:
        yield matrices.planes("output", shape_note(stages[-1], problem.output_frame), stages[-1])
        if backward:
            yield from _arrays(problem, backward, stepped=False)
            yield from _arrays(problem, backward, stepped=True)
        return
    views = [view_of(step, x, problem.frame) for step, x in zip(chain.steps, stages, strict=False)]
    for index, view in enumerate(views):
        frame = problem.output_frame if view is views[-1] else problem.frame
        yield from _numbered(view.forward(stages[index + 1], frame), index, chain.numbered)
    if backward:
        douts = [*(found.dx for found in backward.gradients[1:]), backward.dout]
        for index in reversed(range(len(views))):
            yield from _numbered(views[index].backward(douts[index], backward.gradients[index]), index, chain.numbered)
        yield from _arrays(problem, backward, stepped=True)


def _numbered(sections: Iterator[Section], index: int, numbered: bool) -> Iterator[Section]:
    return (each._replace(title=f"{index + 1}.{each.title}") if numbered else each for each in sections)


def _arrays(problem: Problem, backward: Backward, stepped: bool) -> Iterator[Section]:
    """The gradients, or the parameters after the descent step."""
    from convcli.analysis.stages import gradient_stages

    for name, values, axes in gradient_stages(problem, backward):
        if name.rpartition(".")[2].startswith("d") != stepped:
            letters = "w" if values.ndim == 1 else axes.replace("o", "n").replace("i", "c")
            note = str(values.shape) + (f": after one step of --lr {backward.rate}" if stepped else "")
            yield matrices.planes(
                name, note, reorder(values, letters, "nchw"), first="filter" if "o" in axes else "image"
            )
