import dataclasses
import sys
import types
from pathlib import Path

import cloudpickle
import pytest

from dueling_carracing import Agent
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.user_code import capture_script, import_class


@pytest.fixture(autouse=True)
def write_user_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("homework.py").write_text("from dueling_carracing import Agent\nclass Soft(Agent): ...\nclass Other: ...\n")
    yield
    sys.modules.pop("homework", None)


@pytest.mark.parametrize("reference", ["homework.py:Soft", "./homework.py:Soft", "homework:Soft"])
def test_import_class_file_or_module_returns_class(reference):
    assert import_class(reference, Agent, "--agent-class").__name__ == "Soft"


def test_import_class_same_file_twice_returns_same_class():
    assert import_class("homework.py:Soft", Agent, "") is import_class("./homework.py:Soft", Agent, "")


@pytest.mark.parametrize(
    ("reference", "expected_message"),
    [
        ("homework.py", "FILE.py:Class"),
        ("./homework:Soft", "FILE.py:Class"),
        ("missing.py:Soft", "missing.py does not exist"),
        ("missing:Soft", "No module named 'missing'"),
        ("homework.py:Hard", "defines no Hard"),
        ("homework.py:Other", "must subclass dueling_carracing.Agent"),
    ],
)
def test_import_class_invalid_reference_names_cause(reference, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        import_class(reference, Agent, "--agent-class")


def test_capture_script_after_edit_returns_running_source(tmp_path, monkeypatch):
    script, path = types.ModuleType("my_copy"), tmp_path / "my_copy.py"
    script.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "dueling_carracing", script)
    path.write_text("original")
    capture_script()
    path.write_text("edited")
    assert capture_script().text == b"original"


def test_pickled_dataclass_field_keeps_missing_sentinel():
    assert cloudpickle.loads(cloudpickle.dumps(dataclasses.field(default=1))).default_factory is dataclasses.MISSING
