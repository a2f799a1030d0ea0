"""--evaluate as a gradebook."""

import csv
import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from dueling_toolkit.evaluation import bare_weights, scoring
from tests.checkpoints.course_files import PlainDQN, make_dueling_network
from tests.helpers import PRETRAINED_POLICY, load_checkpoint


@pytest.fixture
def scored_policies(monkeypatch):
    """Replace each episode with a score of 100 plus its seed, and return the list of the policies that were scored."""
    policies = []

    def score_episode(scored_policy, seed):
        policies.append(scored_policy)
        return {"seed": seed, "score": 100.0 + seed, "ending": "out of time", "coverage": 0.5}

    monkeypatch.setattr(scoring, "score_episode", score_episode)
    monkeypatch.setattr(bare_weights, "select_pixel_range", lambda *_: "0 to 1")
    return policies


@pytest.fixture
def grade_submissions(run_cli, scored_policies):
    """Return a function that grades into grades.csv, and returns the status, the output and the rows by name."""

    def run_evaluation(*arguments):
        status, stdout, _ = run_cli("--evaluate", *arguments, "--episodes", 1, "--csv", "grades.csv")
        with open("grades.csv", encoding="utf-8-sig", newline="") as file:
            return status, stdout, {row["checkpoint"].replace("\\", "/"): row for row in csv.DictReader(file)}

    return run_evaluation


def save_submission(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(contents, name)


def test_evaluate_json_reports_pretrained_policy_on_requested_seed(run_cli):
    report = json.loads(run_cli("--evaluate", PRETRAINED_POLICY, "--episodes", 1, "--seed", 7, "--json")[1])
    assert (report["checkpoint"], report["results"][0]["seed"]) == (str(PRETRAINED_POLICY), 7)
    assert report["mean"] > 850


def test_evaluate_nonstandard_actions_are_reported(grade_submissions):
    [row] = grade_submissions(PRETRAINED_POLICY.with_name("fine.pt"))[2].values()
    assert row["note"] == "actions fine (20)"


def test_evaluate_invalid_files_affect_only_their_rows(run_cli, scored_policies, finished_run_directory):
    save_submission("class/course.pth", make_dueling_network().state_dict())
    save_submission("class/rows.pt", {"format": 1, "rows": 3})
    Path("class/bad.pt").touch()
    paths = f"{finished_run_directory},missing.pt"
    status, stdout, stderr = run_cli("--evaluate", "class", "--evaluate", paths, "--episodes", 1)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in stdout.splitlines()[2:-1]]
    assert [row[1] for row in rows] == ["", "100.0", "", "100.0", ""]
    expected_notes = ["is empty", "pixels 0 to 1", "neither", "frame_skip 16", "No such file"]
    assert [note for note, row in zip(expected_notes, rows, strict=True) if note not in row[-1]] == []
    assert status == 2
    assert stderr.endswith("(and 2 more)\n")


def test_evaluate_class_archive_gives_every_student_a_row(grade_submissions):
    save_submission("class/Иванов/веса", {"q": make_dueling_network(1).state_dict()})
    save_submission("class/Петрова/lab/dqn.ckpt", PlainDQN().state_dict())
    Path("class/Сидоров").mkdir()
    Path("class/Сидоров/report.pdf").write_text("report")
    with zipfile.ZipFile("class/Kim.zip", "w") as archive:
        archive.write(PRETRAINED_POLICY, "best.pt")
    rows = grade_submissions(shutil.make_archive("group", "zip", base_dir="class"))[2]
    scores = {name.partition("group.zip/class/")[2]: row["score"] for name, row in rows.items()}
    assert scores == {
        "Kim.zip/best.pt": "100.0",
        "Иванов/веса": "100.0",
        "Петрова/lab/dqn.ckpt": "100.0",
        "Сидоров": "",
    }


def test_evaluate_identical_weights_are_flagged_in_any_layout(grade_submissions):
    weights = make_dueling_network().state_dict()
    save_submission("a.pt", weights)
    save_submission("b.pt", {"model": {f"module.{name}": weight for name, weight in weights.items()}})
    save_submission("c.pt", make_dueling_network(1).state_dict())
    rows = grade_submissions("*.pt")[2].values()
    assert [re.findall(r"identical weights to (\S+)", row["note"]) for row in rows] == [["b.pt"], ["a.pt"], []]


@pytest.mark.parametrize(("seed", "is_explained"), [(0, True), (7, False)])
def test_evaluate_identical_weights_explain_the_default_seed(grade_submissions, seed, is_explained):
    checkpoint = load_checkpoint(PRETRAINED_POLICY)
    checkpoint["settings"]["seed"] = seed
    next(iter(checkpoint["driver"].values())).add_(1e-7)
    save_submission("a.pt", checkpoint)
    rows = grade_submissions("a.pt", shutil.copy("a.pt", "b.pt"))[2].values()
    assert ["default seed" in row["note"] for row in rows] == [is_explained] * 2


def test_evaluate_copy_of_pretrained_policy_is_flagged(grade_submissions):
    save_submission("a.pt", {"model": load_checkpoint(PRETRAINED_POLICY.with_name("conv.pt"))["driver"]})
    _, stdout, rows = grade_submissions("a.pt")
    assert "pretrained/conv.pt" in rows["a.pt"]["note"]
    assert "pretrained/conv.pt" in stdout


