"""Build the agent that a Settings object describes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from dueling_carracing import Agent
from dueling_toolkit.agents.muon import MuonWithAdam
from dueling_toolkit.agents.replay import PrioritizedMemory, estimate_buffer_bytes
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.system import get_memory_limit_bytes, select_device
from dueling_toolkit.envs.seeds import seed_global_rngs
from dueling_toolkit.tasks.settings import AGENT_PARAMETERS, Settings

BATCH_COPIES = 4  # float32 copies of a batch's states during an update, activations included


class EnvShapes(NamedTuple):
    state_shape: tuple[int, ...]
    input_shape: tuple[int, ...]  # after Settings.preprocess
    action_count: int


def get_env_shapes(settings: Settings) -> EnvShapes:
    with settings.make_env("score") as env:
        states: Any = env.observation_space
        actions = env.action_space
    if not isinstance(actions, gym.spaces.Discrete) or actions.start:
        raise UsageError(f"DQN needs Discrete actions that start at 0, and this task has {actions}")
    if not isinstance(states, gym.spaces.Box) or (len(states.shape) != 1 and states.dtype != np.uint8):
        raise UsageError(f"states must be uint8 images or flat vectors, and this task has {states}")
    zero_observation = np.zeros((1, *states.shape), states.dtype)
    return EnvShapes(states.shape, settings.preprocess(zero_observation).shape[1:], int(actions.n))


def check_memory(settings: Settings, shape: Sequence[int]) -> None:
    limit, buffer_bytes = get_memory_limit_bytes(), estimate_buffer_bytes(settings.buffer_size, shape)
    batch_bytes = 4 * BATCH_COPIES * settings.batch_size * math.prod(shape)
    if buffer_bytes + batch_bytes > limit:
        flag = "--buffer-size" if buffer_bytes > batch_bytes else "--batch-size"
        raise UsageError(
            f"--buffer-size {settings.buffer_size} needs {buffer_bytes / 1e9:.2f} GB and --batch-size "
            f"{settings.batch_size} needs {batch_bytes / 1e9:.2f} GB, "
            f"over the limit of {limit / 1e9:.2f} GB; lower {flag}"
        )
    if settings.buffer_size < (minimum := settings.n_steps * settings.num_envs):
        raise UsageError(
            f"--buffer-size {settings.buffer_size} is under --n-steps times --num-envs, which is {minimum}"
        )


def make_agent(settings: Settings, agent_class: type[Agent] = Agent) -> Agent:
    _, shape, action_count = get_env_shapes(settings)
    check_memory(settings, shape)
    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed)
    kwargs = {parameter: getattr(settings, name) for parameter, name in AGENT_PARAMETERS.items()}
    network = kwargs["network"] = settings.make_network(shape, action_count)
    has_convolutions = any(parameter.ndim > 2 for parameter in network.parameters())
    kwargs["device"] = select_device(settings.device, prefers_accelerator=has_convolutions or settings.bf16).type
    if settings.optimizer == "muon":
        kwargs["optimizer"] = functools.partial(MuonWithAdam, action_count=action_count)
    if settings.priority or settings.n_steps > 1:
        options: Any = {"n_steps": settings.n_steps, "gamma": settings.gamma, "alpha": settings.priority}
        kwargs["memory"] = functools.partial(PrioritizedMemory, **options)
    agent = agent_class.__new__(agent_class)
    vars(agent)["settings"] = settings  # before __init__, so that a subclass can read its own settings there
    agent_class.__init__(agent, shape, action_count, **kwargs | settings.get_agent_kwargs())
    if isinstance(agent.buffer, PrioritizedMemory):  # only now, since a subclass can set its own gamma or memory
        agent.buffer.gamma = agent.gamma
        agent.gamma **= agent.buffer.n_steps
    return agent


def make_cpu_network(settings: Settings, agent_class: type[Agent] = Agent) -> nn.Module:
    """Return the policy's network in float32 and evaluation mode. An Agent subclass can replace it in __init__."""
    settings = dataclasses.replace(settings, device="cpu", bf16=False, buffer_size=settings.n_steps * settings.num_envs)
    with torch.random.fork_rng(devices=[]), seed_global_rngs(settings.seed):
        if agent_class.__init__ is not Agent.__init__:
            return make_agent(settings, agent_class).updating_net.eval()
        return settings.make_network(*get_env_shapes(settings)[1:]).eval()
