"""EnvPool and Stable-Baselines3 on CarRacing, configured as their users would."""

import copy
import time
from collections.abc import Callable
from typing import Any

import cv2
import envpool
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from dueling_carracing import SkipFrame, make_course_env
from dueling_toolkit.common.system import CORE_COUNT
from dueling_toolkit.envs.actions import resolve_action_table
from dueling_toolkit.envs.box2d import make_box2d_env
from dueling_toolkit.envs.seeds import FIRST_TRAINING_SEED
from dueling_toolkit.envs.simulator import MAX_FRAMES
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.scoring import run_episode

Snapshot = tuple[float, int, Callable[[int], float]]  # seconds, steps, and a function from a track's seed to its score


def measure_envpool_rate(laps: list[list[int]]) -> float:
    """Return frames per second for one environment on one thread, with the actions of `laps` and no preprocessing."""
    controls = resolve_action_table("stock")[:, None].astype(np.float32)
    env, start_time = envpool.make_gymnasium("CarRacing-v3", num_envs=1, num_threads=1), time.perf_counter()
    for lap in laps:
        env.reset()
        for action in np.repeat(lap, 4):
            env.step(controls[action])
    return 4 * sum(map(len, laps)) / (time.perf_counter() - start_time)


def to_zoo_frame(image: np.ndarray) -> np.ndarray:
    """Return RL Zoo's observation of CarRacing: gray (1, 64, 64)."""
    small = cv2.resize(np.ascontiguousarray(image), (64, 64), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)[None]


class EnvPoolVecEnv(VecEnv):
    """EnvPool's CarRacing behind Stable-Baselines3's interface, with RL Zoo's frame skip of 2."""

    def __init__(self, count: int) -> None:
        self.pool: Any = envpool.make_gymnasium("CarRacing-v3", num_envs=count, num_threads=CORE_COUNT, seed=2**30 + 1)
        super().__init__(count, gym.spaces.Box(0, 255, (1, 64, 64), np.uint8), self.pool.action_space)

    def reset(self) -> np.ndarray:
        return np.array([to_zoo_frame(image) for image in self.pool.reset()[0]])

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        images, rewards, terminated, truncated, _ = map(copy.copy, self.pool.step(self.actions))
        if len(running := np.flatnonzero(~(terminated | truncated)).astype(np.int32)):
            images[running], extra_rewards, terminated[running], truncated[running], _ = self.pool.step(
                self.actions[running], running
            )
            rewards[running] += extra_rewards
        frames, infos = np.array([to_zoo_frame(image) for image in images]), [dict[str, Any]() for _ in images]
        for index in np.flatnonzero(terminated | truncated):
            infos[index] = {"terminal_observation": frames[index].copy(), "TimeLimit.truncated": not terminated[index]}
            frames[index] = to_zoo_frame(self.pool.reset(np.array([index], np.int32))[0][0])
        return frames, rewards, terminated | truncated, infos

    def get_attr(self, *_: Any, **__: Any) -> list[Any]:
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr  # type: ignore[assignment]  # all are no-ops


def make_zoo_env() -> gym.Env:
    """Return PPO's observations and frame skip on Gymnasium's own environment, for scoring."""
    env: gym.Env = SkipFrame(make_box2d_env("stock", MAX_FRAMES, continuous=True), 2)
    space = gym.spaces.Box(0, 255, (64, 64), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda frame: to_zoo_frame(np.asarray(frame))[0], space)
    return gym.wrappers.FrameStackObservation(env, 2, padding_type="zero")


def train_with_snapshots(
    model: Any, make_scoring_env: Callable[[], gym.Env], snapshot_times: list[float], steps: int
) -> list[Snapshot]:
    """Train until the last of `snapshot_times`, and keep the policy's weights at each of them."""
    start_time, snapshots = time.monotonic(), list[Snapshot]()

    def on_step(*_: Any) -> bool:
        if (seconds := time.monotonic() - start_time) > snapshot_times[len(snapshots)]:
            weights = copy.deepcopy(model.policy.state_dict())

            def score_track(seed: int) -> float:
                model.policy.load_state_dict(weights)
                with make_scoring_env() as env:
                    *_, last = run_episode(env, lambda state: model.predict(state, deterministic=True)[0][()], seed)
                return last.score

            snapshots.append((seconds, model.num_timesteps, score_track))
        return len(snapshots) < len(snapshot_times)

    torch.set_num_threads(CORE_COUNT)
    model.learn(steps, callback=on_step)
    model.env.close()
    return snapshots


def train_dqn(snapshot_times: list[float]) -> list[Snapshot]:
    """RL Zoo's Atari settings except gamma 0.95 and 3-step returns, with schedules shortened for a short run."""
    envs = SubprocVecEnv([make_course_env] * CORE_COUNT, start_method="spawn")
    schedule: dict[str, Any] = {"learning_starts": 500, "target_update_interval": 500, "exploration_final_eps": 0.05}
    schedule["exploration_fraction"] = 1e-5 * snapshot_times[-1]  # 10 steps per second of training
    schedule["train_freq"] = max(4 // CORE_COUNT, 1)
    model = DQN("CnnPolicy", envs, 1e-4, buffer_size=50_000, gamma=0.95, n_steps=3, seed=0, **schedule)
    envs.seed(FIRST_TRAINING_SEED)
    return train_with_snapshots(model, lambda: make_env("stock"), snapshot_times, 1_000_000)


def train_ppo(snapshot_times: list[float]) -> list[Snapshot]:
    """RL Zoo's CarRacing settings, with rollouts of 128 instead of 512 so that a short run gets some updates."""
    envs = VecNormalize(VecFrameStack(EnvPoolVecEnv(8), 2), norm_obs=False)
    network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.GELU, "net_arch": [256]}
    options: dict[str, Any] = {"n_steps": 128, "batch_size": 128, "use_sde": True, "sde_sample_freq": 4}
    torch.manual_seed(0)
    return train_with_snapshots(
        PPO("CnnPolicy", envs, 1e-4, policy_kwargs=network, **options), make_zoo_env, snapshot_times, 4_000_000
    )
