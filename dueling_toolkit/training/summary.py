"""The lines that describe a run when it starts."""

import dataclasses

from torch import nn

from dueling_carracing import Agent
from dueling_toolkit.agents.networks import MixedPrecisionDQN
from dueling_toolkit.agents.provenance import hash_code
from dueling_toolkit.agents.replay import estimate_buffer_bytes
from dueling_toolkit.checkpoints.records import CodeRecord, InactiveSetting
from dueling_toolkit.common.errors import format_flag
from dueling_toolkit.tasks.construction import make_cpu_network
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


def format_run_summary(settings: Settings, agent: Agent, code: CodeRecord) -> list[str]:
    """Name the algorithm only if no code replaces the script's."""
    size = f"{count_parameters(agent.updating_net):,} parameters"
    if code["overridden"]:
        name = f"{type(agent).__name__} with its own {', '.join(code['overridden'])} (source hash {hash_code(code)})"
    else:
        name = "Dueling " * settings.dueling + "Double " * settings.double_q + "DQN"
        other_count = count_parameters(make_cpu_network(dataclasses.replace(settings, dueling=not settings.dueling)))
        size += f" with --{'' if settings.dueling else 'no-'}dueling, {other_count:,} without"
    gigabytes = estimate_buffer_bytes(agent.buffer.capacity, agent.buffer.shape) / 1e9
    precision = "bfloat16" if isinstance(agent.updating_net, MixedPrecisionDQN) else "float32"
    return [f"{name} on {agent.device}, in {precision}", f"{size}; replay memory {gigabytes:.2f} GB"]
