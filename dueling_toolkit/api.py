"""The names that `dueling_carracing` serves in addition to its own."""

from dueling_toolkit.checks.suite import check
from dueling_toolkit.cli.main import run_command_line
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.downsampling import downsample_frames as glance
from dueling_toolkit.envs.simulator import QuickCarRacing
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.reporting.curves import plot_runs
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.run import Run

__all__ = [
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
