import numpy as np
import pytest

from experiments import atari_compare, common
from tests.documented_tables import find_mismatched_rows, parse_table


@pytest.mark.parametrize(
    ("human_score", "expected"),
    [(60, "+20 (+8 to +32)"), (15, "+100 (+39 to +161)")],
    ids=["human above baseline", "baseline above human"],
)
def test_improvement_is_relative_to_the_better_of_human_and_baseline(human_score, expected):
    scores = {"single-clip": np.array([19.0, 21.0]), "duel-clip": np.array([29.0, 31.0])}
    assert atari_compare.format_improvement(scores, {"random": 10, "human": human_score}) == expected


def test_redraw_prints_a_row_per_game_and_writes_figure(run_redraw, data_directory, tmp_path):
    rows = [
        {"variant": label, "seed": seed, "score": 10 * (agent == "duel-clip") + seed}
        for label, (_, agent) in atari_compare.PAIRS_BY_LABEL.items()
        for seed in (0, 2)
    ]
    common.write_rows(data_directory / "atari_compare.csv", rows)
    table = parse_table(run_redraw(atari_compare))
    assert [row["game"] for row in table] == list(atari_compare.GAMES)
    assert table[0]["improvement, %"] == "+28 (+11 to +46)"  # 10 points of Pong's 35.3, from random to human
    assert (tmp_path / "atari_compare.png").exists()


def test_redraw_stored_data_prints_the_documented_table(run_redraw):
    assert find_mismatched_rows(atari_compare.__name__, run_redraw(atari_compare)) == []


@pytest.mark.slow
def test_command_short_runs_write_a_score_per_agent(run_cli, tmp_path, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setattr(atari_compare, "SCORING_EPISODES", 1)
    monkeypatch.setattr(atari_compare, "PAIRS_BY_LABEL", {agent: ("Pong", agent) for agent in atari_compare.AGENTS})
    monkeypatch.setattr(atari_compare, "report_results", lambda *_: None)
    status, _, stderr = run_cli("--seeds", 1, "--steps", 3200, "--out", tmp_path / "out", main=atari_compare.main)
    assert status == 0, stderr
    rows = common.read_rows(tmp_path / "out" / "atari_compare.csv", ("score",))
    assert [row["variant"] for row in rows] == list(atari_compare.AGENTS)
    assert all(-21 <= row["score"] < 0 for row in rows)
