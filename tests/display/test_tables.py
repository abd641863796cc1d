"""Tables in a terminal: their widths, colours, numbers and formulas."""

import io
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from convcli.display.arithmetic import addition
from convcli.display.numbers import number_format
from convcli.display.worked import spans
from tests import reference

EXAMPLE = "conv '1,2,0;4,9,6;7,3,5' --kernel '10,0;0,-1'"
COMMANDS = [
    "conv {}/image.png --kernel ones2x2",
    "conv {0}/x.npy --kernel {0}/w.npy --bias {0}/b.npy --stride 2 --pad 1 --activation gelu --dout ones --lr 0.1",
    "conv {}/x.npy --filters 40 --kernel-size 5 --scale 1e12 --seed 1 --explain 0,3,1,1 --steps",
    "conv {}/photo.jpg -k 'gaussian(2)' --pad same --dilation 3",
    "conv {}/keras_3ch.npy --groups 3 --filters 6 --size 2 --seed 1 --transposed --stride 2 --pad 1 --dout ones",
    "conv {}/keras_3ch.npy --layout dhwc --filters 2 --size 2 --seed 1 --pad 1",
    "conv {}/keras_3ch.npy -k ones2x2 --input-zero 1 --multiplier 1073741824 --shift -2 --dtype int8",
    "conv '[1,2,3,4,5,6,7]' -k 1,0,-1 --dilation 2 --pad causal --play",
    f"{EXAMPLE} --check '2,14;37,95.5'",
    f"{EXAMPLE} --dout ones --explain dx:1,1",
    "pool {}/x.npy --mode avg --pad same --size 3 --dout ones",
    "pool {}/image.png --mode median --size 3 --pad 1",
    "run {0}/image.png --layer-file {0}/lenet.txt --amend '1: --seed 1' --until 2 --dout ones --steps",
    "run {0}/models/x.npy --model {0}/models/tiny.tflite --steps",
    "run {0}/models/x.npy --model {0}/models/tiny.tflite --check {0}/models/litert",
    "im2col {}/keras_3ch.npy --size 2 --pad 1",
    "col2im '1,2,4,5;2,3,5,6' --shape 2,3 --size 2",
    "show {}/photo.jpg",
    "show {}/models/tiny.tflite",
    "shape --h 4 --fh 2 --stride 1",
    "shape --d 9 --h 7 --fh 3 --stride 2 --dilation 3 --pad 1 --transposed",
    "shape --h 224 --c 3 --n 256 --layer-file {}/resnet_stem.txt",
    "kernels",
    "conv --help",
    "--help",
    "kernels gaussian9",
]
NUMBER = re.compile(r"\d[\d,.]*\d(?:e[-+]\d+)?|\d")


def table_rows(out, title):
    """Find the first table below this title, and split each of its rows into words."""
    below_title = out.split(f"\n\n{title}  ")[1]
    table = below_title.split("╰")[0]
    return [re.sub(r"[][│]", " ", line).split() for line in table.splitlines() if line.startswith("│")]


def marked(text):
    """List the numbers that stand in brackets in the tables, line by line."""
    lines = [line for line in text.splitlines() if "│" in line]
    return [[int(word) for word in run.split()] for line in lines for run in re.findall(r"\[(.*?)\]", line)]


def output_of(cli, command):
    status, out, err = cli.run(command)
    assert status == ("--check" in command) and not err
    return out


@pytest.mark.parametrize("command", COMMANDS)
def test_tables_fit_the_terminal_and_keep_their_numbers_whole(cli, samples, monkeypatch, command):
    monkeypatch.chdir(samples)
    monkeypatch.setenv("COLUMNS", "500")
    numbers = set(NUMBER.findall(output_of(cli, command.format("."))))
    for width in (80, 45):
        monkeypatch.setenv("COLUMNS", str(width))
        out = output_of(cli, command.format("."))
        assert "\x1b" not in out
        # A number that was cut or folded would be one that a wide terminal does not have.
        assert set(NUMBER.findall(out)) <= numbers
        wrappable = [line for line in out.splitlines() if not line.startswith(("  convcli", "To get your"))]
        assert max(map(len, wrappable)) <= width


@pytest.mark.parametrize("command", COMMANDS)
def test_an_ascii_stream_gets_only_ascii(cli, samples, monkeypatch, command):
    monkeypatch.chdir(samples)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", errors="strict")
    monkeypatch.setattr(sys, "stdout", stream)
    output_of(cli, command.format("."))
    text = re.sub(r"\x1b\[.*?m", "", stream.buffer.getvalue().decode())
    assert text and max(len(line) for line in text.splitlines() if "To get your" not in line) <= 80


