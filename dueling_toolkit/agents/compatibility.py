"""Checks of a network by its Q-values on fixed states, and of a checkpoint's weights against a network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.checkpoints.records import Checkpoint
from dueling_toolkit.common.errors import UsageError


def make_probe_states(shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).rand(8, *shape)).float()  # RandomState's stream is frozen


@torch.no_grad()
def compute_probe_q_values(network: nn.Module, shape: Sequence[int]) -> list[list[float]]:
    """Return a CPU network's Q-values for fixed states, or [] if they are random."""
    with torch.random.fork_rng(devices=[]):
        first, second = (network(make_probe_states(shape)).tolist() for _ in range(2))
    return first if first == second else []


def are_same_q_values(expected: Any, actual: Any) -> bool:
    tolerance = 1e-3 * np.abs(expected).max()
    return np.shape(expected) == np.shape(actual) and np.allclose(expected, actual, rtol=0, atol=tolerance)


def load_policy_weights(network: nn.Module, checkpoint: Checkpoint, shape: Sequence[int]) -> None:
    """Load the checkpoint's policy into a CPU network, or raise UsageError if it would be another policy there."""
    expected: dict[str, Any] = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual: dict[str, Any] = {name: tuple(tensor.shape) for name, tensor in checkpoint["driver"].items()}
    actual |= checkpoint.get("layers", {})
    expected |= {name: type(layer).__name__ for name, layer in network.named_modules() if name in actual}
    for name in actual | expected:
        expected_layer, actual_layer = expected.get(name, "nothing"), actual.get(name, "nothing")
        if expected_layer != actual_layer:
            raise UsageError(
                f"architecture mismatch at {name!r}: expected {expected_layer}, checkpoint has {actual_layer}"
            )
    network.load_state_dict(checkpoint["driver"])
    recorded_q_values = checkpoint.get("probe_q_values")
    if recorded_q_values and not are_same_q_values(recorded_q_values, compute_probe_q_values(network, shape)):
        raise UsageError("its weights give other Q-values in this network than in the one that was trained")


@torch.no_grad()
def check_batch_independence(network: nn.Module, shape: Sequence[int]) -> None:
    """Raise UsageError if a CPU network in evaluation mode makes a state's Q-values depend on its batch."""
    if batch_q := compute_probe_q_values(network, shape):
        single_q = [network(state[None])[0].tolist() for state in make_probe_states(shape)]
        if not are_same_q_values(batch_q, single_q):
            raise UsageError(
                "the network gives a state other Q-values alone than in a batch; "
                "take the mean advantage, and any other statistic, over the actions (dim=1), not the batch (dim=0)"
            )
