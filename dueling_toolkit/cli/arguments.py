"""The trainer's flags."""

import argparse
import ast
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.cli.parsing import CommaList, Parser, make_integer_parser, parse_integer
from dueling_toolkit.common.errors import UsageError, format_flag
from dueling_toolkit.envs.seeds import MAX_SCORING_SEED
from dueling_toolkit.tasks.fields import FieldSpec, get_field_specs
from dueling_toolkit.tasks.precedence import ENVIRONMENT_SETTINGS, MACHINE_SETTINGS, remove_overridden_defaults
from dueling_toolkit.tasks.registry import TASKS
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.sweep import DEFAULT_JOB_COUNT

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
GROUP_TITLES = {
    "first": "first steps",
    "ideas": "Double and Dueling",
    "results": "options of --evaluate, --check, --watch and --plot",
    "tasks": "other tasks",
    "studies": "your own variants, and studies",
    "learner": "the learner",
    "task": "this task's network, reward shaping and augmentation",
    "run": "logging, validation and hardware",
}
GROUPED_SETTINGS = {
    "first": ("seed", "total_steps", "total_episodes"),
    "ideas": ("double_q", "dueling", "advantage"),
    "tasks": (*ENVIRONMENT_SETTINGS, "game"),
    "studies": ("init_from",),
    "run": ("log_every", "eval_freq", "eval_episodes", "final_episodes", "bf16", *MACHINE_SETTINGS),
}


@dataclasses.dataclass
class Arguments:
    """A parsed command line."""

    settings_class: type[Settings]
    agent_class: type[Agent]
    class_flags: list[str]  # the flags that named the classes, for commands that the output suggests
    names: set[str]  # all flags that were passed
    overrides: SettingValues  # the flags that are settings
    preset: str | None = None
    config: str | None = None
    run_dir: Path | None = None
    resume: str | None = None
    evaluate: list[str] = dataclasses.field(default_factory=list)
    episodes: int | None = None
    json: bool = False
    csv: Path | None = None
    check: list[str] = dataclasses.field(default_factory=list)
    entry: str = ""
    timeout: int | None = None
    watch: list[str] = dataclasses.field(default_factory=list)
    play: str = ""
    video: str | None = None
    plot: list[str] = dataclasses.field(default_factory=list)
    figure: str = "comparison.png"
    columns: list[str] = dataclasses.field(default_factory=list)
    seeds: list[int] = dataclasses.field(default_factory=list)
    grid: list[str] = dataclasses.field(default_factory=list)
    jobs: int = DEFAULT_JOB_COUNT
    scheduler: str | None = None

    @property
    def env_options(self) -> SettingValues:
        return {name: value for name, value in self.overrides.items() if name in ENVIRONMENT_SETTINGS}

    def reject_options(self, names: set[str], context: str) -> None:
        if incompatible := self.names & names:
            raise UsageError(f"{format_flag(min(incompatible))} cannot be used with {context}")


def parse_boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return BOOLEANS[text.lower()]


def parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def get_value_parser(spec: FieldSpec) -> Callable[[str], Any]:
    parsers: dict[type | None, Callable[[str], Any]] = {bool: parse_boolean, int: parse_integer, None: parse_literal}
    if spec.metavar:
        return lambda text: [text]
    return parsers.get(spec.value_type) or spec.value_type or str


def format_setting_help(name: str, spec: FieldSpec, settings_class: type[Settings]) -> str:
    values = {
        preset: remove_overridden_defaults(settings_class, overrides).get(name, spec.default)
        for preset, overrides in settings_class.presets.items()
    }
    default = values.get("fast", spec.default)
    others = "".join(f"; {preset}: {value}" for preset, value in values.items() if value != default)
    return f"{spec.help_text} (default: {'none' if default in ('', ()) else default}{others})".replace("%", "%%")


