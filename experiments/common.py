"""The command line, CSV files and figures that the experiments share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dueling_toolkit.cli.parsing import Parser
from dueling_toolkit.common.csv_files import CsvRow, read_csv, write_csv
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.reporting.figures import save_figure

ROOT = Path(__file__).parent.parent


def make_parser(description: str | None, name: str, redraw: bool = True) -> Parser:
    parser = Parser(description)
    output_help = "the output directory (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path("runs", name), metavar="DIR", help=output_help)
    if redraw:
        parser.add_argument("--redraw", type=Path, metavar="DIR", help="run nothing, and use the CSV files in DIR")
    return parser


def read_rows(path: Path, number_columns: Sequence[str], text_columns: Sequence[str] = ()) -> list[CsvRow]:
    """Read a table of results, which must have a row and no empty cell in the named columns."""
    rows = read_csv(path, number_columns, text_columns)
    if not rows:
        raise UsageError(f"{path} has no rows")
    for column in (*number_columns, *text_columns):
        if any(row[column] is None for row in rows):
            raise UsageError(f"{path}: a value is missing in the column {column!r}")
    return rows


def round_cell(cell: object) -> object:
    """Round a float to seven significant digits. It stays a number, since write_csv would escape the text "-1.5"."""
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else float(f"{cell:.7g}")


def write_rows(path: Path, rows: Sequence[CsvRow]) -> None:
    rounded_rows = [{column: round_cell(cell) for column, cell in row.items()} for row in rows]
    write_csv(path, rounded_rows, list(rows[0]))


def group_rows(rows: Iterable[CsvRow], *columns: str) -> dict[Any, list[CsvRow]]:
    """Group rows by their value in one column, or by their tuple of values in several. The keys are sorted."""
    groups: dict[Any, list[CsvRow]] = {}
    for row in rows:
        key = tuple(row[column] for column in columns)
        groups.setdefault(key if len(key) > 1 else key[0], []).append(row)
    return {key: groups[key] for key in sorted(groups)}


def save_plot(figure: Any, path: Path) -> None:
    save_figure(figure, path)
    print(f"figure: {path}")
