"""Text that is read and written a piece at a time."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convcli import ConvError, loading
from convcli.engine.word_type import WordType
from convcli.files import text, vectors

SHAPES = [(1, 150_000), (150_000, 1), (3, 50_000), (400, 400)]
WRITERS = {"csv": vectors.write_csv, "json": vectors.write_json, "hex": vectors.write_hex, "h": vectors.write_c}


def table(array, separator=","):
    return "\n".join(separator.join(map(str, row)) for row in array.tolist())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", WRITERS)
def test_any_aspect_is_read_back_in_little_memory(cli, random, shape, ending):
    x, path = random.integers(-9999, 9999, shape), Path(f"x.{ending}")
    with path.open("wb") as file:
        WRITERS[ending](file, x, vectors.ArrayLabel("x", "hw", WordType.of(x.dtype)))
    if ending in ("csv", "json"):
        assert_array_equal(np.loadtxt(path, delimiter=",", ndmin=2) if ending == "csv" else json.load(path.open()), x)
    tracemalloc.start()
    try:
        found = loading.read(str(path)).array
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(found, x, strict=True)
    assert peak < 3 * x.nbytes + 6 * path.stat().st_size + 2**22


@pytest.mark.parametrize("shape", [(20000, 4), (2, 40000)])
@pytest.mark.parametrize(
    ("title", "separator", "point"), [("", ",", "."), ("Weights\n\n", ";", ","), ("", " ", "."), ("", "\t", ",")]
)
def test_a_large_table_is_read_like_a_small_one(random, shape, title, separator, point):
    x = random.integers(-9999, 9999, shape) / 8
    content = title + table(x, separator).replace(".", point)
    assert_array_equal(text.parse(content).array, x)
    last_line = shape[0] + title.count("\n")
    with pytest.raises(ConvError, match=f"line {last_line}, value {shape[1]}: '.*x' is not a number"):
        text.parse(content + "x")
    with pytest.raises(ConvError, match=f"line {last_line} has {shape[1] - 1} values"):
        text.parse(content.rpartition(separator)[0])


@pytest.mark.parametrize("shape", [(20000, 4), (3, 40000)])
def test_a_large_data_frame(random, shape):
    x = random.integers(-9999, 9999, shape)
    numbers = ",".join(map(str, range(shape[1])))
    indexed = np.column_stack([np.arange(len(x)), x])
    assert_array_equal(text.parse(f",{numbers}\n{table(indexed)}").array, x)
    with pytest.raises(ConvError, match="pandas"):
        text.parse(f"{numbers}\n{table(x)}")


def test_a_late_value_decides_the_type():
    start = "12345,1\n" * 50_000
    assert text.parse(f"{start}1/2,3").array[-1].tolist() == [0.5, 3]
    assert text.parse(f"{start}9007199254740993,0.0").array[-1].tolist() == [9007199254740993, 0]
    assert text.parse(f"{start}18446744073709551615,0").array[-1].tolist() == [2**64 - 1, 0]
    with pytest.raises(ConvError, match="no type can hold"):
        text.parse(f"9007199254740993,1\n{start}0.5,1")
    with pytest.raises(ConvError, match="too large"):
        text.parse(f"{start}1e999,1")


def test_large_lists(random):
    x = random.integers(-9999, 9999, (3, 100, 1, 200)) / 4
    for indent in (None, 1):
        assert_array_equal(text.parse(json.dumps(x.tolist(), indent=indent)).array, x)
    content = json.dumps(x.tolist())
    for damaged, words in [
        (content[:-9], "file is complete"),
        (content[:-4] + ", 1]]]]", "differ"),
        (content[:-4] + "x]]]]", "x' is not"),
    ]:
        with pytest.raises(ConvError, match=words):
            text.parse(damaged)
