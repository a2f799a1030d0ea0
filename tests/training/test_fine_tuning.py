import pytest
import torch

from dueling_carracing import ACTIONS
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.run import Run
from tests.helpers import TwoStepSettings, train_run
from tests.training.support import RELEASED_POLICY, train_briefly


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"standardise": True}, "--standardise False, not True"),
        ({"advantage": "max"}, "--advantage mean, not max"),
        ({"dueling": False}, "--dueling True, not False"),
        ({"glances": 1}, "--glances 2, not 1"),
        ({"actions": ACTIONS["stock"][::-1]}, "--actions"),
        ({"actions": "fine"}, "5 actions, and this run has 20"),
    ],
    ids=str,
)
def test_init_from_with_incompatible_setting_names_difference(tmp_path, overrides, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        Run(Racing.create(init_from=RELEASED_POLICY, buffer_size=1000, **overrides), tmp_path)


def test_init_from_starts_with_same_q_values(tmp_path):
    agent = Run(Racing.create(init_from=RELEASED_POLICY, buffer_size=1000, device="cpu", bf16=False), tmp_path).agent
    states = torch.rand(2, *agent.buffer.shape, generator=torch.Generator().manual_seed(0))
    expected = load_policy(RELEASED_POLICY).network(states)
    torch.testing.assert_close((agent.updating_net(states), agent.frozen_net(states)), (expected, expected))


def test_init_from_other_task_is_rejected(tmp_path):
    train_briefly(tmp_path)
    with pytest.raises(UsageError, match="TwoStep"):
        Racing.create(init_from=tmp_path)


def test_init_from_validates_starting_policy_at_minimum_epsilon(tmp_path):
    train_briefly(tmp_path / "first", end_e=0.1)
    first_row = train_run(TwoStepSettings.create(init_from=tmp_path / "first"), tmp_path / "second").log.rows[0]
    assert (first_row["step"], first_row["epsilon"]) == (0, 0.1)
    assert first_row["validation_score"] is not None


@pytest.mark.slow
def test_fine_tuning_keeps_score_of_released_policy(tmp_path):
    overrides = {"total_steps": 8000, "buffer_size": 100_000, "eval_freq": 8000, "eval_episodes": 8}
    settings = Racing.create(init_from=RELEASED_POLICY, weight_average=0, anneal_fraction=0, **overrides)
    first_row, *_, last_row = train_run(settings, tmp_path).log.rows
    assert first_row["validation_score"] > 900
    assert first_row["predicted_q"] == pytest.approx(first_row["actual_return"], rel=0.2)
    assert last_row["td_loss"] > 0
    assert last_row["validation_score"] > 880
