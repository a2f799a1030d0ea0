import pytest
import torch

from dueling_carracing import Batch
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.racing import Racing
from experiments.advantage import StreamLoggingAgent
from tests.helpers import SMOKE_TEST_OVERRIDES


def get_logged_streams(advantage):
    """Return the logged V and advantages, and the network's Q on the same states."""
    agent = make_agent(Racing(**SMOKE_TEST_OVERRIDES, advantage=advantage, device="cpu"), StreamLoggingAgent)
    states, next_states = torch.rand(2, 4, *agent.buffer.shape)
    agent.compute_target(Batch(states, torch.zeros(4), torch.zeros(4), next_states, torch.zeros(4)))
    return agent.metrics["value"], agent.metrics["mean_advantage"], agent.updating_net(states)


@pytest.mark.parametrize("advantage", ["mean", "max", "none"])
def test_logged_streams_sum_to_q(advantage):
    value, advantages, q = get_logged_streams(advantage)
    torch.testing.assert_close(value + advantages, q)


@pytest.mark.parametrize(("advantage", "reduce"), [("mean", torch.mean), ("max", torch.amax)])
def test_logged_value_is_the_subtracted_statistic_of_q(advantage, reduce):
    value, _, q = get_logged_streams(advantage)
    torch.testing.assert_close(value.squeeze(1), reduce(q, 1))
