"""Environments as other people write them: each trains, or gets one line with the cause."""

import json
import random
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from dueling_toolkit.agents.networks import Standardize
from dueling_toolkit.cli import train as train_command
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.seeds import FIRST_VALIDATION_SEED, fold_seed, get_training_seed
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.evaluation.rollouts import run_greedy_episodes
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.reporting.tables import format_report
from dueling_toolkit.tasks import user_envs
from dueling_toolkit.tasks.construction import make_cpu_network
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.training.finishing import write_score
from tests.helpers import SCRIPT, format_flags, run_python, train_run
from tests.training.support import cover_settings

SHORT_RUN = {"total_steps": 64, "num_envs": 4, "learning_starts": 16, "train_frequency": 16, "batch_size": 8}
SHORT_RUN |= {"eval_freq": 64, "eval_episodes": 2, "final_episodes": 2, "buffer_size": 100}
IMAGE_SPACE = spaces.Box(0, 255, (64, 64, 3), np.uint8)


class PlainEnv(gym.Env):
    observation_space, action_space, length = spaces.Box(0, 9, (1,)), spaces.Discrete(2), 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        self.step_count += 1
        return self.get_observation(), self.get_reward(), self.step_count == self.length, False, self.get_info()

    def get_observation(self):
        return self.observation_space.sample()

    def get_reward(self):
        return 1.0

    def get_info(self):
        return {}


def define_env(**attributes):
    return type("UserEnv", (PlainEnv,), attributes)


def reset_with_legacy_rng(env, *, seed=None, options=None):
    np.random.RandomState(seed)
    return PlainEnv.reset(env, seed=seed)


TRAINABLE = {
    "32-bit seed": define_env(reset=reset_with_legacy_rng),
    "own statistics": lambda: gym.wrappers.RecordEpisodeStatistics(PlainEnv()),
    "reused info": define_env(info={}, get_info=lambda env: env.info),
    "own episode key": define_env(get_info=lambda _: {"episode": 3}),
    "optional info": define_env(get_info=lambda env: {"goal": 1 if env.np_random.random() < 0.5 else None}),
    "lambda wrapper": lambda **_: gym.wrappers.TransformReward(PlainEnv(), lambda reward: reward),
    "no render_mode": define_env(metadata={"render_modes": ["rgb_array"]}),
    "scalar observation": define_env(get_observation=lambda _: 0.5),
    "array reward": define_env(get_reward=lambda _: np.ones(1)),
    "dictionary": define_env(observation_space=spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2, 2)))),
}
REJECTED = {
    "entry 'mission' is Text.*--env-wrapper": define_env(observation_space=spaces.Dict(mission=spaces.Text(9))),
    "entry 'view' is an image.*--env-wrapper": define_env(observation_space=spaces.Dict(view=IMAGE_SPACE)),
    "expected 5, got 4.*terminated, truncated": define_env(step=lambda env, _: (env.get_observation(), 0, False, {})),
    "reward must be one number": define_env(get_reward=lambda _: np.ones(2)),
    "reward that is NaN": define_env(get_reward=lambda _: np.nan),
    "observation with NaN": define_env(get_observation=lambda _: np.full(1, np.nan, np.float32)),
    "NormalizeObservation.*remove it": lambda: gym.wrappers.NormalizeObservation(PlainEnv()),
    "ZeroDivisionError.*test_user_envs.py": define_env(get_reward=lambda _: 1 / 0),
}


@pytest.fixture
def register_env(monkeypatch):
    def register(entry_point, **overrides):
        monkeypatch.setitem(gym.registry, "User-v0", gym.envs.registration.EnvSpec("User-v0", entry_point))
        return GymTask(env_id="User-v0", workers=0, threads=1, **SHORT_RUN | overrides)

    return register


@pytest.fixture
def train_env(register_env, run_cli, monkeypatch):
    monkeypatch.setattr(train_command, "finish", write_score)
    return lambda entry_point: register_env(entry_point) and run_cli("--env-id", "User-v0", *format_flags(SHORT_RUN))


