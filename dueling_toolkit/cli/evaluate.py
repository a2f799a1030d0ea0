"""The command --evaluate."""

import contextlib
import tempfile
from collections.abc import Generator
from pathlib import Path

from tqdm import tqdm

from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.cli.parsing import expand_paths
from dueling_toolkit.common.csv_files import check_gradebook_path
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.grading import Grade, Grader
from dueling_toolkit.evaluation.scoring import create_scorer
from dueling_toolkit.evaluation.submissions import Submission, SubmissionFinder
from dueling_toolkit.reporting.gradebook import GradeTable, format_grade_json, format_single_grade, write_gradebook


def grade_submissions(arguments: Arguments, submissions: list[Submission]) -> Generator[Grade]:
    settings = arguments.settings_class(**arguments.overrides)
    episodes = arguments.episodes or settings.scoring_episodes
    programs = [submission for submission in submissions if submission.is_program]
    checkpoint_count = sum(not (submission.error or submission.is_program) for submission in submissions)
    with contextlib.ExitStack() as stack:
        scorer = stack.enter_context(create_scorer(settings.workers, checkpoint_count * episodes))
        classes = arguments.settings_class, arguments.agent_class
        grader = Grader(scorer, *classes, arguments.episodes, settings.seed, arguments.env_options)
        if programs:
            from dueling_toolkit.evaluation.programs import grade_programs  # this imports Box2D

            seeds = range(settings.seed, settings.seed + episodes)
            program_grades = grade_programs(
                programs, seeds, settings.workers + 1, arguments.timeout, arguments.env_options
            )
            stack.callback(program_grades.close)
        for submission in tqdm(submissions, unit="file", leave=False, disable=None if len(submissions) > 1 else True):
            yield from [next(program_grades)] if submission.is_program else grader.grade_submission(submission)


def print_grades(arguments: Arguments, submissions: list[Submission], grades: list[Grade]) -> None:
    """Print each grade as it finishes, and append it to `grades`, which therefore survives an interruption."""
    table = GradeTable([submission.name for submission in submissions], arguments.settings_class.summary_columns)
    with contextlib.closing(grade_submissions(arguments, submissions)) as new_grades:
        for grade in new_grades:
            grades.append(grade)
            if arguments.json:
                text = format_grade_json(grade)
            elif len(submissions) == 1 and grade.name == submissions[0].name:
                text = format_single_grade(grade, show_name=Path(grade.name) != Path(arguments.evaluate[0]))
            else:
                text = table.format_row(grade)
                text = f"{table.format_header()}\n{text}" if len(grades) == 1 else text
            if text:
                with tqdm.external_write_mode():
                    print(text, flush=True)
    if len(grades) > 1 and not arguments.json:
        print()


def make_pending_grades(submissions: list[Submission], grades: list[Grade]) -> list[Grade]:
    finished = {grade.submission for grade in grades}
    error = "not scored, since grading was interrupted"
    return [Grade(submission.name, submission, error=error) for submission in submissions if submission not in finished]


def run_evaluation(arguments: Arguments) -> None:
    csv_path = check_gradebook_path(arguments.csv) if arguments.csv else None
    paths, grades, is_complete = expand_paths(arguments.evaluate), list[Grade](), False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        finder = SubmissionFinder(Path(temporary_directory), [csv_path] if csv_path else [], arguments.entry)
        submissions = [submission for path in paths for submission in finder.find(path, str(path))]
        if arguments.entry and all(submission.is_missing for submission in submissions):
            raise UsageError(f"no submission has a file named {arguments.entry}; check --entry")
        try:
            print_grades(arguments, submissions, grades)
            is_complete = all(map(Path.exists, paths)) and any(grade.report for grade in grades)
        finally:
            if csv_path and grades and any(map(Path.exists, paths)):
                write_gradebook(csv_path, [*grades, *make_pending_grades(submissions, grades)], is_complete)
    if failed := [grade for grade in grades if grade.error]:
        remainder = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise UsageError(f"{failed[0].name}: {failed[0].error}{remainder}")
