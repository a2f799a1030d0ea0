"""Tables of actions, whose rows are Gymnasium's (steer, gas, brake)."""

import contextlib
from typing import Any

import numpy as np

import dueling_carracing
from dueling_toolkit.common.errors import UsageError

# Gymnasium's discrete actions. A score names any other table, including an edited ACTIONS["stock"].
GYMNASIUM_ACTIONS = ((0, 0, 0), (0.6, 0, 0), (-0.6, 0, 0), (0, 0.2, 0), (0, 0, 0.8))
TOLERANCE = 1e-6  # np.linspace and np.arange produce values such as 1.1e-16 for 0
MAX_ACTIONS = 1000
MAX_FRAME_SKIP = 16


def resolve_action_table(actions: Any) -> np.ndarray:
    """Return the (action_count, 3) table that `actions` names or holds."""
    tables = dueling_carracing.ACTIONS
    if isinstance(actions, str) and actions not in tables:
        raise UsageError(f"--actions must be one of {', '.join(tables)}, not {actions!r}")
    rows = tables[actions] if isinstance(actions, str) else actions
    with contextlib.suppress(TypeError, ValueError):
        table = np.array(rows, float)
        has_valid_shape = table.shape[1:] == (3,) and 1 <= len(table) <= MAX_ACTIONS
        if has_valid_shape and ((table + TOLERANCE >= (-1, 0, 0)) & (table - TOLERANCE <= 1)).all():
            return table
    raise UsageError(
        f"a table of actions must have 1 to {MAX_ACTIONS} rows of (steer, gas, brake), "
        f"with steer from -1 to 1 and the pedals from 0 to 1, not {rows!r:.400}"
    )


def normalize_actions(actions: Any) -> Any:
    """Validate `actions`, and return it as a name or as a hashable table."""
    table = resolve_action_table(actions)
    return actions if isinstance(actions, str) else tuple(map(tuple, table.tolist()))


def is_same_table(first: Any, second: Any) -> bool:
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=0, atol=TOLERANCE)


def get_controls(table: np.ndarray, actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    actions = np.asarray(actions)
    if actions.shape != shape or actions.dtype.kind not in "iu" or actions.min() < 0 or actions.max() >= len(table):
        raise UsageError(f"actions must be integers from 0 to {len(table) - 1} with shape {shape}, not {actions!r}")
    return table[actions]


def find_mirrored_actions(table: np.ndarray) -> list[int]:
    """Return, for each action, the one with opposite steering. Return [] if the table is asymmetric."""
    matches = (abs(table[:, None] * (-1, 1, 1) - table) <= TOLERANCE).all(2)
    return matches.argmax(1).tolist() if matches.any(1).all() else []


def find_straight_gas(table: np.ndarray) -> np.ndarray:
    """Return a mask of the actions that accelerate without steering."""
    steer, gas, _ = table.T
    return (abs(steer) <= TOLERANCE) & (gas > TOLERANCE)


def format_action(steer: float, gas: float, brake: float) -> str:
    amounts = {"right": steer, "left": -steer, "gas": gas, "brake": brake}
    return " ".join(f"{name} {amount:.3g}" for name, amount in amounts.items() if amount > TOLERANCE) or "coast"
