"""Memory contents for FPGAs and simulators: `$readmemh` and `$readmemb` files, `.coe` and `.mif`."""

import re

from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.shape_line import ShapeLine
from convcli.formats.tensor import Tensor
from convcli.formats.text.characters import without_comments
from convcli.formats.text.memories import coe, mif, readmem


def parse(
    text: str, suffix: str, declared: Declaration, stated: ShapeLine | None, dump_type: WordType | None
) -> Tensor:
    declared.allow("a file of hex, binary or memory words", "radix", "header")
    if "=" in text:
        if vector := re.search(coe.VECTOR, text):
            declared.allow("a .coe file", "radix")
            return coe.parse(text, vector, declared, dump_type)
        if suffix == ".mif" or re.search(r"(?i)data_radix\s*=|content\s+begin", text[:8192]):
            declared.allow("a .mif file", "radix")
            return mif.parse(without_comments(text, r"--.*|%[^%]*%|//.*", "--", "%", "//"), declared)
    if suffix == ".coe":
        raise ConvError("this .coe file has no memory_initialization_vector or coefdata")
    return readmem.parse(without_comments(text, r"(?://|#).*", "//", "#"), suffix, declared, stated, dump_type)
