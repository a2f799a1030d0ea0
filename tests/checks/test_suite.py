import random
import sys

import numpy as np
import pytest
import torch

import dueling_carracing
from dueling_toolkit.checks.suite import check_source, format_report, make_report
from tests.checks import student
from tests.checks.variants import BATCH_FORMATS, BUGS, DECAY, GUARD, INVERTED_GET, REWRITES, SLOW_BUGS, edit_source

PART_NAMES = ["SkipFrame", "DuelingDQN", "Memory", "Agent"]


@pytest.fixture
def check_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["homework.py"])

    def check_edited_file(*edits):
        path = tmp_path / "homework.py"
        path.write_text(edit_source(*edits), encoding="utf-8")
        return make_report(check_source(path))

    return check_edited_file


def load_class(name, *edits):
    namespace = {"__name__": "homework"}
    exec(edit_source(*edits), namespace)
    return namespace[name]


def assert_diagnosis(report, check_name, cause):
    """Only the faulty part may fail."""
    messages = {result.check: result.message for result in report.failures}
    assert cause in messages.get(check_name, ""), format_report("homework.py", report)
    assert all(word in messages[check_name] for word in ("Expected ", ", got ", "Likely cause: ", " See "))
    assert {name.split(".")[0] for name in messages} == {check_name.split(".")[0]}, messages


def parametrize_bugs(bugs):
    cases = [pytest.param(check, cause, edits, id=f"{check}: {cause}") for check, cause, *edits in bugs]
    return pytest.mark.parametrize(("check_name", "cause", "edits"), cases)


@parametrize_bugs(
    [bug for bug in BUGS if not bug[0].startswith(("Agent", "loop"))]
    + [bug for bug in BUGS if bug[0].startswith("Agent")][::5]
)
def test_check_names_the_bug_in_a_class(check_name, cause, edits):
    assert_diagnosis(dueling_carracing.check(load_class(check_name.split(".")[0], *edits)), check_name, cause)


@pytest.mark.slow
@parametrize_bugs(BUGS + SLOW_BUGS)
def test_the_bug_in_a_file_is_named(check_edits, check_name, cause, edits):
    report = check_edits(*edits)
    assert any(result.check == check_name and cause in result.message for result in report.failures), format_report(
        "homework.py", report
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (index > 1)) for index, name in enumerate(REWRITES)]
)
def test_a_correct_file_passes_every_check(check_edits, name):
    report = check_edits(*REWRITES[name])
    assert {result.status for result in report.results} == {"passed"}, format_report(name, report)


@pytest.mark.parametrize("name", BATCH_FORMATS)
def test_another_batch_format_passes_if_update_net_expects_it(check_edits, name):
    report = check_edits(*BATCH_FORMATS[name])
    assert report.passed, format_report(name, report)
    assert [result.check for result in report.untested] == ["Memory.format"]


def test_an_inverted_flag_from_get_fails_if_update_net_expects_terminated(check_edits):
    assert_diagnosis(check_edits(*INVERTED_GET), "Agent.double_target", "mask is inverted")


def test_each_of_several_bugs_is_named_and_nothing_else(check_edits):
    edits = ("= s0, s1", "= s0, s0", "a.mean(1,", "a.mean(0,", " * (1 - ended)", "", "state = following", "pass")
    failed_names = [result.check for result in check_edits(*edits).failures]
    assert failed_names == [
        "DuelingDQN.sum",
        "Memory.contents",
        "Agent.double_target",
        "Agent.dqn_target",
        "loop.state",
    ]


def test_a_missing_class_fails_and_a_missing_loop_is_untested(check_edits):
    report = check_edits("class SkipFrame", "class Repeat", GUARD, "if False:")
    assert report.failures == [("SkipFrame", "failed", "Missing: the file defines no class SkipFrame.")]
    assert [result.check for result in report.untested] == ["loop.run"]
    assert ("Agent.double_target", "passed", "") in report.results


def test_a_package_that_is_not_installed_leaves_only_the_loop_untested(check_edits):
    report = check_edits("import torch\n", "import absent_logger\nimport torch\n", "step = 0", "absent_logger.start()")
    assert report.passed
    assert [result.check for result in report.untested] == ["file.imports", "loop.run"]


def test_an_agent_with_other_attribute_names_does_not_pass_unchecked():
    [failure] = dueling_carracing.check(load_class("Agent", "updating_net", "policy_net")).failures
    assert failure.message == "Cannot be tested: Agent has no updating_net."


def test_an_agent_without_a_loop_must_decay_epsilon_itself():
    assert_diagnosis(dueling_carracing.check(load_class("Agent", DECAY, "pass")), "Agent.decay", "never decays")


@pytest.mark.parametrize("name", PART_NAMES)
def test_the_classes_of_the_script_pass(name, capsys):
    report = dueling_carracing.check(getattr(dueling_carracing, name))
    assert report and not report.untested
    assert capsys.readouterr().out == f"{name}: OK ({len(report.results)} passed)\n"


def test_check_restores_the_random_generators():
    def draw_numbers(student_class=None):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if student_class:
            dueling_carracing.check(student_class)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draw_numbers(student.Memory) == draw_numbers()


def test_check_refuses_an_instance():
    with pytest.raises(dueling_carracing.UsageError, match="takes one of the classes"):
        dueling_carracing.check(student.Memory(1, (1, 2, 2)))
