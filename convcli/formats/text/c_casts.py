"""The casts among a C array's values."""

import re
from functools import cache

import numpy as np

from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.text.c_types import CTypes

_CAST = r"\( *(?P<type>[A-Za-z_][\w <>:]{0,80})\)"
_WHOLE = r"(?P<whole>0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})[uUlL]*"
_REAL = r"(?P<real>(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)[fF]?"
_OF_A_NUMBER = re.compile(rf"{_CAST} *(?P<open>\( *)?(?P<sign>[-+]?) *(?:{_WHOLE}|{_REAL})(?![\w.])(?(open) *\))")
_OF_ANYTHING = re.compile(rf"{_CAST}(?=\s*[-+.\w(])")
_MOST_IN_A_ROW = 3
_DOUBLE = WordType("float", 64)


class Casts:
    def __init__(self, types: CTypes, specifiers: str, element: WordType | None) -> None:
        self._type_named = cache(lambda name: types.of(name, element))
        self._specifiers, self._element = set(specifiers.split()), element

    def applied(self, text: str, line: int) -> str:
        """With the number that each cast gives in its place."""
        if "(" not in text:
            return text

        def dropped(cast: re.Match[str]) -> str:
            if self._changes_nothing(cast["type"]):
                return ""
            at = line + text.count("\n", 0, cast.start())
            raise ConvError(f"line {at}: the cast {cast[0]} cannot be worked out", "Write the number that it gives.")

        for _ in range(_MOST_IN_A_ROW):
            text = _OF_A_NUMBER.sub(self._result, text)
        return _OF_ANYTHING.sub(dropped, text)

    def _result(self, cast: re.Match[str]) -> str:
        """The cast itself, if its type is unknown or C leaves the result undefined."""
        if (target := self._type_named(cast["type"])) is None:
            return cast[0]
        digits = cast["whole"]
        value = int(digits, 8 if re.match(r"0\d", digits) else 0) if digits else float(cast["real"])
        value = -value if cast["sign"] == "-" else value
        if not target.is_integer:
            is_rounded_later = target in (_DOUBLE, self._element)
            return repr(float(value if is_rounded_later else target.holding(np.array([float(value)]))[0]))
        low = -(2 ** (target.bits - 1)) if target.kind == "int" else 0
        if not digits and not low - 1 < value < low + 2**target.bits:
            return cast[0]
        return str((int(value) - low) % 2**target.bits + low)

    def _changes_nothing(self, name: str) -> bool:
        """A cast to the array's own type does what storing the value does anyway."""
        if target := self._type_named(name):
            return target in (_DOUBLE, self._element)
        return set(name.split()) <= self._specifiers
