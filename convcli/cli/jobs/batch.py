"""What every job does with its inputs: side by side, reported in order, and going on past a bad one."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from convcli.cli.building import Builder, as_input
from convcli.cli.flags import Status, as_typed
from convcli.cli.jobs import targets
from convcli.cli.jobs.inputs import InputFiles
from convcli.cli.jobs.rehearsal import rehearse
from convcli.cli.main import end_cleanly_on_bus_error
from convcli.cli.options import InputOptions, OutputOptions
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.terminal import ProgressBar, complain, show, show_json
from convcli.engine import policy, workers
from convcli.engine.arrays import Scratch
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about, one_of
from convcli.files.outbox import Outbox
from convcli.files.tensor import Tensor
from convcli.files.writing import COMPRESSIONS, METADATA_LEVELS, RANGES, Destination, PictureStyle
from convcli.layers.settings import Description
from convcli.loading import InputWatch, file_of
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.network import Network

Work = tuple[str, Destination | None]
"""An input's argument, and where its result goes."""


class Report(NamedTuple):
    facts: dict[str, Any]
    """For `--json`."""
    sections: Iterable[Section]
    status: Status = Status.DONE
    play: Callable[[TextIO], None] | None = None
    """It follows the sections."""


def picture_style(options: OutputOptions) -> PictureStyle:
    metadata = None if options.metadata is None else one_of("--metadata", options.metadata, METADATA_LEVELS)
    bits = None if options.bits is None else int(one_of("--bits", options.bits, ("8", "16")))
    compression = None if options.compression is None else one_of("--compression", options.compression, COMPRESSIONS)
    rule = one_of("--range", options.range, RANGES)
    return PictureStyle(rule, options.grid, options.quality, metadata, bits, compression)


def shape_facts(network: Network) -> dict[str, Any]:
    return {
        "input_shape": network.input_shape,
        "output_shape": network.output_shape,
        "layout": network.layout.name,
        "dtype": network.output.dtype.name,
    }


class Job(ABC):
    descriptions: Sequence[Description] = ()
    is_reference = False
    """Others' results are compared with this one's."""
    raw_type: WordType | None = None
    """Of an input that is a .bin file, if none is given."""
    is_batch = False
    is_terse = False
    """Each report is one line."""

    def __init__(self, input_options: InputOptions, options: OutputOptions) -> None:
        end_cleanly_on_bus_error()
        self.input_options, self.options, self.builder = input_options, options, Builder()
        self._input_settings = self.builder.input_settings(input_options, options.output_layout)
        self.style = picture_style(options)
        self.shows_steps = options.output is None if options.steps is None else options.steps
        self.stream, self.done, self.failed = sys.stdout, 0, 0

    @abstractmethod
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report: ...

    def input_of(self, tensor: Tensor) -> Input:
        return as_input(tensor, self._input_settings, self.input_options.alpha.lower() == "channel")

    def input_lines(
        self, name: str, network: Network, tensor: Tensor, has_layout: bool = True
    ) -> list[tuple[str, str]]:
        notes = [("note", note) for note in tensor.notes]
        return [*summary.input_facts(name, network, has_layout), *notes, *self.builder.notes]

    def plan_outputs(self, inputs: Sequence[str]) -> list[Destination | None]:
        if self.options.format and self.options.output is None:
            raise ConvError("--format has nothing to write", "Add -o FILE, or -o - for standard output.")
        return targets.destinations(inputs, self.options)

    def other_inputs(self) -> list[Path | int]:
        return self.builder.watch.files

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        return any(each and each.is_standard_output for each in destinations)

    def work(self, arguments: Sequence[str]) -> list[Work]:
        self.is_batch = len(arguments) > 1
        return list(zip(arguments, self.plan_outputs(arguments), strict=True))

    def folders(self, work: list[Work]) -> dict[Path, int]:
        """Those to make first, each with the permissions that it may have."""
        folder = targets.output_folder(self.options)
        return {folder: 0o777} if folder else {}

    def read(self, argument: str) -> tuple[Tensor, InputWatch]:
        return self._files.read(argument, self.raw_type)

    def fail(self, name: str, error: ConvError) -> None:
        complain(error)
        self.failed += 1

    def tally(self) -> str:
        return f"{self.done} of {self.done + self.failed} files written"

    def run(self, files: InputFiles) -> int:
        self._files, work = files, self.work(files.arguments)
        paths = [file for argument, _ in work if (file := file_of(argument)) is not None]
        self.guard = targets.Guard([*paths, *self.other_inputs()], self.options.force)
        for argument, destination in work:
            if destination:
                self.guard.claim(destination.path, argument)
        self.stream = sys.stderr if self.writes_to_standard_output(each for _, each in work) else sys.stdout
        self._bar = ProgressBar(f"{len(work)} files" if self.is_batch else "working", not self.options.quiet)
        self._status = Status.DONE
        try:
            rules = policy.Policy(len(work), winograd=not self.is_reference)
            with Outbox() as outbox, workers.using(self.options.threads, self._bar.update), policy.following(rules):
                for folder, mode in self.folders(work).items():
                    outbox.make_folder(folder, mode)
                workers.run(work, self._attempt, self._deliver)
        finally:
            self._bar.clear()
        if self.is_batch and self.options.output is not None and not (self.options.quiet or self.options.json):
            show([Section(verbatim=[""] * (not self.is_terse) + [self.tally()])], sys.stdout)
        return Status.ERROR if self.failed else self._status

    def _attempt(self, item: Work, scratch: Scratch) -> tuple[str, Report | ConvError]:
        name, destination = item
        try:
            if self.descriptions and not self.shows_steps and (size := self._files.coming_size()):
                rehearse(lambda blank: bind(self.input_of(blank), self.descriptions[:1]), *size)
            tensor, watch = self.read(name)
            with about(name if self.is_batch else ""), Outbox() as outbox:
                report = self.process(as_typed(name), tensor, destination, outbox)
                watch.require_unchanged()
                self.builder.watch.require_unchanged()
            written = {"output_file": destination.name} if destination else {}
            return name, report._replace(facts={"input": as_typed(name), **written, **report.facts})
        except ConvError as error:
            return name, error

    def _deliver(self, attempt: tuple[str, Report | ConvError]) -> None:
        name, outcome = attempt
        self._bar.clear()
        if isinstance(outcome, ConvError):
            self.fail(name, outcome)
            return
        self._status = max(self._status, outcome.status)
        if self.options.json:
            show_json(outcome.facts, self.stream)
        elif not self.options.quiet:
            self.stream.write("\n" if self.done and not self.is_terse else "")
            with workers.using(1):
                show(outcome.sections, self.stream)
        if outcome.play:
            self.stream.write("" if self.options.quiet else "\n")
            outcome.play(self.stream)
        self.done += 1
