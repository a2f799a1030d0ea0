"""Directly rendered glances against glances of full frames."""

import dataclasses

import numpy as np
import pytest

from dueling_toolkit.envs.downsampling import ROAD_ROWS, downsample_frames
from dueling_toolkit.envs.simulator import QuickCarRacing
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.rollouts import get_scores, run_greedy_episodes
from tests.envs.test_simulator import copy_car_state
from tests.training.support import RELEASED_POLICY


@pytest.mark.parametrize("behavior", ["policy", "leave playfield"])
def test_direct_glances_match_downsampled_frames(behavior):
    direct, framed, policy = QuickCarRacing(3, glances=1), QuickCarRacing(3), load_policy(RELEASED_POLICY)
    (glances, _), (frames, _), errors, ended = direct.reset(seed=1), framed.reset(seed=1), [], False
    while not ended and len(errors) < 120:
        errors.append(np.abs(glances - downsample_frames(frames[:, -1:]).astype(float)))
        actions = policy(frames) if behavior == "policy" else np.full(3, 3)
        (glances, *_), (frames, _, terminated, *_) = direct.step(actions), framed.step(actions)
        ended = terminated.any()
    errors = np.array(errors)
    assert errors[..., :ROAD_ROWS, :].mean() < 3
    assert errors[..., :ROAD_ROWS, :].mean((2, 3, 4)).max() < 10
    assert errors[..., ROAD_ROWS:, :].mean() < 0.5


def test_direct_glances_match_downsampled_gymnasium_frames():
    direct, stock, policy = QuickCarRacing(glances=1), make_env("stock"), load_policy(RELEASED_POLICY)
    direct.reset(seed=1)
    (state, _), errors = stock.reset(seed=1), []
    for _ in range(60):
        action = policy(state)
        glance, state = direct.step([action])[0][0, 0], stock.step(action)[0]
        errors.append(glance - downsample_frames(state[-1]).astype(float))
        copy_car_state(stock.unwrapped, direct.cars)
    assert np.abs(errors)[:, :ROAD_ROWS].mean() < 4
    assert np.abs(np.mean(errors, 0)[ROAD_ROWS:]).max() < 4


def test_direct_glance_is_independent_of_atlas_slot():
    first, last = (QuickCarRacing(34, glances=1).reset(seed=[3] * 34)[0][index].astype(float) for index in (0, 33))
    np.testing.assert_allclose(last, first, atol=10)


def test_released_policy_score_matches_on_direct_glances():
    policy = load_policy(RELEASED_POLICY)
    direct, framed = (
        get_scores(run_greedy_episodes(dataclasses.replace(policy.settings, direct_glance=on), policy.network, 8))
        for on in (True, False)
    )
    assert not np.array_equal(direct, framed)
    assert np.median(direct) == pytest.approx(np.median(framed), abs=15)
    assert np.median(direct) > 900


def test_flipped_glance_has_gauges_of_opposite_turn():
    def get_gauges(action):
        env = make_env("stock")
        env.reset(seed=0)
        state = [env.step(action) for action in [3] * 12 + [action] * 2][-1][0]
        return downsample_frames(state[-1])[ROAD_ROWS:].astype(int)

    right, left = get_gauges(1), get_gauges(2)
    assert np.abs(right - left).sum() > 8 * np.abs(right - left[:, ::-1]).sum()
