"""Make the README's picture of the first screen: python docs/screenshot.py

It draws the program's real output, and needs the font DejaVu Sans Mono.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rich.color import blend_rgb
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

DOCS = Path(__file__).parent
COMMAND = "conv samples/image.png --kernel ones2x2"
COLUMNS = 80
FONT_SIZE = 20
CELL_WIDTH = 12
CELL_HEIGHT = 24
MARGIN = 20
DARK = TerminalTheme((24, 26, 31), (220, 223, 228), [(220, 223, 228)] * 8)


def terminal_text(command):
    """Run a command as if in a colour terminal, and return what the terminal would show."""
    settings = {"COLUMNS": str(COLUMNS), "FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLORTERM": "truecolor"}
    words = [sys.executable, "-X", "utf8", "-m", "convcli", *shlex.split(command)]
    done = subprocess.run(words, cwd=DOCS.parent, env=os.environ | settings, stdout=subprocess.PIPE, encoding="utf-8")
    return Text.from_ansi(f"$ convcli {command}\n{done.stdout.rstrip()}")


def draw(text, theme):
    """Draw styled text, one character in each cell of a grid."""
    regular = ImageFont.truetype("DejaVuSansMono.ttf", FONT_SIZE)
    bold = ImageFont.truetype("DejaVuSansMono-Bold.ttf", FONT_SIZE)
    lines = text.split()
    size = (COLUMNS * CELL_WIDTH + 2 * MARGIN, len(lines) * CELL_HEIGHT + 2 * MARGIN)
    picture = Image.new("RGB", size, theme.background_color)
    pen = ImageDraw.Draw(picture)
    console = Console()
    for row, line in enumerate(lines):
        for column, character in enumerate(line.plain):
            style = line.get_style_at_offset(console, column)
            left, top = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT
            if style.bgcolor:
                cell = (left, top, left + CELL_WIDTH - 1, top + CELL_HEIGHT - 1)
                pen.rectangle(cell, style.bgcolor.get_truecolor(theme))
            colour = style.color.get_truecolor(theme) if style.color else theme.foreground_color
            if style.dim:
                colour = blend_rgb(colour, theme.background_color, 0.4)
            pen.text((left, top), character, colour, bold if style.bold else regular)
    return picture


if __name__ == "__main__":
    screen = draw(terminal_text(COMMAND), DARK)
    screen.quantize(64, Image.Quantize.FASTOCTREE).save(DOCS / "first-screen.png", optimize=True)