def test_the_first_screen_follows_one_window(cli, samples):
    out = cli.ok(f"conv {samples}/image.png --kernel ones2x2")
    row, column = map(int, re.search(r"output\[(\d+), (\d+), 0\]", out).groups())
    window = np.asarray(Image.open(samples / "image.png"), int)[row : row + 2, column : column + 2, 0]
    assert len(set(window.ravel())) == 4
    convolution, im2col = out.split("im2col")
    assert all(cells in marked(convolution) for cells in [*window.tolist(), [window.sum()]])
    assert window.ravel().tolist() in marked(im2col) and [window.sum()] in marked(im2col)
    assert f"{' + '.join(f'{value}×1' for value in window.ravel())} = {window.sum()}\n" in out
    assert all(flag in out.splitlines()[-1] for flag in ("--explain", "--figure", "-o"))
    assert len(out.splitlines()) <= 40


@pytest.mark.parametrize("sides", [(30,), (5, 6), (20, 19), (5, 4, 6)])
def test_the_example_is_the_same_in_every_table(cli, monkeypatch, random, sides):
    monkeypatch.setenv("COLUMNS", "200")
    x, w = random.integers(1, 99, (2, 4, *sides)), random.integers(-9, 9, (6, 2, *[2] * len(sides)))
    np.save("x", x)
    np.save("w", w)
    out = cli.ok("conv x.npy --layout channels_first -k w.npy --groups 2 --stride 2 --dilation 2")
    index = tuple(map(int, re.search(r"output\[(.*?)\]", out)[1].split(",")))
    window = x[0, :2, *(slice(2 * place, 2 * place + 3, 2) for place in index[2:])]
    total = (window * w[0]).sum()
    assert re.search(rf"output\[.* = {total}\n", out)
    assert [total] in marked(out.split("\n\noutput  ")[1])
    in_col = marked(out.split("im2col")[1])
    assert window.ravel().tolist() in in_col
    in_input = [number for run in marked(out.split("\n\nkernel  ")[0]) for number in run]
    assert in_input and set(in_input) <= set(window.ravel())


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("pool '1,2;4,9'", "output[0, 0] = max(1, 2, 4, 9) = 9"),
        ("pool 7,1,4 --size 1,3 --mode median", "output[0, 0] = median(7, 1, 4) = 4"),
        ("pool 1,2,4 --size 1,3 --mode avg", "output[0, 0] = (1 + 2 + 4) / 3 ≈ 2.333"),
        ("conv 1,2 -k 0.1,0.2", "output[0, 0] = 1×0.1 + 2×0.2 = 0.5"),
        ("conv 1,2,4 -k 1,1,1 --normalize-kernel", "≈ 1×0.3333 + 2×0.3333 + 4×0.3333 ≈ 2.333"),
        ("conv 1,2 -k 3,-4 --bias 7", "sum: 1×3 + 2×(-4) = -5\nbias: -5 + 7 = 2\noutput[0, 0] = 2"),
        ("conv 1,2 -k 3,4 --transposed", "output[0, 1] = 1×4 + 2×3 = 10"),
    ],
)
def test_the_sum_is_written_out(cli, command, line):
    assert line in cli.ok(command)


def test_rounded_terms_are_only_about_equal():
    assert addition([1 / 3] * 3, 1.0) == "0.3333333 + 0.3333333 + 0.3333333 ≈ 1"
    assert addition([0.1, -0.3], 0.1 - 0.3) == "0.1 - 0.3 = -0.2"
    assert addition([1 / 3] * 12, 4.0).endswith("+ ... ≈ 4") and addition([1] * 12, 12).endswith("+ ... = 12")
    assert addition([np.inf, 1.0], np.inf) == "inf + 1 = inf"


def test_a_dilated_window_lists_its_rows():
    assert spans([range(0, 5, 2), range(1, 4)]) == "rows 0, 2 and 4, columns 1 to 3"
    assert spans([range(3, 4), range(0, 41, 2)]) == "row 3, columns 0, 2, ..., 40"


