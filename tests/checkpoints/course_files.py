"""The course's networks as a student defines them, independently of the script."""

import torch
from torch import nn

from dueling_carracing import DuelingDQN

STATE_SHAPE = (4, 84, 84)


def make_dueling_network(seed=0):
    torch.manual_seed(seed)
    return DuelingDQN(STATE_SHAPE, 5)


class PlainDQN(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten())
        self.net.extend([nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 5)])

    def forward(self, states):
        return self.net(states)
