"""Checks of Memory, against a list of the transitions that it should hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dueling_toolkit.checks.results import (
    MismatchError,
    Result,
    UntestableError,
    call_form,
    format_values,
    require_attributes,
    run_check,
)
from dueling_toolkit.checks.states import (
    ACTION_COUNT,
    FIELD_INDICES,
    StateFormat,
    Transition,
    decode_states,
    find_field_indices,
    to_array,
)

CAPACITY, BATCH_SIZE, BATCH_COUNT = 7, 3, 60
TRANSITIONS = [
    Transition(index, (2 * index + 1) % ACTION_COUNT, (-1) ** index * (0.1 + index / 25), index + 1, index % 5 == 3)
    for index in range(2 * CAPACITY + 3)
]


def add_transitions(memory: Any, transitions: Sequence[Transition], state_format: StateFormat) -> None:
    require_attributes(memory, "add", "get")
    for state, action, reward, next_state, terminated in transitions:
        s0, s1 = state_format.make_state(state), state_format.make_state(next_state)
        fields = (s0, action, reward, s1, terminated != state_format.is_flag_inverted)
        call_form(memory.add, *(fields[index] for index in np.argsort(state_format.field_indices)))


def find_batch_indices(columns: Sequence[np.ndarray]) -> tuple[int, ...]:
    return find_field_indices([column.size > BATCH_SIZE * ACTION_COUNT for column in columns])


def sample_transitions(memory: Any, batch_count: int = BATCH_COUNT) -> list[Transition]:
    """Sample batches, and verify their shapes and that s0 and s1 have one pixel scale."""
    transitions: list[Transition] = []
    maxima: list[tuple[float, float]] = []  # per row, since an empty slot can hold anything
    for _ in range(batch_count):
        batch = call_form(memory.get, BATCH_SIZE)
        if batch is not None and not isinstance(batch, tuple | list):
            raise UntestableError(f"get returns a {type(batch).__name__}, not the chapter's tuple")
        if len(batch or ()) < 5:
            raise MismatchError("5 values from get", len(batch or ()), "it must return s0, a0, r1, s1 and terminated")
        columns = [np.atleast_1d(to_array(column)) for column in (batch or ())[:5]]
        s0, actions, rewards, s1, flags = (columns[index] for index in find_batch_indices(columns))
        if {len(column) for column in columns} != {BATCH_SIZE}:
            lengths = [len(column) for column in columns]
            raise MismatchError(f"{BATCH_SIZE} rows from get({BATCH_SIZE})", lengths, "batch_size is not used")
        if actions.shape == (BATCH_SIZE, ACTION_COUNT):  # one-hot
            actions = actions.argmax(1)
        if [column.size > BATCH_SIZE for column in (s0, actions, rewards, s1, flags)] != [1, 0, 0, 1, 0]:
            shapes = f"the shapes {[column.shape for column in columns]}"
            raise MismatchError("(s0, a0, r1, s1, terminated)", shapes, "get returns other values")
        numbers, next_numbers = decode_states(s0), decode_states(s1)
        rows = zip(s0, s1, np.minimum(numbers, next_numbers), strict=True)
        maxima += [(float(first.max()), float(second.max())) for first, second, number in rows if number >= 0]
        values = (column.ravel().tolist() for column in (numbers, actions, rewards, next_numbers, flags))
        transitions += map(Transition, *values)
    if maxima and not any(np.isclose(*pair, rtol=0.02) for pair in maxima):
        cause = "only one of s0 and s1 is divided by 255"
        raise MismatchError("one pixel scale", f"the maxima {format_values(maxima[0])}", cause)
    return transitions


def verify_fields(sampled: Sequence[Transition], stored: Sequence[Transition]) -> None:
    """Compare each sampled transition whose state was stored with the one that was added."""
    by_state = {transition.state: transition for transition in stored}
    for name, numbers in (("s0", [row.state for row in sampled]), ("s1", [row.next_state for row in sampled])):
        if not set(numbers) & {*by_state, *(row.next_state for row in stored)}:
            cause = "it is never written, or its dtype cannot hold the pixels, as when uint8 stores 0 to 1"
            raise MismatchError(f"the stored images in {name}", "blank or altered images", cause)
    if all(row.next_state == row.state - 1 for row in sampled):
        raise MismatchError("s0 before s1", "s1 before s0", "s0 and s1 are swapped")
    pairs = [(by_state[row.state], row) for row in sampled if row.state in by_state]
    expected, actual = (np.array(rows, float).reshape(-1, 5).T for rows in zip(*pairs, strict=True))
    if (actual[4] == 1 - expected[4]).all():  # check_target decides whether update_net expects 1 - terminated
        actual[4] = expected[4]
    for index, name in ((3, "next state"), (1, "action"), (2, "reward"), (4, "termination flag")):
        is_wrong = ~np.isclose(actual[index], expected[index], atol=2e-3)
        if not is_wrong.any():
            continue
        causes = {
            "s1 is a copy of s0": index == 3 and (actual[3] == actual[0]).all(),
            "the actions and the rewards are swapped": index == 1 and np.allclose(actual[2], expected[1]),
            "the rewards are stored with an integer dtype": index == 2 and (actual[2] % 1 == 0).all(),
            f"the {name} is never stored": len(set(actual[index])) == 1,
            "the fields are written or sampled at different indices": True,
        }
        cause = next(cause for cause, is_match in causes.items() if is_match)
        expected_values, actual_values = (format_values(rows[index][is_wrong][:3]) for rows in (expected, actual))
        raise MismatchError(f"the {name}s {expected_values}", actual_values, cause)


def check_contents(memory_class: type, state_format: StateFormat, count: int) -> None:
    memory = call_form(memory_class, CAPACITY, state_format.shape)
    add_transitions(memory, TRANSITIONS[:count], state_format)
    stored = TRANSITIONS[:count][-CAPACITY:]
    try:
        sampled = sample_transitions(memory)
    except IndexError as error:
        cause = "get draws indices beyond min(count, capacity)"
        raise MismatchError(f"a batch after {count} additions", f"IndexError: {error}", cause) from None
    if count == CAPACITY:  # no slot is empty or overwritten, so a difference is in the fields
        verify_fields(sampled, stored)
    expected, actual = {row.state for row in stored}, {row.state for row in sampled}
    if actual == expected:
        return verify_fields(sampled, stored)
    if not actual <= set(range(count)):
        cause = "get samples empty slots" if count < CAPACITY else "add skips a slot, so its index is off by one"
    elif actual - expected:
        cause = "add does not wrap around to overwrite the oldest transition"
    else:
        cause = "get does not sample from all min(count, capacity) slots, or add overwrites too early"
    labels = [number if 0 <= number < count else "empty" for number in sorted(actual)]
    context = f"after {count} additions at capacity {CAPACITY}"
    raise MismatchError(f"the transitions {sorted(expected)} {context}", list(dict.fromkeys(labels)), cause)


def check_format(memory_class: type, state_format: StateFormat) -> None:
    """A batch format other than the chapter's is correct if update_net expects it, which Memory alone cannot show."""
    memory = call_form(memory_class, CAPACITY, state_format.shape)
    add_transitions(memory, TRANSITIONS[:CAPACITY], state_format)
    columns = [to_array(column) for column in memory.get(BATCH_SIZE)[:5]]
    row = sample_transitions(memory, 1)[0]
    differences = {
        "another order than (s0, a0, r1, s1, terminated)": find_batch_indices(columns) != FIELD_INDICES,
        "1 - terminated": row.terminated != TRANSITIONS[row.state].terminated,
    }
    for difference, is_match in differences.items():
        if is_match:
            raise UntestableError(f"get returns {difference}, which is correct only if update_net expects it")


def check_memory(memory_class: type, state_format: StateFormat) -> Iterator[Result]:
    for name, count in {"contents": CAPACITY, "empty_slots": 4, "wrap_around": len(TRANSITIONS)}.items():
        yield (result := run_check(f"Memory.{name}", "section 5.2", check_contents, memory_class, state_format, count))
        if name == "contents" and result.status != "passed":  # the later checks would repeat its cause
            return
    result = run_check("Memory.format", "section 5.2", check_format, memory_class, state_format)
    if result.status == "untested":
        yield result
