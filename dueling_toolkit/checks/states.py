"""Numbered states, whose number survives any scaling of the pixels."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

ACTION_COUNT = 5
DARK, BRIGHT = 40, 240
LEVEL_COUNT = 28
MAX_SAMPLE_SIZE = 2000  # pixels per state that decode_states reads


class StateFormat(NamedTuple):
    """What the environment's wrappers produce. The defaults are the chapter's."""

    shape: tuple[int, ...] = (4, 84, 84)
    dtype: str = "uint8"
    is_scaled: bool = False  # pixels from 0 to 1

    def make_state(self, number: int) -> np.ndarray:
        """Return a state in which (number + 2) / LEVEL_COUNT of each frame is bright."""
        frame_size = math.prod(self.shape[1:])
        frame = np.where(np.arange(frame_size) < frame_size * (number + 2) / LEVEL_COUNT, BRIGHT, DARK)
        state = np.tile(frame, self.shape[0]).reshape(self.shape)
        return (state / 255 if self.is_scaled else state).astype(self.dtype)


class Transition(NamedTuple):
    state: int
    action: int
    reward: float
    next_state: int
    terminated: bool


def to_array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):
        return np.array([to_array(value) for value in values])
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def decode_states(states: Any) -> np.ndarray:
    """Return the number of each state in a batch. It is negative for a uniform image."""
    pixels = to_array(states).reshape(len(states), -1)
    pixels = pixels[:, :: 11 if pixels.shape[1] > MAX_SAMPLE_SIZE else 1].astype(float)
    with np.errstate(all="ignore"):  # an empty slot can hold NaN
        threshold = (pixels.min(1, keepdims=True) + pixels.max(1, keepdims=True)) / 2
        return ((pixels > threshold).mean(1) * LEVEL_COUNT).round().astype(int) - 2
