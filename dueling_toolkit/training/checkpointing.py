"""Write a run's checkpoints and config.json."""

from typing import Any

from torch import nn

from dueling_carracing import Agent
from dueling_toolkit.agents.compatibility import compute_probe_q_values
from dueling_toolkit.agents.networks import copy_to_cpu
from dueling_toolkit.agents.provenance import describe_code
from dueling_toolkit.checkpoints.agent_state import encode_state
from dueling_toolkit.checkpoints.config import encode_config
from dueling_toolkit.checkpoints.reader import encode_checkpoint
from dueling_toolkit.checkpoints.records import FORMAT, Header, InactiveSetting
from dueling_toolkit.common.console import print_warning
from dueling_toolkit.common.errors import check_finite
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.run_directory import RunDirectory


class CheckpointWriter:
    def __init__(self, directory: RunDirectory, settings: Settings, agent: Agent) -> None:
        self.directory, self.agent = directory, agent
        self.header = Header(
            format=FORMAT,
            task=settings.task,
            settings=settings.to_dict(),
            settings_class=type(settings).__name__,
            agent_class=type(agent).__name__,
            code=describe_code(type(settings), type(agent)),
        )
        self.omitted_attributes: set[str] = set()

    def write_config(self, inactive: dict[str, InactiveSetting]) -> None:
        self.directory.write("config.json", encode_config(self.header, inactive))

    def write_checkpoint(self, name: str, network: nn.Module, step: int, **contents: Any) -> None:
        """Raise FloatingPointError, and keep the previous file, if a weight is not finite."""
        for parameter_name, parameter in (*network.named_parameters(), *self.agent.updating_net.named_parameters()):
            check_finite(parameter, parameter_name)
        probe_q_values = compute_probe_q_values(copy_to_cpu(network), self.agent.buffer.shape)
        policy = {"driver": network.state_dict(), "probe_q_values": probe_q_values}
        checkpoint: Any = {**self.header, "step": step, **policy, **contents}
        self.directory.write(name, encode_checkpoint(checkpoint))

    def encode_agent(self) -> dict[str, Any]:
        state, omitted = encode_state(self.agent.state_dict())
        for name in omitted.keys() - self.omitted_attributes:
            print_warning(f"a resume will not restore agent.{name}: {omitted[name]}; override Agent.state_dict")
        self.omitted_attributes |= omitted.keys()
        return state
