import io
import os
import unicodedata
import zipfile
from pathlib import Path

import pytest
import torch

from dueling_toolkit.evaluation import archives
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
def find_submissions(tmp_path):
    """Return a function from the bytes of a class's archive to its submissions, by name."""

    def find_in_archive(data, entry=""):
        (tmp_path / "class.zip").write_bytes(data)
        (tmp_path / "extracted").mkdir()
        found = SubmissionFinder(tmp_path / "extracted", entry=entry).find(tmp_path / "class.zip", "")
        return {Path(submission.name).as_posix(): submission for submission in found}

    return find_in_archive


@pytest.fixture
def find_errors(find_submissions):
    return lambda *arguments: {name: submission.error for name, submission in find_submissions(*arguments).items()}


def make_class_zip(names):
    return make_zip({name: CHECKPOINT if name.endswith(".pt") else "text" for name in names})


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
    files = {"a.zip": make_zip({"lab/w.pt": CHECKPOINT, "train.py": ""}), "b.pt": CHECKPOINT}
    assert list(find_errors(make_zip(files))) == ["a.zip/lab/w.pt", "b.pt"]


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize("encoding", ["cp866", "utf-8"])
def test_finder_name_without_utf8_flag_is_decoded(find_errors, encoding, separator):
    name = f"Иванов{separator}w.pt".encode(encoding)
    placeholder = "X" * len(name)
    data = make_zip({placeholder: CHECKPOINT}).replace(placeholder.encode(), name)
    assert list(find_errors(data)) == ["Иванов/w.pt"]


def test_finder_archive_above_size_limit_states_limit(find_errors, monkeypatch):
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 100)
    [error] = find_errors(make_zip({"a.pt": CHECKPOINT})).values()
    assert "over the limit of 1e-07 GB" in error


@pytest.mark.parametrize("prefix", ["", "class/", "2026/autumn/"])
@pytest.mark.parametrize(
    "names",
    [
        ["g1/a.pt", "g1/b.rar", "g1/c.7z", "g1/d.pdf", "g2/e.pt", "g2/f.tar.gz", "g2/g.ipynb", "g2/h.py"],
        ["g1/a/w.pt", "g1/b/hw.rar", "g1/c/hw.ipynb", "g2/d.pt", "g2/e.ipynb", "g3/f.ipynb", "g3/g.ipynb"],
        ["best.pt", "b.rar", "c.ipynb", "d.pdf"],
        ["ivan.7z", "ivan.pdf/w.pt", "ivan.petrov/w.pt", "petr.docx", "petr.ivanov/w.pt"],
    ],
)
def test_finder_every_student_at_any_depth_gets_a_row(find_errors, prefix, names):
    names = [prefix + name for name in names]
    errors = find_errors(make_class_zip([*names, *(name.replace("best", "last") for name in names)]))
    assert sorted(errors) == sorted(names)
    assert [name for name in names if not errors[name]] == [name for name in names if name.endswith(".pt")]


@pytest.mark.parametrize("suffix", [".rar", ".7z", ".tar.gz", ".ipynb"])
def test_finder_unsupported_format_is_named(find_errors, suffix):
    assert find_errors(make_class_zip([f"a/hw{suffix}", "b/w.pt"]))[f"a/hw{suffix}"].startswith(f"{suffix} ")


def test_finder_groups_of_directories_give_a_row_per_directory(find_errors):
    names = ["g1/a/w.pt", "g1/b/report.pdf", "g2/c/report.pdf", "g2/d/report.pdf", "g2/d/train.py"]
    assert list(find_errors(make_class_zip(names))) == ["g1/a/w.pt", "g1/b", "g2/c", "g2/d"]


def test_finder_loose_file_above_a_group_hides_none_of_its_students(find_errors):
    names = ["readme.txt", "class/notes.txt", "class/g1/a/w.pt", "class/g1/b/report.pdf"]
    assert list(find_errors(make_class_zip(names))) == [
        "class/g1/a/w.pt",
        "class/g1/b",
        "class/notes.txt",
        "readme.txt",
    ]


def test_finder_files_without_a_row_are_listed_unless_named_as_the_checkpoint(find_submissions):
    found = find_submissions(make_class_zip(["a/w.pt", "a/plots/1.png", "a/train.py", "b.pt", "b.ipynb"]))
    assert {name: row.skipped_names for name, row in found.items()} == {"a/w.pt": ("plots", "train.py"), "b.pt": ()}


@pytest.mark.parametrize("name", ["я" * 200 + ".pt", "я" * 200 + "/w.pt", 'a?"/w.pt', "NUL.pt", "a./w.pt", "b.pt/w.pt"])
def test_finder_name_that_a_file_system_rejects_is_graded(find_submissions, name):
    found = find_submissions(make_class_zip(["b.pt", name, "c.pt"]))
    assert {name: row.path.read_bytes() for name, row in found.items()} == dict.fromkeys(
        ["b.pt", name, "c.pt"], CHECKPOINT
    )


def test_finder_name_outside_the_locale_is_graded(find_submissions, monkeypatch):
    monkeypatch.setattr(os, "fsencode", lambda name: name.encode("latin-1"))
    found = find_submissions(make_class_zip(["Иванов/w.pt", "Петров/w.pt"]))
    assert list(found) == ["Иванов/w.pt", "Петров/w.pt"]
    assert all(row.path.parent.name.isascii() and not row.error for row in found.values())


@pytest.mark.parametrize(
    ("attribute", "value", "expected_message"),
    [("compress_type", 9, "Deflate64"), ("flag_bits", 1, "encrypted"), ("CRC", 1, "corrupt")],
)
def test_finder_unreadable_member_affects_only_its_row(find_errors, attribute, value, expected_message):
    buffer = io.BytesIO(make_class_zip(["a.pt", "c.pt"]))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("b.pt", CHECKPOINT)
        setattr(archive.getinfo("b.pt"), attribute, value)
    errors = find_errors(buffer.getvalue())
    assert (errors["a.pt"], errors["c.pt"]) == ("", "")
    assert expected_message in errors["b.pt"]


def test_finder_entry_selects_each_students_file(find_submissions):
    names = ["a/agent.py", "a/w.pt", "a/hw.ipynb", "b/src/Agent.py", "b/train.py", "c/other.py", "d.pt", "e.rar"]
    found = find_submissions(make_class_zip(names), "agent.py")
    assert list(found) == ["a/agent.py", "b/src/Agent.py", "c", "d.pt", "e.rar"]
    assert [name for name, row in found.items() if row.is_program and not row.error] == ["a/agent.py", "b/src/Agent.py"]
    assert "holds no agent.py" in found["c"].error


def test_finder_without_entry_marks_nothing_in_an_archive_as_a_program(find_submissions):
    found = find_submissions(make_zip({"a.py": "", "b.py": CHECKPOINT, "c/agent.py": ""}))
    assert [row.is_program for row in found.values()] == [False] * 3


def test_group_with_one_submission_gives_its_other_students_rows(tmp_path):
    for name in ("group/ivy/model.pt", "group/jack/report.pdf", "group/kate.pdf", "other/lee.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    rows = SubmissionFinder(tmp_path).find(tmp_path, "")
    assert [Path(row.name).parts[1] for row in rows] == ["ivy", "jack", "kate.pdf", "lee.pt"]
