"""Reading .tflite and .onnx models. A file is only translated into convcli's layers, and nothing in it is executed."""

from collections.abc import Sequence
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array, Readable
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


class ModelContents(NamedTuple):
    """What a model computes from an input of one shape."""

    layers: list[ModelLayer]
    outputs: dict[str, int]
    """For each of the model's outputs, the number of its layer. It is empty if the user has chosen a last layer."""

    @property
    def is_supported(self) -> bool:
        return all(layer.description for layer in self.layers)

    @property
    def input_quantization(self) -> tuple[float, int] | None:
        """The scale and the zero point of a quantised input, where the first layer states them."""
        first = self.layers[0].description
        if first is None or first.input_scale is None:
            return None
        zero = 0 if first.input_zero is None else int(np.ravel(first.input_zero)[0])
        return first.input_scale.item(0), zero

    def descriptions(self) -> list[Description]:
        """Return the layers, ready to run. An unsupported operator is an error."""
        descriptions = []
        for number, layer in enumerate(self.layers, 1):
            if layer.description is None:
                remedy = f"To run only the layers before it, add {setting('until', number - 1)}." if number > 1 else ""
                refusal = layer.costs.refusal or f"the input of {layer.costs.operator} has no known size"
                raise ConvError(f"layer {number}: {refusal}", remedy)
            descriptions.append(layer.description)
        return descriptions

    def require_one_output(self) -> None:
        if len(self.outputs) > 1:
            choices = ", ".join(f"{setting('until', number)} for '{name}'" for name, number in self.outputs.items())
            raise ConvError(f"the model has {len(self.outputs)} outputs", f"Choose one: {choices}.")


class ModelFile:
    """An opened model of either format, with the shape and the type of the input that it takes."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        with about(str(path)):
            limits.enforce(self.path.stat().st_size, limits.MODEL_BYTES, "bytes in the model")
            self._file = _open_by_format(self.path.read_bytes(), self.path)
            self.shape: tuple[int | None, ...] = self._file.input_shape
            """The shape of the model's input, with None where any size will do."""
            self.dtype: np.dtype = self._file.input_dtype
            if not 2 <= len(self.shape) <= 5 or self.dtype is None or self.dtype.kind not in "iuf":
                raise ConvError(
                    f"the model takes {self.takes}",
                    "convcli supports only models whose input is numbers with 2 to 5 axes.",
                )
        self.layout = Layout(len(self.shape) - 2, self._file.channels_last, len(self.shape))

    @property
    def takes(self) -> str:
        """The model's input in words, such as `(any, 3, 224, 224) float32`."""
        return f"({', '.join(str(size or 'any') for size in self.shape)}) {self.dtype}"

    def read(self, shape: Shape, runtime: str | None = None, until: int | None = None) -> ModelContents:
        """Read the layers up to the last output, or up to layer `until`, for an input of this shape."""
        runtime = one_of("runtime", runtime or self._file.runtime, RUNTIMES)
        with about(str(self.path)), decoding("model"):
            builder = self._file.build_layers(shape, runtime)
            numbers = {name: builder.operand(key, name).number for key, name in self._file.outputs.items()}
            outputs = {name: number for name, number in numbers.items() if number}
            if not outputs:
                raise ConvError("the model has no layers that lead to its output")
        layers = builder.layers[: max(outputs.values())]
        return ModelContents(layers, outputs) if until is None else ModelContents(up_to(layers, until), {})

    def fitted(self, input: Input) -> Input:
        """Convert `input` to the model's axes and type. It is an error if the model cannot take it."""
        input = input.with_missing_counted()
        input.require_rule_for_no_data()
        if input.missing_cells and input.missing != "spread":
            raise ConvError(
                "the input has missing cells, which a model cannot skip",
                f"Fill them in first: use conv or filter with {setting('missing', 'fill')}.",
            )
        layout = self.layout
        reordered = _in_model_axes(input, self)
        x = None
        if reordered.array.ndim == layout.ndim:
            x = reordered.view(layout, self.dtype if self.dtype.kind == "f" else None)
        if x is None or not self.suits(layout.to_user_axes(x.shape)):
            remedy = self._picture_hint(input) if input.is_picture else _layout_hint(input)
            raise ConvError(f"the model takes {self.takes}, but the input has shape {input.array.shape}", remedy)
        values = layout.from_engine(_read_all(x))
        if values.dtype != self.dtype and not _can_convert(values, self.dtype):
            message = (
                f"the model takes {self.takes}, but the input has {values.dtype} values that cannot be "
                "converted to that type"
            )
            raise ConvError(message, self._quantizing_hint(input, values.shape))
        return Input(values.astype(self.dtype, copy=False), order_name(layout.channels_last), input.output_layout)

    def network(self, input: Input, descriptions: Sequence[Description]) -> Network:
        """Bind the model's layers to an input that `fitted` has returned."""
        return Network(input, self.layout, descriptions, numbered=True)

    def suits(self, shape: Shape) -> bool:
        """Tell whether the model takes an input of this shape."""
        return len(shape) == len(self.shape) and all(
            declared_size in (None, size) for declared_size, size in zip(self.shape, shape, strict=True)
        )

    def _picture_hint(self, picture: Input) -> str:
        """Say what would give a picture the model's shape."""
        if len(self.shape) != 4:
            return "This model does not take a picture. Give it an array, such as a .npy file."
        has_channels_last = self.layout.channels_last or (self.shape[1] not in (1, 3, 4) and self.shape[3] in (1, 3, 4))
        if has_channels_last:
            _, height, width, channels = self.shape
        else:
            _, channels, height, width = self.shape
        pixels = np.atleast_3d(picture.array)
        colours = pixels.shape[-1] - 1 if picture.extra else pixels.shape[-1]
        advice = []
        if height not in (None, pixels.shape[-3]) or width not in (None, pixels.shape[-2]):
            advice.append(f"Resize the picture to {width or 'any number of'} by {height or 'any number of'} pixels.")
        if channels == 1 and colours == 3 and not picture.grey:
            advice.append(f"Add {setting('grey')}.")
        elif channels not in (None, 1 if picture.grey else colours, pixels.shape[-1]):
            advice.append(f"Use a picture with {counted(channels or 0, 'channel')}.")
        return " ".join(advice)

    def _quantizing_hint(self, input: Input, shape: Shape) -> str:
        """Say how to bring the input's values into the model's integer type.

        Integers of the model's width are taken to be quantised already, as a picture's pixels usually are.
        """
        input_dtype = input.array.dtype
        if self.dtype.kind == "f":
            return ""
        if input_dtype.kind != "f" and input_dtype.itemsize == self.dtype.itemsize:
            offset = np.iinfo(input_dtype).min - np.iinfo(self.dtype).min
            unwanted = [setting(name) for name in ("scale", "mean", "std") if getattr(input, name) is not None]
            advice = [f"Remove {' and '.join(unwanted)}."] if unwanted else []
            if offset:
                advice.append(
                    f"Add {setting('mean', offset)}, "
                    f"which moves every {input_dtype} value into the range of {self.dtype}."
                )
            return " ".join(advice)
        if input.is_picture and input_dtype.kind != "f" and self.dtype.itemsize == 1:
            options = f"{setting('kernel', 'identity')} {setting('bits', 8)}"
            return f"Convert the picture to 8 bits first: convcli filter PICTURE {options} -o NEW.png"
        quantization = self.read(shape).input_quantization
        if quantization is None:
            return ""
        scale, zero = quantization
        return (
            f"If they are real values, quantize them first: compute round(x / {scale:.9g}) + {zero}, "
            f"and clamp it to the range of {self.dtype}."
        )


