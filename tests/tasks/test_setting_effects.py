"""Each field of Settings and GymTask has its documented effect on a run."""

import dataclasses
import math
import threading

import pytest
import torch
from torch import nn

from dueling_carracing import Agent, Memory, train
from dueling_toolkit.agents.muon import MuonWithAdam
from dueling_toolkit.common import system
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.finishing import write_score
from dueling_toolkit.training.run import Run
from tests.helpers import TwoStepEnv, TwoStepSettings, flatten_weights, train_run
from tests.tasks import test_user_envs
from tests.training.support import (
    CourseUpdateAgent,
    cover_settings,
    get_covered_settings,
    get_stored_transitions,
    record_learning_rates,
    train_briefly,
)

# Each setting, a value other than its default, and a function that reads the value back from a new run.
READERS = {
    "double_q": (False, lambda run: run.agent.double_q),
    "dueling": (False, lambda run: hasattr(run.agent.updating_net, "value_stream")),
    "advantage": ("max", lambda run: run.agent.updating_net.advantage),
    "gamma": (0.7, lambda run: run.agent.gamma if run.agent.gamma == run.agent.buffer.gamma else None),
    "n_steps": (4, lambda run: run.agent.buffer.n_steps),
    "huber_delta": (0.25, lambda run: run.agent.loss_fn.delta),
    "buffer_size": (123, lambda run: len(run.agent.buffer.R1)),
    "priority": (0.3, lambda run: run.agent.buffer.alpha),
    "optimizer": ("muon", lambda run: "muon" if isinstance(run.agent.optimizer, MuonWithAdam) else None),
    "weight_average": (0.5, lambda run: run.average.decay),
}


def record_calls(monkeypatch, owner, name, get_entry):
    """Return a list that receives `get_entry` of the arguments of each call to a method."""
    entries, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: entries.append(get_entry(*arguments)) or method(*arguments))
    return entries


@pytest.mark.parametrize("settings_class", [Settings, GymTask])
def test_every_field_has_effect_test(settings_class):
    covered_names = get_covered_settings(globals() | vars(test_user_envs))
    assert {field.name for field in dataclasses.fields(settings_class)} - covered_names == set()


@cover_settings(*READERS)
@pytest.mark.parametrize("name", READERS)
def test_setting_reaches_agent(tmp_path, name):
    value, read_value = READERS[name]
    run = train_briefly(tmp_path / "changed", **{name: value})
    assert read_value(run) == value
    if name != "dueling":
        assert not torch.equal(flatten_weights(run), flatten_weights(train_briefly(tmp_path / "default")))