@pytest.mark.parametrize("flags", ["", "--explain 0,0", "--transposed"])
def test_only_random_weights_are_called_random(cli, flags):
    layer = f"conv '1,2;3,4' --filters 1 --size 1 {flags}"
    assert "weights are random" in cli.ok(layer)
    assert "random" not in cli.ok(f"{layer} --kernel-initializer ones") + cli.ok(f"{layer} --kernel 3")


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (
            "--check '1,14;37,95'",
            "1 of 4 values is wrong: at row 1, column 1 you have 95, and it should be 85 = 9×10 + 6×0 + 3×0 + 5×(-1).",
        ),
        ("--check '1,15;37,999'", "at row 0, column 1 you have 15, and it should be 14 = 2×10 + 0×0 + 9×0 + 6×(-1)."),
        ("--bias 2 --check '3,16;39,0'", "should be 87: sum: 9×10 + 6×0 + 3×0 + 5×(-1) = 85 bias: 85 + 2 = 87"),
        ("--dout '1,2;3,4' --check 'dW=0,43;52,53'", "you have 0, and it should be 53 = 1×1 + 2×2 + 3×4 + 4×9."),
        ("--check 1,2,3", "The shape is wrong: you have (1, 3), with 3 values, and it should be (2, 2)"),
    ],
)
def test_a_mismatch_shows_the_right_sum(cli, flags, sentence):
    out = output_of(cli, f"{EXAMPLE} {flags}")
    assert sentence in " ".join(out.split())
    assert not re.search(r"\b(gross|theirs|ours?|slips?|rounding-sized)\b", out)


def test_the_first_wrong_value_is_first_in_the_user_s_order(cli, random):
    x, w = random.integers(9, size=(1, 2, 3, 3)), random.integers(9, size=(3, 2, 2, 2))
    right = reference.conv(x, w).transpose(0, 2, 3, 1).astype(int)
    wrong = right.copy()
    wrong[0, 0, 1, 2] += 1
    wrong[0, 1, 0, 0] += 50
    for name, array in {"x": x.transpose(0, 2, 3, 1), "w": w, "y": wrong}.items():
        np.save(name, array)
    out = " ".join(output_of(cli, "conv x.npy --layout nhwc -k w.npy --kernel-layout oihw --check y.npy").split())
    assert f"row 0, column 1, channel 2 you have {wrong[0, 0, 1, 2]}, and it should be {right[0, 0, 1, 2]}" in out


@pytest.mark.parametrize(
    "command",
    [
        f"{EXAMPLE} --json",
        f"{EXAMPLE} --quiet",
        f"{EXAMPLE} -o y.npy",
        f"{EXAMPLE} --explain 0,0 --check '1,14;37,95' --json",
        "shape --h 4 --fh 2 --plain",
        "shape --h 4 --layer pool --json",
        "conv --help",
    ],
)
def test_rich_is_imported_only_for_tables(cli, command):
    code = "import shlex, sys; from convcli.cli.main import run; print(run(shlex.split(sys.argv[1])), *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, command], capture_output=True, text=True, check=True)
    status, *modules = done.stdout.splitlines()[-1].split()
    assert int(status) == ("--check" in command) and "rich" not in modules


def test_a_product_that_fits_is_one_equation(cli):
    out = cli.ok("conv '1,2;3,4' --kernel 10,-1")
    assert table_rows(out, "im2col")[1] == ["0,0", "1", "2", "@", "0,0", "10", "=", "0,0", "8"]


@pytest.mark.parametrize(
    "flags, formula",
    [
        ("--pad 1", "(H + 2P - FH) / S + 1\n   = (6 + 2*1 - 3) / 1 + 1 = 6"),
        ("--stride 2", "floor((6 + 2*0 - 3) / 2) + 1 = 2"),
        ("--dilation 2", "dilation*(FH-1)"),
        ("--pad same --stride 2", "top + bottom"),
        ("--transposed --stride 2", "(6 - 1)*2 - 2*0 + 3 = 13"),
        ("--c 4 --filters 8 --groups 2", "152: FN*C/groups*FH*FW weights + FN biases = 8*2*3*3 + 8"),
        ("--no-use-bias", "9: FN*C*FH*FW weights = 1*1*3*3  "),
        ("--dilation 2", "height = 1 + (FH - 1)*dilation = 1 + (3 - 1)*2 = 5"),
        ("--transposed --stride 2", "1 + floor((3 - 1) / 2) = 2"),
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
    out = cli.ok("shape --h 224 --c 3 --n 256 --layer 'conv --size 7 --filters 64'")
    assert "256x64x218x218" in out and "A wider terminal would also show: multiply-adds, col, receptive" in out.replace(
        "\n", " "
    )


def test_colour_follows_the_environment(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[38;5;166m 9" in cli.ok("show 1,9")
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
    np.savez("all.npz", **{"[/x]:smile:": [1], "[bold]b\x1b": [2]})
    assert all(name in cli.ok("show all.npz") for name in ("[/x]:smile:", "[bold]b\\x1b"))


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
