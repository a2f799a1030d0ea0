"""Behaviour that needs a CUDA device."""

import json

import numpy as np
import pytest
import torch

from dueling_carracing import train
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.run import Run
from tests.helpers import SCRIPT, SMOKE_TEST_OVERRIDES, flatten_weights, run_python, train_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("glance", [True, False])
def test_same_seed_on_cuda_gives_same_weights(tmp_path, glance):
    settings = Racing(**SMOKE_TEST_OVERRIDES | {"batch_size": 384}, total_steps=120, glance=glance, device="cuda")
    first, second = (flatten_weights(train_run(settings, tmp_path / name)) for name in "ab")
    assert first.is_cuda
    assert torch.equal(first, second)


@pytest.mark.parametrize("glance", [True, False])
def test_update_on_cuda_matches_cpu(glance):
    def compute_update(device):
        agent = make_agent(Racing(**SMOKE_TEST_OVERRIDES, glance=glance, bf16=False, device=device))
        rng = np.random.default_rng(0)
        states, next_states = rng.integers(256, size=(2, 64, *agent.buffer.shape), dtype=np.uint8)
        agent.buffer.add(states, rng.integers(5, size=64), rng.normal(size=64), next_states, rng.random(64) < 0.2)
        loss = agent.update_net(32)
        return loss, torch.cat([parameter.grad.cpu().flatten() for parameter in agent.updating_net.parameters()])

    (loss, gradient), (cuda_loss, cuda_gradient) = compute_update("cpu"), compute_update("cuda")
    assert cuda_loss == pytest.approx(loss, rel=1e-3)
    assert (cuda_gradient - gradient).norm() < 0.05 * gradient.norm()  # cuDNN convolves with 10-bit mantissas


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_resume_on_other_device_continues_from_same_weights(tmp_path, first, second):
    weights = flatten_weights(train_run(Racing(**SMOKE_TEST_OVERRIDES, total_steps=80, device=first), tmp_path))
    run = Run.resume(tmp_path, total_steps=160, device=second)
    torch.testing.assert_close(flatten_weights(run), weights.to(second), atol=0, rtol=0)
    train(run)
    assert run.step == 160
    assert not torch.equal(flatten_weights(run), weights.to(second))


def test_cuda_checkpoint_scores_same_without_cuda(tmp_path):
    train_run(Racing(**SMOKE_TEST_OVERRIDES, total_steps=80, device="cuda"), tmp_path)
    stdout = run_python(SCRIPT, "--evaluate", tmp_path, "--episodes", 1, "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(stdout)["mean"] == evaluate(load_policy(tmp_path), 1)["mean"]
