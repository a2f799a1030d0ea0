import numpy as np
import pytest
import torch

from dueling_carracing import DuelingDQN
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation import bare_weights
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks import racing
from dueling_toolkit.training.run import Run
from tests.checkpoints.course_files import PlainDQN, make_dueling_network
from tests.helpers import ROOT, load_checkpoint

STATE = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)
COAST, GAS = 0, 3


def make_threshold_network(pixel_maximum):
    """Return a network that selects gas for pixels from 0 to `pixel_maximum`, and coasts at the other scale."""
    network = PlainDQN().requires_grad_(False)
    for layer in (network.net[0], network.net[2], network.net[5]):
        layer.weight.fill_(1 / layer.weight[0].numel())  # the features are the mean pixel
        layer.bias.zero_()
    network.net[7].weight.zero_()[GAS if pixel_maximum == 255 else COAST, 0] = 1
    network.net[7].bias.fill_(-1)[[COAST, GAS]] = torch.tensor([10.0, 0] if pixel_maximum == 255 else [0, 10.0])
    return network


@pytest.mark.parametrize("pixel_maximum", [1, 255])
def test_load_policy_course_weights_detects_pixel_range(tmp_path, monkeypatch, pixel_maximum):
    monkeypatch.setattr(bare_weights, "PIXEL_RANGE_EPISODES", 2)
    monkeypatch.setattr(bare_weights, "MIN_VALID_SCORE", -100)  # gas without steering scores below 0
    network = make_threshold_network(pixel_maximum)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    policy = load_policy(tmp_path / "model.pt")
    assert policy.conditions["pixels"] == f"0 to {pixel_maximum}"
    expected = network(torch.tensor(STATE[None]) * (pixel_maximum / 255))
    torch.testing.assert_close(policy.q_values(STATE), expected, rtol=1e-4, atol=1e-4)


def test_load_policy_course_weights_that_cannot_drive_say_so_and_get_pixels_0_to_1(tmp_path, monkeypatch):
    monkeypatch.setattr(bare_weights, "PIXEL_RANGE_EPISODES", 2)
    network = make_threshold_network(255)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    policy = load_policy(tmp_path / "model.pt")
    assert "the chapter's forward and wrappers do not drive" in policy.conditions["pixels"]
    torch.testing.assert_close(policy.q_values(STATE), network(torch.tensor(STATE[None]) / 255))


def test_init_from_course_weights_starts_course_preset_from_them(tmp_path, monkeypatch):
    monkeypatch.setattr(bare_weights, "select_pixel_range", lambda *_: "0 to 1")
    weights = make_dueling_network().state_dict()
    torch.save(weights, tmp_path / "course.pt")
    run = Run(racing.Racing.create(init_from=tmp_path / "course.pt", buffer_size=1000), tmp_path / "run")
    torch.testing.assert_close(run.agent.frozen_net.state_dict(), weights, check_device=False)
    assert (run.settings.gamma, run.agent.epsilon) == (0.95, 0.05)


@pytest.mark.parametrize(("divisor", "expected"), [(1, "0 to 1"), (255, "0 to 255")])
def test_load_policy_trained_course_network_detects_pixel_range(tmp_path, divisor, expected):
    weights = load_checkpoint(ROOT / "pretrained" / "conv.pt")["driver"]
    network = DuelingDQN((4, 84, 84), 5)
    network.load_state_dict(weights)
    first_name = "feature_extractor.0.weight"
    torch.save(weights | {first_name: weights[first_name] / divisor}, tmp_path / "student.pt")
    policy, (state, _) = load_policy(tmp_path / "student.pt"), make_env().reset(seed=0)
    assert policy.conditions["pixels"] == expected
    torch.testing.assert_close(policy.q_values(state), network(torch.tensor(state[None]) / 255), rtol=1e-4, atol=1e-3)
