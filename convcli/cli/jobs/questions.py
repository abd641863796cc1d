"""Answering `--explain` and `--check`, and suggesting what to ask next."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convcli import loading
from convcli.cli.flags import Status, as_typed, command_words
from convcli.cli.jobs.inputs import stage_and_file
from convcli.cli.jobs.job import Report
from convcli.cli.options import InspectOptions
from convcli.display.document import Section
from convcli.errors import about
from convcli.explain.stages import find_stage
from convcli.files.random_values import RandomStream
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.layers.dtypes import parse_result_type
from convcli.loading import InputWatch
from convcli.network.network import Network
from convcli.network.run import Run
from convcli.notation import commas

if TYPE_CHECKING:
    from convcli.check.verdict import Verdict

NetworksByRuntime = Callable[[Network], dict[str, Network]]
"""A function that gives a network as each runtime computes it."""


def answer(
    run: Run,
    source: PictureInfo | None,
    inspect: InspectOptions,
    style: PictureStyle,
    networks_by_runtime: NetworksByRuntime,
    seed: int,
) -> Report:
    """Answer --explain and each --check. `source` and `style` say how the output would be written as a picture."""
    facts: dict[str, Any] = {}
    sections: list[Section] = []
    status = Status.DONE
    if inspect.explain is not None:
        from convcli.display.worked import explained

        with run.keeping_ties():  # The explained value is then rounded like the run's.
            facts["explain"], sections = explained(run, inspect.explain)
    for number, argument in enumerate(inspect.check or [], 1):
        path, _ = loading.locate(argument)
        if path and path.is_dir():
            report = _check_folder(run, path, inspect, networks_by_runtime)
        else:
            report = _check_file(run, argument, inspect, style, source, RandomStream(seed, "check", number))
        if status == Status.DONE:  # The JSON tells of the first mismatch, or else of the last match.
            facts["check"] = report.facts
            status = report.status
        sections += report.sections
    return Report(facts, sections, status)


def next_steps(network: Network) -> Section:
    """Point to the flags that a learner is likely to want after the tables."""
    first_value = commas([0] * len(network.output_shape))
    flags = [f"--explain {first_value} (one sum)"]
    reduction = network.layers[-1].reduction
    if network.numbered:
        flags.append("--steps (every layer)")
    elif reduction.operation == "dot" or reduction.is_pooling:
        flags.append("--figure a.gif (animation)")
    return Section(lines=[f"Try {', '.join(flags)}, -o out.npy (save)."])


def _check_file(
    run: Run,
    argument: str,
    inspect: InspectOptions,
    style: PictureStyle,
    source: PictureInfo | None,
    stream: RandomStream,
) -> Report:
    from convcli.check.comparison import Rules
    from convcli.check.verdict import check
    from convcli.display.verdict import verdict_facts, verdict_sections

    stage_name, file_name = stage_and_file(argument)
    watch = InputWatch()
    watch.add(file_name)
    with about("--check"):
        stage = find_stage(run, stage_name)
        dump_type = parse_result_type(inspect.check_type) if inspect.check_type else stage.type
        actual = loading.read(file_name, dump_type=dump_type, stream=stream)
    verdict = check(run, actual, Rules(inspect.rtol, inspect.atol, style, source), stage.name)
    watch.require_unchanged()

    flags_for = partial(command_words, numbered=run.network.numbered)
    sections = []
    if actual.notes:
        sections.append(Section(facts=[("note", f"{file_name}: {note}") for note in actual.notes]))
    hint = _explain_hint(verdict, stage.name)
    sections += verdict_sections(as_typed(file_name), verdict, lambda settings: shlex.join(flags_for(settings)), hint)
    status = Status.DONE if verdict.match else Status.DIFFERENT
    return Report(verdict_facts(as_typed(file_name), verdict, flags_for), sections, status)


def _explain_hint(verdict: Verdict, stage_name: str) -> str:
    """Suggest the --explain for the worst difference, if this stage can be explained."""
    comparison = verdict.comparison
    can_explain = stage_name == "out" or comparison.stage.is_gradient
    if not (can_explain and verdict.differences and verdict.differences.worst):
        return ""
    index = commas(comparison.to_user_axes(verdict.differences.worst[0].place))
    prefix = "" if stage_name == "out" else f"{stage_name}:"
    return f"To see how an expected value is computed, add --explain {prefix}{index}"


def _check_folder(run: Run, folder: Path, inspect: InspectOptions, networks_by_runtime: NetworksByRuntime) -> Report:
    from convcli.check.comparison import Rules
    from convcli.check.folder import TENSOR_STAGES, check_folder, read_folder
    from convcli.display.verdict import folder_facts, folder_sections

    network = run.network
    rules = Rules(inspect.rtol, inspect.atol)
    with about("--check"):
        files, ignored = read_folder(folder, run)
    checks = check_folder(run, files, rules)

    # Runtimes differ only in how they round outputs, so a matching file of any other stage need not be checked again.
    settled = {check.path for check in checks if check.verdict.match and check.stage not in TENSOR_STAGES}
    unsettled = [file for file in files if file.path not in settled]

    def matches(variant: Network) -> bool:
        variant_checks = check_folder(Run(variant, run.dout), unsettled, rules, diagnose=False)
        return all(check.verdict.match for check in variant_checks)

    runtimes = None
    if variants := networks_by_runtime(network):
        runtimes = [runtime for runtime, variant in variants.items() if matches(variant)]

    flags_for = partial(command_words, numbered=network.numbered)
    sections = folder_sections(network, checks, ignored, runtimes, lambda settings: shlex.join(flags_for(settings)))
    status = Status.DONE if all(check.verdict.match for check in checks) else Status.DIFFERENT
    return Report(folder_facts(checks, ignored, runtimes, flags_for), sections, status)
