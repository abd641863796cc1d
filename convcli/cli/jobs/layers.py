"""The job of conv, pool and run, which differ only in how their layers are described.

What only some flags need is imported where it is used, so that a plain command starts quickly.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convcli.cli.flags import QUOTE_HINT, last_row_of, with_quote_hint
from convcli.cli.jobs import outputs
from convcli.cli.jobs.inputs import stage_and_file
from convcli.cli.jobs.job import Job, Report, shape_facts
from convcli.cli.jobs.outputs import SummaryLines
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import FigureOptions, InputOptions, InspectOptions, OutputOptions
from convcli.display import shapes, summary
from convcli.display.document import Section, figure
from convcli.engine.arrays import Readable
from convcli.errors import ConvError, one_of
from convcli.files.outbox import Outbox, allocate_anywhere
from convcli.files.tensor import Tensor
from convcli.files.writing import TENSOR_FORMATS, Destination
from convcli.loading import file_of
from convcli.network.binding import bind
from convcli.network.network import Backward, Network
from convcli.network.run import Run

if TYPE_CHECKING:
    from convcli.cli.jobs.figures import DeliveredFigure

_SMALL_VALUES = 2**26  # A larger output that goes to no file is computed only where it is shown.


class View(NamedTuple):
    """What the user wants to see of a run."""

    answer_or_figure: bool
    """An answer or a figure is the point of the command, so by default it takes the place of the tables."""
    output_table: bool
    every_step: bool
    """The tables show how the output and any gradients are made."""
    gradient_tables: bool
    layer_summaries: bool
    output_in_json: bool
    gradients_in_json: bool

    @classmethod
    def of(cls, output: OutputOptions, inspect: InspectOptions, figure: FigureOptions, numbered: bool) -> View:
        answer_or_figure = inspect.asks_question or figure.wanted
        if output.steps is None:
            output_table = output.shows_tables and not answer_or_figure
            every_step = output_table and not numbered  # A network shows only its result.
        else:
            output_table = every_step = output.steps
        shows_gradients = inspect.dout is not None and not inspect.exports
        # The check of a folder has a table with a line for each layer, which the summary's lines would only bury.
        checks_a_folder = any(os.path.isdir(argument) for argument in inspect.check or [])
        return cls(
            answer_or_figure=answer_or_figure,
            output_table=output_table,
            every_step=every_step,
            gradient_tables=shows_gradients and not answer_or_figure,
            layer_summaries=output.verbose or not checks_a_folder,
            output_in_json=output.json and output.output is None and not inspect.asks_question,
            gradients_in_json=output.json and shows_gradients,
        )


def _may_be_cut(flag: str, network: Network) -> bool:
    """Tell whether the command line ends with this flag and what could be the first of the output's rows."""
    *outer_sizes, width = network.output_shape
    return prod(outer_sizes) > 1 and len(last_row_of(flag)) == width


