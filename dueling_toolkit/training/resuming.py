"""Open a stopped run's checkpoint, and combine its settings with the requested changes."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.reader import is_torch_file, read_checkpoint
from dueling_toolkit.checkpoints.records import Checkpoint, InactiveSetting, SettingValues
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.tasks.precedence import ENVIRONMENT_SETTINGS, MACHINE_SETTINGS, resolve_settings
from dueling_toolkit.tasks.registry import check_agent_class, load_settings
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.run_directory import RunDirectory

LIMIT_SETTINGS = ("total_steps", "total_episodes")
RESUME_SETTINGS = (*LIMIT_SETTINGS, "buffer_size", *MACHINE_SETTINGS)


class ResumeState(NamedTuple):
    directory: RunDirectory
    path: Path
    checkpoint: Checkpoint
    settings: Settings
    saved_settings: Settings
    inactive: dict[str, InactiveSetting]  # as config.json records them


def get_limits(settings: Settings) -> list[int]:
    return [int(settings.total_steps), int(settings.total_episodes)]


def find_resume_checkpoint(path: str | Path) -> Path:
    """Return the named checkpoint. A run's directory, best.pt or other files resolve to its last.pt."""
    path = Path(path).expanduser()
    if not path.is_file():
        return path if path.suffix in (".pt", ".pth") and not path.is_dir() else path / "last.pt"
    resolves_to_last_checkpoint = path.name == "best.pt" or not (is_torch_file(path) or path.suffix in (".pt", ".pth"))
    return path.with_name("last.pt") if resolves_to_last_checkpoint and path.with_name("last.pt").exists() else path


def reject_config_edits(directory: Path, saved: SettingValues, requested: SettingValues) -> None:
    """Raise UsageError if config.json has values that resuming would ignore and overwrite."""
    path = directory / "config.json"
    if not path.exists():
        return
    values = read_config(path)["settings"]
    edited_names = [
        name for name, value in values.items() if value not in (saved.get(name, ...), requested.get(name, ...))
    ]
    if edited_names:
        edits = ", ".join(f"{name} {values[name]!r:.40} (was {saved.get(name)!r:.40})" for name in edited_names)
        allowed_flags = ", ".join(map(format_flag, RESUME_SETTINGS))
        raise UsageError(
            f"{path} was edited: {edits}. --resume uses the checkpoint's settings, and only the flags {allowed_flags} "
            f"change them. Start a new run with --config {path}, or undo the edits or delete the file"
        )


def load_resume_state(
    path: str | Path, settings_class: type[Settings], agent_class: type[Agent], overrides: SettingValues
) -> ResumeState:
    env_options = {name: value for name, value in overrides.items() if name in ENVIRONMENT_SETTINGS}
    overrides = {name: value for name, value in overrides.items() if name not in env_options}
    if forbidden := overrides.keys() - set(RESUME_SETTINGS):
        raise UsageError(f"{format_flag(min(forbidden))} cannot change on resume; start a new run with --init-from")
    path = find_resume_checkpoint(path)
    directory = RunDirectory(path.parent, is_new=False)
    checkpoint = read_checkpoint(path)
    with prefix_errors(path):
        if "training" not in checkpoint:
            raise UsageError("it holds only a policy; to train it further, use --init-from")
        check_agent_class(checkpoint, agent_class)
        saved = load_settings(checkpoint, settings_class)
        if saved.with_environment(env_options) != saved:
            raise UsageError("--env-kwargs cannot change on resume; start a new run with --init-from")
    changed_overrides = {name: value for name, value in overrides.items() if value != getattr(saved, name)}
    if changed_overrides.keys() & set(LIMIT_SETTINGS):  # an unchanged limit beside a changed one is still explicit
        changed_overrides = overrides
    settings = resolve_settings(type(saved), changed_overrides, saved=saved.get_values())
    configured = checkpoint["settings"]
    if path.name != "last.pt":  # config.json belongs to last.pt
        with contextlib.suppress(UsageError):
            configured = read_checkpoint(path.with_name("last.pt"))["settings"]
    reject_config_edits(directory.path, saved.to_dict() | configured, settings.to_dict())
    inactive = read_config(directory.path)["inactive"] if (directory.path / "config.json").exists() else {}
    return ResumeState(directory, path, checkpoint, settings, saved, inactive)
