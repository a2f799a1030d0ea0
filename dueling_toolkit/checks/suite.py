"""Run the checks on a class or a file, and format the report."""

import functools
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import gymnasium as gym
from torch import nn

from dueling_toolkit.checks import exploration, target, weights
from dueling_toolkit.checks.loop import check_loop, is_flag_set_during_episodes
from dueling_toolkit.checks.memory import check_memory
from dueling_toolkit.checks.network import check_network
from dueling_toolkit.checks.probes import AgentFactory
from dueling_toolkit.checks.program import Program, run_program
from dueling_toolkit.checks.recorder import LoopRecorder
from dueling_toolkit.checks.results import Report, Result, run_check
from dueling_toolkit.checks.sandbox import enter_sandbox
from dueling_toolkit.checks.skip_frame import check_skip_frame
from dueling_toolkit.checks.states import StateFormat
from dueling_toolkit.common.errors import UsageError

LINE_WIDTH = 78


def check_agent(agent_class: type, state_format: StateFormat, recorder: LoopRecorder | None = None) -> Iterator[Result]:
    """The loop in `recorder` can make the first copy of the network, and decay epsilon, in place of the Agent."""
    factory = AgentFactory(agent_class, state_format)
    yield (result := run_check("Agent.exploration", "section 5.2", exploration.check_exploration, factory))
    if result.status == "passed" and hasattr(agent_class, "q_values") and hasattr(agent_class, "load_state_dict"):
        yield run_check("Agent.batch", "section 5.2", exploration.check_batch, factory)
    yield run_check("Agent.epsilon", "section 5.2", exploration.check_schedule, factory)
    if not (recorder and recorder.additions):
        yield run_check("Agent.decay", "section 5.2", exploration.check_decay, factory)
    yield run_check("Agent.double_target", "equation (8.1)", target.check_target, factory, True)
    yield run_check("Agent.dqn_target", "equation (7.7), in section 3", target.check_target, factory, False)
    yield run_check("Agent.target_gradient", "section 3", target.check_target_gradient, factory)
    yield run_check("Agent.pixel_scale", "section 5.2", weights.check_pixel_scale, factory)
    yield run_check("Agent.optimizer", "section 5.2", weights.check_optimizer, factory)
    yield run_check("Agent.sync", "section 3", weights.check_sync, factory)
    if not (recorder and any(recorder.were_networks_equal[:1])):
        yield run_check("Agent.initial_copy", "section 5.2", weights.check_initial_copy, factory)


PARTS: dict[str, Callable[[type, StateFormat], Iterable[Result]]] = {
    "SkipFrame": lambda wrapper_class, _: check_skip_frame(wrapper_class),
    "DuelingDQN": check_network,
    "Memory": check_memory,
    "Agent": check_agent,
}


def check_part(name: str, results: Iterable[Result]) -> Iterator[Result]:
    """Yield `results`, and a failure if none could be decided, since an unchecked class must not pass."""
    untested = []
    is_decided = False
    for result in results:
        is_decided |= result.status != "untested"
        if result.status == "untested":
            untested.append(result)
        else:
            yield result
    yield from untested if is_decided else [Result(name, "failed", f"Cannot be tested: {untested[0].message}.")]


def infer_state_format(program: Program) -> StateFormat:
    """Return the format in which the loop calls Memory.add, unless the classes show that the loop is wrong."""
    recorder = program.recorder
    state_format = recorder.state_format or StateFormat()
    if recorder.is_complete or recorder.has_stand_ins:  # the classes accepted this argument order
        state_format = state_format._replace(field_indices=recorder.field_indices)
    if is_flag_set_during_episodes(recorder):
        factory = AgentFactory(type(recorder.agent), state_format)
        result = run_check("Agent.double_target", "equation (8.1)", target.check_target, factory, True)
        state_format = state_format._replace(is_flag_inverted=result.status != "passed")
    return state_format


def check_source(path: Path) -> Iterator[Result]:
    """Run the file at `path` in this process, and check its classes and its loop."""
    try:
        compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        yield Result("file", "failed", f"{type(error).__name__}: {error.msg} ({path.name}, line {error.lineno}).")
        return
    program = run_program(path)
    for import_error in program.import_errors:
        yield Result("file.imports", "untested", str(import_error))
    state_format = infer_state_format(program)
    parts = PARTS | {"Agent": functools.partial(check_agent, recorder=program.recorder)}
    for name, check_class in parts.items():
        if isinstance(part := program.namespace.get(name), type):
            yield from check_part(name, check_class(part, state_format))
        else:
            yield Result(name, "failed", f"Missing: the file defines no class {name}.")
    yield from check_loop(program, state_format.is_flag_inverted)


def check_file(path: Path) -> Iterator[Result]:
    """The function for `run_isolated`."""
    enter_sandbox(path)
    yield from check_source(path)


def make_report(results: Iterable[Result]) -> Report:
    """Report each failure once, in the first check that it affected."""
    first_checks: dict[str, str] = {}
    merged = []
    for result in results:
        if result.status == "failed":
            first_check = first_checks.setdefault(result.message.split(" See ")[0], result.check)
            if first_check != result.check:
                result = Result(result.check, "untested", f"the error of {first_check} ends it too")
        merged.append(result)
    return Report(merged)


def format_report(name: str, report: Report) -> str:
    failure_count, untested_count = len(report.failures), len(report.untested)
    counts = {
        "passed": len(report.results) - failure_count - untested_count,
        "failed": failure_count,
        "not tested": untested_count,
    }
    summary = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    entries = [f"FAILED {result.check}: {result.message}" for result in report.failures]
    for message, results in itertools.groupby(report.untested, lambda result: result.message):
        entries.append(f"not tested: {', '.join(result.check for result in results)}: {message}")
    lines = [textwrap.fill(entry, LINE_WIDTH, initial_indent="  ", subsequent_indent="    ") for entry in entries]
    return "\n".join([f"{name}: {'OK' if report else 'NOT OK'} ({summary})", *lines])


def identify_part(candidate: object) -> str:
    if isinstance(candidate, type):
        matches = {
            "Agent": hasattr(candidate, "take_action") or hasattr(candidate, "update_net"),
            "SkipFrame": issubclass(candidate, gym.Wrapper),
            "DuelingDQN": issubclass(candidate, nn.Module),
            "Memory": hasattr(candidate, "add") and hasattr(candidate, "get"),
        }
        if candidate.__name__ in PARTS:
            return candidate.__name__
        if any(matches.values()):
            return max(matches, key=matches.__getitem__)
    raise UsageError(f"check takes one of the classes {', '.join(PARTS)}, not {candidate!r}; for a file, use --check")


def check(student_class: type) -> Report:
    """Test a SkipFrame, DuelingDQN, Memory or Agent in this process, and print the report, which is true on a pass."""
    name = identify_part(student_class)
    report = make_report(check_part(name, PARTS[name](student_class, StateFormat())))
    print(format_report(student_class.__name__, report))
    return report
