"""Answering `--explain` and `--check`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from convcli.analysis.candidates import Combination
from convcli.analysis.cells import explain
from convcli.analysis.comparison import Setting
from convcli.analysis.diagnosis import check
from convcli.analysis.problem import Problem, pose
from convcli.cli.building import Builder, Described
from convcli.cli.groups import given
from convcli.cli.jobs.batch import Report, picture_style
from convcli.cli.options.files import InputOptions, InspectOptions, OutputOptions
from convcli.cli.status import Status
from convcli.display.document import Section
from convcli.display.explanation import explanation_facts, explanation_sections
from convcli.display.verdict import verdict_facts, verdict_sections
from convcli.errors import about
from convcli.formats import reading
from convcli.formats.watch import Watch
from convcli.layers.numbers import result_type


class CommandLine(NamedTuple):
    layers: Sequence[Described]
    input: InputOptions
    output: OutputOptions
    inspect: InspectOptions

    def with_flags_of(self, faults: Combination) -> "CommandLine":
        """The flags go through the real parser, so they do the same when a user adds them."""
        layers, groups = list(self.layers), self[1:]
        changes: dict[str, Any] = {}
        for fault in faults:
            words = tuple(fault.flags.split())
            for index in fault.layers:
                layers[index] = layers[index].amended(words)
            if not fault.layers:
                changes |= given(tuple(map(type, groups)), words, "conv")
        return CommandLine(layers, *(_changed(group, changes) for group in groups))


def answer(problem: Problem, line: CommandLine, builder: Builder) -> Report:
    facts, status = {}, Status.DONE
    sections: list[Section] = []
    if line.inspect.explain is not None:
        found = explain(problem, line.inspect.explain)
        facts["explain"] = explanation_facts(found)
        sections += explanation_sections(found)
    for name in line.inspect.check or []:
        watch = Watch()
        watch.add(name)
        with about("--check"):
            theirs = reading.read(name, dump_type=result_type(line.inspect.check_type or problem.chain.output.dtype))
        verdict = check(theirs, lambda faults: _setting(problem, line.with_flags_of(faults), builder))
        watch.require_unchanged()
        if status == Status.DONE:  # The JSON tells of the first mismatch, or else of the last match.
            facts["check"] = verdict_facts(name.strip(), verdict, problem)
        if theirs.notes:
            sections.append(Section(facts=[("note", f"{name}: {note}") for note in theirs.notes]))
        sections += verdict_sections(name.strip(), verdict, problem)
        status = status if verdict.match else Status.DIFFERENT
    return Report(facts, sections, status)


def _setting(problem: Problem, line: CommandLine, builder: Builder) -> Setting:
    varied, numbered = builder.reading(line.input, line.output.output_layout), problem.chain.numbered
    if problem.layout_reason:  # Inferring it again for each fault would only repeat the work.
        varied = varied._replace(layout=problem.frame.layout)
    posed = pose(problem.tensor, varied, builder.layers(line.layers, numbered), numbered)
    return Setting(posed, picture_style(line.output), line.inspect.rtol, line.inspect.atol)


def _changed(group: Any, changes: dict[str, Any]) -> Any:
    return replace(group, **{name: changes[name] for name in changes.keys() & vars(group)})
