"""The search for the value that a target has in place of a constant."""

import math

import numpy as np
import pytest

from mm_conformance.diagnose.constants import Constant, best_value, next_value

_PHASES = np.random.default_rng(0).uniform(0, 6, 200)


def searched(truth, usual):
    def differences(value):
        return np.sin(_PHASES + 0.5 * math.log(truth)) - np.sin(_PHASES + 0.5 * math.log(value))

    tried = {value: differences(value) for value in usual}
    while (value := next_value(Constant(lambda _: usual), tried)) and len(tried) < 20:
        tried[value] = differences(value)
    return best_value(tried), len(tried) - len(usual)


@pytest.mark.parametrize("truth", [75000, 1.6e6, 12500, 2e7])
def test_a_value_beside_the_usual_ones_is_found_in_a_few_steps(truth):
    value, steps = searched(truth, (1e4, 1e5, 1e6, 1e7))
    assert (value, steps <= 8) == (truth, True)


def test_a_usual_value_that_fits_costs_no_further_step():
    assert searched(1e4, (1e3, 1e4, 1e5)) == (1e4, 0)
