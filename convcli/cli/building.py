"""From options to layers. A `--layer` goes through the same parser as its command."""

import io
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convcli import notation
from convcli.analysis.problem import Reading
from convcli.cli.groups import given
from convcli.cli.options.files import InputOptions
from convcli.cli.options.layers import ConvOptions, LayerOptions, PoolOptions
from convcli.engine.arrays import Array
from convcli.engine.paths import ALGORITHMS
from convcli.errors import ConvError, about, one_of
from convcli.formats import reading
from convcli.formats.kernels import read_kernel
from convcli.formats.tensor import Tensor
from convcli.formats.watch import Watch
from convcli.geometry import Costs, Shape
from convcli.layers import activations
from convcli.layers.chain import Chain
from convcli.layers.convolution import Conv
from convcli.layers.frames import Signal
from convcli.layers.initializers import ZEROS, initializer
from convcli.layers.numbers import FLOAT32, result_type
from convcli.layers.pixels import Scaling
from convcli.layers.pooling import Pool
from convcli.layers.training import Training
from convcli.layers.weights import KERNEL_LAYOUTS, Turn

_KINDS: dict[str, Any] = {"conv": ConvOptions, "pool": PoolOptions}
_WHOLE_COMMAND = {"--layout", "--data-format", "--alpha", "--scale", "--mean", "--std", "--range", "--dout", "-o"}


class Described(NamedTuple):
    options: LayerOptions
    folder: Path = Path()
    """Where its file names start from."""

    @property
    def kind(self) -> str:
        return "conv" if isinstance(self.options, ConvOptions) else "pool"

    def amended(self, words: Sequence[str]) -> "Described":
        if misplaced := _WHOLE_COMMAND.intersection(words):
            raise ConvError(
                f"{misplaced.pop()} concerns the whole chain", "Move it out of the layer, to the command line."
            )
        changes = given((_KINDS[self.kind],), tuple(words), self.kind)
        return self._replace(options=replace(self.options, **changes))


