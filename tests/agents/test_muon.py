import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dueling_carracing import train
from dueling_toolkit.agents.muon import MuonWithAdam, orthogonalize
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.run import Run
from tests.helpers import SMOKE_TEST_OVERRIDES
from tests.training.support import train_until_interrupted


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 3))


def take_steps(network, optimizer, count):
    inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(1))
    for _ in range(count):
        optimizer.zero_grad()
        (network(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-3, 1, 1e3]))
def test_orthogonalize_approximates_polar_factor(row_count, column_count, scale):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(row_count, column_count), full_matrices=False)
    matrix = left * (scale * torch.linspace(1, 0.1, len(values))) @ right
    assert torch.linalg.matrix_norm(orthogonalize(matrix) - left @ right, 2) < 0.35


@given(st.integers(1, 32), st.integers(1, 32))
def test_orthogonalize_wide_matrix_of_any_rank_matches_direct_iteration(row_count, rank):
    torch.manual_seed(0)
    matrix = torch.randn(row_count, rank) @ torch.randn(rank, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dueling_toolkit.agents.muon.WIDE_ASPECT_RATIO", 1000)
        expected = orthogonalize(matrix)
    assert torch.linalg.matrix_norm(orthogonalize(matrix) - expected, 2) < 0.01


@pytest.mark.parametrize("column_count", [4, 400])
def test_orthogonalize_keeps_zero_matrix(column_count):
    assert not orthogonalize(torch.zeros(3, column_count)).any()


def test_first_step_is_muon_for_hidden_weight_and_adam_for_others():
    network, reference, initial_weight = make_network(), make_network(), make_network()[0].weight
    take_steps(network, MuonWithAdam(network.parameters(), 0.01, action_count=3), 1)
    take_steps(reference, torch.optim.Adam(reference.parameters(), 0.01), 1)
    hidden_weight, *others = network.parameters()
    torch.testing.assert_close(others, list(reference.parameters())[1:])
    torch.testing.assert_close(hidden_weight, initial_weight - 0.01 * 32**0.5 * orthogonalize(hidden_weight.grad))
    assert (hidden_weight - initial_weight).square().mean().sqrt().item() == pytest.approx(0.01, rel=0.3)


def test_hidden_layer_as_wide_as_the_output_uses_muon():
    network = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3))
    _, muon_group = MuonWithAdam(network.parameters(), 0.01, action_count=3).param_groups
    assert [weight.shape for weight in muon_group["params"]] == [(3, 8)]


def test_step_with_closure_equals_step_after_backward():
    network, reference = make_network(), make_network()
    inputs = torch.ones(1, 32)
    MuonWithAdam(network.parameters(), 0.01, 3).step(lambda: network(inputs).sum().backward())
    reference(inputs).sum().backward()
    MuonWithAdam(reference.parameters(), 0.01, 3).step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_loaded_optimizer_continues_identically():
    network = make_network()
    take_steps(network, optimizer := MuonWithAdam(network.parameters(), 0.01, 3), 3)
    restored_network = copy.deepcopy(network)
    restored_optimizer = MuonWithAdam(restored_network.parameters(), 0.5, 3)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(network, optimizer, 3)
    take_steps(restored_network, restored_optimizer, 3)
    torch.testing.assert_close(restored_network.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_resumed_run_continues_optimizer_state(tmp_path):
    settings = Racing(**SMOKE_TEST_OVERRIDES, total_steps=80, optimizer="muon")
    expected = train_until_interrupted(40, settings, tmp_path).agent.optimizer.state_dict()["state"]
    run = Run.resume(tmp_path)
    torch.testing.assert_close(run.agent.optimizer.state_dict()["state"], expected, atol=0, rtol=0)
    train(run)
    assert {int(state["step"]) for state in run.agent.optimizer.state.values() if "step" in state} == {run.updates}
