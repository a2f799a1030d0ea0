import numpy as np
import pytest
import torch
from torch import nn

from dueling_carracing import Agent, Memory
from dueling_toolkit.agents.replay import Priorities


class SquaredErrorAgent(Agent):
    def compute_loss(self, q, target):
        return (q - target) ** 2 / 2


def make_prioritised_agent(agent_class=Agent):
    """Return an agent whose two transitions have TD errors 1 and -16, and so priorities 1 and 4."""
    np.random.seed(0)
    network = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(network.weight)
    agent = agent_class((2,), 1, capacity=8, network=network, lr=0, huber_delta=99, device="cpu")
    agent.buffer.priorities = Priorities(8, alpha=0.5)
    agent.buffer.add(np.eye(2), 0, [1.0, -16.0], np.eye(2), True)
    agent.update_net(64)
    return agent


def test_td_errors_become_priorities_and_new_transition_gets_maximum():
    memory = make_prioritised_agent().buffer
    memory.add(np.zeros(2), 0, 0.0, np.zeros(2), True)
    assert memory.priorities.values[:3].tolist() == pytest.approx([1, 4, 4], rel=1e-3)


@pytest.mark.parametrize("agent_class", [Agent, SquaredErrorAgent])
def test_importance_weights_scale_gradient_of_any_loss(agent_class):
    agent = make_prioritised_agent(agent_class)
    agent.update_net(64)
    weights = np.bincount(agent.buffer.priorities.sampled_indices) * [1, 4**-0.4]
    assert agent.updating_net.weight.grad[0].tolist() == pytest.approx([-1, 16] * weights / weights.sum(), rel=1e-3)


def test_sampling_frequency_is_proportional_to_priority():
    np.random.seed(0)
    memory, states, priorities = Memory(30, (1, 1)), np.zeros((20, 1, 1), int), np.random.exponential(size=20)
    memory.priorities = Priorities(30, alpha=1)
    memory.add(states, np.arange(20), 0.0, states, True)
    memory.priorities.values[:20] = priorities
    actions = torch.cat([memory.get(64).actions for _ in range(400)])
    np.testing.assert_allclose(np.bincount(actions) / len(actions), priorities / priorities.sum(), atol=0.008)
