import math

import pytest

from dueling_toolkit.common.errors import UsageError
from experiments.common import group_rows, read_rows, write_rows


def test_write_rows_floats_stay_numbers_with_seven_digits(tmp_path):
    write_rows(tmp_path / "rows.csv", [{"bias": -1 / 3, "step": 123_456_789.0, "iterations": math.inf}])
    assert (tmp_path / "rows.csv").read_text() == "bias,step,iterations\n-0.3333333,123456789,inf\n"


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [("seed,score\n", "has no rows"), ("seed,score\n0,\n", "missing in the column 'score'")],
)
def test_read_rows_incomplete_table_raises(tmp_path, contents, expected_message):
    (tmp_path / "rows.csv").write_text(contents)
    with pytest.raises(UsageError, match=expected_message):
        read_rows(tmp_path / "rows.csv", ("seed", "score"))


def test_group_rows_several_columns_gives_sorted_tuple_keys():
    rows = [{"game": "b", "seed": 0}, {"game": "a", "seed": 1}, {"game": "b", "seed": 0}]
    assert list(group_rows(rows, "game", "seed").items()) == [(("a", 1), [rows[1]]), (("b", 0), [rows[0], rows[2]])]