def _open_by_format(data: bytes, path: Path) -> Any:
    """Return a `TfliteFile` or an `OnnxFile`. Only the library of the file's format is imported."""
    if data[4:8] == b"TFL3":
        from convcli.models.tflite import TfliteFile

        with decoding("model"):
            return TfliteFile(data)
    if path.suffix.lower() != ".onnx":
        raise ConvError("this is neither a .tflite nor an .onnx model", "Export the model in one of these two formats.")
    try:
        from convcli.models.onnx import OnnxFile
    except ModuleNotFoundError:
        raise ConvError(
            "reading .onnx needs the onnx package",
            "To install it, run this in the folder of convcli: pip install '.[onnx]'",
        ) from None
    with decoding("model"):
        return OnnxFile(data, path.parent)


def _in_model_axes(input: Input, model: ModelFile) -> Input:
    """Transpose a picture, or an array with a stated layout, to the model's axes. Add a missing batch axis."""
    array = input.array
    layout = model.layout
    if input.is_picture:
        array = np.atleast_3d(array)
        if input.extra and array.shape[-1] not in model.shape[1:]:
            array = array[..., :-1]  # The model has no channel for alpha.
    model_shape = tuple(size or 1 for size in model.shape)
    if not input.is_picture and is_flat(array.shape) and array.size == prod(model_shape) and array.ndim < 3:
        return input._replace(array=array.reshape(model_shape))  # A flat dump is in the model's order.
    if array.ndim == len(model.shape) - 1:
        array = array[None]

    if input.is_picture:
        channels_last = True
    elif input.layout:
        channels_last = is_channels_last(layout_name(input.layout))
    else:
        channels_last = layout.channels_last
    input_layout = layout._replace(channels_last=channels_last)
    transposed = reorder(array, input_layout.axes, layout.axes) if array.ndim == layout.ndim else array

    # A model from Keras may take pixels with their channels last, whatever its kind of file.
    pixels_shape = (*array.shape[:-1], 1) if input.grey else array.shape
    keeps_channels_last = input.is_picture and not model.suits(transposed.shape) and model.suits(pixels_shape)
    if keeps_channels_last and (input.scaling or input.bgr or input.grey):
        scaled = input._replace(array=array, extra=None).view(input_layout)
        return Input(input_layout.from_engine(_read_all(scaled)))
    return input._replace(array=array if keeps_channels_last else transposed, is_picture=False, extra=None)


def _read_all(x: Readable) -> Array:
    """Return all of an array that may be lazy."""
    return x[(slice(None),) * len(x.shape)]


def _can_convert(values: np.ndarray, dtype: np.dtype) -> bool:
    """Tell whether `values` may take the model's type. Floats may be rounded, but integers must not change."""
    if dtype.kind == "f":
        return bool(np.abs(values[np.isfinite(values)]).max(initial=0) <= np.finfo(dtype).max)
    type_range = np.iinfo(dtype)
    return (
        values.dtype.itemsize != dtype.itemsize
        and is_integer_valued(values)
        and type_range.min <= values.min()
        and values.max() <= type_range.max
    )


def _layout_hint(input: Input) -> str:
    if input.layout:
        return (
            f"{setting('layout', input.layout)} describes the axes of the input, not those of the model. "
            "Remove it if the input already has the order that the model takes."
        )
    return f"If the axes of the input are in another order, add {setting('layout')}."
