"""The lines that describe a run when it starts."""

from torch import nn

from dueling_carracing import Agent, DuelingDQN
from dueling_toolkit.checkpoints.records import InactiveSetting
from dueling_toolkit.common.errors import format_flag
from dueling_toolkit.tasks.construction import estimate_buffer_bytes, make_cpu_network
from dueling_toolkit.tasks.settings import Settings


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def format_inactive(inactive: dict[str, InactiveSetting]) -> list[str]:
    """Return one line per reason."""
    flags_by_reason: dict[str, list[str]] = {}
    for name, entry in inactive.items():
        is_off = entry["effective"] is None or entry["effective"] is False
        flag = format_flag(name) if is_off else f"{format_flag(name)} (runs as {entry['effective']})"
        flags_by_reason.setdefault(entry["reason"], []).append(flag)
    return [f"inactive: {', '.join(flags)}, since {reason}" for reason, flags in flags_by_reason.items()]


def format_run_summary(settings: Settings, agent: Agent, inactive: dict[str, InactiveSetting]) -> list[str]:
    network = agent.updating_net
    is_dueling = settings.dueling and "dueling" not in inactive
    has_base_target = type(agent).compute_target is Agent.compute_target and type(agent).update_net is Agent.update_net
    features = {"Dueling": is_dueling, "Double": agent.double_q and has_base_target, "DQN": True}
    name = " ".join(feature for feature, is_present in features.items() if is_present)
    is_custom = {
        type(agent).__name__: type(agent) is not Agent,
        type(network).__name__: not isinstance(network, DuelingDQN),
    }
    if custom_classes := [class_name for class_name in is_custom if is_custom[class_name]]:
        name += f" with {' and '.join(custom_classes)}"
    precision = "bfloat16" if settings.bf16 and "bf16" not in inactive else "float32"
    size = f"{count_parameters(network):,} parameters"
    if isinstance(network, DuelingDQN) and "dueling" not in inactive:
        other_settings = settings.from_values(settings.get_values() | {"dueling": not is_dueling})
        counts = {is_dueling: count_parameters(network)}
        counts[not is_dueling] = count_parameters(make_cpu_network(other_settings, type(agent)))
        size = f"{counts[True]:,} parameters with --dueling, {counts[False]:,} without"
    gigabytes = estimate_buffer_bytes(agent.buffer.capacity, agent.buffer.shape) / 1e9
    return [
        f"{name} on {agent.device}, in {precision}",
        f"{size}; replay memory {gigabytes:.2f} GB",
        *format_inactive(inactive),
    ]
