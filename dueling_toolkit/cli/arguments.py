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
from dueling_toolkit.tasks.precedence import remove_overridden_defaults
from dueling_toolkit.tasks.registry import TASKS
from dueling_toolkit.tasks.settings import ENVIRONMENT_SETTINGS, Settings
from dueling_toolkit.training.sweep import DEFAULT_JOB_COUNT

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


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


def make_parser(settings_class: type[Settings], description: str | None) -> Parser:
    """Return a parser whose result has only the flags that were passed."""
    parser = Parser(description, usage="%(prog)s [options]", argument_default=argparse.SUPPRESS)
    specs, add = get_field_specs(settings_class), parser.add_argument
    add("--preset", choices=settings_class.presets, help="the settings to start from (default: fast)")
    add("--config", metavar="FILE", help="start from the settings in a run's config.json")
    add("--run-dir", type=Path, help="a new or empty directory for the run or study (default: a new one in runs/)")
    add("--resume", metavar="RUN", help="continue a run; with --total-steps, extend it")
    add("--evaluate", nargs="+", action="extend", metavar="FILE", help="score checkpoints, directories or zip archives")
    episodes_help = f"with --evaluate: episodes per checkpoint (default: {settings_class.scoring_episodes})"
    add("--episodes", type=make_integer_parser(100_000), help=episodes_help)
    add("--json", action="store_true", help="with --evaluate: print one JSON line per file, with every episode")
    add("--csv", type=Path, metavar="FILE", help="with --evaluate: also write the table for a spreadsheet")
    add("--check", nargs="+", action="extend", metavar="FILE.py", help="run your own code, and name its mistakes")
    add("--entry", metavar="NAME.py", help="with a directory or archive: run each student's file of this name")
    add("--timeout", type=make_integer_parser(86_400), metavar="SECONDS", help="the time limit of a student's code")
    add("--watch", nargs="+", metavar="FILE", help="show a policy, or two side by side")
    add("--play", nargs="?", const="", metavar="FILE", help="drive with the arrow keys, beside this policy's values")
    add("--video", metavar="FILE", help="with --watch: write a .gif or .mp4 instead of opening a window")
    add("--plot", nargs="+", action="extend", metavar="RUN", help="plot the runs' learning curves")
    add("--figure", metavar="FILE", help="with --plot: the output file (default: comparison.png)")
    add(
        "--columns", nargs="+", action=CommaList, metavar="NAME", help="with --plot: the columns of metrics.csv to plot"
    )
    parse_seed = make_integer_parser(MAX_SCORING_SEED, 0)
    add("--seeds", nargs="+", action=CommaList, const=parse_seed, metavar="SEED", help="run a study on these seeds")
    add("--grid", nargs="+", action="extend", metavar="NAME=V1,V2", help="run a study on all combinations of these")
    parser.add_sweep_arguments()
    add("--agent-class", metavar="FILE.py:CLASS", help="your subclass of Agent; module:CLASS also works")
    add("--settings-class", metavar="FILE.py:CLASS", help="your settings class, whose fields become flags")
    for task in TASKS[1:]:
        if task.selector not in specs:
            selector_help = f"{get_field_specs(task)[task.selector].help_text}; add --help for this task's settings"
            add(format_flag(task.selector), metavar="NAME", help=selector_help)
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
            add(format_flag(name), *spec.aliases, **options)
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
