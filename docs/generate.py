"""Make the generated parts of the manual: python docs/generate.py"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from convcli.cli.app import COMMANDS, build
from convcli.cli.glossary import GLOSSARY
from convcli.cli.groups import parser
from convcli.cli.help import RULES, TOPICS, meaning, options_of, options_on, purpose_and_examples, spelling
from convcli.layers.settings import SETTINGS_OF_KIND

DOCS = Path(__file__).parent
INTRODUCTION = f"""# Commands

This page is made from the help by `python docs/generate.py`. The examples work in a clone, where `samples/` is.
To look up one flag or [term](glossary.md) in the terminal, run `convcli help WORD`.

If you give a flag twice, the last one wins. The exceptions are `--layer`, `--amend`, `--with`, `--check`, and
`--kernel` in `filter`: you can repeat those. {RULES}
`convcli --install-completion` sets up shell completion.
"""
GLOSSARY_INTRODUCTION = """# Glossary

These are the terms that convcli prints. To read one in the terminal, run a command such as `convcli help padding`.
The examples work in a clone, where `samples/` is. This page is made by `python docs/generate.py`.
"""


def as_markdown(text):
    """Escape the characters that Markdown would take for formatting, such as those in 1*3 + 2*4."""
    return re.sub(r"[*|]", r"\\\g<0>", text)


def option_table(options):
    """Return the lines of a Markdown table of these options."""
    if not options:
        return []
    lines = ["| option | meaning |", "| --- | --- |"]
    for option in options:
        lines.append(f"| `{as_markdown(spelling(option))}` | {as_markdown(meaning(option))} |")
    return [*lines, ""]


def reference():
    """Return commands.md. Each command describes the options that are in no topic, and only names the others."""
    commands = build(list(COMMANDS)).commands
    lines = [INTRODUCTION]
    for name, command in commands.items():
        purpose, examples = purpose_and_examples(command)
        lines += [f"## {name}\n", f"{as_markdown(purpose)}\n", "```text", *examples, "```\n"]
        lines += option_table([option for option in options_of(command) if option.rich_help_panel not in TOPICS])
        if shared := [f"`{option.opts[0]}`" for option in options_of(command) if option.rich_help_panel in TOPICS]:
            lines += [f"From the topics below: {', '.join(shared)}.\n"]
    for topic, paragraphs in TOPICS.items():
        lines += [f"## Topic: {topic}\n", *(f"{as_markdown(paragraph)}\n" for paragraph in paragraphs)]
        lines += option_table(options_on(topic, [*commands.values(), *map(parser, SETTINGS_OF_KIND)]))
    return "\n".join(lines)


def glossary():
    """Return glossary.md."""
    lines = [GLOSSARY_INTRODUCTION]
    for term in GLOSSARY:
        lines += [f"## {term.name}\n", f"{as_markdown(term.definition)}\n", "```sh", term.example, "```\n"]
        if term.flags:
            flags = ", ".join(f"`{flag}`" for flag in term.flags)
            lines.append(f"Flags: {flags}.\n")
    return "\n".join(lines)


def convcli(*words):
    command = [sys.executable, "-m", "convcli", *words]
    return subprocess.check_output(command, cwd=DOCS.parent, text=True)


def draw_figures():
    convcli("conv", "1,2,0,3;4,9,6,1;7,3,5,8;2,2,1,0", "--kernel", "1,0;2,-1", "--figure", "docs/window.gif")
    convcli("conv", "1,2,0;4,9,6;7,3,5", "--kernel", "1,0;0,-1", "--dout", "1,2;3,4", "--figure", "docs/backward.gif")


def draw_before_and_after():
    photo = Image.open(DOCS.parent / "samples/photo.jpg")
    sheet = Image.new("RGB", (3 * photo.width + 16, photo.height), "white")
    sheet.paste(photo)
    with tempfile.TemporaryDirectory() as folder:
        for index, flags in enumerate(["-k gaussian(3)", "--grey -k gaussian(1) -k sobel"], 1):
            convcli("filter", "samples/photo.jpg", *flags.split(), "-o", f"{folder}/y.png")
            sheet.paste(Image.open(f"{folder}/y.png"), (index * (photo.width + 8), 0))
    sheet.save(DOCS / "before-after.jpg", quality=90)


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(reference())
    (DOCS / "glossary.md").write_text(glossary())
    draw_figures()
    draw_before_and_after()
