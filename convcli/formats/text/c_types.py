"""What C's type names mean, with a file's own names for them."""

import re
from collections import defaultdict
from itertools import islice, product

from convcli.engine.word_type import WordType
from convcli.errors import ConvError

# Plain `char` and `long` are missing, because their sign or width depends on the compiler.
_TYPES = {
    r"(u?int\d+)_t": r"\1",
    r"(b?float\d+)_t": r"\1",
    r"(?:ap|sc|ac)_(u?int) ?< ?(\d+) ?>": r"\1\2",
    r"u(8|16|32|64)": r"uint\1",
    r"[si](8|16|32|64)": r"int\1",
    "q7_t|signed char": "int8",
    "unsigned char|char unsigned|byte": "uint8",
    "unsigned short|short unsigned": "uint16",
    "q15_t|short": "int16",
    "unsigned long long|long long unsigned": "uint64",
    "q63_t|long long": "int64",
    "double": "float64",
    "char|long": "",
    "unsigned": "uint32",
    "q31_t|int|signed": "int32",
    "float": "float32",
    "half|_Float16|__fp16": "float16",
}
_ALIASES = (
    r"typedef\s(?P<meaning>[^;{}]{1,80})\s(?P<name>\w+)\s*;",
    r"using\s+(?P<name>\w+)\s*=(?P<meaning>[^;{}]{1,80});",
    r"(?m)#\s*define\s+(?P<name>\w+)[ \t]+(?P<meaning>[A-Za-z_].{0,80})$",
)
_MOST_STEPS, _MOST_SPELLINGS, _MOST_WORDS = 8, 64, 40


class CTypes:
    def __init__(self, source: str) -> None:
        self._aliases: dict[str, set[str]] = defaultdict(set)
        for pattern in _ALIASES:
            for found in re.finditer(pattern, source):
                self._aliases[found["name"]].add(found["meaning"])

    def of(self, specifiers: str, declared: WordType | None) -> WordType | None:
        """None if the file does not say. Where `#if` gives a name several meanings, the `declared` one is taken."""
        types = {_built_in(spelling) for spelling in self._spellings(specifiers)}
        if len(types) == 1:
            return types.pop()
        if declared and types & {declared, None}:
            return declared
        name = next(word for word in _words(specifiers) if word in self._aliases)
        meanings = " and ".join(sorted(str(each or "another type") for each in types))
        example = min(str(each) for each in types if each)
        remedy = f"Add the one that is meant after the file's name, like :{example}."
        raise ConvError(f"{name} is defined as {meanings}", remedy)

    def _spellings(self, specifiers: str) -> set[str]:
        spellings = {specifiers}
        for _ in range(_MOST_STEPS):
            choices = ([sorted(self._aliases.get(word, {word})) for word in _words(each)] for each in sorted(spellings))
            expanded = (" ".join(words) for choice in choices for words in product(*choice))
            spellings = set(islice(expanded, _MOST_SPELLINGS))
        return spellings


def _words(specifiers: str) -> list[str]:
    """Without the arguments of attributes."""
    return re.sub(r"\([^()]*\)", " ", specifiers).split()[-_MOST_WORDS:]


def _built_in(specifiers: str) -> WordType | None:
    specifiers = " ".join(_words(specifiers))
    for pattern, name in _TYPES.items():
        if found := re.search(rf"\b(?:{pattern})(?!\w)", specifiers):
            return WordType.named(found.expand(name))
    return None
