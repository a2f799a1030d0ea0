import pytest
import torch
from torch.nn import functional

from dueling_carracing import DuelingDQN
from dueling_toolkit.agents.networks import CenteredConv2d, MixedPrecisionDQN, make_centered_conv_trunk
from dueling_toolkit.tasks.racing_networks import PooledAffine

SHAPE = (4, 84, 84)


@pytest.fixture(autouse=True)
def seed_rngs():
    torch.manual_seed(0)


@pytest.mark.parametrize("is_export", [True, False])
def test_centered_conv_state_dict_is_interchangeable_with_course_network(is_export):
    centered, plain = DuelingDQN(SHAPE, 5, trunk=make_centered_conv_trunk), DuelingDQN(SHAPE, 5)
    source, destination = (centered, plain) if is_export else (plain, centered)
    destination.load_state_dict(source.state_dict(), strict=True)
    states = torch.rand(3, *SHAPE)
    torch.testing.assert_close(destination(states), source(states))


def test_centered_conv_equals_convolution_of_centered_input():
    layer, states = make_centered_conv_trunk(SHAPE)[0], torch.rand(2, *SHAPE)
    expected = functional.conv2d((states - CenteredConv2d.MEAN) * CenteredConv2d.GAIN, layer.weight, layer.bias, 4)
    torch.testing.assert_close(layer(states), expected, atol=1e-4, rtol=0)


def test_pooled_affine_equals_average_pooling():
    states, layer = torch.rand(2, 1, 27, 28), PooledAffine(torch.full((27, 28), 0.5), torch.full((27, 28), 2.0))
    road, gauges = functional.avg_pool2d(states[:, :, :24], 2), functional.avg_pool2d(states[:, :, 24:], (1, 2))
    torch.testing.assert_close(layer(states), 2 * (torch.cat([road, gauges], 2) - 0.5))


def test_mixed_precision_q_values_are_float32_and_nearly_exact():
    exact, mixed, states = DuelingDQN(SHAPE, 5), MixedPrecisionDQN(SHAPE, 5), torch.rand(2, *SHAPE)
    exact.value_stream[2].bias.data += 100  # where bfloat16 rounds to multiples of 0.5
    mixed.load_state_dict(exact.state_dict())
    assert mixed(states).dtype == torch.float32
    assert 0 < (mixed(states) - exact(states)).abs().max() < 0.02
