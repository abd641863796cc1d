"""A command's files, tables and checks are all read from one run."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convcli.network.network import Network

NETWORK = "run 1,2,0;4,9,6;7,3,5 --layer 'conv -k 1,0;0,2' --layer pool --dout ones"


@pytest.fixture
def passes(monkeypatch):
    """Count the forward and backward passes over a network."""
    counts = Counter()

    def count(name):
        method = getattr(Network, name)

        def counted(*arguments, **keywords):
            counts[name] += 1
            return method(*arguments, **keywords)

        monkeypatch.setattr(Network, name, counted)

    count("forward")
    count("backward")
    return counts


def test_a_check_of_gradients_shares_its_passes_with_the_files(cli, passes):
    cli.ok(f"{NETWORK} --check dx=0,0,0;0,0,0;0,0,0 --atol 9 -o y.npy --grads g.npz")
    assert passes == {"forward": 1, "backward": 1}
    assert_array_equal(np.load("y.npy"), [[19]])
    assert_array_equal(np.load("g.npz")["dx"], [[1, 0, 0], [0, 2, 0], [0, 0, 0]])


def test_an_explanation_of_one_output_makes_no_pass(cli, passes):
    cli.ok("conv 1,2,0;4,9,6 -k 1,0;0,2 --explain 0,1")
    assert not passes
