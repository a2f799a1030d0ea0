"""Checks and process set-up around one call of `train`."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
from torch import nn

from dueling_carracing import Agent, Progress
from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.errors import DivergenceError, UsageError, is_out_of_memory
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.run_directory import RunDirectory


def get_learning_starts(settings: Settings) -> int:
    return max(settings.learning_starts, settings.n_steps * settings.num_envs)  # so that a transition is complete


def check_run_length(settings: Settings) -> None:
    first_update_step = math.ceil(get_learning_starts(settings) / settings.train_frequency) * settings.train_frequency
    if math.ceil(first_update_step / settings.num_envs) * settings.num_envs >= settings.total_steps:
        raise UsageError(
            f"--total-steps {settings.total_steps} would end before the first update, after step {first_update_step}; "
            "raise it, or lower --learning-starts, --train-frequency and --num-envs"
        )


def configure_process(settings: Settings, step: int) -> None:
    torch.set_num_threads(settings.threads)
    cv2.setNumThreads(0)  # the images are too small to gain from threads
    # Freeing a 30 MB allocation raises glibc's dynamic M_MMAP_THRESHOLD, so batches reuse heap pages.
    np.empty(30_000_000, np.uint8)
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(settings.seed + step)
    np.random.seed([settings.seed, step])
    random.seed(settings.seed + step)


@contextlib.contextmanager
def translate_training_errors(run: Progress) -> Iterator[None]:
    """Add the step to a divergence, and the relevant flags to a failed allocation."""
    try:
        yield
    except FloatingPointError as error:
        has_finite_rewards = np.isfinite(run.agent.buffer.R1).all()
        advice = "try a lower --learning-rate" if has_finite_rewards else "a stored reward is NaN or infinite"
        raise DivergenceError(
            f"training diverged at step {run.step}: {error}. The last finite checkpoint is kept; {advice}"
        ) from None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(f"out of memory at step {run.step}; lower --buffer-size, --batch-size or --num-envs") from None


@contextlib.contextmanager
def clip_custom_updates(agent: Agent) -> Iterator[None]:
    """Apply `max_grad_norm` to an overridden `update_net` too. Clipping twice changes nothing."""

    def clip_gradient(*_: Any) -> None:
        nn.utils.clip_grad_norm_(agent.updating_net.parameters(), agent.max_grad_norm)

    is_needed = agent.max_grad_norm and type(agent).update_net is not Agent.update_net
    with agent.optimizer.register_step_pre_hook(clip_gradient) if is_needed else contextlib.nullcontext():
        yield


def preserve_last_checkpoint(directory: RunDirectory) -> None:
    """Copy last.pt to a new name, before a run that resumes from another file replaces it."""
    if (directory.path / "last.pt").exists():
        names = (f"last-{index}.pt" for index in itertools.count(1))
        name = next(name for name in names if not (directory.path / name).exists())
        directory.write(name, (directory.path / "last.pt").read_bytes())
        print_status(f"the previous last.pt is now {directory.path / name}")
