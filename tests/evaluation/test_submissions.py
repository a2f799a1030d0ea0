import io
import unicodedata
import zipfile
from pathlib import Path

import pytest
import torch

from dueling_toolkit.evaluation import submissions
from dueling_toolkit.evaluation.submissions import SubmissionFinder


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_checkpoint():
    buffer = io.BytesIO()
    torch.save([1], buffer)
    return buffer.getvalue()


CHECKPOINT = make_checkpoint()


@pytest.fixture
def find_errors(tmp_path):
    """Return a function from the bytes of a class's archive to each row's error, by name."""

    def find_in_archive(data):
        (tmp_path / "class.zip").write_bytes(data)
        (tmp_path / "extracted").mkdir()
        found = SubmissionFinder(tmp_path / "extracted").find(tmp_path / "class.zip", "")
        return {Path(submission.name).as_posix(): submission.error for submission in found}

    return find_in_archive


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.pkl", "b.ckpt", "c.pth.tar", "d", "e.txt"], ["a.pkl", "b.ckpt", "c.pth.tar", "d", "e.txt"]),
        (["a/best.pt", "a/last.pt", "b/last.pt"], ["a/best.pt", "b/last.pt"]),
        (["class/a/w.pt", "class/b/w.pt", "__MACOSX/class/._a"], ["class/a/w.pt", "class/b/w.pt"]),
        (["a\\", "a\\w.pt", "b\\w.pt"], ["a/w.pt", "b/w.pt"]),
        (["../../a.pt", "/b.pt"], ["a.pt", "b.pt"]),
        ([unicodedata.normalize("NFD", "Андрей.pt")], ["Андрей.pt"]),
    ],
)
def test_finder_checkpoints_get_one_row_each(find_errors, names, expected):
    assert find_errors(make_zip(dict.fromkeys(names, CHECKPOINT))) == dict.fromkeys(expected, "")


def test_finder_student_without_checkpoint_gets_resubmit_row(find_errors):
    errors = find_errors(make_zip({"a/w.pt": CHECKPOINT, "b/report.pdf": "text", "c/": "", "d.zip": make_zip({})}))
    assert [name for name, error in errors.items() if "no checkpoint; resubmit" in error] == ["b", "c", "d.zip"]


def test_finder_other_files_of_student_get_no_rows(find_errors):
    files = {"a/train.py": "", "a/docs/report.pdf": "", "a/runs/w.pt": CHECKPOINT, "b/w.pt": CHECKPOINT}
    files |= {"b/report.docx": make_zip({"a.xml": ""}), "b/returns.npz": make_zip({"a.npy": ""})}
    assert list(find_errors(make_zip(files))) == ["a/runs/w.pt", "b/w.pt"]


def test_finder_run_without_best_checkpoint_gets_one_row(find_errors):
    files = {"last.pt": CHECKPOINT, "config.json": "{}", "events.out.tfevents.1": "events"}
    assert list(find_errors(make_zip(files))) == ["last.pt"]


def test_finder_nested_archives_are_searched(find_errors):
    files = {"a.zip": make_zip({"lab/w.pt": CHECKPOINT, "notes.txt": ""}), "b.pt": CHECKPOINT}
    assert list(find_errors(make_zip(files))) == ["a.zip/lab/w.pt", "b.pt"]


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize("encoding", ["cp866", "utf-8"])
def test_finder_name_without_utf8_flag_is_decoded(find_errors, encoding, separator):
    name = f"Иванов{separator}w.pt".encode(encoding)
    placeholder = "X" * len(name)
    data = make_zip({placeholder: CHECKPOINT}).replace(placeholder.encode(), name)
    assert list(find_errors(data)) == ["Иванов/w.pt"]


def test_finder_archive_above_size_limit_states_limit(find_errors, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_EXTRACTED_BYTES", 100)
    [error] = find_errors(make_zip({"a.pt": CHECKPOINT})).values()
    assert "over the limit of 1e-07 GB" in error
