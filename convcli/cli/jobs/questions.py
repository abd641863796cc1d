"""Answering `--explain` and `--check`."""

from functools import partial

from convcli.check.comparison import Rules
from convcli.check.verdict import check
from convcli.cli.flags import command_words
from convcli.cli.jobs.batch import Report
from convcli.cli.options.files import InspectOptions
from convcli.cli.status import Status
from convcli.display.document import Section
from convcli.display.explanation import explanation_facts, explanation_sections
from convcli.display.verdict import verdict_facts, verdict_sections
from convcli.errors import about
from convcli.formats import reading
from convcli.formats.picture import Picture
from convcli.formats.watch import Watch
from convcli.formats.writing import PictureStyle
from convcli.layers.numbers import result_word
from convcli.network import Network
from convcli.trace.explanation import explain


def answer(network: Network, source: Picture | None, inspect: InspectOptions, style: PictureStyle) -> Report:
    facts, status = {}, Status.DONE
    sections: list[Section] = []
    if inspect.explain is not None:
        found = explain(network, inspect.explain)
        facts["explain"] = explanation_facts(found)
        sections += explanation_sections(found)
    words = partial(command_words, layers=len(network.layers), numbered=network.numbered)
    for name in inspect.check or []:
        watch = Watch()
        watch.add(name)
        with about("--check"):
            theirs = reading.read(
                name, dump_type=result_word(inspect.check_type) if inspect.check_type else network.output.word
            )
        verdict = check(network, theirs, Rules(style, source, inspect.rtol, inspect.atol))
        watch.require_unchanged()
        if status == Status.DONE:  # The JSON tells of the first mismatch, or else of the last match.
            facts["check"] = verdict_facts(name.strip(), verdict, network, words)
        if theirs.notes:
            sections.append(Section(facts=[("note", f"{name}: {note}") for note in theirs.notes]))
        sections += verdict_sections(name.strip(), verdict, network, words)
        status = status if verdict.match else Status.DIFFERENT
    return Report(facts, sections, status)
