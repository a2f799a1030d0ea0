"""Checks of take_action. To hold epsilon constant under any schedule, epsilon_min is set to the same value."""

import contextlib
import re
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.checks.probes import AgentFactory, replace_forward, update_agent
from dueling_toolkit.checks.results import MismatchError, UntestableError, call_form, require_attributes
from dueling_toolkit.checks.states import ACTION_COUNT

ONLINE, FROZEN = torch.tensor([[-0.3, -0.9, -0.5, -0.1, -0.7]]), torch.tensor([[0.2, 0.4, 0.9, 0.3, 0.5]])
GREEDY_ACTION = int(ONLINE.argmax())
NON_GREEDY_SHARE = 1 - 1 / ACTION_COUNT  # of uniformly random actions
ZERO = 1e-9  # a schedule can divide by epsilon or take its logarithm


class Rollout(NamedTuple):
    actions: np.ndarray
    epsilons: np.ndarray  # before the first call, and after each

    @property
    def non_greedy_rate(self) -> float:
        return float((self.actions != GREEDY_ACTION).mean())


def get_epsilon(agent: Any) -> float:
    try:
        return float(agent.epsilon)
    except (AttributeError, TypeError):
        return np.nan


def hold_epsilon(agent: Any, epsilon: float) -> None:
    """Make `agent.epsilon` ignore assignments, since a schedule can compute it from constants."""
    if "epsilon" in vars(agent):
        attributes = {"epsilon": property(lambda _: epsilon, lambda *_: None)}
        agent.__class__ = type(type(agent).__name__, (type(agent),), attributes)
    with contextlib.suppress(AttributeError):
        agent.buffer.count = 10**6  # past any warm-up of random actions


def take_actions(factory: AgentFactory, count: int, is_constant: bool = False, **options: Any) -> Rollout:
    agent, state = factory.make_agent(**options), factory.state_format.make_state(0)
    require_attributes(agent, "take_action")
    if is_constant:
        hold_epsilon(agent, options["epsilon"])
    action_space, actions, epsilons = gym.spaces.Discrete(ACTION_COUNT), [], [get_epsilon(agent)]

    def look_up(network: nn.Module, states: Tensor) -> Tensor:
        return (ONLINE if network is agent.updating_net else FROZEN).to(states.device, copy=True)

    with replace_forward(agent, look_up):
        for _ in range(count):
            action = call_form(agent.take_action, state)
            if not action_space.contains(action):
                causes = {
                    Tensor: "the action is a tensor, which needs .item()",
                    float | np.floating: "the best Q-value (max) is returned, not its index (argmax)",
                    int | np.integer: "the random action's upper bound is wrong",
                    object: "take_action does not return one integer",
                }
                cause = next(cause for kind, cause in causes.items() if isinstance(action, kind))
                raise MismatchError(f"an int from 0 to {ACTION_COUNT - 1}", repr(action), cause)
            actions.append(int(action))
            epsilons.append(get_epsilon(agent))
    return Rollout(np.array(actions), np.array(epsilons))


def check_exploration(factory: AgentFactory) -> None:
    greedy = take_actions(factory, 60, is_constant=True, epsilon=ZERO, epsilon_min=ZERO)
    uniform = take_actions(factory, 200, is_constant=True, epsilon=1.0, epsilon_min=1.0)
    if actual := sorted(set(greedy.actions.tolist()) - {GREEDY_ACTION}):
        is_random = len(set(greedy.actions)) > 1
        causes = {
            "the comparison with epsilon is inverted": is_random and len(set(uniform.actions)) == 1,
            "the draw that is compared with epsilon is not uniform on 0 to 1, or epsilon is not used": is_random,
            "frozen_net selects the action, where updating_net should": actual == [FROZEN.argmax()],
            "the worst action is selected (argmin)": actual == [ONLINE.argmin()],
            "the action is not the argmax over the action axis 1": True,
        }
        cause = next(cause for cause, is_match in causes.items() if is_match)
        raise MismatchError(f"the greedy action {GREEDY_ACTION} at epsilon 0", f"the actions {actual}", cause)
    if len(actual := sorted(set(uniform.actions.tolist()))) < ACTION_COUNT:
        cause = "the agent never explores" if len(actual) == 1 else "the random action's range omits an action"
        raise MismatchError(f"all {ACTION_COUNT} actions at epsilon 1", f"the actions {actual}", cause)
    mixed = take_actions(factory, 400, is_constant=True, epsilon=0.3, epsilon_min=0.3)
    if not 0.1 < mixed.non_greedy_rate < 0.42:
        cause = "a random action is not taken with probability epsilon"
        expected = f"{0.3 * NON_GREEDY_SHARE:.0%} non-greedy actions at epsilon 0.3"
        raise MismatchError(expected, f"{mixed.non_greedy_rate:.0%}", cause)