@cover_settings("seed")
def test_seed_changes_weights_and_episodes(tmp_path):
    first, second = (train_briefly(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    assert not torch.equal(flatten_weights(first), flatten_weights(second))
    assert not torch.equal(*(get_stored_transitions(run.agent.buffer, 8).states for run in (first, second)))


@cover_settings("total_steps", "num_envs")
def test_run_advances_by_num_envs_to_total_steps(tmp_path):
    steps = []
    train_briefly(tmp_path, on_step=lambda run: steps.append(run.agent.buffer.count), num_envs=20, total_steps=100)
    assert steps == [20, 40, 60, 80, 100]


@cover_settings("total_episodes")
def test_total_episodes_sets_length_and_schedules(tmp_path):
    rates = record_learning_rates(run := Run(TwoStepSettings(num_envs=1, total_episodes=80, eval_freq=0), tmp_path))
    train(run)
    assert (run.step, run.episodes) == (160, 80)
    assert rates[-1] < 0.01 / 5
    assert sum(row["predicted_q"] is not None for row in run.log.rows) == 8  # the earlier ones precede the first update


@cover_settings("init_from")
def test_init_from_sets_initial_weights(tmp_path):
    expected = flatten_weights(train_briefly(tmp_path / "first"))
    agent = Run(TwoStepSettings(init_from=tmp_path / "first"), tmp_path / "second").agent
    assert torch.equal(nn.utils.parameters_to_vector(agent.updating_net.parameters()), expected)


@cover_settings("learning_rate", "anneal_fraction")
def test_learning_rate_anneals_over_final_fraction(tmp_path):
    run = Run(TwoStepSettings(total_steps=160, learning_rate=0.02, anneal_fraction=0.25), tmp_path)
    rates = record_learning_rates(run)
    train(run)
    assert rates == pytest.approx([0.02] * 13 + [0.016, 0.012, 0.008])


@cover_settings("max_grad_norm")
@pytest.mark.parametrize("agent_class", [Agent, CourseUpdateAgent])
def test_max_grad_norm_clips_any_update(tmp_path, agent_class):
    network = train_briefly(tmp_path, agent_class, max_grad_norm=1e-3).agent.updating_net
    norm = nn.utils.get_total_norm([parameter.grad for parameter in network.parameters()])
    assert norm.item() == pytest.approx(1e-3, rel=1e-3)


@cover_settings("rescale_gradient")
def test_rescale_gradient_divides_trunk_gradient_by_sqrt_2():
    def compute_trunk_gradient(rescale):
        network = make_agent(GymTask(rescale_gradient=rescale, device="cpu")).updating_net
        network(torch.ones(1, 4))[0, 0].backward()
        return next(network.feature_extractor.parameters()).grad

    torch.testing.assert_close(compute_trunk_gradient(True) * math.sqrt(2), compute_trunk_gradient(False))


@cover_settings("batch_size", "train_frequency", "learning_starts")
def test_updates_follow_batch_size_frequency_and_start(tmp_path, monkeypatch):
    samples = record_calls(monkeypatch, Memory, "get", lambda memory, size: (memory.count, size))
    train_briefly(tmp_path, batch_size=5, train_frequency=24, learning_starts=80)
    assert samples == [(96, 5), (120, 5), (144, 5)]


@cover_settings("target_network_frequency")
def test_target_network_frequency_sets_sync_steps(tmp_path, monkeypatch):
    steps = record_calls(monkeypatch, Agent, "sync", lambda agent: agent.buffer.count)
    train_briefly(tmp_path, target_network_frequency=48)
    assert steps == [48, 96, 144]


@cover_settings("start_e", "end_e", "epsilon_drop", "epsilon_decay", "log_every")
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"epsilon_drop": 0.005}, [0.6, 0.4, 0.3, 0.3]),
        ({"epsilon_decay": 0.993}, [0.8 * 0.993**40, 0.8 * 0.993**80, 0.8 * 0.993**120, 0.3]),
    ],
)
def test_logged_epsilon_follows_requested_schedule(tmp_path, schedule, expected):
    rows = train_briefly(tmp_path, start_e=0.8, end_e=0.3, log_every=40, **schedule).log.rows
    assert [row["epsilon"] for row in rows] == pytest.approx(expected, abs=1e-5)


@cover_settings("eval_freq", "eval_episodes")
def test_validation_follows_eval_freq_and_eval_episodes(tmp_path, monkeypatch):
    batches = record_calls(monkeypatch, Settings, "make_envs", lambda _, purpose, count: (purpose, count))
    rows = train_briefly(tmp_path, eval_freq=64, eval_episodes=3, log_every=32).log.rows
    assert [row["step"] for row in rows if row["validation_score"] is not None] == [64, 128, 160]
    assert [count for purpose, count in batches if purpose == "validate"][:3] == [3, 3, 3]


@cover_settings("final_episodes")
def test_final_episodes_sets_scored_episode_count(tmp_path, monkeypatch):
    run = train_briefly(tmp_path, final_episodes=7)
    steps = record_calls(monkeypatch, TwoStepEnv, "step", lambda env, action: action)
    write_score(run)
    assert len(steps) == 2 * 7


@cover_settings("workers")
@pytest.mark.parametrize(("workers", "expected"), [(0, 1), (1, 2)])
def test_workers_enables_environment_thread(tmp_path, monkeypatch, workers, expected):
    thread_ids = record_calls(monkeypatch, TwoStepEnv, "step", lambda *_: threading.get_ident())
    train_briefly(tmp_path, workers=workers)
    assert len(set(thread_ids)) == expected


@cover_settings("threads")
def test_threads_sets_torch_thread_count(tmp_path):
    counts = set()
    train_briefly(tmp_path, on_step=lambda _: counts.add(torch.get_num_threads()), threads=2, total_steps=40)
    assert counts == {2}


