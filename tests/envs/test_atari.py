import contextlib
import importlib.util
import sys

import gymnasium as gym
import numpy as np
import pytest

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs import atari as atari_envs
from dueling_toolkit.envs.atari import find_game
from dueling_toolkit.tasks.atari import Atari
from experiments.atari_scores import read_paper_table

requires_ale = pytest.mark.skipif(not importlib.util.find_spec("ale_py"), reason="needs ale-py")
NOOP, FIRE = 0, 1


def assert_padded_with_reset_frame(states):
    """Check a game's first four states against the stacks of their newest frames."""
    frames = [states[0][-1]] * 3 + [state[-1] for state in states]
    assert frames[0].any()
    np.testing.assert_array_equal(states, [frames[step : step + 4] for step in range(4)])


def collect_first_states(envs, states, env_index=0):
    actions = np.full(envs.num_envs, FIRE)
    return [states[env_index].copy(), *(envs.step(actions)[0][env_index].copy() for _ in range(3))]


def play_until_game_over(envs):
    """Lose a game of Breakout in the first environment. The others never serve."""
    actions = np.array([FIRE] + [NOOP] * (envs.num_envs - 1))
    for _ in range(1000):
        if envs.step(actions)[4]["lives"][0] == 0:
            return
    pytest.fail("the game did not end in 1000 steps")


@pytest.fixture(params=["train", "validate"])
def breakout_envs(request):
    with contextlib.closing(Atari(game="Breakout", frame_stack=4).make_envs(request.param, 2)) as envs:
        yield envs


def test_find_game_missing_ale_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UsageError, match="ale_py.*uv run --extra atari"):
        find_game("Pong")


@requires_ale
def test_find_game_finds_all_games_of_the_paper():
    assert len({find_game(name) for name in read_paper_table()}) == 57


@requires_ale
@pytest.mark.parametrize("name", ["Ms. Pac-Man", "ms_pacman", "ALE/MsPacman-v5"])
def test_find_game_any_spelling_gives_ales_name(name):
    assert find_game(name) == "MsPacman"


@requires_ale
def test_find_game_unknown_name_raises():
    with pytest.raises(UsageError, match="no game called 'Pang'"):
        find_game("Pang")


@requires_ale
def test_make_env_without_noop_action_raises():
    with pytest.raises(UsageError, match="no no-op"):
        Atari(game="Backgammon").make_env("score")


@requires_ale
def test_scoring_env_first_states_are_padded_with_reset_frame():
    with Atari(game="Breakout", frame_stack=4).make_env("score") as env:
        assert_padded_with_reset_frame([env.reset(seed=0)[0], *(env.step(FIRE)[0] for _ in range(3))])


@requires_ale
def test_vector_env_reset_pads_with_reset_frame(breakout_envs):
    states, _ = breakout_envs.reset(seed=0, options={})
    assert_padded_with_reset_frame(collect_first_states(breakout_envs, states))


@requires_ale
def test_vector_env_masked_reset_pads_with_reset_frame(breakout_envs):
    breakout_envs.reset(seed=0)
    play_until_game_over(breakout_envs)
    states, _ = breakout_envs.reset(options={"reset_mask": np.array([True, False])})
    assert_padded_with_reset_frame(collect_first_states(breakout_envs, states))


@requires_ale
def test_vector_env_autoreset_pads_with_reset_frame(breakout_envs):
    breakout_envs.reset(seed=0)
    play_until_game_over(breakout_envs)
    states, *_, info = breakout_envs.step(np.array([NOOP, NOOP]))
    assert info["lives"][0] == 5
    assert_padded_with_reset_frame(collect_first_states(breakout_envs, states))


@requires_ale
def test_vector_env_masked_reset_keeps_other_states():
    with contextlib.closing(Atari(game="Breakout", frame_stack=4).make_envs("validate", 2)) as envs:
        envs.reset(seed=0)
        expected = envs.step(np.array([FIRE, FIRE]))[0][1].copy()
        states, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    np.testing.assert_array_equal(states[1], expected)


@pytest.fixture(scope="module")
def training_game():
    """Return (rewards, terminations, logged return) of one game of Space Invaders, which has three lives."""
    rewards, terminations = [], []
    with contextlib.closing(Atari(game="SpaceInvaders").make_envs("train", 1)) as envs:
        envs.reset(seed=2**70)
        while True:
            _, reward, terminated, _, info = envs.step(np.array([FIRE]))
            rewards.append(reward[0])
            terminations.append(terminated[0])
            if info["_episode"][0]:
                return rewards, terminations, info["episode"]["r"][0]
            if terminated.any():
                envs.reset(options={"reset_mask": terminated})


@requires_ale
def test_training_env_clips_rewards(training_game):
    assert set(training_game[0]) == {0, 1}


@requires_ale
def test_training_env_terminates_at_each_lost_life(training_game):
    assert sum(training_game[1]) == 3


@requires_ale
def test_training_env_logs_unclipped_return_of_whole_game(training_game):
    rewards, _, logged_return = training_game
    assert logged_return >= 5 * sum(rewards) > 0


@requires_ale
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_vector_and_scoring_envs_show_the_same_game_without_pressing_fire(monkeypatch, preset):
    monkeypatch.setattr(atari_envs, "EVALUATION_EPSILON", 0)
    settings = Atari.create(preset, game="Breakout")
    with contextlib.closing(settings.make_envs("validate", 1)) as envs, settings.make_env("score") as env:
        envs.reset(seed=0)
        env.reset(seed=0)
        for _ in range(60):  # a served ball would be lost by now
            states, *_, vector_info = envs.step(np.array([NOOP]))
            state, *_, info = env.step(NOOP)
    assert vector_info["lives"][0] == info["lives"] == 5
    assert np.abs(states[0] - state.astype(float)).mean() < 0.5
    assert np.abs(states[0] - state.astype(float)).max() <= 2


@requires_ale
def test_all_actions_apply_in_training_and_scoring():
    settings = Atari(game="Pong", all_actions=True)
    with contextlib.closing(settings.make_envs("train", 1)) as envs, settings.make_env("score") as env:
        assert envs.single_action_space.n == env.action_space.n == 18


@requires_ale
@pytest.mark.parametrize("game", ["Pong", "AirRaid"])  # their screens have different heights
def test_scoring_env_frames_equal_those_of_gymnasiums_pipeline(game):
    env = Atari(game=game, frame_stack=1).make_env("score")
    reference_env = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    with env, gym.wrappers.AtariPreprocessing(reference_env, screen_size=42) as reference_env:
        np.testing.assert_array_equal(env.reset(seed=0)[0][0], reference_env.reset(seed=0)[0])
        for action in [0, 1, 2, 3] * 10:
            np.testing.assert_array_equal(env.step(action)[0][0], reference_env.step(action)[0])
