"""Text for the terminal: tables, reports and settings."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dueling_toolkit.evaluation.scoring import Report
from dueling_toolkit.evaluation.statistics import Sample, compute_confidence_interval, compute_difference_interval
from dueling_toolkit.tasks.settings import Settings


def escape_cell(cell: object) -> str:
    characters = (character if character.isprintable() else repr(character)[1:-1] for character in str(cell))
    return "".join(characters).replace("|", r"\|")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table whose columns also align in a terminal."""
    cells = [list(map(escape_cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
    print(flush=True)


def choose_score_format(scores: Sample) -> str:
    """Return one decimal place, or for a task whose scores are all small, three places or three significant digits."""
    magnitude = np.abs(scores).max(initial=0)
    return ".1f" if magnitude >= 10 else ".3g" if 0 < magnitude < 0.1 else ".3f"


def round_score(score: float) -> float:
    """Round for a CSV file: to three decimal places, or to three significant digits if that keeps more."""
    return round(score, 3) if abs(score) >= 0.1 else float(f"{score:.3g}")


def format_interval(interval: Sequence[float] | None, number_format: str = ".1f") -> str:
    return f"{interval[0]:{number_format}} to {interval[1]:{number_format}}" if interval else ""


def format_mean_with_ci(values: Sample, number_format: str = ".0f") -> str:
    interval = format_interval(compute_confidence_interval(values), number_format)
    return f"{np.mean(values):{number_format}}" + (f" ({interval})" if interval else "")


def format_difference_with_ci(first: Sample, second: Sample, number_format: str) -> str:
    interval = format_interval(compute_difference_interval(first, second), number_format)
    return f"{np.mean(first) - np.mean(second):{number_format}}" + (f" ({interval})" if interval else "")


def format_settings(values: Mapping[str, Any]) -> str:
    """Return "name value, ...". A checksum replaces a table, which is too long to show."""
    parts = []
    for name, value in values.items():
        if isinstance(value, list):
            value = f"#{zlib.crc32(str(value).encode()):08x}"
        parts.append(f"{name} {'none' if value in ('', None) else value}")
    return ", ".join(parts)


def format_report(report: Report, settings: Settings) -> str:
    number_format = choose_score_format([result["score"] for result in report["results"]])
    lines = [f"score {report['mean']:{number_format}} over {report['episodes']} episode(s)"]
    if report["std"]:
        interval = format_interval(report["ci95"], number_format)
        lines[0] += f", standard deviation {report['std']:{number_format}}, 95% interval {interval}"
    if report["conditions"]:
        lines.append(f"with {format_settings(report['conditions'])}")
    return "\n".join(lines + settings.format_episodes(report["results"]))
