"""Gymnasium's control tasks: scores, and the time to each reward threshold beside Stable-Baselines3's DQN."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from dueling_carracing import train
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.envs.seeds import FIRST_TRAINING_SEED
from dueling_toolkit.evaluation.rollouts import get_scores, run_greedy_episodes
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.study import Study, train_and_score
from dueling_toolkit.training.sweep import raise_on_failures
from experiments.benchmarks.harness import Context

TASKS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("CartPole-v1", "MountainCar-v0", "Acrobot-v1", "LunarLander-v3", "Taxi-v4", "FrozenLake-v1"), {}),
    "minigrid:MiniGrid-Empty-Random-6x6-v0": {"env_wrapper": "minigrid.wrappers:ImgObsWrapper"},
    # The defaults were not tuned on the following.
    **dict.fromkeys(("Blackjack-v1", "CliffWalking-v1", "minatar:MinAtar/Breakout-v1"), {}),
}
CHECK_SECONDS = 2
PEER_TIME_FACTOR = 3  # Stable-Baselines3's timeout, as a multiple of our time
# RL Zoo's hyperparams/dqn.yml. All four use two hidden layers of 256 units.
ZOO_NAMES = (
    "total_timesteps",
    "learning_rate",
    "batch_size",
    "buffer_size",
    "learning_starts",
    "gamma",
    "target_update_interval",
    "train_freq",
    "gradient_steps",
    "exploration_fraction",
    "exploration_final_eps",
)
ZOO_VALUES = {
    "CartPole-v1": (50_000, 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
    "MountainCar-v0": (120_000, 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
    "Acrobot-v1": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
    "LunarLander-v3": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
}


class ThresholdTimer:
    """Every CHECK_SECONDS of training, test a greedy policy on 10 validation episodes, and confirm a pass on 100."""

    def __init__(self, env_id: str, timeout_seconds: float = math.inf) -> None:
        self.settings, self.threshold = GymTask(env_id=env_id), gym.spec(env_id).reward_threshold
        self.seconds, self.resume_time = 0.0, time.perf_counter()
        self.timeout_seconds = timeout_seconds
        self.has_passed = False

    def should_stop(self, network: torch.nn.Module) -> bool:
        if (elapsed := time.perf_counter() - self.resume_time) < CHECK_SECONDS:
            return False
        self.seconds += elapsed
        means = (get_scores(run_greedy_episodes(self.settings, network, count)).mean() for count in (10, 100))
        self.has_passed = all(mean >= self.threshold for mean in means)
        self.resume_time = time.perf_counter()  # the tests' own time does not count
        return self.has_passed or self.seconds > self.timeout_seconds

    def format_seconds(self) -> str:
        return f"{self.seconds:.0f}" if self.has_passed else f"over {self.seconds:.0f}"


def time_trainer(context: Context, env_id: str) -> ThresholdTimer:
    def stop_at_threshold(run: Run) -> None:
        if timer.should_stop(run.average.network):
            raise KeyboardInterrupt

    settings = GymTask(env_id=env_id, eval_freq=2**30, threads=1, device="cpu")
    run = Run(settings, context.make_directory(), on_step=stop_at_threshold)
    timer = ThresholdTimer(env_id)
    with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(None):
        train(run)
    return timer


def time_stable_baselines(env_id: str, timeout_seconds: float) -> ThresholdTimer:
    from stable_baselines3 import DQN

    options: dict[str, Any] = dict(zip(ZOO_NAMES, ZOO_VALUES[env_id], strict=True))
    total_steps = options.pop("total_timesteps")
    model = DQN("MlpPolicy", env_id, policy_kwargs={"net_arch": [256, 256]}, seed=0, device="cpu", **options)
    model.get_env().seed(FIRST_TRAINING_SEED)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    timer = ThresholdTimer(env_id, timeout_seconds)
    model.learn(total_steps, callback=lambda *_: not timer.should_stop(model.q_net))
    return timer


def measure_thresholds(context: Context) -> Iterator[CsvRow]:
    for env_id in ZOO_VALUES:
        timer = time_trainer(context, env_id)
        peer_timer = time_stable_baselines(env_id, PEER_TIME_FACTOR * timer.seconds)
        times = {"our seconds": timer.format_seconds(), "SB3's seconds": peer_timer.format_seconds()}
        yield {"task": env_id, "reward threshold": gym.spec(env_id).reward_threshold, **times}


def measure_scores(context: Context) -> Iterator[CsvRow]:
    variants = {
        env_id.rpartition(":")[2]: GymTask.create(env_id=env_id, **options) for env_id, options in TASKS.items()
    }
    study = Study(variants, range(context.seed_count), context.make_directory())
    raise_on_failures(study.run(train_and_score))
    for label in variants:
        scores = {f"seed {seed}": float(f"{score:.4g}") for seed, score in study.read_scores(label).items()}
        seconds = np.mean([rows[-1]["seconds"] for rows in study.read_logs(label).values()])
        yield {"task": label, **scores, "mean seconds of training": round(seconds)}
