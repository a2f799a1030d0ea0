"""Checks of the main loop, on what the recorder saw."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dueling_toolkit.checks.exploration import NON_GREEDY_SHARE
from dueling_toolkit.checks.program import Program
from dueling_toolkit.checks.recorder import (
    MAX_STEPS_BEFORE_DECAY,
    MAX_STEPS_BEFORE_UPDATE,
    MIN_UPDATE_COUNT,
    Addition,
    LoopRecorder,
)
from dueling_toolkit.checks.results import (
    MismatchError,
    Result,
    UntestableError,
    format_values,
    is_hardware_error,
    run_check,
)
from dueling_toolkit.checks.scripted_env import ScriptedEnv
from dueling_toolkit.checks.states import to_array
from dueling_toolkit.common.isolation import format_exception


def check_run(program: Program) -> None:
    """An exception is a failure only if a real run, with its own arguments, files and packages, would raise it too."""
    error, recorder = program.error, program.recorder
    if error is None or (isinstance(error, SystemExit) and not error.code and recorder.frame_count):
        if not recorder.frame_count or not recorder.agent:
            raise UntestableError("missing: run as a script, the file does not step CarRacing with an Agent")
        return
    if isinstance(error, UntestableError):
        raise error
    if isinstance(error, NameError) and program.import_errors:
        raise UntestableError(f"it needs a package: {program.import_errors[0]}")
    is_external = isinstance(error, SystemExit | OSError | EOFError | ImportError) or is_hardware_error(error)
    needs_real_env = isinstance(error, AttributeError) and isinstance(error.obj, ScriptedEnv | None)  # None: env.spec
    if is_external or needs_real_env or (recorder.has_stand_ins and not isinstance(error, NameError)):
        raise UntestableError(f"the program stopped with {format_exception(error)}")
    raise error


def list_pairs(recorder: LoopRecorder) -> list[tuple[Addition, Addition]]:
    """Return the consecutive additions within each episode."""
    pairs = [
        (first, second) for first, second in itertools.pairwise(recorder.additions) if first.episode == second.episode
    ]
    if len(pairs) < 4:
        raise UntestableError("the loop stored too few transitions")
    if any(first.frame_index == second.frame_index or first.terminated.size != 1 for first, second in pairs):
        raise UntestableError("the loop does not store one transition per step")
    return pairs


def check_storing(recorder: LoopRecorder) -> None:
    if not hasattr(recorder.agent.buffer, "add"):
        raise UntestableError("Memory has no add")
    counts = [len(row.policy_states) for row in recorder.additions[1:]]
    if recorder.recent_actions and not recorder.additions and recorder.step_count > 10:
        raise MismatchError("a transition per step", "none", "the loop never calls buffer.add")
    if counts and min(counts) > 1:
        cause = "buffer.add is inside an if, or outside the step loop"
        raise MismatchError("a transition per step", f"one per {min(counts)} steps", cause)
    pairs = list_pairs(recorder)
    executed = {(str(row.action), row.executed_action) for row in recorder.additions if row.frame_index}
    if len(executed) > len({action for action, _ in executed}):
        cause = "the stored action is not the one that env.step received"
        raise MismatchError("one executed action for each stored action", "several", cause)
    rewards = format_values([row.reward[0] for row in recorder.additions[:4]])
    if all(second.reward - first.reward > 0.04 for first, second in pairs):
        cause = "the episode's running total is stored, not the step's reward"
        raise MismatchError("equal rewards for equal steps", rewards, cause)


def check_states(recorder: LoopRecorder) -> None:
    pairs, equal = list_pairs(recorder), np.array_equal
    expected = "each s0 to be the previous s1"
    if all(
        equal(first.state, second.state) and not equal(first.next_state, second.next_state) for first, second in pairs
    ):
        raise MismatchError(expected, "the same s0 in every step", "state = new_state is missing, so state is stale")
    if all(equal(row.state, row.next_state) for row in recorder.additions):
        cause = "state is overwritten before buffer.add, or is passed twice"
        raise MismatchError("s1 to follow s0", "s1 equal to s0", cause)
    if all(equal(first.state, second.next_state) for first, second in pairs):
        raise MismatchError(expected, "each s1 equal to the previous s0", "state and new_state are swapped in add")
    if not all(equal(first.next_state, second.state) for first, second in pairs):
        raise UntestableError("the stored transitions are not consecutive steps")
    seen = [(first.policy_states, second.policy_states) for first, second in pairs]
    if all(first and second and equal(first[-1], second[-1]) for first, second in seen):
        raise MismatchError("the current state in take_action", "the same one in every step", "its state is stale")
    for first, second in itertools.pairwise(recorder.additions):
        if first.episode != second.episode and equal(first.next_state, second.state):
            cause = "the result of env.reset() is not assigned to state, so state is stale"
            raise MismatchError("an episode to start from its reset", "the previous episode's last state", cause)


def check_episodes(recorder: LoopRecorder) -> None:
    if ending := recorder.overrun_ending:
        cause = f"the loop does not end the episode and reset the environment when {ending} is true"
        raise MismatchError(f"env.reset() after {ending}=True", "more steps", cause)
    if len({row.agent_index for row in recorder.additions}) > 1:
        cause = "the Agent is created inside the episode loop, so it forgets everything"
        raise MismatchError("one Agent for all episodes", "a new one in the second", cause)


def is_flag_set_during_episodes(recorder: LoopRecorder) -> bool:
    flags = [row.terminated.all() for row in recorder.additions if not row.ending]
    return bool(flags) and all(flags)


def check_termination(recorder: LoopRecorder, is_flag_inverted: bool) -> None:
    list_pairs(recorder)
    flags = {row.ending: bool(row.terminated[0]) != is_flag_inverted for row in recorder.additions}
    if is_flag_set_during_episodes(recorder) and not is_flag_inverted:
        raise MismatchError("terminated=False during an episode", True, "the stored flag is inverted or constant")
    if flags.get("truncated"):
        cause = "a truncation is stored as a termination, but a time limit must still bootstrap"
        raise MismatchError("terminated=False at the time limit", True, cause)
    if flags.get("terminated") is False:
        raise MismatchError("terminated=True at a termination", False, "the termination flag is not stored")
    if "terminated" not in flags:
        if "terminated" not in recorder.finished_endings:
            raise UntestableError("no episode reached its termination")
        cause = "the loop breaks before buffer.add"
        raise MismatchError("the terminal transition in the memory", "only the earlier ones", cause)


def check_updates(recorder: LoopRecorder) -> None:
    if recorder.were_networks_equal:
        return
    if recorder.step_count < MAX_STEPS_BEFORE_UPDATE or not hasattr(recorder.agent, "update_net"):
        raise UntestableError(f"update_net was not called in the {recorder.step_count:,} steps that ran")
    raise MismatchError("updates", f"none in {recorder.step_count:,} steps", "the loop never calls update_net")


def check_sync(recorder: LoopRecorder) -> None:
    were_equal, step_count = recorder.were_networks_equal[1:], recorder.step_count - recorder.first_update_step
    if len(recorder.were_networks_equal) >= MIN_UPDATE_COUNT and all(were_equal):
        cause = "sync runs at every step (no == 0 after %, or a constant step counter), or the networks are one object"
        raise MismatchError("frozen_net to lag behind updating_net", "equal networks at every update", cause)
    if recorder.has_synced:
        return
    if not recorder.were_networks_equal or step_count < MAX_STEPS_BEFORE_DECAY or not recorder.is_complete:
        raise UntestableError(f"frozen_net did not change in the {recorder.step_count:,} steps that ran")
    cause = "the loop never calls sync, or the step counter in its condition restarts with each episode"
    raise MismatchError("frozen_net to be updated", f"no change in {step_count:,} steps", cause)


def check_epsilon(recorder: LoopRecorder) -> None:
    """Epsilon can decay in take_action, in update_net or in the loop, or be small from the start."""
    for first, second in itertools.pairwise(recorder.additions):
        is_new_episode = first.episode != second.episode and first.agent_index == second.agent_index
        if is_new_episode and first.epsilon < second.epsilon and second.epsilon >= recorder.initial_epsilon:
            cause = "epsilon is reset at the start of each episode"
            raise MismatchError(f"epsilon at most {first.epsilon:.6g}", f"{second.epsilon:.6g}", cause)
    if recorder.has_decayed or recorder.initial_epsilon < 0.5:
        return
    if np.isnan(recorder.initial_epsilon) or len(recorder.finished_endings) < 2 or not recorder.is_complete:
        raise UntestableError("Agent has no epsilon, or the loop ended too early")
    if not recorder.has_stand_ins:
        raise UntestableError("epsilon did not decay before the first update")
    non_greedy_rate = np.mean([to_array(action).any() for action in recorder.recent_actions])  # the stand-in's is 0
    if non_greedy_rate > NON_GREEDY_SHARE * recorder.initial_epsilon - 0.05:  # or else another variable decays
        actual = f"{recorder.initial_epsilon:g} after {recorder.step_count:,} steps"
        raise MismatchError("epsilon to fall", actual, "epsilon never decays")


def check_loop(program: Program, is_flag_inverted: bool) -> Iterator[Result]:
    yield run_check("loop.run", "section 5.2", check_run, program)
    if not program.recorder.frame_count or not program.recorder.agent:
        return
    checks: dict[str, Callable[[LoopRecorder], None]] = {
        "episodes": check_episodes,
        "storing": check_storing,
        "state": check_states,
        "termination": functools.partial(check_termination, is_flag_inverted=is_flag_inverted),
        "updates": check_updates,
        "sync": check_sync,
        "epsilon": check_epsilon,
    }
    for name, function in checks.items():
        yield run_check(f"loop.{name}", "section 5.2", function, program.recorder)
