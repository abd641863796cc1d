"""What the words after a file's name say that it holds, as in `x.bin:int8:4x4`."""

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

_FIXED_WORDS: dict[str, tuple[str, Any]] = {
    "hex": ("radix", 16),
    "binary": ("radix", 2),
    "raw": ("raw", True),
    "big-endian": ("big_endian", True),
    "header": ("header", True),
    "no-header": ("header", False),
    "decimal-comma": ("decimal_comma", True),
}


class Declaration(NamedTuple):
    """None is what was not said."""

    name: str | None = None
    shape: Shape | None = None
    type: WordType | None = None
    radix: int | None = None
    raw: bool | None = None
    big_endian: bool | None = None
    header: bool | None = None
    decimal_comma: bool | None = None

    @classmethod
    def of(cls, words: list[str], names: Collection[str] = ()) -> Declaration:
        """One of the file's `names` wins, even if it has colons or looks like a word. Unknown words are a name too."""
        name, words = _without_name(words, names)
        meanings: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        unknown = []
        for word in filter(None, words):
            field, value = _meaning(word)
            if field == "name":
                unknown.append(word)
            elif meanings.setdefault(field, value) != value:
                raise ConvError(f"':{spellings[field]}' and ':{word}' contradict each other", "Keep one of them.")
            spellings[field] = word
        if name is not None and unknown:
            raise _unknown_word(unknown[0])
        return cls(name=name or ":".join(unknown) or None, **meanings)

    def allow(self, kind: str, *fields: str) -> None:
        """Refuse the words that mean nothing for this `kind` of file. A shape and a type suit every kind."""
        if self.name is not None and "name" not in fields:
            raise _unknown_word(self.name, f", and {kind} has no named arrays")
        for word, (field, value) in _FIXED_WORDS.items():
            if field not in fields and getattr(self, field) == value:
                raise ConvError(f"':{word}' does not apply to {kind}", "Leave it out.")

    def chosen(self, arrays: Mapping[str, str]) -> str:
        """The name of the array that is meant. `arrays` gives each one's size, for the message."""
        if self.name is None and len(arrays) != 1:
            listed = [f"{name} {size}".strip() for name, size in arrays.items()]
            listing = ", ".join(listed[:8]) + (", ...; 'convcli show FILE' lists an archive" * (len(listed) > 8))
            raise ConvError(f"it holds {len(arrays)} arrays; pick one with FILE:NAME", listing)
        if self.name is not None and self.name not in arrays:
            raise unknown_name("array", self.name, arrays)
        return self.name or next(iter(arrays))

    def applied_to(self, tensor: Tensor) -> Tensor:
        array = tensor.array
        if self.type:
            has_own_type = tensor.format != "text" or tensor.stated_type is not None
            array = self.type.holding(array, exactly=has_own_type)
            tensor = replace(tensor, stated_type=str(self.type))
        if self.shape:
            array = shaped(array, self.shape, "the shape")
        if tensor.picture and (array.shape, array.dtype) != (tensor.array.shape, tensor.array.dtype):
            tensor = replace(tensor, picture=None, format="npy")
        return replace(tensor, array=array)


def shaped(array: Array, shape: Shape, source: str) -> Array:
    limits.enforce(len(shape), limits.TEXT_NESTING, "axes")
    if prod(shape) != array.size:
        remedy = "Is the shape wrong, or the file cut short?" if array.size < prod(shape) else ""
        raise ConvError(f"{source} {shape} needs {prod(shape):,} values, and there are {array.size:,}", remedy)
    return array.reshape(shape)


def _without_name(words: list[str], names: Collection[str]) -> tuple[str | None, list[str]]:
    spans = [(start, start + length) for length in range(len(words), 0, -1) for start in range(len(words) - length + 1)]
    for start, stop in spans:
        if (name := ":".join(words[start:stop])) in names:
            return name, words[:start] + words[stop:]
    return None, words


def _meaning(word: str) -> tuple[str, Any]:
    word = word.lower().replace("_", "-")
    if re.fullmatch(r"\d{1,18}([x×]\d{1,18})*", word):
        return "shape", tuple(map(int, re.split("[x×]", word)))
    if word_type := WordType.named(word):
        return "type", word_type
    return _FIXED_WORDS.get(word, ("name", word))


def _unknown_word(word: str, reason: str = "") -> ConvError:
    return ConvError(
        f"':{word}' is not a known word{reason}",
        f"Give a shape like 3x3, int2 to int64, uintN, float16, bfloat16, float32, float64, {', '.join(_FIXED_WORDS)}.",
    )
