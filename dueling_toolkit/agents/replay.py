"""The script's Memory with n-step returns and prioritised sampling (Schaul et al. 2016)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dueling_carracing import Batch, Memory
from dueling_toolkit.common.errors import UsageError, check_finite

BETA = 0.4  # the importance-sampling exponent; 1 would remove all the sampling bias
CANDIDATES_PER_SAMPLE = 16
MAX_DROPPED_FRACTION = 1 / 8  # of a truncated episode's transitions


def estimate_buffer_bytes(capacity: int, shape: Sequence[int]) -> int:
    """Return the size of a full memory of overlapping stacks, with Python's overhead per frame."""
    depth, frame_bytes = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, 4 * shape[0])
    return int(capacity * (1.02 * (frame_bytes + 48) + 16 * depth + 24))


class IndexedBatch(Batch):
    indices: np.ndarray  # of its transitions in the memory


class PrioritizedMemory(Memory):
    """Extend each transition over `n_steps` steps, and sample in proportion to |its latest TD error| ** `alpha`.

    A transition is sampled only once it has `n_steps` steps or ends in termination. Every bootstrap therefore has the
    discount gamma ** n_steps, which the agent's `gamma` must hold, and `dones` stays 0 or 1. The exception is a
    short truncated episode: dropping its end would overweight terminations, so that is kept, and discounted too much.
    """

    def __init__(self, *arguments: Any, n_steps: int, gamma: float, alpha: float) -> None:
        super().__init__(*arguments)
        self.n_steps, self.gamma, self.alpha = n_steps, gamma, alpha
        self.priorities = np.zeros(self.capacity)  # 0 for an incomplete transition
        self.initial_priority = 1.0  # for a transition whose TD error is not known yet
        self.has_td_errors = False
        self.previous_indices = np.zeros(0, int)
        self.episode_steps = np.zeros(0, int)  # per environment: the earlier steps of its episode

    def add(self, s0: Any, a0: Any, r1: Any, s1: Any, terminated: Any, truncated: Any = False) -> None:
        first_index = self.count
        super().add(s0, a0, r1, s1, terminated, truncated)
        indices = np.arange(first_index, self.count) % self.capacity
        if len(indices) == len(self.previous_indices):
            self.episode_steps *= (self.S0[indices] == self.S1[self.previous_indices]).all(1)
        else:
            self.episode_steps = np.zeros(len(indices), int)
        self.priorities[indices] = 0
        is_short = MAX_DROPPED_FRACTION * (self.episode_steps + 1) < self.n_steps - 1
        completes_all = (self.Dn[indices] > 0) | np.logical_and(truncated, is_short)
        for age in range(self.n_steps):
            is_open = self.episode_steps >= age
            newest = indices[is_open]
            earlier = (newest - age * len(indices)) % self.capacity
            if age:
                self.R1[earlier] += self.gamma**age * self.R1[newest]
                self.S1[earlier], self.Dn[earlier] = self.S1[newest], self.Dn[newest]
            is_complete = completes_all[is_open] | (age == self.n_steps - 1)
            self.priorities[earlier[is_complete]] = self.initial_priority
        self.episode_steps = np.where(np.logical_or(terminated, truncated), 0, self.episode_steps + 1)
        self.previous_indices = indices

    def get(self, batch_size: int) -> Batch:
        self.sampled_indices: Any = None
        batch = IndexedBatch(*super().get(batch_size))
        if self.sampled_indices is None:
            raise UsageError("Memory.get must call self.sample_indices; or pass --n-steps 1 --priority 0")
        batch.indices = self.sampled_indices
        return batch

    def sample_indices(self, batch_size: int) -> np.ndarray:
        """Sample by priority from the script's own, larger sample, which needs no sum tree."""
        candidates = super().sample_indices(CANDIDATES_PER_SAMPLE * batch_size)
        if not self.priorities[candidates].any():
            candidates = np.flatnonzero(self.priorities)
        if not len(candidates):
            raise UsageError(f"no episode has ended or lasted --n-steps {self.n_steps} steps; lower --n-steps")
        cumulative = self.priorities.take(candidates).cumsum()
        draws = self.rng.random(batch_size) * cumulative[-1]
        self.sampled_indices = candidates[cumulative.searchsorted(draws, "right")]
        return self.sampled_indices

    def update_priorities(self, batch: Batch, q: Tensor, target: Tensor) -> None:
        """Store the priorities of `batch`, and scale the gradient through `q` by the importance-sampling weights.

        `q` and `target` have shape (B, ...), and the TD error is their mean absolute difference. Call before backward.
        """
        if not self.alpha:
            return
        if not isinstance(batch, IndexedBatch) or q.shape != target.shape or len(q) != len(batch.indices):
            raise UsageError("update_priorities takes the batch that get returned, and q and target of shape (B, ...)")
        td_errors = (target.detach() - q.detach()).abs().reshape(len(q), -1).mean(1).cpu()
        check_finite(td_errors, "the batch of TD errors")
        weights = self.priorities[batch.indices] ** -BETA
        gradient_scale = q.new_tensor(weights / weights.mean()).view(-1, *[1] * (q.ndim - 1))
        q.register_hook(lambda gradient: gradient * gradient_scale)  # so that any loss of q is weighted
        self.priorities[batch.indices] = (td_errors.numpy() + 1e-3) ** self.alpha
        self.initial_priority = self.priorities[batch.indices].max()
        self.has_td_errors = True
