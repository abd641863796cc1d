import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from convcli.engine.tiles import INTERLEAVED, PLANAR
from convcli.layers import unfolding
from tests import reference
from tests.cases import from_layout, layouts, our_window, randoms, tiny_tiles, to_layout, windows


@given(windows(), layouts, randoms, st.booleans())
def test_im2col_matches_the_loops_and_col2im_is_its_adjoint(case, layout, random, tiny):
    lengths, size, window = case
    x = from_layout(to_layout(random.integers(-99, 99, (2, 3, *lengths)), layout), layout)
    source = unfolding.padded(x, size, our_window(window))
    with tiny_tiles(tiny):
        col = unfolding.im2col(source)
        other = random.integers(-99, 99, col.shape)
        folded = unfolding.col2im(
            other, x.shape, source.plan, window["mode"], PLANAR if layout == "nchw" else INTERLEAVED
        )
    assert_array_equal(col, reference.im2col(x, size, **window))
    assert (col * other).sum() == (x * folded).sum()


def test_a_pad_value_outside_the_inputs_type_widens_col():
    window = our_window({"stride": 1, "dilation": 1, "pad": (0, 0, 1, 0), "mode": "zeros"}, -1)
    assert unfolding.im2col(unfolding.padded(np.full((1, 1, 1, 1), 255, np.uint8), (1, 2), window)).tolist() == [
        [-1, 255]
    ]
