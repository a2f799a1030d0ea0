"""Check that a checkpoint's weights belong to a network, in its layers and in the function that it computes."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.checkpoints.records import Checkpoint
from dueling_toolkit.common.errors import UsageError


def get_layer_types(network: nn.Module) -> dict[str, str]:
    """Return the types of PyTorch's own layers that have no parameters, such as ReLU."""
    return {
        name: type(layer).__name__
        for name, layer in network.named_modules()
        if type(layer).__module__.startswith("torch.nn") and not list(layer.parameters())
    }


def load_policy_weights(network: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the checkpoint's policy, or raise UsageError at the first layer that differs."""
    layer_types = get_layer_types(network)
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()} | layer_types
    actual = {name: tuple(tensor.shape) for name, tensor in checkpoint["driver"].items()}
    actual_layers = actual | checkpoint.get("layers", layer_types)
    for name in [*actual, *expected, *actual_layers]:
        expected_layer, actual_layer = expected.get(name, "nothing"), actual_layers.get(name, "nothing")
        if expected_layer != actual_layer:
            raise UsageError(
                f"architecture mismatch at {name!r}: expected {expected_layer}, checkpoint has {actual_layer}"
            )
    network.load_state_dict(checkpoint["driver"])


def make_probe_states(shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).rand(2, *shape)).float()  # RandomState's stream is frozen


@torch.no_grad()
def compute_fingerprint(network: nn.Module, shape: Sequence[int]) -> list[float]:
    """Return a CPU network's Q-values for fixed states and fixed weights, or [] if they are random.

    The result identifies the code of `forward`, whatever the trained weights are.
    """
    network, rng = copy.deepcopy(network).eval(), np.random.RandomState(0)
    state = {}
    for name, tensor in network.state_dict().items():
        values = rng.rand(*tensor.shape)
        if tensor.ndim > 1:
            values = (values - 0.5) * math.sqrt(24 / tensor[0].numel())  # He initialisation
        state[name] = torch.tensor(values).to(tensor.dtype)
    network.load_state_dict(state)
    with torch.random.fork_rng(devices=[]):
        first, second = (network(make_probe_states(shape)).flatten().tolist() for _ in range(2))
    return first if first == second else []


def is_same_fingerprint(first: Sequence[float], second: Sequence[float]) -> bool:
    tolerance = 1e-3 * np.abs([*first, 0]).max()
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=tolerance)


def check_fingerprint(checkpoint: Checkpoint, fingerprint: Sequence[float]) -> None:
    if checkpoint.get("fingerprint") and not is_same_fingerprint(checkpoint["fingerprint"], fingerprint):
        raise UsageError(
            f"the network of {checkpoint['settings_class']} computes different Q-values than in training; "
            "open the checkpoint with the code that wrote it"
        )
