"""Learning curves of runs (--plot)."""

import contextlib
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dueling_toolkit.agents.provenance import hash_code
from dueling_toolkit.checkpoints.config import get_effective_values, read_config
from dueling_toolkit.checkpoints.reader import is_torch_file
from dueling_toolkit.checkpoints.records import METRIC_COLUMNS
from dueling_toolkit.common.console import print_warning
from dueling_toolkit.common.csv_files import CsvRow, normalize_column_name, read_csv
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.reporting.figures import escape_label, get_line_styles, make_figure, plot_band, save_figure
from dueling_toolkit.reporting.tables import format_settings
from dueling_toolkit.tasks.precedence import MACHINE_SETTINGS
from dueling_toolkit.tasks.registry import find_settings_class
from dueling_toolkit.tasks.settings import Settings

IGNORED_IN_LABELS = ("seed", "log_every", "eval_freq", "final_episodes", *MACHINE_SETTINGS)
FIGURE_WIDTH = 13
SCORE_COLUMNS = {"validation_score", "episodic_return"}


class Panel(NamedTuple):
    title: str
    y_label: str
    line_styles: dict[str, str]  # by column
    scale: str = "linear"


DEFAULT_PANELS = (
    Panel(
        "validation score (solid), training return (dotted)",
        "score per episode",
        {"validation_score": "-", "episodic_return": ":"},
    ),
    Panel(
        "predicted Q (solid), actual return (dashed)",
        "discounted training reward",
        {"predicted_q": "-", "actual_return": "--"},
    ),
    Panel("loss", "TD loss per transition", {"td_loss": "-"}, "log"),
)


def find_metrics_file(path: str | Path) -> Path:
    """Return the named file, or the metrics.csv of the run that a directory, checkpoint or config.json belongs to."""
    path = Path(path).expanduser()
    if path.is_dir():
        return path / "metrics.csv"
    return path.with_name("metrics.csv") if path.name == "config.json" or is_torch_file(path) else path


def read_metrics(path: Path, extra_columns: Sequence[str] = ()) -> list[CsvRow]:
    """Read a metrics file whose header has any letter case. Only the "step" column is required."""
    header = {normalize_column_name(name) for row in read_csv(path, ["step"])[:1] for name in row}
    rows = read_csv(path, [name for name in (*METRIC_COLUMNS, *extra_columns) if normalize_column_name(name) in header])
    if any(row["step"] is None for row in rows):
        raise UsageError(f"{path}: a row has no step")
    return rows


def read_run_description(directory: Path) -> dict[str, Any]:
    if not (directory / "config.json").exists():
        return {}
    config = read_config(directory)
    class_names = {key: config.get(key) for key in ("task", "settings_class", "agent_class") if key in config}
    code = {"code": hash_code(config["code"])} if "code" in config else {}
    return get_effective_values(config["settings"], config["inactive"]) | class_names | code


def find_reward_threshold(directory: Path) -> float | None:
    """Return the score at which the run's task counts as solved, if its Gymnasium spec is available and has one."""
    with contextlib.suppress(UsageError, ImportError):
        config = read_config(directory)
        task_header: Any = {"task": config["task"]}  # a user's subclass is not importable, and its task's class is
        task_class = find_settings_class(task_header, Settings)
        values = {name: value for name, value in config["settings"].items() if hasattr(task_class, name)}
        with task_class.from_dict(values).make_env("score") as env:
            return env.unwrapped.spec.reward_threshold if env.unwrapped.spec else None
    return None


def mark_threshold(axes: Any, threshold: float | None) -> None:
    if threshold is not None:
        line = axes.axhline(threshold, color="0.3", linestyle="-.", linewidth=1)
        axes.legend([line], [f"reward threshold, {threshold:g}"], loc="best")


def find_differing_names(descriptions: Collection[dict[str, Any]]) -> list[str]:
    """Return the settings that have more than one value among the runs that have them."""
    values_by_name: dict[str, set[str]] = {}
    for values in descriptions:
        for name, value in values.items():
            values_by_name.setdefault(name, set()).add(str(value))
    names = [name for name, texts in values_by_name.items() if name not in IGNORED_IN_LABELS and len(texts) > 1]
    tables = {(str(values.get("actions")), str(values["controls"])) for values in descriptions if "controls" in values}
    if "controls" in names and len(tables) == len({actions for actions, _ in tables}):
        names.remove("controls")  # "actions" already identifies each table
    identities = {str([values.get(name) for name in names if name != "code"]) for values in descriptions}
    if "code" in names and len(identities) == len(
        {str([values.get(name) for name in names]) for values in descriptions}
    ):
        names.remove("code")  # the other settings already separate the versions
    return names


