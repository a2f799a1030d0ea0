"""Checks of SkipFrame."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dueling_toolkit.checks.results import MismatchError, Result, call_form, format_values, run_check
from dueling_toolkit.checks.scripted_env import ScriptedEnv

REWARDS = [0.25, -0.125, 0.0625, 0.5, 0.03125, -0.375, 0.125, 0.09375]
ACTION = 3


def make_wrapper(wrapper_class: type, skip: int = 4, **options: Any) -> tuple[Any, ScriptedEnv]:
    env = ScriptedEnv(**options)
    env.get_reward = lambda frame_index: REWARDS[(frame_index - 1) % len(REWARDS)]
    wrapper = call_form(wrapper_class, env, skip)
    wrapper.reset()
    env.actions.clear()  # a reset can skip the opening frames
    return wrapper, env


def take_step(wrapper: Any) -> tuple[Any, ...]:
    result = wrapper.step(ACTION)
    if not isinstance(result, tuple | list) or len(result) != 5:
        actual = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise MismatchError(
            "5 values from step", actual, "it must return state, reward, terminated, truncated and info"
        )
    return tuple(result)


def check_repeat(wrapper_class: type) -> None:
    for skip in (4, 3):
        wrapper, env = make_wrapper(wrapper_class, skip)
        state, *_ = take_step(wrapper)
        if len(env.actions) != skip:
            cause = "the loop's range is not skip, or a break or return is outside its if"
            raise MismatchError(f"{skip} frames for skip={skip}", len(env.actions), cause)
        if env.actions != [ACTION] * skip:
            raise MismatchError(f"the actions {[ACTION] * skip}", env.actions, "the action is not repeated")
        if np.shape(state) == env.render().shape and np.max(state) > 1 and np.max(state) != env.render().max():
            frame_index = float(np.max(state)) - env.render().max() + skip
            raise MismatchError(f"frame {skip}", f"frame {frame_index:g}", "the state is not the last frame")


def check_reward(wrapper_class: type) -> None:
    wrapper, env = make_wrapper(wrapper_class)
    for _ in range(2):
        start = len(env.actions)
        actual = take_step(wrapper)[1]
        history = [env.get_reward(index + 1) for index in range(len(env.actions))]
        rewards = history[start:]
        if np.isclose(actual, sum(rewards)):
            continue
        causes = {
            "only the last frame's reward is returned, not the sum": rewards[-1],
            "only the first frame's reward is returned, not the sum": rewards[0],
            "the rewards are averaged, not summed": np.mean(rewards),
            "the sum is not reset to 0 at the start of each step": sum(history),
        }
        cause = next((cause for cause, value in causes.items() if np.isclose(actual, value)), "they are not summed")
        raise MismatchError(f"{sum(rewards):g} for the rewards {format_values(rewards)}", f"{actual:g}", cause)


def check_ending(wrapper_class: type) -> None:
    """The chapter's wrapper stops at a termination only, so stopping at a truncation is optional."""
    for ending, length in (("terminated", 2), ("terminated", 1), ("truncated", 2), ("truncated", 100)):
        wrapper, env = make_wrapper(wrapper_class, length=length, ending=ending)
        _, reward, terminated, truncated, _ = take_step(wrapper)
        frame_count = len(env.actions)
        if ending == "terminated" and frame_count > length:
            cause = "the loop does not break when the episode terminates"
            raise MismatchError(f"{length} frames in an episode of {length}", frame_count, cause)
        has_ended = frame_count >= length
        expected = (has_ended and ending == "terminated", has_ended and ending == "truncated")
        if (bool(terminated), bool(truncated)) != expected:
            cause = "terminated and truncated are swapped, merged or dropped"
            raise MismatchError(f"(terminated, truncated) = {expected}", (terminated, truncated), cause)
        if has_ended and np.isclose(reward, sum(REWARDS[: frame_count - 1])):
            cause = "the loop breaks before it adds the final frame's reward"
            raise MismatchError(f"the reward {sum(REWARDS[:frame_count]):g}", f"{reward:g}", cause)


def check_skip_frame(wrapper_class: type) -> Iterator[Result]:
    for name, function in {"repeat": check_repeat, "reward": check_reward, "ending": check_ending}.items():
        yield run_check(f"SkipFrame.{name}", "section 5.1", function, wrapper_class)
