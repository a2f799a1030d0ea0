import tempfile

import pytest

from dueling_toolkit.common.csv_files import encode_csv, read_csv, save_gradebook, write_csv
from dueling_toolkit.common.errors import UsageError


@pytest.mark.parametrize(
    "data",
    [
        b'agent,score,td_loss\n"Double, max",-1.5,\n',
        b'\xef\xbb\xbfagent,score,td_loss\r\n"Double, max",-1.5,\r\n,,\r\n\r\n',
        b"agent;score;td_loss\r\nDouble, max;-1,5;\r\n;;\r\n",
        b"sep=;\nagent;score;td_loss\nDouble, max;-1,50E+00\n",
        b"Score\tTD Loss\tAGENT\r-1.5\t\tDouble, max\r",
    ],
)
def test_read_csv_spreadsheet_dialects_give_same_rows(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    rows = read_csv(tmp_path / "a.csv", ("score", "td_loss"), ("agent",))
    assert rows == [{"agent": "Double, max", "score": -1.5, "td_loss": None}]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        ("agent,score\nDQN,1\n".encode("utf-16"), "not UTF-8"),
        ("agent,score\nДКН,1\n".encode("cp1251"), "not UTF-8"),
        (b"agent,points\nDQN,1\n", "column 'score'"),
        (b"agent,score,Score\nDQN,1,2\n", "column 'score' exactly once"),
        (b'agent,score\nDQN,"1,234"\n', "'1,234' in the column 'score'"),
        (b"agent,score\nDQN,1,5\n", "more cells"),
        (b"agent;score\nDQN;1.234\nDouble;0,5\n", "'1.234' in the column 'score'"),
        (b"", "column 'score'"),
    ],
)
def test_read_csv_ambiguous_file_names_cause(tmp_path, data, expected_message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(UsageError, match=f"a.csv: .*{expected_message}"):
        read_csv(tmp_path / "a.csv", ("score",), ("agent",))


@pytest.mark.parametrize("name", ["=1+1", "+1", "-a", "@SUM(A1)", " =1"])
def test_encode_csv_formula_escapes_text_but_not_numbers(name):
    assert encode_csv([{"name": name, "score": -1.5}], ("name", "score")) == f"name,score\n'{name},-1.5\n".encode()


def test_read_csv_restores_text_that_write_csv_escaped(tmp_path):
    rows = [{"name": "--preset conv"}, {"name": "=1+1"}, {"name": "'quoted'"}]
    write_csv(tmp_path / "a.csv", rows, ["name"])
    assert read_csv(tmp_path / "a.csv", text_columns=["name"]) == rows


def read_names(directory):
    return {path.name: read_csv(path, text_columns=["name"])[0]["name"] for path in directory.iterdir()}


def test_save_gradebook_repeated_grading_keeps_every_earlier_version(tmp_path, capsys):
    for name in ("first", "second", "third", "third"):
        save_gradebook(tmp_path / "a.csv", [{"name": name}], ["name"])
    assert read_names(tmp_path) == {"a.csv": "third", "a.old-1.csv": "first", "a.old-2.csv": "second"}
    assert "a.old-2.csv" in capsys.readouterr().err


@pytest.mark.parametrize(("columns", "is_complete"), [(["name"], False), (["name", "score"], True)])
def test_save_gradebook_incomplete_or_other_columns_leaves_file_unchanged(tmp_path, capsys, columns, is_complete):
    save_gradebook(tmp_path / "a.csv", [{"name": "first"}], ["name"])
    save_gradebook(tmp_path / "a.csv", [{"name": "second"}], columns, is_complete)
    assert read_names(tmp_path) == {"a.csv": "first", "a.new-1.csv": "second"}
    assert "a.new-1.csv" in capsys.readouterr().err


def test_save_gradebook_unwritable_directory_saves_rows_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write .*the rows are in .*a.new-1.csv"):
        save_gradebook(tmp_path / "file" / "a.csv", [{"name": "first"}], ["name"])
    assert read_names(tmp_path / "temporary") == {"a.new-1.csv": "first"}
