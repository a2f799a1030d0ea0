"""The command --evaluate."""

import tempfile
from pathlib import Path

from tqdm import tqdm

from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.cli.parsing import expand_paths
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.grading import Grade, Grader
from dueling_toolkit.evaluation.scoring import create_scorer
from dueling_toolkit.evaluation.submissions import Submission, SubmissionFinder
from dueling_toolkit.reporting.gradebook import format_grade_json, print_grades, write_gradebook
from dueling_toolkit.reporting.tables import format_report


def grade_submissions(arguments: Arguments, submissions: list[Submission]) -> list[Grade]:
    """Grade and report. After an interruption, still report the finished rows."""
    settings = arguments.settings_class(**arguments.overrides)
    total_episodes = len(submissions) * (arguments.episodes or settings.scoring_episodes)
    has_table, grades = len(submissions) > 1 and not arguments.json, []
    try:
        with create_scorer(settings.workers, total_episodes) as scorer:
            grader = Grader(scorer, arguments.settings_class, arguments.agent_class, arguments.episodes, settings.seed)
            progress_options = {"unit": "file", "leave": False, "disable": None if len(submissions) > 1 else True}
            for grade in tqdm(grader.grade_all(submissions), total=len(submissions), **progress_options):
                grades.append(grade)
                if arguments.json:
                    print(format_grade_json(grade), flush=True)
    finally:
        if has_table and grades:
            print_grades(grades)
        if arguments.csv and grades:
            write_gradebook(arguments.csv, [*grades, *make_pending_grades(submissions[len(grades) :])])
    return grades


def make_pending_grades(submissions: list[Submission]) -> list[Grade]:
    return [Grade(submission.name, error="not scored, since grading was interrupted") for submission in submissions]


def run_evaluation(arguments: Arguments) -> None:
    if arguments.csv:
        arguments.csv = arguments.csv.expanduser()
        if arguments.csv.suffix.lower() != ".csv" or arguments.csv.is_dir():
            raise UsageError(f"--csv must name a file that ends in .csv, not {arguments.csv}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        finder = SubmissionFinder(Path(temporary_directory), [arguments.csv] if arguments.csv else [])
        submissions = [found for path in expand_paths(arguments.evaluate) for found in finder.find(path, str(path))]
        grades = grade_submissions(arguments, submissions)
    first = grades[0]
    if len(grades) == 1 and first.report and first.settings and not arguments.json:
        print(format_report(first.report, first.settings))
        if Path(first.name) != Path(arguments.evaluate[0]):
            print(f"checkpoint: {first.name}")
    if failed := [grade for grade in grades if grade.error]:
        remainder = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise UsageError(f"{failed[0].name}: {failed[0].error}{remainder}")
