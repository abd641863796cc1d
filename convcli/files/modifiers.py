"""Modifiers follow a file's name and say what the file holds, as in `x.bin:int8:4x4` or `model.npz:conv1.weight`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, unknown_name
from convcli.files.tensor import Tensor
from convcli.geometry import Shape

# The modifiers that have one spelling, with the field of `Modifiers` that each sets and the value that it sets.
_KEYWORDS: dict[str, tuple[str, Any]] = {
    "hex": ("radix", 16),
    "binary": ("radix", 2),
    "raw": ("raw", True),
    "big-endian": ("big_endian", True),
    "header": ("header", True),
    "no-header": ("header", False),
    "decimal-comma": ("decimal_comma", True),
}
_MAX_LISTED_ARRAYS = 8


class Modifiers(NamedTuple):
    """The parsed modifiers of one argument. A field is None if no modifier sets it."""

    name: str | None = None
    """The array to read from a file that holds several, or the column to read from a table."""
    shape: Shape | None = None
    type: WordType | None = None
    radix: int | None = None
    raw: bool | None = None
    big_endian: bool | None = None
    header: bool | None = None
    decimal_comma: bool | None = None

    @classmethod
    def parse(cls, parts: list[str], array_names: Collection[str] = ()) -> Modifiers:
        """Parse the `parts` between the colons after a file's name, such as ["int8", "4x4"].

        One of the file's `array_names` is always taken as a name, even if it has colons or looks like a modifier.
        Parts that are not known modifiers are taken as a name too.
        """
        name, parts = _extract_name(parts, array_names)
        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        unknown = []
        for part in parts:
            if not part:
                continue
            field, value = _field_and_value(part)
            if field == "name":
                unknown.append(part)
            elif values.setdefault(field, value) != value:
                raise ConvError(f"':{spellings[field]}' and ':{part}' contradict each other", "Keep one of them.")
            spellings[field] = part
        if name is not None and unknown:
            raise unknown_modifier(unknown[0])
        return cls(name=name or ":".join(unknown) or None, **values)

    def allow_only(self, kind: str, *fields: str) -> None:
        """Refuse any modifier that sets a field other than `fields`. A shape and a type are always allowed.

        `kind` names the kind of file for the message, as in "a picture".
        """
        if self.name is not None and "name" not in fields:
            raise unknown_modifier(self.name, f", and {kind} has no named arrays")
        for keyword, (field, value) in _KEYWORDS.items():
            if field not in fields and getattr(self, field) == value:
                raise ConvError(f"':{keyword}' does not apply to {kind}", f"Remove ':{keyword}'.")

    def choose_array(self, arrays: Mapping[str, str]) -> str:
        """Return the name of the array to read. `arrays` maps each name to its size, for the error message."""
        if self.name is None and len(arrays) != 1:
            entries = [f"{name} {size}".strip() for name, size in arrays.items()]
            listing = ", ".join(entries[:_MAX_LISTED_ARRAYS])
            if len(entries) > _MAX_LISTED_ARRAYS:
                listing += ", ...; to list them all, run 'convcli show FILE'"
            raise ConvError(f"the file holds {len(arrays)} arrays, so choose one with FILE:NAME", listing)
        if self.name is not None and self.name not in arrays:
            raise unknown_name("array", self.name, arrays)
        return self.name or next(iter(arrays))

    def applied_to(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with the type and shape that these modifiers give. A changed picture is a plain array."""
        array = tensor.array
        if self.type:
            file_has_type = tensor.format != "text" or tensor.stated_type is not None
            array = self.type.holding(array, exactly=file_has_type)
            tensor = replace(tensor, stated_type=str(self.type))
        if self.shape:
            array = checked_reshape(array, self.shape, "the shape")
        if tensor.picture and (array.shape, array.dtype) != (tensor.array.shape, tensor.array.dtype):
            tensor = replace(tensor, picture=None, format="npy")
        return replace(tensor, array=array)


def checked_reshape(array: Array, shape: Shape, source: str) -> Array:
    """Reshape `array`, or explain why it does not fit. `source` says where the shape came from, for the message."""
    limits.enforce(len(shape), limits.TEXT_NESTING, "axes")
    if prod(shape) != array.size:
        remedy = "Check the shape, and check that the file is complete." if array.size < prod(shape) else ""
        raise ConvError(f"{source} {shape} needs {prod(shape):,} values, but there are {array.size:,}", remedy)
    return array.reshape(shape)


def _extract_name(parts: list[str], array_names: Collection[str]) -> tuple[str | None, list[str]]:
    """Find the longest run of `parts` that spells one of `array_names`. Return that name and the other parts."""
    for length in range(len(parts), 0, -1):
        for start in range(len(parts) - length + 1):
            name = ":".join(parts[start : start + length])
            if name in array_names:
                return name, parts[:start] + parts[start + length :]
    return None, parts


def _field_and_value(modifier: str) -> tuple[str, Any]:
    """Return the field of `Modifiers` that one modifier sets, and the value that it sets."""
    modifier = modifier.lower().replace("_", "-")
    if re.fullmatch(r"\d{1,99}([x×]\d{1,99})*", modifier):
        return "shape", tuple(map(int, re.split("[x×]", modifier)))
    if word_type := WordType.named(modifier):
        return "type", word_type
    return _KEYWORDS.get(modifier, ("name", modifier))


def unknown_modifier(modifier: str, reason: str = "") -> ConvError:
    return ConvError(
        f"':{modifier}' is not a known modifier{reason}",
        "A modifier is a shape such as 3x3, a type (int2 to int64, uint2 to uint64, float16, bfloat16, float32 or "
        f"float64), or one of these words: {', '.join(_KEYWORDS)}.",
    )
