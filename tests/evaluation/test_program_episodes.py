"""What homework wrappers do, and that none of it changes a score. The frame limit is shortened."""

import dataclasses
import functools
import types

import gymnasium as gym
import numpy as np
import pytest

from dueling_carracing import SkipFrame
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation import program_episodes

SEED, FRAME_LIMIT, GAS = 3, 30, 3


@pytest.fixture(autouse=True)
def shorten_episodes(monkeypatch):
    spec = dataclasses.replace(program_episodes.ENV_SPEC, max_episode_steps=FRAME_LIMIT)
    monkeypatch.setattr(program_episodes, "ENV_SPEC", spec)


@functools.cache
def run_gymnasium_episode():
    """Return the frames and the score of constant gas in the unmodified environment."""
    with gym.make("CarRacing-v3", continuous=False) as env:
        frames = [env.reset(seed=SEED)[0]]
        steps = [env.step(GAS) for _ in range(FRAME_LIMIT)]
    return frames + [step[0] for step in steps], sum(step[1] for step in steps)


def score_program(make_policy, **attributes):
    return program_episodes.score_program_episode(types.SimpleNamespace(make_policy=make_policy, **attributes), SEED)


class SkipZoom(gym.Wrapper):
    def reset(self):
        self.env.reset()
        return [self.env.step(GAS) for _ in range(10)][-1][0], {}


class ResetTwice(gym.Wrapper):
    def reset(self, **_):
        self.env.reset(seed=1)
        self.env.step(0)
        return self.env.reset(seed=2)


class SkipWithoutBreak(gym.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(7)][-1]


class RequireReset(gym.Wrapper):
    def reset(self, **options):
        self.has_ended = False
        return self.env.reset(**options)

    def step(self, action):
        assert not self.has_ended
        result = self.env.step(action)
        self.has_ended = result[2] or result[3]
        return result


def reset_in_make_policy(env):
    env.reset()
    env.step(4)
    return env


WRAPPERS = {
    "frame_skip": lambda env: SkipFrame(env, 4),
    "skip_without_break": SkipWithoutBreak,
    "skip_zoom": SkipZoom,
    "reset_twice": ResetTwice,
    "reset_in_make_policy": reset_in_make_policy,
    "clip_reward": lambda env: gym.wrappers.ClipReward(env, 0, 1),
    "stop_early": lambda env: gym.wrappers.TimeLimit(env, 5),
    "stop_early_and_autoreset": lambda env: gym.wrappers.Autoreset(gym.wrappers.TimeLimit(env, 5)),
    "stop_early_and_require_reset": lambda env: RequireReset(gym.wrappers.TimeLimit(env, 5)),
    "remove_time_limit": lambda env: gym.wrappers.TimeLimit(env.unwrapped, 10_000),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_score_is_gymnasiums_whatever_the_wrappers_do(name):
    result = score_program(lambda env: (WRAPPERS[name](env), lambda _: GAS))
    assert (result["score"], result["ending"]) == (run_gymnasium_episode()[1], "out of time")


def test_program_receives_gymnasiums_frames_as_arrays():
    frames = []
    score_program(lambda env: (env, lambda frame: frames.append(frame) or GAS))
    assert {type(frame) for frame in frames} == {np.ndarray}
    np.testing.assert_array_equal(frames, run_gymnasium_episode()[0][:-1])


def test_continuous_program_gets_continuous_actions():
    result = score_program(lambda env: (env, lambda _: np.array([0, 0.2, 0])), CONTINUOUS=True)
    assert result["score"] == run_gymnasium_episode()[1]


def test_random_program_repeats_its_actions():
    actions = []

    def make_policy(env):
        def act(_):
            actions.append((env.action_space.sample() + np.random.randint(5)) % 5)
            return actions[-1]

        return env, act

    for _ in range(2):
        score_program(make_policy)
    assert actions[:FRAME_LIMIT] == actions[FRAME_LIMIT:]


def return_other_env_after_reset(env):
    env.reset()
    return gym.make("Pendulum-v1"), lambda _: np.zeros(1, np.float32)


@pytest.mark.parametrize(
    ("make_policy", "expected_message"),
    [
        (lambda env: (gym.make("CartPole-v1"), lambda _: 0), "not a new one"),
        (return_other_env_after_reset, "not a new one"),
        (lambda env: env, r"returns \(wrapped_env, act\)"),
        (lambda env: (env, lambda _: None), "returned None"),
        (lambda env: (env, lambda _: np.full(3, np.nan)), "NaN"),
        (lambda env: (types.SimpleNamespace(reset=lambda: env.reset()[0]), print), r"\(state, info\); got ndarray"),
    ],
)
def test_invalid_program_names_cause(make_policy, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        score_program(make_policy, CONTINUOUS=True)
