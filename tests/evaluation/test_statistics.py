import numpy as np
import pytest

from dueling_toolkit.evaluation.statistics import compute_confidence_interval, compute_difference_interval


@pytest.mark.parametrize("seed_count", [3, 4, 8])
def test_confidence_interval_few_seeds_covers_95_percent(seed_count):
    samples = np.random.default_rng(0).normal(900, 20, (2000, seed_count))
    coverage = np.mean([low <= 900 <= high for low, high in map(compute_confidence_interval, samples)])
    assert coverage == pytest.approx(0.95, abs=0.015)


def test_difference_interval_unequal_variances_covers_95_percent():
    rng = np.random.default_rng(0)
    intervals = map(compute_difference_interval, rng.normal(5, 3, (2000, 5)), rng.normal(0, 1, (2000, 8)))
    assert np.mean([low <= 5 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def test_confidence_interval_three_values_matches_t_table():
    assert compute_confidence_interval([1, 2, 3]) == pytest.approx([2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)


def test_confidence_interval_single_value_is_none():
    assert compute_confidence_interval([1]) is None
