"""Answering `--explain` and `--check`."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from convcli import loading
from convcli.cli.flags import Status, as_typed, command_words
from convcli.cli.jobs.batch import Report
from convcli.cli.jobs.inputs import stage_and_file
from convcli.cli.options import InspectOptions
from convcli.display.document import Section
from convcli.engine.arrays import Readable
from convcli.errors import about
from convcli.explain.stages import find_stage
from convcli.files.outbox import allocate_anywhere
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.layers.dtypes import result_word
from convcli.loading import InputWatch
from convcli.network.network import Network
from convcli.network.run import Run
from convcli.notation import commas

Rivals = Callable[[Network], dict[str, Network]]


def answer(
    network: Network,
    dout: Readable | None,
    source: PictureInfo | None,
    inspect: InspectOptions,
    style: PictureStyle,
    rivals: Rivals,
) -> Report:
    facts: dict[str, Any] = {}
    sections: list[Section] = []
    status, run = Status.DONE, Run(network, dout, allocate_anywhere)
    if inspect.explain is not None:
        from convcli.display.worked import explained

        facts["explain"], sections = explained(network, dout, inspect.explain)
    for argument in inspect.check or []:
        if (path := loading.locate(argument)[0]) and path.is_dir():
            report = _checked_folder(run, path, inspect, rivals)
        else:
            report = _checked(run, argument, inspect, (style, source))
        if status == Status.DONE:  # The JSON tells of the first mismatch, or else of the last match.
            facts["check"], status = report.facts, report.status
        sections += report.sections
    return Report(facts, sections, status)


def _checked(
    run: Run, argument: str, inspect: InspectOptions, pixels: tuple[PictureStyle, PictureInfo | None]
) -> Report:
    from convcli.check.comparison import Rules
    from convcli.check.verdict import check
    from convcli.display.verdict import verdict_facts, verdict_sections

    watch, (stage_name, name) = InputWatch(), stage_and_file(argument)
    watch.add(name)
    with about("--check"):
        stage = find_stage(run, stage_name)
        theirs = loading.read(name, dump_type=result_word(inspect.check_type) if inspect.check_type else stage.type)
    verdict = check(run, theirs, Rules(inspect.rtol, inspect.atol, *pixels), stage.name)
    watch.require_unchanged()
    words, comparison, hint = partial(command_words, numbered=run.network.numbered), verdict.comparison, ""
    if verdict.differences and verdict.differences.worst and (stage.name == "out" or comparison.stage.is_gradient):
        index = commas(comparison.own(verdict.differences.worst[0].place))
        hint = f"--explain {'' if stage.name == 'out' else f'{stage.name}:'}{index} works out one of ours by hand."
    notes = [Section(facts=[("note", f"{name}: {note}") for note in theirs.notes])] if theirs.notes else []
    sections = verdict_sections(as_typed(name), verdict, lambda settings: shlex.join(words(settings)), hint)
    status = Status.DONE if verdict.match else Status.DIFFERENT
    return Report(verdict_facts(as_typed(name), verdict, words), [*notes, *sections], status)


def _checked_folder(run: Run, folder: Path, inspect: InspectOptions, rivals: Rivals) -> Report:
    from convcli.check.comparison import Rules
    from convcli.check.folder import TENSORS, check_folder, read_folder
    from convcli.display.verdict import folder_facts, folder_sections

    network = run.network
    rules, words = Rules(inspect.rtol, inspect.atol), partial(command_words, numbered=network.numbered)
    with about("--check"):
        files, ignored = read_folder(folder, run)
    checked = check_folder(run, files, rules)
    # Runtimes differ only in how they round outputs.
    settled = {each.path for each in checked if each.verdict.match and each.stage not in TENSORS}
    files = [file for file in files if file.path not in settled]
    matching = {
        runtime: all(each.verdict.match for each in check_folder(Run(rival, run.dout), files, rules, diagnoses=False))
        for runtime, rival in rivals(network).items()
    }
    runtimes = [runtime for runtime, matches in matching.items() if matches] if matching else None
    sections = folder_sections(network, checked, ignored, runtimes, lambda settings: shlex.join(words(settings)))
    status = Status.DONE if all(each.verdict.match for each in checked) else Status.DIFFERENT
    return Report(folder_facts(checked, ignored, runtimes, words), sections, status)
