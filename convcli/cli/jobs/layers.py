"""The job of conv, pool and run, which differ only in how their layers are described."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from convcli.analysis.problem import Problem, pose
from convcli.cli.building import Described
from convcli.cli.jobs import results, targets
from convcli.cli.jobs.batch import Job, Report, shape_facts
from convcli.cli.jobs.results import Result
from convcli.cli.options.files import InputOptions, InspectOptions, OutputOptions
from convcli.display import shapes, summary
from convcli.display.document import Section, figure
from convcli.engine.arrays import Readable
from convcli.errors import ConvError, one_of
from convcli.formats.outbox import Outbox, anywhere
from convcli.formats.tensor import Tensor
from convcli.formats.watch import file_of
from convcli.formats.writing import TENSOR_FORMATS, Destination
from convcli.layers.chain import Backward, upstream
from convcli.layers.convolution import Conv


class LayerJob(Job):
    """What only some flags need is imported where it is used, to keep the plain command quick."""

    def __init__(
        self,
        described: list[Described],
        input_options: InputOptions,
        options: OutputOptions,
        inspect: InspectOptions,
        numbered: bool = False,
        layer_file: str | None = None,
    ) -> None:
        super().__init__(input_options, options)
        self.described, self.inspect, self.numbered, self.layer_file = described, inspect, numbered, layer_file
        self.layers = self.builder.layers(described, numbered)
        self.asks_question = inspect.explain is not None or bool(inspect.check)
        self.prints_values = options.json and options.output is None and not self.asks_question
        self.shows_result = self.shows_steps and not (options.steps is None and self.asks_question)
        self.shows_steps = self.shows_result and not (options.steps is None and numbered)
        self.exports = inspect.grads is not None or inspect.dump is not None
        self.wants_ones = inspect.dout is not None and inspect.dout.lower() == "ones"
        self.dout = None if inspect.dout is None or self.wants_ones else self.builder.array("--dout", inspect.dout)

    def plan(self, inputs: Sequence[str]) -> list[Destination | None]:
        inspect = self.inspect
        if inspect.dout is None and (inspect.grads is not None or inspect.lr is not None):
            raise ConvError("--grads and --lr need the output's gradient", "Add --dout ones, or --dout FILE.")
        if not inspect.check and (inspect.rtol is not None or inspect.atol is not None):
            raise ConvError("--rtol and --atol belong to --check", "Add --check FILE.")
        if len(inputs) > 1 and self.exports:
            raise ConvError("--grads and --dump take one input at a time", "Run the command once for each.")
        if inspect.dump is None:
            return super().plan(inputs)
        one_of("format for --dump", self.options.format or "npy", TENSOR_FORMATS)
        return targets.destinations(inputs, self.options, format_is_shared=True)

    def other_inputs(self) -> list[Path | int]:
        named = [file_of(name) for name in (*(self.inspect.check or []), self.layer_file) if name]
        return [*super().other_inputs(), *(file for file in named if file is not None)]

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        grads = None if self.inspect.grads is None else Destination(Path(self.inspect.grads), "npz")
        return super().writes_to_standard_output([*destinations, grads])

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        problem, inspect = pose(tensor, self.reading, self.layers, self.numbered), self.inspect
        dout, backward = self._upstream(problem), None
        if self.prints_values:
            results.require_printable(problem.output_shape)
        self._plan_exports(problem, dout, outbox)
        answers = self._answer(problem)
        result = self._forward(problem, outbox, destination)
        if dout is not None:
            backward = Backward(dout, problem.chain.backward(result.stages, dout, anywhere), inspect.lr)
        stored = self._store(problem, outbox, result.stages, backward)
        penalty = problem.chain.penalty(result.stages)
        lines = [
            *summary.input_facts(name, problem),
            *self.builder.notes,
            *summary.layer_facts(problem.chain.steps, result.paths, self.numbered),
            *summary.output_facts(problem, destination.name if destination else ""),
            *result.notes,
            *stored,
            *([] if penalty is None else [("penalty", figure(penalty))]),
        ]
        facts = self._json_facts(problem, result, penalty, backward) if self.options.json else {}
        sections = chain([Section(facts=lines)], self._tables(problem, result.stages, backward), answers.sections)
        return Report(shape_facts(problem) | facts | answers.facts, sections, answers.status)

    def _upstream(self, problem: Problem) -> Readable | None:
        shape = problem.chain.output.shape
        if self.wants_ones:
            return np.broadcast_to(np.int32(1), shape)
        return None if self.dout is None else upstream(self.dout, problem.output_frame, shape)

    def _forward(self, problem: Problem, outbox: Outbox, destination: Destination | None) -> Result:
        penalizes_output = any(isinstance(layer, Conv) and layer.training.activity for layer in self.layers)
        keep = penalizes_output or self.inspect.dump is not None or self.inspect.dout is not None
        if destination or keep or self.prints_values or (results.is_small(problem) and not self.asks_question):
            return results.produce(
                problem, outbox, destination, self.style, keep or (self.numbered and self.shows_steps)
            )
        return Result(problem.chain.lazily(problem.x), [], [])

    def _answer(self, problem: Problem) -> Report:
        if not self.asks_question:
            return Report({}, [])
        from convcli.cli.jobs.questions import CommandLine, answer

        return answer(
            problem, CommandLine(self.described, self.input_options, self.options, self.inspect), self.builder
        )

    @property
    def _dump_folder(self) -> Destination | None:
        folder = self.inspect.dump
        return None if folder is None else Destination(Path(folder), (self.options.format or "npy").lower())

    def _plan_exports(self, problem: Problem, dout: Readable | None, outbox: Outbox) -> None:
        if not self.exports:
            return
        from convcli.cli.jobs import exports

        if self.inspect.grads is not None:
            exports.plan_gradients(Path(self.inspect.grads), self.guard)
        if self._dump_folder:
            exports.plan_dump(problem, dout, self._dump_folder, outbox, self.guard)

    def _store(
        self, problem: Problem, outbox: Outbox, stages: list[Readable], backward: Backward | None
    ) -> list[tuple[str, str]]:
        if not self.exports:
            return []
        from convcli.cli.jobs import exports

        lines = []
        if backward and self.inspect.grads is not None:
            lines.append(exports.store_gradients(problem, backward, Path(self.inspect.grads), outbox))
        if self._dump_folder:
            lines.append(exports.dump(problem, stages, backward, self._dump_folder, outbox, self.guard))
        return lines

    def _json_facts(
        self, problem: Problem, result: Result, penalty: float | None, backward: Backward | None
    ) -> dict[str, Any]:
        from convcli.analysis.stages import gradient_stages
        from convcli.formats.vectors import jsonable

        layers = shapes.layer_facts([step.costs for step in problem.chain.steps], problem.frame.layout)
        facts = {"layers": layers, "path": ", ".join(result.paths) or None, "penalty": jsonable(penalty or 0.0)}
        if self.prints_values:
            facts["output"] = results.as_json(problem, result.stages[-1])
        if backward and not self.exports:
            results.require_printable(problem.input_shape)
            facts["gradients"] = {stage.name: jsonable(stage.values()) for stage in gradient_stages(problem, backward)}
        return facts

    def _tables(self, problem: Problem, stages: list[Readable], backward: Backward | None) -> Iterator[Section]:
        if not (self.shows_result or backward):
            return
        from convcli.display import walkthrough

        if self.shows_result:
            yield from walkthrough.forward(problem, stages, self.shows_steps)
        if backward and self.shows_steps:
            yield from walkthrough.backward_steps(problem, stages, backward)
        elif backward and not self.exports:
            yield from walkthrough.gradients(problem, backward)
