"""A column by its name, and blank lines in a single column."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from convcli import ConvError, loading
from convcli.files import text
from convcli.files.modifiers import Modifiers

WEATHER = 'date,temp,note\n2026-03-01,1.5,dry\n2026-03-02,,"rain, light"\n2026-03-03,-4,\n'
# In each of these, the column temp holds 1.5, a missing sample and -4.
TABLES = {
    "plain": WEATHER,
    "windows": WEATHER.replace("\n", "\r\n") + ",,\r\n\r\n",
    "title": "Weather, March\n\n" + WEATHER,
    "padded title": "temp,,\n,,\n" + WEATHER,
    "metadata": "Station,Bonn\nLatitude,50.7\nday,temp\n1,1.5\n2,NA\n3,-4\n",
    "title with the name": "temp log\nt temp\n1 1.5\n2 nan\n3 -4\n",
    "units": "t,temp\ns,°C\n1,1.5\n2,#N/A\n3,-4\n",
    "semicolons": "sep=;\nTag;Temp (°C);Notiz\n01.03.2026;1,5;a, b\n02.03.2026;;c, d\n03.03.2026;-4;e, f\n",
    "tabs": "site\ttemp [C]\tmax wind\nStation 7\t1,5\t3\nStation 8\t\t4\nStation 9\t−4\t5\n",
    "line breaks": 'note,"temp\n(°C)"\n"one\n\ntwo, ""2""",1.5\n"three\n",null\nfour,-4\n',
    "signs": "id,rain %,note,temp\n#1,5 %,see #3 /* [a],1.5\n#2,6 %,k[] = {1}; // b,-\n#3,7 %,“c，d */ (e),-4\n",
    "times": "time,temp\n12:30,1.5\n12:45,\n13:00,-4\n",
    "comments": "# logger 2\nt,temp\n1,1.5\n# restarted\n2,\n3,-4\n# end\n",
    "savetxt": "# t temp\n1.0 1.5\n2.0 nan\n3.0 -4.0\n",
    "savetxt commas": "# temp,t\n1.5,1\nnan,2\n-4,3\n",
    "spaces": "t temp (°C) hum\n1 1.5 80\n2 NA 75\n3 -4 60\n",
    "padded numbers": "t temp hum\n   1.0   1.5  80.0\n   2.0   nan  75.0\n   3.0  -4.0  60.0\n",
    "two spaces": "timestamp  temp  hum\n1  1.5  80\n2  nan  75\n3  -4  60\n",
    "aligned": "site       temp (°C)  hum  note\nStation 7  1.5        80   dry\n"
    "Station 8             75   light rain\nStation 9  -4         60\n",
    "right-aligned": "Weather\n  max wind   temp   hum\n  --------   ----   ---\n         3    1.5    80\n"
    "         4           75\n         5     -4    60\n",
    "pandas": ",temp,note\n0,1.5,a\n1,,b\n2,-4.0,c\n",
    "pandas printed": "            temp  max wind\ndate                      \n2026-03-01   1.5         3\n"
    "2026-03-02   NaN         4\n2026-03-03  -4.0         5\n",
    "r": '"temp" "note"\n"1" 1.5 "light rain"\n"2" NA "dry"\n"3" -4 "dry"\n',
    "markdown": "| day | temp |\n|---|--:|\n| Mon | 1.5 |\n| Tue | |\n| Wed | -4 |\n",
    "fenced": f"```csv\n{WEATHER}```\n",
    "rows end with a comma": "t,temp\n1,1.5,\n2,,\n3,-4,\n",
    "header ends with a comma": "t,temp,\n1,1.5\n2,\n3,-4\n",
    "alone": "Weather\ntemp (°C)\n1,5\nNA\n-4\n",
    "double-spaced": "t,temp\n\n1,1.5\n\n2,\n\n3,-4\n\n",
}


