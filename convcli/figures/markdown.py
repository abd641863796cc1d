"""A handout as Markdown, with GitHub's tables."""

import re
from collections.abc import Iterator, Sequence, Set

from convcli.display.document import Listing, printable
from convcli.figures.description import Box, BoxKey, Heading, Panel, plain_text
from convcli.figures.handout import Handout, Part

PADDING_LOOK = "cells in parentheses"

# Brackets, as in x[0, 1], and an underscore inside a word are plain text already, and read better without a backslash.
_MARKUP = re.compile(
    r"""
    [\\`*<>|#&~$^{}]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore at either end of a word
    | (?<=[\[\]])[\[(:]           # what would turn brackets into a link
    """,
    re.VERBOSE,
)


def as_markdown(handout: Handout) -> str:
    blocks = [f"# {_escaped(handout.title)}", _escaped(handout.note)]
    for part in handout.parts:
        blocks += _blocks(part, handout.lit)
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    """Make any text, such as a file's name, safe to put inside a line or a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _blocks(part: Part, lit: Set[BoxKey]) -> Iterator[str]:
    """Write a part. Markdown cannot put tables side by side, so an equation's signs are only in its heading."""
    if part.heading:
        yield f"## {_escaped(part.heading)}"
    for panel in part.equation:
        if isinstance(panel, Panel):
            yield f"**{_escaped(panel.title)}** {_escaped(panel.note)}".rstrip()
            yield _panel_table(panel, lit)
    if part.listing:
        yield _listing_table(part.listing)
    for paragraph in part.paragraphs:
        yield "  \n".join(_escaped(plain_text(line)) for line in paragraph)  # Two spaces break the line.


def _panel_table(panel: Panel, lit: Set[BoxKey]) -> str:
    (table,) = panel.pages
    header = ["", *map(_label, table.columns)]
    rows = []
    for heading, boxes in zip(table.rows, table.boxes, strict=True):
        label = _label(heading)
        rows.append([label and f"*{label}*", *(_cell(box, lit) for box in boxes)])
    return _table(header, rows, left_aligned=1)


def _label(heading: Heading | None) -> str:
    if heading is None:
        return "…"
    return _escaped(f"{heading.group}: {heading.label}" if heading.group else heading.label)


def _cell(box: Box | None, lit: Set[BoxKey]) -> str:
    if box is None:
        return "…"
    text = f"({box.text or ' '})" if box.is_padding else box.text
    return f"**{text or '?'}**" if box.key in lit else text


def _listing_table(listing: Listing) -> str:
    rows = [list(map(_escaped, row)) for row in listing.rows]
    return _table(list(map(_escaped, listing.header)), rows, listing.left_aligned)


def _table(header: list[str], rows: list[list[str]], left_aligned: int) -> str:
    """Write a table whose columns line up, so that it can also be read as plain text."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [
            cell.ljust(width) if index < left_aligned else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ]
        return f"| {' | '.join(padded)} |"

    rules = ["-" * width if index < left_aligned else ":".rjust(width, "-") for index, width in enumerate(widths)]
    return "\n".join(map(line, [header, rules, *rows]))
