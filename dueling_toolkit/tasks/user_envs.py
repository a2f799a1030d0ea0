"""Find the environments and wrappers that the user names. A checkpoint only refers to them, and imports nothing."""

import ast
import contextlib
import importlib.metadata
import json
import re
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.user_code import import_class, import_source, require_extra

WRAPPERS: dict[str, type[gym.Wrapper]] = {}  # those that the user has named, by class name


def get_name(reference: str) -> str:
    """Return the id of FILE.py:Id or module:Id, or the class of such a reference to a wrapper."""
    return reference.rpartition(":")[2]


def import_env(env_id: str) -> None:
    """Import the source of FILE.py:Id or module:Id, which must register that id."""
    source, _, name = env_id.rpartition(":")
    if not source:
        return
    previous_names = set(gym.registry)
    import_source(source, "--env-id")
    for plugin in importlib.metadata.entry_points(group="gymnasium.envs") if name not in gym.registry else ():
        if plugin.attr and plugin.module.partition(".")[0] == source.partition(".")[0]:
            plugin.load()()  # a package for Gymnasium before 1.0, which called these itself
    if name not in gym.registry:
        new_names = [other for other in gym.registry if other not in previous_names]
        advice = f"it registers {', '.join(new_names[:8])}" if new_names else "it must call gymnasium.register"
        raise UsageError(f"--env-id {env_id}: {source} does not register {name}; {advice}")


def import_wrapper(reference: str) -> None:
    WRAPPERS[get_name(reference)] = import_class(reference, gym.Wrapper, "--env-wrapper")


def find_gym_spec(env_id: str) -> Any:
    source, _, name = env_id.rpartition(":")
    if name.startswith("ALE/"):
        require_extra("ale_py", "atari", name)
        import_source("ale_py", "--env-id")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        if source:
            raise UsageError(f"the task {name} is not registered; to import {source}, pass --env-id {env_id}") from None
        versions = [other for other in gym.registry if other.startswith(f"{name}-v")]
        advice = f"Use {' or '.join(versions)}." if versions else "For a package's task, write module:Id."
        raise UsageError(f"--env-id {env_id}: {error} {advice}") from None


def normalize_wrappers(references: Any) -> tuple[str, ...]:
    """Accept one reference or several, and RL Zoo's module.Class for module:Class."""
    references = [references] if isinstance(references, str) else references
    if not isinstance(references, Sequence) or not all(isinstance(reference, str) for reference in references):
        raise UsageError(f"--env-wrapper takes FILE.py:Class or module:Class, not {references!r}")
    return tuple(text if ":" in text else re.sub(r"\.(?!py$)(\w+)$", r":\1", text) for text in references)


def format_literal(key: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if type(parse_value(repr(value))) is not type(value):
        raise UsageError(f"env_kwargs[{key!r}] must be a Python literal, which a run can record, not {value!r:.80}")
    return repr(value)


def normalize_env_kwargs(items: Any) -> tuple[str, ...]:
    """Return a dictionary, or texts KEY=VALUE, as a tuple of such texts."""
    if isinstance(items, Mapping):
        items = [f"{key}={format_literal(key, value)}" for key, value in items.items()]
    if not isinstance(items, list | tuple) or not all(re.match(r"\w+=", str(item)) for item in items):
        raise UsageError(f"--env-kwargs takes KEY=VALUE, such as is_slippery=False, not {items!r}")
    return tuple(items)


def parse_value(text: str) -> Any:
    """Read a Python or JSON literal. Any other text is a string, unless it starts as a container does."""
    for parse in (ast.literal_eval, json.loads, float):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith(("{", "[", "(")):
        raise UsageError(f"--env-kwargs: {text} is not a Python literal; put the whole KEY=VALUE in double quotes")
    return text


def parse_env_kwargs(items: Sequence[str]) -> dict[str, Any]:
    return {key: parse_value(text) for key, _, text in (item.partition("=") for item in items)}


def format_env_error(env_id: str, error: Exception, checker_warnings: Sequence[warnings.WarningMessage]) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    findings = [re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in checker_warnings[-1:]]
    message = (
        f"{env_id} failed in its first reset or step: {error!r}, at {frame.filename}:{frame.lineno}. "
        + "".join(f"Gymnasium's checker says: {finding} " for finding in findings)
        + "Make reset(seed, options) return (observation, info), and step return "
        "(observation, reward, terminated, truncated, info), with observations of the declared space"
    )
    return " ".join(message.split())