class Builder:
    """Reads each kernel, bias and list once, however many layers and inputs use it."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, str, Path], Tensor] = {}
        self.watch = Watch()

    @property
    def notes(self) -> list[tuple[str, str]]:
        """For the summary: what was passed over in those files."""
        return [("note", f"{name}: {note}") for (_, name, _), tensor in self._read.items() for note in tensor.notes]

    def layers(self, described: Sequence[Described], numbered: bool) -> list[Conv | Pool]:
        layers: list[Conv | Pool] = []
        for index, (options, folder) in enumerate(described):
            with about(f"layer {index + 1}" if numbered else ""):
                layers.append(self._conv(options, folder) if isinstance(options, ConvOptions) else _pool(options))
        return layers

    def reading(self, options: InputOptions, output_layout: str | None) -> Reading:
        arguments = {"--scale": options.scale, "--mean": options.mean, "--std": options.std}
        vectors = [
            np.array(neutral) if argument is None else self.array(flag, argument)
            for (flag, argument), neutral in zip(arguments.items(), (1, 0, 1), strict=True)
        ]
        return Reading(
            options.layout and notation.layout(options.layout),
            output_layout and notation.layout(output_layout),
            None if set(arguments.values()) == {None} else Scaling(*vectors),
            options.bgr,
            one_of("--alpha", options.alpha, ("auto", "channel")) == "channel",
        )

    def array(self, flag: str, argument: str, folder: Path = Path()) -> Array:
        return self._tensor(flag, argument, folder).array

    def _tensor(self, flag: str, argument: str, folder: Path) -> Tensor:
        if (key := (flag, argument, folder)) not in self._read:
            self.watch.add(argument, folder)
            with about(flag):
                self._read[key] = (read_kernel if flag == "--kernel" else reading.read)(argument, folder)
        return self._read[key]

    def _conv(self, options: ConvOptions, folder: Path) -> Conv:
        kernel = None if options.kernel is None else self._tensor("--kernel", options.kernel, folder)
        axis = one_of("--flip-axis", options.flip_axis, ("h", "w", "none"))
        flips = (options.flip, options.flip) if axis == "none" else (axis == "h", axis == "w")
        return Conv(
            kernel=kernel.array if kernel else None,
            bias=self.array("--bias", options.bias, folder)
            if options.bias is not None
            else kernel.bias
            if kernel
            else None,
            window=options.window(),
            filters=None if options.filters is None else notation.count(options.filters, "--filters"),
            kernel_size=None if options.kernel_size is None else notation.pair(options.kernel_size, "--kernel-size"),
            groups=notation.count(options.groups, "--groups"),
            kernel_layout=options.kernel_layout and one_of("kernel layout", options.kernel_layout, KERNEL_LAYOUTS),
            turn=Turn(_orders(options.reflatten), options.transpose_kernel, *flips),
            normalize=options.normalize_kernel,
            use_bias=options.use_bias,
            activation=activations.activation(options.activation),
            kernel_initializer=initializer(options.kernel_initializer),
            bias_initializer=initializer(options.bias_initializer),
            seed=notation.count(options.seed, "--seed", least=0),
            training=Training.named(
                [options.kernel_regularizer, options.bias_regularizer, options.activity_regularizer],
                [options.kernel_constraint, options.bias_constraint],
            ),
            dtype=result_type(options.dtype),
            algorithm=one_of("algorithm", options.algorithm, ALGORITHMS),
        )


def describe_chain(layer_file: str | None, layers: Sequence[str], amendments: Sequence[str] = ()) -> list[Described]:
    described: list[Described] = []
    for place, line, folder in _lines(layer_file, layers):
        with about(f"layer {len(described) + 1}{place}"):
            if words := _words(line):
                described.append(Described(_KINDS[one_of("layer", words[0], _KINDS)](), folder).amended(words[1:]))
    if not described:
        raise ConvError("there are no layers", "Give --layer 'conv --kernel sobel-x', or --layer-file FILE.")
    for amendment in amendments:
        number, _, flags = (part.strip() for part in amendment.partition(":"))
        if number not in map(str, range(1, len(described) + 1)):
            raise ConvError(
                f"--amend '{amendment}' names no layer from 1 to {len(described)}", "Write it like '1: --flip'."
            )
        with about(f"layer {number}"):
            described[int(number) - 1] = described[int(number) - 1].amended(_words(flags))
    return described


def chain_costs(layer_file: str | None, layers: Sequence[str], shape: Shape, layout: str | None) -> list[Costs]:
    built = Builder().layers(describe_chain(layer_file, layers), numbered=True)
    weightless = [
        layer._replace(kernel_initializer=ZEROS, normalize=False) if isinstance(layer, Conv) else layer
        for layer in built
    ]
    return [step.costs for step in Chain(weightless, Signal(shape, FLOAT32, layout=layout), numbered=True).steps]


def _lines(layer_file: str | None, layers: Sequence[str]) -> Iterator[tuple[str, str, Path]]:
    if layer_file is not None:
        from convcli.formats.text import decode

        with about(layer_file), open(layer_file, "rb") as file:
            lines = decode(file).splitlines()
        for number, line in enumerate(lines, 1):
            yield f" ({layer_file}, line {number})", line, Path(layer_file).parent
    for line in layers:
        yield "", line, Path()


def _words(line: str) -> list[str]:
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.sep == "\\" else lexer.escape  # A Windows path is full of backslashes.
    words = []
    try:
        while not line[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError as error:
        raise ConvError(f"cannot read '{line}': {str(error).lower()}") from None
    return words


def _pool(options: PoolOptions) -> Pool:
    average = one_of("--mode", options.mode, ("max", "avg", "average")) != "max"
    size = notation.pair(options.size, "--size")
    return Pool(
        size, options.window(options.size, options.ceil), average, options.count_pad, result_type(options.dtype)
    )


def _orders(text: str | None) -> tuple[str, str] | None:
    if text is None:
        return None
    written, _, read = text.lower().partition(":")
    if not sorted(written) == sorted(read) == sorted("oihw"):
        raise ConvError(
            f"cannot read --reflatten '{text}'", "Give two orders of the letters o, i, h and w, like hwio:oihw."
        )
    return written, read
