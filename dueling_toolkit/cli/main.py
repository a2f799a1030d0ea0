"""Choose the settings class and the command."""

import gc
from collections.abc import Callable
from typing import Any

import dueling_carracing
from dueling_carracing import Agent
from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.cli.arguments import Arguments, make_arguments, make_parser
from dueling_toolkit.cli.check import run_check
from dueling_toolkit.cli.evaluate import run_evaluation
from dueling_toolkit.cli.parsing import Parser, exit_on_errors
from dueling_toolkit.cli.plot import run_plot
from dueling_toolkit.cli.train import run_study, run_training, split_axis
from dueling_toolkit.cli.watch import run_play, run_watch
from dueling_toolkit.common.errors import UsageError, format_flag
from dueling_toolkit.common.user_code import capture_script, import_class
from dueling_toolkit.tasks.fields import get_field_specs
from dueling_toolkit.tasks.precedence import ENVIRONMENT_SETTINGS
from dueling_toolkit.tasks.registry import TASKS
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.tasks.user_envs import import_env, import_wrapper, normalize_wrappers
from dueling_toolkit.training.resuming import RESUME_SETTINGS

GRADING_OPTIONS = ("json", "csv", "workers", "entry", "timeout")
# Each command's flag, its function, and the other flags that it accepts.
COMMANDS: dict[str, tuple[Callable[[Arguments], None], tuple[str, ...]]] = {
    "resume": (run_training, (*RESUME_SETTINGS, *ENVIRONMENT_SETTINGS)),
    "evaluate": (run_evaluation, ("episodes", "seed", *GRADING_OPTIONS, *ENVIRONMENT_SETTINGS)),
    "check": (run_check, GRADING_OPTIONS),
    "watch": (run_watch, ("seed", "video", *ENVIRONMENT_SETTINGS)),
    "play": (run_play, ("seed", "game", *ENVIRONMENT_SETTINGS)),
    "plot": (run_plot, ("figure", "columns")),
}
NON_TRAINING_OPTIONS = {*COMMANDS, "episodes", "json", "csv", "video", "figure", "columns", "entry", "timeout"}


def make_command_parser(default_class: type[Settings], description: str | None) -> tuple[Parser, Any, Any]:
    """Read the flags that determine which other flags exist. Return the parser, the settings and the agent class."""
    parser = Parser(None, add_help=False)
    for name in ("settings_class", "agent_class", "config", "init_from", *(task.selector for task in TASKS[1:])):
        parser.add_argument(format_flag(name))
    for flag in ("--grid", "--env-wrapper"):
        parser.add_argument(flag, nargs="*", action="extend", default=[])
    options, _ = parser.parse_known_args()
    agent_class = import_class(options.agent_class, Agent, "--agent-class") if options.agent_class else Agent
    import_env(options.env_id or "")
    for reference in normalize_wrappers(options.env_wrapper):
        import_wrapper(reference)
    names = {name for name, value in vars(options).items() if value is not None}
    names |= {split_axis(text)[0] for text in options.grid}
    if options.config:
        names |= read_config(options.config)["settings"].keys()
    elif options.init_from:
        names |= read_checkpoint(options.init_from)["settings"].keys()
    settings_class = next((task for task in TASKS if task.selector in names), default_class)
    if options.settings_class:
        settings_class = import_class(options.settings_class, Settings, "--settings-class")
    if options.env_wrapper and "env_wrapper" not in get_field_specs(settings_class):
        raise UsageError("--env-wrapper needs --env-id")
    return make_parser(settings_class, description), settings_class, agent_class


def parse_arguments(default_class: type[Settings], description: str | None) -> Arguments:
    parser, *classes = make_command_parser(default_class, description)
    return make_arguments(parser.parse_args(), *classes)


def dispatch_command(arguments: Arguments) -> None:
    for name, (run_command, allowed_options) in COMMANDS.items():
        if name in arguments.names:
            arguments.reject_options(arguments.names - {name, *allowed_options}, format_flag(name))
            return run_command(arguments)
    arguments.reject_options(NON_TRAINING_OPTIONS, "training")
    if arguments.names & {"seeds", "grid", "scheduler"}:
        return run_study(arguments)
    arguments.reject_options({"jobs"}, "a single run; add --seeds or --grid")
    run_training(arguments)


def run_command_line() -> None:
    gc.freeze()  # otherwise each full collection traverses all of PyTorch's objects
    with exit_on_errors():
        capture_script()  # before the user can edit it for the next run
        description = "\n\n".join((dueling_carracing.__doc__ or "").split("\n\n")[:2])
        dispatch_command(parse_arguments(TASKS[0], description))
