import copy
import gc
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from convcli import Conv2D, Convolution, Pooling, avg_pool2d, col2im, conv2d, im2col, max_pool2d
from convcli.engine import workers
from tests import reference

X = np.ones((2, 3, 4, 4))


def test_the_books_attributes(random):
    x, w, b = random.normal(size=(2, 3, 5, 5)), random.normal(size=(4, 3, 2, 2)), random.normal(size=4)
    layer, pool = Convolution(w, b, stride=2, pad=1), Pooling(2, 2)
    assert layer.x is layer.col is layer.dW is pool.arg_max is None
    out = layer.forward(x)
    assert layer.W is w and layer.b is b and layer.x is x
    assert_array_equal(layer.col, reference.im2col(x, (2, 2), stride=(2, 2), pad=((1, 1), (1, 1))))
    assert_allclose((layer.col @ layer.col_W + b).reshape(2, 3, 3, 4).transpose(0, 3, 1, 2), out)
    assert pool.forward(x).shape == (2, 3, 4, 4)
    assert_array_equal(pool.arg_max, reference.im2col(x, (2, 2)).reshape(-1, 4).argmax(1))


def test_weights_updated_in_place_are_seen():
    w = np.ones((5, 3, 2, 2))
    b = np.zeros(5)
    layer = Convolution(w, b)
    assert (layer.forward(X.astype(np.float32)) == 12).all()
    w -= 0.5
    b += 1
    out = layer.forward(X.astype(np.float32))
    assert out.dtype == np.float64 and (out == 7).all()


def test_a_trained_layer_can_be_pickled():
    layer = forwarded(Convolution(np.ones((1, 3, 4, 4)), np.ones(1)))
    assert pickle.loads(pickle.dumps(layer)).forward(X).ravel().tolist() == [49, 49]


def test_col2im_adds_up_the_overlaps():
    assert col2im(np.ones((4, 4), np.uint8) * 200, (1, 1, 3, 3), 2, 2)[0, 0, 1].tolist() == [400, 800, 400]
    assert im2col(np.arange(6).reshape(1, 1, 2, 3), 2, 2).tolist() == [[0, 1, 3, 4], [1, 2, 4, 5]]


def test_a_step_applies_the_constraints_in_place():
    layer = Conv2D(
        1, (1, 2), kernel_regularizer="l2(0.5)", kernel_constraint="non_neg", bias_constraint="max_norm(0.1)"
    )
    layer.set_weights([np.reshape([1, 2], (1, 2, 1, 1)), [0]])
    kernel = layer.kernel
    layer.backward(np.ones_like(layer(np.reshape([1.0, 2, 3], (1, 1, 3, 1)))))
    layer.step(0.25)
    assert (layer.penalty, kernel.ravel().tolist(), layer.bias[0]) == (2.5, [0, 0.25], pytest.approx(-0.1))
    assert_array_equal(copy.deepcopy(layer).get_weights()[0], kernel)


def test_channels_first_and_input_shape():
    layer = Conv2D(
        5, 3, padding="same", data_format="channels_first", input_shape=(None, 3, None, None), use_bias=False
    )
    assert [weights.shape for weights in layer.get_weights()] == [(3, 3, 3, 5)]
    assert_allclose(layer(X), reference.conv(X, layer.kernel.transpose(3, 2, 0, 1), pad=((1, 1), (1, 1))))


