"""A task and networks whose values can be calculated by hand."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.tasks.settings import Settings

SCENE_COLOR = (255, 51, 0)


class CounterEnv(gym.Env):
    """The state counts the steps, and each step's reward is 1 plus the action."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    render_mode = "rgb_array"

    def __init__(self, length, action_count, fps):
        self.length, self.action_space = length, gym.spaces.Discrete(action_count)
        self.metadata = {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0 + action, self.count == self.length, False, {}

    def render(self):
        return np.full((20, 30, 3), SCENE_COLOR, np.uint8)


@dataclass(frozen=True)
class CounterSettings(Settings):
    """Training's rewards are ten times the score's."""

    task = "Counter"

    gamma: float = 0.5
    length: int = 4
    action_count: int = 3
    fps: float = 10.0

    def make_env(self, purpose):
        env = CounterEnv(self.length, self.action_count, self.fps)
        return gym.wrappers.TransformReward(env, lambda reward: 10 * reward) if purpose == "train" else env


class CounterNetwork(nn.Module):
    """The exact Q of the default CounterSettings for action 0, plus `bias`. Each further action is 1 lower."""

    def __init__(self, action_count, bias):
        super().__init__()
        self.offsets = nn.Parameter(bias - torch.arange(float(action_count)))

    def forward(self, states):
        return 20 * (1 - 0.5 ** (4 - states.clamp(max=4))) + self.offsets


def make_counter_policy(bias=0.0, **values):
    settings = CounterSettings(**values)
    return Policy(settings, CounterNetwork(settings.action_count, bias))
