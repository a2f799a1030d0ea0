"""The starting weights of --init-from."""

from dueling_carracing import Agent
from dueling_toolkit.agents.compatibility import compute_probe_q_values, load_policy_weights
from dueling_toolkit.agents.networks import copy_to_cpu
from dueling_toolkit.checkpoints.reader import find_checkpoint, read_checkpoint
from dueling_toolkit.checkpoints.records import StateDict
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.evaluation.policy import make_policy
from dueling_toolkit.tasks.construction import get_env_shapes
from dueling_toolkit.tasks.precedence import MACHINE_SETTINGS
from dueling_toolkit.tasks.registry import load_settings
from dueling_toolkit.tasks.settings import Settings


def format_differences(source: Settings, settings: Settings) -> str:
    before, after = (
        source.get_values(),
        settings.get_values(("init_from", "start_e", "learning_rate", *MACHINE_SETTINGS)),
    )
    names = [name for name in after if before.get(name, after[name]) != after[name]]
    differences = [f"{format_flag(name)} {before[name]}, not {after[name]}" for name in names]
    return "; ".join(differences) or f"the network of {type(source).__name__}, not of {type(settings).__name__}"


def load_initial_weights(settings: Settings, agent: Agent) -> StateDict:
    """Return the weights of `settings.init_from`. Raise UsageError if they would be another policy in this run."""
    path = find_checkpoint(settings.init_from)
    checkpoint = read_checkpoint(path)
    with prefix_errors(path):
        settings.check_task(checkpoint["task"])
        source = load_settings(checkpoint, type(settings))
        _, source_shape, action_count = get_env_shapes(source)
        if action_count != agent.action_n:
            raise UsageError(f"it has {action_count} actions, and this run has {agent.action_n}")
        if (names := source.get_action_names(action_count)) != settings.get_action_names(action_count):
            raise UsageError(f"this run has other --actions than its own, which are {', '.join(names)}")
        if "probe_q_values" not in checkpoint:
            network = make_policy(checkpoint, type(settings), type(agent)).network
            checkpoint["driver"] = network.state_dict()  # with any conversion of the pixel range
            checkpoint["probe_q_values"] = compute_probe_q_values(network, source_shape)
        try:
            load_policy_weights(copy_to_cpu(agent.updating_net), checkpoint, agent.buffer.shape)
        except UsageError as error:
            raise UsageError(f"{error}; it was trained with {format_differences(source, settings)}") from None
    return checkpoint["driver"]
