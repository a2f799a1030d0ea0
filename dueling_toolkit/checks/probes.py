"""Build a student's Agent, and replace its networks and its optimizer by stand-ins."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from dueling_toolkit.checks.memory import add_transitions, sample_transitions, verify_fields
from dueling_toolkit.checks.results import UntestableError, call_form, require_attributes
from dueling_toolkit.checks.states import ACTION_COUNT, StateFormat, Transition

BATCH_SIZE = 17  # no other axis has this length
TRANSITIONS = [
    Transition(0, 1, 0.25, 1, False),
    Transition(2, 3, -0.5, 3, False),
    Transition(4, 0, 0.75, 5, False),
    Transition(6, 4, -0.35, 7, True),
    Transition(8, 2, 0.6, 9, True),
]
REPEAT_COUNT = 4  # sampling without replacement needs BATCH_SIZE transitions


class AgentFactory(NamedTuple):
    agent_class: type
    state_format: StateFormat

    def get_default(self, name: str) -> Any:
        parameter = inspect.signature(self.agent_class).parameters.get(name)
        return parameter and parameter.default

    def make_agent(self, **options: Any) -> Any:
        """Pass each option to the constructor if it accepts it, or else set the attribute of that name."""
        parameters = inspect.signature(self.agent_class).parameters
        accepts_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        options = {"capacity": REPEAT_COUNT * len(TRANSITIONS)} | options
        if "double_q" in parameters:
            options.setdefault("double_q", True)
        accepted = {name: value for name, value in options.items() if accepts_all or name in parameters}
        agent = call_form(self.agent_class, self.state_format.shape, ACTION_COUNT, **accepted)
        require_attributes(agent, "updating_net", "frozen_net")
        for name in options.keys() - accepted.keys() - {"capacity"}:
            require_attributes(agent, name)
            setattr(agent, name, options[name])
        return agent

    def make_filled_agent(self, **options: Any) -> Any:
        """Return an agent whose memory holds TRANSITIONS. Faults that other checks report are bypassed."""
        agent = self.make_agent(**options)
        require_attributes(agent, "buffer", "update_net")
        if agent.frozen_net is agent.updating_net:
            agent.frozen_net = copy.deepcopy(agent.updating_net)
        try:
            add_transitions(agent.buffer, (REPEAT_COUNT + 1) * TRANSITIONS, self.state_format)
            with contextlib.suppress(UntestableError):
                sampled = sample_transitions(agent.buffer, 20)
                verify_fields(sampled, TRANSITIONS)
                assert {row.state for row in sampled} == {row.state for row in TRANSITIONS}
        except UntestableError:
            raise
        except Exception:
            agent.buffer = ReferenceMemory(self.state_format)
        if getattr(agent.buffer, "__dict__", {}).get("count", 0) > getattr(agent.buffer, "capacity", math.inf):
            agent.buffer.count *= 10**5 + 1  # it counts all additions, so this passes any warm-up in update_net
        return agent


class ReferenceMemory:
    """Serves TRANSITIONS in the chapter's format, in place of a faulty Memory."""

    count = capacity = BATCH_SIZE

    def __init__(self, state_format: StateFormat) -> None:
        self.state_format = state_format._replace(dtype="float32", is_scaled=True)

    def __len__(self) -> int:
        return self.count

    def get(self, batch_size: int) -> tuple[Tensor, ...]:
        rows = (TRANSITIONS * batch_size)[:batch_size]
        states, actions, rewards, next_states, flags = zip(*rows, strict=True)
        s0, s1 = (
            torch.stack([torch.from_numpy(self.state_format.make_state(number)) for number in numbers])
            for numbers in (states, next_states)
        )
        return s0, torch.tensor(actions), torch.tensor(rewards), s1, torch.tensor(flags).float()


def update_agent(agent: Any) -> None:
    try:
        call_form(agent.update_net, BATCH_SIZE)
    except Exception as error:
        if isinstance(agent.buffer, ReferenceMemory) and not isinstance(error, NotImplementedError):
            raise UntestableError("it needs a Memory that passes its checks") from None
        raise


@contextlib.contextmanager
def replace_forward(agent: Any, compute_output: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
    """Replace both networks' `forward` in their class, which also covers a direct call and a later deepcopy."""

    def make_forward(original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(network: nn.Module, *arguments: Any, **options: Any) -> Any:
            if network is agent.updating_net or network is agent.frozen_net:
                return compute_output(network, [*arguments, *options.values()][0])
            return original(network, *arguments, **options)

        return forward

    with contextlib.ExitStack() as patches:
        for network_class in {type(agent.updating_net), type(agent.frozen_net)}:
            patches.enter_context(mock.patch.object(network_class, "forward", make_forward(network_class.forward)))
        yield


def skip_call(*arguments: Any, **options: Any) -> None:
    """Unlike a Mock, this keeps no references to its arguments."""


@contextlib.contextmanager
def disable_optimizers(agent: Any) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for optimizer in vars(agent).values():
            if isinstance(optimizer, torch.optim.Optimizer):
                patches.enter_context(mock.patch.object(optimizer, "step", skip_call))
        yield
