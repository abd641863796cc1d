"""What every job does with its inputs: side by side, reported in order, and going on past a bad one."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from convcli.binding import bind
from convcli.cli.building import Builder, as_input
from convcli.cli.jobs import targets
from convcli.cli.jobs.inputs import InputFiles
from convcli.cli.jobs.rehearsal import rehearse
from convcli.cli.options.files import InputOptions, OutputOptions
from convcli.cli.signals import end_cleanly_on_bus_error
from convcli.cli.status import Status
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.progress import ProgressBar
from convcli.display.terminal import complain, show, show_json
from convcli.engine import workers
from convcli.engine.arrays import Scratch
from convcli.engine.fast import policy
from convcli.errors import ConvError, about, one_of
from convcli.formats.outbox import Outbox
from convcli.formats.tensor import Tensor
from convcli.formats.watch import file_of
from convcli.formats.writing import METADATA_LEVELS, RANGES, Destination, PictureStyle
from convcli.inputs import Input
from convcli.layers.description import Description
from convcli.network import Network


class Report(NamedTuple):
    facts: dict[str, Any]
    """For `--json`."""
    sections: Iterable[Section]
    status: Status = Status.DONE
    play: Callable[[TextIO], None] | None = None
    """It follows the sections."""


def picture_style(options: OutputOptions) -> PictureStyle:
    metadata = None if options.metadata is None else one_of("--metadata", options.metadata, METADATA_LEVELS)
    return PictureStyle(one_of("--range", options.range, RANGES), options.grid, options.quality, metadata)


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

    def __init__(self, input_options: InputOptions, options: OutputOptions) -> None:
        end_cleanly_on_bus_error()
        self.input_options, self.options, self.builder = input_options, options, Builder()
        self._input_settings = self.builder.input_settings(input_options, options.output_layout)
        self.style = picture_style(options)
        self.shows_steps = options.output is None if options.steps is None else options.steps

    @abstractmethod
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report: ...

    def input_of(self, tensor: Tensor) -> Input:
        return as_input(tensor, self._input_settings, self.input_options.alpha.lower() == "channel")

    def input_lines(
        self, name: str, network: Network, tensor: Tensor, has_layout: bool = True
    ) -> list[tuple[str, str]]:
        notes = [("note", note) for note in tensor.notes]
        return [*summary.input_facts(name, network, has_layout), *notes, *self.builder.notes]

    def plan(self, inputs: Sequence[str]) -> list[Destination | None]:
        if self.options.format and self.options.output is None:
            raise ConvError("--format has nothing to write", "Add -o FILE, or -o - for standard output.")
        return targets.destinations(inputs, self.options)

    def other_inputs(self) -> list[Path | int]:
        return self.builder.watch.files

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        return any(each and each.is_standard_output for each in destinations)

    def run(self, files: InputFiles) -> int:
        self._files, inputs = files, files.arguments
        work = list(zip(inputs, self.plan(inputs), strict=True))
        paths = [file for file in map(file_of, inputs) if file is not None]
        self.guard = targets.Guard([*paths, *self.other_inputs()], self.options.force)
        for argument, destination in work:
            if destination:
                self.guard.claim(destination.path, argument)
        self._stream = sys.stderr if self.writes_to_standard_output(each for _, each in work) else sys.stdout
        self._bar = ProgressBar(f"{len(inputs)} files" if len(inputs) > 1 else "working", not self.options.quiet)
        self._status, self._named, self._reported = Status.DONE, len(inputs) > 1, 0
        try:
            rules = policy.Policy(len(inputs), winograd=not self.is_reference)
            with Outbox() as outbox, workers.using(self.options.threads, self._bar.update), policy.following(rules):
                if (folder := targets.output_folder(self.options)) is not None:
                    outbox.make_folder(folder)
                workers.run(work, self._attempt, self._deliver)
        finally:
            self._bar.clear()
        if self._named and self.options.output is not None and not (self.options.quiet or self.options.json):
            print(f"\n{self._reported} of {len(inputs)} files written")
        return self._status

    def _attempt(self, item: tuple[str, Destination | None], scratch: Scratch) -> Report | ConvError:
        name, destination = item
        try:
            if self.descriptions and not self.shows_steps and (size := self._files.coming_size()):
                rehearse(lambda blank: bind(self.input_of(blank), self.descriptions[:1]), *size)
            tensor, watch = self._files.read(name)
            with about(name if self._named else ""), Outbox() as outbox:
                report = self.process(name.strip(), tensor, destination, outbox)
                watch.require_unchanged()
                self.builder.watch.require_unchanged()
            written = {"output_file": destination.name} if destination else {}
            return report._replace(facts={"input": name.strip(), **written, **report.facts})
        except ConvError as error:
            return error

    def _deliver(self, outcome: Report | ConvError) -> None:
        self._bar.clear()
        if isinstance(outcome, ConvError):
            complain(outcome)
            self._status = Status.ERROR
            return
        self._status = max(self._status, outcome.status)
        if self.options.json:
            show_json(outcome.facts, self._stream)
        elif not self.options.quiet:
            self._stream.write("\n" if self._reported else "")
            with workers.using(1):
                show(outcome.sections, self._stream)
        if outcome.play:
            self._stream.write("" if self.options.quiet else "\n")
            outcome.play(self._stream)
        self._reported += 1
