"""What every job does with its inputs: it processes them in parallel, reports in order, and goes on past a bad one."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from convcli.cli.building import Builder, as_input
from convcli.cli.flags import QUOTE_HINT, Status, as_typed, last_row_of, with_hint_for_cut_input
from convcli.cli.jobs import outputs
from convcli.cli.jobs.inputs import InputFiles
from convcli.cli.jobs.outputs import SummaryLines
from convcli.cli.main import end_cleanly_on_bus_error
from convcli.cli.options import InputOptions, OutputOptions
from convcli.display import summary
from convcli.display.document import Section
from convcli.display.terminal import ProgressBar, show, show_error, show_json
from convcli.engine import policy, workers
from convcli.engine.arrays import Scratch
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about, one_of
from convcli.files.outbox import Outbox
from convcli.files.random_values import RandomStream
from convcli.files.tensor import PictureInfo, Tensor
from convcli.files.writing import COMPRESSIONS, METADATA_LEVELS, RANGES, Destination, PictureStyle
from convcli.layers.kernels import states_three_axes
from convcli.layers.settings import Description
from convcli.loading import InputWatch, file_of
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.network import Network

Task = tuple[str, Destination | None]
"""An input's argument, and where its result goes."""

_PRECOMPILED_BACKENDS = ("compiled lines", "separable", "compiled im2col")
_PRECOMPILED_SIDE = 64


class Report(NamedTuple):
    """What is printed about one input."""

    facts: dict[str, Any]
    """The object that `--json` prints."""
    sections: Iterable[Section]
    """What is printed without `--json`. A generator's sections are only made if they are printed."""
    status: Status = Status.DONE
    play: Callable[[TextIO], None] | None = None
    """It plays a figure in the terminal, after the sections."""


