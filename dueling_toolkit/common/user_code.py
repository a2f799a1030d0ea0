"""Import the code that the user names, and carry it to other processes.

This module must not import dueling_carracing: a worker imports it first, to install the parent's copy of the script.
"""

import copy
import copyreg
import dataclasses
import functools
import importlib
import importlib.util
import pkgutil
import sys
import types
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from dueling_toolkit.common.errors import UsageError

SCRIPT_NAME = "dueling_carracing"

# The fields of a dataclass that pickles by value refer to MISSING, which must keep its identity in a worker.
if copy.copy(dataclasses.MISSING) is not dataclasses.MISSING:
    copyreg.pickle(type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",)))


class ScriptSource(NamedTuple):
    path: str
    text: bytes


@functools.cache
def read_script(path: str) -> ScriptSource:
    """Read the file once, so that an edit during a run does not reach the workers that score it."""
    return ScriptSource(path, Path(path).read_bytes())


def capture_script() -> ScriptSource:
    """Return the source of the running script, and make its classes pickle by reference to SCRIPT_NAME."""
    script = importlib.import_module(SCRIPT_NAME)
    for value in vars(script).values():
        if isinstance(value, type | types.FunctionType) and value.__module__ == script.__name__ != SCRIPT_NAME:
            value.__module__ = SCRIPT_NAME
    return read_script(str(script.__file__))


def install_script(source: ScriptSource) -> None:
    """Execute `source` as the module SCRIPT_NAME, so that an edited or renamed copy takes effect in this process."""
    script = sys.modules[SCRIPT_NAME] = types.ModuleType(SCRIPT_NAME)
    script.__file__ = source.path
    exec(compile(source.text, source.path, "exec"), vars(script))


def import_file(path: Path) -> types.ModuleType:
    """Import a Python file once. Its classes pickle by value, so a worker needs no copy of the file."""
    path = path.expanduser().resolve()
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and vars(module).get("__file__") == str(path):
            return module
    if not path.is_file():
        raise UsageError(f"{path} does not exist")
    sys.path.append(str(path.parent))  # for its imports of neighbouring files
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    spec = importlib.util.find_spec(path.stem) if is_free else None
    # Under its own name where possible, so that `import NAME` does not run the file again.
    name = spec.name if spec and spec.origin == str(path) else f"user_{len(sys.modules)}_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)
    return module


def import_source(source: str, flag: str) -> types.ModuleType:
    """Import FILE.py, or a module, which can be in the current directory."""
    if source.endswith(".py"):
        return import_file(Path(source))
    if not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{flag} must be FILE.py:Class or module:Class (or :Id), not {source!r}")
    sys.path.append(str(Path.cwd()))  # the installed command lacks it
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise UsageError(f"{flag} {source}: {error}; install its package, with uv as `uv run --with PACKAGE`") from None


def import_class[T](reference: str, base_class: type[T], flag: str) -> type[T]:
    """Return the subclass of `base_class` that `reference` names, as FILE.py:Class or module:Class."""
    source, _, class_name = reference.rpartition(":")
    if not source or not class_name.isidentifier():
        raise UsageError(f"{flag} must be FILE.py:Class or module:Class, not {reference!r}")
    found = getattr(import_source(source, flag), class_name, None)
    if found is None:
        raise UsageError(f"{flag} {reference}: {source} defines no {class_name}")
    if not (isinstance(found, type) and issubclass(found, base_class)):
        package = base_class.__module__.partition(".")[0].replace("dueling_toolkit", SCRIPT_NAME)
        raise UsageError(f"{flag} {reference}: {class_name} must subclass {package}.{base_class.__name__}")
    return found


def require_extra(module_name: str, extra: str, feature: str) -> None:
    if not importlib.util.find_spec(module_name):
        advice = f'run `uv run --extra {extra} ...`, or without uv `pip install ".[{extra}]"`'
        raise UsageError(f"{feature} needs the optional package {module_name}; in the clone, {advice}")
