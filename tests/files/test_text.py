import io
import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from convcli import ConvError, limits
from convcli.files import text
from tests.cases import randoms

MATRIX = [[-1, 0.5, 2], [3, -0.25, 1]]
SPELLINGS = {
    "plain.csv": "-1,0.5,2\n3,-0.25,1",
    "margins.csv": ",,,,\r\n,-1,0.5,2,\r\n\r\n,3,-0.25,1,\r\n,,,,\r\n",
    "old-mac.csv": "-1,0.5,2\r3,-0.25,1\r",
    "quoted.csv": '"-1","0.5","2"\n"3","-0.25","1"\n',
    "quoted-commas.csv": '-1,"0,5",2\n3,"-0,25",1\n',
    "european.csv": "sep=;\nKern 1;;\n-1;0,5;2\n3;-0,25;1\n",
    "semicolons.csv": "a;b;c\n-1;0.5;2\n3;-0.25;1\n",
    "tabs.tsv": "-1\t0,5\t2\n3\t-0,25\t1\n",
    "spaces.txt": "Edge kernel, 2 x 3\n  -1  0,5  2\n   3 -0,25 1\n",
    "titled.csv": "Kernel [v2] (2024), draft\nExported,2024-01-05\n\nleft,middle,right\n-1,0.5,2\n3,-0.25,1\n",
    "pandas.csv": ",0,1,2\n0,-1.0,0.5,2.0\n1,3.0,-0.25,1.0\n",
    "pandas-named.csv": ",a,b,c\nx,-1,0.5,2\ny,3,-0.25,1\n",
    "pandas-no-index.csv": "0,1,2\n-1.0,0.5,2.0\n3.0,-0.25,1.0\n",
    "pandas-printed.txt": "   0     1  2\n0 -1  0.50  2\n1  3 -0.25  1\n",
    "pandas-filtered.txt": "    a     b  c\nid\n10 -1  0.50  2\n30  3 -0.25  1\n\n[2 rows x 3 columns]",
    "pandas-labelled.txt": "   0     1  2\nx -1  0.50  2\ny  3 -0.25  1\n",
    "pandas-twice.csv": ",Unnamed: 0,a,b,c\n0,0,-1,0.5,2\n1,1,3,-0.25,1\n",
    "r.txt": '"V1" "V2" "V3"\n"1" -1 0.5 2\n"2" 3 -0.25 1\n',
    "fortran.txt": "-1.0D+00 5.0D-01 2\n3 -0.25 1",
    "flat.c": "float k[2][3] = {-1, 0.5, 2, 3, -0.25, 1};",
    "savetxt.txt": "# made by savetxt, 1 of 2\n-1.0e+00 5.0e-01 2.0e+00\n3.0e+00 -2.5e-01 1.0e+00 # last\n",
    "markdown.md": "| a | b | c |\n|---|---|---|\n| -1 | ½ | 2 |\n| 3 | −¼ | 1 |\n",
    "web.txt": "\u20131,\u00a01\u20442,\u00a02\n3, \u22121 / 4, 1\u200b",
    "one-line.txt": "-1,0.5,2; 3,-0.25,1\n",
    "row-ends.txt": "-1, 0.5, 2;\n3, -0.25, 1;\n",
    "matlab.m": "% edges\nk = [-1 0.5 2\n     3 -0.25 1];\n",
    "repr.txt": "array([[-1.  ,  0.5 ,  2.  ],\n       [ 3.  , -0.25,  1.  ]],\n      dtype=float32)",
    "torch.txt": "Parameter containing:\ntensor([[-1., .5, 2.],\n  [3., -.25, 1.]], requires_grad=True)",
    "python.py": "kernel = np.array([[-4, 2, 8], [12, -1, 4]], dtype=np.float32) / 4",
    "scalars.txt": "[(np.int64(-1), np.float64(0.5), 2), (3, -0.25, 1)]",
    "factor.txt": "1/4 * [[-4, 2, 8], [12, -1, 4]]",
    "fenced.md": "```python\n[[-1, 0.5, 2], [3, -0.25, 1]]\n```\n",
    "rows.txt": "[-1 0.5 2]\n[3 -0.25 1]\n",
    "code.c": "/* edges */ float k[2][3] = {\n  {-1.0f, 0.5f, 2.0f}, // top\n  {3.0f, -0.25f, 1.0f},\n};",
    "indented.json": json.dumps(MATRIX, indent=2),
    "object.json": json.dumps({"name": "edges [2]", "kernel": MATRIX}),
    "magick.txt": "3x2+1+0:\n -1 0.5\n 2 3 -0.25 1",
    "vips.mat": "3 2 4\n-4,2,8\n12,-1,4\n",
    "vips.txt": "3 2 4 0\n-4 2 8\n12 -1 4\n",
}


