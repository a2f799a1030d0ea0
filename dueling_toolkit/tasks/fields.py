"""The help text, type and limits of each setting."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from dueling_toolkit.common.errors import UsageError, format_flag

MAX_INTEGER = 2**30
SCALAR_TYPES = {"bool": bool, "int": int, "float": float, "str": str}


class DefaultInt(int):
    """A value that the user did not choose. The type survives `dataclasses.replace`, which passes every field."""


class DefaultFloat(float):
    pass


def mark_default(value: Any) -> Any:
    return DefaultInt(value) if type(value) is int else DefaultFloat(value) if type(value) is float else value


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    default: Any
    help_text: str
    value_type: type | None  # None accepts any value
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: tuple[str, ...] = ()
    metavar: str = ""  # if set, the flag takes several values
    aliases: tuple[str, ...] = ()
    alternative: tuple[Any, ...] = ()  # (a setting that disables this one's default, the value that it then has)
    validator: Callable[[Any], Any] | None = None  # replaces the other checks, and returns the normalised value


def define_setting(
    default: Any, help_text: str, minimum: float = 0, maximum: float = MAX_INTEGER, **options: Any
) -> Any:
    """Return a dataclass field. `options` are further fields of FieldSpec."""
    spec = FieldSpec(default, help_text, type(default), minimum, maximum, **options)
    return dataclasses.field(default=mark_default(default) if spec.alternative else default, metadata={"spec": spec})


def get_field_specs(settings_class: Any) -> dict[str, FieldSpec]:
    """Return each field's spec. A subclass's new default keeps the base's spec, and a plain field gets one."""
    inherited_specs = {}
    for base in reversed(settings_class.__mro__):
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            if "spec" in field.metadata:
                inherited_specs[name] = field.metadata["spec"]
    specs = {}
    for field in dataclasses.fields(settings_class):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value_type = None if default is None else SCALAR_TYPES.get(getattr(field.type, "__name__", str(field.type)))
        plain_spec = FieldSpec(
            default, field.metadata.get("help", f"{settings_class.__name__}.{field.name}"), value_type
        )
        specs[field.name] = dataclasses.replace(inherited_specs.get(field.name, plain_spec), default=default)
    return specs


def validate_setting(name: str, value: Any, spec: FieldSpec) -> Any:
    """Return `value` as its plain Python type, or raise UsageError."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if spec.validator:
        return spec.validator(value)
    if spec.value_type is None:
        return value
    if spec.value_type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    flag = format_flag(name)
    accepted_types: Any = (int, float) if spec.value_type is float else spec.value_type
    if not isinstance(value, accepted_types) or (isinstance(value, bool) and spec.value_type is not bool):
        raise UsageError(f"{flag} must be of type {spec.value_type.__name__}, not {value!r}")
    if spec.choices and value not in spec.choices:
        raise UsageError(f"{flag} must be one of {', '.join(spec.choices)}, not {value!r}")
    if isinstance(value, int | float) and not spec.minimum <= value <= spec.maximum:  # also rejects NaN
        raise UsageError(f"{flag} must be from {spec.minimum} to {spec.maximum}, not {value}")
    return spec.value_type(value)