class LayerJob(Job):
    """It makes one `Run` for each input. The files, tables, answers and figures are all read from that run."""

    def __init__(
        self,
        lines: list[LayerLine],
        input_options: InputOptions,
        output_options: OutputOptions,
        inspect: InspectOptions,
        figure_options: FigureOptions,
        numbered: bool = False,
        layer_file: str | None = None,
    ) -> None:
        """If `numbered` is set, messages and stages name each layer by its number, as in the command `run`."""
        super().__init__(input_options, output_options)
        self.inspect = inspect
        self.figure_options = figure_options
        self.numbered = numbered
        self.layer_file = layer_file
        self.descriptions = self.builder.descriptions(lines, numbered)
        self.view = View.of(output_options, inspect, figure_options, numbered)
        self.shows_steps = self.view.every_step
        self.is_reference = bool(inspect.check)
        self._dout_array = None
        """The user's dout. It is None if there is no --dout, and for --dout ones."""
        if inspect.dout is not None and inspect.dout.lower() != "ones":
            self._dout_array = self.builder.array("dout", inspect.dout)

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        network = self.network_for(tensor)
        run = Run(network, self._dout_for(network), allocate_anywhere)

        # Whatever may refuse the command comes before any file is written.
        if self.view.output_in_json:
            outputs.require_printable(network.output_shape)
        self._claim_further_files(run, outbox)
        answers = self._answer(run, tensor)

        result_lines = self._compute_and_write(run, tensor, destination, outbox)
        backward = None if run.dout is None else run.backward
        penalty = run.penalty
        figure_lines, play = self._draw(name, network, backward, outbox)

        lines = self.input_lines(name, network, tensor)
        if _may_be_cut("--check", network):
            lines.append(("note", f"the matrix of --check has one row. {QUOTE_HINT}"))
        verbose = self.output_options.verbose
        if self.view.layer_summaries:
            lines += summary.layer_facts(network, run.forward, verbose)
        lines += summary.output_facts(network, destination, verbose or self.is_reference)
        lines += [*result_lines, *figure_lines, *self._export(run, outbox)]
        if penalty is not None:
            lines.append(("penalty", figure(penalty)))
        facts = self._json_facts(run, penalty) if self.output_options.json else {}
        sections = chain([Section(facts=lines)], self._tables(run), answers.sections)
        return Report(shape_facts(network) | facts | answers.facts, sections, answers.status, play)

    def network_for(self, tensor: Tensor) -> Network:
        return bind(self.input_of(tensor), self.descriptions, self.numbered)

    def networks_by_runtime(self, network: Network) -> dict[str, Network]:
        """Return the network as each runtime computes it. Only a model's runtimes differ."""
        return {}

    def plan_outputs(self, inputs: Sequence[str]) -> list[Destination | None]:
        inspect = self.inspect
        if inspect.dout is None and (inspect.grads is not None or inspect.lr is not None):
            raise ConvError("--grads and --lr need the gradient of the output", "Add --dout ones, or --dout FILE.")
        if not inspect.check and (inspect.rtol is not None or inspect.atol is not None):
            raise ConvError("--rtol and --atol only work with --check", "Add --check FILE.")
        if len(inputs) > 1 and (inspect.exports or self.figure_options.wanted):
            raise ConvError(
                "--grads, --dump, --figure and --play work with only one input", "Run the command once for each input."
            )
        self.figure_options.check(self.output_options.json)
        if inspect.dump is None:
            return super().plan_outputs(inputs)
        one_of("format for --dump", self._dump_format, TENSOR_FORMATS)
        return outputs.destinations(inputs, self.output_options, format_is_shared=True)

    def other_inputs(self) -> list[Path | int]:
        names = [stage_and_file(argument)[1] for argument in self.inspect.check or []]
        folders = [Path(name) for name in names if os.path.isdir(name)]
        names += [str(path) for folder in folders for path in folder.iterdir()]
        files = [file_of(name) for name in (*names, self.layer_file) if name]
        return [*super().other_inputs(), *(file for file in files if file is not None)]

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        grads = None if self.inspect.grads is None else Destination(Path(self.inspect.grads), "npz")
        return super().writes_to_standard_output([*destinations, grads])

    @property
    def _dump_format(self) -> str:
        return self.output_options.format or "npy"

    def _dout_for(self, network: Network) -> Readable | None:
        if self.inspect.dout is None:
            return None
        if self._dout_array is None:
            return np.broadcast_to(np.int32(1), network.output.shape)
        try:
            return network.upstream(self._dout_array)
        except ConvError as error:
            if _may_be_cut("--dout", network):
                raise with_quote_hint(error) from None
            raise

    def _claim_further_files(self, run: Run, outbox: Outbox) -> None:
        """Make sure that the files of --grads, --dump and --figure can be written."""
        inspect = self.inspect
        if inspect.exports:
            from convcli.cli.jobs import exports

            if inspect.grads is not None:
                exports.plan_gradients(Path(inspect.grads), self.guard)
            if inspect.dump is not None:
                exports.plan_dump(run, Path(inspect.dump), self._dump_format.lower(), outbox, self.guard)
        if self.figure_options.figure is not None:
            self.guard.claim(Path(self.figure_options.figure), "--figure")

    def _answer(self, run: Run, tensor: Tensor) -> Report:
        if not self.inspect.asks_question:
            return Report({}, [])
        from convcli.cli.jobs.questions import answer

        if self.is_batch:
            # A check picks its backends as for one file. A batch may pick others, which round differently.
            run = Run(run.network, run.dout, allocate_anywhere)
        return answer(run, tensor.picture, self.inspect, self.style, self.networks_by_runtime, self.builder.seed)

    def _compute_and_write(
        self, run: Run, tensor: Tensor, destination: Destination | None, outbox: Outbox
    ) -> SummaryLines:
        """Make the forward pass if anything needs the whole output. Otherwise the run stays lazy."""
        view = self.view
        layers = run.network.layers
        is_small = all(prod(layer.output.shape) <= _SMALL_VALUES for layer in layers)
        keep = run.needs_every_tensor or self.inspect.dump is not None or (is_small and view.every_step)
        if destination:
            return outputs.write_result(run, tensor.picture, outbox, destination, self.style, keep)
        has_accumulators = any(layer.epilogue.requantization for layer in layers)  # The summary gives their range.
        is_reported = view.output_table or has_accumulators or not view.answer_or_figure
        if keep or view.output_in_json or (is_small and is_reported):
            outputs.compute_once(run, keep)
        return []

    def _draw(self, name: str, network: Network, backward: Backward | None, outbox: Outbox) -> DeliveredFigure:
        if not self.figure_options.wanted:
            return [], None
        from convcli.cli.jobs.figures import deliver_figure, write_network
        from convcli.figures.scenes import figure_of

        options = self.figure_options
        if self.numbered:
            outline = shapes.NetworkOutline(
                network.costs, network.descriptions, network.x.shape, network.layout.channels_last
            )
            return write_network(outline, options, outbox), None
        drawing = figure_of(network, backward, self.inspect.explain, with_col=options.col, blank=options.blank)
        return deliver_figure(drawing, options, outbox, name)

    def _export(self, run: Run, outbox: Outbox) -> SummaryLines:
        """Write the files of --grads and --dump."""
        inspect = self.inspect
        if not inspect.exports:
            return []
        from convcli.cli.jobs import exports

        lines = []
        if inspect.grads is not None:
            lines.append(exports.write_gradients(run, inspect.lr, Path(inspect.grads), outbox))
        if inspect.dump is not None:
            lines.append(exports.write_dump(run, Path(inspect.dump), self._dump_format.lower(), outbox, self.guard))
        return lines

    def _json_facts(self, run: Run, penalty: float | None) -> dict[str, Any]:
        from convcli.display import integers
        from convcli.explain.stages import gradient_stages
        from convcli.files.vectors import jsonable

        network = run.network
        layers = shapes.layer_facts(network.costs, network.x.shape, network.layout.channels_last)
        for number, layer in enumerate(network.layers, 1):
            layers[number - 1] |= integers.numbers(layer, run.forward.seen.get(number))
        facts = {
            "layers": layers,
            "path": ", ".join(run.forward.backends.values()) or None,
            "penalty": jsonable(penalty or 0.0),
        }
        if self.view.output_in_json:
            facts["output"] = outputs.output_as_json(run)
        if self.view.gradients_in_json:
            outputs.require_printable(network.input_shape)
            stages = gradient_stages(network, lambda: run.backward, self.inspect.lr)
            facts["gradients"] = {stage.name: jsonable(stage.values()) for stage in stages}
        return facts

    def _tables(self, run: Run) -> Iterator[Section]:
        view = self.view
        if not (view.output_table or view.gradient_tables):
            return
        from convcli.display import walkthrough

        if view.output_table:
            yield from walkthrough.forward(run.network, run.tensors, view.every_step)
        if view.every_step and run.dout is not None:
            yield from walkthrough.backward_steps(run.network, run.tensors, run.backward, self.inspect.lr)
            yield from walkthrough.gradient_examples(run)
        elif view.gradient_tables:
            yield from walkthrough.gradients(run.network, run.backward, self.inspect.lr)
        if view.output_table and not view.answer_or_figure and self.output_options.output is None:
            from convcli.cli.jobs.questions import next_steps

            yield next_steps(run.network)
