from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn

import dueling_carracing
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks import racing
from tests.helpers import PRETRAINED_POLICY, TwoStepSettings, train_run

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


def define_settings_class(sign):
    class Network(nn.Linear):
        def forward(self, states):
            return sign * super().forward(states.flatten(1))

    @dataclass(frozen=True)
    class Signed(TwoStepSettings):
        def make_network(self, shape, actions):
            return Network(4, actions)

    return Signed


@pytest.mark.parametrize("settings_class", [TwoStepSettings, define_settings_class(-1)])
def test_load_policy_same_layers_other_forward_names_class(tmp_path, settings_class):
    train_run(define_settings_class(1)(total_steps=80), tmp_path)
    with pytest.raises(UsageError, match="Signed"):
        load_policy(tmp_path, settings_class)
