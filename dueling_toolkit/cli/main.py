"""Choose the settings class and the command."""

import argparse
import gc
import pkgutil
from collections.abc import Callable

import dueling_carracing
from dueling_carracing import Agent
from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.cli.arguments import Arguments, make_arguments, make_parser
from dueling_toolkit.cli.evaluate import run_evaluation
from dueling_toolkit.cli.parsing import Parser, exit_on_errors
from dueling_toolkit.cli.plot import run_plot
from dueling_toolkit.cli.train import run_study, run_training, split_axis
from dueling_toolkit.cli.watch import run_watch
from dueling_toolkit.common.errors import UsageError, format_flag
from dueling_toolkit.common.user_code import capture_script, import_class
from dueling_toolkit.tasks.gym_task import GymTask, import_env_module
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.resuming import RESUME_SETTINGS


def load_command(module_name: str, function_name: str) -> Callable[[Arguments], None]:
    """Return a command that imports its module on first use, which keeps the other commands' start-up short."""
    return lambda arguments: pkgutil.resolve_name(f"dueling_toolkit.cli.{module_name}:{function_name}")(arguments)


# Each command's flag, its function, and the other flags that it accepts.
COMMANDS: dict[str, tuple[Callable[[Arguments], None], tuple[str, ...]]] = {
    "resume": (run_training, RESUME_SETTINGS),
    "evaluate": (run_evaluation, ("episodes", "seed", "json", "csv", "workers", "entry", "timeout")),
    "check": (load_command("check", "run_check"), ("json", "csv", "workers", "entry", "timeout")),
    "watch": (run_watch, ("seed", "video")),
    "play": (load_command("watch", "run_play"), ("seed",)),
    "plot": (run_plot, ("figure", "columns")),
}
NON_TRAINING_OPTIONS = {*COMMANDS, "episodes", "json", "csv", "video", "figure", "columns", "entry", "timeout"}


def select_classes(default_class: type[Settings]) -> tuple[type[Settings], type[Agent]]:
    """Read the flags that determine which other flags exist."""
    parser = Parser(None, add_help=False)
    for flag in ("--settings-class", "--agent-class", "--env-id", "--config", "--init-from"):
        parser.add_argument(flag)
    parser.add_argument("--grid", nargs="*", action="extend", default=[])
    options, _ = parser.parse_known_args()
    agent_class = import_class(options.agent_class, Agent, "--agent-class") if options.agent_class else Agent
    import_env_module(options.env_id or "")
    if options.settings_class:
        return import_class(options.settings_class, Settings, "--settings-class"), agent_class
    task = None
    has_env_id = options.env_id is not None or any(split_axis(text)[0] == "env_id" for text in options.grid)
    if options.config:
        config = read_config(options.config)
        task, has_env_id = config["task"], has_env_id or "env_id" in config["settings"]
    elif options.init_from:
        task = read_checkpoint(options.init_from)["task"]
    is_gym_task = default_class is Racing and (has_env_id or task == GymTask.task)
    return GymTask if is_gym_task else default_class, agent_class


def parse_arguments(
    default_class: type[Settings],
    description: str | None,
    add_flags: Callable[[argparse.ArgumentParser], None] | None = None,
) -> Arguments:
    settings_class, agent_class = select_classes(default_class)
    parser = make_parser(settings_class, description)
    if add_flags:
        add_flags(parser)
    arguments = make_arguments(parser.parse_args(), settings_class, agent_class)
    if "env_id" in arguments.extras:
        raise UsageError(f"--env-id cannot be used with {settings_class.__name__}, which does not subclass GymTask")
    return arguments


def dispatch_command(arguments: Arguments) -> None:
    imports_module = ":" in arguments.overrides.get("env_id", "")  # any command may need that
    for name, (run_command, allowed_options) in COMMANDS.items():
        if name in arguments.names:
            allowed_names = {name, *allowed_options}
            if imports_module:
                allowed_names.add("env_id")
            arguments.reject_options(arguments.names - allowed_names, format_flag(name))
            return run_command(arguments)
    arguments.reject_options(NON_TRAINING_OPTIONS, "training")
    if arguments.names & {"seeds", "grid", "scheduler"}:
        if arguments.scheduler:
            arguments.reject_options({"jobs"}, "--scheduler")
        return run_study(arguments)
    arguments.reject_options({"jobs"}, "a single run; add --seeds or --grid")
    run_training(arguments)


def run_command_line() -> None:
    gc.freeze()  # otherwise each full collection traverses all of PyTorch's objects
    with exit_on_errors():
        capture_script()  # before the user can edit it for the next run
        description = "\n\n".join((dueling_carracing.__doc__ or "").split("\n\n")[:2])
        dispatch_command(parse_arguments(Racing, description))
