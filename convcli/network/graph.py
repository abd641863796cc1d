"""How a network's layers are wired: which named tensors each reads, and the order in which to visit them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from convcli.errors import ConvError, about, setting
from convcli.layers.settings import Description


class Graph:
    """Every tensor has a name and a number.

    The first input is number 0, and the output of layer N is number N. Any further inputs follow the last layer.
    """

    def __init__(
        self,
        descriptions: Sequence[Description],
        input_names: Sequence[str] = ("x",),
        outputs: Sequence[int | str] = (),
        numbered: bool = False,
    ) -> None:
        """Without `outputs`, the last layer's is the only one. If `numbered`, an error names its layer."""
        self.numbered = numbered
        self.last = len(descriptions)
        """The number of the last layer."""
        layer_names = [description.name or f"{number}.out" for number, description in enumerate(descriptions, 1)]
        self.names = [input_names[0], *layer_names, *input_names[1:]]
        self.inputs = [0, *range(self.last + 1, len(self.names))]
        self.sources: list[list[int]] = []
        """For each layer, the numbers of the tensors that it reads."""
        for number, description in enumerate(descriptions, 1):
            with self.about(number):
                self.sources.append(self._sources_of(description, number))
        self.outputs = [self.number_of(tensor) for tensor in outputs] or [self.last]

    def number_of(self, tensor: int | str) -> int:
        if not isinstance(tensor, str):
            return tensor
        if tensor not in self.names:
            raise ConvError(f"there is no tensor named '{tensor}'")
        return self.names.index(tensor)

    def about(self, number: int) -> AbstractContextManager[None]:
        """An error inside this block is about this layer."""
        return about(f"layer {number}" if self.numbered else "")

    def sweep[Value](
        self,
        layers: Sequence[int],
        inputs: Mapping[int, Value],
        compute: Callable[[int, list[Value]], Value],
        wanted: Sequence[int],
    ) -> list[Value]:
        """Visit these layers in order, and give the values of the `wanted` tensors.

        `compute` makes a layer's value from those of its sources. Every other value is dropped after its last use, so
        a deep network needs no more memory than a shallow one.
        """
        last_use = {source: number for number in layers for source in self.sources[number - 1]}
        values = dict(inputs)
        for number in layers:
            sources = self.sources[number - 1]
            with self.about(number):
                values[number] = compute(number, [values[source] for source in sources])
            for tensor in {number, *sources}:
                if last_use.get(tensor, number) == number and tensor not in wanted:
                    del values[tensor]
        return [values[tensor] for tensor in wanted]

    def _sources_of(self, description: Description, number: int) -> list[int]:
        first = number - 1 if description.from_ is None else description.from_
        sources = []
        for name, tensor in [("from_", first), *(("with_", tensor) for tensor in description.with_)]:
            source = self.number_of(tensor)
            is_named_input = isinstance(tensor, str) and source in self.inputs
            if not (0 <= source < number or is_named_input):
                layers = f", or a layer from 1 to {number - 1}" if number > 1 else ""
                message = f"{setting(name, tensor)} is not an earlier layer"
                raise ConvError(message, f"Give 0 for the network's input{layers}.")
            sources.append(source)
        return sources
