import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcli import ConvError, notation
from convcli.geometry import runs
from tests import reference
from tests.cases import MODES

sizes = st.integers(1, 9)


@given(sizes, st.integers(-25, 25), st.integers(1, 12), sizes, st.sampled_from(MODES))
def test_runs_agree_with_numpy_pad(length, start, count, step, mode):
    cells = range(start, start + count * step, step)
    sources = np.full(count, -1)
    for target, source in runs((cells,), length, mode):
        sources[target] = np.arange(length)[source]
    assert sources.tolist() == reference.source_cells(length, 150, mode)[np.add(cells, 150)].tolist()


@given(sizes, sizes, sizes, sizes)
def test_same_is_the_rule_of_keras(length, kernel, stride, dilation):
    upper, lower = (
        notation.window(1, stride, pad, dilation).bind((length,), (kernel,))[0] for pad in ("same", "same-lower")
    )
    total = max(0, (math.ceil(length / stride) - 1) * stride + (kernel - 1) * dilation + 1 - length)
    assert upper.outputs == lower.outputs == math.ceil(length / stride)
    assert (upper.before, upper.after) == (lower.after, lower.before) == (total // 2, total - total // 2)


@pytest.mark.parametrize("text", ["2,1", "2x1", "(2, 1)", "[2,1]", " 2 1", (2, 1), np.array([2, 1])])
def test_spellings_of_a_pair(text):
    assert notation.per_axis(text, "stride", 2) == (2, 1)


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "1,2,3", "two", 2.0, None, "9" * 30])
def test_bad_pairs(text):
    with pytest.raises(ConvError, match="stride"):
        notation.per_axis(text, "stride", 2)


@pytest.mark.parametrize(
    ("rank", "text", "sides"),
    [
        (1, "1,2", (1, 2)),
        (2, "1", (1, 1, 1, 1)),
        (2, "1,2", (1, 1, 2, 2)),
        (2, "1,2,3,4", (1, 2, 3, 4)),
        (2, "SAME_lower", "same-lower"),
        (3, "1,2,3", (1, 1, 2, 2, 3, 3)),
    ],
)
def test_paddings(rank, text, sides):
    assert notation.window(rank, pad=text).pad == sides