def read(content, argument="t.csv", encoding="utf-8"):
    Path(argument.split(":")[0]).write_bytes(content.encode(encoding))
    return loading.read(argument)


def column(values):
    return np.array(values)[:, None]


@pytest.mark.parametrize("form", TABLES)
def test_a_column_of_tables_as_people_save_them(cli, form):
    assert_array_equal(read(TABLES[form], "t.csv:temp").array, column([1.5, nan, -4]), strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_name_in_any_encoding(cli, encoding):
    assert read("Höhe (°),Höhe (m)\n1,2\n", "t.csv:Höhe (°)", encoding).array.tolist() == [[1]]


@pytest.mark.parametrize(
    ("content", "modifiers", "expected"),
    [
        ("t,raw\n1,5\n2,6", "raw", [[5], [6]]),
        ("t raw\n1 5\n2 6", "raw:int8:2", [5, 6]),
        ("Log\nraw\n5\n6", "raw", [[5], [6]]),
        ("country,2020,2021\nPeru,5,7\nChad,6,8", "2020", [[5], [6]]),
        (",2020,2021\nPeru,5,7\nChad,6,8", "1x2:2021", [[7, 8]]),
        ("2020,2021\n5,7\n6,8", "header:2021", [[7], [8]]),
        ("t,ratio a:b,ratio a\n1,5,7\n2,6,8", "ratio a:b:2", [5, 6]),
        ("t,ch:1\n1,5\n2,6", "ch:1", [[5], [6]]),
        ("temp,temp\n5,7\n6,8", "temp#2", [[7], [8]]),
        ("Temp,temp\n5,7\n6,8", "temp", [[7], [8]]),
        ("t,adc\n1,ff\n2,10\n3,7f", "adc:hex:int8", [-1, 16, 127]),
        ("a;b\n1.234;0,5\n987;1", "a", [[1234], [987]]),
        ("a;b\n1.234;2\n0.5;1", "a", [[1.234], [0.5]]),
        ('a,b\n"1,234.5",x\n2,y', "a", [[1234.5], [2]]),
        ("a\tb\n1,234\tx\n2\ty", "a:decimal-comma", [[1.234], [2]]),
        ("a,b\n9007199254740993,0.5", "a", [[9007199254740993]]),
        ("t,a\n1,5\n\n2,6", "a:2", [5, 6]),
        # A value or a title that looks like a modifier is no name.
        ("1,2\n3,4", "4", [1, 2, 3, 4]),
        (",0,1\nx,4,2\ny,3,4", "4", [4, 2, 3, 4]),
        ("# int8\n1,2\n3,4", "int8", [[1, 2], [3, 4]]),
        ("# hex\n10\n20", "hex:int8", [16, 32]),
        ("# weights, int8\n1,2\n3,4", "int8", [[1, 2], [3, 4]]),
        ("ff,4\n10,20", "hex:int8:4", [-1, 4, 16, 32]),
        ("Sobel 2x3 kernel\n1 0 -1\n2 0 -2", "2x3", [[1, 0, -1], [2, 0, -2]]),
    ],
)
def test_names_among_other_modifiers(cli, content, modifiers, expected):
    assert read(content, f"t.csv:{modifiers}").array.tolist() == expected


@pytest.mark.parametrize(
    ("content", "modifiers", "words"),
    [
        (WEATHER, ":tmp", "did you mean temp.*\nThe columns are: date, temp, note."),
        (TABLES["aligned"], ":x", r"site, temp \(°C\), hum, note"),
        (TABLES["metadata"], ":x", "day, temp"),
        (WEATHER, "", "FILE:NAME, like FILE:temp"),
        (TABLES["aligned"], "", "FILE:NAME"),
        ("day,temp,note\n1,1.5,dry\n2,2.5,\n3,4,\n", "", "FILE:NAME"),
        (WEATHER, ":note", "line 2, value 3: 'dry' is not a number"),
        (WEATHER, ":temp:no-header", "contradict"),
        (WEATHER, ":temp:int8", "does not fit"),
        ("1,2\n3,4", ":temp", "no header"),
        ("temp,temp\n1,2", ":temp", "temp#1, temp#2"),
        ("temp (C),temp (F)\n1,2", ":temp", "2 columns"),
        ("t,temp\n1,\n2,NA", ":temp", "no numbers"),
        ("t,temp\n1,5\n2,6,5\n3,7", ":temp", "line 3 has 3 cells"),
        ("t,temp,hum\n1,5,80\n2,75\n3,7,60", ":temp", "line 3 has 2 cells"),
        ("t,temp\n1,5\n2,6\nTotal,11", ":temp", "line 4 starts with 'Total'"),
        ("id,temp\na,5\n# b,6\nc,7", ":temp", "line 3 may be a comment or a row"),
        ("t,temp\n,-\n1,5\n2,6", ":temp", "line 2 may be a row of units"),
        ('t,temp,note\n1,5,"\n2,6,"\n3,7,x', ":temp", "line 2 has a quotation mark"),
        ('t,temp,note\n1,5,x\n2,6,"wet\n3,7,x', ":temp", "line 3 has a quotation mark"),
        ("t,temp\n1,5\n2,6\nt,temp\n3,7", ":temp", "line 4, value 2"),
        ("t,temp\n1,about 5\n2,6\n3,7", ":temp", "line 2, value 2"),
        ('t,temp\n1,"1,234"\n2,5', ":temp", "may be 1234 or 1.234"),
        ("t,adc\n1,ff\n2,\n3,10", ":adc:hex:int8", "line 3"),
    ],
)
def test_what_is_wrong_with_a_column_is_named(cli, content, modifiers, words):
    with pytest.raises(ConvError, match=words):
        read(content, f"t.csv{modifiers}")


def test_a_first_row_without_numbers_is_not_always_units(cli):
    content = "day,temp,note\nMon,,dry\n" + "Tue,5,\n" * 9
    assert_array_equal(read(content, "t.csv:temp").array, column([nan] + [5] * 9))


def test_missing_samples_are_counted(cli):
    assert read(WEATHER, "t.csv:temp").notes == ("1 missing sample was read as nan, starting at line 3",)


@given(
    st.lists(st.tuples(st.text('ab ,;|"\n#%{[(', max_size=6), st.none() | st.integers(-99, 99)), max_size=9),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes(rows, separator):
    rows = [("first", 1), *rows]
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("t", "note", "y"), *((t, *row) for t, row in enumerate(rows))])
    array = text.read(io.BytesIO(file.getvalue().encode()), ".csv", Modifiers(name="y")).array
    assert_array_equal(array, column([nan if value is None else value for _, value in rows]))


