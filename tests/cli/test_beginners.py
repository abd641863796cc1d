"""What a beginner types: the letters of a formula, a size in place of a kernel, and a matrix without quotes."""

import sys
from pathlib import Path

import pytest


def printed(cli, line):
    _, out, err = cli.run(line)
    return " ".join((out + err).split())


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_shape_takes_the_letters_of_its_formula(cli, case):
    flags = case("--n 2 --c 3 --d 5 --h 7 --w 9 --fd 1 --fh 3 --fw 5 --s 2 --p 1 --fn 6")
    assert cli.json(f"shape {flags}")["output_shape"] == [2, 6, 4, 4, 4]


@pytest.mark.parametrize(
    "flags", ["--kernel 5", "-k 5", "--layer 'conv --kernel 5 --filters 6'", "--layer 'conv -k12'"]
)
def test_shape_refuses_a_size_as_a_kernel(cli, flags):
    assert "--size" in cli.error(f"shape --h 32 {flags}")


@pytest.mark.parametrize("kernel", ["1", "2.5", "-3", "5,5"])
def test_other_typed_kernels_are_only_weights(cli, kernel):
    assert "not a size" not in cli.ok(f"shape --h 32 --layer 'conv --kernel {kernel}'")


def test_a_layer_file_still_opens(cli):
    Path("net.txt").write_text("conv --kernel 5 --filters 6\n")
    assert "one weight, not a size" in cli.ok("shape --h 32 --layer-file net.txt")
    assert cli.ok("shape --h 32 --layer-file net.txt --plain") == "32 32\n"


@pytest.mark.parametrize("line", ["conv 1,2 -k 5", "run 1,2 --layer 'conv -k 5'"])
def test_elsewhere_it_is_a_weight_with_a_note(cli, line):
    assert cli.array(line).tolist() == [[5, 10]] and "one weight, not a size" in cli.ok(line)


def test_a_file_named_like_a_size_is_read(cli):
    Path("5").write_text("1,1\n1,1\n")
    assert cli.ok("shape --h 4 --layer 'conv --kernel 5' --plain") == "3 3\n"


def test_a_planned_layer_needs_no_filters(cli):
    assert cli.json("shape --h 9 --c 3 --layer 'conv --size 3'")["output_shape"] == [1, 1, 7, 7]


@pytest.mark.parametrize(
    "line",
    [
        "conv 1,2",
        "conv -1,2",
        "conv --kernel ones2x2 1,2",
        "im2col 1,2",
        "col2im 1,2",
        "run 1,2",
        "conv '1,2;3,4' --kernel 1,0",
        "conv '1,2;3,4' --kernel=-1,0",
        "conv '1,2;3,4' -k 1 --dout 1,2",
        "conv '1,2;3,4' -k 1 --check 1,2",
        "filter a.png -k 1,0",
    ],
)
def test_a_line_that_may_have_been_cut_gets_a_hint(cli, line):
    assert printed(cli, line).count("in quotes") == 1


@pytest.mark.parametrize(
    "line",
    [
        "conv '1,2;3,4'",
        "conv 1,2 --stride 1,2",
        "conv 1,2,3 --kernel 1,0",
        "conv '1,2;3,4' --kernel 1,0 --pad 1,0",
        "conv '1,2;3,4' --kernel '1, 0'",
        "conv '1,2;3,4' --kernel '1,0;0,1'",
        "conv '1,2;3,4' -k 1 --check 1,2,3,4",
        "conv nowhere.png --kernel 1,0",
        "show 1,2",
    ],
)
def test_other_lines_get_no_hint(cli, line):
    assert "in quotes" not in printed(cli, line)


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX shell")
def test_the_hint_in_a_real_shell(cli):
    assert b"in quotes" in cli.process("conv 1,2;3,4 --kernel ones2x2").stderr
