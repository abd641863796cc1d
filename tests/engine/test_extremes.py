"""Near the ends of a float type, a result that fits comes out right."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from convcli import avg_pool2d, conv2d


@pytest.mark.parametrize(("size", "weight"), [(1e-30, 1e50), (1e30, 1e-50), (1e30, 1e-42)])
@pytest.mark.parametrize("shape", [(2, 2), (1, 1, 2, 2)])
def test_weights_beyond_float32(size, weight, shape):
    out = conv2d(np.full((3, 3), size, np.float32), np.full(shape, weight))
    assert out.dtype == np.float32
    assert_allclose(out, 4 * size * weight, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("side", [4, 300])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_sums_that_overflow_on_the_way(dtype, side, layout):
    top = np.finfo(dtype).max * dtype(0.9)
    x = np.full((side, side), top)
    x[:2], x[0, 0] = 1e-30, np.nan
    averages = avg_pool2d(x, 2, layout=layout)
    assert np.isnan(averages[0, 0])
    assert_allclose(averages[0, 1:], 1e-30, rtol=1e-6)
    assert_allclose(averages[1:], top, rtol=1e-6)
    assert_allclose(conv2d(x, [[-1, 3, -1]], layout=layout)[2:], top, rtol=1e-6)
    assert np.isinf(conv2d(x, [[1, 1]], layout=layout)[2:]).all()


def test_a_scale_beyond_float32(cli):
    np.save("x.npy", np.float32([[1e30]]))
    assert_allclose(cli.array("show x.npy --scale 1e-50"), 1e-20, rtol=1e-6)
