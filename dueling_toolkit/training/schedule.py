"""The learning-rate schedule, as a factor on whatever learning rate the agent has set."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dueling_carracing import Agent

WARMUP_UPDATES = 200  # when a trained network starts on a new schedule


class LearningRateSchedule:
    """A linear warm-up, a constant, and a linear decay to 0 over the last `anneal_fraction` of the run."""

    def __init__(self, anneal_fraction: float) -> None:
        self.anneal_fraction = anneal_fraction
        self.remaining_warmup_updates = 0
        self.factor = 1.0
        self.base_learning_rates: list[tuple[dict[str, Any], float]] = []  # (parameter group, rate), during a step

    def set_progress(self, progress: float) -> None:
        remaining = 1 - progress
        annealing = remaining / max(remaining, self.anneal_fraction)
        self.factor = annealing * (1 - self.remaining_warmup_updates / WARMUP_UPDATES)

    def record_update(self) -> None:
        self.remaining_warmup_updates = max(self.remaining_warmup_updates - 1, 0)

    def scale_learning_rates(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.restore_learning_rates()
        self.base_learning_rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self.factor

    def restore_learning_rates(self, *_: Any) -> None:
        for group, learning_rate in self.base_learning_rates:
            group["lr"] = learning_rate
        self.base_learning_rates = []

    @contextlib.contextmanager
    def apply_to(self, agent: Agent) -> Iterator[None]:
        """Scale the rates only during `optimizer.step`, so that the agent's own rates and schedulers stay in effect."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.restore_learning_rates)
            for optimizer in vars(agent).values():
                if isinstance(optimizer, torch.optim.Optimizer):
                    cleanup.enter_context(optimizer.register_step_pre_hook(self.scale_learning_rates))
                    cleanup.enter_context(optimizer.register_step_post_hook(self.restore_learning_rates))
            yield
