"""The layers of the Atari networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dueling_toolkit.agents.networks import Float32Linear

PAPER_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel size, stride
AXIAL_CONVOLUTIONS = ((32, 5, 2), (32, 3, 2))
BAND_COUNT = 14
FOREGROUND_GAIN = 8


class Foreground(nn.Module):
    """Subtract the static background, which would otherwise dominate a two-pixel ball.

    With `has_differences`, the channels are the differences of consecutive frames, then the newest one's foreground.
    """

    backdrop: Tensor  # the name of the background in checkpoints

    def __init__(self, background: Tensor, masked_rows: int, dark_gain: float, has_differences: bool) -> None:
        super().__init__()
        self.masked_rows, self.dark_gain, self.has_differences = masked_rows, dark_gain, has_differences
        self.register_buffer("backdrop", background.clone())

    def forward(self, states: Tensor) -> Tensor:
        frames = states[:, -1:] if self.has_differences else states
        foreground = frames - self.backdrop.to(states.dtype)
        nn.functional.leaky_relu_(foreground, self.dark_gain)  # a low gain hides Breakout's missing bricks
        if self.has_differences:
            foreground = torch.cat([states.diff(dim=1), foreground], 1)
        foreground[..., : self.masked_rows, :] = 0  # so that Q-values generalize across game scores
        return foreground.mul_(FOREGROUND_GAIN)


def make_paper_convolutions(channel_count: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width, kernel_size, stride in PAPER_CONVOLUTIONS:
        layers += [nn.Conv2d(channel_count, width, kernel_size, stride), nn.ReLU(inplace=True)]
        channel_count = width
    return [*layers, nn.Flatten()]


class LinearConv1d(nn.Linear):
    """Conv1d as one matrix product, which is faster on a CPU: (B, length, *channels) to (B, windows, width)."""

    def __init__(self, channel_count: int, width: int, kernel_size: int, stride: int) -> None:
        super().__init__(channel_count * kernel_size, width)
        self.window_step = channel_count * stride

    def forward(self, inputs: Tensor) -> Tensor:
        windows = inputs.flatten(1).unfold(1, self.in_features, self.window_step)
        return super().forward(windows.contiguous())


class AxialConvolutions(nn.Module):
    """Convolve square frames vertically in one branch, and horizontally in the other.

    In each branch, the other axis is summed into BAND_COUNT bands, which become channels. One kernel therefore spans
    the screen, and sees a distant ball's offset from a paddle.
    """

    bands: Tensor  # (frame size, BAND_COUNT): each pixel's band, one-hot

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        depth, size, _ = shape
        band_indices = torch.arange(size) * BAND_COUNT // size
        self.register_buffer("bands", nn.functional.one_hot(band_indices).float(), persistent=False)
        self.branches = nn.ModuleList(self.make_branch(depth * BAND_COUNT) for _ in range(2))

    @staticmethod
    def make_branch(channel_count: int) -> nn.Sequential:
        layers = nn.Sequential()
        for width, kernel_size, stride in AXIAL_CONVOLUTIONS:
            layers.extend([LinearConv1d(channel_count, width, kernel_size, stride), nn.ReLU(inplace=True)])
            channel_count = width
        return layers.append(nn.Flatten())

    def forward(self, states: Tensor) -> Tensor:
        rows = (states @ self.bands).permute(0, 2, 1, 3)  # (B, row, depth, band)
        columns = (self.bands.T @ states).permute(0, 3, 1, 2)  # (B, column, depth, band)
        return torch.cat([self.branches[0](rows), self.branches[1](columns)], 1)


class SharedBias(Float32Linear):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, output_size, bias=False)
        self.shared = nn.Parameter(torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) + self.shared
