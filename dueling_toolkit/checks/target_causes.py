"""The Q-tables of the target check, and the targets that each known mistake would give on them."""

import itertools
from collections.abc import Callable

import numpy as np

from dueling_toolkit.checks.probes import TRANSITIONS

# One row per state. The best action differs between the networks, between s and s', and from the stored action.
ONLINE = np.array(
    [
        [0.11, 0.02, 0.47, 0.23, 0.31],
        [0.93, 0.41, 0.15, 0.58, 0.27],
        [0.52, 0.17, 0.08, 0.29, 0.36],
        [0.19, 0.33, 1.07, 0.05, 0.64],
        [0.04, 0.26, 0.13, 0.61, 0.38],
        [0.45, 0.82, 0.21, 0.37, 0.09],
        [0.22, 0.56, 0.34, 0.07, 0.16],
        [0.28, 0.12, 0.49, 0.77, 0.39],
        [0.18, 0.03, 0.25, 0.42, 0.67],
        [0.71, 0.44, 0.06, 0.32, 0.53],
    ]
)
FROZEN = np.array(
    [
        [0.35, 0.88, 0.14, 1.21, 0.59],
        [0.62, 0.24, 0.97, 0.43, 1.39],
        [0.73, 1.12, 0.46, 0.20, 0.91],
        [1.28, 0.85, 0.51, 0.30, 0.10],
        [1.02, 0.40, 0.69, 0.55, 0.81],
        [0.57, 0.99, 1.46, 0.18, 0.75],
        [0.48, 0.66, 0.12, 0.94, 1.17],
        [1.33, 0.79, 0.26, 0.54, 0.87],
        [0.83, 1.09, 0.60, 0.37, 0.15],
        [0.68, 0.29, 0.90, 1.24, 0.50],
    ]
)
STATES, ACTIONS, REWARDS, NEXT_STATES, FLAGS = map(np.array, zip(*TRANSITIONS, strict=True))
TOLERANCE = 2e-3
REWARD_SCALES = (1.0, 0.1, 0.01)  # scaling the rewards is a choice, not a mistake

# Each maps the reward and the discounted next value to the target. The empty cause is the correct formula.
FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    "": lambda reward, value, gamma: reward + ~FLAGS * value,
    "the termination mask (1 - terminated) is missing": lambda reward, value, gamma: reward + value,
    "the termination mask is inverted": lambda reward, value, gamma: reward + FLAGS * value,
    "the termination mask also multiplies the reward": lambda reward, value, gamma: ~FLAGS * (reward + value),
    "the termination mask multiplies the reward, not the next value": lambda reward, value, _: ~FLAGS * reward + value,
    "the termination mask (1 - terminated) has no parentheses": lambda reward, value, gamma: reward + value - FLAGS,
    "the reward is missing": lambda reward, value, gamma: ~FLAGS * value,
    "the reward is subtracted": lambda reward, value, gamma: ~FLAGS * value - reward,
    "the discount gamma also multiplies the reward": lambda reward, value, gamma: gamma * reward + ~FLAGS * value,
}


def list_next_values(double_q: bool) -> list[tuple[list[str], np.ndarray]]:
    """Return (causes, the value of each next state) for each way to select and evaluate. The first is correct."""
    selector, other = (ONLINE, FROZEN) if double_q else (FROZEN, ONLINE)
    wrong_selector = (
        "frozen_net selects the next action, as in plain DQN, where Double DQN needs updating_net"
        if double_q
        else "updating_net selects the next action although double_q is False"
    )
    selections = {
        "": selector[NEXT_STATES].argmax(1),
        wrong_selector: other[NEXT_STATES].argmax(1),
        "the next action is selected in the state s, not the next state": selector[STATES].argmax(1),
        "the stored action is evaluated, not the best next action": ACTIONS,
        "the worst next action is selected (argmin)": selector[NEXT_STATES].argmin(1),
    }
    evaluations = {
        "": FROZEN[NEXT_STATES],
        "updating_net evaluates the next action, where frozen_net should": ONLINE[NEXT_STATES],
        "the action is evaluated in the state s, not the next state": FROZEN[STATES],
    }
    candidates = [
        ([selection, evaluation], table[np.arange(len(actions)), actions])
        for (selection, actions), (evaluation, table) in itertools.product(selections.items(), evaluations.items())
    ]
    others = {
        "the target uses updating_net alone, where frozen_net should evaluate": ONLINE[NEXT_STATES].max(1),
        "the target uses the state s, not the next state": FROZEN[STATES, selector[STATES].argmax(1)],
        "the next Q-values are averaged, not maximised": FROZEN[NEXT_STATES].mean(1),
        "the next Q-values are summed, not maximised": FROZEN[NEXT_STATES].sum(1),
        "the max has no axis, so it includes the whole batch": np.full(len(STATES), FROZEN[NEXT_STATES].max()),
        "the index from argmax is used as the value": selector[NEXT_STATES].argmax(1),
    }
    return candidates + [([cause], values) for cause, values in others.items()]


def compute_targets(double_q: bool, gamma: float) -> np.ndarray:
    return FORMULAS[""](REWARDS, gamma * list_next_values(double_q)[0][1], gamma)


def describe_discount(discount: float, gamma: float) -> str:
    if abs(discount - gamma) < 2 * TOLERANCE:
        return ""
    causes = {
        1.0: "the discount gamma is missing",
        0.0: "the next state's value is missing",
        -gamma: "the next state's value is subtracted",
        gamma**2: "the discount gamma is applied twice",
    }
    matches = (cause for value, cause in causes.items() if abs(discount - value) < 2 * TOLERANCE)
    return next(matches, f"the discount is {discount:.2f}, not the agent's gamma")


def find_causes(targets: np.ndarray, double_q: bool, gamma: float) -> list[str] | None:
    """Return the fewest mistakes that give `targets`: an empty list if they are correct, and None if none fit."""
    explanations = []
    for (causes, values), (cause, formula), scale in itertools.product(
        list_next_values(double_q), FORMULAS.items(), REWARD_SCALES
    ):
        offset = formula(scale * REWARDS, 0 * values, gamma)
        slope = formula(scale * REWARDS, values, gamma) - offset
        discount = slope @ (targets - offset) / max(slope @ slope, 1e-9)  # least squares
        if np.allclose(offset + discount * slope, targets, atol=TOLERANCE):
            explanations.append([text for text in (*causes, cause, describe_discount(discount, gamma)) if text])
    return min(explanations, key=len, default=None)
