import signal
import sys

import pytest
from PIL import Image

import max_bias_demo
from tests.helpers import run_python, start_python


@pytest.fixture
def run_demo(run_cli):
    return lambda *arguments: run_cli("--trials", "1e3", *arguments, main=max_bias_demo.main)


def get_max_estimator_column(stdout, index):
    return [line.split()[index] for line in stdout.splitlines()[2::2]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["2,4,10"], ["2", "4", "10"]),
        (["2,4", "--K", "10"], ["2", "4", "10"]),
        (["2,10,100"], ["2", "10", "100"]),
        (["10", "100"], ["10", "100"]),
        (["1_024"], ["1024"]),
    ],
)
def test_k_flag_list_gives_a_row_per_value(run_demo, arguments, expected):
    _, stdout, _ = run_demo("--K", *arguments)
    assert get_max_estimator_column(stdout, 0) == expected


@pytest.mark.parametrize("text", ["1,024", "1,000,000", "10,100", "2,4,1,024"])
def test_k_flag_possible_thousands_separator_is_rejected(run_demo, text):
    status, _, stderr = run_demo("--K", text)
    assert status == 2
    assert f"{text!r} is ambiguous" in stderr


@pytest.mark.parametrize(("sigma", "expected"), [(2, "3.078"), (1, "1.539"), ("1e-4", "0.0001539")])
def test_table_any_sigma_has_four_significant_digits(run_demo, sigma, expected):
    _, stdout, _ = run_demo("--K", 10, "--sigma", sigma)
    assert get_max_estimator_column(stdout, -1) == [expected]


@pytest.mark.parametrize(("flag", "value"), [("--sigma", "nan"), ("--K", 0), ("--gap", -1), ("--trials", 1)])
def test_flag_out_of_range_is_rejected_by_name(run_demo, flag, value):
    status, _, stderr = run_demo(flag, value)
    assert status == 2
    assert stderr.startswith(f"error: {flag} must be from")


def test_plot_flag_writes_an_image(run_demo, tmp_path):
    run_demo("--plot", "figures/bias.png")
    with Image.open(tmp_path / "figures" / "bias.png") as image:
        assert image.width > 500


def test_plot_flag_unwritable_path_names_only_that_path(run_demo, tmp_path):
    (tmp_path / "bias.png").mkdir()
    status, _, stderr = run_demo("--plot", "bias.png")
    assert status == 2
    assert stderr.startswith("error: cannot write bias.png")
    assert ".tmp" not in stderr


def test_demo_without_plot_imports_only_numpy():
    code = (
        "import sys; startup = set(sys.modules); import max_bias_demo; max_bias_demo.main();"
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - startup} - sys.stdlib_module_names)"
    )
    imported_names = run_python("-c", code).splitlines()[-1].split()
    assert {name for name in imported_names if "cython" not in name} == {"max_bias_demo", "numpy"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("stop_process", "expected_status"),
    [(lambda process: process.send_signal(signal.SIGINT), 130), (lambda process: process.stdout.close(), 141)],
    ids=["sigint", "closed_pipe"],
)
def test_demo_interrupted_exits_without_a_traceback(stop_process, expected_status):
    with start_python("-u", "max_bias_demo.py", "--K", *[1000] * 100) as process:
        process.stdout.readline()
        stop_process(process)
        assert process.stderr.read() == ""
        assert process.wait() == expected_status
