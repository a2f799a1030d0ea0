"""A user's subclass runs as written, and a run claims nothing about it."""

import dataclasses

import pytest
import torch
from torch import nn

from dueling_carracing import Agent, Memory, train
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.run import Run
from tests.helpers import TwoStepSettings, flatten_weights, train_run
from tests.training.support import read_config_json, train_briefly


class MaskedDoubleAgent(Agent):
    def compute_target(self, batch):
        next_actions = self.updating_net(batch.next_states).argmax(1)
        q = self.frozen_net(batch.next_states)[range(len(next_actions)), next_actions]
        q[batch.dones.bool()] = 0
        return batch.rewards + self.gamma * q


def test_own_double_target_is_named_and_not_classified(tmp_path, capsys):
    train_briefly(tmp_path, MaskedDoubleAgent)
    config, stdout = read_config_json(tmp_path), capsys.readouterr().out
    assert "MaskedDoubleAgent with its own Agent.compute_target, make_network (source hash" in stdout
    assert "DQN" not in stdout
    assert (config["double_q"], config["inactive"]) == (True, {})
    assert config["code"]["overridden"] == ["Agent.compute_target", "make_network"]


def test_patched_method_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Agent, "sync", lambda _: None)
    assert Run(Racing(), tmp_path).writer.header["code"]["overridden"] == ["Agent.sync"]


def test_boolean_mask_of_dones_gives_the_scripts_target(tmp_path):
    settings = Racing(num_envs=8, buffer_size=1000, total_steps=5000, training_tracks=1, frame_skip=16)
    agent, envs = make_agent(settings, MaskedDoubleAgent), settings.make_envs("train", 8)
    state, _ = envs.reset(seed=0)
    for step in range(6):
        action = agent.take_action(state)
        next_state, reward, *_ = envs.step(action)
        agent.buffer.add(state, action, reward, next_state, step == 4)
        state = next_state
    batch = agent.buffer.get(64)
    assert set(batch.dones.tolist()) == {0, 1}
    torch.testing.assert_close(agent.compute_target(batch), Agent.compute_target(agent, batch))


def test_agent_with_warm_up_runs_as_written(tmp_path):
    class WarmUpAgent(Agent):
        def take_action(self, state):
            action = super().take_action(state)
            self.epsilon = 1.0 if self.buffer.count < 80 else self.epsilon
            return action

        def update_net(self, batch_size):
            return super().update_net(batch_size) if self.buffer.count > 80 else 0.0

    run = train_run(TwoStepSettings.create(total_steps=160, end_e=0.99, priority=0.5), tmp_path, WarmUpAgent)
    assert (run.agent.epsilon, run.inactive) == (0.99, {})
    assert len(set(run.agent.buffer.priorities)) > 3


def test_subclass_init_runs_once_per_run(tmp_path):
    calls = []

    class LoggingAgent(Agent):
        def __init__(self, *arguments, **options):
            calls.append(None)
            super().__init__(*arguments, **options)

    finish(train_briefly(tmp_path / "first", LoggingAgent))
    finish(train_briefly(tmp_path / "second", LoggingAgent, init_from=tmp_path / "first"))
    train(Run.resume(tmp_path / "first", TwoStepSettings, LoggingAgent, total_steps=240))
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("attributes", "expected"), [({}, 0.5**3), ({"gamma": 0.8}, 0.8**3), ({"buffer": Memory(9, (1, 4))}, 0.5)]
)
def test_agent_gamma_is_the_discount_of_its_memorys_transitions(attributes, expected):
    class Variant(Agent):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            vars(self).update(attributes)

    assert make_agent(TwoStepSettings(n_steps=3), Variant).gamma == pytest.approx(expected)


def test_sync_after_every_update_runs_with_several_updates_per_batch(tmp_path):
    class SoftAgent(Agent):
        sync_count = 0

        def sync(self):
            self.sync_count += 1

    settings = TwoStepSettings.create(total_steps=160, num_envs=16, target_network_frequency=8)
    assert train_run(settings, tmp_path, SoftAgent).agent.sync_count == (160 - 16) // 8


def define_settings_class(layer_names, activation=torch.relu):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            for name in layer_names:
                self.add_module(name, nn.Linear(4, 4 if name == "hidden" else 2))

        def forward(self, states):
            return self.output(activation(self.hidden(states.flatten(1))))

    @dataclasses.dataclass(frozen=True)
    class Custom(TwoStepSettings):
        def make_network(self, shape, actions):
            return Network()

    return Custom


def test_checkpoint_opens_with_reordered_layers_and_not_with_other_forward(tmp_path):
    run = train_run(define_settings_class(["hidden", "output"])(total_steps=80), tmp_path)
    policy = load_policy(tmp_path / "last.pt", define_settings_class(["output", "hidden"]))
    torch.testing.assert_close(policy.network.state_dict(), run.average.network.state_dict())
    with pytest.raises(UsageError, match="other Q-values"):
        load_policy(tmp_path, define_settings_class(["hidden", "output"], torch.tanh))


def test_failure_before_first_update_leaves_directory_usable(tmp_path):
    class BrokenAgent(Agent):
        def compute_target(self, batch):
            raise NameError("typo")

    with pytest.raises(NameError):
        train_briefly(tmp_path, BrokenAgent)
    assert flatten_weights(train_briefly(tmp_path)).isfinite().all()


def test_mean_advantage_over_batch_axis_is_rejected_at_start(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "dueling_carracing.dueling_sum", lambda value, advantages, _: value + advantages - advantages.mean(0)
    )
    with pytest.raises(UsageError, match="alone than in a batch"):
        Run(Racing(), tmp_path)


def test_diverged_q_does_not_inflate_actual_return(tmp_path):
    run = Run(Racing(eval_episodes=1, frame_skip=16, stall_penalty=0), tmp_path)
    for stream, bias in (
        (run.average.network.value_stream, [1300]),
        (run.average.network.advantage_stream, [9, 0, 0, 0, 0]),
    ):
        stream[2].bias.copy_(torch.tensor(bias))  # the car always coasts
    row = run.validate()
    assert row["predicted_q"] > 1300
    assert row["actual_return"] == pytest.approx(-0.16 / (1 - 0.96), rel=0.2)
