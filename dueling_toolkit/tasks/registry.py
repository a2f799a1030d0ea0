"""The table of tasks, and the classes that open a checkpoint. A checkpoint names them, and never causes an import."""

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.records import Checkpoint, Header
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.tasks.atari import Atari
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import Settings

TASKS: tuple[type[Settings], ...] = (Racing, GymTask, Atari)  # the first is the default


def find_settings_class(header: Header, settings_class: type[Settings]) -> type[Settings]:
    """Return the class that wrote `header`, among `settings_class`, its bases and the built-in classes."""
    candidates = [cls for cls in (*settings_class.__mro__, *TASKS) if getattr(cls, "task", None) == header["task"]]
    name = header.get("settings_class")
    for candidate in candidates:
        if name in (None, candidate.__name__):
            return candidate
    name = name or header["task"]
    raise UsageError(
        f"it was trained on {header['task']!r} with the settings class {name}; "
        f"pass --settings-class FILE.py:{name}, or in Python pass that class"
    )


def load_settings(checkpoint: Checkpoint, settings_class: type[Settings]) -> Settings:
    is_imported = "imported_from" in checkpoint
    return find_settings_class(checkpoint, Settings if is_imported else settings_class).from_checkpoint(checkpoint)


def find_agent_class(header: Header, agent_class: type[Agent]) -> type[Agent] | None:
    """Return the class that wrote `header`, among `agent_class` and its bases."""
    name = header.get("agent_class", Agent.__name__)
    return next((cls for cls in agent_class.__mro__ if cls.__name__ == name), None)


def check_agent_class(header: Header, agent_class: type[Agent]) -> None:
    if (name := header.get("agent_class", Agent.__name__)) != agent_class.__name__:
        advice = "omit --agent-class" if name == Agent.__name__ else f"pass --agent-class FILE.py:{name}"
        raise UsageError(
            f"it was trained with the class {name}, not {agent_class.__name__}; {advice}, or in Python pass that class"
        )
