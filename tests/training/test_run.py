"""The training loop: it learns, and a user's edits and subclasses take effect."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import dueling_carracing
from dueling_carracing import Agent, Memory, train
from dueling_toolkit.common.errors import DivergenceError, UsageError
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.run import Run
from tests.helpers import SMOKE_TEST_OVERRIDES, TwoStepSettings, flatten_weights, load_checkpoint, train_run
from tests.training.support import (
    CourseUpdateAgent,
    call_at_step,
    get_stored_transitions,
    read_config_json,
    record_learning_rates,
    train_briefly,
    train_until_interrupted,
)

SMALL_TASK = {"num_envs": 8, "hidden_size": 4}
METHOD_EDITS = {
    (Agent, "take_action"): lambda original: lambda self, state: 0 * original(self, state),
    (Agent, "update_net"): lambda original: lambda self, size: original(self, size // 2),
    (Agent, "compute_target"): lambda original: lambda self, batch: -original(self, batch),
    (Agent, "compute_loss"): lambda original: lambda self, q, target: (q - target) ** 4,
    (Agent, "sync"): lambda original: lambda self: None,
    (Memory, "get"): lambda original: lambda self, size: original(self, size + 1),
    (Memory, "add"): lambda original: lambda self, s0, a0, r1, *rest: original(self, s0, a0, -r1, *rest),
}


class StudentNetwork(nn.Module):
    """Plain PyTorch: float inputs, `view` on the convolution's output, and none of DuelingDQN's options."""

    def __init__(self, in_dim, out_dim):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(in_dim[0], 2, 12, 12), nn.Linear(98, out_dim)

    def forward(self, states):
        assert states.dtype == torch.float32
        assert states.max() <= 1
        return self.head(self.convolution(states).view(len(states), -1))


@dataclass(frozen=True)
class LinearSettings(TwoStepSettings):
    def make_network(self, shape, actions):
        return nn.Sequential(nn.Flatten(), nn.Linear(4, actions))


class OwnOptimizerAgent(Agent):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.optimizer = torch.optim.Adam(self.updating_net.parameters(), lr=0.05)


class MetricAgent(Agent):
    def compute_loss(self, q, target):
        self.metrics["bonus"] = torch.tensor([1.0, 2.0])
        return super().compute_loss(q, target)


@pytest.mark.parametrize("double_q", [True, False])
@pytest.mark.parametrize("dueling", [True, False])
def test_train_on_two_step_task_learns_true_q_values(tmp_path, double_q, dueling):
    last_row = train_run(TwoStepSettings(double_q=double_q, dueling=dueling), str(tmp_path)).log.rows[-1]
    q = load_policy(tmp_path / "last.pt", TwoStepSettings).network(torch.eye(4)[:, None])
    torch.testing.assert_close(q, torch.tensor([[0.5, 0], [0, 0.5], [0, 0], [1, 1]]), atol=0.05, rtol=0)
    assert last_row["actual_return"] == 0.75 == pytest.approx(last_row["predicted_q"], abs=0.03)


def test_train_on_carracing_improves_score(tmp_path):
    overrides = {"num_envs": 32, "batch_size": 128, "train_frequency": 64, "target_network_frequency": 640}
    settings = Racing(total_steps=40_000, log_every=10_000, eval_freq=40_000, eval_episodes=8, **overrides)
    rows = train_run(settings, tmp_path).log.rows
    assert rows[0]["episodic_return"] < 100
    assert rows[-1]["validation_score"] > 300


def test_train_with_same_settings_gives_same_weights(tmp_path):
    first, second = (Run(TwoStepSettings(total_steps=160), tmp_path / name) for name in "ab")
    train(first), train(second)
    assert torch.equal(flatten_weights(first), flatten_weights(second))


@pytest.mark.parametrize(
    "preset", [name if name == "fast" else pytest.param(name, marks=pytest.mark.slow) for name in Racing.presets]
)
def test_edit_to_course_method_changes_weights(tmp_path, monkeypatch, preset):
    overrides = SMOKE_TEST_OVERRIDES | {"num_envs": 2, "target_network_frequency": 8, "renderer": "quick"}
    overrides["reward_scale"] = 0.01  # beyond huber_delta, the gradient would not depend on the target
    settings = Racing.create(preset, **overrides, total_steps=64)
    unedited = flatten_weights(train_until_interrupted(40, settings, tmp_path / "unedited"))
    for (owner, name), edit in METHOD_EDITS.items():
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, edit(getattr(owner, name)))
            edited = flatten_weights(train_until_interrupted(40, settings, tmp_path / name))
        assert not torch.equal(edited, unedited), name


@pytest.mark.parametrize("overrides", [{}, {"n_steps": 3, "renderer": "quick"}], ids=str)
def test_course_update_on_course_preset_gives_same_weights_as_agent(tmp_path, overrides):
    settings = Racing.create("course", total_steps=100, buffer_size=100, eval_freq=100, **overrides)
    expected, actual = (
        train_until_interrupted(48, settings, tmp_path / agent_class.__name__, agent_class)
        for agent_class in (Agent, CourseUpdateAgent)
    )
    assert actual.updates == 4
    torch.testing.assert_close(flatten_weights(actual), flatten_weights(expected))


@pytest.mark.parametrize("network", [dueling_carracing.DuelingDQN, StudentNetwork, StudentNetwork((4, 84, 84), 5)])
def test_course_loop_updates_any_network(network):
    env = make_env()
    state, _ = env.reset(seed=0)
    agent = Agent(state.shape, env.action_space.n, double_q=True, network=network)
    for _ in range(12):
        action = agent.take_action(state)
        next_state, reward, terminated, _, _ = env.step(action)
        agent.buffer.add(state, action, reward, next_state, terminated)
        state = next_state
    assert agent.update_net(4) > 0
    assert not torch.equal(next(agent.frozen_net.parameters()), next(agent.updating_net.parameters()))


def test_train_stores_no_return_that_spans_reset(tmp_path):
    batch = get_stored_transitions(train_briefly(tmp_path, n_steps=3).agent.buffer, 160)
    indices = batch.states.flatten(1).argmax(1)
    expected_rewards = torch.where(indices < 2, 0.5 * (indices == batch.actions), 1.0 * (indices == 3))
    assert batch.next_states.flatten(1).argmax(1).min() >= 2
    assert batch.dones.all()
    assert batch.rewards.tolist() == expected_rewards.tolist()


def test_batch_has_no_float64(tmp_path):
    assert {tensor.dtype for tensor in train_briefly(tmp_path).agent.buffer.get(4)} == {torch.int64, torch.float32}


@pytest.mark.parametrize("tensorboard", [False, True])
def test_run_without_update_leaves_directory_usable_for_advised_command(tmp_path, tensorboard):
    if tensorboard:
        pytest.importorskip("tensorboard")
    with pytest.raises(UsageError, match="before its first update.*higher --total-episodes"):
        train_run(TwoStepSettings(total_episodes=2, tensorboard=tensorboard), tmp_path)
    with pytest.raises(UsageError, match="last.pt"):
        Run.resume(tmp_path, TwoStepSettings)
    assert train_run(TwoStepSettings(total_episodes=40), tmp_path).updates > 0


def test_total_steps_before_first_update_is_rejected_at_start(tmp_path):
    with pytest.raises(UsageError, match="--total-steps 32"):
        Run(TwoStepSettings(total_steps=32), tmp_path)


def test_stateless_optimizer_trains_to_end(tmp_path):
    class SgdSettings(TwoStepSettings):
        def get_agent_kwargs(self):
            return {"optimizer": torch.optim.SGD}

    assert train_run(SgdSettings(total_steps=160), tmp_path).log.rows[-1]["validation_score"] is not None


def test_subclass_optimizer_keeps_its_learning_rate(tmp_path):
    run = Run(TwoStepSettings(total_steps=160, anneal_fraction=0), tmp_path, OwnOptimizerAgent)
    rates = record_learning_rates(run)
    train(run)
    assert set(rates) == {0.05}


def test_subclass_scheduler_takes_effect_across_resume(tmp_path):
    class DecayingAgent(Agent):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

        def update_net(self, batch_size):
            loss = super().update_net(batch_size)
            self.scheduler.step()
            return loss

    settings = TwoStepSettings(total_steps=160, anneal_fraction=0)
    update_count = train_until_interrupted(80, settings, tmp_path, DecayingAgent).updates
    rates = record_learning_rates(run := Run.resume(tmp_path, TwoStepSettings, DecayingAgent))
    train(run)
    assert rates[:3] == pytest.approx([0.01 * 0.9 ** (update_count + index) for index in range(3)])


def test_update_without_td_errors_is_reported_as_uniform_replay(tmp_path, capsys):
    train_briefly(tmp_path, CourseUpdateAgent)
    assert read_config_json(tmp_path)["priority"] == 0
    assert "replay was uniform" in capsys.readouterr().out


def test_update_without_td_errors_stays_recorded_after_resuming_finished_run(tmp_path):
    train_briefly(tmp_path, CourseUpdateAgent)
    train(Run.resume(tmp_path, TwoStepSettings, CourseUpdateAgent))
    assert read_config_json(tmp_path)["priority"] == 0


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GymTask(**SMALL_TASK), "Dueling Double DQN on cpu"),
        (GymTask(**SMALL_TASK, dueling=False, double_q=False), "DQN on cpu"),
        (LinearSettings(), "Agent with its own make_network (source hash "),
    ],
)
def test_summary_names_agent_that_runs(tmp_path, capsys, settings, expected):
    train_until_interrupted(8, settings, tmp_path)
    assert f"{tmp_path}: {expected}" in capsys.readouterr().out


def test_summary_prints_both_parameter_counts(tmp_path, capsys):
    train_until_interrupted(8, GymTask(**SMALL_TASK), tmp_path)
    assert "85 parameters with --dueling, 86 without" in capsys.readouterr().out


def test_inactive_default_is_recorded_in_config(tmp_path):
    train_briefly(tmp_path, dueling=False, advantage="max")
    config = read_config_json(tmp_path)
    assert (config["advantage"], config["inactive"]["advantage"]["requested"]) == ("mean", "max")


def test_weight_average_excludes_initial_weights(tmp_path):
    snapshots = {}

    def record_weights(run):
        snapshots[run.updates] = nn.utils.parameters_to_vector(run.agent.updating_net.parameters()).detach()

    run = train_briefly(tmp_path, on_step=record_weights, weight_average=0.99)
    weights = {update: 0.99 ** (run.updates - update) for update in range(1, run.updates + 1)}
    expected = sum(weight * snapshots[update] for update, weight in weights.items()) / sum(weights.values())
    torch.testing.assert_close(flatten_weights(run), expected)


@pytest.mark.parametrize("priority", [0, 0.6])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_loss_names_step_and_keeps_checkpoint(tmp_path, invalid_value, priority):
    def corrupt_rewards(run):
        run.save()
        run.agent.buffer.R1[:] = invalid_value

    with pytest.raises(DivergenceError, match="diverged at step 80"):
        train_briefly(tmp_path, on_step=call_at_step(80, corrupt_rewards), priority=priority)
    assert Run.resume(tmp_path, TwoStepSettings).step == 80


def test_allocation_failure_names_flags(tmp_path):
    with pytest.raises(UsageError, match="out of memory at step 80; lower --buffer-size"):
        train_briefly(tmp_path, on_step=call_at_step(80, lambda run: torch.empty(2**60, dtype=torch.uint8)))


def test_numpy_settings_write_loadable_checkpoint(tmp_path):
    values = {"gamma": np.float64(0.9), "total_steps": np.int64(80), "double_q": np.False_, "end_e": np.float32(0.5)}
    train_briefly(tmp_path, **values)
    assert load_policy(tmp_path, TwoStepSettings).settings.gamma == 0.9


def test_agent_metric_reaches_csv(tmp_path):
    train_briefly(tmp_path, MetricAgent, log_every=80)
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert [(row["step"], row["bonus"]) for row in rows] == [("80", "1.5"), ("160", "1.5")]


def test_agent_metric_reaches_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_briefly(tmp_path, MetricAgent, log_every=80, tensorboard=True)
    scalars = events.EventAccumulator(str(tmp_path)).Reload().Scalars("bonus")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(80, 1.5), (160, 1.5)]


@pytest.mark.parametrize(("name", "value"), [("step", 1.0), ("note", "text"), ("optional", None)])
def test_invalid_agent_metric_is_rejected_by_name(tmp_path, name, value):
    with pytest.raises(UsageError, match=rf"agent.metrics\['{name}'\]"):
        train_briefly(tmp_path, on_step=lambda run: run.agent.metrics.update({name: value}))


def test_finish_without_render_writes_score_and_no_video(tmp_path):
    finish(train_briefly(tmp_path, final_episodes=3))
    assert json.loads((tmp_path / "score.json").read_text())["episodes"] == 3
    assert not (tmp_path / "lap.gif").exists()


def test_near_tie_selects_later_policy(tmp_path, monkeypatch):
    means, best_steps = iter([10, 9.5, 8.8, 12, 10.9, 5, 20, 20.5]), []  # the last two are the tiebreak's
    scores = np.array([-1, 1])  # their standard error is 1
    monkeypatch.setattr("dueling_toolkit.training.run.get_scores", lambda _: next(means) + scores)

    def record_best_step(run):
        if run.step % 80 == 0:
            best_steps.append(load_checkpoint(tmp_path / "best.pt")["step"])

    train_briefly(tmp_path, on_step=record_best_step, total_steps=480, eval_freq=80)
    assert [*best_steps, load_checkpoint(tmp_path / "best.pt")["step"]] == [80, 160, 160, 320, 320, 320, 480]
    assert next(means, None) is None


def test_degraded_final_policy_does_not_replace_best(tmp_path):
    negate_advantages = call_at_step(2400, lambda run: run.average.network.advantage_stream[2].weight.neg_())
    train_run(TwoStepSettings(), tmp_path, on_step=negate_advantages)
    assert [load_checkpoint(tmp_path / name)["step"] for name in ("best.pt", "last.pt")] == [1600, 2400]
