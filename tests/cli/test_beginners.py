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


X = "'1,2,0,3;4,9,6,1;7,3,5,8;2,2,1,0'"
CONV = f"conv {X} --kernel '1,0;2,-1'"


@pytest.mark.parametrize(
    "line, advice",
    [
        (f"pool {X} --mode mean", "--mode avg"),
        (f"pool {X} --mode=min", "no minimum"),
        ("shape --h 8 --layer 'pool --mode mean'", "--mode avg"),
        (f"pool {X} --avg", "--mode avg"),
        (f"{CONV} --padding zero", "--pad 1"),
        (f"{CONV} stride=2", "--stride 2"),
        ("shape --h 8 --layer 'conv kernel_size=3'", "--kernel-size 3"),
        (f"{CONV} --step 2", "--stride"),
        (f"{CONV} --out_channels 2", "--filters"),
        (f"{CONV} --stride 0", "at least 1, not 0"),
        (f"{CONV} --explain 3,3", "counted from 0"),
        (f"conv {X} '1,0;2,-1'", "--kernel '1,0;2,-1'"),
        ("conv 1 2 3 -k box3", "in quotes"),
        ("conv 4x4 -k box3", "random:4x4"),
        ("conv '1,2,3;4,5' -k box3", "error: row 2 has 2 values, but row 1 has 3"),
        ("MaxPooling2D", "Use pool"),
        ("backward", "--dout"),
        ("shape --h 8 --layer 'nn.Conv2d(3,8,5)'", "conv --filters"),
        ("shape --h 8 --layer 'Linear(4,2)'", "dense --units"),
        ("shape --h 28 --k 5", "--size"),
        ("shape lenet.txt", "--layer-file lenet.txt"),
        # The parser's own messages.
        ("conv", "the input is missing"),
        (f"{CONV} --strid 2", "unknown flag --strid Flags with a similar name:"),
        (f"{CONV} --zzzzzz", "unknown flag --zzzzzz For help"),
        (f"{CONV} --pad", "--pad needs a value"),
        ("col2im '1,2;3,4' --size 2", "the flag --shape is missing"),
        ("shape 28 5", "'28 5' does not belong to any flag"),
        ("shape --h 28x28 --fh 3", "--h needs one integer, not '28x28'"),
        ("shape --h 0 --fh 3", "--h must be at least 1, not 0"),
        (f"{CONV} --dout ones --lr fast", "--lr needs one number, not 'fast'"),
    ],
)
def test_a_common_mistake_gets_advice(cli, line, advice):
    assert advice in " ".join(cli.error(line).split())


@pytest.mark.parametrize("name", ["stride=2", "4x4"])
def test_a_file_named_like_a_mistake_is_read(cli, name):
    Path(name).write_text("1,2\n3,4\n")
    assert cli.array(f"pool {name}").tolist() == [[4]]


def test_the_tables_are_not_an_input(cli):
    Path("printed").write_text(cli.ok(CONV), "utf-8")
    assert "-o -" in cli.error("pool printed")


def test_a_right_answer_is_called_correct(cli):
    assert "is correct" in printed(cli, f"{CONV} --stride 2 --check '0,11;9,7'")


def test_a_wrong_size_is_worked_out(cli):
    assert "(4 + 2*0 - 2) / 1 + 1 = 3" in printed(cli, f"{CONV} --check '0,11;9,7'")
    assert "output size" not in printed(cli, f"{CONV} --check 1,2,3,4,5")


def test_the_backward_pass_writes_out_its_sums(cli):
    text = printed(cli, "conv '1,2,3;4,5,6;7,8,9' -k '1,5;2,-1' --dout '1,2;3,4'")
    assert "dW[1, 1] = 1×5 + 2×6 + 3×8 + 4×9 = 77" in text
    assert "dx[1, 1] = 1×(-1) + 2×2 + 3×5 + 4×1 = 22" in text


def test_no_gradient_is_written_out_with_nan(cli):
    assert "×nan +" not in printed(cli, "conv '1,nan,3;4,5,6' -k ones2x2 --dout ones").partition("backward pass")[2]


def test_parameters_are_counted_in_the_terminal(cli, samples):
    text = printed(cli, f"shape --h 28 --layer-file {samples}/lenet.txt")
    assert "16×6×5×5 + 16 = 2,416" in text and "120×400 + 120 = 48,120" in text


def test_im2col_marks_a_window_and_its_row(cli):
    text = printed(cli, "im2col '1,2,3;4,5,6' --size 2")
    assert "[1 2]" in text and "[4 5]" in text and "[ 1 2 4 5]" in text


def test_a_flip_is_explained(cli):
    assert "turned by 180 degrees" in printed(cli, f"{CONV} --flip")


@pytest.mark.parametrize(
    "word, flag", [("homework", "--blank"), ("tolerance", "--atol"), ("out_channels", "--filters")]
)
def test_help_knows_a_students_words(cli, word, flag):
    assert flag in cli.ok(f"help {word}")
