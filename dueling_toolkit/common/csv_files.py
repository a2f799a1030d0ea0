"""CSV files that survive a round trip through a spreadsheet."""

import csv
import glob
import io
import itertools
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.common.files import write_atomically

type CsvRow = dict[str, Any]  # column name to float, str or None

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Numbers pass through."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" \n").startswith(FORMULA_PREFIXES) else cell


def normalize_cell(cell: str) -> str:
    """Collapse whitespace, and invert `escape_formula`."""
    text = " ".join(cell.split())
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_PREFIXES) else text


def encode_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str], for_spreadsheet: bool = False) -> bytes:
    """Return UTF-8 CSV. `for_spreadsheet` adds the byte order mark, without which Excel garbles non-ASCII text."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\r\n" if for_spreadsheet else "\n")
    writer.writerow(map(escape_formula, columns))
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode("utf-8-sig" if for_spreadsheet else "utf-8", errors="backslashreplace")


def write_csv(
    path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str], for_spreadsheet: bool = False
) -> None:
    write_atomically(path, encode_csv(rows, columns, for_spreadsheet))


def check_gradebook_path(path: Path) -> Path:
    """Return the argument of --csv with ~ expanded, or raise UsageError."""
    path = path.expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UsageError(f"--csv must name a file that ends in .csv, not {path}")
    return path


def list_gradebook_versions(path: Path) -> list[Path]:
    """Return `path`, and the numbered files that `save_gradebook` has written beside it."""
    return [path, *path.parent.glob(f"{glob.escape(path.stem)}.*-[0-9]*{path.suffix}")]


def write_numbered_file(path: Path, label: str, data: bytes) -> Path:
    """Write `data` to the first unused name of the form STEM.LABEL-1.csv beside `path`, and return it."""
    candidates = (path.with_stem(f"{path.stem}.{label}-{number}") for number in itertools.count(1))
    unused_path = next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))
    write_atomically(unused_path, data)
    return unused_path


def save_gradebook(
    path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str], is_complete: bool = True
) -> None:
    """Write `rows` for a spreadsheet without losing any existing file's contents, and report each extra file.

    A complete gradebook replaces one with the same columns, which is kept as STEM.old-N.csv. Any other existing file
    stays as it is, and the rows go to STEM.new-N.csv. Pass is_complete=False after an interruption or for bad input.
    If `path` is unwritable, the rows are saved elsewhere, and the OSError says where.
    """
    data = encode_csv(rows, columns, for_spreadsheet=True)
    try:
        previous_data = path.read_bytes() if path.exists() else b""
        if previous_data in (b"", data):
            write_atomically(path, data)
        elif is_complete and previous_data.splitlines()[0] == data.splitlines()[0]:
            backup_path = write_numbered_file(path, "old", previous_data)
            write_atomically(path, data)
            print_status(f"the previous {path} is kept as {backup_path}", sys.stderr)
        else:
            print_status(f"{path} is unchanged; the rows are in {write_numbered_file(path, 'new', data)}", sys.stderr)
    except OSError as error:
        try:
            fallback_path = write_numbered_file(path, "new", data)  # Excel locks only the file that it has open
        except OSError:
            fallback_path = write_numbered_file(Path(tempfile.gettempdir(), path.name), "new", data)
        raise OSError(f"{error}; the rows are in {fallback_path}") from error


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_csv(path: Path, number_columns: Sequence[str] = (), text_columns: Sequence[str] = ()) -> list[CsvRow]:
    """Read a CSV file that must have the named columns. Numbers become floats, and empty cells None.

    A header matches the named columns in any letter case, and with spaces for underscores. Others keep their spelling.
    """
    with prefix_errors(path):
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        lines = [line for line in lines if line.strip(',;\t" \n') and not line.startswith("sep=")] or [""]
        delimiter = max(",;\t", key=lines[0].count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        header, *table = (list(map(normalize_cell, cells)) for cells in reader)
        required = (*number_columns, *text_columns)
        spellings = {normalize_column_name(name): name for name in required}
        header = [spellings.get(normalize_column_name(name), name) for name in header]
        if missing := [name for name in required if header.count(name) != 1]:
            raise UsageError(f"the first row must name the column {missing[0]!r} exactly once")
        if long_rows := [cells for cells in table if any(cells[len(header) :])]:
            raise UsageError(f"the row that starts with {long_rows[0][0]!r} has more cells than the header")
        rows: list[CsvRow] = [
            {name: cell or None for name, cell in itertools.zip_longest(header, cells[: len(header)])}
            for cells in table
        ]
        # With a decimal comma, a point is a thousands separator. Swapping the two makes float() reject it.
        has_decimal_comma = delimiter != "," and re.search(r"\d,\d", "".join(lines))
        translation = str.maketrans(",.", ".,") if has_decimal_comma else {}
        for row, name in itertools.product(rows, set(header) - set(text_columns)):
            try:
                if row[name]:
                    row[name] = float(row[name].translate(translation))
            except ValueError:
                if name in number_columns:
                    raise UsageError(f"{row[name]!r} in the column {name!r} is not a plain number") from None
        return rows
