import dataclasses
import importlib
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dueling_carracing import DuelingDQN
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.evaluation.rollouts import run_batch
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.reporting.viewer import recording as recording_module
from dueling_toolkit.reporting.viewer.adapters import make_adapter
from dueling_toolkit.reporting.viewer.playback import open_playback
from dueling_toolkit.reporting.viewer.recording import predict_values
from dueling_toolkit.reporting.viewer.returns import compute_observed_returns
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from tests.helpers import PRETRAINED_POLICY, ROOT
from tests.reporting.viewer_tasks import CounterNetwork, CounterSettings, make_counter_policy


def record_episode(policy, seed=0):
    with open_playback([("", policy)], seed) as playback:
        while not playback.is_finished:
            playback.step_forward()
    return playback.recordings[0]


def collect_signals(settings, actions):
    """Return each step's (reward, training's reward, training's terminated)."""
    with make_adapter(settings) as env:
        env.reset(seed=0)
        results = [env.step(action) for action in actions]
    return np.array([(reward, *info["training_signal"]) for _, reward, _, _, info in results])


@pytest.mark.parametrize(
    ("advantage", "expected_advantages"), [("mean", [-2, -1, 3]), ("max", [-5, -4, 0]), ("none", [1, 2, 6])]
)
def test_value_is_the_value_stream_output(advantage, expected_advantages):
    network = DuelingDQN((1,), 3, trunk=lambda _: nn.Identity(), hidden=2, advantage=advantage)
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    network.value_stream[-1].bias.data = torch.tensor([7.0])
    network.advantage_stream[-1].bias.data = torch.tensor([1.0, 2.0, 6.0])
    prediction = predict_values(Policy(CounterSettings(), network), np.zeros(1))
    assert (prediction.value, prediction.has_value_stream) == (7, True)
    assert prediction.advantages.tolist() == expected_advantages


def test_value_without_value_stream_is_mean_q():
    prediction = predict_values(make_counter_policy(), np.float32([3]))  # Q is 10, 9 and 8
    assert (prediction.value, prediction.has_value_stream) == (9, False)


@pytest.mark.parametrize("bias", [0, 1300])
def test_gap_equals_the_bias_of_q_in_training_units(bias):
    recording = record_episode(make_counter_policy(bias))
    assert recording.latest.score == 4
    assert recording.curves.returns[:-1].tolist() == [18.75, 17.5, 15, 10]
    assert (recording.curves.max_q - recording.curves.returns)[:-1].tolist() == [bias] * 4


def test_returns_after_truncation_equal_the_infinite_sum_or_are_unknown():
    returns = compute_observed_returns(np.ones(5), np.zeros(5, bool), 0.5)
    np.testing.assert_array_equal(returns, [2, 2, 2, np.nan, np.nan])


def test_returns_without_discount_need_termination():
    returns = compute_observed_returns(np.ones(4), np.array([False, True, False, False]), 1)
    np.testing.assert_array_equal(returns, [2, 1, np.nan, np.nan])


@given(st.lists(st.tuples(st.floats(-9, 9), st.booleans()), max_size=12), st.floats(0, 1))
def test_returns_of_terminated_episodes_equal_naive_sums(signals, gamma):
    rewards, terminated = zip(*signals, (1.0, True), strict=True)
    expected = [
        sum(gamma**delay * reward for delay, reward in enumerate(rewards[start : terminated.index(True, start) + 1]))
        for start in range(len(rewards))
    ]
    is_unreachable = np.logical_and(terminated, [False, *terminated[:-1]])
    actual = compute_observed_returns(np.array(rewards), np.array(terminated), gamma)
    np.testing.assert_allclose(actual, np.where(is_unreachable, np.nan, expected), atol=1e-9)


def test_return_is_unknown_if_training_states_differ():
    class ShiftedSettings(CounterSettings):
        def make_env(self, purpose):
            offset = purpose == "train"
            return gym.wrappers.TransformObservation(super().make_env(purpose), lambda state: state + offset, None)

    assert np.isnan(record_episode(Policy(ShiftedSettings(), CounterNetwork(3, 0))).curves.returns).all()