def check_batch(factory: AgentFactory) -> None:
    """For an Agent that derives from our script's, whose `train` passes one state per car."""
    q_values = torch.randn(100, ACTION_COUNT)
    states = np.stack([factory.state_format.make_state(0)] * len(q_values))
    for epsilon, minimum, maximum, cause in (
        (ZERO, 0.0, 0.0, "the argmax is not over the action axis 1"),
        (0.5, 0.2, 0.6, "one random draw serves the whole batch, where each car needs its own"),
    ):
        agent = factory.make_agent(epsilon=epsilon, epsilon_min=epsilon)
        with replace_forward(agent, lambda *_: q_values.clone()):
            actions = np.asarray(agent.take_action(states))
        if actions.shape != (len(states),):
            raise MismatchError(f"{len(states)} actions for {len(states)} states", f"shape {actions.shape}", cause)
        non_greedy_actions = actions[actions != q_values.argmax(1).numpy()]
        rate = len(non_greedy_actions) / len(actions)
        if not minimum <= rate <= maximum or len(set(non_greedy_actions)) == 1:
            expected = f"about {epsilon * NON_GREEDY_SHARE:.0%} non-greedy actions in a batch at epsilon {epsilon:.1f}"
            raise MismatchError(expected, f"{rate:.0%}, with {len(set(non_greedy_actions))} distinct values", cause)


def check_schedule(factory: AgentFactory) -> None:
    """Any decreasing schedule with a floor is correct, so the agent keeps its own default epsilon_decay."""
    rollout = take_actions(factory, 100, epsilon=0.5, epsilon_min=0.05)
    epsilons = rollout.epsilons
    if epsilons[-1] > epsilons[1]:
        raise MismatchError("epsilon to fall from 0.5", f"{epsilons[-1]:.6g}", "the decay increases epsilon")
    if epsilons[3] <= 0.051:
        cause = "epsilon collapses at once: min is used for max, or a decay factor is subtracted"
        raise MismatchError("epsilon near 0.5 after 3 actions", f"{epsilons[3]:.3g}", cause)
    has_decayed = np.diff(epsilons) < 0
    after_random = has_decayed[rollout.actions != GREEDY_ACTION]
    if 0.25 < has_decayed.mean() < 0.75 and len(set(after_random)) == 1 and epsilons[-1] > 0.3:
        cause = f"epsilon decays only in the {'random' if after_random[0] else 'greedy'} branch"
        raise MismatchError("a decay after each of 100 actions", has_decayed.sum(), cause)
    default_decay = factory.get_default("epsilon_decay")
    is_factor = isinstance(default_decay, float) and 0.9 < default_decay < 1
    options: dict[str, Any] = {"epsilon_decay": 0.97} if is_factor else {}
    rollout = take_actions(factory, 300, epsilon=0.5, epsilon_min=0.5, **options)
    if rollout.epsilons[-1] < min(rollout.epsilons[10], 0.5) and not (is_factor and rollout.non_greedy_rate > 0.25):
        cause = "epsilon is not limited by epsilon_min"
        raise MismatchError("epsilon to stay at epsilon_min = 0.5", f"{rollout.epsilons[-1]:.6g}", cause)


def check_decay(factory: AgentFactory) -> None:
    """For an Agent without a loop, which could decay epsilon itself."""
    rollout = take_actions(factory, 300, epsilon=1.0, epsilon_min=0.05)
    if rollout.epsilons[-1] < 1 or rollout.non_greedy_rate < 0.65:
        return
    agent = factory.make_filled_agent(epsilon=1.0, epsilon_min=0.05)
    update_agent(agent)
    methods = [name for name in dir(agent) if callable(getattr(type(agent), name, None))]
    if get_epsilon(agent) < 1:
        return
    if any(re.search("eps|decay|episode|explor|anneal", name) for name in methods):
        raise UntestableError("take_action does not decay epsilon, and no loop calls the agent's other methods")
    raise MismatchError("epsilon below 1 after 300 actions", f"{rollout.epsilons[-1]:g}", "epsilon never decays")
