import json
from pathlib import Path

import numpy as np
import pytest

import convcli
from convcli.cli.app import COMMANDS

COUNTING = "'1,2,3,4;5,6,7,8;9,10,11,12;13,14,15,16'"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"conv {COUNTING} --kernel ONES3X3 --strides 2 --padding same", [[54, 45], [72, 54]]),
        (f"conv {COUNTING} --kernel sobel-x --dilation-rate '(1,1)'", [[8, 8], [8, 8]]),
        (f"conv {COUNTING} --kernel sobel_y --flip --no-flip --stride 9 --stride 2x1", [[32, 32]]),
        ("conv -1,2,-3 --kernel -1,1 --bias -10", [[-7, -15]]),
        ("conv 1,2 --kernel 1,3 --normalize-kernel --pad full --pad-value -4", [[-0.25, 1.75, -2.5]]),
        ("conv 1.5,2.6 --kernel 1 --dtype int8", [[2, 3]]),
        ("conv 1,2 --filters 1 --kernel-size 1,2 --kernel-initializer ones --bias-initializer 'constant(2)'", [[5]]),
        (f"pool {COUNTING} --size 3 --ceil --mode avg", [[6, 8], [14, 16]]),
        ("pool -1,-2 --size 1,2 --pad 0,1 --pad-value 0", [[0, 0]]),
        ("im2col 1,2,3 --size 1,2 --pad 0,1 --stride 2 --pad-mode wrap", [[3, 1], [2, 3]]),
        ("col2im '1,2;3,4' --shape 1,1,1,3 --size 1,2", [[[[1, 5, 4]]]]),
        ("show '[[1,2]]' --scale 1/2 --mean 1", [[-0.5, 0]]),
    ],
)
def test_worked_examples(cli, line, expected):
    assert cli.array(line).tolist() == cli.json(line)["output"] == expected


def test_the_keras_examples(cli, samples):
    assert cli.array(f"conv {samples}/keras_1ch.npy --kernel ones2x2 --filters 3")[0, ..., 1].tolist() == [
        [7, 7, 7],
        [6, 6, 7],
        [6, 6, 5],
    ]
    assert cli.array(f"conv {samples}/keras_3ch.npy --kernel ones2x2 --filters 3")[0, 0, :, 2].tolist() == [20, 19, 18]


def test_shape(cli):
    assert cli.ok("shape --h 4 --w 7 --fh 2 --stride 2 --plain") == "2 3\n"
    out = cli.ok("shape --h 7 --fh 2 --stride 3 --dilation 2")
    assert "floor((7 + 0 + 0 - 2*(2-1) - 1) / 3) + 1" in out and "last row and the last column unread" in out
    facts = cli.json("shape --h 224 --fh 7 --stride 2 --pad same --c 3 --filters 64 --n 2")
    assert [facts[key] for key in ("pad", "col_shape", "parameters", "macs")] == [
        [2, 3, 2, 3],
        [25088, 147],
        9472,
        25088 * 147 * 64,
    ]


