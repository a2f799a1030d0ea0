"""The exponential moving average of the online network, which is the policy that a run saves."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self.decay, self.update_count = decay, 0
        self.parameters = list(self.network.parameters())
        self.buffer_names = self.network.state_dict().keys() & dict(self.network.named_buffers()).keys()

    @torch.no_grad()
    def update(self, online_network: nn.Module) -> None:
        """Apply Adam's bias correction, so that the random initial weights have no part in the average."""
        self.update_count += 1
        weight = (1 - self.decay) / (1 - self.decay**self.update_count)
        get_ema_multi_avg_fn(1 - weight)(self.parameters, list(online_network.parameters()), None)
        for name in self.buffer_names:
            self.network.get_buffer(name).copy_(online_network.get_buffer(name))
