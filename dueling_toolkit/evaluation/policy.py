"""Greedy policies from checkpoints."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from dueling_carracing import Agent, predict_q_values, to_batch
from dueling_toolkit.agents.compatibility import load_policy_weights
from dueling_toolkit.checkpoints.reader import find_checkpoint, read_checkpoint
from dueling_toolkit.checkpoints.records import Checkpoint, SettingValues
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.evaluation.bare_weights import adapt_bare_weights
from dueling_toolkit.tasks.construction import get_env_shapes, make_cpu_network
from dueling_toolkit.tasks.registry import find_agent_class, load_settings
from dueling_toolkit.tasks.settings import Settings


class Policy:
    """Map a state to its greedy action, or a batch of states to an array of actions."""

    def __init__(self, settings: Settings, network: nn.Module) -> None:
        self.settings, self.network = settings, network
        self.shape = get_env_shapes(settings).state_shape
        self.conditions: SettingValues = settings.get_nonstandard_settings()  # a report names these

    @property
    def controls(self) -> np.ndarray:
        return self.settings.controls  # type: ignore[attr-defined]  # only CarRacing has a table of actions

    def q_values(self, state: Any) -> Tensor:
        return predict_q_values(self.network, self.settings.preprocess(to_batch(state, self.shape)))

    def __call__(self, state: Any) -> Any:
        actions = self.q_values(state).argmax(1).numpy()
        return int(actions[0]) if np.shape(state) == self.shape else actions


def make_policy(
    checkpoint: Checkpoint,
    settings_class: type[Settings] = Settings,
    agent_class: type[Agent] = Agent,
    env_options: SettingValues | None = None,
) -> Policy:
    settings = load_settings(checkpoint, settings_class)
    recorded_agent_class = find_agent_class(checkpoint, agent_class)
    network = make_cpu_network(settings, recorded_agent_class or Agent)
    try:
        load_policy_weights(network, checkpoint, get_env_shapes(settings).input_shape)
    except UsageError as error:
        if recorded_agent_class:
            raise
        raise UsageError(f"{error}; pass --agent-class FILE.py:{checkpoint['agent_class']}") from None
    policy = Policy(settings.with_environment(env_options or {}), network)
    if "imported_from" in checkpoint:
        policy.conditions |= adapt_bare_weights(settings, network, checkpoint)
    return policy


def load_policy(
    path: str | Path, settings_class: type[Settings] = Settings, agent_class: type[Agent] = Agent, **env_options: Any
) -> Policy:
    """Open a checkpoint, a run directory's best checkpoint, or a file that holds the course's network."""
    path = find_checkpoint(path)
    checkpoint = read_checkpoint(path)
    with prefix_errors(path):
        return make_policy(checkpoint, settings_class, agent_class, env_options)
