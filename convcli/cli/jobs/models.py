"""`run --model`."""

import os
from collections.abc import Sequence

from convcli.cli.jobs.inputs import stage_and_file
from convcli.cli.jobs.layers import LayerJob
from convcli.cli.layer_lines import LayerLine, with_amendments
from convcli.cli.options import FigureOptions, InputOptions, InspectOptions, ModelOptions, OutputOptions
from convcli.engine.rounding import RUNTIMES
from convcli.engine.word_type import WordType
from convcli.files.tensor import Tensor
from convcli.layers.settings import Description
from convcli.models import ModelFile
from convcli.network.network import Network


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
        contents = self.model.read(input.array.shape, self.given.runtime, self.given.until)
        descriptions = self._amended(contents.descriptions())
        if not self._is_about_every_layer:
            contents.require_one_output()
        return self.model.network(input, descriptions)

    def rivals(self, network: Network) -> dict[str, Network]:
        if self.amendments or all(layer.output.dtype.kind == "f" for layer in network.layers):
            return {}  # No runtime computes an amended model.
        shape, networks = network.input.array.shape, {}
        for runtime in RUNTIMES:
            contents = self.model.read(shape, runtime, self.given.until)
            if contents.is_supported and len(contents.layers) == len(network.layers):
                networks[runtime] = self.model.network(network.input, contents.descriptions())
        return networks

    @property
    def _is_about_every_layer(self) -> bool:
        """Whether the command only dumps or checks the layers by their numbers, so that no output has to be picked."""
        inspect, checked = self.inspect, self.inspect.check or []
        if self.options.output is not None or inspect.dout is not None or inspect.explain is not None:
            return False
        names_its_layer = [os.path.isdir(each) or stage_and_file(each)[0] != "out" for each in checked]
        return all(names_its_layer) if checked else inspect.dump is not None

    def _amended(self, descriptions: list[Description]) -> list[Description]:
        lines = with_amendments([LayerLine(each.kind, {}) for each in descriptions], self.amendments)
        for index, line in enumerate(lines):
            if line.settings:
                (amended,) = self.builder.descriptions([line], numbered=False)
                descriptions[index] = descriptions[index].replace(
                    **{name: amended.given.get(name) for name in line.settings}
                )
        return descriptions
