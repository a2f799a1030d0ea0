"""Precedence and validation of settings."""

import dataclasses
import json
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import pytest

from dueling_toolkit.agents.replay import PrioritizedMemory, estimate_buffer_bytes
from dueling_toolkit.common import system
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.fields import MAX_INTEGER
from dueling_toolkit.tasks.precedence import get_inactive_settings
from dueling_toolkit.tasks.racing import Racing
from tests.helpers import TwoStepSettings


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (125_000, 500)),
        ({"total_steps": 1e6}, (10**6, 0)),
        ({"total_episodes": 2000}, (MAX_INTEGER, 2000)),
        ({"total_steps": 1e6, "total_episodes": 2000}, (10**6, 2000)),
    ],
)
def test_explicit_limit_lifts_other_limit_of_preset(overrides, expected):
    settings = Racing.create("course", **overrides)
    assert (settings.total_steps, settings.total_episodes) == expected


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"dueling": False, "advantage": "max"}, "--advantage max"),
        ({"dueling": False, "rescale_gradient": True}, "--rescale-gradient"),
        ({"glance": False, "mirror": True}, "--mirror"),
        ({"glance": False, "glances": 2}, "--glances 2"),
        ({"glance": True, "center_input": True}, "--center-input"),
        ({"renderer": "stock", "random_starts": 1}, "--random-starts 1.0"),
        ({"actions": [(0.5, 0, 0), (0, 1, 0)], "mirror": True}, "--mirror"),
        ({"actions": [(0.5, 1, 0)], "gas_bias": 2}, "--gas-bias 2.0"),
    ],
    ids=str,
)
def test_explicit_inactive_setting_is_rejected_by_name(overrides, expected_message):
    with pytest.raises(UsageError, match=f"^{expected_message} would have no effect"):
        Racing.create(**overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"epsilon_decay": 0.9999}, {"epsilon_drop": 0}),
        ({"total_episodes": 9000}, {"total_steps": MAX_INTEGER}),
        ({"total_episodes": 9000, "total_steps": 10**6}, {"total_steps": 10**6}),
    ],
    ids=str,
)
def test_replace_equals_constructor_and_create(overrides, expected):
    settings = dataclasses.replace(Racing(), **overrides)
    assert settings == Racing(**overrides) == Racing.create(**overrides) == dataclasses.replace(settings)
    assert settings.get_values().items() >= expected.items()


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        (None, {"actions": "stock"}, (1_000_000, 128)),
        (None, {"actions": "fine"}, (1_600_000, 192)),
        (None, {"actions": "fine", "total_steps": 5000}, (5000, 192)),
        ("textbook", {"actions": "fine"}, (150_000, 128)),
    ],
)
def test_fine_actions_change_only_the_defaults_of_the_fast_preset(preset, overrides, expected):
    settings = Racing.create(preset, **overrides)
    assert (settings.total_steps, settings.hidden_size) == expected


@pytest.mark.parametrize(("preset", "overrides"), [(None, {"actions": "fine"}), ("course", {}), ("conv", {})])
def test_inherited_preset_keeps_the_defaults_of_a_subclass(preset, overrides):
    fields = [("total_steps", int, Racing.total_steps), ("n_steps", int, 7)]
    subclass = dataclasses.make_dataclass("Subclass", fields, bases=(Racing,), frozen=True)
    settings = subclass.create(preset, **overrides)
    assert (settings.total_steps, settings.n_steps) == (Racing.total_steps, 7)
    assert settings.gamma == Racing.create(preset).gamma


def test_inactive_default_is_accepted_and_reported():
    entry = get_inactive_settings(Racing.create(glance=False))["mirror"]
    assert (entry["requested"], entry["effective"]) == (True, False)


@pytest.mark.parametrize(
    "override",
    [
        {"gamma": 1.5},
        {"gamma": float("nan")},
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"batch_size": True},
        {"advantage": "sum"},
        {"dueling": "no"},
        {"unknown": 1},
    ],
    ids=str,
)
def test_invalid_setting_is_rejected_by_name(override):
    with pytest.raises(UsageError, match=min(override).replace("_", "-")):
        Racing.create(**override)


def test_unannotated_default_override_raises():
    class Unannotated(Racing):
        gamma = 0.5

    with pytest.raises(UsageError, match="gamma needs a type annotation"):
        Unannotated()


@pytest.mark.parametrize("preset", Racing.presets)
def test_settings_survive_json_and_pickle(preset):
    settings = Racing.create(preset, actions=[(0, 1, 0), (0.5, 0, 0)])
    assert Racing.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_float_image_states_are_rejected():
    class FloatImageSettings(TwoStepSettings):
        def make_env(self, purpose):
            return gym.wrappers.DtypeObservation(super().make_env(purpose), float)

    with pytest.raises(UsageError, match="uint8 images or flat vectors.*float64"):
        make_agent(FloatImageSettings())


@pytest.mark.parametrize(
    ("override", "flag"), [({"buffer_size": 10**5}, "buffer-size"), ({"batch_size": 16_000}, "batch-size")]
)
def test_container_memory_limit_names_flag(tmp_path, monkeypatch, override, flag):
    (tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(system, "CGROUP_MEMORY_FILES", [tmp_path / "memory.max"])
    make_agent(TwoStepSettings())
    with pytest.raises(UsageError, match=f"lower --{flag}$"):
        make_agent(TwoStepSettings(**override))


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs address-space limits")
def test_memory_limit_respects_address_space_limit(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda process, _: (process.memory_info().vms + 10**8, -1))
    assert system.get_memory_limit_bytes() == pytest.approx(0.9e8, rel=0.05)


@pytest.mark.parametrize("glance", [True, False])
def test_estimate_buffer_bytes_matches_allocation(glance):
    shape = make_agent(Racing(glance=glance, buffer_size=1000)).buffer.shape
    frames = np.random.default_rng(0).integers(256, size=(3004, *shape[1:]), dtype=np.uint8)
    tracemalloc.start()
    memory = PrioritizedMemory(2000, shape, n_steps=2, gamma=1, alpha=1)
    for index in range(3000):
        memory.add(frames[index : index + shape[0]], 0, 0, frames[index + 1 : index + 1 + shape[0]], False)
    actual, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual < estimate_buffer_bytes(2000, shape) < 1.06 * actual
