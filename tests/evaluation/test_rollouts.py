import numpy as np
import pytest

from dueling_toolkit.evaluation.rollouts import Episode, compute_discounted_returns, compute_value_bias


def test_discounted_returns_after_termination_ignore_final_value():
    episode = Episode(np.array([1, 2, 4]), np.full(4, 99.0), terminated=True)
    assert compute_discounted_returns(episode, 0.5).tolist() == [3, 4, 4]


def test_discounted_returns_after_truncation_bootstrap_from_final_value():
    episode = Episode(np.ones(50), np.full(51, 10.0), terminated=False)
    assert compute_discounted_returns(episode, 0.9).tolist() == pytest.approx([10] * 50)


def test_value_bias_near_truncation_excludes_states():
    episode = Episode(np.ones(50), np.arange(51.0), terminated=False)
    assert compute_value_bias([episode], 0.9)["predicted_q"] == np.arange(35).mean()  # 0.9 ** 16 < 0.2 < 0.9 ** 15


def test_value_bias_exact_q_with_mixed_endings_is_zero():
    gamma, termination_probability, time_limit = 0.99, 0.004, 220
    exact_q = 1 / (1 - gamma * (1 - termination_probability))  # for a reward of 1 per step
    episodes = []
    for termination_step in np.random.default_rng(0).geometric(termination_probability, 3000):
        length = min(termination_step, time_limit)
        episodes.append(Episode(np.ones(length), np.full(length + 1, exact_q), length == termination_step))
    expected = {"predicted_q": exact_q, "actual_return": exact_q}
    assert compute_value_bias(episodes, gamma) == pytest.approx(expected, abs=1)
