import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from dueling_carracing import train
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.training.run import Run
from tests.helpers import flatten_weights, load_checkpoint, train_run
from tests.training.support import train_until_interrupted

SHORT_RUN = {
    "total_steps": 80,
    "num_envs": 2,
    "learning_starts": 8,
    "train_frequency": 8,
    "batch_size": 8,
    "buffer_size": 100,
    "max_episode_steps": 30,
    "eval_freq": 40,
    "eval_episodes": 2,
    "workers": 0,
    "threads": 1,
}


class RgbEnv(gym.Env):
    """Gray levels count the steps, and the reward is the action, which starts at -1."""

    observation_space = gym.spaces.Box(0, 255, (40, 60, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = np.zeros((40, 60, 3), np.uint8)
        return self.frame, {}

    def step(self, action):
        self.frame = self.frame + 50
        return self.frame, float(action), bool(self.frame.max() == 250), False, {}


@pytest.fixture(autouse=True)
def register_rgb_env(monkeypatch):
    monkeypatch.setitem(gym.registry, "Rgb-v0", gym.envs.registration.EnvSpec("Rgb-v0", RgbEnv))


@pytest.mark.parametrize(
    ("env_id", "shape"),
    [
        ("CartPole-v1", (4,)),
        ("FrozenLake-v1", (16,)),
        ("Taxi-v4", (500,)),
        ("Blackjack-v1", (45,)),
        ("Rgb-v0", (4, 84, 84)),
    ],
)
def test_task_trains_validates_resumes_and_scores(tmp_path, env_id, shape):
    stopped = train_until_interrupted(48, GymTask(env_id=env_id, **SHORT_RUN), tmp_path)
    run = Run.resume(tmp_path)
    torch.testing.assert_close(flatten_weights(run), flatten_weights(stopped))
    train(run)
    assert run.agent.buffer.shape == shape
    assert [row["step"] for row in run.log.rows if row["validation_score"] is not None] == [40, 80]
    assert evaluate(load_policy(tmp_path), 2)["conditions"] == {"env_id": env_id, "max_episode_steps": 30}


def test_score_equals_return_in_plain_gymnasium_loop(tmp_path):
    train_run(GymTask(env_id="CartPole-v1", **SHORT_RUN), tmp_path)
    policy, env = load_policy(tmp_path), gym.make("CartPole-v1", max_episode_steps=30)
    (state, _), rewards, endings = env.reset(seed=3), [], ()
    while not any(endings):
        state, reward, *endings, _ = env.step(policy(state))
        rewards.append(reward)
    assert evaluate(policy, 1, seed=3)["mean"] == sum(rewards)


@pytest.mark.slow
def test_cartpole_training_exceeds_random_policy(tmp_path):
    train_run(GymTask(env_id="CartPole-v1", total_steps=30_000, epsilon_drop=1e-4, workers=0, threads=1), tmp_path)
    assert evaluate(load_policy(tmp_path), 10)["mean"] > 100  # a random policy scores 22


def test_discrete_observation_becomes_one_hot_vector():
    env = GymTask(env_id="FrozenLake-v1").make_env("train")
    np.testing.assert_array_equal(env.reset(seed=0)[0], np.eye(16, dtype=np.float32)[0], strict=True)


def test_rgb_observations_become_gray_stacks():
    env = GymTask(env_id="Rgb-v0").make_env("train")
    env.reset(seed=0)
    state = [env.step(0) for _ in range(2)][-1][0]
    assert (state.shape, state.dtype) == ((4, 84, 84), np.uint8)
    np.testing.assert_allclose(state.mean((1, 2)), [0, 0, 50, 100], atol=1)


def test_action_indices_are_offset_by_start_of_action_space():
    env = GymTask(env_id="Rgb-v0").make_env("train")
    env.reset(seed=0)
    assert [env.step(action)[1] for action in range(3)] == [-1, 0, 1]


@pytest.mark.parametrize(
    ("env_id", "expected_message"),
    [("Pendulum-v1", "discrete actions.*Box"), ("Missing-v0", "--env-id Missing-v0"), ("absent:Task-v0", "absent")],
)
def test_unusable_env_id_is_rejected(tmp_path, env_id, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        Run(GymTask(env_id=env_id), tmp_path)


@pytest.mark.parametrize(
    "open_checkpoint",
    [load_policy, Run.resume, lambda path: Run(GymTask.create(init_from=path), path.parent / "new")],
    ids=["load_policy", "resume", "init_from"],
)
def test_checkpoint_never_imports_env_module(tmp_path, monkeypatch, open_checkpoint):
    train_until_interrupted(2, GymTask(env_id="CartPole-v1", **SHORT_RUN), tmp_path)
    (tmp_path / "config.json").unlink()
    (tmp_path / "untrusted_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = load_checkpoint(tmp_path / "last.pt")
    checkpoint["settings"]["env_id"] = "untrusted_module:Custom-v0"
    torch.save(checkpoint, tmp_path / "last.pt")
    with pytest.raises(UsageError, match="pass --env-id untrusted_module:Custom-v0"):
        open_checkpoint(tmp_path / "last.pt")
    assert "untrusted_module" not in sys.modules


@pytest.mark.parametrize(
    ("env_id", "expected"), [("CartPole-v1", (5, 256)), ("Blackjack-v1", (3, 256)), ("Rgb-v0", (8, 96))]
)
def test_defaults_follow_the_kind_of_observation(env_id, expected):
    settings = GymTask.create(env_id=env_id)
    assert (settings.n_steps, settings.batch_size) == expected
