import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from dueling_toolkit.tasks.atari_networks import AxialConvolutions, Foreground, LinearConv1d


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 3), st.integers(5, 12))
def test_linear_conv1d_equals_conv1d(channel_count, kernel_size, stride, length):
    torch.manual_seed(0)
    layer, inputs = LinearConv1d(channel_count, 3, kernel_size, stride), torch.randn(2, length, channel_count)
    weight = layer.weight.view(3, kernel_size, channel_count).mT
    torch.testing.assert_close(layer(inputs), functional.conv1d(inputs.mT, weight, layer.bias, stride).mT)


@pytest.mark.parametrize(("shift", "expected"), [((0, 2), [True, False]), ((2, 0), [False, True])])
def test_axial_branch_ignores_a_shift_within_one_of_its_bands(shift, expected):
    torch.manual_seed(0)
    states = torch.zeros(1, 2, 42, 42)
    states[..., 12, 21] = 1
    network = AxialConvolutions((2, 42, 42))
    original, shifted = (network(inputs).chunk(2, 1) for inputs in (states, states.roll(shift, (2, 3))))
    assert list(map(torch.equal, original, shifted)) == expected


@pytest.mark.parametrize(
    ("has_differences", "expected"), [(True, [[-4, 6], [-0.2, 4]]), (False, [[2, -0.2], [-0.2, 4]])]
)
def test_foreground_attenuates_dark_pixels_and_keeps_signed_differences(has_differences, expected):
    states = torch.tensor([[0.75, 0.25], [0.25, 1.0]]).view(1, 2, 1, 2)
    foreground = Foreground(torch.full((1, 2), 0.5), 0, 0.1, has_differences)(states)
    torch.testing.assert_close(foreground.view(2, 2), torch.tensor(expected))
