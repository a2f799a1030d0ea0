"""Episodes of a student's program, which run in its isolated process.

The environment itself fixes the track, counts the frames and sums the reward, so no wrapper can alter a score.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import random
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.box2d import LazyRenderCarRacing
from dueling_toolkit.envs.wrappers import StepResult
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import EpisodeResult

ENV_SPEC = gym.spec("CarRacing-v3")
MAX_STEPS_WITHOUT_FRAME = 100
SIGNATURE = "make_policy(env), which returns (wrapped_env, act)"
OTHER_ENV_MESSAGE = "make_policy must return the env that it was given, or wrappers of it that step it, not a new one"


class EpisodeEnd(BaseException):
    """Unwinds the student's wrappers after the last frame. `except Exception` does not catch it."""


class ScoredCarRacing(LazyRenderCarRacing):
    """CarRacing on one track. Until `is_scoring` is set, `reset` restarts the episode; afterwards it has no effect."""

    def __init__(self, track_seed: int, **options: Any) -> None:
        super().__init__(**options)
        self.track_seed, self.is_scoring = track_seed, False
        self.score, self.frame_count, self.has_ended = 0.0, 0, False
        self.last_info: dict[str, Any] = {}

    def _render(self, mode: str) -> Any:
        return self.render_frame(mode, self.reward) if mode == "state_pixels" else super()._render(mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self.is_scoring:
            self.has_ended = False
            super().reset(seed=self.track_seed)  # this calls step(None), which is not one of the episode's frames
            self.score, self.frame_count, self.has_ended = 0.0, 0, False
        return self.state, {}

    def step(self, action: Any) -> StepResult:
        reward, terminated = 0.0, True
        if not self.has_ended:
            if self.continuous and action is not None and not np.isfinite(action).all():
                raise UsageError(f"the action {action} contains NaN or infinity")
            _, reward, terminated, _, self.last_info = super().step(action)
            self.score += float(reward)
            self.frame_count += 1
            self.has_ended = terminated or self.frame_count == ENV_SPEC.max_episode_steps
        if self.has_ended and self.is_scoring:
            raise EpisodeEnd
        return self.state, reward, terminated, False, dict(self.last_info)


def check_tuple(value: Any, length: int, requirement: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != length:
        size = f" of length {len(value)}" if isinstance(value, tuple | list) else ""
        raise UsageError(f"{requirement}; got {type(value).__name__}{size}")
    return tuple(value)


def reset_wrappers(env: Any) -> Any:
    state, _ = check_tuple(env.reset(), 2, "the wrapped env's reset must return (state, info)")
    return state


def run_until_end(base_env: ScoredCarRacing, env: Any, act: Callable[[Any], Any]) -> None:
    """Step `env` until Gymnasium's episode ends. An early ending by a wrapper would avoid the cost of later frames."""
    state = reset_wrappers(env)
    if base_env.car is None:
        raise UsageError(OTHER_ENV_MESSAGE)
    base_env.is_scoring, wrappers_have_ended, steps_without_frame = True, False, 0
    while not base_env.has_ended:
        if (action := act(state)) is None:
            raise UsageError("act(state) returned None instead of an action")
        previous_frame_count = base_env.frame_count
        try:
            step_result = check_tuple(env.step(action), 5, "the wrapped env's step must return five values")
            state, _, terminated, truncated, _ = step_result
            wrappers_have_ended |= bool(terminated or truncated)
        except Exception:
            if not wrappers_have_ended or base_env.frame_count > previous_frame_count:
                raise
        steps_without_frame = steps_without_frame + 1 if base_env.frame_count == previous_frame_count else 0
        if steps_without_frame > MAX_STEPS_WITHOUT_FRAME:
            raise UsageError(OTHER_ENV_MESSAGE)
        if steps_without_frame and wrappers_have_ended:  # as SB3's Monitor does, they refuse to step before a reset
            state, wrappers_have_ended = reset_wrappers(env), False


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def score_program_episode(program: types.ModuleType, seed: int, **options: Any) -> EpisodeResult:
    """Call make_policy anew, so that no state of `act` or of a wrapper depends on the process's earlier episodes."""
    seed_global_generators(seed)
    continuous = bool(getattr(program, "CONTINUOUS", False))
    spec = dataclasses.replace(ENV_SPEC, entry_point=ScoredCarRacing, disable_env_checker=True)  # type: ignore[arg-type]
    env = gym.make(spec, track_seed=seed, continuous=continuous, render_mode="rgb_array", **options)
    base_env: Any = env.unwrapped
    with contextlib.closing(base_env):
        wrapped_env, act = check_tuple(program.make_policy(env), 2, f"the file must define {SIGNATURE}")
        for space in (env.action_space, getattr(wrapped_env, "action_space", None)):
            if isinstance(space, gym.Space):
                space.seed(seed)
        with contextlib.suppress(EpisodeEnd):
            run_until_end(base_env, wrapped_env, act)
        outcome = Racing().get_episode_outcome(env, base_env.last_info)
    return {"seed": seed, "score": base_env.score, **outcome, "continuous": base_env.continuous}


def import_program(path: Path) -> types.ModuleType:
    """Execute the file without its main block. A model that was pickled in `__main__` still finds its class."""
    source = path.read_bytes()
    program = sys.modules["__main__"] = types.ModuleType(path.stem)
    program.__file__ = str(path)
    sys.modules.setdefault(path.stem, program)
    if b"make_policy" in source:  # otherwise this could be a script that trains when imported
        seed_global_generators(0)
        exec(compile(source, path, "exec"), vars(program))
    if not callable(getattr(program, "make_policy", None)):
        raise UsageError(f"the file must define {SIGNATURE} (docs/grading.md)")
    return program


def claim_seeds(path: Path, seeds: range, claims_directory: Path) -> Iterator[int]:
    """Yield the seeds that no other process of this program has taken. Creating a file is atomic."""
    for seed in seeds:
        try:
            (claims_directory / f"{hashlib.sha256(bytes(path)).hexdigest()[:16]}-{seed}").touch(exist_ok=False)
        except FileExistsError:
            continue
        yield seed


def score_unclaimed_episodes(
    path: Path, seeds: range, claims_directory: Path, timeout: float, options: dict[str, Any]
) -> Iterator[EpisodeResult]:
    """Yield this process's share of the results. The import and each episode have `timeout` seconds."""
    executor = concurrent.futures.ThreadPoolExecutor(1)  # the process is killed with this thread still running

    def call_with_timeout[T](description: str, function: Callable[..., T], *arguments: Any) -> T:
        future = executor.submit(function, *arguments)
        if not concurrent.futures.wait([future], timeout).done:
            raise UsageError(
                f"{description} timed out after {timeout:g} s; look for an endless loop, or raise --timeout"
            )
        return future.result()

    program = call_with_timeout("importing the file", import_program, path)
    for seed in claim_seeds(path, seeds, claims_directory):
        yield call_with_timeout("an episode", functools.partial(score_program_episode, **options), program, seed)
