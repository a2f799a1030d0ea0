import pytest

from dueling_toolkit.reporting.tables import format_report, print_table
from dueling_toolkit.tasks.racing import Racing
from tests.helpers import TwoStepSettings


def test_format_report_many_unfinished_laps_lists_worst_five():
    results = [{"seed": seed, "score": -seed, "ending": "out of time", "coverage": 0.5} for seed in range(7)]
    report = {"episodes": 7, "mean": -3, "std": None, "conditions": {}, "results": results}
    *worst, summary = format_report(report, Racing()).splitlines()[2:]
    assert [line.split()[1] for line in worst] == ["6:", "5:", "4:", "3:", "2:"]
    assert summary.endswith("worst 5 of 7: 7 out of time")


@pytest.mark.parametrize(("score", "expected"), [(0.74, "0.740"), (913.26, "913.3")])
def test_format_report_precision_depends_on_score_magnitude(score, expected):
    report = {"episodes": 1, "mean": score, "std": None, "conditions": {}, "results": [{"score": score}]}
    assert format_report(report, TwoStepSettings()) == f"score {expected} over 1 episode(s)"


def test_print_table_control_characters_are_escaped(capsys):
    print_table(["name"], [["a|b\n\x1b"]])
    assert capsys.readouterr().out.splitlines()[2] == r"| a\|b\n\x1b |"
