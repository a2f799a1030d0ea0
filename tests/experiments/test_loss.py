import numpy as np
import pytest
import torch

from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.racing import Racing
from experiments import loss
from tests.helpers import SMOKE_TEST_OVERRIDES


def make_logging_agent(label):
    return make_agent(Racing(**SMOKE_TEST_OVERRIDES | loss.VARIANTS[label], device="cpu"), loss.GradientLoggingAgent)


@pytest.mark.parametrize(("label", "reference"), [("Huber", torch.nn.SmoothL1Loss()), ("squared", None)])
def test_variant_has_its_named_loss(label, reference):
    q, target = torch.tensor([0.5, -3.0, 1000.0]), torch.zeros(3)
    expected = reference(q, target) if reference else q.square().mean() / 2
    torch.testing.assert_close(make_logging_agent(label).compute_loss(q, target), expected)


def test_update_net_logs_each_norm_and_the_running_maximum():
    agent, norms = make_logging_agent("squared"), []
    state = np.zeros(agent.buffer.shape, np.uint8)
    agent.buffer.add(state, 0, 0.0, state, True)
    for reward in (1, 100, 10):
        agent.buffer.R1[0] = reward
        agent.update_net(4)
        gradient = torch.cat([parameter.grad.flatten() for parameter in agent.updating_net.parameters()])
        norms.append(gradient.norm().item())
        assert agent.metrics["gradient_norm"] == pytest.approx(norms[-1], rel=1e-4)
    assert agent.max_gradient_norm == pytest.approx(norms[1], rel=1e-4)
    assert norms[1] > 2 * norms[2]
