"""The job of `run --model`, whose layers come from a .tflite or .onnx file."""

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
        model_options: ModelOptions,
        amendments: Sequence[str],
        input_options: InputOptions,
        output_options: OutputOptions,
        inspect: InspectOptions,
        figure: FigureOptions,
    ) -> None:
        path = model_options.model
        super().__init__([], input_options, output_options, inspect, figure, numbered=True, layer_file=path)
        self.model_options = model_options
        self.amendments = amendments
        self.model = ModelFile(path or "")
        self.raw_type = WordType.of(self.model.dtype)

    def network_for(self, tensor: Tensor) -> Network:
        input = self.input_of(tensor)
        if input.layout_origin:  # A default from the environment says nothing of this model, which has its own layout.
            input = input._replace(layout=None)
        input = self.model.fitted(input)
        contents = self.model.read(input.array.shape, self.model_options.runtime, self.model_options.until)
        descriptions = self._amended(contents.descriptions())
        if not self._is_about_every_layer:
            contents.require_one_output()
        return self.model.network(input, descriptions)

    def networks_by_runtime(self, network: Network) -> dict[str, Network]:
        if self.amendments or all(layer.output.dtype.kind == "f" for layer in network.layers):
            return {}  # No runtime computes an amended model.
        shape = network.input.array.shape
        networks = {}
        for runtime in RUNTIMES:
            contents = self.model.read(shape, runtime, self.model_options.until)
            if contents.is_supported and len(contents.layers) == len(network.layers):
                networks[runtime] = self.model.network(network.input, contents.descriptions())
        return networks

    @property
    def _is_about_every_layer(self) -> bool:
        """Whether the command only dumps or checks the layers by their numbers, so that no output has to be picked."""
        inspect = self.inspect
        if self.output_options.output is not None or inspect.dout is not None or inspect.explain is not None:
            return False
        if not inspect.check:
            return inspect.dump is not None
        return all(os.path.isdir(argument) or stage_and_file(argument)[0] != "out" for argument in inspect.check)

    def _amended(self, descriptions: list[Description]) -> list[Description]:
        """Apply --amend. Its flags are parsed on empty lines, and then replace those settings of the model's layers."""
        empty_lines = [LayerLine(description.kind, {}) for description in descriptions]
        for index, line in enumerate(with_amendments(empty_lines, self.amendments)):
            if line.settings:
                amendment = self.builder.description(line, index + 1)
                changes = {name: amendment.given.get(name) for name in line.settings} | amendment.given
                descriptions[index] = descriptions[index].replace(**changes)
        return descriptions
