import functools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dueling_carracing import Agent, Memory
from dueling_toolkit.agents.replay import PrioritizedMemory
from dueling_toolkit.common.errors import UsageError


class SquaredErrorAgent(Agent):
    def compute_loss(self, q, target):
        return (q - target) ** 2 / 2


class SecondSampleAgent(Agent):
    def compute_target(self, batch):
        self.buffer.get(len(batch.rewards))
        return super().compute_target(batch)


def make_prioritized_agent(agent_class=Agent):
    """Return an agent whose two transitions have TD errors 1 and -16, and so priorities 1 and 4."""
    np.random.seed(0)
    network = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(network.weight)
    memory = functools.partial(PrioritizedMemory, n_steps=1, gamma=1, alpha=0.5)
    agent = agent_class((2,), 1, capacity=8, network=network, memory=memory, lr=0, huber_delta=99, device="cpu")
    agent.buffer.add(np.eye(2), 0, [1.0, -16.0], np.eye(2), True)
    agent.update_net(64)
    return agent


@pytest.mark.parametrize("agent_class", [Agent, SecondSampleAgent])
def test_td_errors_become_priorities_and_new_transition_gets_maximum(agent_class):
    memory = make_prioritized_agent(agent_class).buffer
    memory.add(np.zeros(2), 0, 0.0, np.zeros(2), True)
    assert memory.priorities[:3].tolist() == pytest.approx([1, 4, 4], rel=1e-3)


@pytest.mark.parametrize("agent_class", [Agent, SquaredErrorAgent])
def test_importance_weights_scale_gradient_of_any_loss(agent_class):
    agent = make_prioritized_agent(agent_class)
    agent.update_net(64)
    weights = np.bincount(agent.buffer.sampled_indices) * [1, 4**-0.4]
    assert agent.updating_net.weight.grad[0].tolist() == pytest.approx([-1, 16] * weights / weights.sum(), rel=1e-3)


def test_update_priorities_of_quantiles_uses_their_mean_error():
    memory = make_prioritized_agent().buffer
    batch, q = memory.get(64), torch.zeros(64, 2, requires_grad=True)
    memory.update_priorities(batch, q, batch.rewards[:, None] * torch.tensor([2.0, 6.0]))
    q.sum().backward()
    assert memory.priorities[:2].tolist() == pytest.approx([2, 8], rel=1e-3)
    assert (q.grad.max() / q.grad.min()).item() == pytest.approx(4**0.4, rel=1e-3)


def test_update_priorities_of_other_batch_is_rejected():
    memory = make_prioritized_agent().buffer
    with pytest.raises(UsageError, match="the batch that get returned"):
        memory.update_priorities(tuple(memory.get(2)), torch.zeros(2), torch.zeros(2))


def test_sampling_frequency_is_proportional_to_priority():
    np.random.seed(0)
    states, priorities = np.zeros((20, 1, 1), int), np.random.exponential(size=20)
    memory = PrioritizedMemory(30, (1, 1), n_steps=1, gamma=1, alpha=1)
    memory.add(states, np.arange(20), 0.0, states, True)
    memory.priorities[:20] = priorities
    actions = torch.cat([memory.get(64).actions for _ in range(400)])
    np.testing.assert_allclose(np.bincount(actions) / len(actions), priorities / priorities.sum(), atol=0.008)


def test_get_without_complete_transition_names_n_steps():
    memory = PrioritizedMemory(8, (2,), n_steps=3, gamma=1, alpha=0)
    memory.add(np.zeros(2), 0, 0.0, np.zeros(2), False)
    with pytest.raises(UsageError, match="lower --n-steps"):
        memory.get(1)


@pytest.mark.parametrize(("length", "expected_count"), [(2, 2), (15, 15), (16, 14)])
def test_truncated_episode_loses_its_end_only_if_that_is_a_small_fraction(length, expected_count):
    memory = PrioritizedMemory(20, (1,), n_steps=3, gamma=1, alpha=0)
    for step in range(length):
        memory.add([step], step, 1.0, [step + 1], False, step == length - 1)
    batch = memory.get(500)
    assert set(batch.actions.tolist()) == set(range(expected_count))
    assert batch.rewards.tolist() == (length - batch.actions).clamp(max=3).tolist()
    assert not batch.dones.any()


def test_get_that_bypasses_sample_indices_is_rejected(monkeypatch):
    memory = make_prioritized_agent().buffer
    batch = memory.get(2)
    monkeypatch.setattr(Memory, "get", lambda *_: batch)
    with pytest.raises(UsageError, match="sample_indices"):
        memory.get(2)


def compute_naive_transition(history, n_steps):
    """Return (reward, next state, done) of the transition at history[0], or None if it is incomplete."""
    total_reward = 0
    for delay, (state, _, reward, next_state, terminated, truncated) in enumerate(history):
        if delay and not np.array_equal(state, history[delay - 1][3]):
            return None
        total_reward += 0.9**delay * reward
        if terminated or delay == n_steps - 1:
            return total_reward, next_state[0], terminated
        if truncated:
            return None


@mock.patch("dueling_toolkit.agents.replay.MAX_DROPPED_FRACTION", 99)
@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 5), st.integers(0, 9))
def test_n_step_transitions_equal_naive_list(seed, env_count, n_steps, extra_capacity):
    rng, capacity, log = np.random.default_rng(seed), env_count * n_steps + extra_capacity, []
    memory = PrioritizedMemory(capacity, (1,), n_steps=n_steps, gamma=0.9, alpha=0)
    s0 = np.zeros((env_count, 1))
    for _ in range(20):
        s1 = rng.integers(2, size=(env_count, 1)).astype(float)  # so a reset often repeats the last state
        terminated, truncated, unreported_reset = rng.random((3, env_count)) < 0.1
        columns = (s0, len(log) + np.arange(env_count), rng.normal(size=env_count), s1, terminated, truncated)
        memory.add(*columns)
        log += zip(*columns, strict=True)
        s0 = np.where((terminated | truncated | unreported_reset)[:, None], 0, s1)
        naive = {
            index: compute_naive_transition(log[index::env_count], n_steps) for index in range(len(log))[-capacity:]
        }
        if expected := {index: transition for index, transition in naive.items() if transition}:
            _, actions, rewards, next_states, dones = memory.get(500)
            assert set(actions.tolist()) == expected.keys()
            actual = np.transpose([rewards, next_states[:, 0], dones])
            np.testing.assert_allclose(actual, [expected[index] for index in actions.tolist()], atol=1e-5)
