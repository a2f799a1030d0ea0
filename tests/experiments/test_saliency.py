import numpy as np
import pytest
import torch

from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.tasks.construction import get_env_shapes
from dueling_toolkit.tasks.racing import Racing
from experiments import saliency
from tests.helpers import PRETRAINED_POLICY, ROOT

RELEASED_POLICY = ROOT / "tests" / "released" / "driver.pt"
STATE = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)


def make_untrained_policy(**overrides):
    torch.manual_seed(0)
    settings = Racing.create(**overrides)
    return Policy(settings, settings.make_network(get_env_shapes(settings).input_shape, 5))


@pytest.mark.parametrize(
    "make_policy",
    [
        lambda: load_policy(RELEASED_POLICY),
        lambda: make_untrained_policy(pool_input=True),
        lambda: make_untrained_policy(preset="course"),
    ],
    ids=["released", "pooled", "convolutional"],
)
def test_compute_saliency_matches_the_jacobian_of_q(make_policy):
    policy = make_policy()
    network_input = torch.tensor(policy.settings.preprocess(STATE[None])) / 255
    jacobian = torch.autograd.functional.jacobian(lambda states: policy.network(states)[0], network_input)[:, 0]
    expected = {"value": jacobian.mean(0), "advantage": jacobian[policy(STATE)] - jacobian.mean(0)}
    maps = saliency.compute_saliency(policy, STATE)
    for stream, gradient in expected.items():
        expected_map = gradient.abs().sum(0).numpy()
        np.testing.assert_allclose(maps[stream], expected_map, atol=1e-3 * expected_map.max())


def test_compute_saliency_rescale_gradient_changes_nothing():
    plain, rescaled = (
        saliency.compute_saliency(make_untrained_policy(rescale_gradient=value), STATE) for value in (False, True)
    )
    np.testing.assert_array_equal(plain["value"], rescaled["value"])


@pytest.mark.parametrize("shape", [(27, 28), (84, 84)])
def test_project_onto_frame_preserves_the_total(shape):
    saliency_map = np.random.default_rng(0).random(shape)
    frame = saliency.project_onto_frame(saliency_map)
    assert frame.shape == (84, 84)
    assert frame.sum() == pytest.approx(saliency_map.sum())


def test_command_plain_network_is_rejected(run_cli, monkeypatch):
    monkeypatch.setattr(saliency, "load_policy", lambda _: make_untrained_policy(dueling=False))
    status, _, stderr = run_cli("plain.pt", main=saliency.main)
    assert status == 2
    assert "plain.pt was trained with --no-dueling" in stderr


def test_command_pretrained_policy_reports_both_scenes(run_cli, tmp_path):
    _, stdout, _ = run_cli(PRETRAINED_POLICY, "--out", tmp_path, main=saliency.main)
    assert [stdout.count(scene) for scene in saliency.SCENES] == [2, 2]
    assert (tmp_path / "saliency.png").exists()
