"""The job of conv, pool and run, which differ only in how their layers are described."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from convcli.cli.jobs import results, targets
from convcli.cli.jobs.batch import Job, Report, shape_facts
from convcli.cli.jobs.inputs import stage_and_file
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import FigureOptions, InputOptions, InspectOptions, OutputOptions
from convcli.display import shapes, summary
from convcli.display.document import Section, figure
from convcli.engine import policy
from convcli.engine.arrays import Readable
from convcli.errors import ConvError, one_of
from convcli.files.outbox import Outbox, allocate_anywhere
from convcli.files.tensor import Tensor
from convcli.files.writing import TENSOR_FORMATS, Destination
from convcli.layers.training import Training
from convcli.loading import file_of
from convcli.network.binding import bind
from convcli.network.network import Backward, Forward, Network
from convcli.network.run import Run

if TYPE_CHECKING:
    from convcli.cli.jobs.figures import Delivered


class LayerJob(Job):
    """What only some flags need is imported where it is used, to keep the plain command quick."""

    def __init__(
        self,
        lines: list[LayerLine],
        input_options: InputOptions,
        options: OutputOptions,
        inspect: InspectOptions,
        figure: FigureOptions,
        numbered: bool = False,
        layer_file: str | None = None,
    ) -> None:
        super().__init__(input_options, options)
        self.inspect, self.figure, self.numbered, self.layer_file = inspect, figure, numbered, layer_file
        self.descriptions = self.builder.descriptions(lines, numbered)
        self.asks_question = inspect.explain is not None or bool(inspect.check)
        self.has_own_view = self.asks_question or figure.wanted
        self.is_reference = bool(inspect.check)
        self.exports = inspect.grads is not None or inspect.dump is not None
        self.prints_values = options.json and options.output is None and not self.asks_question
        if options.steps is None:  # An answer or a figure takes the tables' place, and a network shows only its result.
            self.shows_result = self.shows_steps and not self.has_own_view
            self.shows_steps = self.shows_result and not numbered
        else:
            self.shows_result = self.shows_steps
        self.wants_ones = inspect.dout is not None and inspect.dout.lower() == "ones"
        self.dout = None if inspect.dout is None or self.wants_ones else self.builder.array("dout", inspect.dout)

    def plan_outputs(self, inputs: Sequence[str]) -> list[Destination | None]:
        inspect = self.inspect
        if inspect.dout is None and (inspect.grads is not None or inspect.lr is not None):
            raise ConvError("--grads and --lr need the output's gradient", "Add --dout ones, or --dout FILE.")
        if not inspect.check and (inspect.rtol is not None or inspect.atol is not None):
            raise ConvError("--rtol and --atol belong to --check", "Add --check FILE.")
        if len(inputs) > 1 and (self.exports or self.figure.wanted):
            raise ConvError("--grads, --dump, --figure and --play take one input at a time", "Run it once for each.")
        self.figure.check(self.options.json)
        if inspect.dump is None:
            return super().plan_outputs(inputs)
        one_of("format for --dump", self.options.format or "npy", TENSOR_FORMATS)
        return targets.destinations(inputs, self.options, format_is_shared=True)

    def other_inputs(self) -> list[Path | int]:
        checked = [stage_and_file(argument)[1] for argument in self.inspect.check or []]
        checked += [str(path) for name in checked if os.path.isdir(name) for path in Path(name).iterdir()]
        named = [file_of(name) for name in (*checked, self.layer_file) if name]
        return [*super().other_inputs(), *(file for file in named if file is not None)]

    def writes_to_standard_output(self, destinations: Iterable[Destination | None]) -> bool:
        grads = None if self.inspect.grads is None else Destination(Path(self.inspect.grads), "npz")
        return super().writes_to_standard_output([*destinations, grads])

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        network = self.network_for(tensor)
        dout = self._upstream(network)
        keeps_ties = dout is not None and any(each.kind == "pool" for each in network.descriptions[1:])
        with policy.following(policy.current()._replace(keeps_ties=keeps_ties)):
            return self._run(name, tensor, network, dout, destination, outbox)

    def _run(
        self,
        name: str,
        tensor: Tensor,
        network: Network,
        dout: Readable | None,
        destination: Destination | None,
        outbox: Outbox,
    ) -> Report:
        if self.prints_values:
            results.require_printable(network.output_shape)
        self._plan_exports(network, dout, outbox)
        if self.figure.figure is not None:
            self.guard.claim(Path(self.figure.figure), "--figure")
        answers = self._answer(network, dout, tensor)
        forward, written = self._forward(network, tensor, outbox, destination)
        backward = None if dout is None else network.backward(forward.tensors, dout, allocate_anywhere)
        penalty = _penalty(network, forward)
        drawn, play = self._draw(name, network, backward, outbox)
        lines = [
            *self.input_lines(name, network, tensor),
            *([] if self._checks_a_folder else summary.layer_facts(network, forward, self.options.verbose)),
            *summary.output_facts(network, destination, self.options.verbose or self.is_reference),
            *written,
            *drawn,
            *self._export(network, outbox, forward.tensors, backward),
            *([] if penalty is None else [("penalty", figure(penalty))]),
        ]
        facts = self._json_facts(network, forward, penalty, backward) if self.options.json else {}
        sections = chain([Section(facts=lines)], self._tables(network, forward.tensors, backward), answers.sections)
        return Report(shape_facts(network) | facts | answers.facts, sections, answers.status, play)

    def network_for(self, tensor: Tensor) -> Network:
        return bind(self.input_of(tensor), self.descriptions, self.numbered)

    def rivals(self, network: Network) -> dict[str, Network]:
        """The same network as each runtime computes it, where they differ."""
        return {}

    def _upstream(self, network: Network) -> Readable | None:
        if self.wants_ones:
            return np.broadcast_to(np.int32(1), network.output.shape)
        return None if self.dout is None else network.upstream(self.dout)

    def _forward(
        self, network: Network, tensor: Tensor, outbox: Outbox, destination: Destination | None
    ) -> tuple[Forward, results.Lines]:
        penalizes_output = any(Training.of(layer.description).activity for layer in network.layers)
        needs_every_output = penalizes_output or self.inspect.dump is not None or self.inspect.dout is not None
        is_small = results.is_small(network)
        has_accumulators = any(layer.epilogue.requantization for layer in network.layers)  # The summary tells of them.
        for_tables = is_small and (self.shows_result or has_accumulators or not self.has_own_view)
        if not (destination or needs_every_output or self.prints_values or for_tables):
            return Forward(network.lazily(), {}, {}), []
        keep = needs_every_output or (is_small and self.shows_steps)
        return results.produce(network, tensor.picture, outbox, destination, self.style, keep)

    def _answer(self, network: Network, dout: Readable | None, tensor: Tensor) -> Report:
        if not self.asks_question:
            return Report({}, [])
        from convcli.cli.jobs.questions import answer

        return answer(network, dout, tensor.picture, self.inspect, self.style, self.rivals)

    def _draw(self, name: str, network: Network, backward: Backward | None, outbox: Outbox) -> Delivered:
        if not self.figure.wanted:
            return [], None
        from convcli.cli.jobs.figures import deliver
        from convcli.figures.scenes import figure_of

        described = figure_of(network, backward, self.inspect.explain, with_col=self.figure.col)
        return deliver(described, self.figure, outbox, name)

    @property
    def _checks_a_folder(self) -> bool:
        """Its table has a line for each layer, which the summary's would only bury."""
        return not self.options.verbose and any(map(os.path.isdir, self.inspect.check or []))

    @property
    def _dump_folder(self) -> Destination | None:
        folder = self.inspect.dump
        return None if folder is None else Destination(Path(folder), (self.options.format or "npy").lower())

    def _plan_exports(self, network: Network, dout: Readable | None, outbox: Outbox) -> None:
        if not self.exports:
            return
        from convcli.cli.jobs import exports

        if self.inspect.grads is not None:
            exports.plan_gradients(Path(self.inspect.grads), self.guard)
        if self._dump_folder:
            exports.plan_dump(network, dout, self._dump_folder, outbox, self.guard)

    def _export(
        self, network: Network, outbox: Outbox, tensors: list[Readable], backward: Backward | None
    ) -> results.Lines:
        if not self.exports:
            return []
        from convcli.cli.jobs import exports

        lines = []
        if backward and self.inspect.grads is not None:
            lines.append(exports.store_gradients(network, backward, self.inspect.lr, Path(self.inspect.grads), outbox))
        if self._dump_folder:
            lines.append(exports.dump(network, tensors, backward, self._dump_folder, outbox, self.guard))
        return lines

    def _json_facts(
        self, network: Network, forward: Forward, penalty: float | None, backward: Backward | None
    ) -> dict[str, Any]:
        from convcli.display import integers
        from convcli.explain.stages import gradient_stages
        from convcli.files.vectors import jsonable

        layers = shapes.layer_facts(network.costs, network.x.shape, network.layout.channels_last)
        for number, layer in enumerate(network.layers, 1):
            layers[number - 1] |= integers.numbers(layer, forward.seen.get(number))
        facts = {
            "layers": layers,
            "path": ", ".join(forward.backends.values()) or None,
            "penalty": jsonable(penalty or 0.0),
        }
        if self.prints_values:
            facts["output"] = results.as_json(network, forward.tensors[-1])
        if backward and not self.exports:
            results.require_printable(network.input_shape)
            stages = gradient_stages(network, lambda: backward, self.inspect.lr)
            facts["gradients"] = {stage.name: jsonable(stage.values()) for stage in stages}
        return facts

    def _tables(self, network: Network, tensors: list[Readable], backward: Backward | None) -> Iterator[Section]:
        if not (self.shows_result or backward):
            return
        from convcli.display import walkthrough

        if self.shows_result:
            yield from walkthrough.forward(network, tensors, self.shows_steps)
        if backward and self.shows_steps:
            yield from walkthrough.backward_steps(network, tensors, backward, self.inspect.lr)
        elif backward and not (self.exports or self.has_own_view):
            yield from walkthrough.gradients(network, backward, self.inspect.lr)


def _penalty(network: Network, forward: Forward) -> float | None:
    run = Run(network)
    run._forward = forward
    return run.penalty
