"""Combine defaults, presets, saved settings and explicit ones into one Settings object."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.checkpoints.records import InactiveSetting, SettingValues
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.tasks.fields import get_field_specs, mark_default

HARDWARE_SETTINGS = ("workers", "threads", "device")
MACHINE_SETTINGS = (*HARDWARE_SETTINGS, "tensorboard")  # they do not define what a run learns
ENVIRONMENT_SETTINGS = ("env_id", "env_wrapper", "env_kwargs")
FINE_TUNING_LEARNING_RATE = 2e-4


class EffectiveValue(NamedTuple):
    """The value that runs instead of a setting's own, and why."""

    effective: Any
    reason: str


def check_names(settings_class: Any, values: SettingValues) -> None:
    if unknown := values.keys() - get_field_specs(settings_class).keys():
        raise UsageError(f"{settings_class.__name__} has no setting {', '.join(sorted(map(repr, unknown)))}")


def remove_overridden_defaults(settings_class: Any, values: SettingValues) -> SettingValues:
    """Drop the settings whose default a subclass has redefined since `presets` was defined."""
    subclasses = itertools.takewhile(lambda base: "presets" not in vars(base), settings_class.__mro__)
    redefined_names = {name for subclass in subclasses for name in vars(subclass)}
    return {name: value for name, value in values.items() if name not in redefined_names}


def get_inactive_settings(settings: Any) -> dict[str, InactiveSetting]:
    return {
        name: InactiveSetting(requested=getattr(settings, name), effective=effective, reason=reason)
        for name, (effective, reason) in settings.find_inactive_settings().items()
        if getattr(settings, name) != effective
    }


def resolve_settings(
    settings_class: Any,
    overrides: SettingValues,
    preset: str | None = None,
    saved: SettingValues | None = None,
    grid_names: Collection[str] = (),
) -> Any:
    """Combine all sources of settings. From lowest precedence to highest:

    1. the class's defaults;
    2. `saved` (from --config or --resume), or else `preset`, or else the settings of `init_from`;
    3. for `init_from`, the minimum epsilon and a reduced learning rate;
    4. `overrides`, the explicit settings. One that is inactive raises UsageError.

    The overrides in `grid_names` may be inactive, and cannot change the preset unless they select the environment.
    """
    if preset and preset not in settings_class.presets:
        raise UsageError(f"--preset must be one of {', '.join(settings_class.presets)}, not {preset!r}")
    check_names(settings_class, overrides)
    overrides = settings_class.expand_aliases(overrides, preset)
    axis_names = set(grid_names) - set(ENVIRONMENT_SETTINGS)
    shared_overrides = {name: value for name, value in overrides.items() if name not in axis_names}
    values = saved
    if values is None:
        values = settings_class.get_preset_values(preset or "fast", shared_overrides)
        values = remove_overridden_defaults(settings_class, values)
    if path := overrides.get("init_from"):
        checkpoint = read_checkpoint(path)
        with prefix_errors(path):
            source = settings_class.from_checkpoint(checkpoint)
        if saved is None and not preset:
            values = source.get_values(excluded_names=("seed", *MACHINE_SETTINGS))
        base = settings_class(**values)
        learning_rate = min(base.learning_rate, FINE_TUNING_LEARNING_RATE)
        values = values | {"start_e": overrides.get("end_e", base.end_e), "learning_rate": learning_rate}
    specs = get_field_specs(settings_class)
    values = {name: mark_default(value) if specs[name].alternative else value for name, value in values.items()}
    settings = settings_class(**values | overrides)
    for name, entry in get_inactive_settings(settings).items():
        if name in shared_overrides:
            flag = format_flag(name if entry["requested"] is not False else f"no_{name}")
            request = flag if isinstance(entry["requested"], bool) else f"{flag} {entry['requested']}"
            raise UsageError(f"{request} would have no effect: {entry['reason']}")
    return settings
