"""Record what a student's main loop does with the environment and the Agent.

Two short episodes are recorded in detail: one is truncated, and one terminates. A sync can be thousands of steps away,
so after the first update the networks, the optimizer and the image wrappers are replaced by stand-ins that cost little.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.checks.exploration import get_epsilon
from dueling_toolkit.checks.probes import disable_optimizers, replace_forward, skip_call
from dueling_toolkit.checks.results import UntestableError
from dueling_toolkit.checks.scripted_env import ScriptedEnv
from dueling_toolkit.checks.states import ACTION_COUNT, FIELD_INDICES, StateFormat, find_field_indices, to_array

SHORT_EPISODE_FRAMES = 168  # longer than the 50 opening frames that many programs skip
MAX_OVERRUN_FRAMES = 16  # the chapter's SkipFrame finishes its step after a truncation
MAX_RECORDED_STEPS = 400
MAX_STORED_STEPS = 11_000
MAX_STEPS_BEFORE_UPDATE = 51_000
MAX_STEPS_BEFORE_SYNC = 21_000
MAX_STEPS_BEFORE_DECAY = 5_500
MAX_REPLAYED_STEPS = 5_500  # just past the chapter's first sync
MIN_UPDATE_COUNT = 12


class StopProgram(BaseException):
    """Ends the program from inside, past its `except Exception`."""


class Addition(NamedTuple):
    """The arguments of one Memory.add, and the situation in which it was called."""

    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    episode: int
    frame_index: int
    ending: str  # empty while the episode runs
    executed_action: str
    policy_states: list[np.ndarray]  # the arguments of take_action since the previous addition
    epsilon: float
    agent_index: int


class RecordedEnv(ScriptedEnv):
    def __init__(self, recorder: "LoopRecorder", continuous: bool, render_mode: str | None) -> None:
        super().__init__(continuous=continuous)
        self.recorder, self.render_mode = recorder, render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.length, self.ending = self.recorder.start_episode(self)
        return super().reset(seed=seed)

    def step(self, action: Any) -> Any:
        self.recorder.record_frame(self)
        return super().step(action)


class LoopRecorder:
    def __init__(self, patches: contextlib.ExitStack) -> None:
        self.patches, self.wrapped_methods = patches, set[tuple[type, str]]()
        self.agent: Any = None
        self.env: Any = None  # the one that stepped last
        self.state_format: StateFormat | None = None
        self.field_indices: tuple[int, ...] = FIELD_INDICES  # in the arguments of Memory.add
        self.additions: list[Addition] = []
        self.policy_states: list[np.ndarray] = []
        self.recent_actions: collections.deque[Any] = collections.deque(maxlen=2000)
        self.finished_endings: list[str] = []  # of the episodes in which transitions were stored
        self.were_networks_equal: list[bool] = []  # before each update
        self.agent_count = self.episode = self.frame_count = self.addition_count = self.first_update_step = 0
        self.initial_epsilon, self.overrun_ending = np.nan, ""
        self.has_synced = self.has_decayed = self.is_stopped = self.has_stand_ins = self.has_cached_frames = False
        self.frozen_marker = 0.0
        self.initial_counters: dict[str, int] = {}
        self.update_result: Any = None
        self.is_replaying = False  # take_action and update_net only repeat their latest results
        self.is_complete = False  # the program ended without an error

    @property
    def step_count(self) -> int:
        return self.addition_count or self.frame_count // 4

    @property
    def is_recording(self) -> bool:
        return len(self.finished_endings) < 2 and self.step_count < MAX_RECORDED_STEPS

    def make_env(self, id: Any, continuous: bool = True, render_mode: Any = None, **options: Any) -> gym.Env:
        if "CarRacing" not in str(id):
            raise UntestableError(f"the loop makes {id}, not CarRacing")
        return RecordedEnv(self, continuous, render_mode)

    def wrap_method(self, owner: type, name: str, replacement: Callable[..., Any]) -> None:
        """Route calls through `replacement(method, instance, ...)`, except those by `super()`."""
        if (owner, name) in self.wrapped_methods or not hasattr(owner, name):
            return
        self.wrapped_methods.add((owner, name))
        method = getattr(owner, name)

        @functools.wraps(method)
        def wrapper(instance: Any, *arguments: Any, **options: Any) -> Any:
            if name != "__init__" and getattr(type(instance), name) is not wrapper:
                return method(instance, *arguments, **options)
            return replacement(method, instance, *arguments, **options)

        self.patches.enter_context(mock.patch.object(owner, name, wrapper))

    def record_agent(self, method: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> None:
        method(agent, *arguments, **options)
        if not all(hasattr(agent, name) for name in ("updating_net", "frozen_net", "buffer")):
            raise UntestableError("Agent lacks updating_net, frozen_net or buffer")
        self.wrap_method(type(agent), "take_action", self.record_action)
        self.wrap_method(type(agent), "update_net", self.record_update)
        self.wrap_method(type(agent), "sync", self.record_sync)
        self.wrap_method(type(agent.buffer), "add", self.record_addition)
        self.agent = self.agent or agent

    def start_episode(self, env: RecordedEnv) -> tuple[int, str]:
        """Return the length and the ending of the next episode."""
        if self.additions and self.additions[-1].episode == self.episode and len(env.actions) >= env.length:
            self.finished_endings.append(env.ending)
        self.episode += 1
        if not self.is_recording:
            return 1000, "truncated"
        return SHORT_EPISODE_FRAMES, "terminated" if self.finished_endings else "truncated"

    def record_frame(self, env: RecordedEnv) -> None:
        self.env = env
        self.frame_count += 1
        if len(env.actions) > env.length + MAX_OVERRUN_FRAMES:
            self.overrun_ending = env.ending
        if self.is_stopped or self.overrun_ending or (self.frame_count % 100 == 0 and self.is_conclusive()):
            self.is_stopped = True
            raise StopProgram

    def is_conclusive(self) -> bool:
        if self.is_recording:
            return False
        if not self.has_cached_frames:
            self.has_cached_frames = True
            self.patches.enter_context(mock.patch.object(gym.ObservationWrapper, "step", step_with_cached_frame))
        has_counter = get_counters(self.agent) != self.initial_counters  # then the agent may have its own schedule
        if not self.were_networks_equal:
            self.is_replaying = self.has_decayed and not has_counter
            return self.step_count > (MAX_STEPS_BEFORE_UPDATE if self.additions else MAX_STEPS_BEFORE_DECAY)
        self.has_synced |= read_marker(self.agent.frozen_net) != self.frozen_marker
        step_count = self.step_count - self.first_update_step
        is_decay_decided = self.has_decayed or step_count > MAX_STEPS_BEFORE_DECAY
        is_lag_decided = len(self.were_networks_equal) >= MIN_UPDATE_COUNT or not all(self.were_networks_equal[1:])
        is_lag_decided &= len(self.were_networks_equal) > 1
        can_replay = self.has_decayed and self.has_stand_ins and is_lag_decided and not has_counter
        self.is_replaying = can_replay and step_count < MAX_REPLAYED_STEPS
        return (self.has_synced and is_decay_decided and is_lag_decided) or step_count > MAX_STEPS_BEFORE_SYNC

    def record_action(self, method: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        if agent is not self.agent:
            self.agent, self.agent_count = agent, self.agent_count + 1
        if self.is_recording and arguments and not isinstance(arguments[0], tuple):
            state = to_array(arguments[0]).copy()
            self.policy_states.append(state)
            if not self.state_format and state.ndim >= 3:
                self.state_format = StateFormat(state.shape[-3:], state.dtype.name, 0 < state.max() <= 1)
        if self.is_replaying and self.recent_actions:
            return self.recent_actions[-1]
        action = method(agent, *arguments, **options)
        self.recent_actions.append(action)
        return action

    def record_addition(self, method: Callable[..., Any], memory: Any, *arguments: Any, **options: Any) -> Any:
        self.addition_count += 1
        epsilon = get_epsilon(self.agent)
        if self.addition_count == 1:
            self.initial_epsilon, self.initial_counters = epsilon, get_counters(self.agent)
        self.has_decayed |= epsilon < self.initial_epsilon
        if self.is_recording and self.env:
            values = inspect.signature(method).bind(memory, *arguments, **options).args[1:6]
            if len(values) < 5:
                raise UntestableError("Memory.add does not take the chapter's arguments")
            arrays = [to_array(value).flatten() for value in values]
            self.field_indices = find_field_indices([array.size > ACTION_COUNT for array in arrays])
            frame_index, executed_action = len(self.env.actions), str(to_array(self.env.actions[-1:]).tolist())
            ending = self.env.ending if frame_index >= self.env.length else ""
            context = (
                self.episode,
                frame_index,
                ending,
                executed_action,
                self.policy_states,
                epsilon,
                self.agent_count,
            )
            self.additions.append(Addition._make([*(arrays[index] for index in self.field_indices), *context]))
            self.policy_states = []
        elif (self.has_stand_ins or self.step_count > MAX_STORED_STEPS) and "count" in getattr(memory, "__dict__", ()):
            memory.count += 1
            return None
        return method(memory, *arguments, **options)

    def record_update(self, method: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        if agent is not self.agent:
            return method(agent, *arguments, **options)
        if self.is_replaying and self.were_networks_equal:
            return self.update_result
        self.were_networks_equal.append(read_marker(agent.updating_net) == read_marker(agent.frozen_net))
        if len(self.were_networks_equal) == 1:
            self.first_update_step, self.frozen_marker = self.step_count, read_marker(agent.frozen_net)
            self.is_replaying = False
        marker = get_marker(agent.updating_net)
        marker[0] += 1e-3  # stands for the optimizer's step
        result = self.update_result = method(agent, *arguments, **options)
        if result is not None or len(self.were_networks_equal) == 4:  # None can be a skipped update
            self.install_stand_ins(agent)
        return result

    def record_sync(self, method: Callable[..., Any], agent: Any, *arguments: Any, **options: Any) -> Any:
        self.has_synced |= bool(self.were_networks_equal)  # Agent.sync's own check decides whether it copies
        return method(agent, *arguments, **options)

    def install_stand_ins(self, agent: Any) -> None:
        if self.has_stand_ins:
            return
        self.has_stand_ins = True
        for parameter in agent.updating_net.parameters():
            parameter.grad = torch.zeros_like(parameter)  # for code that clips them by hand
        batches: dict[str, Any] = {}
        action_count = int(getattr(agent, "action_n", 5))

        def get_batch(method: Callable[..., Any], memory: Any, *arguments: Any, **options: Any) -> Any:
            if (key := str((arguments, options))) not in batches:
                batches[key] = shrink_batch(method(memory, *arguments, **options))
            return batches[key]

        def compute_output(network: nn.Module, states: Tensor) -> Tensor:
            return torch.zeros(states.shape[0], action_count, device=states.device)

        self.wrap_method(type(agent.buffer), "get", get_batch)
        self.patches.enter_context(replace_forward(agent, compute_output))
        self.patches.enter_context(disable_optimizers(agent))
        for owner, name in ((Tensor, "backward"), (nn.Module, "zero_grad"), (torch.optim.Optimizer, "zero_grad")):
            self.patches.enter_context(mock.patch.object(owner, name, skip_call))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            self.patches.enter_context(mock.patch.object(nn.utils, name, lambda *_, **__: torch.zeros(())))


def get_counters(agent: Any) -> dict[str, int]:
    return {name: value for name, value in getattr(agent, "__dict__", {}).items() if isinstance(value, int)}


def get_marker(network: nn.Module) -> Tensor:
    """Return a view whose first element stands for all of the network's weights."""
    weight = next(network.parameters()).detach()
    return weight[(0,) * (weight.ndim - 1)]


def read_marker(network: nn.Module) -> float:
    return float(get_marker(network)[0])


def shrink_batch(batch: Any) -> Any:
    """Crop the images of a sampled batch to one pixel."""
    if not isinstance(batch, tuple):
        return batch
    columns = [column[..., :1, :1] if getattr(column, "ndim", 0) == 4 else column for column in batch]
    return getattr(batch, "_make", tuple)(columns)


def step_with_cached_frame(wrapper: Any, action: Any) -> Any:
    observation, *rest = wrapper.env.step(action)
    if "cached_frame" not in vars(wrapper):
        wrapper.cached_frame = wrapper.observation(observation)
    return wrapper.cached_frame, *rest
