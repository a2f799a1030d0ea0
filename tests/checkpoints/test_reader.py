import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from dueling_toolkit.checkpoints import reader
from dueling_toolkit.common.errors import UsageError
from tests.checkpoints.course_files import make_dueling_network
from tests.helpers import PRETRAINED_POLICY, ROOT, load_checkpoint

RELEASED_POLICY = ROOT / "tests" / "released" / "driver.pt"
DATA, SAVED = RELEASED_POLICY.read_bytes(), load_checkpoint(RELEASED_POLICY)
MIDDLE = len(DATA) // 2


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def save_to_bytes(contents, **options):
    buffer = io.BytesIO()
    torch.save(contents, buffer, **options)
    return buffer.getvalue()


def change_settings(**values):
    return save_to_bytes(SAVED | {"settings": SAVED["settings"] | values})


INVALID_FILES = {
    "is empty": lambda: b"",
    "truncated": lambda: DATA[:MIDDLE],
    "fails its checksum": lambda: DATA[:MIDDLE] + bytes([DATA[MIDDLE] ^ 1]) + DATA[MIDDLE + 1 :],
    "not written by torch.save": lambda: b"step,seconds\n",
    "no tensors": lambda: save_to_bytes({"format": 1, "rows": 3}),
    "weight (3,)": lambda: save_to_bytes({"weight": torch.zeros(3)}),
    "could run code and were skipped": lambda: save_to_bytes(SAVED | {"step": MaliciousPickle()}),
    "plain pickle": lambda: pickle.dumps(MaliciousPickle()),
    "holds no tensors": lambda: save_to_bytes([MaliciousPickle()], _use_new_zipfile_serialization=False),
    "legacy format": lambda: save_to_bytes(make_dueling_network(), _use_new_zipfile_serialization=False)[:MIDDLE],
    "format 99": lambda: save_to_bytes(SAVED | {"format": 99}),
    "NaN": lambda: save_to_bytes(
        SAVED | {"driver": {name: weight * np.nan for name, weight in SAVED["driver"].items()}}
    ),
    "dense tensors": lambda: save_to_bytes(SAVED | {"driver": {"weight": torch.eye(2).to_sparse()}}),
    "architecture mismatch at 'feature_extractor.": lambda: change_settings(glance=False),
    "'tau'": lambda: change_settings(tau=0.1),
    "from 0 to 1": lambda: change_settings(controls=[[0, 9, 0]]),
    "checkpoint has Tanh": lambda: save_to_bytes(
        (saved := load_checkpoint(PRETRAINED_POLICY)) | {"layers": dict.fromkeys(saved["layers"], "Tanh")}
    ),
    "trained on 'Maze'": lambda: save_to_bytes(SAVED | {"task": "Maze"}),
}


@pytest.mark.parametrize("expected_message", INVALID_FILES)
def test_evaluate_invalid_checkpoint_names_cause_in_one_line(run_cli, expected_message):
    Path("invalid.pt").write_bytes(INVALID_FILES[expected_message]())
    status, _, stderr = run_cli("--evaluate", "invalid.pt", "--workers", 0)
    assert expected_message in stderr
    assert (status, stderr.count("\n"), stderr.count("invalid.pt")) == (2, 1, 1)
    assert ("corrupt" in stderr) == (expected_message in ("truncated", "fails its checksum", "legacy format"))
    assert not Path("executed").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_read_checkpoint_weights_beside_malicious_pickle_runs_no_code(tmp_path, monkeypatch, protocol):
    monkeypatch.chdir(tmp_path)
    contents = {"hook": MaliciousPickle(), "model": make_dueling_network().state_dict()}
    torch.save(contents, "model.pt", pickle_protocol=protocol)
    assert reader.read_checkpoint("model.pt")["imported_from"] == "model"
    assert not Path("executed").exists()


def test_read_checkpoint_above_memory_limit_names_memory(monkeypatch):
    monkeypatch.setattr(reader, "get_memory_limit_bytes", lambda: 1000)
    with pytest.raises(UsageError, match=f"{len(DATA):,} bytes do not fit in the available memory"):
        reader.read_checkpoint(RELEASED_POLICY)