class Job(ABC):
    """One command, carried out on all of its inputs by `run`. A subclass implements `process`, for one input."""

    descriptions: Sequence[Description] = ()
    """The layers, if they are known before an input is read."""
    is_reference = False
    """Whether another program's results are compared with this job's."""
    raw_type: WordType | None = None
    """The type of an input that is a .bin file, if the user gives none."""
    is_editor = False
    """Whether pictures are treated as a picture editor would, and not as plain numbers."""
    is_batch = False
    """Whether there are several inputs, so that errors name theirs and a tally is printed."""
    is_terse = False
    """Whether each report is one line."""

    def __init__(self, input_options: InputOptions, output_options: OutputOptions) -> None:
        end_cleanly_on_bus_error()
        self.input_options = input_options
        self.output_options = output_options
        self.builder = Builder(input_options.seed)
        self._input_settings = self.builder.input_settings(input_options, output_options.output_layout)
        self.style = _picture_style(output_options)._replace(is_editor=self.is_editor)
        self.shows_steps = output_options.shows_tables
        self.stream = sys.stdout
        self.done = 0
        self.failed = 0

    def run(self, files: InputFiles) -> int:
        """Process every input, and return the exit status."""
        options = self.output_options
        self._files = files
        tasks = self.tasks(files.arguments)
        input_files = [file_of(argument) for argument, _ in tasks]
        self.guard = outputs.Guard(
            [file for file in [*input_files, *self.other_inputs()] if file is not None], options.force
        )
        for argument, destination in tasks:
            if destination:
                self.guard.claim(destination.path, argument)
        is_piping = self.writes_to_standard_output(destination for _, destination in tasks)
        self.stream = sys.stderr if is_piping else sys.stdout
        self._bar = ProgressBar(f"{len(tasks)} files" if self.is_batch else "working", not options.quiet)
        self._status = Status.DONE
        try:
            with (
                Outbox() as outbox,
                workers.using(options.threads, self._bar.update),
                policy.following(policy.Policy(len(tasks), winograd=not self.is_reference)),
            ):
                for folder, mode in self.folders(tasks).items():
                    outbox.make_folder(folder, mode)
                workers.run(list(enumerate(tasks, 1)), self._attempt, self._print_outcome)
        finally:
            self._bar.clear()
        if self.is_batch and options.output is not None and not (options.quiet or options.json):
            lines = [self.tally()] if self.is_terse else ["", self.tally()]
            show([Section(verbatim=lines)], sys.stdout)
        return Status.ERROR if self.failed else self._status

    # What a subclass implements or overrides.

    @abstractmethod
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        """Do the work for one input, and write its files through `outbox`. Several threads may call this at once."""

    def tasks(self, arguments: Sequence[str]) -> list[Task]:
        self.is_batch = len(arguments) > 1
        return list(zip(arguments, self.plan_outputs(arguments), strict=True))

    def plan_outputs(self, inputs: Sequence[str]) -> list[Destination | None]:
        """Check the options that concern output files, and return where each input's result goes."""
        if self.output_options.format and self.output_options.output is None:
            raise ConvError("--format needs an output file", "Add -o FILE, or -o - for standard output.")
        return outputs.destinations(inputs, self.output_options)

    def other_inputs(self) -> list[Path | int]:
        """Return the further files that the job reads, such as kernels. No output may overwrite them."""
        return self.builder.watch.files

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        return any(destination and destination.is_standard_output for destination in destinations)

    def folders(self, tasks: list[Task]) -> dict[Path, int]:
        """Return the folders to make before any work, each with the permissions that it may have."""
        folder = outputs.output_folder(self.output_options)
        return {folder: 0o777} if folder else {}

    def read(self, argument: str, number: int) -> tuple[Tensor, InputWatch]:
        """Read the input with this number, which is counted from 1."""
        return self._files.read(argument, self.raw_type, RandomStream(self.builder.seed, "input", number))

    def fail(self, name: str, error: ConvError) -> None:
        """Report that one input has failed."""
        show_error(with_hint_for_cut_input(error))
        self.failed += 1

    def tally(self) -> str:
        """Return the last line of a job with several inputs."""
        return f"{self.done} of {self.done + self.failed} files written"

    # What a subclass may call.

    def input_of(self, tensor: Tensor) -> Input:
        """Make a network's input from a tensor and the input options."""
        alpha_is_data = self.input_options.alpha.lower() == "channel"
        has_3d_window = any(map(states_three_axes, self.descriptions))
        return as_input(tensor, self._input_settings, alpha_is_data, self.is_editor, has_3d_window)

    def input_lines(self, name: str, network: Network, tensor: Tensor, has_layout: bool = True) -> SummaryLines:
        notes = [("note", note) for note in tensor.notes]
        has_several_rows = network.layout.rank >= 2 and network.x.shape[-2] > 1
        if has_several_rows and last_row_of("--kernel", "-k"):
            notes.append(("note", f"the kernel is one row of weights. {QUOTE_HINT}"))
        return [*summary.input_facts(name, network, has_layout), *notes, *self.builder.notes]

    def _attempt(self, numbered_task: tuple[int, Task], scratch: Scratch) -> tuple[str, Report | ConvError]:
        """Read and process one input. An error is returned, so that the other inputs go on."""
        number, (name, destination) = numbered_task
        try:
            may_precompile = self.descriptions and not self.shows_steps
            size = self._files.size_being_decoded() if may_precompile else None
            if size:
                self._precompile(*size)
            tensor, watch = self.read(name, number)
            with about(name if self.is_batch else ""), Outbox() as outbox:
                report = self.process(as_typed(name), tensor, destination, outbox)
                watch.require_unchanged()
                self.builder.watch.require_unchanged()
            file_names = {"input": as_typed(name)}
            if destination:
                file_names["output_file"] = destination.name
            return name, report._replace(facts=file_names | report.facts)
        except ConvError as error:
            return name, error

    def _precompile(self, height: int, width: int, pixel_bytes: int) -> None:
        """Compile the first layer's kernel while a large picture is decoded, by running a corner of a blank one.

        This changes no result. If the real picture turns out to need another kernel, that is compiled afterwards.
        """
        row = np.zeros((width,) if pixel_bytes == 1 else (width, 3), np.uint8)
        blank = Tensor(np.broadcast_to(row, (height, *row.shape)), "png", PictureInfo())
        with suppress(ConvError), np.errstate(all="ignore"):
            network = bind(self.input_of(blank), self.descriptions[:1])
            layer = network.layers[0]
            backend = layer.backend([network.x] * len(layer.inputs), Tile.whole(layer.output.shape))
            if backend.name in _PRECOMPILED_BACKENDS:
                images, channels, *sides = backend.max_tile
                corner = (images, channels, *(min(side, _PRECOMPILED_SIDE) for side in sides))
                backend.compute(Tile.whole(corner), Scratch(), None)

    def _print_outcome(self, attempt: tuple[str, Report | ConvError]) -> None:
        name, outcome = attempt
        options = self.output_options
        self._bar.clear()
        if isinstance(outcome, ConvError):
            self.fail(name, outcome)
            return
        self._status = max(self._status, outcome.status)
        if options.json:
            show_json(outcome.facts, self.stream)
        elif not options.quiet:
            if self.done and not self.is_terse:
                self.stream.write("\n")
            with workers.using(1):
                show(outcome.sections, self.stream)
        if outcome.play:
            if not options.quiet:
                self.stream.write("\n")
            outcome.play(self.stream)
        self.done += 1


def shape_facts(network: Network) -> dict[str, Any]:
    """Return the JSON facts that every job with a network has."""
    return {
        "input_shape": network.input_shape,
        "output_shape": network.output_shape,
        "layout": network.layout.name,
        "dtype": network.output.dtype.name,
    } | ({"missing_cells": network.input.missing_cells} if network.input.missing_cells else {})


def _picture_style(options: OutputOptions) -> PictureStyle:
    metadata = None if options.metadata is None else one_of("--metadata", options.metadata, METADATA_LEVELS)
    bits = None if options.bits is None else int(one_of("--bits", options.bits, ("8", "16")))
    compression = None if options.compression is None else one_of("--compression", options.compression, COMPRESSIONS)
    range_rule = one_of("--range", options.range, RANGES)
    return PictureStyle(range_rule, options.grid, options.quality, metadata, bits, compression)
