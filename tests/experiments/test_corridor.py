import numpy as np
import pytest

from experiments import common, corridor
from tests.documented_tables import find_mismatched_rows


def test_redraw_stored_data_prints_documented_table_and_writes_figure(run_redraw, tmp_path):
    assert find_mismatched_rows(corridor.__name__, run_redraw(corridor)) == []
    assert (tmp_path / "corridor.png").exists()


def test_read_groups_missing_case_raises(data_directory):
    path = data_directory / "corridor_arrivals.csv"
    common.write_rows(path, [row for row in common.read_rows(path, ("actions",)) if row["actions"] != 10])
    with pytest.raises(corridor.UsageError, match=r"no rows for \('shared', 10, 'dueling'\)"):
        corridor.read_groups(path, ())


@pytest.mark.parametrize("action_count", [5, 20])
def test_solve_corridor_q_satisfies_bellman_equation(action_count):
    next_states, rewards, discounts = corridor.make_corridor(action_count)
    policy, q = corridor.solve_corridor(action_count)
    assert q.shape == (70, action_count)
    np.testing.assert_allclose(q, rewards + discounts * (policy * q).sum(1)[next_states])


def test_solve_corridor_start_state_prefers_the_distant_reward():
    policy, q = corridor.solve_corridor(5)
    assert [q[0, 0], q[0, 1], q[69, 0]] == pytest.approx([0.99**69, 0.2, 1], rel=0.005)
    assert policy[0].argmax() == 0


@pytest.mark.parametrize("dueling", [False, True])
def test_train_networks_stacked_networks_learn_independently(dueling):
    beside_constant, beside_learning = (
        corridor.train_networks(5, dueling, [0.2, learning_rate], 500, seed=0, group_size=2)
        for learning_rate in (0.0, 0.4)
    )
    np.testing.assert_allclose(beside_constant[:, 0], beside_learning[:, 0])
    assert beside_constant[-1, 0] < 0.5 * beside_constant[0, 0]
    assert beside_constant[-1, 1] == beside_constant[0, 1]


def test_convergence_requires_consecutive_checks():
    errors = np.full((50, 3), 99.0)
    errors[3, :2] = 1
    errors[12:, 0] = 1
    errors[-corridor.CONVERGENCE_WINDOW + 1 :, 1] = 1
    errors[:, 2] = np.nan
    assert corridor.find_convergence_iteration(errors).tolist() == [120, np.inf, np.inf]


def test_measure_network_rows_have_the_columns_of_the_stored_data(data_directory):
    measurement = corridor.measure_network(5, "dueling", None, seed_count=2, max_iterations=20)
    kept_paths = (data_directory / "corridor_curves.csv", data_directory / "corridor_arrivals.csv")
    assert [list(rows[0]) for rows in measurement] == [list(common.read_rows(path, ())[0]) for path in kept_paths]
