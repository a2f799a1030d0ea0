"""The trunk for CarRacing's downsampled observation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.agents.networks import Affine, make_dense_layers
from dueling_toolkit.envs.downsampling import DOWNSAMPLED_SHAPE, ROAD_ROWS


class PooledAffine(Affine):
    """Apply Affine to a state that is average-pooled from (27, 28) to (15, 14): the road 2x2, and the gauges 1x2."""

    def __init__(self, mean: Tensor, gain: Tensor) -> None:
        cell_sizes = self.sum_cells(torch.ones(DOWNSAMPLED_SHAPE))
        super().__init__(self.sum_cells(mean), self.sum_cells(gain) / cell_sizes**2)

    @staticmethod
    def sum_cells(states: Tensor) -> Tensor:
        """Strided sums are several times faster than avg_pool2d."""
        states = states[..., 0::2] + states[..., 1::2]
        road = states[..., 0:ROAD_ROWS:2, :] + states[..., 1:ROAD_ROWS:2, :]
        return torch.cat([road, states[..., ROAD_ROWS:, :]], -2)

    def forward(self, states: Tensor) -> Tensor:
        return super().forward(self.sum_cells(states))


def make_mlp_trunk(shape: Sequence[int], width: int, layer_norm: bool, standardise: bool, pool: bool) -> nn.Sequential:
    """Map states (B, depth, 27, 28) to (B, width). The camera follows the car, so no weights need sharing."""
    mean, gain = torch.full(DOWNSAMPLED_SHAPE, 0.625), torch.full(DOWNSAMPLED_SHAPE, 2.0)
    if standardise:  # subtract the observation of a straight road, and scale up the gauges
        from_center = np.abs(np.arange(28) - 13.5)
        mean[:ROAD_ROWS] = torch.tensor(np.interp(from_center, (0.5, 5.5), (0.1, 0.95)))
        mean[ROAD_ROWS] = 0.25  # wheel speeds
        mean[ROAD_ROWS + 1 :] = torch.tensor(np.where(from_center > 10, 0.55, 0.05))  # speed, steering and yaw rate
        gain[ROAD_ROWS:] = 8
    normalization = (PooledAffine if pool else Affine)(mean, gain)
    input_size = shape[0] * normalization.gain.numel()
    return nn.Sequential(normalization, nn.Flatten(), *make_dense_layers(input_size, width, layer_norm))
