"""Numbered states, whose number survives any scaling of the pixels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

ACTION_COUNT = 5
DARK, BRIGHT = 40, 240
LEVEL_COUNT = 28
FIELD_INDICES = (0, 1, 2, 3, 4)  # of s0, a0, r1, s1 and terminated, in the chapter
MAX_SAMPLE_SIZE = 2000  # pixels per state that decode_states reads


class StateFormat(NamedTuple):
    """The wrappers' states, and the loop's arguments to Memory.add. The defaults are the chapter's."""

    shape: tuple[int, ...] = (4, 84, 84)
    dtype: str = "uint8"
    is_scaled: bool = False  # pixels from 0 to 1
    field_indices: tuple[int, ...] = FIELD_INDICES
    is_flag_inverted: bool = False  # the flag is 1 - terminated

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


def find_field_indices(is_image: Sequence[bool]) -> tuple[int, ...]:
    """Return the indices of s0, a0, r1, s1 and terminated. The images and the scalars each keep the chapter's order."""
    if sum(is_image) != 2:
        return FIELD_INDICES
    s0, s1 = (index for index in FIELD_INDICES if is_image[index])
    a0, r1, terminated = (index for index in FIELD_INDICES if not is_image[index])
    return s0, a0, r1, s1, terminated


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
