"""The starting weights of --init-from."""

import torch

from dueling_carracing import Agent
from dueling_toolkit.agents.compatibility import is_same_fingerprint, load_policy_weights, make_probe_states
from dueling_toolkit.checkpoints.reader import find_checkpoint, read_checkpoint
from dueling_toolkit.checkpoints.records import StateDict
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.envs.actions import is_same_table
from dueling_toolkit.evaluation.policy import make_policy
from dueling_toolkit.tasks.construction import NETWORK_SETTINGS, get_env_shapes, make_cpu_network
from dueling_toolkit.tasks.settings import Settings


def format_differences(source: Settings, settings: Settings) -> str:
    """Name the settings that can explain why two networks differ."""
    before, after = source.get_values(), settings.get_values()
    names = [name for name in after if before.get(name, after[name]) != after[name]]
    names = [name for name in names if name in NETWORK_SETTINGS] or [
        name for name in names if name in settings.explicit_names
    ]
    differences = [f"{format_flag(name)} {before[name]}, not {after[name]}" for name in names if name != "init_from"]
    return "; ".join(differences) or f"the network of {type(source).__name__}, not of {type(settings).__name__}"


@torch.no_grad()
def load_initial_weights(settings: Settings, agent_class: type[Agent]) -> StateDict:
    """Return the weights of `settings.init_from`. Raise UsageError if they would be another policy in this run."""
    path = find_checkpoint(settings.init_from)
    checkpoint = read_checkpoint(path)
    with prefix_errors(path):
        settings.check_task(checkpoint["task"])
        source = make_policy(checkpoint, type(settings), agent_class)
        source_shapes, shapes = get_env_shapes(source.settings), get_env_shapes(settings)
        if source_shapes.action_count != shapes.action_count:
            raise UsageError(f"it has {source_shapes.action_count} actions, and this run has {shapes.action_count}")
        if not is_same_table(source.controls, settings.controls):
            raise UsageError(
                f"its actions are {source.controls.tolist()}, and --actions is {settings.controls.tolist()}"
            )
        weights, network = source.network.state_dict(), make_cpu_network(settings, agent_class)
        checkpoint["driver"] = weights  # with any conversion of the pixel range
        try:
            load_policy_weights(network, checkpoint)
            states = make_probe_states(shapes.input_shape)
            if not is_same_fingerprint(source.network(states).flatten().tolist(), network(states).flatten().tolist()):
                raise UsageError("its weights give different Q-values in this run's network")
        except UsageError as error:
            raise UsageError(f"{error}; it was trained with {format_differences(source.settings, settings)}") from None
    return weights
