"""Run a student's file as `python FILE.py` would, but on the scripted environment."""

import __future__

import ast
import contextlib
import math
import sys
import time
import types
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import torch

from dueling_toolkit.checks.probes import skip_call
from dueling_toolkit.checks.recorder import LoopRecorder, StopProgram
from dueling_toolkit.checks.results import seed_generators
from dueling_toolkit.checks.scripted_env import WRAPPER_REPLACEMENTS

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
LOGGING_MODULES = ("wandb", "tensorboardX", "torch.utils.tensorboard")
SLOW_PLOTTING_FUNCTIONS = ("savefig", "pause", "show", "tight_layout")


class Program(NamedTuple):
    namespace: dict[str, Any]
    recorder: LoopRecorder
    error: BaseException | None  # what ended the program, if the recorder did not
    import_errors: list[ImportError]


def replace_module(patches: contextlib.ExitStack, name: str, module: Any) -> None:
    """Unlike mock.patch.dict, this keeps the modules that are imported meanwhile."""
    if name in sys.modules:
        patches.callback(sys.modules.__setitem__, name, sys.modules[name])
    else:
        patches.callback(sys.modules.pop, name, None)
    sys.modules[name] = module


def allocate_lazily(*arguments: Any, zeros: Any = torch.zeros, **options: Any) -> torch.Tensor:
    """torch.zeros would write gigabytes for a replay memory. A large torch.empty gets zeroed pages on first use."""
    size = arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments
    is_large = isinstance(size, tuple | list) and math.prod(size) > 10**8
    return (torch.empty if is_large else zeros)(*arguments, **options)


def patch_libraries(patches: contextlib.ExitStack, recorder: LoopRecorder) -> None:
    replacements = [
        (gym, "make", recorder.make_env),
        (gym.envs.registration, "make", recorder.make_env),
        (time, "sleep", skip_call),
        (torch, "zeros", allocate_lazily),
        *((gym.wrappers, name, wrapper) for name, wrapper in WRAPPER_REPLACEMENTS.items()),
    ]
    for owner, name, replacement in replacements:
        if name in vars(owner):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        else:  # gym.wrappers raises its own error for a removed name
            patches.enter_context(mock.patch.dict(vars(owner), {name: replacement}))
    for name in LOGGING_MODULES:
        replace_module(patches, name, mock.MagicMock())
    replace_module(patches, "dueling_toolkit", None)  # so that a copy of our script runs its own loop


def run_program(path: Path) -> Program:
    """Run one top-level statement at a time, so that definitions after an error or an unguarded loop still exist."""
    statements = ast.parse(path.read_bytes(), str(path)).body
    module = types.ModuleType("__main__")
    module.__file__ = str(Path.cwd() / path.name)  # files that it saves beside itself stay in the working directory
    namespace, flags = vars(module), 0
    errors: list[BaseException] = []
    import_errors = []
    with contextlib.ExitStack() as patches, seed_generators():
        recorder = LoopRecorder(patches)
        patch_libraries(patches, recorder)
        replace_module(patches, "__main__", module)
        for statement in statements:
            if errors and not isinstance(statement, DEFINITIONS):
                continue
            code = compile(ast.Module([statement], []), str(path), "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            try:
                exec(code, namespace)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if isinstance(error, ImportError) and isinstance(statement, ast.Import | ast.ImportFrom):
                    import_errors.append(error)
                else:
                    errors.append(error)
                    recorder.is_stopped = True
            if isinstance(agent_class := namespace.get("Agent"), type):
                recorder.wrap_method(agent_class, "__init__", recorder.record_agent)
            if (pyplot := sys.modules.get("matplotlib.pyplot")) and pyplot.show is not skip_call:
                for name in SLOW_PLOTTING_FUNCTIONS:
                    patches.enter_context(mock.patch.object(pyplot, name, skip_call))
                patches.enter_context(mock.patch.object(pyplot.Figure, "savefig", skip_call))
        if recorder.were_networks_equal:
            recorder.is_conclusive()  # looks for a sync after the last frame
    recorder.is_complete = not errors or isinstance(errors[0], StopProgram)
    return Program(namespace, recorder, None if recorder.is_complete else errors[0], import_errors)
