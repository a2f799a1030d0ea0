"""Grades as a table, as JSON lines and as a CSV file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dueling_toolkit.common.csv_files import CsvRow, save_gradebook
from dueling_toolkit.evaluation.grading import Grade
from dueling_toolkit.reporting.tables import (
    choose_score_format,
    escape_cell,
    format_interval,
    format_report,
    format_settings,
    round_score,
)
from dueling_toolkit.tasks.settings import Settings

MAX_LISTED_NAMES = 5
SCORE_WIDTHS = (6, 16)  # of the score and its interval


def format_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + remainder


def list_remarks(grade: Grade) -> list[str]:
    remarks = []
    if grade.submission.skipped_names:
        remarks.append(f"other files: {format_names(grade.submission.skipped_names)}")
    if grade.identical_names:
        remarks.append(f"identical weights to {format_names(grade.identical_names)}")
        if grade.training_seed == Settings.seed:
            remarks[-1] += f" (honest runs of one command with the default seed, {Settings.seed}, are identical too)"
    return remarks


def format_note(grade: Grade) -> str:
    outcome = format_settings(grade.report["conditions"]) if grade.report else f"error: {grade.error}"
    return "; ".join(filter(None, [outcome, *list_remarks(grade)]))


def format_grade_json(grade: Grade) -> str:
    contents: dict[str, Any] = {"checkpoint": grade.name, **(grade.report or {"error": grade.error})}
    if grade.identical_names:
        contents["identical_to"] = grade.identical_names
    if grade.submission.skipped_names:
        contents["other_files"] = grade.submission.skipped_names
    return json.dumps(contents)


def format_single_grade(grade: Grade, show_name: bool) -> str:
    """Return the full report, or nothing for an error."""
    if not (grade.report and grade.settings):
        return ""
    details = [*list_remarks(grade), *[f"checkpoint: {grade.name}"] * show_name]
    return "\n".join([format_report(grade.report, grade.settings), *map(escape_cell, details)])


class GradeTable:
    """A Markdown table whose column widths are fixed in advance, so that each row can be printed as it finishes."""

    def __init__(self, names: Sequence[str], summary_columns: Sequence[str]) -> None:
        self.summary_columns = summary_columns
        titles = [column.replace("_", " ") for column in summary_columns]
        self.header = ["checkpoint", "score", "95% interval", *titles, "note"]
        self.widths = [max(map(len, ["checkpoint", *names])), *SCORE_WIDTHS, *map(len, titles), len("note")]

    def format_cells(self, cells: Sequence[str]) -> str:
        padded = (escape_cell(cell).ljust(width) for cell, width in zip(cells, self.widths, strict=True))
        return f"| {' | '.join(padded)} |"

    def format_header(self) -> str:
        return f"{self.format_cells(self.header)}\n{self.format_cells(['-' * width for width in self.widths])}"

    def format_row(self, grade: Grade) -> str:
        report: Any = grade.report or {}
        number_format = choose_score_format([result["score"] for result in report.get("results", ())])
        score = f"{report['mean']:{number_format}}" if report else ""
        interval = format_interval(report.get("ci95"), number_format)
        counts = [f"{report[name]} of {report['episodes']}" if name in report else "" for name in self.summary_columns]
        return self.format_cells([grade.name, score, interval, *counts, format_note(grade)])


def write_gradebook(path: Path, grades: Sequence[Grade], is_complete: bool) -> None:
    rows: list[CsvRow] = []
    for grade in grades:
        rows.append({"checkpoint": grade.name, "note": format_note(grade)})
        if grade.report:
            rows[-1] |= {**grade.report, "score": round_score(grade.report["mean"])}
            rows[-1] |= zip(("ci95_low", "ci95_high"), map(round_score, grade.report["ci95"] or ()), strict=False)
    summary_columns = {name: None for grade in grades if grade.settings for name in grade.settings.summary_columns}
    columns = ("checkpoint", "score", "ci95_low", "ci95_high", "episodes", *summary_columns, "note")
    save_gradebook(path, rows, columns, is_complete)
