"""Make the generated parts of the manual: python docs/generate.py"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from rich.ansi import AnsiDecoder
from rich.console import Console

from convcli.cli.app import COMMANDS, build
from convcli.cli.help import Text, meaning, options_of, spelling

DOCS = Path(__file__).parent
INTRODUCTION = """# Commands

Made from `--help` by `python docs/generate.py`. Where a flag is given twice the last one wins, but `--layer` and
`--amend` add up. Every switch has a `--no-` form. `convcli --install-completion` sets up shell completion.
"""


def option_row(option):
    cells = [f"`{spelling(option)}`", meaning(option)]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def reference():
    """An option is described under the first command that has it."""
    described, lines = set(), [INTRODUCTION]
    for name, command in build(list(COMMANDS)).commands.items():
        purpose, examples = Text.of(command)
        lines += [f"## {name}\n", f"{purpose}\n", "```text", *examples, "```\n"]
        options = {option_row(option): option for option in options_of(command)}
        if own := [row for row in options if row not in described]:
            lines += ["| option | meaning |\n| --- | --- |", *own, ""]
        if shared := [f"`{option.opts[0]}`" for row, option in options.items() if row in described]:
            lines += [f"As above: {', '.join(shared)}.\n"]
        described.update(options)
    return "\n".join(lines)


def convcli(*words, **environment):
    command = [sys.executable, "-m", "convcli", *words]
    return subprocess.check_output(command, cwd=DOCS.parent, env=os.environ | environment, text=True)


def draw_tables():
    words = ["conv", "1,2,0;4,9,6;7,3,5", "--kernel", "1,0;0,-1", "--pad", "same", "--stride", "2"]
    console = Console(file=io.StringIO(), width=80, record=True)
    for line in AnsiDecoder().decode(convcli(*words, FORCE_COLOR="1", COLUMNS="80", TERM="xterm-256color")):
        console.print(line)
    title = "convcli " + " ".join(f"'{word}'" if ";" in word else word for word in words)
    svg = console.export_svg(title=title, unique_id="tables").replace("<svg ", '<svg xml:space="preserve" ', 1)
    # Without its web fonts, so that showing it fetches nothing.
    (DOCS / "tables.svg").write_text(svg[: svg.index("@font-face")] + svg[svg.index(".tables-matrix") :])


def draw_before_and_after():
    photo = Image.open(DOCS.parent / "samples/photo.jpg")
    sheet = Image.new("RGB", (3 * photo.width + 16, photo.height), "white")
    sheet.paste(photo)
    with tempfile.TemporaryDirectory() as folder:
        for index, kernel in enumerate(["gaussian(3)", "sobel-x"], 1):
            convcli(
                "conv",
                "samples/photo.jpg",
                "-k",
                kernel,
                "--pad",
                "same",
                "--pad-mode",
                "edge",
                "-o",
                f"{folder}/y.png",
            )
            sheet.paste(Image.open(f"{folder}/y.png"), (index * (photo.width + 8), 0))
    sheet.save(DOCS / "before-after.jpg", quality=90)


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(reference())
    draw_tables()
    draw_before_and_after()
