"""config.json: a run's settings as they ran, with the requested value of each one that is inactive."""

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import gymnasium
import numpy
import torch

from dueling_toolkit.checkpoints.migrations import detect_config_format, migrate
from dueling_toolkit.checkpoints.reader import is_torch_file, read_checkpoint
from dueling_toolkit.checkpoints.records import Config, Header, InactiveSetting, SettingValues
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.common.files import encode_json

HEADER_KEYS = ("format", "task", "settings_class", "agent_class", "code")


def get_effective_values(settings: SettingValues, inactive: dict[str, InactiveSetting]) -> SettingValues:
    return settings | {name: entry["effective"] for name, entry in inactive.items()}


def encode_config(header: Header, inactive: dict[str, InactiveSetting]) -> bytes:
    versions = {module.__name__: module.__version__ for module in (torch, gymnasium, numpy, cv2)}
    config = {key: value for key, value in header.items() if key in HEADER_KEYS}
    config |= get_effective_values(header["settings"], inactive)
    return encode_json(config | {"inactive": inactive, "versions": {"python": sys.version} | versions})


def reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise UsageError(f"the key {key!r} has two values, {values[key]!r:.40} and {value!r:.40}; delete one")
    return values


def read_config(path: str | Path) -> Config:
    """Read the named JSON file or checkpoint, or a run directory's config.json. An absent task is ""."""
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "config.json"
    if is_torch_file(path):
        checkpoint = read_checkpoint(path)
        if "imported_from" in checkpoint:
            raise UsageError(f"{path}: the file holds weights and no settings; use --init-from")
        return migrate(
            {key: value for key, value in checkpoint.items() if key in (*HEADER_KEYS, "settings")} | {"inactive": {}}
        )
    with prefix_errors(path):
        values = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=reject_repeated_keys)
        if not isinstance(values, dict):
            raise UsageError("the file must hold a JSON object of settings")
        header = {"format": detect_config_format(values), "task": ""}
        header |= {key: values.pop(key) for key in HEADER_KEYS if key in values}
        values.pop("versions", None)
        try:
            recorded = values.pop("inactive", {}).items()
            inactive = {name: entry for name, entry in recorded if values.get(name, ...) == entry["effective"]}
            values |= {name: entry["requested"] for name, entry in inactive.items()}
        except (AttributeError, KeyError, TypeError):
            raise UsageError('"inactive" is malformed; delete that key') from None
        return migrate(header | {"settings": values, "inactive": inactive})
