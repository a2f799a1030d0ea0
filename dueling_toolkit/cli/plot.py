"""The command --plot."""

from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.cli.parsing import expand_paths
from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.reporting.curves import plot_runs
from dueling_toolkit.reporting.figures import FIGURE_SUFFIXES


def run_plot(arguments: Arguments) -> None:
    if arguments.plot[-1].lower().endswith(FIGURE_SUFFIXES):
        raise UsageError(f"--plot takes runs; to write {arguments.plot[-1]}, put --figure before it")
    runs = [run for path in expand_paths(arguments.plot) for run in sorted(path.rglob("metrics.csv")) or [path]]
    plot_runs(runs, arguments.figure, arguments.columns)
    print_status(f"figure: {arguments.figure}")
