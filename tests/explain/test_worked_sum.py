"""How the terms of a worked sum are multiplied, added and written out."""

import numpy as np
import pytest

from convcli.explain.worked_sum import TermGroup, total_of


def test_a_group_multiplies_and_adds_only_the_terms_that_take_part():
    values, factors = np.array([[1, np.nan], [3, 4]]), np.array([[2, 5], [-1, 10]])
    group = TermGroup("channel 0", values, factors, takes_part=np.array([[True, False], [True, True]]))
    assert group.products.tolist() == [[2, 0], [-3, 40]]
    assert (group.terms.tolist(), group.term_count, group.total) == ([2, -3, 40], 3, 39)


def test_a_total_does_not_overflow_the_type_of_its_terms():
    assert TermGroup("channel 0", np.array([200, 100], np.uint8)).total == 300


@pytest.mark.parametrize("operation, total", [("sum", 7), ("hypot", 5)])
def test_groups_are_combined(operation, total):
    groups = [TermGroup("x", np.array([1, 2])), TermGroup("y", np.array([4]))]
    assert total_of(groups, operation) == total


@pytest.mark.parametrize(
    "index, line",
    [
        ("0,1", "sum: 2 + 0 + 18 - 6 = 14"),
        ("dx:1,1", "sum: -1 + 4 + 4 = 7"),  # The output whose weight is 0 takes no part.
        ("dW:1,1", "sum: 9 + 12 + 9 + 20 = 50"),
        ("db:0", "sum: 1 + 2 + 3 + 4 = 10"),
    ],
)
def test_outputs_and_gradients_are_written_out_alike(cli, index, line):
    text = cli.ok(f"conv '1,2,0;4,9,6;7,3,5' -k '1,0;2,-1' --dout '1,2;3,4' --explain {index}")
    assert line in text


def test_a_nan_is_a_term_only_of_the_weights_that_multiply_it(cli):
    line = "conv '1,nan,3;4,5,inf' -k ones2x2 --dout ones --explain dW:"
    assert "4 + 5 = 9" in cli.ok(f"{line}1,0")
    assert "5 + inf = inf" in cli.ok(f"{line}1,1")
    assert "1 + nan = nan" in cli.ok(f"{line}0,0")
