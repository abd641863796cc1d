"""The modifiers after a file's name, and what convcli's own files state about themselves."""

import io
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from safetensors.numpy import save_file

from convcli import ConvError, loading
from convcli.engine.word_type import WordType


def read(content, argument, **keywords):
    Path(argument.split(":")[0]).write_bytes(content if isinstance(content, bytes) else content.encode())
    return loading.read(argument, **keywords)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "argument", "expected", "dtype"),
    [
        ("1,2,3,4", "t.csv:2x2:int5", [[1, 2], [3, 4]], "int8"),
        ("1,2\n3,4", "t.csv:4", [1, 2, 3, 4], "int64"),
        ("1,2", "t.csv:1x1x1x2x1:UINT9", [[[[[1], [2]]]]], "uint16"),
        ("1.00390625,3", "t.csv:bfloat16", [[1, 3]], "float32"),
        ("007,012", "t.csv:uint8", [[7, 12]], "uint8"),
        ("0,1,2\n5,6,7", "t.csv:header", [[5, 6, 7]], "int64"),
        ("My table\n0,1,2\n5,6,7", "t.csv:no-header", [[0, 1, 2], [5, 6, 7]], "int64"),
        ("a,b\n5,6\n7,8", "t.csv:header", [[5, 6], [7, 8]], "int64"),
        ("name,2020,2021\nx,1,2\ny,3,4", "t.csv:header", [[1, 2], [3, 4]], "int64"),
        ("1,5\n2,25", "t.csv:decimal-comma", [[1.5], [2.25]], "float64"),
        ("1,5;1.000", "t.csv:decimal-comma", [[1.5, 1000]], "float64"),
        ('"1,250",2', "t.csv:decimal-comma", [[1.25, 2]], "float64"),
        ('{"a": [1], "b": [[2, 3]]}', "t.json:b", [[2, 3]], "int64"),
        (struct.pack(">4h", 1, -2, 3, 400), "x.bin:big-endian:2x2:int16", [[1, -2], [3, 400]], "int16"),
        (struct.pack("<2i", -5, 2**19 - 1), "x.dat:raw:int20", [-5, 2**19 - 1], "int32"),
        (struct.pack("<f", -1.5)[2:], "x.bin:bfloat16", [-1.5], "float32"),
        (b"12", "x.bin:uint8", [49, 50], "uint8"),
        (npy(np.asfortranarray([[1.0, 2], [3, 4]])), "x.npy:4:int4", [1, 2, 3, 4], "int8"),
        ("# shape (2, 1, 2), type int16\n1,2\n3,4", "t.csv", [[[1, 2]], [[3, 4]]], "int16"),
        ("# shape (2, 1, 2); type int16;\n1;2\n3;4", "t.csv:4", [1, 2, 3, 4], "int16"),
    ],
)
def test_a_file_is_read_as_its_modifiers_say(cli, content, argument, expected, dtype):
    array = read(content, argument).array
    assert (array.tolist(), array.dtype.name) == (expected, dtype)


@pytest.mark.parametrize(
    ("content", "argument", "words"),
    [
        ("1,2", "t.csv:int65", "':int65' is not a known modifier"),
        ("1,2", "t.csv:int8:int16", "contradict"),
        ("1,2", "t.csv:header:no-header", "contradict"),
        ("1,2", "t.csv:3x3", "needs 9 values, but there are 2"),
        ("1,2", "t.csv:1x1x1x1x1x2", "too many axes: 6"),
        ("1,2", "t.csv:big-endian", "does not apply to a table"),
        ("1,2", "t.csv:raw:uint8", "does not apply to a .csv"),
        ("[1,2]", "t.txt:header", "does not apply"),
        ("1,2", "t.csv:header", "no numbers"),
        ("a,b\n1,2", "t.csv:no-header", "'a' is not a number"),
        ("1,8", "t.csv:int4", "value 2 is 8, which does not fit int4"),
        ("1,-1", "t.csv:uint64", "does not fit"),
        ("9223372036854775808", "t.csv:int64", "does not fit"),
        ("9007199254740993.0", "t.csv:int64", "does not fit"),
        ("1.5", "t.csv:int8", "does not fit"),
        ("nan", "t.csv:int8", "does not fit"),
        ("70000", "t.csv:float16", "does not fit"),
        ("0101 0011", "t.txt:int8", ":binary"),
        (b"\1\2\3", "x.bin", ":int8"),
        (b"\1\2\3", "x.dat", ":raw"),
        (b"\1\2\3", "x.bin:int16", "not a multiple of 2"),
        (b"\xff\x0f", "x.bin:int12", "does not fit"),
        (b"\1\2", "x.bin:raw:hex:int8", "does not apply"),
        (b"0101\n1100\n", "x.bin:int4", ":binary"),
        (npy(np.array([0.1])), "x.npy:float32", "does not fit"),
        (npy(np.array([1])), "x.npy:raw:int8", "does not apply"),
        ("// shape (2,), type int8\nff\n01\n", "t.hex:uint8", "its type is int8"),
        ("# shape (1, 2), type int8\n1,200\n", "t.csv", "does not fit int8"),
    ],
)
def test_doubtful_and_senseless_words_are_refused(cli, content, argument, words):
    with pytest.raises(ConvError, match=words):
        read(content, argument)