def test_kernels(cli):
    assert cli.json("kernels gaussian3")["kernel"] == (np.outer([1, 2, 1], [1, 2, 1]) / 16).tolist()
    assert cli.json("kernels 'gaussian(1.5)'")["shape"] == [13, 13]
    assert "scharr-y" in cli.ok("kernels")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "conv 1,2,3 --kernel ones1x3 --dilation 2 -o y.npy",
            "5 wide (3 cells at dilation 2), but the input is only 3",
        ),
        ("conv 1,2 --kernel gausian5", "did you mean gaussian5"),
        ("shape --h 32 --pool-size 2", "--layer 'pool --size 2'"),
        ("conv 1,2 -k 1 --backward", "--dout"),
        ("shape m.tflite", "--model"),
        ("deconv 1,2", "--transposed"),
        ("conv 1,2 --kernel box0", "size 0"),
        ("conv 1,2 --kernel box99999x99999", "but the limit is"),
        ("conv 1,2 --kernel 1,-1 --normalize-kernel", "sums to 0"),
        ("conv 1,2", "no kernel"),
        ("conv 1,2 --kernel 1 --filters 99999999 --pad 9000,9000", "limit"),
        ("conv 1,2 --kernel 1 --pad 30000,30000 --json", "as JSON"),
        ("conv 200,1 --kernel 1 --dtype int8 -o out/", "200, which does not fit in int8"),
        ("conv 1,2 --kernel 1 --dout 1,2,3 --grads g.npz -o y.npy", "(1, 3), but the output has shape (1, 2)"),
        ("conv 1,2 --kernel 1 --lr 0.1", "--dout"),
        ("conv 1,2 --kernel 1 --dout ones --lr 1 --kernel-constraint 'max_norm(axis=7)'", "axis 7"),
        ("conv 1,2 --kernel 1 --pad-mode mirror", "reflect"),
        ("conv 1,2 --kernel 1 -o y.docx", "unknown format"),
        ("conv 1,2 --kernel 1 -o nowhere/y.npy", "no folder nowhere"),
        ("conv 1,2 3,4 --kernel 1 -o y.npy", "folder"),
        ("conv 1,2 --kernal 1", "--kernel"),
        ("conv 2024.png --kernel 1", "no such file: 2024.png"),
        ("conv . --kernel 1", "folder"),
        ("pool 1,2 --size 1 --pad 1", "only padding"),
        ("pool 1,2 --size 2000000000 --pad same", "but the limit is"),
        ("col2im 1,2 --shape 3,3 --size 2", "must have shape (4, 4)"),
        ("shape -h 28", "--h"),
        ("shape --h 4 --fh 2 --stride 0", "stride"),
        ("shape --h 4 --layer pool --stride 2", "inside each --layer"),
        ("convolve", "did you mean conv"),
        ("show", "the input is missing"),
    ],
)
def test_errors_teach_and_write_nothing(cli, line, words):
    assert words in cli.error(line)


def test_json_is_strict(cli):
    out = cli.ok("conv nan,inf,-inf,1 5,6 --kernel 2 --json")
    assert [json.loads(line, parse_constant=pytest.fail)["output"] for line in out.splitlines()] == [
        [["NaN", "Infinity", "-Infinity", 2]],
        [[10, 12]],
    ]


def test_how_much_is_printed(cli):
    line = "conv 1,2 --kernel 1 -o y.npy"
    assert "col_W" not in cli.ok(line) and "path" not in cli.ok(line)
    assert "path: im2col" in cli.ok(f"{line} --verbose") and "int32" not in cli.ok("conv 1,2 --kernel 1")
    assert "col_W" in cli.ok(f"{line} --steps") and cli.ok(f"{line} --quiet") == ""
    assert "dW" in cli.ok(f"{line} --dout ones")


def test_the_plain_path_can_be_forced(cli, samples):
    line = f"conv {samples}/photo.jpg --kernel ones31x31"
    assert [cli.json(f"{line} {flag} -o y.npy")["path"] for flag in ("", "--algorithm im2col")] == [
        "separable",
        "im2col",
    ]
    assert (np.load("y.npy") == cli.array(f"{line} --threads 1")).all()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_examples(cli, name):
    assert cli.ok(f"{name} --help").split()[:3] == ["Examples:", "convcli", name]


def test_version_and_completion(cli):
    assert cli.ok("--version") == f"convcli {convcli.__version__}\n"
    done = cli.process("", before="_CONVCLI_COMPLETE=complete_bash COMP_WORDS='convcli pool --si' COMP_CWORD=2")
    assert done.stdout.split() == [b"--size"]


@pytest.mark.parametrize("line", ["shape --h 4 --fh 2", "conv --help"])
def test_quick_commands_load_no_numpy(cli, line):
    done = cli.process(line, before="PYTHONPROFILEIMPORTTIME=1")
    assert done.returncode == 0 and b"typer" in done.stderr and b"numpy" not in done.stderr


def test_a_skipped_line_is_named_whichever_file_had_it(cli):
    for name in ("x", "k", "y"):
        Path(f"{name}.csv").write_text(f"Title of {name}\n1\n")
    out = cli.ok("conv x.csv -k k.csv --check y.csv")
    assert all(f"Title of {name}" in out for name in "xky")
