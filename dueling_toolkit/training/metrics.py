"""The metrics log: metrics.csv, TensorBoard and status lines."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dueling_toolkit.checkpoints.records import METRIC_COLUMNS, MetricsRow
from dueling_toolkit.common.console import warn_on_error
from dueling_toolkit.common.csv_files import encode_csv
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.user_code import require_extra
from dueling_toolkit.training.run_directory import RunDirectory

COLUMN_WIDTHS = {"step": 9, "seconds": 6, "episodes": 6, "epsilon": 7}
RESERVED_COLUMNS = frozenset(METRIC_COLUMNS) - {"q_values", "epsilon"}


def round_metric(value: float) -> float:
    return round(value, 5) if abs(value) >= 1e-3 else float(f"{value:.3g}")


def format_metrics(row: MetricsRow) -> str:
    """Give each column a fixed width, so that successive lines align. A missing value leaves a gap."""
    cells = []
    for name, value in row.items():
        number_format = ".0f" if name in ("step", "episodes") or abs(value or 0) > 99 else ".3g"
        width = COLUMN_WIDTHS.get(name, 8)
        cells.append(" " * (len(name) + 1 + width) if value is None else f"{name} {value:<{width}{number_format}}")
    return " ".join(cells).rstrip()


class MetricsLog:
    def __init__(self, directory: RunDirectory, use_tensorboard: bool) -> None:
        if use_tensorboard:
            require_extra("tensorboard", "tensorboard", "--tensorboard")
        self.directory, self.use_tensorboard = directory, use_tensorboard
        self.rows: list[MetricsRow] = []
        self.pending_metrics: dict[str, list[float]] = defaultdict(list)  # values since the latest row
        self.summary_writer: Any = None

    @contextlib.contextmanager
    def open(self, step: int) -> Iterator[None]:
        self.write_or_warn()  # drops any rows that are newer than the checkpoint
        if self.use_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.summary_writer = SummaryWriter(str(self.directory.path), purge_step=step + 1)
        with self.summary_writer or contextlib.nullcontext():
            yield

    def record(self, name: str, value: float) -> None:
        self.pending_metrics[name].append(value)

    def record_agent_metrics(self, metrics: dict[str, Any]) -> None:
        """Move the entries of `agent.metrics` into the log. A tensor or array counts as its mean."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name.lower() in RESERVED_COLUMNS:
                raise UsageError(f"agent.metrics[{name!r}] needs a name that is not a built-in column of metrics.csv")
            if isinstance(value, torch.Tensor):
                value = value.item() if value.numel() == 1 else value.float().mean().item()
            try:
                self.record(name, value if isinstance(value, float) else float(np.mean(value)))
            except (TypeError, ValueError):
                raise UsageError(f"agent.metrics[{name!r}] must be numeric, not {value!r:.80}") from None
        metrics.clear()

    def add_row(self, values: MetricsRow) -> MetricsRow:
        """Append a row of `values` and the means of the pending metrics."""
        means = {name: float(f"{np.mean(pending):.6g}") for name, pending in self.pending_metrics.items()}
        self.pending_metrics.clear()
        row = dict.fromkeys(METRIC_COLUMNS) | {name: round_metric(value or 0) for name, value in values.items()} | means
        self.rows.append(row)
        self.write_or_warn()
        if self.summary_writer:
            with warn_on_error():
                for name, value in row.items():
                    if value is not None:
                        self.summary_writer.add_scalar(name, value, row["step"])
        return row

    def encode(self) -> bytes:
        columns = dict.fromkeys(METRIC_COLUMNS) | {name: None for row in self.rows for name in row}
        return encode_csv(self.rows, list(columns))

    def write_or_warn(self) -> None:
        with warn_on_error():  # last.pt has the rows too, and the next row rewrites the whole file
            self.directory.write("metrics.csv", self.encode(), retry_delays=())
