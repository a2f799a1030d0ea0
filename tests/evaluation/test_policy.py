import numpy as np
import pytest

import dueling_carracing
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks import racing
from tests.helpers import PRETRAINED_POLICY

STATE = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)


def test_policy_one_state_returns_int():
    assert type(load_policy(PRETRAINED_POLICY)(STATE)) is int


def test_policy_batch_returns_action_per_state():
    policy = load_policy(PRETRAINED_POLICY)
    assert policy([STATE, STATE // 2]).tolist() == [policy(STATE), policy(STATE // 2)]


def test_policy_float_image_is_rejected():
    with pytest.raises(ValueError, match="float64"):
        load_policy(PRETRAINED_POLICY)(STATE / 255)


@pytest.mark.parametrize("tables", [{"stock": [(0, 1, 0)] * 5}, {}])
def test_load_policy_edited_action_table_uses_saved_table(shared_run_directory, monkeypatch, tables):
    expected = load_policy(shared_run_directory).controls
    monkeypatch.setattr(dueling_carracing, "ACTIONS", tables)
    settings = load_policy(shared_run_directory).settings
    assert settings.actions != "stock"  # the patch reached the lookup
    assert np.array_equal(settings.controls, expected)


def test_load_policy_internal_error_is_not_reported_as_invalid_file(monkeypatch):
    monkeypatch.setattr(racing, "make_mlp_trunk", lambda *_, **__: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        load_policy(PRETRAINED_POLICY)