def test_the_stated_type_is_kept(cli):
    assert read("1,2", "t.csv:int20").stated_type == "int20"
    assert read("// shape (1,), type int12\nfff\n", "t.hex").stated_type == "int12"
    assert read("q15_t k[] = {1};", "t.h").stated_type == "int16"
    assert read("1,2", "t.csv").stated_type is None
    assert read("ff", "t.hex", dump_type=WordType.named("int8")).stated_type is None


def test_names_that_exist_win(cli):
    np.savez("m.npz", header=[1], **{"3x3": [2], "a:b": [3, 4]})
    assert [loading.read(f"m.npz:{name}").array.tolist() for name in ("header", "3x3", "2x1:a:b")] == [
        [1],
        [2],
        [[3], [4]],
    ]
    assert read("int raw[] = {5}; int b[] = {6};", "t.h:raw").array.tolist() == [5]
    Path("t.h:b").write_text("7")
    assert loading.read("t.h:b:int8").array.tolist() == [[7]]
    assert loading.locate("m.npz:a:b:int8:2x1") == (Path("m.npz"), "a:b")
    assert "no such file: tt.csv" in cli.error("show tt.csv:int8:3x3")


def test_every_file_argument_takes_words(cli):
    Path("x.bin").write_bytes(bytes([1, 2, 3, 4]))
    Path("k.txt").write_text("01 ff")
    Path("b.mem").write_text("1110\n")
    Path("y.dat").write_text("ffd\nffd\n")
    line = "conv x.bin:uint8:2x2 --kernel k.txt:hex:int8:1x2 --bias b.mem:binary:int4"
    assert cli.array(line).tolist() == [[-3], [-3]]
    assert cli.json(f"{line} --check y.dat:hex:int12")["check"]["match"]


def test_a_picture_takes_a_shape(cli):
    Image.fromarray(np.uint8([[1, 2], [3, 4]])).save("p.png")
    assert cli.array("show p.png:1x4").tolist() == [[1, 2, 3, 4]]


def test_standard_input_takes_words(cli):
    done = cli.process("show -:raw:uint8:2x2 -o - --format csv", bytes([1, 2, 3, 255]))
    assert done.stdout == b"1,2\n3,255\n"
    words = cli.process("show 1,-16 -o - --format hex").stdout
    assert cli.process("show - -o - --format csv", words).stdout == b"1,-16\n"


@pytest.mark.parametrize("side", [3, 3000])
def test_standard_input_from_a_file(cli, side):
    np.save("x.npy", x := np.arange(side * side, dtype="i4").reshape(side, side))
    assert cli.process("show - -o y.npy < x.npy").returncode == 0
    assert_array_equal(np.load("y.npy"), x)


def test_folders_do_not_hide_numbers_or_kernels(cli):
    for name in ("1", "0.5", "identity"):
        Path(name).mkdir()
    assert cli.array("conv 3,4 -k 1 --bias 0.5").tolist() == [[3.5, 4.5]]
    assert cli.array("conv 3,4 -k identity --pad same --bias 1").tolist() == [[4, 5]]
    assert "folder" in cli.error("show 1/")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_weights(cli, dtype):
    save_file({"a": np.ones(3), "w": np.array([[0.5, -2], [3, 0]], dtype)}, "m.safetensors")
    assert cli.array("show m.safetensors:w").tolist() == [[0.5, -2], [3, 0]]


@pytest.mark.parametrize("ending", ["csv", "hex", "h"])
def test_a_file_cut_anywhere_or_too_long_is_refused(cli, ending):
    np.save("x.npy", x := np.int16([[[1234, -5]], [[0, 4321]]]))
    cli.ok(f"show x.npy -o whole.{ending}")
    whole = Path(f"whole.{ending}").read_text()
    found = loading.read(f"whole.{ending}").array
    assert (found.tolist(), found.dtype) == (x.tolist(), x.dtype)
    longer = whole.replace("4321,", "4321, 7,") if ending == "h" else whole + whole.splitlines()[-1] + "\n"
    for content in [longer, *(whole[:length] for length in range(len(whole.rstrip(";\n"))))]:
        with pytest.raises(ConvError):
            read(content, f"cut.{ending}")


def test_our_headers_may_be_joined(cli):
    cli.ok("show '1,2;3,4' -o a.h")
    cli.ok("show '5;6;7;8' -o b.h")
    assert read(Path("a.h").read_text() + Path("b.h").read_text(), "all.h:convcli_b").array.shape == (4, 1)


@pytest.mark.parametrize(
    "x",
    [
        np.array([[0, 1, 2], [5, 6, 7]]),
        np.array([[0.0, 1, 2], [5, 6, 7]]),
        np.arange(6).reshape(2, 3),
        np.array([[0, 1], [7, 5]]),
        np.array([[2, 2], [3, 4], [5, 6]]),
        np.array([[0], [5], [10], [101]]),
        np.array([1, 234, 567]),
        np.uint64([[2**64 - 1, 0], [2**63, 5]]),
        np.array([[-0.0, 1], [0, 2]]),
        np.array([[2.0**53 + 2, 1], [1e22, 2]]),
        np.array([[np.nan, np.inf], [1e-300, -np.inf]]),
        np.float32([[0.1], [3]]),
    ],
)
@pytest.mark.parametrize("ending", ["csv", "json", "h"])
def test_a_table_that_we_write_reads_back(cli, x, ending):
    np.save("x.npy", x)
    cli.ok(f"show x.npy -o t.{ending}")
    found, expected = np.atleast_2d(loading.read(f"t.{ending}").array, x)
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found), np.signbit(expected))
