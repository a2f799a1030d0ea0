"""Build the agent that a Settings object describes, and find where the result differs from it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from dueling_carracing import Agent, DuelingDQN
from dueling_toolkit.agents.compatibility import make_probe_states
from dueling_toolkit.agents.muon import MuonWithAdam
from dueling_toolkit.agents.replay import Priorities
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.system import get_memory_limit_bytes, select_device
from dueling_toolkit.tasks.attribute_usage import find_unread_settings
from dueling_toolkit.tasks.fields import get_field_specs
from dueling_toolkit.tasks.settings import AGENT_PARAMETERS, EffectiveValue, Settings

BATCH_COPIES = 4  # float32 copies of a batch's states during an update, activations included
# Settings that only make_network reads, each with two values to compare.
NETWORK_SETTINGS: dict[str, tuple[Any, Any]] = {
    "dueling": (False, True),
    "advantage": ("mean", "max"),
    "layer_norm": (False, True),
    "standardise": (False, True),
    "pool_input": (False, True),
    "center_input": (False, True),
    "hidden_size": (16, 32),
}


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


def estimate_buffer_bytes(capacity: int, shape: Sequence[int]) -> int:
    """Return the size of a full Memory of overlapping stacks, with its indices and priorities."""
    depth, frame_bytes = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, 4 * shape[0])
    return int(capacity * (1.05 * (frame_bytes + 8) + 8 * depth + 33))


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
    if settings.buffer_size < settings.num_envs:
        raise UsageError(f"--buffer-size must be at least --num-envs ({settings.num_envs}), not {settings.buffer_size}")


def make_agent(settings: Settings, agent_class: type[Agent] = Agent) -> Agent:
    _, shape, action_count = get_env_shapes(settings)
    check_memory(settings, shape)
    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed)
    kwargs = {parameter: getattr(settings, name) for parameter, name in AGENT_PARAMETERS.items()}
    kwargs |= {"network": settings.make_network(shape, action_count), "device": select_device(settings.device).type}
    if settings.optimizer == "muon":
        kwargs["optimizer"] = functools.partial(MuonWithAdam, action_count=action_count)
    agent = agent_class.__new__(agent_class)
    vars(agent)["settings"] = settings  # before __init__, so that a subclass can read its own settings there
    agent_class.__init__(agent, shape, action_count, **kwargs | settings.get_agent_kwargs())
    if settings.priority and hasattr(agent.buffer, "priorities") and not agent.buffer.priorities:
        agent.buffer.priorities = Priorities(agent.buffer.capacity, settings.priority)
    return agent


@contextlib.contextmanager
def preserve_rngs() -> Iterator[None]:
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        np.random.set_state(numpy_state)


def make_cpu_network(settings: Settings, agent_class: type[Agent] = Agent) -> nn.Module:
    """Return the policy's network in float32 and evaluation mode. An Agent subclass can replace it in __init__."""
    settings = settings.from_values(settings.get_values() | {"device": "cpu", "bf16": False})
    with preserve_rngs():
        if agent_class.__init__ is not Agent.__init__:
            return make_agent(settings.with_values(buffer_size=settings.num_envs), agent_class).updating_net.eval()
        _, shape, action_count = get_env_shapes(settings)
        torch.manual_seed(settings.seed)
        return settings.make_network(shape, action_count).eval()


@torch.no_grad()
def find_ignored_network_settings(settings: Settings, agent: Agent) -> dict[str, EffectiveValue]:
    """Return the network settings that change nothing, as with a custom network. They are found by trial."""
    network_name, effective_values = type(agent.updating_net).__name__, {}
    states = make_probe_states(agent.buffer.shape)
    is_built_in = type(settings).make_network.__module__.startswith(("dueling_toolkit.", "experiments."))
    is_built_in &= type(agent).__init__ is Agent.__init__
    for name, values in NETWORK_SETTINGS.items():
        if name not in get_field_specs(type(settings)) or (is_built_in and name not in settings.explicit_names):
            continue
        variants = (settings.from_values(settings.get_values() | {name: value}) for value in values)
        first, second = (make_cpu_network(variant, type(agent))(states) for variant in variants)
        if torch.equal(first, second):
            effective_values[name] = EffectiveValue(
                False if values[0] is False else None, f"the network {network_name} ignores it"
            )
    if not isinstance(agent.updating_net, DuelingDQN):
        reason = f"the network {network_name} is not a DuelingDQN"
        effective_values |= {"rescale_gradient": EffectiveValue(False, reason), "bf16": EffectiveValue(False, reason)}
    return effective_values


def find_agent_values(settings: Settings, agent: Agent) -> dict[str, EffectiveValue]:
    """Return the values that a new `agent` has for its settings, which a subclass can have replaced."""
    attribute_names = ("double_q", "gamma", "epsilon", "epsilon_decay", "epsilon_min", "epsilon_drop", "max_grad_norm")
    values = {AGENT_PARAMETERS[name]: getattr(agent, name) for name in attribute_names}
    group = agent.optimizer.param_groups[0]
    values["learning_rate"] = float(group.get("initial_lr", group["lr"]))
    values["huber_delta"] = getattr(agent.loss_fn, "delta", None)
    values["buffer_size"] = agent.buffer.capacity
    values["n_steps"] = getattr(agent.buffer, "n_steps", 1)
    values["priority"] = getattr(getattr(agent.buffer, "priorities", None), "alpha", 0.0)
    optimizer_name = type(agent.optimizer).__name__.lower().removesuffix("withadam")
    values["optimizer"] = optimizer_name
    reason = f"{type(agent).__name__} sets its own value"
    effective_values = {name: EffectiveValue(np.asarray(value).item(), reason) for name, value in values.items()}
    if not settings.uses_bf16():
        effective_values["bf16"] = EffectiveValue(False, f"this {agent.device.type} device has no native bfloat16")
    return effective_values | find_ignored_network_settings(settings, agent) | find_unread_settings(type(agent))