def make_untrained_policy(settings):
    return Policy(settings, make_cpu_network(settings))


@pytest.mark.parametrize("name", TRAINABLE)
def test_unusual_env_trains_and_scores(train_env, name):
    status, stdout, stderr = train_env(TRAINABLE[name])
    assert (status, stderr) == (0, "")
    assert "score 3.000 over 2" in stdout


@pytest.mark.parametrize("message", REJECTED)
def test_unusable_env_gets_one_line_with_the_cause(train_env, message):
    status, _, stderr = train_env(REJECTED[message])
    assert status == 2
    assert re.fullmatch(f"error: .*{message}.*\n", stderr)


def test_action_mask_gets_a_notice(train_env):
    assert "action_mask" in train_env(define_env(get_info=lambda _: {"action_mask": np.ones(2)}))[2]


def test_nan_reward_in_scoring_or_validation_is_named(register_env):
    policy = make_untrained_policy(register_env(REJECTED["reward that is NaN"]))
    for run_episodes in (lambda: evaluate(policy, 1), lambda: run_greedy_episodes(policy.settings, policy.network, 1)):
        with pytest.raises(UsageError, match="reward that is NaN"):
            run_episodes()


@cover_settings("fallback_steps")
@pytest.mark.parametrize(("length", "expected", "is_reported"), [(2500, 2500, False), (-1, 3000, True)])
def test_env_without_limit_is_scored_whole_or_reported(register_env, length, expected, is_reported):
    assert GymTask.fallback_steps > 3000
    settings = register_env(define_env(length=length), fallback_steps=3000)
    report = evaluate(make_untrained_policy(settings), 1)
    assert report["mean"] == expected
    assert ("1 of 1 episodes were ended by" in format_report(report, settings)) == is_reported


def test_env_with_global_rngs_scores_repeatably_and_leaves_them_unchanged(register_env):
    policy = make_untrained_policy(register_env(define_env(get_reward=lambda _: random.random() + np.random.rand())))
    state = random.getstate()
    first, second = (evaluate(policy, 2) for _ in range(2))
    assert (first, random.getstate()) == (second, state)
    assert first["std"] > 0


def test_tiny_score_has_significant_digits(register_env):
    settings = register_env(define_env(get_reward=lambda _: 1e-6))
    assert "score 3e-06" in format_report(evaluate(make_untrained_policy(settings), 1), settings)


@given(st.integers(0, 2**30), st.integers(0, 2**30))
def test_folded_training_seed_has_32_bits_and_is_not_a_validation_seed(run_seed, step):
    assert FIRST_VALIDATION_SEED + 10**6 < fold_seed(get_training_seed(run_seed, step)) < 2**32


def test_standardize_equals_hand_calculation():
    layer = Standardize(torch.tensor([[0.0, 100, 50, 0], [1, 300, 50, 0]]))
    expected = torch.tensor([[1.0, 2, 1, 5]]).asinh()
    torch.testing.assert_close(layer(torch.tensor([[1.0, 800, 100, 5]])), expected)


class WideRangeEnv(PlainEnv):
    """The first entry's sign is the correct action. The second is noise from 0 to 100,000."""

    observation_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1e5]))

    def get_observation(self):
        self.state = self.np_random.uniform((-1, 0), (1, 1e5)).astype(np.float32)
        return self.state

    def step(self, action):
        reward = float(action == (self.state[0] > 0))
        return self.get_observation(), reward, True, False, {}