def add_command_flags(parser: Parser, settings_class: type[Settings]) -> dict[str, Any]:
    """Add the flags that are not settings. Return each group's `add_argument`, by a key of GROUP_TITLES."""
    groups = {name: parser.add_argument_group(title).add_argument for name, title in GROUP_TITLES.items()}
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = groups["first"]
    add("--preset", choices=settings_class.presets, help="the settings to start from (default: fast)")
    add("--check", **repeatable, metavar="FILE.py", help="run your own file, and name its mistakes")
    add("--evaluate", **repeatable, metavar="FILE", help="score checkpoints, programs, directories or zip archives")
    add("--watch", nargs="+", metavar="FILE", help="show a policy, or two side by side")
    add("--play", nargs="?", const="", metavar="FILE", help="drive with the arrow keys, beside this policy's values")
    add("--plot", **repeatable, metavar="RUN", help="plot the runs' learning curves")
    add("--run-dir", type=Path, help="a new or empty directory for the run or study (default: a new one in runs/)")
    add("--resume", metavar="RUN", help="continue a run; with --total-steps, extend it")

    add = groups["results"]
    episodes_help = f"with --evaluate: episodes per submission (default: {settings_class.scoring_episodes})"
    add("--episodes", type=make_integer_parser(100_000), help=episodes_help)
    add("--json", action="store_true", help="with --evaluate or --check: print one JSON line per file")
    add("--csv", type=Path, metavar="FILE", help="with --evaluate or --check: also write a table for a spreadsheet")
    add("--entry", metavar="NAME.py", help="with a directory or archive: run each student's file of this name")
    timeout_help = "the limit per checked file, or per episode of a scored program"
    add("--timeout", type=make_integer_parser(86_400), metavar="SECONDS", help=timeout_help)
    add("--video", metavar="FILE", help="with --watch: write a .gif or .mp4 instead of opening a window")
    add("--figure", metavar="FILE", help="with --plot: the output file (default: comparison.png)")
    add("--columns", nargs="+", action=CommaList, metavar="NAME", help="with --plot: these columns of metrics.csv")

    add = groups["studies"]
    add("--agent-class", metavar="FILE.py:CLASS", help="your subclass of Agent; module:CLASS also works")
    add("--settings-class", metavar="FILE.py:CLASS", help="your settings class, whose fields become flags")
    add("--config", metavar="FILE", help="start from the settings in a run's config.json")
    parse_seed = make_integer_parser(MAX_SCORING_SEED, 0)
    add("--seeds", nargs="+", action=CommaList, const=parse_seed, metavar="SEED", help="run a study on these seeds")
    add("--grid", **repeatable, metavar="NAME=V1,V2", help="run a study on all combinations of these")
    parser.add_sweep_arguments(add)
    return groups


def select_group(name: str) -> str:
    base_group = "learner" if name in get_field_specs(Settings) else "task"
    return next((group for group, names in GROUPED_SETTINGS.items() if name in names), base_group)


def make_parser(settings_class: type[Settings], description: str | None) -> Parser:
    """Return a parser whose result has only the flags that were passed."""
    parser = Parser(description, usage="%(prog)s [options]", argument_default=argparse.SUPPRESS)
    specs, groups = get_field_specs(settings_class), add_command_flags(parser, settings_class)
    for task in TASKS[1:]:
        if task.selector not in specs:
            selector_help = f"{get_field_specs(task)[task.selector].help_text}; add --help for this task's settings"
            groups["tasks"](format_flag(task.selector), metavar="NAME", help=selector_help)
    for name, spec in specs.items():
        options: dict[str, Any] = {"help": format_setting_help(name, spec, settings_class)}
        if spec.value_type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif spec.metavar:
            options |= {"nargs": "+", "action": "extend", "metavar": spec.metavar}
        else:
            options["type"] = get_value_parser(spec)
            options["metavar"] = "|".join(spec.choices) or (spec.value_type or str).__name__.upper()
        try:
            groups[select_group(name)](format_flag(name), *spec.aliases, **options)
        except (argparse.ArgumentError, ValueError) as error:
            raise UsageError(f"rename the setting {settings_class.__name__}.{name}: {error}") from None
    return parser


def make_arguments(
    namespace: argparse.Namespace, settings_class: type[Settings], agent_class: type[Agent]
) -> Arguments:
    values = dict(vars(namespace))
    class_flags = [
        argument
        for name in ("settings_class", "agent_class")
        if name in values
        for argument in (format_flag(name), values.pop(name))
    ]
    if ":" in values.get("env_id", "") or "env_wrapper" in values:
        class_flags += ["--env-id", values["env_id"]] if "env_id" in values else []
        class_flags += ["--env-wrapper", *values["env_wrapper"]] if "env_wrapper" in values else []
    names, option_names = set(values), {field.name for field in dataclasses.fields(Arguments)}
    overrides = {name: values.pop(name) for name in names & get_field_specs(settings_class).keys()}
    if unknown := values.keys() - option_names:
        raise UsageError(f"{format_flag(min(unknown))} cannot be used with {settings_class.__name__}")
    return Arguments(settings_class, agent_class, class_flags, names, overrides, **values)