@pytest.mark.parametrize(("row", "point"), [("{},{},a b\n", "."), ("{};{};a b\n", ","), ("{:<7}{:>9}  a b\n", ".")])
def test_a_long_column(cli, random, row, point):
    x = random.integers(-9999, 9999, 30_000) / 8
    x[20_000] = nan
    cells = [str(value).replace(".", point).replace("nan", "") for value in x]
    content = row.format("t", "y").replace("a b", "note") + "".join(row.format(*pair) for pair in enumerate(cells))
    assert_array_equal(read(content, "t.csv:y").array, column(x))


def test_outputs_are_named_after_their_columns(cli):
    Path("t.csv").write_text("t,raw,m/s\n1,5,7\n2,6,8\n")
    cli.ok("conv t.csv:raw t.csv:m/s -k 2 -o out/")
    assert np.loadtxt("out/t.raw.csv").tolist() == [10, 12]
    assert np.loadtxt("out/t.m_s.csv").tolist() == [14, 16]


def test_a_column_of_standard_input(cli):
    assert cli.process("show -:raw -o - --format csv", b"t,raw\nMon,5\nTue,6\n").stdout == b"5\n6\n"


@pytest.mark.parametrize(
    ("content", "modifiers", "line"),
    [
        ("1\n\n3\n4", "", 2),
        ("1\n2\n\n4\n5\n\n", "", 3),
        ("Signal\n\n1\r\n \r\n3\r\n", "", 4),
        ("1\n\n\n4", "", 2),
        ("1,\n,\n3,", "", 2),
        ("1\n---\n3", "", 2),
        ('1\n""\n3\n""\n5', "", 2),
        ("1\n2\n\n3\n4\n\n5\n\n6\n7", "", 8),
        ("1\n\n2\n\n3\n4\n5", "", 2),
        ("1\n\n2\n\n\n\n4\n\n5", "", 4),
        ("# a comment\n1\n# another\n2\n\n3", "", 5),
        ("01\nff\n\n10\n", ":hex:int8", 3),
        ("y\n1\n\n3", ":y", 3),
        ('y\n1\n""\n3', ":y", 3),
        ("t,y\n1,5\n\n3,7", ":y", 3),
        ("t,y\n1,5\n,\n3,7", ":y", 3),
        pytest.param("12345\n" * 60_000 + "\n1\n", "", 60_001, id="large"),
        pytest.param("12345\n" * 60_000 + '""\n1\n', "", 60_001, id="large-quoted"),
    ],
)
def test_a_blank_line_may_be_a_missing_sample(cli, content, modifiers, line):
    with pytest.raises(ConvError, match=rf"line {line}\b.*\nWrite nan"):
        read(content, f"t.csv{modifiers}")


