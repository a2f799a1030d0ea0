"""Single-car environments against Gymnasium's contract."""

import copy
import gc
import json
import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.car_racing import Box2D, pygame
from gymnasium.utils.env_checker import check_env

from dueling_carracing import SkipFrame
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.envs.tracks import generate_track
from dueling_toolkit.evaluation.policy import load_policy
from tests.training.support import RELEASED_POLICY

ENV_ID = "dueling_carracing:QuickCarRacing-v0"
RENDERERS = ["quick", "stock"]
CLONE_FUNCTIONS = [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]


def count_episode_steps(env):
    env.reset(seed=0)
    return next(step for step in range(1, 2000) if any(env.step(0)[2:4]))


def test_stock_env_equals_gymnasium_pipeline():
    oracle = SkipFrame(gym.make("CarRacing-v3", continuous=False), 4)
    oracle = gym.wrappers.ResizeObservation(gym.wrappers.GrayscaleObservation(oracle), (84, 84))
    oracle, env, policy = gym.wrappers.FrameStackObservation(oracle, 4), make_env("stock"), load_policy(RELEASED_POLICY)
    assert env.observation_space == oracle.observation_space == make_env().observation_space
    np.testing.assert_equal(step := env.reset(seed=5), oracle.reset(seed=5))
    for index in range(30):
        action = policy(step[0]) if index < 25 else np.int64(index % 5)
        np.testing.assert_equal(step := env.step(action), oracle.step(action))


@pytest.mark.parametrize("render_mode", ["rgb_array", "state_pixels", "rgb_array_list"])
def test_stock_render_equals_carracing(render_mode):
    env, oracle = (
        make_env("stock", frame_skip=1, render_mode=render_mode),
        gym.make("CarRacing-v3", render_mode=render_mode),
    )
    env.reset(seed=0), oracle.reset(seed=0)
    env.step(0), oracle.step(np.zeros(3))
    np.testing.assert_array_equal(env.render(), oracle.render(), strict=True)


def test_stock_human_window_is_open_from_reset_to_close(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    with make_env("stock", render_mode="human") as env:
        env.reset(seed=0)
        assert env.step(3)[0] in env.observation_space
        assert pygame.display.get_surface()
    assert not pygame.display.get_init()


@pytest.mark.parametrize("renderer", RENDERERS)
def test_make_env_max_episode_steps_counts_steps(renderer):
    assert count_episode_steps(make_env(renderer, max_episode_steps=7)) == 7


@pytest.mark.parametrize(("options", "expected"), [({}, 250), ({"max_episode_steps": 300}, 300)])
def test_registered_env_max_episode_steps_counts_steps(options, expected):
    assert count_episode_steps(gym.make(ENV_ID, **options)) == expected


def test_registered_spec_serializes_with_reward_threshold():
    assert json.loads(gym.make(ENV_ID).spec.to_json())["reward_threshold"] == 900


@pytest.mark.parametrize("renderer", RENDERERS)
def test_writing_to_observation_does_not_change_later_stacks(renderer):
    env = make_env(renderer)
    state, _ = env.reset(seed=0)
    for _ in range(2):
        expected = state[1:].copy()
        state.fill(0)
        state = env.step(3)[0]
        np.testing.assert_array_equal(state[:-1], expected)


def test_unseeded_reset_selects_new_track():
    env = make_env()
    assert len({state.tobytes() for state, _ in (env.reset(seed=0), env.reset(), env.reset())}) == 3


@pytest.mark.parametrize("renderer", RENDERERS)
def test_invalid_action_is_rejected(renderer):
    env = make_env(renderer)
    env.reset(seed=0)
    for action in (5, -1, 1.0, [1, 2]):
        with pytest.raises(UsageError, match="integers from 0 to 4"):
            env.step(action)


@pytest.mark.parametrize("clone", CLONE_FUNCTIONS)
def test_cloned_quick_env_continues_identically(clone):
    env = make_env()
    env.reset(seed=0)
    env.step(3)
    cloned_env = clone(env)
    np.testing.assert_equal([cloned_env.step(3) for _ in range(9)], [env.step(3) for _ in range(9)])


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda env: pickle.loads(cloudpickle.dumps(env)),
    ],
)
def test_stock_env_can_be_cloned_only_before_reset(clone):
    env = clone(make_env("stock"))
    assert not np.array_equal(env.reset(seed=0)[0], env.step(3)[0])
    with pytest.raises(UsageError, match="cannot be copied"):
        clone(env)


def test_stock_domain_randomize_changes_pixels():
    randomized, plain = (make_env("stock", domain_randomize=on).reset(seed=0)[0] for on in (True, False))
    assert np.abs(randomized - plain.astype(float)).mean() > 5


def test_stock_lap_complete_percent_reaches_carracing():
    assert make_env("stock", lap_complete_percent=0.5).unwrapped.lap_complete_percent == 0.5


def test_stock_continuous_keeps_box_actions():
    assert make_env("stock", continuous=True).action_space.shape == (3,)


def test_registered_env_passes_gymnasium_checker():
    check_env(gym.make(ENV_ID, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_render_fps_is_real_time(renderer):
    assert make_env(renderer).metadata["render_fps"] == 12.5


def test_stable_baselines3_trains_on_registered_env():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.DQN("CnnPolicy", gym.make(ENV_ID), buffer_size=50, learning_starts=8, batch_size=4, seed=0)
    assert model.learn(16)._n_updates == 2


def test_closed_env_leaks_no_box2d_bodies():
    def count_bodies():
        gc.collect()
        return sum(type(value) is Box2D.b2Body for value in gc.get_objects())

    initial_count = count_bodies()
    for seed in range(3):
        generate_track.__wrapped__(seed)
        with make_env("stock") as env:
            env.reset(seed=seed), env.reset()
    del env
    assert count_bodies() <= initial_count + 40  # a track has 300
