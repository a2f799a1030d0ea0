"""Trunks and layers for DuelingDQN that the course does not have."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import dueling_carracing
from dueling_carracing import DuelingDQN


class Float32Linear(nn.Linear):
    """An output layer that ignores autocast, since bfloat16 rounds more coarsely than the gaps between Q-values."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))


class MixedPrecisionDQN(DuelingDQN):
    uses_autocast = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for stream in get_streams(self):
            output_layer: Any = stream[-1]
            stream[-1] = Float32Linear(output_layer.in_features, output_layer.out_features, device="meta")
            stream[-1].load_state_dict(output_layer.state_dict(), assign=True)

    def forward(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, torch.bfloat16, self.uses_autocast):
            return super().forward(states)


def copy_to_cpu(network: nn.Module) -> nn.Module:
    """Return a copy that computes as a loaded policy does: on the CPU, in float32 and in evaluation mode."""
    network = copy.deepcopy(network).cpu().eval()
    for module in network.modules():
        if isinstance(module, MixedPrecisionDQN):
            module.uses_autocast = False
    return network


def get_streams(network: DuelingDQN) -> list[nn.Sequential]:
    return [network.value_stream, network.advantage_stream] if network.dueling else [network.q_stream]


def rescale_gradient(trunk: nn.Module, inputs: Any, features: Tensor) -> None:
    """A forward hook that divides the two streams' summed gradient by sqrt(2), as Wang et al. do."""
    if features.requires_grad:
        features.register_hook(lambda gradient: gradient / math.sqrt(2))


def make_dueling_network(shape: Sequence[int], actions: int, rescale: bool, bf16: bool, **options: Any) -> DuelingDQN:
    network = (MixedPrecisionDQN if bf16 else DuelingDQN)(shape, actions, **options)
    if rescale and network.dueling:
        network.feature_extractor.register_forward_hook(rescale_gradient)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # faster convolutions


def make_dense_layers(input_size: int, width: int, layer_norm: bool) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for size in (input_size, width):
        layers += [nn.Linear(size, width), nn.LayerNorm(width) if layer_norm else nn.Identity(), nn.ReLU()]
    return layers


class Affine(nn.Module):
    """Compute (states - mean) * gain with constants that are not in the state_dict."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Tensor, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("offset", -gain * mean, persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return torch.addcmul(self.offset, states, self.gain)


class Standardize(nn.Module):
    """Standardize each entry of a vector by its statistics in `samples`, which the state_dict keeps.

    Entries that are always 0 or 1 keep their scale. asinh is linear near 0, and compresses values far beyond `samples`.
    """

    DEVIATIONS = 3  # per unit. A trained policy reaches a wider range of states than random play does
    mean: Tensor
    scale: Tensor

    def __init__(self, samples: Tensor) -> None:
        super().__init__()
        is_binary = ((samples == 0) | (samples == 1)).all(0)
        std, mean = torch.std_mean(samples.double(), 0, correction=0)
        scale = torch.where(
            std > 1e-6 * mean.abs(), self.DEVIATIONS * std, mean.abs()
        )  # a constant entry has no deviation
        self.register_buffer("mean", torch.where(is_binary, 0, mean).float())
        self.register_buffer("scale", torch.where(is_binary, 1, scale).float())

    def forward(self, states: Tensor) -> Tensor:
        return ((states - self.mean) / self.scale).asinh()


class CenteredConv2d(nn.Module):
    """Train an unpadded convolution as if its input were (x - MEAN) * GAIN.

    The transform is folded into the weights, in `forward` and in the state_dict, which is that of a plain Conv2d on x.
    """

    MEAN, GAIN = 0.55, 6.0

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        assert convolution.bias is not None and not any(convolution.padding)
        self.weight, self.bias, self.stride = convolution.weight, convolution.bias, convolution.stride
        self.register_state_dict_post_hook(export_folded_weights)
        self.register_load_state_dict_pre_hook(import_folded_weights)

    def fold_weights(self) -> tuple[Tensor, Tensor]:
        weight = self.GAIN * self.weight
        return weight, self.bias - self.MEAN * weight.sum((1, 2, 3))

    def forward(self, states: Tensor) -> Tensor:
        return functional.conv2d(states, *self.fold_weights(), self.stride)


def export_folded_weights(layer: CenteredConv2d, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    with torch.no_grad():
        state[f"{prefix}weight"], state[f"{prefix}bias"] = layer.fold_weights()


def import_folded_weights(layer: CenteredConv2d, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    weight = state[f"{prefix}weight"]
    state[f"{prefix}bias"] = state[f"{prefix}bias"] + layer.MEAN * weight.sum((1, 2, 3))
    state[f"{prefix}weight"] = weight / layer.GAIN


def make_centered_conv_trunk(shape: Sequence[int]) -> nn.Sequential:
    trunk: Any = dueling_carracing.make_conv_trunk(shape)
    trunk[0] = CenteredConv2d(trunk[0])
    return trunk