@pytest.mark.parametrize(
    ("content", "argument", "count"),
    [
        ("\n\nSignal\n\n1\n2\n3\n\n\n", "t.csv", 3),
        ('Signal\n""\ny\n1\n2\n', "t.csv", 2),
        ("1\n\n2\n\n3\n", "t.csv", 3),
        ("1\n2\n\n3\n4\n\n5\n", "t.csv", 5),
        ("1\n\n2\n\n\n3\n\n4\n\n\n5\n\n6\n", "t.csv", 6),
        ("1\n# a comment\n2\n3\n", "t.csv", 3),
        ("# shape (3,)\n1\n\n2\n3\n", "t.csv", 3),
        ("1\n\n2\n3\n", "t.csv:3x1", 3),
        ("1,2\n\n3,4\n5,6\n", "t.csv", 6),
        ("01\n\n02\n03\n", "t.hex:int8", 3),
        pytest.param("".join(f"{value}\n\n" for value in range(1, 60_001)), "t.csv", 60_000, id="large"),
    ],
)
def test_harmless_blank_lines_are_skipped(cli, content, argument, count):
    assert read(content, argument).array.ravel().tolist() == list(range(1, count + 1))


@pytest.mark.parametrize("first", ["about 0.018", "About 18", "0.018 approx", "y\napprox 0.018", "drift 0.018"])
def test_a_sample_with_a_remark_is_not_a_title(cli, first):
    with pytest.raises(ConvError, match="may be a title or the first sample"):
        read(f"{first}\n0\n2.5\n")
    assert read(f"{first}\n0\n2.5\n", "t.csv:header").array.tolist() == [[0], [2.5]]


@pytest.mark.parametrize("title", ["Channel 2", "PM2.5", "max temp", "sigma = 1.5", "Gain 1.5\n", "Gain 1.5\ny"])
@pytest.mark.parametrize("modifiers", ["", ":2x1"])
def test_a_title_above_a_column(cli, title, modifiers):
    assert read(f"{title}\n1.5\n2.5\n", f"t.csv{modifiers}").array.tolist() == [[1.5], [2.5]]


def test_a_header_with_spaces_costs_no_sample(cli):
    assert read("max temp\n1.5\n2.5\n", "t.csv:header").array.tolist() == [[1.5], [2.5]]
