import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.actions import find_mirrored_actions, find_straight_gas, format_action, resolve_action_table

STEERING_RANGES = [np.linspace(-1, 1, 7), np.arange(-0.6, 0.61, 0.2)]
ROWS = st.tuples(st.sampled_from([-0.3, 0, 0.3]), st.sampled_from([0, 1]), st.just(0))


@given(st.lists(ROWS, min_size=1, unique=True))
def test_find_mirrored_actions_equals_naive_search(rows):
    mirrored_rows = [(-steer, gas, brake) for steer, gas, brake in rows]
    expected = list(map(rows.index, mirrored_rows)) if set(mirrored_rows) == set(rows) else []
    assert find_mirrored_actions(np.array(rows, float)) == expected


@pytest.mark.parametrize("steering", STEERING_RANGES)
def test_action_table_with_rounding_errors_is_compared_with_tolerance(steering):
    table = resolve_action_table([(steer, 0.5, 0) for steer in steering])
    assert find_mirrored_actions(table) == [6, 5, 4, 3, 2, 1, 0]
    assert np.flatnonzero(find_straight_gas(table)).tolist() == [3]


@pytest.mark.parametrize(("row", "expected"), [((1.1e-16, 0, 0), "coast"), ((-0.6, 0.2, 0), "left 0.6 gas 0.2")])
def test_format_action_names_nonzero_controls(row, expected):
    assert format_action(*row) == expected


@pytest.mark.parametrize("actions", ["unknown", [], [(0, 0)], [(2, 0, 0)], [(0, -1, 0)], [(np.nan, 0, 0)], None])
def test_resolve_action_table_rejects_invalid_table(actions):
    with pytest.raises(UsageError, match="actions"):
        resolve_action_table(actions)
