import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from convcli.layers import sliding
from tests import reference
from tests.cases import layouts, network_of, our_settings, randoms, tiny_tiles, windows


@given(windows(), layouts, randoms, st.booleans())
def test_im2col_matches_the_loops_and_col2im_is_its_adjoint(case, layout, random, tiny):
    lengths, size, window = case
    x = random.integers(-99, 99, (2, 3, *lengths))
    network = network_of("pool", x, layout, size=size, mode="avg", count_pad=True, **our_settings(window))
    (layer,) = network.layers
    with tiny_tiles(tiny):
        col = sliding.unfold(sliding.in_own_type(sliding.padded_input(layer, network.x)))
        other = random.integers(-99, 99, col.shape)
        folded = sliding.fold(other, layer)
    assert_array_equal(col, reference.im2col(x, size, **window), strict=True)
    assert (col * other).sum() == (x * folded).sum()


def test_a_pad_value_outside_the_inputs_type_widens_col(cli):
    np.save("x.npy", np.uint8([[255]]))
    assert cli.array("im2col x.npy --size 1,2 --pad 0,0,1,0 --pad-value -1").tolist() == [[-1, 255]]
