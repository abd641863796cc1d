"""The comment in which our text files state their shape and type."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.formats.declaration import shaped
from convcli.formats.tensor import Tensor
from convcli.geometry import Shape

_ORDER = "last axis fastest"


def describe(array: Array, axes: str, word: WordType | None = None) -> str:
    return f"shape {array.shape}, axes {axes}, {_ORDER}, type {word or array.dtype.name}"


def starts_like_a_header(table: Array) -> bool:
    """Whether only a shape line or a word can tell its first row from pandas's column numbers."""
    if table.ndim != 2 or table.dtype.kind == "f" or len(table) < 2 or (width := table.shape[1]) < 3:
        return False
    counting = np.arange(width)
    return np.array_equal(table[0], counting) and not np.array_equal(table[1], counting + width)


class ShapeLine(NamedTuple):
    marker: str
    shape: Shape
    type: WordType | None
    is_ours: bool
    """Written by this program, and not by hand, so that the rest of the file has a known form."""

    @classmethod
    def of(cls, text: str) -> ShapeLine | None:
        # A spreadsheet that saves the file again may put its own quotes and separators into the line.
        found = re.search(r'(?m)^[ \t",;]*(#|//) ?shape \(((?:\d{1,18}[,;"\t ]*){1,20})\)(.*)', text[:1024])
        if not found:
            return None
        named = re.search(r"\b(?:d?type) (\w+)", found[3])
        shape = tuple(map(int, re.findall(r"\d+", found[2])))
        return cls(found[1], shape, WordType.named(named[1]) if named else None, _ORDER in found[3])

    def applied_to(self, tensor: Tensor) -> Tensor:
        array = shaped(tensor.array, self.shape, "its stated shape")
        if self.type is None:
            return replace(tensor, array=array)
        return replace(tensor, array=self.type.holding(array), stated_type=str(self.type))