def test_evaluate_file_with_several_networks_gets_a_row_for_each(grade_submissions):
    weights = make_dueling_network().state_dict()
    diverged = {name: weight * torch.nan for name, weight in weights.items()}
    save_submission("a.pt", {"episode_0": weights, "episode_9": diverged, "best": dict(weights)})
    _, stdout, rows = grade_submissions("a.pt")
    scores = {name: row["score"] for name, row in rows.items()}
    assert scores == {"a.pt[episode_0]": "100.0", "a.pt[episode_9]": "", "a.pt[best]": "100.0"}
    assert (stdout.count("100.0"), "identical" in stdout) == (2, False)


def test_init_from_file_with_several_networks_names_them(run_cli):
    save_submission("a.pt", {f"episode_{seed}": make_dueling_network(seed).state_dict() for seed in range(2)})
    status, _, stderr = run_cli("--init-from", "a.pt")
    assert (status, stderr.count("\n")) == (2, 1)
    assert "'episode_0', 'episode_1'" in stderr


def test_evaluate_identical_files_are_scored_once(grade_submissions, scored_policies):
    rows = grade_submissions(shutil.copy(PRETRAINED_POLICY, "a.pt"), shutil.copy(PRETRAINED_POLICY, "b.pt"))[2]
    assert ([row["score"] for row in rows.values()], len(scored_policies)) == (["100.0", "100.0"], 1)


def test_evaluate_csv_is_safe_for_spreadsheets(grade_submissions):
    grade_submissions(shutil.copy(PRETRAINED_POLICY, "=Иванов.pt"))
    header, row = Path("grades.csv").read_text(encoding="utf-8").splitlines()
    assert header.startswith("\ufeffcheckpoint,score,")
    assert row.startswith("'=Иванов.pt,100.0,")


def test_evaluate_csv_in_graded_directory_gets_no_row(grade_submissions):
    shutil.copy(PRETRAINED_POLICY, "a.pt")
    for seed in range(3):
        assert list(grade_submissions(".", "--seed", seed)[2]) == ["a.pt"]
    assert sorted(path.name for path in Path().glob("*.csv")) == ["grades.csv", "grades.old-1.csv", "grades.old-2.csv"]


@pytest.mark.parametrize("paths", [["typo.zip"], ["a.pt", "typo.pt"], ["a.pt", "interrupted.pt"]])
def test_evaluate_incomplete_second_grading_leaves_gradebook_unchanged(grade_submissions, monkeypatch, paths):
    expected_rows = grade_submissions(shutil.copy(PRETRAINED_POLICY, "a.pt"), "--seed", 5)[2]
    save_submission("interrupted.pt", make_dueling_network().state_dict())
    monkeypatch.setattr(bare_weights, "select_pixel_range", Mock(side_effect=KeyboardInterrupt))
    status, _, rows = grade_submissions(*paths)
    assert (status != 0, rows) == (True, expected_rows)
    new_files = [path.read_text(encoding="utf-8") for path in Path().glob("grades.new-*.csv")]
    assert [paths[-1] in text for text in new_files] == [True] * ("a.pt" in paths)


def test_evaluate_csv_of_other_data_is_left_unchanged(run_cli, scored_policies):
    Path("roster.csv").write_bytes(b"student,email\n")
    _, _, stderr = run_cli("--evaluate", PRETRAINED_POLICY, "--episodes", 1, "--csv", "roster.csv")
    assert Path("roster.csv").read_bytes() == b"student,email\n"
    assert "roster.new-1.csv" in stderr


def test_evaluate_unwritable_csv_loses_no_score(run_cli, scored_policies, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("file").touch()
    status, stdout, stderr = run_cli("--evaluate", PRETRAINED_POLICY, "--episodes", 1, "--csv", "file/grades.csv")
    assert (status, "score 100.0" in stdout, "grades.new-1.csv" in stderr) == (2, True, True)
    assert "100.0" in Path("grades.new-1.csv").read_text(encoding="utf-8")


def test_evaluate_prints_each_row_before_scoring_the_next(grade_submissions, monkeypatch, capsys):
    outputs = []
    monkeypatch.setattr(bare_weights, "select_pixel_range", lambda *_: outputs.append(capsys.readouterr().out))
    for seed in range(2):
        save_submission(f"{seed}.pt", make_dueling_network(seed).state_dict())
    grade_submissions(".")
    assert re.search(r"0.pt +\| 100.0", outputs[1])


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_scores"),
    [(KeyboardInterrupt, 130, ["100.0", "", ""]), (RuntimeError, 2, ["100.0", "", "100.0"])],
)
def test_evaluate_failure_during_scoring_keeps_finished_rows(
    grade_submissions, scored_policies, monkeypatch, error, expected_status, expected_scores
):
    score_episode = scoring.score_episode

    def fail_on_second_policy(*arguments):
        result = score_episode(*arguments)
        if len(scored_policies) == 2:
            raise error
        return result

    monkeypatch.setattr(scoring, "score_episode", fail_on_second_policy)
    for seed in range(3):
        save_submission(f"{seed}.pt", make_dueling_network(seed).state_dict())
    status, stdout, rows = grade_submissions(".")
    assert (status, [row["score"] for row in rows.values()]) == (expected_status, expected_scores)
    assert stdout.count("100.0") == expected_scores.count("100.0")
