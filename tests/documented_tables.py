"""Compare the manual's tables with those that the commands print."""

import re

from tests.helpers import ROOT


def parse_table(lines):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def find_mismatched_rows(command, printed_lines):
    """Return the rows of the table after `command` that were not printed, and the printed seeds that it omits.

    The manual can omit columns, rows that are not one seed's, and the baseline's row.
    """
    pages = (ROOT / "docs" / name for name in ("experiments.md", "results.md", "atari.md"))
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    [table] = re.findall(rf"(?<!`)`python -m {command}[` ](?s:.*?)\n((?:\|.*\n)+)", manual)
    documented_rows, printed_rows = parse_table(table.splitlines()), parse_table(printed_lines)
    assert documented_rows
    seed_rows = [row for row in printed_rows if {"seed", "seed 0"} & row.keys() and row.get("version") != "baseline"]
    unprinted_rows = [row for row in documented_rows if not any(row.items() <= other.items() for other in printed_rows)]
    omitted_rows = [row for row in seed_rows if not any(other.items() <= row.items() for other in documented_rows)]
    return unprinted_rows + omitted_rows
