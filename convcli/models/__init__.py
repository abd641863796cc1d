"""Model files. A reader only turns a file into our own layers, and nothing in the file is executed."""

from collections.abc import Sequence
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.rounding import RUNTIMES
from convcli.errors import ConvError, about, one_of, setting
from convcli.files.binary import decoding
from convcli.geometry import Shape
from convcli.layers.dtypes import is_integer_valued
from convcli.layers.settings import Description
from convcli.layout import Layout, is_channels_last, is_flat, layout_name, order_name, reorder
from convcli.models.graph import ModelLayer
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.notation import counted, up_to

EXTENSIONS = (".tflite", ".onnx")


class Contents(NamedTuple):
    """What a model computes from an input of one shape."""

    layers: list[ModelLayer]
    outputs: dict[str, int]
    """The layer that makes each of the model's outputs. It is empty if the user has chosen a last layer."""

    @property
    def is_supported(self) -> bool:
        return all(layer.description for layer in self.layers)

    @property
    def input_steps(self) -> tuple[float, int] | None:
        """The scale and the zero point of a quantised input, where the first layer states them."""
        first = self.layers[0].description
        if first is None or first.input_scale is None:
            return None
        zero = 0 if first.input_zero is None else int(np.ravel(first.input_zero)[0])
        return first.input_scale.item(0), zero

    def descriptions(self) -> list[Description]:
        """The layers, ready to run. An operator that we do not implement is an error."""
        descriptions = []
        for number, layer in enumerate(self.layers, 1):
            if layer.description is None:
                remedy = f"{setting('until', number - 1)} runs the layers before it." if number > 1 else ""
                refusal = layer.costs.refusal or f"the input of {layer.costs.operator} has no known size"
                raise ConvError(f"layer {number}: {refusal}", remedy)
            descriptions.append(layer.description)
        return descriptions

    def require_one_output(self) -> None:
        if len(self.outputs) > 1:
            choices = ", ".join(f"{setting('until', number)} for '{name}'" for name, number in self.outputs.items())
            raise ConvError(f"the model has {len(self.outputs)} outputs", f"Choose one: {choices}.")


class ModelFile:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        with about(str(path)):
            limits.enforce(self.path.stat().st_size, limits.MODEL_BYTES, "bytes of model")
            self._file = _opened(self.path.read_bytes(), self.path)
            self.shape: tuple[int | None, ...] = self._file.input_shape
            """Of its input, with None where any size will do."""
            self.dtype: np.dtype = self._file.input_dtype
            if not 2 <= len(self.shape) <= 5 or self.dtype is None or self.dtype.kind not in "iuf":
                raise ConvError(f"it takes {self.takes}", "Only numbers with 2 to 5 axes are supported.")
        self.layout = Layout(len(self.shape) - 2, self._file.channels_last, len(self.shape))

    @property
    def takes(self) -> str:
        return f"({', '.join(str(size or 'any') for size in self.shape)}) {self.dtype}"

    def read(self, shape: Shape, runtime: str | None = None, until: int | None = None) -> Contents:
        """The layers up to the last output, or up to layer `until`, for an input of this shape."""
        runtime = one_of("runtime", runtime or self._file.runtime, RUNTIMES)
        with about(str(self.path)), decoding("model"):
            graph = self._file.graph(shape, runtime)
            numbers = {name: graph.operand(key, name).number for key, name in self._file.outputs.items()}
            outputs = {name: number for name, number in numbers.items() if number}
            if not outputs:
                raise ConvError("it has no layers that lead to its output")
        layers = graph.layers[: max(outputs.values())]
        return Contents(layers, outputs) if until is None else Contents(up_to(layers, until), {})

    def fitted(self, input: Input) -> Input:
        """`input` in the model's own axes and type, if it is what the model takes."""
        own, layout = _in_own_axes(input, self), self.layout
        x = own.view(layout, self.dtype if self.dtype.kind == "f" else None) if own.array.ndim == layout.ndim else None
        if x is None or not self.suits(layout.to_user_axes(x.shape)):
            remedy = self._picture_hint(input) if input.is_picture else _layout_hint(input)
            raise ConvError(f"the model takes {self.takes}, and the input has shape {input.array.shape}", remedy)
        values = layout.from_engine(x[(slice(None),) * len(x.shape)])
        if values.dtype != self.dtype and not _becomes(values, self.dtype):
            message = f"the model takes {self.takes}, and the input holds other values, of type {values.dtype}"
            raise ConvError(message, self._quantizing_hint(input, values.shape))
        return Input(values.astype(self.dtype, copy=False), order_name(layout.channels_last), input.output_layout)

    def network(self, input: Input, descriptions: Sequence[Description]) -> Network:
        """For a `fitted` input."""
        return Network(input, self.layout, descriptions, numbered=True)

    def suits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(
            stated in (None, size) for stated, size in zip(self.shape, shape, strict=True)
        )

    def _picture_hint(self, picture: Input) -> str:
        """What would give a picture the model's shape."""
        if len(self.shape) != 4:
            return "Give it an array, as a picture has other axes."
        has_pixels_last = self.layout.channels_last or (self.shape[1] not in (1, 3, 4) and self.shape[3] in (1, 3, 4))
        _, height, width, channels = self.shape if has_pixels_last else (None, *self.shape[2:], self.shape[1])
        pixels = np.atleast_3d(picture.array)
        colours, steps = pixels.shape[-1] - bool(picture.extra), []
        if height not in (None, pixels.shape[-3]) or width not in (None, pixels.shape[-2]):
            steps.append(f"Resize the picture to {width or 'any number of'} by {height or 'any number of'} pixels.")
        if channels == 1 and colours == 3 and not picture.grey:
            steps.append(f"Add {setting('grey')}.")
        elif channels not in (None, 1 if picture.grey else colours, pixels.shape[-1]):
            steps.append(f"Give it {counted(channels or 0, 'channel')}.")
        return " ".join(steps)

    def _quantizing_hint(self, input: Input, shape: Shape) -> str:
        """Integers of the model's width are taken to be quantised already, as a picture's pixels usually are."""
        given = input.array.dtype
        if self.dtype.kind == "f":
            return ""
        if given.kind != "f" and given.itemsize == self.dtype.itemsize:
            offset = np.iinfo(given).min - np.iinfo(self.dtype).min
            unwanted = [setting(name) for name in ("scale", "mean", "std") if getattr(input, name) is not None]
            steps = [f"Leave out {' and '.join(unwanted)}."] if unwanted else []
            if offset:
                steps.append(f"Give {setting('mean', offset)}, which moves every {given} value into {self.dtype}.")
            return " ".join(steps)
        if input.is_picture and given.kind != "f" and self.dtype.itemsize == 1:
            copying = f"{setting('kernel', 'identity')} {setting('bits', 8)}"
            return f"Make it a picture of 8 bits first: convcli filter PICTURE {copying} -o NEW.png"
        quantization = self.read(shape).input_steps
        if quantization is None:
            return ""
        scale, zero = quantization
        return f"If they are real values, quantise each x as round(x / {scale:.9g}) + {zero}, clamped to {self.dtype}."