def forwarded(layer):
    layer.forward(X)
    return layer


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Pooling(2, 2).backward(X), "forward pass first"),
        (lambda: Conv2D(2, 2).step(0.1), "gradients first"),
        (lambda: forwarded(Pooling(2, 2)).backward(X), r"\(2, 3, 4, 4\), but the output has shape \(2, 3, 3, 3\)"),
        (lambda: forwarded(Conv2D(3, 1, groups=3)), "3 groups do not divide the input's 4 channels"),
        (lambda: Conv2D(4, 1, groups=3), "3 groups do not divide the 4 filters"),
        (lambda: Conv2D(4, 1).set_weights([X]), "the layer needs"),
        (lambda: conv2d(X, np.ones((2, 2, 3, 5))), "the input has 3 channels"),
        (lambda: conv2d(X, np.ones((5, 3, 2, 2)), [1, 2]), "5 output channels"),
        (lambda: conv2d(X, np.ones((5, 5))), "5 high, but the input is only 4"),
        (lambda: conv2d(X + 1j, [[1]]), "complex"),
        (lambda: conv2d([[1, 2], [3]], [[1]]), "rows of different lengths"),
        (lambda: conv2d(np.ma.masked_equal(X, 1), [[1]]), "masked"),
        (lambda: conv2d(X[:0], [[1]]), "empty"),
        (lambda: conv2d(X, [[1]], pad=10**8), "limit"),
        (lambda: max_pool2d(X, layout="whc"), "layout"),
        (lambda: im2col(X[0], 2, 2), "four axes"),
        (lambda: col2im(X[0, 0], (1, 1, 4, 4), 2, 2), r"must have shape \(9, 4\)"),
    ],
)
def test_bad_input_is_a_value_error(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_arguments_are_never_changed_or_returned(random):
    x, w = random.normal(size=(2, 3, 70, 130)).astype(np.float32), np.ones((3, 3, 1, 1), np.float32)
    for array in (x, w):
        array.setflags(write=False)
    layer = Convolution(w, w[:, 0, 0, 0])
    results = [
        conv2d(x, [[1]], activation="relu"),
        max_pool2d(x, 1),
        avg_pool2d(x, 1),
        im2col(x, 1, 1),
        layer.forward(x),
        layer.backward(x),
    ]
    assert not any(np.shares_memory(x, result) for result in results)


def test_threads_may_call_at_once_and_blas_is_left_as_it_was(random):
    x, w = random.normal(size=(4, 8, 40, 40)), random.normal(size=(16, 8, 8, 3, 3))
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(6) as pool:
        before = threadpool_info()
        results = list(pool.map(lambda kernel: conv2d(x, kernel), w))
        assert threadpool_info() == before
    assert_array_equal(results, [conv2d(x, kernel) for kernel in w])


def test_results_are_collected_in_order_and_a_failure_stops_the_rest():
    collected, threads = [], threading.active_count()
    with workers.using(4):
        workers.run(range(200), lambda item, scratch: sum(range(item % 7 * 3000)) * 0 + item, collected.append)
        with pytest.raises(ZeroDivisionError):
            workers.run(range(10**9), lambda item, scratch: 1 / (item - 50), collected.append)
    assert collected[:200] == list(range(200)) and len(collected) <= 250
    assert threading.active_count() <= threads + 3  # The second run uses the first one's helpers.


def forward_and_backward(x):
    layer = Convolution(np.ones((1, 2, 7, 7), np.float32), None)
    return layer.backward(layer.forward(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: conv2d(x, np.ones((8, 2, 9, 9), np.float32) / 2, pad=4),
        lambda x: conv2d(x, np.eye(301) / 2, pad="same", pad_mode="wrap"),
        lambda x: conv2d(x, np.ones((2, 2, 3, 3)), dilation=700, pad="same"),
        lambda x: avg_pool2d(x, 1500),
        forward_and_backward,
    ],
)
def test_working_memory_is_bounded_on_any_number_of_cores(call):
    x = np.ones((1, 2, 1500, 1500), np.float32)
    with workers.using(64):
        tracemalloc.start()
        result = call(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - result.nbytes < 200e6


def test_a_result_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        buffer = weakref.ref(conv2d(np.ones((600, 600)), np.eye(3)))
        assert buffer() is None
    finally:
        gc.enable()


def test_importing_the_package_loads_no_numpy():
    subprocess.run(
        [sys.executable, "-c", "import convcli, sys; assert 'numpy' not in sys.modules; convcli.conv2d"], check=True
    )


def test_the_sample_network_learns(samples):
    lines = subprocess.run(
        [sys.executable, samples / "train.py"], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    first, last = (int(line.split(":")[1].split("%")[0]) for line in (lines[0], lines[-1]))
    assert first < 50 and last > 85