def group_runs(metrics_paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Label runs by the effective settings in which they differ. Runs that differ only in seed share a label."""
    descriptions = {path: read_run_description(path.parent) for path in metrics_paths}
    differing_names = find_differing_names(descriptions.values())
    labels = {
        path: format_settings({name: values[name] for name in differing_names if name in values})
        for path, values in descriptions.items()
    }
    groups: dict[str, list[Path]] = {}
    for path, label in labels.items():
        same_config_runs = [other for other in labels if labels[other] == label and descriptions[other]]
        run_name = path.parent if path.name == "metrics.csv" else path
        if not descriptions[path]:  # without config.json, its settings are unknown
            label = str(run_name)
        elif len({descriptions[other].get("seed") for other in same_config_runs}) < len(same_config_runs):
            label = f"{label} {run_name}".strip()  # a repeated seed means that the code differs
        if not label:
            label = run_name.resolve().name if len(same_config_runs) == 1 else "all"
        groups.setdefault(label, []).append(path)
    return groups


def read_logs(runs: Sequence[str | Path], columns: Sequence[str]) -> dict[Path, list[CsvRow]]:
    logs = {path: read_metrics(path, columns) for path in dict.fromkeys(map(find_metrics_file, runs))}
    empty_paths = [path for path, rows in logs.items() if not rows]
    if len(empty_paths) == len(logs):
        raise UsageError(f"{', '.join(map(str, empty_paths))}: there are no rows yet")
    for path in empty_paths:
        print_warning(f"skipping {path}, which has no rows yet")
        del logs[path]
    available = dict.fromkeys(name for rows in logs.values() for name in rows[0])
    if missing := [column for column in columns if column not in available]:
        raise UsageError(f"no run has the column {missing[0]!r}; the columns are {', '.join(available)}")
    return logs


def make_curves_figure(runs: Sequence[str | Path], columns: Sequence[str] = ()) -> Any:
    columns = [
        normalize_column_name(name) if normalize_column_name(name) in METRIC_COLUMNS else name for name in columns
    ]
    logs = read_logs(runs, columns)
    groups = group_runs(list(logs))
    panels = [Panel("", escape_label(column, 40), {column: "-"}) for column in columns] or DEFAULT_PANELS
    labels = [name if len(paths) == 1 else f"{name} ({len(paths)} seeds)" for name, paths in groups.items()]
    labels = [escape_label(label, 130) for label in labels]
    legend_columns = max(min(150 // (max(map(len, labels)) + 8), len(labels), 4), 1)
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns)
    row_count = math.ceil(len(panels) / 3)
    height = 4.2 * row_count + 0.21 * legend_lines
    figure, grid = make_figure(row_count, min(len(panels), 3), FIGURE_WIDTH, height, squeeze=False)
    for label, paths, style in zip(labels, groups.values(), get_line_styles(len(groups)), strict=True):
        grid[0, 0].plot([], label=label, **style | {"markevery": None})
        for axes, panel in zip(grid.flat, panels, strict=False):
            for column, line_style in panel.line_styles.items():
                plot_band(axes, [logs[path] for path in paths], column, linestyle=line_style, **style)
    thresholds = {find_reward_threshold(paths[0].parent) for paths in groups.values()}
    for axes, panel in zip(grid.flat, panels, strict=False):
        axes.set(title=panel.title, xlabel="environment steps", ylabel=panel.y_label, yscale=panel.scale)
        if len(thresholds) == 1 and SCORE_COLUMNS & panel.line_styles.keys():
            mark_threshold(axes, *thresholds)
    for axes in grid.flat[len(panels) :]:
        axes.set_axis_off()
    figure.legend(loc="outside lower center", ncols=legend_columns)
    return figure


def plot_runs(runs: Sequence[str | Path], path: str | Path, columns: Sequence[str] = ()) -> None:
    """Plot the score, the value bias and the loss, or else `columns`. Seeds of one configuration form a band."""
    save_figure(make_curves_figure(runs, columns), Path(path).expanduser())
