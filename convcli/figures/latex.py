"""A handout as a whole LaTeX document. It is ASCII, and needs only packages that every installation has."""

import re
import unicodedata
from collections.abc import Iterator, Sequence, Set
from itertools import groupby
from string import ascii_letters

from convcli.display.document import Listing, printable
from convcli.display.palette import ROLE_COLOURS
from convcli.figures.description import Box, BoxKey, BoxTable, Heading, Panel, Role, Sentence
from convcli.figures.handout import Handout, Part

PADDING_LOOK = "grey cells"

_MIN_COLUMN_LENGTH = 13  # In characters. It leaves room to write an answer by hand.
_MAX_COLUMN_LENGTH = 30  # A longer text is wrapped.

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{array,longtable,graphicx,color,colortbl,hhline}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\raggedright
\renewcommand{\arraystretch}{1.4}
% An equation is made smaller if it is wider or higher than the page.
\newcommand{\fitted}[1]{\par
  \sbox0{#1}%
  \ifdim\wd0>\linewidth \sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi
  \ifdim\dimexpr\ht0+\dp0\relax>0.9\textheight \sbox0{\resizebox*{!}{0.9\textheight}{\usebox0}}\fi
  \usebox0\par\medskip}
\newcommand{\tensor}[2]{\begin{tabular}{@{}c@{}}#1\\{}#2\end{tabular}}
\newcommand{\sign}[1]{\quad{\Large #1}\quad}
\newcommand{\heading}[1]{\multicolumn{1}{c}{\scriptsize #1}}
\newcommand{\rowlabel}[1]{\multicolumn{1}{r|}{\scriptsize #1}}
\newcommand{\blank}{\hspace*{1.8em}}
\definecolor{padding}{gray}{0.88}"""

_SYMBOLS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "×": r"\ensuremath{\times}",
    "≈": r"\ensuremath{\approx}",
    "→": r"\ensuremath{\rightarrow}",
    "…": r"\ldots{}",
    "ß": r"\ss{}",
}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030c": "v", "\u0327": "c"}


def as_latex(handout: Handout) -> str:
    body = [rf"\section*{{{_escaped(handout.title)}}}", _escaped(handout.note)]
    for part in handout.parts:
        body += _blocks(part, handout.lit)
    preamble = "\n".join([_PREAMBLE, *_colour_definitions()])
    return "\n\n".join([preamble, r"\begin{document}", *body, r"\end{document}"]) + "\n"


def _colour_definitions() -> Iterator[str]:
    for role, colours in ROLE_COLOURS.items():
        for name, colour in ((role, colours.ink), (f"{role}-tint", colours.tint)):
            levels = ",".join(map(str, bytes.fromhex(colour.removeprefix("#"))))
            yield rf"\definecolor{{{name}}}{{RGB}}{{{levels}}}"


def _escaped(text: str) -> str:
    """Make any text, such as a file's name, safe to put in a paragraph or a table's cell."""
    text = "".join(map(_spelled, printable(text)))
    text = re.sub(r"(?<![^ (\[])-(?=\d|inf| )", "$-$", text)  # A minus sign is longer than a hyphen.
    return re.sub("-(?=-)", "-{}", text)  # Two hyphens would be joined into a dash.


def _spelled(character: str) -> str:
    """Spell one character. One that LaTeX's standard fonts lack is written as its number in Unicode."""
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if letter in ascii_letters and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"(U+{ord(character):04X})"


def _coloured(text: str, role: Role) -> str:
    return rf"\textcolor{{{role}}}{{{_escaped(text)}}}" if role else _escaped(text)


def _line(sentence: Sentence) -> str:
    return "".join(_coloured(text, role) for text, role in sentence)


def _blocks(part: Part, lit: Set[BoxKey]) -> Iterator[str]:
    if part.heading:
        yield rf"\subsection*{{{_escaped(part.heading)}}}"
    if part.equation:
        terms = [
            _panel(term, lit) if isinstance(term, Panel) else rf"\sign{{{_escaped(term)}}}" for term in part.equation
        ]
        yield "%\n".join([r"\fitted{", *terms, "}"])
    if part.listing:
        yield _listing(part.listing)
    for paragraph in part.paragraphs:
        yield "\\newline\n".join(map(_line, paragraph))


def _panel(panel: Panel, lit: Set[BoxKey]) -> str:
    (table,) = panel.pages
    title = rf"\textbf{{{_coloured(panel.title, panel.role)}}} {{\small {_escaped(panel.note)}}}"
    lines = [
        rf"\tensor{{{title}}}{{\begin{{tabular}}{{r{_between_rules(table, 'c')}}}",
        *_table_rows(table, panel.role, lit),
        r"\end{tabular}}",
    ]
    return "\n".join(lines)


def _table_rows(table: BoxTable, role: Role, lit: Set[BoxKey]) -> Iterator[str]:
    columns = len(table.columns)
    rule = rf"\hhline{{~{_between_rules(table, '-')}}}"

    def row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    def group_name(name: str, width: int) -> str:
        return rf"\multicolumn{{{width}}}{{l}}{{\scriptsize {_escaped(name)}}}"

    corner = r"\heading{}"
    column_groups = _column_groups(table)
    if any(name for name, _ in column_groups):
        yield row([corner, *(group_name(name, width) for name, width in column_groups)])
    yield row([corner, *(rf"\heading{{{_label(heading)}}}" for heading in table.columns)])
    group = None
    for heading, name, boxes in zip(table.rows, _group_names(table.rows), table.boxes, strict=True):
        if name != group:
            group = name
            if name:
                yield row([corner, group_name(name, columns)])
            yield rule
        dots = r"$\cdots$" if heading else r"$\vdots$"
        cells = [_cell(box, role, lit) if box else dots for box in boxes]
        yield row([rf"\rowlabel{{{_label(heading)}}}", *cells]) + rule


def _column_groups(table: BoxTable) -> list[tuple[str, int]]:
    """Give the name of each group of columns, and its number of columns."""
    return [(name, len(list(run))) for name, run in groupby(_group_names(table.columns))]


def _between_rules(table: BoxTable, symbol: str) -> str:
    """Write a symbol for each column, as in "|c|c||c|c|". A double rule separates groups, such as filters."""
    return "".join(f"|{'|'.join([symbol] * width)}|" for _, width in _column_groups(table))


def _group_names(headings: Sequence[Heading | None]) -> Iterator[str]:
    """Name the group of each row or column. A gap belongs to the group before it."""
    name = next(heading.group for heading in headings if heading)
    for heading in headings:
        if heading:
            name = heading.group
        yield name


def _label(heading: Heading | None) -> str:
    return _escaped(heading.label) if heading else ""


def _cell(box: Box, role: Role, lit: Set[BoxKey]) -> str:
    text = _escaped(box.text) or r"\blank"
    if box.is_padding:
        return rf"\cellcolor{{padding}}{text}"
    return rf"\cellcolor{{{role}-tint}}\textbf{{{text}}}" if box.key in lit else text


def _listing(listing: Listing) -> str:
    """Write a table that is as wide as the page, and may run over several pages."""
    longest = (max(map(len, column)) for column in zip(listing.header, *listing.rows, strict=True))
    lengths = [min(max(length, _MIN_COLUMN_LENGTH), _MAX_COLUMN_LENGTH) + 3 for length in longest]
    columns = []
    for index, length in enumerate(lengths):
        alignment = r"\raggedright" if index < listing.left_aligned else r"\raggedleft"
        width = rf"\dimexpr{0.99 * length / sum(lengths):.3f}\linewidth-2\tabcolsep"
        columns.append(rf">{{{alignment}\arraybackslash}}p{{{width}}}|")
    header = " & ".join(rf"\textbf{{{_escaped(text)}}}" for text in listing.header)
    lines = [
        r"{\footnotesize\begin{longtable}{|",
        *columns,
        rf"}}\hline {header} \\\hline\endhead",
        *(" & ".join(map(_escaped, row)) + r" \\\hline" for row in listing.rows),
        r"\end{longtable}}",
    ]
    return "\n".join(lines)
