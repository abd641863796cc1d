"""Tables in a terminal: their widths, colours, numbers and formulas."""

import re

import numpy as np
import pytest
from PIL import Image

from convcli.display.numbers import number_format

COMMANDS = [
    "conv {}/image.png --kernel ones2x2",
    "conv {0}/x.npy --kernel {0}/w.npy --bias {0}/b.npy --stride 2 --pad 1 --activation gelu --dout ones --lr 0.1",
    "conv {}/x.npy --filters 40 --kernel-size 5 --scale 1e12 --explain 0,3,1,1 --steps",
    "pool {}/x.npy --mode avg --pad same --size 3 --dout ones",
    "run {0}/image.png --layer-file {0}/lenet.txt --dout ones",
    "im2col {}/keras_3ch.npy --size 2 --pad 1",
    "col2im '1,2,4,5;2,3,5,6' --shape 2,3 --size 2",
    "show {}/photo.jpg",
    "shape --h 224 --c 3 --n 256 --layer-file {}/resnet_stem.txt",
    "kernels",
    "conv --help",
    "--help",
    "kernels gaussian9",
]
WRAPPED_NOTE = re.compile(" +[a-z]{2,}[a-z ,]*$")


def table_rows(out, title):
    """Find the section with this title, and split each line of its table into words."""
    from_title = out.split(f"\n\n{title}  ")[1]
    section = from_title.split("\n\n")[0]
    below_title = section.splitlines()[1:]
    return [line.split() for line in below_title if not WRAPPED_NOTE.match(line)]


@pytest.mark.parametrize("command", COMMANDS)
def test_tables_fit_the_terminal_and_a_pipe_gets_no_colour(cli, samples, command):
    out = cli.ok(command.format(samples))
    assert "\x1b" not in out
    assert not re.search(r"\d…", out)
    assert max(len(line) for line in out.splitlines() if str(samples) not in line) <= 80


def test_a_product_that_fits_is_one_equation(cli):
    out = cli.ok("conv '1,2;3,4' --kernel 10,-1")
    assert table_rows(out, "col @ col_W")[2] == ["0,0", "1", "2", "@", "0,0", "10", "=", "0,0", "8"]


@pytest.mark.parametrize(
    "flags, formula",
    [
        ("--pad 1", "(H + 2P - FH) / S + 1\n   = (6 + 2*1 - 3) / 1 + 1 = 6"),
        ("--stride 2", "floor((6 + 2*0 - 3) / 2) + 1 = 2"),
        ("--dilation 2", "dilation*(FH-1)"),
        ("--pad same --stride 2", "top + bottom"),
        ("--transposed --stride 2", "(6 - 1)*2 - 2*0 + 3 = 13"),
        ("--c 4 --filters 8 --groups 2", "152: FN*C/groups*FH*FW weights + FN biases = 8*2*3*3 + 8"),
        ("--no-use-bias", "9: FN*C*FH*FW weights = 1*1*3*3\n"),
    ],
)
def test_shape_shows_its_formula(cli, flags, formula):
    assert formula in cli.ok(f"shape --h 6 --fh 3 {flags}")


@pytest.mark.parametrize("flags, count", [("-k w.npy", 54), ("-k w.npy --bias 0", 56), ("--filters 2 --size 3", 56)])
def test_only_a_bias_that_is_there_is_counted(cli, flags, count):
    np.save("w", np.ones((2, 3, 3, 3)))
    assert cli.json(f"shape --h 6 --c 3 --layout nchw --layer 'conv {flags}'")["parameters"] == count


def test_a_learner_can_follow_each_stage(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "45")
    out = cli.ok("conv '1,2;3,4' --kernel 10,-1 --flip --pad 0,0,1,0 --dout '1,2;3,4'")
    assert table_rows(out, "kernel")[-1] == ["0", "10", "-1"]
    assert table_rows(out, "col")[:3] == [["oh,ow", "0,0", "0,1"], ["0,0", "·0", "1"], ["0,1", "1", "2"]]
    assert table_rows(out, "col_W")[1:] == [["0,0", "-1"], ["0,1", "10"]]
    assert [row[1] for row in table_rows(out, "col @ col_W")[1:]] == ["10", "19", "30", "37"]
    assert table_rows(out, "output")[1:] == [["0", "10", "19"], ["1", "30", "37"]]
    assert table_rows(out, "dW")[-1] == ["0", "30", "14"]
    assert table_rows(out, "dcol")[1:3] == [["0,0", "·-1", "10"], ["0,1", "-2", "20"]]
    assert table_rows(out, "dx")[1:] == [["0", "8", "20"], ["1", "26", "40"]]


def test_pooling_marks_each_winner(cli):
    out = cli.ok("pool '-4,-1,-2' --size 1,2 --pad same")
    assert table_rows(out, "col")[1:3] == [["0,0", "-4", "*-1"], ["0,1", "*-2", "·"]]


def test_a_narrow_terminal_loses_columns_and_never_digits(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    np.save("x.npy", -1234567890123 - np.arange(8)[None])
    assert table_rows(cli.ok("show x.npy"), "values")[1] == ["0", "-1234567890123", "…", "-1234567890130"]


def test_colour_follows_the_environment(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[38;5;166m9" in cli.ok("show 1,9")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli.ok("show 1,9")


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_preview_of_a_long_thin_picture(cli, monkeypatch, quarter_turns):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLORTERM", "truecolor")
    strip = np.tile(np.repeat(np.uint8([10, 200]), 240_000), (2, 1))
    Image.fromarray(np.rot90(strip, quarter_turns)).save("strip.png")
    preview = cli.ok("show strip.png").partition("preview")[2]
    red_levels = re.findall(r"[34]8;2;(\d+);", preview)  # of every foreground and background colour
    assert set(red_levels) == {"10", "200"}


def test_markup_and_control_characters_in_file_names_are_shown_as_text(cli):
    np.save("[red]:smile:\x1b[2J.npy", [[1]])
    assert "[red]:smile:\\x1b[2J.npy" in cli.ok("show '[red]:smile:\x1b[2J.npy'")
    assert "[bold]x\\n.png" in cli.error("show '[bold]x\n.png'")


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([1.0, -20.0, np.nan], ["1", "-20", "nan"]),
        ([0.5, -0.25, -0.0], ["0.50", "-0.25", "0.00"]),
        ([1 / 3, 100.0, 0.002], ["0.3", "100.0", "2e-03"]),
        ([1e-9, 0.0], ["1.000e-09", "0"]),
        ([2**62 + 1], ["4611686018427387905"]),
    ],
)
def test_number_formats(values, texts):
    format_number = number_format(values)
    assert [format_number(value) for value in values] == texts
