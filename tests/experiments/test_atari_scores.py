import json

import numpy as np
import pytest

from dueling_toolkit.common.errors import UsageError
from experiments import atari_scores
from experiments.atari_scores import GameScore


def write_run(directory, score, **settings):
    directory.mkdir()
    config = {"game": "Pong", "agent": "duel-clip", "seed": 0, "gamma": 0.9} | settings
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "score.json").write_text(json.dumps({"mean": score}))


def test_paper_table_gives_the_published_summary(capsys):
    atari_scores.print_agent_table(atari_scores.read_paper_scores())
    lines = capsys.readouterr().out.replace(" ", "").splitlines()
    assert lines[3:5] == ["|double_dqn|57|117.8%|641.5%|0|37|", "|duel|57|151.4%|465.1%|46|42|"]


@pytest.mark.parametrize(("game", "expected"), [("atlantis", 296.67), ("tennis", 180.00), ("breakout", -17.56)])
def test_improvement_matches_the_papers_figure(game, expected):
    row = atari_scores.read_paper_table()[game]
    assert GameScore("duel", row["duel"], row).improvement == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("agent", "expected"), [("double_dqn", 307.3), ("duel", 373.1)])
def test_mean_with_zero_random_pinball_score_matches_the_paper(agent, expected):
    table = atari_scores.read_paper_table()
    table["videopinball"]["random"] = 0
    percentages = [GameScore(agent, row[agent], row).normalized_score for row in table.values()]
    assert np.mean(percentages) == pytest.approx(expected, abs=0.2)


def test_command_run_directories_averages_each_seed_once(run_cli, tmp_path):
    write_run(tmp_path / "0", 12.6)
    write_run(tmp_path / "1", 16.6, seed=1)
    _, stdout, _ = run_cli(tmp_path, "1", "--out", tmp_path, main=atari_scores.main)
    assert "|Pong|duel-clip|14.6|100.0%|" in stdout.replace(" ", "")  # the human scores 14.6


def test_read_run_scores_different_settings_raises(tmp_path):
    write_run(tmp_path / "0", 12.6)
    write_run(tmp_path / "1", 16.6, seed=1, gamma=0.5)
    with pytest.raises(UsageError, match="not seeds of one configuration: gamma 0.9; gamma 0.5"):
        atari_scores.read_run_scores([tmp_path])


def test_read_run_scores_other_task_raises(tmp_path):
    write_run(tmp_path / "0", 900)
    (tmp_path / "0" / "config.json").write_text('{"task": "CarRacing"}')
    with pytest.raises(UsageError, match="not a complete run"):
        atari_scores.read_run_scores([tmp_path])


def test_read_run_scores_no_finished_run_raises(tmp_path):
    with pytest.raises(UsageError, match="no finished run"):
        atari_scores.read_run_scores([tmp_path])
