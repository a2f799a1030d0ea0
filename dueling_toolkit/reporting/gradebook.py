"""Grades as a table, as JSON lines and as a CSV file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dueling_toolkit.common.csv_files import CsvRow, write_csv
from dueling_toolkit.evaluation.grading import Grade
from dueling_toolkit.reporting.tables import choose_score_format, format_interval, format_settings, print_table

MAX_LISTED_NAMES = 5


def format_note(grade: Grade) -> str:
    notes = [format_settings(grade.report["conditions"]) if grade.report else f"error: {grade.error}"]
    if names := grade.identical_names:
        remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
        notes.append(f"identical weights to {', '.join(names[:MAX_LISTED_NAMES])}{remainder}")
    return "; ".join(filter(None, notes))


def get_summary_columns(grades: Sequence[Grade]) -> list[str]:
    return list(
        dict.fromkeys(column for grade in grades if grade.settings for column in grade.settings.summary_columns)
    )


def format_grade_json(grade: Grade) -> str:
    contents: dict[str, Any] = {"checkpoint": grade.name, **(grade.report or {"error": grade.error})}
    if grade.identical_names:
        contents["identical_to"] = grade.identical_names
    return json.dumps(contents)


def print_grades(grades: Sequence[Grade]) -> None:
    columns, rows = get_summary_columns(grades), []
    number_format = choose_score_format([grade.report["mean"] for grade in grades if grade.report])
    for grade in grades:
        report: Any = grade.report or {}
        score = f"{report['mean']:{number_format}}" if report else ""
        counts = [f"{report[column]} of {report['episodes']}" if column in report else "" for column in columns]
        rows.append(
            (grade.name, score, format_interval(report.get("ci95"), number_format), *counts, format_note(grade))
        )
    print_table(("checkpoint", "score", "95% interval", *(name.replace("_", " ") for name in columns), "note"), rows)


def write_gradebook(path: Path, grades: Sequence[Grade]) -> None:
    rows: list[CsvRow] = []
    for grade in grades:
        rows.append({"checkpoint": grade.name, "note": format_note(grade)})
        if grade.report:
            rows[-1] |= {**grade.report, "score": round(grade.report["mean"], 3)}
            rows[-1] |= zip(
                ("ci95_low", "ci95_high"), (round(end, 3) for end in grade.report["ci95"] or ()), strict=False
            )
    columns = ("checkpoint", "score", "ci95_low", "ci95_high", "episodes", *get_summary_columns(grades), "note")
    write_csv(path, rows, columns, for_spreadsheet=True)