def read(content, name="m.txt", encoding="utf-8"):
    return text.read(io.BytesIO(content.encode(encoding)), Path(name).suffix).array


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert read(SPELLINGS[name], name).tolist() == MATRIX


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac-roman"])
def test_encodings(encoding):
    assert read("Größe é\r\n-1,0.5,2\r\n3,-0.25,1\r\n", encoding=encoding).tolist() == MATRIX


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
        ("2 2\n3 4\n5 6", [[2, 2], [3, 4], [5, 6]]),
        ("a,b\n0,5\n1,6", [[0, 5], [1, 6]]),
        ("1.234,5;2\n1.000;0,5", [[1234.5, 2], [1000, 0.5]]),
        ('"1,234.5",2\n"1,000",0.5', [[1234.5, 2], [1000, 0.5]]),
        ("a,b,c\n0,1,2\n1,2,3", [[0, 1, 2], [1, 2, 3]]),
        ("My title\n0 1\n5.0 6.0", [[5, 6]]),
        ("0,1\n5,6", [[0, 1], [5, 6]]),
        ("007,-05\n010,020", [[7, -5], [10, 20]]),
        ("9007199254740993,0.0", [[9007199254740993, 0]]),
        ("9007199254740993\n1e3", [[9007199254740993], [1000]]),
        ("18446744073709551615,1", [[18446744073709551615, 1]]),
        ("Table 1\n1 2\n3 4", [[1, 2], [3, 4]]),
        ("0,05\n1\n-0,5", [[0.05], [1], [-0.5]]),
        ("0\n0.5\n1", [[0], [0.5], [1]]),
        ("0.0\n1.5", [[0], [1.5]]),
        ("weight\n0\n1.5", [[0], [1.5]]),
        ("x,y\n0,1\n0.5,2", [[0, 1], [0.5, 2]]),
        ("weight\n1\n2", [[1], [2]]),
        (",0\n0,7\n1,8", [[7], [8]]),
        ("9007199254740993,1", [[9007199254740993, 1]]),
        ("[[True, False]]", [[1, 0]]),
        (json.dumps([1, 2, 3], indent=1), [[1, 2, 3]]),
    ],
)
def test_lookalikes(content, expected):
    assert read(content).tolist() == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,2,3\n4,5", "line 2 has 2 values, but line 1 has 3"),
        ("[[1,2,3],[4,5]]", "row 2 has 2 values"),
        ("title\n1,,3\n4,5,6", "line 2, value 2: the cell is empty"),
        ("1,2,\n4,5,6", "line 1, value 3: the cell is empty"),
        ("1\t2\n\t4", "line 2, value 1: the cell is empty"),
        ("1,2,x\n4,5,6", "line 1, value 3: 'x' is not a number"),
        ("1O,2\n3,4", "line 1, value 1"),
        ("#N/A,#DIV/0!\n1,2", "line 1"),
        ("1,2\n3,4\nTotal,6", "line 3"),
        ("1,2\n3,4\nSource: the web", "line 3"),
        ("[[1 2]\n [-- 4]]", "line 2, value 1: '--' is a masked cell"),
        ("3x1: 1,nan,1", "masked"),
        ("3x1: 1,-,1", "masked"),
        ("3x3: 1,2", "needs 9 values"),
        ("2x1+1+0: 1,2", "origin"),
        (str(np.zeros((99, 99))), "not printed"),
        ("[[1,2],[3,4]", "brackets"),
        ("[[1,2],[3,4]].T", "outside"),
        ("[[[[[[1]]]]]]", "levels of brackets"),
        ("07 0f 2f", "'0f' is not a number\n.*:hex"),
        ("07\n10\n21", "line 1: '07' has a leading zero.*\n.*:hex"),
        ("01,02\n03,04", "leading zero"),
        ("My own data\n0 1 2\n1 2 3", "pandas"),
        ("a,b\n1,2\n3,4,5\n6,7", "line 3 has 3 values"),
        ("0101 1110", ":binary"),
        ("1e 2d 3f", ":hex"),
        ("0d0 1d2", ":hex"),
        ("0e1 123", ":hex"),
        ("ff\n12\n34", "line 1 may be a header or hex words"),
        ("0,1,2\n5,6,7\n8,1,3", "line 1 may be .*pandas.*\n.*:header.*:no-header"),
        ("My data\n0 1 2\n1 2 3", "line 2 may be .*pandas"),
        ("9007199254740993,0.5", "no type can hold"),
        ("18446744073709551615,-1", "no type can hold"),
        ("[" * 10**5, "brackets|not a number"),
        ('"1,234","2,500"\n3,4', "may be 1234 or 1.234"),
        ("0,1\n0.5,0.25", "pandas"),
        ("0,1,2\n9,4.5,5\n7,8.5,2\n", "line 1 may be .*pandas"),
        ("0;1\n9;4,5\n7;8,5\n", "line 1 may be .*pandas"),
        ("0\n1.5\n2.5\n1e-05\n", "line 1 may be .*pandas"),
        ("0,1,2\n-1.0,0.5,2\n3.0,-0.25,1\n", "pandas"),
        ("a,b,c\n1,2,\n3,4,", "line 2, value 3: the cell is empty"),
        ("name,2020,2021\nx,1,2\ny,3,4", "line 1"),
        ("1+2j,3+4j\n1,2", "line 1"),
        ('1\n""\n3', "line 2: the cell is empty"),
        ('{"kernel": [[1]], "divisor": 9}', "divisor"),
        ("[[1],[\x0c]]", "brackets are empty"),
        ("1_000,2", "not a number"),
        ("1/0", "not a number"),
        ("1e999", "too large"),
        ("99999999999999999999,1", "too large"),
        ("just words", "not a number"),
        ("\n\n", "no numbers"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_not_supported_names_the_line_and_the_cause(content, words):
    with pytest.raises(ConvError, match=words):
        read(content)


@pytest.mark.parametrize(
    ("content", "notes"),
    [
        ("1,2\n3,4", []),
        ("Edge kernel\n\n1,2,3\n3,4,5", ["line 1 was skipped as a title: Edge kernel"]),
        ("Edge kernel\n[[1,2],[3,4]]", ["line 1 was skipped as a title: Edge kernel"]),
        ("Edge kernel\n2x1: 1,2", ["line 1 was skipped as a title: Edge kernel"]),
        ("word " * 30 + "\n1,2", ["line 1 was skipped as a title: " + "word " * 7 + "wo..."]),
        (",a,b\n0,1,2", ["line 1 was skipped as a header: ,a,b", "the first column was skipped as row labels"]),
        ("0,1\n2.0,3.0", ["line 1 was skipped as a header: 0,1"]),
    ],
)
def test_whatever_is_skipped_is_noted(content, notes):
    assert list(text.parse(content).notes) == notes


def test_typed_commas_are_never_decimal():
    assert text.parse("1,5;2,5", typed=True).array.tolist() == [[1, 5], [2, 5]]
    assert read("1,5;2,5;3", "row.csv").tolist() == [[1.5, 2.5, 3]]
    with pytest.raises(ConvError, match=":decimal-comma"):
        read("1,5;2,5", "row.csv")


@given(
    randoms,
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from([str, repr]),
    st.sampled_from(["i8", "f4", "f8"]),
)
def test_whatever_numpy_prints(random, shape, printer, dtype):
    shape[-1] = shape[-1] ** 2 + 1
    array = (random.integers(-9999, 9999, shape) / 4).astype(dtype)
    with np.printoptions(threshold=10**6):
        content = printer(array)
    try:
        assert_array_equal(read(content), np.atleast_2d(array), strict=False)
    except ConvError as error:
        assert array.ndim == 1 and "NumPy printed on several lines" in error.message


@given(
    randoms,
    st.sampled_from(",;\t| "),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.booleans(),
    st.sampled_from(["", "My data\n", "Report 7 of 2024\n\n"]),
)
def test_whatever_a_spreadsheet_saves(random, separator, line_end, decimal_comma, title):
    array = random.integers(-999, 999, random.integers(2, 6, 2)) / 4
    cell = (lambda value: f"{value:g}".replace(".", ",")) if decimal_comma and separator != "," else "{:g}".format
    assert_array_equal(read(title + line_end.join(separator.join(map(cell, row)) for row in array), "m.csv"), array)


PIECES = [
    *"0123456789-+.,;:[](){}/\n\t \"'xe#%|=*",
    "nan",
    "inf",
    "...",
    "array(",
    "3x1:",
    "dtype=",
    "a",
    "\u2212",
    "\r",
    "1,2",
    "[1 2]",
]


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=12),
    st.booleans(),
    st.sampled_from(["", ".csv", ".mat"]),
)
def test_any_text_gives_a_matrix_or_our_error(content, typed, suffix):
    try:
        array = text.parse(content, typed, suffix).array
    except ConvError as error:
        assert error.message
    else:
        assert array.size and 2 <= array.ndim <= 5 and array.dtype in (np.int64, np.uint64, np.float64)


def test_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 2**20)
    with pytest.raises(ConvError, match="at most 1.0 MB"):
        read("1,2\n" * 2**19)


def test_an_empty_cell_is_not_a_vips_header():
    with pytest.raises(ConvError, match="line 1, value 2: the cell is empty"):
        read("0,,1\n1,2", "k.mat")


@pytest.mark.parametrize("keys", list(permutations(["scale", "offset", "bias"], 2)))
def test_the_first_ignored_json_key_is_named(keys):
    content = json.dumps({"kernel": [1, 2], **dict.fromkeys(keys, 2)})
    with pytest.raises(ConvError, match=f"cannot apply the key '{keys[0]}'"):
        read(content, "k.json")


def test_a_vips_offset_is_the_bias(cli):
    Path("k.mat").write_text("2 1 2 128\n-2 2\n")
    assert cli.array("conv 10,30 --kernel k.mat").tolist() == [[148]]
