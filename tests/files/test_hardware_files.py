"""C arrays and memory files, as firmware and FPGA projects keep them."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcli import ConvError, loading
from convcli.engine.word_type import WordType
from convcli.files import text
from convcli.files.modifiers import Modifiers

COE = "; made by hand, radix=2\nMEMORY_INITIALIZATION_RADIX = {};\nmemory_initialization_vector =\n{}\n"
MIF = "-- a table\nWIDTH = 8; % bits %\nDEPTH=4;\nADDRESS_RADIX=UNS;\nDATA_RADIX={};\nCONTENT\nBEGIN\n{}\nEND;\n"
TWO_TYPES = "#ifdef SMALL\ntypedef int8_t T;\n#else\ntypedef int16_t T;\n#endif\nT k[] = {0xFF};"
TWO_SIZES = "#ifdef SMALL\n#define N 2\n#else\n#define N 3\n#endif\nint k[N][N] = {{1, 2}, {3, 4}};"
XXD = "unsigned char w_bin[] = {\n  0x01, 0xff,\n  0x80\n};\nunsigned int w_bin_len = 3;\n"


def read(content, argument, **keywords):
    Path(argument.split(":")[0]).write_text(content)
    return loading.read(argument, **keywords).array


@pytest.mark.parametrize(
    ("content", "argument", "expected", "dtype"),
    [
        ("const int8_t k[2][2] = {0xFF, 1,\n 2, 3};", "t.h", [[-1, 1], [2, 3]], "int8"),
        ("int32_t y[4] = {1, 2,\n3, 4};", "t.h", [1, 2, 3, 4], "int32"),
        ("short k[][3] = {{1}, {2, 4,},};", "t.h", [[1, 0, 0], [2, 4, 0]], "int16"),
        ("int a[2] = {1, 2};\nfloat b[1][2] = {{0.5f, 2.f}};", "t.h:b", [[0.5, 2]], "float32"),
        (
            "#define K (1 + 1) // side\nq7_t ALIGNED(16) w[K*K] PROGMEM = {1,2,3,4};",
            "t.h:2x2",
            [[1, 2], [3, 4]],
            "int8",
        ),
        ("typedef signed char w_t;\nconst int N = 2;\nw_t w[1][N] = {0x80, 010};", "t.cpp", [[-128, 8]], "int8"),
        ("ap_int<12> w[2] __attribute__((aligned(4))) = {0xFFF, 5};", "t.h", [-1, 5], "int16"),
        ("data_t w[ROWS][COLS] = {{1, 2}, {3, 4}};", "t.h", [[1, 2], [3, 4]], "int64"),
        ("int8_t w[ROWS][COLS] = {1, 2, 3, 4};", "t.h:1x4", [[1, 2, 3, 4]], "int8"),
        ("#define WT {1, -2, \\\n 3}\n#define BIAS {4}\n", "t.h:WT", [1, -2, 3], "int64"),
        (XXD, "t.h", [1, 255, 128], "uint8"),
        (XXD, "t.h:int8", [1, -1, -128], "int8"),
        ("07\n0f\nff\n", "t.txt:hex:int8", [7, 15, -1], "int8"),
        ("07,0f\nff,0x80\n", "t.csv:hex:int8", [[7, 15], [-1, -128]], "int8"),
        ("0A_89E // first\n/* two\nlines */ FDB55", "t.dat:hex:int20", [43166, -9387], "int32"),
        ("0101\n1110\n", "t.mem:binary:int4", [5, -2], "int8"),
        ("0101\n1110\n", "t.mif:uint4", [5, 14], "uint8"),
        ("@12 03 04\n@10\n01 02\n@14 5\n", "t.mem:uint8", [1, 2, 3, 4, 5], "uint8"),
        ("3c00 c000", "t.hex:float16", [1, -2], "float16"),
        ("3f80 c000", "t.hex:bfloat16", [1, -2], "float32"),
        (COE.format(16, "01,\nFE 7f, 80;"), "t.coe:int8:2x2", [[1, -2], [127, -128]], "int8"),
        (COE.format(2, "011,\n100,"), "t.coe:int3:2", [3, -4], "int8"),
        (COE.format(10, "1 -2,\n30\n4;\n; end"), "t.coe", [1, -2, 30, 4], "int64"),
        ("radix=10; coefdata=0.5,-1;", "t.txt", [0.5, -1], "float64"),
        ("Radix = 16;\nCoefficient_Width = 12;\nCoefData = fff,\n001;", "t.coe", [-1, 1], "int16"),
        ("radix=16;\ncoefficient_width=12;\ndata_width=16;\ncoefdata=fff,001;", "t.coe", [-1, 1], "int16"),
        ("radix=16;\nInput_Width=16;\ncoefdata=fff,001; 2 taps", "t.coe:int12", [-1, 1], "int16"),
        (COE.format("16; hex (use radix = 10 for decimal)", "10;"), "t.coe:int8", [16], "int8"),
        ("radix=16; radix = 10 is decimal\ncoefdata=10;", "t.coe:int8", [16], "int8"),
        (TWO_TYPES, "t.h:int8", [-1], "int8"),
        (TWO_TYPES, "t.h:int16", [255], "int16"),
        (TWO_SIZES, "t.h:2x2", [[1, 2], [3, 4]], "int32"),
        ("#define T base_t\ntypedef int8_t base_t;\nT k[] = {0xFF};", "t.h", [-1], "int8"),
        ("data_t k[] = {(data_t)0.5, (data_t)-1};", "t.h", [0.5, -1], "float64"),
        ("a,b\n01,ff\n03,04", "t.csv:hex:int8:header", [[1, -1], [3, 4]], "int8"),
        ("a,b\n01,ff\n03,04", "t.csv:hex:int8:no-header", [[10, 11], [1, -1], [3, 4]], "int8"),
        ("tap\n01\n11", "t.txt:binary:int2:header", [1, -1], "int8"),
        ("1,2\n1f,ff", "t.csv:hex:int8", [[1, 2], [31, -1]], "int8"),
        ("a\n01\nff\n", "t.hex:int8", [10, 1, -1], "int8"),
        (MIF.format("HEX", "[0..3] : 0;\n1 : FF 7f; -- two"), "t.mif:int8", [0, -1, 127, 0], "int8"),
        (MIF.format("DEC", "[0..3] : -1 2;"), "t.mif", [-1, 2, -1, 2], "int8"),
        (MIF.format("UNS", "3:255; 2:2; 1:1; 0:0;"), "t.mif", [0, 1, 2, 255], "uint8"),
        (MIF.format("BIN", "[0..3] : 01111111;"), "t.mif", [127] * 4, "int8"),
    ],
)
def test_values_shape_and_type(cli, content, argument, expected, dtype):
    array = read(content, argument)
    assert (array.tolist(), array.dtype.name) == (expected, dtype)


@pytest.mark.parametrize(
    ("content", "argument", "words"),
    [
        ("int k[2][2] = {1, 2, 3};", "t.h", "needs 4 values, but there are 3"),
        ("int k[2] = {1, 2, 3};", "t.h", "needs 2 values, but there are 3"),
        ("int k[2][2] = {{1, 2}};", "t.h", "needs 4 values"),
        ("int k[2][2] = {{1, 2, 3}, {4}};", "t.h", "more than the 2"),
        ("int k[2] = {1,\n2", "t.h", "not closed"),
        ("int k[3] = {1,\n2,\nFOO};", "t.h", "line 3: 'FOO'"),
        ("int k[3] = {1,,2};", "t.h", "empty"),
        ("float k[] = {(f}oat)(1/9)};", "t.h", "line 1: a value of k is not a number"),
        ("int k[] = {()};", "t.h", "line 1: a value of k is not a number"),
        ("int8_t k[] = {200};", "t.h", "does not fit int8"),
        ("int8_t k[] = {0x100};", "t.h", "does not fit int8"),
        ("int8_t k[] = {0xFF};", "t.h:uint8", "does not fit uint8"),
        ("float k[] = {1/9};", "t.h", "C rounds 1/9"),
        ("data_t k[] = {0xFF};", "t.h", ":int8"),
        ("int k[H][W] = {1, 2};", "t.h", ":3x3"),
        ("int a[1] = {1}; int b[2][1] = {2, 3};", "t.h", r"a \[1\], b \[2\]\[1\]"),
        ("#if A\nint a[] = {1};\n#else\nint a[] = {2};\n#endif", "t.h", "lines 2 and 4"),
        ("int a[] = {10};", "t.h:hex", "does not apply"),
        ("07 0f", "t.hex", ":int8"),
        ("07\n1ff", "t.hex:int8", "line 2: '1ff' is not a hex value of type int8"),
        ("07\nxx\n", "t.hex:int8", "line 2.*\nA simulator writes x or z"),
        ("07\n0f\n2", "t.hex:int8", "file is complete"),
        ("00000001\n00000010\n", "t.mem:int8", ":binary"),
        ("@0 1 @2 3", "t.mem:int8", "address @1 has no value"),
        ("1 2 @1 3", "t.mem:int8", "@1 has two values"),
        (COE.format(16, "01;"), "t.coe", ":int8"),
        (COE.format(16, "01,\n0g;"), "t.coe:int8", "line 5"),
        (COE.format(16, "01;"), "t.coe:binary:int8", "hex, not binary"),
        (COE.format(10, "1,2,"), "t.coe", "file is complete"),
        (COE.format(10, "1;\n2;"), "t.coe", "line 5 has values after"),
        ("radix=10;\ncoefdata=1,2,1; 2,4,2; 1,2,1;", "t.coe", "line 2 has values after"),
        ("radix=16;\ncoefdata=01; ff;", "t.coe:int8", "line 2 has values after"),
        ("radix=10;\ncoefdata=1;\ncoefdata=2;", "t.coe", "line 3 has values after"),
        ("radix=10;\nradix=16;\ncoefdata=1;", "t.coe", "both 10 and 16"),
        (COE.format(10, "1;"), "t.coe:header", "does not apply"),
        (TWO_TYPES, "t.h", "T is defined as int16 and int8"),
        (TWO_TYPES, "t.h:int32", "T is defined as int16 and int8"),
        ("#if A\n#define T float\n#else\n#define T fixed\n#endif\nT k[] = {1};", "t.h", "T is defined as"),
        (TWO_SIZES, "t.h", "N is defined as both 2 and 3"),
        ("int k[] = {1,\n(char)200};", "t.h", r"line 2: convcli cannot compute the cast \(char\)"),
        ("float k[] = {(int)(1.0/9)};", "t.h", "the cast"),
        ("int k[] = {(int8_t)300.5};", "t.h", "the cast"),
        ("float k[] = {(float)(1/9)};", "t.h", "C rounds 1/9"),
        ("float k[] = {(0x10)/(3)};", "t.h", "C rounds 16/3"),
        ("a,b\n01,ff\n03,04", "t.csv:hex:int8", "line 1 may be a header.*\n.*:no-header"),
        ("0,1\n1f,ff", "t.csv:hex:int8", "may be a header"),
        (",a,b\n0,01,ff", "t.csv:hex:int8:header", "row labels"),
        (MIF.format("HEX", "[0..3] : FF;"), "t.mif", ":int8 or :uint8"),
        (MIF.format("HEX", "[0..3] : FF;"), "t.mif:int16", "8 bits"),
        (MIF.format("HEX", "[0..2] : 1;"), "t.mif", "values for 3 addresses"),
        (MIF.format("HEX", "[0..4] : 1;"), "t.mif", "line 8.*DEPTH = 4"),
        (MIF.format("DEC", "[0..3] : 256;"), "t.mif", "does not fit"),
        (MIF.format("HEX", "[0..3] : 1;")[:-5], "t.mif", "file is complete"),
    ],
)
def test_what_is_wrong_or_unsaid_is_named(cli, content, argument, words):
    with pytest.raises(ConvError, match=words):
        read(content, argument)


@pytest.mark.parametrize("bits", range(2, 65))
def test_twos_complement_of_every_width(cli, bits):
    values = [-(2 ** (bits - 1)), -1, 0, 1, 2 ** (bits - 1) - 1]
    unsigned = [value % 2**bits for value in values]
    assert read("".join(f"{word:x}\n" for word in unsigned), f"t.mem:hex:int{bits}").tolist() == values
    assert read("".join(f"{word:b}\n" for word in unsigned), f"t.mem:binary:uint{bits}").tolist() == unsigned


def test_a_declared_type_goes_before_the_results(cli):
    assert read("ff\n", "t.hex", dump_type=WordType.named("int32")).tolist() == [255]
    assert read("ff\n", "t.hex:int8", dump_type=WordType.named("int32")).tolist() == [-1]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    "source",
    [
        "int16_t k[2][2][3] = {{{1}, {2, 3}}, {4, 5, 6, 7}};",
        "int16_t k[] = {(int8_t)0xF0, (signed char)200, 1, (uint8_t)-1, (int8_t)(0x80), (uint8_t)(int8_t)0377};",
        "float k[] = {(int)1.5, (int)-2.9f, (float)1/9, 1/(float)9, (float)(1.0/3), (double)010, 1e-3/2};",
        "typedef unsigned char u;\ndouble k[] = {(float)0.1, (u)257, (float)16777217};",
        "short unsigned int k[] = {0xFFFF, 1};",
        "int16_t k[3][2] = {1, 2, {3}, {}};",
        "#define N 0x3u\nint8_t k[2 * N - 1] = {(int8_t)0xFE, -0x10, 017, /* , */ 0b101, (-3)};",
        "unsigned long long k[] = {0xFFFFFFFFFFFFFFFFull, 18446744073709551614U, 0};",
        "double k[][2] = {1e-05, -0.0, 1.0 / 3, .5F, 0x10, 1e+010};",
    ],
)
def test_we_read_what_a_compiler_reads(cli, source):
    array = read(source, "k.h")
    main = "int main(void) { fwrite(k, sizeof k, 1, stdout); }"
    Path("main.c").write_text(f"#include <stdint.h>\n#include <stdio.h>\n{source}\n{main}\n")
    subprocess.run(["cc", "-w", "main.c", "-o", "main"], check=True)
    assert array.tobytes() == subprocess.run(["./main"], capture_output=True).stdout


SAMPLES = [
    "#define N 2\nint8_t k[N][2] = {{0xFF, 1}, {2}};",
    COE.format(16, "01, fe;"),
    COE.format(10, "1, -2;"),
    MIF.format("HEX", "[0..3] : 0;\n1 : 7 7f;"),
    MIF.format("DEC", "[0..3] : 0;\n1 : -7;"),
    "// shape (2,), axes w, last axis fastest, type int8\n@0 ff\n01\n",
]


@settings(max_examples=1500)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.integers(0, 130), st.integers(0, 4), st.text("019afx-_@{}[],;:=/*. \n", max_size=2)), max_size=3
    ),
    st.sampled_from([[], ["int8"], ["hex", "uint8"], ["2"]]),
)
def test_a_damaged_file_gives_an_array_or_our_error(content, edits, words):
    for start, length, inserted in edits:
        content = content[:start] + inserted + content[start + length :]
    try:
        assert text.parse(content, modifiers=Modifiers.parse(words)).array.size
    except ConvError as error:
        assert error.message
