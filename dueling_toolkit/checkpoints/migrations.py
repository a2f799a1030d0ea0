"""All code for earlier formats. Each step adds the values that reproduce how the earlier release behaved."""

from typing import Any

from dueling_toolkit.checkpoints.records import FORMAT, METRIC_COLUMNS
from dueling_toolkit.common.errors import UsageError

type Record = dict[str, Any]  # a checkpoint or a config, in any format

TEMPORARY_FILE_PATTERNS = (".*.tmp", ".*.spare")  # releases up to format 2 used the second
CONVERGED_EMA_UPDATES = 10**9  # disables the bias correction


def detect_config_format(config: Record) -> int:
    """Format 1 wrote "versions" and no "format". A file with neither was written by hand, for this format."""
    return config.get("format", 1 if "versions" in config else FORMAT)


def migrate_format_1(record: Record) -> Record:
    settings = record["settings"]
    missing_defaults: Record = {"priority": 0.0}
    if record["task"] == "Atari":
        missing_defaults |= {"hide_score": False, "stream_width": 256 if settings.get("agent") == "single" else 512}
    elif "glance" in settings:
        missing_defaults |= {"smooth_progress": False, "edge_penalty": 0.0, "random_starts": 0.0}
        missing_defaults |= {"brightness_jitter": 0, "glances": 2, "standardise": False}
    record = record | {"format": 2, "settings": missing_defaults | settings}
    if "rows" in record:
        record |= {"warm_up": 0, "rows": [dict.fromkeys(METRIC_COLUMNS) | row for row in record["rows"]]}
    if "validation_score" in record:
        record.setdefault("to_beat", record["validation_score"])
    return record


def migrate_format_2(record: Record) -> Record:
    missing_defaults: Record = {}
    if "glance" in record["settings"]:
        missing_defaults = {"direct_glance": False, "pool_input": False, "hidden_size": 256}
        missing_defaults |= {"center_input": False, "training_tracks": 0, "optimizer": "adam"}
    record = record | {"format": 3, "settings": missing_defaults | record["settings"]}
    if "optimizer" in record:
        agent = {name: record.pop(name) for name in ("updating_net", "frozen_net", "optimizer", "epsilon")}
        for group in agent["optimizer"]["param_groups"]:
            group["lr"] = record["settings"]["learning_rate"]  # format 2 stored the annealed value
        training = {name: record.pop(name) for name in ("seconds", "episodes", "warm_up", "rows")}
        has_updated = bool(agent["optimizer"]["state"]) or any(row["td_loss"] is not None for row in training["rows"])
        training |= {"updates": int(has_updated), "ema_updates": CONVERGED_EMA_UPDATES, "previous_limits": []}
        record["training"] = training | {"agent": agent}
    return record


def migrate_format_3(record: Record) -> Record:
    if "gamma" in (agent := record.get("training", {}).get("agent", {})):
        agent["gamma"] **= record["settings"]["n_steps"]  # format 3 had the other steps' discount in Batch.dones
    missing_defaults: Record = {}
    names = record["settings"].keys()  # they identify the base class, since a subclass can rename its task
    if "glance" in names:
        missing_defaults = {"start_spread": 1.0, "stall_penalty": 0.0}
    elif {"env_id", "max_episode_steps", "hidden_size", "reward_scale"} <= names:
        missing_defaults = {"standardise": False, "fallback_steps": 1000, "random_steps": 0}
    elif {"game", "hide_score"} <= names:
        missing_defaults = {"frame_size": 84, "frame_stack": 4, "small_network": False}
        missing_defaults |= {"frame_differences": False, "dark_gain": 1.0}
    return record | {"format": 4, "settings": missing_defaults | record["settings"]}


def migrate(record: Record) -> Any:
    """Convert a checkpoint or config of any released format to FORMAT."""
    try:
        for number, migrate_format in enumerate((migrate_format_1, migrate_format_2, migrate_format_3), 1):
            if record["format"] == number:
                record = migrate_format(record)
    except (KeyError, TypeError) as error:
        raise UsageError(f"the file does not have the contents of its format: {error!r}") from error
    if record["format"] != FORMAT:
        raise UsageError(f"the file has format {record['format']!r}, and this version reads formats 1 to {FORMAT}")
    return record
