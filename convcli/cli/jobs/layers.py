"""The job of conv, pool and run, which differ only in how their layers are described."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from convcli.analysis.problem import Problem, pose
from convcli.cli.building import Described
from convcli.cli.groups import given
from convcli.cli.jobs import results, targets
from convcli.cli.jobs.batch import Job, Report, picture_style, shape_facts
from convcli.cli.jobs.results import Result
from convcli.cli.options.files import InputOptions, InspectOptions, OutputOptions
from convcli.cli.status import Status
from convcli.display import shapes, summary
from convcli.display.document import Section, figure
from convcli.engine.arrays import Readable
from convcli.errors import ConvError, about, one_of
from convcli.formats import reading
from convcli.formats.outbox import Outbox, anywhere, folder_for_outputs
from convcli.formats.tensor import Tensor
from convcli.formats.writing import TENSOR_FORMATS, Destination
from convcli.layers.chain import Backward, upstream
from convcli.layers.convolution import Conv

if TYPE_CHECKING:
    from convcli.analysis.candidates import Combination
    from convcli.analysis.comparison import Setting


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
        self.asks_question = inspect.explain is not None or inspect.check is not None
        if options.steps is None and (self.asks_question or numbered or inspect.dump or inspect.grads):
            self.shows_steps = False
        self.wants_ones = inspect.dout is not None and inspect.dout.lower() == "ones"
        self.dout = None if inspect.dout is None or self.wants_ones else self.builder.array("--dout", inspect.dout)

    def plan(self, inputs: Sequence[str]) -> list[Destination | None]:
        inspect = self.inspect
        if inspect.dout is None and (inspect.grads is not None or inspect.lr is not None):
            raise ConvError("--grads and --lr need the output's gradient", "Add --dout ones, or --dout FILE.")
        if inspect.check is None and (inspect.rtol is not None or inspect.atol is not None):
            raise ConvError("--rtol and --atol belong to --check", "Add --check FILE.")
        if len(inputs) > 1 and (inspect.grads is not None or inspect.dump is not None):
            raise ConvError("--grads and --dump take one input at a time", "Run the command once for each.")
        if inspect.dump is None:
            return super().plan(inputs)
        one_of("format for --dump", self.options.format or "npy", TENSOR_FORMATS)
        return targets.destinations(inputs, self.options, format_is_shared=True)

    def other_inputs(self) -> list[Path]:
        named = [reading.locate(name)[0] for name in (self.inspect.check, self.layer_file) if name]
        return [*super().other_inputs(), *filter(None, named)]

    def process(self, name: str, tensor: Tensor, destination: Destination | None) -> Report:
        problem, inspect = pose(tensor, self.reading, self.layers, self.numbered), self.inspect
        facts, dout = shape_facts(problem), self._upstream(problem)
        prints_output = self.options.json and destination is None and not self.asks_question
        if prints_output:
            results.require_printable(problem.output_shape)
        answers, status = self._answer(problem, facts)
        with folder_for_outputs(None if inspect.dump is None else Path(inspect.dump)), Outbox() as outbox:
            result = self._forward(problem, outbox, destination, prints_output)
            backward = None
            if dout is not None:
                backward = Backward(dout, problem.chain.backward(result.stages, dout, anywhere), inspect.lr)
            stored = self._store(problem, outbox, result.stages, backward)
        lines = [
            *summary.input_facts(name, problem),
            *summary.layer_facts(problem.chain.steps, result.paths, self.numbered),
        ]
        lines += [*summary.output_facts(problem, destination.name if destination else ""), *result.notes, *stored]
        if (penalty := problem.chain.penalty(result.stages)) is not None:
            lines.append(("penalty", figure(penalty)))
        if self.options.json:
            facts |= self._json_facts(problem, result, penalty, backward, prints_output)
            facts |= {"output_file": destination.name} if destination else {}
        return Report(facts, self._sections(Section(facts=lines), problem, result.stages, backward, answers), status)

    def _upstream(self, problem: Problem) -> Readable | None:
        shape = problem.chain.output.shape
        if self.wants_ones:
            return np.broadcast_to(np.int32(1), shape)
        return None if self.dout is None else upstream(self.dout, problem.output_frame, shape)

    def _forward(self, problem: Problem, outbox: Outbox, destination: Destination | None, printed: bool) -> Result:
        penalizes_output = any(isinstance(layer, Conv) and layer.training.activity for layer in self.layers)
        keep = penalizes_output or self.inspect.dump is not None or self.inspect.dout is not None
        if destination or keep or printed or (results.is_small(problem) and not self.asks_question):
            return results.produce(
                problem, outbox, destination, self.style, keep or (self.numbered and self.shows_steps)
            )
        return Result(problem.chain.lazily(problem.x), [], [])

    def _answer(self, problem: Problem, facts: dict[str, Any]) -> tuple[list[Section], Status]:
        """Do `--explain` and `--check`, and add their findings to `facts`."""
        sections: list[Section] = []
        if self.inspect.explain is not None:
            from convcli.analysis.cells import explain
            from convcli.display.explanation import explanation_facts, explanation_sections

            found = explain(problem, self.inspect.explain)
            facts["explain"] = explanation_facts(found)
            sections += explanation_sections(found)
        if self.inspect.check is None:
            return sections, Status.DONE
        from convcli.analysis.diagnosis import check
        from convcli.display.verdict import verdict_facts, verdict_sections

        with about("--check"):
            theirs = reading.read(self.inspect.check, dump_type=problem.chain.output.dtype)
        verdict = check(theirs, lambda faults: self._vary(problem, faults))
        facts["check"] = verdict_facts(verdict, problem)
        sections += verdict_sections(self.inspect.check, verdict, problem)
        return sections, Status.DONE if verdict.match else Status.DIFFERENT

    def _vary(self, problem: Problem, faults: "Combination") -> "Setting":
        """The command line with the faults' flags added. They go through the parser, so they work when typed."""
        from convcli.analysis.comparison import Setting

        described = list(self.described)
        groups: list[Any] = [self.input_options, self.options, self.inspect]
        for fault in faults:
            words = tuple(fault.flags.split())
            for layer in fault.layers:
                described[layer] = described[layer].amended(words)
            if not fault.layers:
                changes = given(tuple(map(type, groups)), words, "conv")
                groups = [
                    replace(each, **{key: changes[key] for key in changes.keys() & vars(each)}) for each in groups
                ]
        input_options, options, inspect = groups
        varied = self.builder.reading(input_options, options.output_layout)
        varied = varied._replace(layout=problem.frame.layout) if problem.layout_reason else varied
        layers = self.builder.layers(described, self.numbered)
        return Setting(
            pose(problem.tensor, varied, layers, self.numbered), picture_style(options), inspect.rtol, inspect.atol
        )

    def _store(
        self, problem: Problem, outbox: Outbox, stages: list[Readable], backward: Backward | None
    ) -> list[tuple[str, str]]:
        if self.inspect.grads is None and self.inspect.dump is None:
            return []
        from convcli.cli.jobs import exports

        lines = []
        if backward and self.inspect.grads is not None:
            lines.append(exports.store_gradients(problem, backward, Path(self.inspect.grads), outbox, self.guard))
        if self.inspect.dump is not None:
            folder = Destination(Path(self.inspect.dump), (self.options.format or "npy").lower())
            lines.append(exports.dump(problem, stages, backward, folder, outbox, self.guard))
        return lines

    def _json_facts(
        self, problem: Problem, result: Result, penalty: float | None, backward: Backward | None, prints_output: bool
    ) -> dict[str, Any]:
        from convcli.analysis.stages import gradient_stages
        from convcli.formats.vectors import jsonable

        chain = problem.chain
        layers = shapes.shape_facts([step.costs for step in chain.steps], chain.input.shape, problem.frame.layout)[
            "layers"
        ]
        facts = {"layers": layers, "path": ", ".join(result.paths) or None, "penalty": jsonable(penalty or 0.0)}
        if prints_output:
            facts["output"] = results.as_json(problem, result.stages[-1])
        if backward and self.inspect.grads is None:
            results.require_printable(problem.input_shape)
            facts["gradients"] = {stage.name: jsonable(stage.values) for stage in gradient_stages(problem, backward)}
        return facts

    def _sections(
        self, head: Section, problem: Problem, stages: list[Readable], backward: Backward | None, answers: list[Section]
    ) -> Iterator[Section]:
        yield head
        only_prints = self.options.output is None and not self.asks_question and self.options.steps is not False
        if self.shows_steps or (self.numbered and only_prints):
            from convcli.display.walkthrough import walk_through

            yield from walk_through(problem, stages, backward, self.shows_steps)
        yield from answers
