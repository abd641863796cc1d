"""Model files. A reader only turns a file into our own layers, and nothing in the file is executed."""

from collections.abc import Hashable, Sequence
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from convcli import limits
from convcli.engine.rounding import RUNTIMES
from convcli.errors import ConvError, about, one_of, setting
from convcli.formats.arrays import decoding
from convcli.geometry import Shape
from convcli.inputs import Input
from convcli.layers.description import Description
from convcli.layers.numbers import is_whole
from convcli.layout import Layout, is_channels_last, is_flat, layout_name, order_name, reorder
from convcli.network import Network

ENDINGS = (".tflite", ".onnx")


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

    def layers(self, shape: Shape, runtime: str | None = None) -> list[Description]:
        """Up to its last output, for an input of this shape."""
        runtime = one_of("runtime", runtime or self._file.runtime, RUNTIMES)
        with about(str(self.path)), decoding("model"):
            graph = self._file.graph(shape, runtime)
            outputs: list[Hashable] = self._file.outputs
            if not (last := max(graph.numbers.get(key, 0) for key in outputs)):
                raise ConvError("it has no layers that lead to its output")
        return list(graph.descriptions[:last])

    def fitted(self, input: Input) -> Input:
        """`input` in the model's own axes and type, if it is what the model takes."""
        own, layout = _in_own_axes(input, self), self.layout
        if not self.suits(own.array.shape):
            raise ConvError(
                f"the model takes {self.takes}, and the input has shape {input.array.shape}", _resizing_hint(input)
            )
        x = own.view(layout, self.dtype if self.dtype.kind == "f" else None)
        values = layout.from_engine(x[(slice(None),) * len(x.shape)])
        if values.dtype != self.dtype and not _becomes(values, self.dtype):
            steps = input_steps(self.layers(values.shape)[0])
            remedy = f"Quantise it as round(x / {steps[0]:.9g}) + {steps[1]}, clamped." if steps else ""
            raise ConvError(
                f"the model takes {self.takes}, and the input holds other values, of type {values.dtype}", remedy
            )
        return Input(values.astype(self.dtype, copy=False), order_name(layout.channels_last), input.output_layout)

    def network(self, input: Input, descriptions: Sequence[Description]) -> Network:
        """For a `fitted` input."""
        return Network(input, self.layout, descriptions, numbered=True)

    def suits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(
            own in (None, size) for own, size in zip(self.shape, shape, strict=True)
        )


def input_steps(first: Description) -> tuple[float, int] | None:
    """The scale and the zero point of a quantised input, where a model's first layer states them."""
    if first.input_scale is None:
        return None
    zero = 0 if first.input_zero is None else int(np.ravel(first.input_zero)[0])
    return first.parsed("input_scale").item(0), zero


def require_known(descriptions: Sequence[Description]) -> None:
    for number, description in enumerate(descriptions, 1):
        if description.refusal:
            remedy = f"{setting('until', number - 1)} runs the layers before it." if number > 1 else ""
            raise ConvError(f"layer {number}: {description.refusal}", remedy)


def _opened(data: bytes, path: Path) -> Any:
    if data[4:8] == b"TFL3":
        from convcli.formats.models.tflite import TfliteFile

        with decoding("model"):
            return TfliteFile(data)
    if path.suffix.lower() != ".onnx":
        raise ConvError("this is neither a .tflite nor an .onnx model", "Export it as one of those.")
    try:
        from convcli.formats.models.onnx import OnnxFile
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
    keeps_pixels = input.is_picture and not model.suits(turned.shape) and model.suits(array.shape)
    if keeps_pixels and (input.scaling or input.bgr):
        scaled = input._replace(array=array, extra=None).view(pixels := layout._replace(channels_last=True))
        return Input(pixels.from_engine(scaled[(slice(None),) * array.ndim]))
    return input._replace(array=array if keeps_pixels else turned, is_picture=False, extra=None)


def _becomes(values: np.ndarray, dtype: np.dtype) -> bool:
    """Floats may be rounded to the model's. Integers have to stay what they are."""
    if dtype.kind == "f":
        return bool(np.abs(values[np.isfinite(values)]).max(initial=0) <= np.finfo(dtype).max)
    limits = np.iinfo(dtype)
    return (
        values.dtype.itemsize != dtype.itemsize
        and is_whole(values)
        and limits.min <= values.min()
        and values.max() <= limits.max
    )


def _resizing_hint(input: Input) -> str:
    if input.is_picture:
        return "Resize the picture first."
    if input.layout:
        return (
            f"{setting('layout', input.layout)} speaks of the input's own axes. Leave it out if they are the model's."
        )
    return f"If its axes are in another order, give {setting('layout')}."
