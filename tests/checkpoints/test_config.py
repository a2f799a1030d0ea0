import json

import pytest

from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.common.errors import UsageError


def test_read_config_named_file_ignores_adjacent_config(tmp_path):
    (tmp_path / "config.json").write_text('{"gamma": 0.1}')
    (tmp_path / "config.json.txt").write_text('{"gamma": 0.2}', encoding="utf-8-sig")
    assert read_config(tmp_path / "config.json.txt")["settings"] == {"gamma": 0.2}


@pytest.mark.parametrize(("recorded", "expected"), [(64, 1), (128, 128)])
def test_read_config_inactive_setting_returns_requested_value_unless_edited(tmp_path, recorded, expected):
    inactive = {"target_network_frequency": {"requested": 1, "effective": 64, "reason": ""}}
    (tmp_path / "config.json").write_text(json.dumps({"target_network_frequency": recorded, "inactive": inactive}))
    assert read_config(tmp_path)["settings"] == {"target_network_frequency": expected}


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b'{"gamma": 0.1, "gamma": 0.2}', "'gamma' has two values"),
        (b'{"gamma": 0,1}', "line 1"),
        (b"[1]", "JSON object"),
        (b'{"inactive": 1}', "malformed"),
        (b'{"format": 99}', "format 99"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_config_invalid_file_names_cause(tmp_path, data, expected_message):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(UsageError, match=f"config.json: .*{expected_message}"):
        read_config(tmp_path)