@cover_settings("standardise")
def test_wide_observation_range_is_learned_and_its_statistics_are_saved(register_env, tmp_path):
    schedule = {"total_steps": 3200, "num_envs": 32, "train_frequency": 32, "batch_size": 64, "buffer_size": 4000}
    train_run(register_env(WideRangeEnv, **schedule), tmp_path)
    policy = load_policy(tmp_path)
    assert evaluate(policy, 50)["mean"] > 0.9
    assert policy.network.state_dict()["feature_extractor.0.mean"][1] == pytest.approx(5e4, rel=0.1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("False", False), ("FALSE", False), ("inf", np.inf), ("8x8", "8x8"), ("{'a': [1]}", {"a": [1]}), ("2", 2)],
)
def test_env_kwargs_value_is_a_literal_or_text(text, expected):
    assert user_envs.parse_env_kwargs([f"key={text}"]) == {"key": expected}


def test_env_kwargs_from_python_are_literals_or_rejected():
    settings = GymTask(env_kwargs={"first": np.False_, "second": (1, "a")})
    assert settings.env_kwargs == ("first=False", "second=(1, 'a')")
    assert settings.with_environment({"env_kwargs": ["first=false"]}) == settings
    with pytest.raises(UsageError, match="must be a Python literal"):
        GymTask(env_kwargs={"level": Path("level.txt")})


def test_env_kwargs_reach_gym_make():
    assert GymTask(env_id="FrozenLake-v1", env_kwargs={"map_name": "8x8"}).make_env("train").reset()[0].shape == (64,)


USER_FILE = """
import gymnasium as gym
from tests.tasks.test_user_envs import PlainEnv

class LongEnv(PlainEnv):
    def __init__(self, length):
        self.length = length

class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

for name in ("Mine-v0", "Other-v0"):
    gym.register(name, f"{__name__}:LongEnv", kwargs={"length": 1})
"""
USER_FLAGS = ["--env-id", "./my_env.py:Mine-v0", "--env-wrapper", "my_env.py:DoubleReward"]


@pytest.fixture
def forget_user_file(run_cli, monkeypatch):
    """Write my_env.py. The returned function undoes its import, as a new process would."""

    def forget():
        sys.modules.pop("my_env", None)
        user_envs.WRAPPERS.clear()
        for name in ("Mine-v0", "Other-v0"):
            gym.registry.pop(name, None)

    Path("my_env.py").write_text(USER_FILE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(train_command, "finish", write_score)
    yield forget
    forget()


@cover_settings("env_kwargs", "env_wrapper")
def test_user_file_is_recorded_and_must_be_named_again(run_cli, forget_user_file):
    run_cli(*USER_FLAGS, "--env-kwargs", "length=4", *format_flags(SHORT_RUN), "--run-dir", "run")
    assert json.loads(Path("run/score.json").read_text())["mean"] == 8
    forget_user_file()
    assert f"pass {' '.join(USER_FLAGS)}" in run_cli("--resume", "run")[2]
    assert "my_env" not in sys.modules
    other_flags = ["--env-id", "my_env:Other-v0", *USER_FLAGS[2:]]
    assert "trained on Mine-v0 with DoubleReward, not on Other-v0" in run_cli("--resume", "run", *other_flags)[2]
    assert "cannot change on resume" in run_cli("--resume", "run", *USER_FLAGS, "--env-kwargs", "length=5")[2]
    assert run_cli("--resume", "run", *USER_FLAGS, "--env-kwargs", "length=4")[0] == 0


@pytest.mark.parametrize(
    ("env_id", "expected"), [("my_env:Absent-v0", "it registers Mine-v0, Other-v0"), ("CartPole", "Use CartPole-v0 or")]
)
def test_unknown_id_names_the_registered_ones(run_cli, forget_user_file, env_id, expected):
    assert expected in run_cli("--env-id", env_id)[2]


@pytest.mark.slow
def test_user_file_reaches_the_workers_of_a_study(tmp_path):
    (tmp_path / "my_env.py").write_text(USER_FILE)
    stdout = run_python(SCRIPT, *USER_FLAGS, *format_flags(SHORT_RUN), "--seeds", 0, cwd=tmp_path)
    assert "| 2.000 " in stdout