def _opened(data: bytes, path: Path) -> Any:
    if data[4:8] == b"TFL3":
        from convcli.models.tflite import TfliteFile

        with decoding("model"):
            return TfliteFile(data)
    if path.suffix.lower() != ".onnx":
        raise ConvError("this is neither a .tflite nor an .onnx model", "Export it as one of those.")
    try:
        from convcli.models.onnx import OnnxFile
    except ModuleNotFoundError:
        raise ConvError(
            "reading .onnx needs the onnx package", "Install convcli with its extra, as in: pip install '.[onnx]'"
        ) from None
    with decoding("model"):
        return OnnxFile(data, path.parent)


def _in_own_axes(input: Input, model: ModelFile) -> Input:
    """A picture, and an array whose layout is said to be the other, are turned. The batch axis may be left out."""
    array, layout = input.array, model.layout
    if input.is_picture:
        array = np.atleast_3d(array)
        array = array[..., :-1] if input.extra and array.shape[-1] not in model.shape[1:] else array
    stated = tuple(size or 1 for size in model.shape)
    if not input.is_picture and is_flat(array.shape) and array.size == prod(stated) and array.ndim < 3:
        return input._replace(array=array.reshape(stated))  # A flat dump is in the model's order.
    if array.ndim == len(model.shape) - 1:
        array = array[None]
    is_last = input.is_picture or (
        is_channels_last(layout_name(input.layout)) if input.layout else layout.channels_last
    )
    given = layout._replace(channels_last=is_last)
    turned = reorder(array, given.axes, layout.axes) if array.ndim == layout.ndim else array
    # A model from Keras may take pixels with their channels last, whatever its kind of file.
    pixels_shape = (*array.shape[:-1], 1) if input.grey else array.shape
    keeps_pixels = input.is_picture and not model.suits(turned.shape) and model.suits(pixels_shape)
    if keeps_pixels and (input.scaling or input.bgr or input.grey):
        pixels = layout._replace(channels_last=True)
        scaled = input._replace(array=array, extra=None).view(pixels)
        return Input(pixels.from_engine(scaled[(slice(None),) * array.ndim]))
    return input._replace(array=array if keeps_pixels else turned, is_picture=False, extra=None)


def _becomes(values: np.ndarray, dtype: np.dtype) -> bool:
    """Floats may be rounded to the model's. Integers have to stay what they are."""
    if dtype.kind == "f":
        return bool(np.abs(values[np.isfinite(values)]).max(initial=0) <= np.finfo(dtype).max)
    limits = np.iinfo(dtype)
    return (
        values.dtype.itemsize != dtype.itemsize
        and is_integer_valued(values)
        and limits.min <= values.min()
        and values.max() <= limits.max
    )


def _layout_hint(input: Input) -> str:
    if input.layout:
        return (
            f"{setting('layout', input.layout)} speaks of the input's own axes. Leave it out if they are the model's."
        )
    return f"If its axes are in another order, give {setting('layout')}."
