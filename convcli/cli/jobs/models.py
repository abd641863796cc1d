"""`run --model`."""

from collections.abc import Sequence

from convcli.cli.jobs.layers import LayerJob
from convcli.cli.layer_lines import LayerLine, with_amendments
from convcli.cli.options.files import InputOptions, InspectOptions, OutputOptions
from convcli.cli.options.window import FigureOptions, ModelOptions
from convcli.engine.rounding import RUNTIMES
from convcli.engine.word_type import WordType
from convcli.formats.models import ModelFile, require_known
from convcli.formats.tensor import Tensor
from convcli.inputs import Input
from convcli.layers.description import Description
from convcli.network import Network
from convcli.notation import up_to


class ModelJob(LayerJob):
    def __init__(
        self,
        given: ModelOptions,
        amendments: Sequence[str],
        reading: InputOptions,
        writing: OutputOptions,
        inspect: InspectOptions,
    ) -> None:
        super().__init__([], reading, writing, inspect, FigureOptions(), numbered=True, layer_file=given.model)
        self.given, self.amendments, self.model = given, amendments, ModelFile(given.model or "")
        self.raw_type = WordType.of(self.model.dtype)

    def network_for(self, tensor: Tensor) -> Network:
        input = self.input_of(tensor)
        # A standing default says nothing of this model, which has a layout of its own.
        input = self.model.fitted(input._replace(layout=None) if input.layout_origin else input)
        require_known(descriptions := self._descriptions(input, self.given.runtime))
        return self.model.network(input, descriptions)

    def rivals(self, network: Network) -> dict[str, Network]:
        if self.amendments or all(layer.output.dtype.kind == "f" for layer in network.layers):
            return {}  # No runtime computes an amended model.
        described = {runtime: self._descriptions(network.input, runtime) for runtime in RUNTIMES}
        known = {runtime: own for runtime, own in described.items() if not any(each.refusal for each in own)}
        return {runtime: self.model.network(network.input, own) for runtime, own in known.items()}

    def _descriptions(self, input: Input, runtime: str | None) -> list[Description]:
        descriptions = self.model.layers(input.array.shape, runtime)
        lines = with_amendments([LayerLine(each.kind, {}) for each in descriptions], self.amendments)
        for index, line in enumerate(lines):
            if line.settings:
                (amended,) = self.builder.descriptions([line], numbered=False)
                descriptions[index] = descriptions[index]._replace(
                    **{name: getattr(amended, name) for name in line.settings}
                )
        return up_to(descriptions, self.given.until)
