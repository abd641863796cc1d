"""What OME, ImageJ and tifffile say about a TIFF's pages: their axes, their spacing and their channels' names."""

import json
import re
from contextlib import suppress
from math import prod
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from convcli.formats.picture import Stack

_PER_INCH = {"inch": 1, "in": 1, "m": 0.0254, "cm": 2.54, "mm": 25.4, "nm": 25.4e6}
_PER_INCH |= dict.fromkeys(("micron", "microns", "um", "µm", "μm", "\\u00B5m"), 25400)
_IMAGEJ_FACTS = ("spacing", "zunit", "finterval", "tunit", "fps", "loop", "mode", "Labels", "LUTs")
_OME_STEPS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_OME_WAVELENGTHS = ("ExcitationWavelength", "EmissionWavelength")
_OME_CHANNEL = ("Name", "Color", "Fluor", *_OME_WAVELENGTHS, *(f"{name}Unit" for name in _OME_WAVELENGTHS))
_OME_NOT_KEPT = {"Instrument", "Experimenter", "Experiment", "StructuredAnnotations", "ROI", "Plate", "Plane"}
_OME_NOT_KEPT |= {"AcquisitionDate", "Description"}


def read_stacks(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    """The stacks, if they account for the file's planes, and the names of what else is said about them."""
    if not (tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
        return (), ()
    with suppress(ElementTree.ParseError, LookupError, ValueError, TypeError, ArithmeticError):
        if not (tiff.is_ome or tiff.is_imagej):
            return _from_shaped(tiff.pages.first, planes)
        stacks, others = _from_ome(tiff) if tiff.is_ome else _from_imagej(tiff, planes)
        if sum(prod(stack.sizes) for stack in stacks) == planes:
            return stacks, others
    return (), ("a stack's description that does not fit its pages",)


def dpi_of(stack: Stack) -> tuple[float, float] | None:
    dots = [_PER_INCH[unit] / size for size, unit in stack.spacing if unit in _PER_INCH and size > 0]
    return (dots[0], dots[1]) if len(dots) == 2 else None


def ome_options(stack: Stack, samples: int) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    facts = {"axes": stack.axes + ("YXS" if samples > 1 else "YX"), **stack.facts}
    for axis, (size, unit) in zip("XY", stack.spacing, strict=False):
        facts |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    return {"metadata": facts}


def imagej_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    """For `TiffWriter.write`. Its own ImageJ mode refuses the 32-bit sums that ImageJ opens."""
    facts, options = dict(stack.facts), {}
    listed = {name: facts.pop(name) for name in ("Labels", "LUTs") if name in facts}
    if stack.spacing:
        (width, unit), (height, other_unit) = stack.spacing
        facts |= {"unit": unit} if unit == other_unit else {"unit": unit, "yunit": other_unit}
        options = {"resolution": (1 / width, 1 / height), "resolutionunit": "none"}
    shape = (*stack.sizes, 1, 1, samples if samples in (3, 4) else 1)
    description = tifffile.imagej_description(shape, axes=f"{stack.axes}YXS", **facts).encode()
    tags = list(tifffile.imagej_metadata_tag(listed, byte_order))
    return options | {"description": description, "extratags": tags, "metadata": None}


def shaped_options(stack: Stack, samples: int) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    return {"metadata": {"axes": stack.axes + ("YXS" if samples > 1 else "YX")} if stack.axes else {}}


def says_only_a_shape(description: str) -> bool:
    """tifffile puts this on the first page of every array that it writes."""
    return bool(re.fullmatch(r'\{"shape": \[[\d, ]*\]\}|shape=\([\d, ]*\)', description))


def _from_shaped(page: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    notes = json.loads(page.shaped_description) if page.shaped_description.startswith("{") else {}
    shape, axes = tuple(notes.pop("shape", page.shape)), notes.pop("axes", "").upper()
    notes.pop("truncated", None)
    sizes = shape[: -len(page.shape)]
    is_stacked = shape == (*sizes, *page.shape) and prod(sizes) == planes
    has_axes = len(sizes) > 1 or bool(axes and sizes)
    stacks = (Stack("tifffile", axes[: len(sizes)], sizes, (), {}),) if has_axes and is_stacked else ()
    page_axes = axes[len(sizes) :].replace("C", "S")
    loses_axes = (has_axes and not is_stacked) or page_axes not in ("", page.axes)
    return stacks, ("the stack's other notes",) if notes or loses_axes else ()


def _from_imagej(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    found, page = tiff.imagej_metadata, tiff.pages.first
    sizes = [int(found.get(name, 1)) for name in ("frames", "slices", "channels")]
    if prod(sizes) == 1:
        sizes[1] = planes
    spacing: tuple[tuple[float, str], ...] = ()
    if "unit" in found and all(page.resolution):
        across, down = page.resolution
        spacing = (1 / across, str(found["unit"])), (1 / down, str(found.get("yunit", found["unit"])))
    facts = {name: found[name] for name in _IMAGEJ_FACTS if name in found}
    has_more = found.keys() & {"Info", "ROI", "Overlays", "Properties", "cf"}
    return (Stack("ImageJ", "TZC", tuple(sizes), spacing, facts),), ("ImageJ's other notes",) if has_more else ()


def _from_ome(tiff: Any) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    root = ElementTree.fromstring(tiff.ome_metadata)
    stacks: list[Stack] = []
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        stated, channels = pixels.attrib, pixels.findall("{*}Channel")
        axes = stated["DimensionOrder"][:1:-1]
        samples = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        sizes = tuple(int(stated[f"Size{axis}"]) // (samples if axis == "C" else 1) for axis in axes)
        _require_in_order(pixels, axes, sizes, sum(prod(stack.sizes) for stack in stacks))
        spacing = tuple(
            (float(stated[f"PhysicalSize{axis}"]), stated.get(f"PhysicalSize{axis}Unit", "µm"))
            for axis in ("XY" if {"PhysicalSizeX", "PhysicalSizeY"} <= stated.keys() else "")
        )
        facts: dict[str, Any] = _only(stated, _OME_STEPS)
        if len(channels) == sizes[axes.index("C")]:
            facts["Channel"] = [_only(channel.attrib, _OME_CHANNEL) for channel in channels]
        stacks.append(Stack("OME", axes, sizes, spacing, facts))
    for stack, image in zip(stacks, root.iterfind("{*}Image"), strict=True):
        stack.facts.update(_only(image.attrib, ("Name",)))
    has_more = any(element.tag.partition("}")[2] in _OME_NOT_KEPT for element in root.iter())
    return tuple(stacks), ("OME's other notes",) if has_more else ()


def _require_in_order(pixels: ElementTree.Element, axes: str, sizes: tuple[int, ...], first_page: int) -> None:
    for run in pixels.iterfind("{*}TiffData"):
        plane = np.ravel_multi_index([int(run.get(f"First{axis}", 0)) for axis in axes], sizes)
        if int(run.get("IFD", 0)) != first_page + plane:
            raise ValueError("its planes are not stored in their order")


def _only(attributes: dict[str, str], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: attributes[name] for name in names if name in attributes}