def test_gym_task_signal_is_scaled():
    assert collect_signals(GymTask(reward_scale=0.25), [0, 1]).tolist() == [[1, 0.25, 0]] * 2


def test_gym_task_subclass_signal_includes_its_own_shaping():
    class BonusTask(GymTask):
        def make_env(self, purpose):
            return gym.wrappers.TransformReward(super().make_env(purpose), lambda reward: reward + (purpose == "train"))

    assert collect_signals(BonusTask(reward_scale=0.25), [0, 1]).tolist() == [[1, 0.5, 0]] * 2


def test_racing_score_equals_evaluate_and_rewards_equal_validation():
    policy = load_policy(PRETRAINED_POLICY)
    policy.settings = dataclasses.replace(policy.settings, frame_skip=16)  # a short episode that leaves the road
    with open_playback([("", policy)], seed=2) as playback:
        playback.step_forward()
        playback.press_key("return")  # the second episode of the same environment
        while not playback.is_finished:
            playback.step_forward()
    [recording] = playback.recordings
    assert recording.latest.score == evaluate(policy, 1, seed=3)["mean"]
    envs = dataclasses.replace(policy.settings, renderer="stock").make_envs("validate", 1)
    expected = run_batch(envs, policy.network, 3)[0].shaped_episode
    rewards, terminated = np.array(recording.curve_rows)[1 : len(expected.rewards) + 1, -2:].T
    assert rewards == pytest.approx(expected.rewards)
    assert terminated[-1] == expected.terminated


@pytest.mark.parametrize(
    ("actions", "keys", "expected"),
    [
        ("stock", [], "coast"),
        ("stock", ["up"], "gas 0.2"),
        ("stock", ["up", "left"], "left 0.6"),
        ("stock", ["up", "down"], "brake 0.8"),
        ("fine", ["up", "right"], "right 0.25 gas 1"),
    ],
)
def test_racing_keys_select_the_nearest_action(actions, keys, expected):
    with make_adapter(Racing(actions=actions)) as env:
        assert env.action_names[env.select_action(keys, [], 0)] == expected


def test_racing_scene_matches_the_environment_render():
    with make_adapter(Racing()) as env:
        env.reset(seed=0)
        for _ in range(3):
            env.step(0)
            scene = env.render()
        assert (scene != env.unwrapped.render()).mean() < 0.001


def test_atari_signal_clips_rewards_and_terminates_at_a_lost_life():
    pytest.importorskip("ale_py")
    name = next(filter(importlib.util.find_spec, ("dueling_toolkit.tasks.atari", "experiments.atari")))
    settings = importlib.import_module(name).Atari(game="SpaceInvaders")
    rewards, training_rewards, terminated = collect_signals(settings, [1] * 300).T
    assert rewards.max() > 1
    assert training_rewards.tolist() == np.sign(rewards).tolist()
    assert terminated.sum() == 1  # of three lives
    with make_adapter(settings) as env:
        actions = [env.select_action(keys, [], 0) for keys in ([], ["up"], ["left", "f"])]
        assert [env.action_names[action] for action in actions] == ["noop", "noop", "leftfire"]


def test_long_episode_keeps_bounded_history(monkeypatch):
    monkeypatch.setattr(recording_module, "MAX_CURVE_STEPS", 20)
    recording = record_episode(make_counter_policy(length=100))
    assert (len(recording.snapshots), recording.curves.steps.tolist()) == (1, list(range(80, 101)))


@pytest.mark.slow
def test_pretrained_dqn_overestimates_more_than_double():
    gaps = []
    for name in ("dqn.pt", "double.pt"):
        curves = record_episode(load_policy(ROOT / "pretrained" / name)).curves
        gaps.append(np.nanmean(curves.max_q - curves.returns))
    assert gaps == pytest.approx([4.85, 2.3], abs=1)  # the manual's figures
