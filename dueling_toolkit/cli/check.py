"""The command --check."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

from dueling_toolkit.checks.results import Report, Result
from dueling_toolkit.checks.suite import check_file, format_report, make_report
from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.cli.parsing import expand_paths
from dueling_toolkit.common.csv_files import CsvRow, check_gradebook_path, save_gradebook
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.isolation import run_isolated
from dueling_toolkit.evaluation.submissions import Submission, SubmissionFinder

DEFAULT_TIMEOUT_SECONDS = 30
COLUMNS = ("file", "passed", "failed_checks", "untested_checks", "messages")


def find_files(paths: list[Path], finder: SubmissionFinder) -> list[Submission]:
    submissions = []
    for path in paths:
        if not path.exists():
            submissions.append(Submission(str(path), path, "no such file or directory"))
        elif finder.entry or (path.is_file() and path.suffix.lower() == ".py"):
            submissions += finder.find(path, str(path))
        else:
            raise UsageError(f"{path}: --check takes .py files, or a directory or archive with --entry NAME.py")
    if len(paths) == 1 and not paths[0].exists():
        raise UsageError(f"{paths[0]}: {submissions[0].error}")
    return submissions


def check_submissions(submissions: list[Submission], timeout: int, worker_count: int) -> Generator[Report]:
    paths = [submission.path for submission in submissions if not submission.error]
    with contextlib.closing(run_isolated(check_file, paths, timeout, worker_count)) as outcomes:
        for submission in submissions:
            results, error = ([], submission.error) if submission.error else next(outcomes)
            yield make_report([*results, Result("file", "failed", error)] if error else results)


def format_json(name: str, report: Report) -> str:
    failures, untested = (
        [{"check": result.check, "message": result.message} for result in results]
        for results in (report.failures, report.untested)
    )
    return json.dumps({"file": name, "passed": report.passed, "failures": failures, "untested": untested})


def make_row(name: str, report: Report) -> CsvRow:
    return {
        "file": name,
        "passed": report.passed,
        "failed_checks": " ".join(result.check for result in report.failures),
        "untested_checks": " ".join(result.check for result in report.untested),
        "messages": " | ".join(f"{result.check}: {result.message}" for result in report.failures + report.untested),
    }


def run_check(arguments: Arguments) -> None:
    csv_path = check_gradebook_path(arguments.csv) if arguments.csv else None
    paths, rows = expand_paths(arguments.check), list[CsvRow]()
    worker_count = arguments.settings_class(**arguments.overrides).workers + 1
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        finder = SubmissionFinder(Path(temporary_directory), [csv_path] if csv_path else [], arguments.entry)
        submissions = find_files(paths, finder)
        reports = check_submissions(submissions, arguments.timeout or DEFAULT_TIMEOUT_SECONDS, worker_count)
        try:
            for submission, report in zip(submissions, reports, strict=True):
                rows.append(make_row(submission.name, report))
                print((format_json if arguments.json else format_report)(submission.name, report), flush=True)
        finally:
            reports.close()
            message = "not checked, since the command was interrupted"
            pending_rows = [{"file": submission.name, "messages": message} for submission in submissions[len(rows) :]]
            is_complete = not pending_rows and any(not submission.error for submission in submissions)
            if csv_path and rows:
                save_gradebook(csv_path, [*rows, *pending_rows], COLUMNS, is_complete and all(map(Path.exists, paths)))
    passed_count = sum(row["passed"] for row in rows)
    if len(rows) > 1 and not arguments.json:
        print(f"{passed_count} of {len(rows)} files passed")
    if passed_count < len(rows):
        sys.exit(1)
