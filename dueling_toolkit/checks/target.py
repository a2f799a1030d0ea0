"""Recover the TD target from the gradients of update_net, whatever its loss.

Both networks are replaced by tables. The gradient at Q(s, a) changes its sign where Q(s, a) equals the target, so
bisection finds the target of each transition.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dueling_toolkit.checks.probes import BATCH_SIZE, AgentFactory, disable_optimizers, replace_forward, update_agent
from dueling_toolkit.checks.results import MismatchError, UntestableError, format_values, require_attributes
from dueling_toolkit.checks.states import decode_states, to_array
from dueling_toolkit.checks.target_causes import (
    ACTIONS,
    FROZEN,
    NEXT_STATES,
    ONLINE,
    STATES,
    compute_targets,
    find_causes,
)

GAMMA = 0.8
MAX_Q = 8.0
BISECTION_COUNT = 15
MAX_ATTEMPTS = 30
BROADCASTING = "broadcasting: shapes (B, 1) and (B,), or an index such as [:, actions], make a (B, B) tensor"


class BroadcastDetector(TorchFunctionMode):
    has_broadcast = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        shapes = [value.shape for value in (*args, result) if isinstance(value, Tensor)]
        is_square = any(shape.count(BATCH_SIZE) > 1 for shape in shapes)
        is_mixed_loss = "loss" in getattr(function, "__name__", "") and {(BATCH_SIZE,), (BATCH_SIZE, 1)} <= set(shapes)
        self.has_broadcast |= is_square or is_mixed_loss
        return result


class TargetProbe:
    """Runs update_net on one batch, with tables for networks."""

    def __init__(self, agent: Any, patches: contextlib.ExitStack) -> None:
        self.agent, self.online = agent, ONLINE
        self.gradients = np.zeros((2, *ONLINE.shape))  # at the outputs of updating_net and frozen_net
        self.sampled_states: set[int] = set()
        self.get_batch = functools.cache(agent.buffer.get)
        patches.enter_context(replace_forward(agent, self.look_up))
        patches.enter_context(disable_optimizers(agent))
        patches.enter_context(mock.patch.object(type(agent.buffer), "get", self.copy_batch))

    def copy_batch(self, *arguments: Any, **options: Any) -> Any:
        return copy.deepcopy(self.get_batch(*arguments, **options))

    def look_up(self, network: nn.Module, states: Tensor) -> Tensor:
        numbers, is_frozen = decode_states(states), network is self.agent.frozen_net
        if not set(numbers) <= set(range(len(ONLINE))):
            raise UntestableError("the states are altered beyond recognition before they reach the network")
        self.sampled_states.update(numbers)
        output = torch.tensor((FROZEN if is_frozen else self.online)[numbers], dtype=torch.float32).to(states.device)
        output = output + 0 * sum(parameter[(0,) * parameter.ndim] for parameter in network.parameters())
        if output.requires_grad:
            output.register_hook(lambda gradient: np.add.at(self.gradients[+is_frozen], numbers, to_array(gradient)))
        return output

    def measure_gradients(self, q_values: Any) -> np.ndarray:
        """Return the gradient of each transition, with Q(s, a) at `q_values`."""
        self.online = ONLINE.copy()
        self.online[STATES] += (q_values - ONLINE[STATES, ACTIONS])[:, None]
        self.gradients[:] = 0
        self.sampled_states.clear()
        update_agent(self.agent)
        return self.gradients[0, STATES, ACTIONS]

    def select_batch(self) -> None:
        """Keep a batch that has every transition."""
        for _ in range(MAX_ATTEMPTS):
            self.get_batch.cache_clear()
            self.measure_gradients(MAX_Q)
            if len({number // 2 for number in self.sampled_states}) == len(STATES):
                break
        else:
            raise UntestableError("update_net does not call the networks on a small memory's transitions")
        if not self.gradients.any():
            raise UntestableError("no gradient reaches the networks")

    def find_targets(self) -> np.ndarray:
        low, high = np.full(len(STATES), -MAX_Q), np.full(len(STATES), MAX_Q)
        for _ in range(MAX_ATTEMPTS * BISECTION_COUNT):
            middle = (low + high) / 2
            is_above = self.measure_gradients(middle) >= 0
            is_sampled = np.isin(STATES, list(self.sampled_states))
            low, high = np.where(is_sampled & ~is_above, middle, low), np.where(is_sampled & is_above, middle, high)
            if (high - low).max() <= 2 * MAX_Q / 2**BISECTION_COUNT:
                return (low + high) / 2
        raise UntestableError("update_net does not sample every transition")


def verify_prediction(probe: TargetProbe, has_broadcast: bool) -> None:
    """The loss must pull updating_net's Q(s, a), and no other action's value, towards a target."""
    gradients_above = probe.measure_gradients(MAX_Q)
    is_trained = probe.gradients[0, STATES] != 0
    if not is_trained.any():
        cause = "Q(s, a) is detached, or is computed by frozen_net or on the next state"
        raise MismatchError("a gradient at updating_net(s)", "none", cause)
    for action, row in zip(ACTIONS, is_trained, strict=True):
        if (actual := np.flatnonzero(row).tolist()) != [action] and (actual or not is_trained[:, action].any()):
            cause = BROADCASTING if has_broadcast else "Q(s, a) is not indexed by the stored action"
            raise MismatchError(f"a gradient at the stored action {action} only", f"the actions {actual}", cause)
    gradients_below = probe.measure_gradients(-MAX_Q)
    if (gradients_above < 0).all() or (gradients_below > 0).all():
        cause = "the loss is negated, or is a signed difference with no square or absolute value"
        raise MismatchError("a loss that pulls Q(s, a) towards the target", "one that pushes it away", cause)


def check_target(factory: AgentFactory, double_q: bool) -> None:
    is_always_double = double_q and factory.get_default("double_q") is None
    options: dict[str, Any] = {} if is_always_double else {"double_q": double_q}
    if factory.get_default("gamma") is not None:  # otherwise update_net may read a global constant
        options["gamma"] = GAMMA
    agent = factory.make_filled_agent(**options)
    if "gamma" not in options:
        require_attributes(agent, "gamma")
    gamma = float(options.get("gamma") or agent.gamma)
    with contextlib.ExitStack() as patches:
        probe = TargetProbe(agent, patches)
        probe.select_batch()
        with BroadcastDetector() as detector:
            probe.measure_gradients(MAX_Q)
        verify_prediction(probe, detector.has_broadcast)
        targets = probe.find_targets()
    causes = find_causes(targets, getattr(agent, "double_q", True) if is_always_double else double_q, gamma)
    if causes == []:
        return
    if detector.has_broadcast:
        causes = [BROADCASTING]
    elif not probe.sampled_states & set(NEXT_STATES):
        causes = causes or ["the target uses the state s, not the next state"]
    expected = f"the targets {format_values(compute_targets(double_q, gamma))} (gamma {gamma}, the last two terminal)"
    cause = ", and ".join(causes or ["the target is not r + gamma * (1 - terminated) * Q(s', a')"])
    raise MismatchError(expected, format_values(targets), cause)


def check_target_gradient(factory: AgentFactory) -> None:
    for options in [{}] if factory.get_default("double_q") is None else [{"double_q": True}, {"double_q": False}]:
        with contextlib.ExitStack() as patches:
            probe = TargetProbe(factory.make_filled_agent(**options), patches)
            probe.select_batch()
        for name, gradients in zip(("updating_net", "frozen_net"), probe.gradients, strict=True):
            if gradients[NEXT_STATES].any() and probe.gradients[0, STATES].any():
                cause = "gradients flow through the target, which needs torch.no_grad() or detach()"
                raise MismatchError("a constant target", f"a gradient at {name}(next state)", cause)