@cover_settings("device")
def test_device_is_used_or_rejected_by_name(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert make_agent(TwoStepSettings(device="cpu")).device.type == "cpu"
    with pytest.raises(UsageError, match="--device mps"):
        make_agent(TwoStepSettings(device="mps"))


@pytest.mark.parametrize(("has_kernels", "is_conv", "expected"), [(1, 1, "cuda"), (1, 0, "cpu"), (0, 1, "cpu")])
def test_auto_device_is_a_working_accelerator_only_for_convolutions(monkeypatch, has_kernels, is_conv, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(system, "can_run_convolution", lambda _: has_kernels)
    monkeypatch.setattr(Agent, "__init__", lambda agent, *_, **options: vars(agent).update(options, buffer=None))
    assert make_agent(Racing(glance=not is_conv, buffer_size=1000)).device == expected


@cover_settings("bf16")
@pytest.mark.parametrize(
    ("bf16", "is_native", "expected"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_bf16_applies_only_on_native_hardware(monkeypatch, bf16, is_native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    network, dtypes = TwoStepSettings(bf16=bf16).make_network((1, 4), 2), []
    network.value_stream[0].register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    network(torch.ones(1, 1, 4))
    assert dtypes == [expected]


def test_explicit_bf16_without_native_hardware_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(UsageError, match="--bf16 would have no effect"):
        TwoStepSettings.create(bf16=True)


@cover_settings("tensorboard")
@pytest.mark.parametrize("tensorboard", [True, False])
def test_tensorboard_writes_event_file(tmp_path, tensorboard):
    pytest.importorskip("tensorboard")
    train_briefly(tmp_path, tensorboard=tensorboard)
    assert len(list(tmp_path.glob("events.out.tfevents.*"))) == tensorboard


@cover_settings("env_id", "max_episode_steps", "reward_scale")
def test_gym_task_stores_scaled_rewards_of_time_limited_episodes(tmp_path):
    schedule = {
        "total_steps": 9,
        "num_envs": 1,
        "n_steps": 1,
        "learning_starts": 4,
        "train_frequency": 4,
        "eval_freq": 9,
        "random_steps": 0,
    }
    run = train_run(GymTask(env_id="MountainCar-v0", max_episode_steps=3, reward_scale=0.5, **schedule), tmp_path)
    assert run.agent.buffer.R1[:9].tolist() == [-0.5] * 9
    assert (run.episodes, run.agent.buffer.Dn.any()) == (3, False)
    assert run.log.rows[-1]["episodic_return"] == run.log.rows[-1]["validation_score"] == -3


@cover_settings("hidden_size", "layer_norm")
@pytest.mark.parametrize("layer_norm", [True, False])
def test_gym_task_network_follows_hidden_size_and_layer_norm(layer_norm):
    layers = list(make_agent(GymTask(hidden_size=24, layer_norm=layer_norm)).updating_net.modules())
    assert [layer.out_features for layer in layers if isinstance(layer, nn.Linear)] == [24, 24, 12, 1, 12, 2]
    assert any(isinstance(layer, nn.LayerNorm) for layer in layers) == layer_norm


@cover_settings("random_steps")
@pytest.mark.parametrize(("random_steps", "expected"), [(0, 0), (40, 40), (10**6, 100)])
def test_random_steps_precede_the_agents_actions_and_updates(tmp_path, monkeypatch, random_steps, expected):
    counts = record_calls(monkeypatch, Agent, "take_action", lambda agent, _: agent.buffer.count)
    schedule = {"total_steps": 1600, "num_envs": 20, "learning_starts": 20, "train_frequency": 20}
    run = train_run(
        GymTask(random_steps=random_steps, n_steps=1, eval_freq=1600, eval_episodes=1, **schedule), tmp_path
    )
    assert counts[0] == expected
    assert (run.step, run.agent.buffer.count) == (1600, 1600)
    assert run.updates == (1600 - max(expected, 20)) // 20


def test_explicit_random_steps_with_init_from_are_rejected(tmp_path):
    train_briefly(tmp_path)
    with pytest.raises(UsageError, match="--random-steps 40 would have no effect"):
        TwoStepSettings.create(init_from=tmp_path, random_steps=40)
