"""The commands that train: one run, --resume, and a study."""

import argparse
import dataclasses
import itertools
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from dueling_carracing import Agent, train
from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.cli.arguments import Arguments, get_value_parser
from dueling_toolkit.cli.parsing import format_command
from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.common.user_code import import_class
from dueling_toolkit.tasks.fields import get_field_specs
from dueling_toolkit.tasks.precedence import HARDWARE_SETTINGS, resolve_settings
from dueling_toolkit.tasks.registry import TASKS, check_agent_class, find_settings_class
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.jobs import Variant
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.study import Study, check_run_count, train_and_score
from dueling_toolkit.training.study_summary import summarize_study
from dueling_toolkit.training.sweep import raise_on_failures


def make_settings(arguments: Arguments) -> Settings:
    settings_class, overrides = arguments.settings_class, arguments.overrides
    grid_names = [name for name, _ in map(split_axis, arguments.grid)]
    if arguments.config is None:
        return resolve_settings(settings_class, overrides, arguments.preset, grid_names=grid_names)
    arguments.reject_options({"preset"}, "--config")
    config = read_config(arguments.config)
    config["task"] = config["task"] or settings_class.task
    with prefix_errors(arguments.config):
        find_settings_class(config, settings_class)
        settings_class.check_task(config["task"])
        if arguments.agent_class is Agent:
            check_agent_class(config, Agent)
        values = {name: value for name, value in config["settings"].items() if name not in HARDWARE_SETTINGS}
        saved = settings_class.from_dict(values)
        settings_class.check_edited_config(values, overrides)
    return resolve_settings(settings_class, overrides, saved=saved.get_values(), grid_names=grid_names)


def run_training(arguments: Arguments) -> None:
    if arguments.resume is not None:
        run = Run.resume(arguments.resume, arguments.settings_class, arguments.agent_class, **arguments.overrides)
    else:
        settings = make_settings(arguments)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{arguments.preset or 'fast'}-seed{settings.seed}-{os.getpid()}"
        run = Run(settings, arguments.run_dir or Path("runs", name), arguments.agent_class)
    path = run.directory.path
    with run.directory.lock():
        try:
            train(run)
            del run.agent.buffer  # frees its memory before the scoring processes start
            finish(run)
        except (KeyboardInterrupt, OSError):
            if not run.directory.is_new:
                print_status(
                    f"Stopped. To continue: {format_command('--resume', path, *arguments.class_flags)}", sys.stderr
                )
            raise
    commands = [format_command(flag, path / "best.pt", *arguments.class_flags) for flag in ("--watch", "--evaluate")]
    print("Next:", *commands, sep="\n  ")


def split_axis(text: str) -> tuple[str, list[str]]:
    """Split NAME=V1,V2 into the name of a setting and the texts of its values."""
    name, _, values = text.partition("=")
    return name.strip().lstrip("-").replace("-", "_"), [value.strip() for value in values.split(",") if value.strip()]


def parse_grid(arguments: Arguments) -> dict[str, SettingValues]:
    """Return each axis's values, by their text."""
    specs, axes = get_field_specs(arguments.settings_class), {}
    for text in arguments.grid:
        name, texts = split_axis(text)
        if name == "seed":
            raise UsageError("--grid cannot vary the seed; use --seeds")
        if name not in (*specs, "preset", "agent_class", "settings_class") or not texts:
            raise UsageError(f"--grid takes a setting and its values, such as double-q=true,false, not {text!r}")
        if name in arguments.names or name in axes or format_flag(name) in arguments.class_flags:
            raise UsageError(f"{format_flag(name)} is set twice; give it only once, in --grid")
        try:
            axes[name] = {value: get_value_parser(specs[name])(value) if name in specs else value for value in texts}
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UsageError(f"--grid {text}: {error}") from None
        if len(set(map(repr, axes[name].values()))) < len(texts):
            raise UsageError(f"--grid {text} repeats a value")
    return axes


def make_variant(arguments: Arguments, values: SettingValues) -> Variant:
    overrides, changes = arguments.overrides | values, dict[str, Any]()
    built_in_classes: dict[str, Any] = {cls.__name__: cls for cls in TASKS} | {Agent.__name__: Agent}
    for name, base_class in (("agent_class", Agent), ("settings_class", Settings)):
        if reference := overrides.pop(name, None):
            is_built_in = issubclass(built_in_classes.get(reference, object), base_class)
            flag = f"--grid {name.replace('_', '-')}"
            changes[name] = built_in_classes[reference] if is_built_in else import_class(reference, base_class, flag)
    changes |= {"preset": overrides.pop("preset", arguments.preset), "names": arguments.names | values.keys()}
    variant_arguments = dataclasses.replace(arguments, overrides=overrides, **changes)
    return Variant(make_settings(variant_arguments), variant_arguments.agent_class)


def run_study(arguments: Arguments) -> None:
    axes, variants, grid_values = parse_grid(arguments), {}, {}
    check_run_count(math.prod(map(len, axes.values())) * max(len(arguments.seeds), 1))
    for texts in itertools.product(*axes.values()):
        combination = dict(zip(axes, texts, strict=True))
        label = ", ".join(f"{name.replace('_', '-')}={text}" for name, text in combination.items())
        grid_values[label] = {name: axes[name][text] for name, text in combination.items()}
        variants[label] = make_variant(arguments, grid_values[label])
    execute_study(arguments, variants, grid_values)


def execute_study(arguments: Arguments, variants: dict[str, Variant], grid_values: dict[str, SettingValues]) -> None:
    arguments.reject_options({"seed"} if arguments.seeds else set(), "--seeds")
    arguments.reject_options({"jobs"} if arguments.scheduler else set(), "--scheduler")
    seeds = arguments.seeds or [next(iter(variants.values())).settings.seed]
    directory = (
        arguments.run_dir or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-study-{os.getpid()}")
    ).expanduser()
    study = Study(variants, seeds, directory, arguments.names.union(*grid_values.values()))
    try:
        failed_names = study.run(train_and_score, arguments.jobs, arguments.scheduler)
    except KeyboardInterrupt:
        directory_flag = [] if arguments.run_dir else ["--run-dir", directory]
        print_status(f"Stopped. To continue: {format_command(*sys.argv[1:], *directory_flag)}", sys.stderr)
        raise
    summarize_study(study, grid_values)
    raise_on_failures(failed_names)
