"""The names that `dueling_carracing` serves in addition to its own."""

import importlib
from typing import TYPE_CHECKING, Any

from dueling_toolkit.checks.suite import check
from dueling_toolkit.cli.main import run_command_line
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.downsampling import downsample_frames as glance
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.reporting.curves import plot_runs
from dueling_toolkit.tasks.atari import Atari
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.run import Run

if TYPE_CHECKING:
    from dueling_toolkit.envs.single import QuickCarRacing, make_env

__all__ = [
    "Atari",
    "GymTask",
    "Policy",
    "QuickCarRacing",
    "Racing",
    "Run",
    "Settings",
    "UsageError",
    "check",
    "evaluate",
    "finish",
    "glance",
    "load_policy",
    "make_env",
    "plot_runs",
    "run_command_line",
]


def __getattr__(name: str) -> Any:
    """Import the two names that need Box2D on first use."""
    if name in ("QuickCarRacing", "make_env"):
        return getattr(importlib.import_module("dueling_toolkit.envs.single"), name)
    raise AttributeError(f"dueling_carracing has no attribute {name!r}")
