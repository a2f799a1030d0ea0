"""Find the files to grade in directories and zip archives, so that every student gets a row.

Names do not show whether a directory is a group's or one student's. So each entry gets a row, unless its directory
holds at most one submission and has that, or code, as its own file.
The other entries are then listed in that submission's `skipped_names`.
"""

import errno
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from dueling_toolkit.checkpoints.reader import find_pickle_member, is_torch_file
from dueling_toolkit.common.csv_files import list_gradebook_versions
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.archives import ArchiveExtractor

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin", ".safetensors", ".onnx", ".h5")
UNSUPPORTED_ARCHIVE_SUFFIXES = (".rar", ".7z", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".gz", ".xz", ".zst")
DOCUMENT_SUFFIXES = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".npz")  # zip archives with no submissions
CHECKPOINT_NAMES = ("best.pt", "last.pt")
RUN_FILE_NAMES = ("config.json", "metrics.csv", "score.json", "curve.png", "lap.gif", "log.txt")
STUDY_FILE_NAMES = ("summary.csv", "summary.png")
IGNORED_NAMES = (*RUN_FILE_NAMES, *STUDY_FILE_NAMES, "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


class Submission(NamedTuple):
    name: str  # as the report shows it
    path: Path
    error: str = ""  # why there is nothing to score
    is_program: bool = False  # the user named this Python file, by its path or with `entry`, so it may run
    is_missing: bool = False  # nothing here is, or could contain, the requested kind of file
    skipped_names: tuple[str, ...] = ()  # the neighbouring entries that have no row of their own


def has_torch_signature(path: Path, name: str) -> bool:
    return not name.lower().endswith(DOCUMENT_SUFFIXES) and is_torch_file(path)


def is_submission_archive(path: Path, name: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return has_torch_signature(path, name) and not find_pickle_member(archive)
    except Exception:  # zipfile raises many types for a corrupt file, which classify_file reports
        return False


def is_notebook(submission: Submission) -> bool:
    return submission.name.lower().endswith(".ipynb")


class SubmissionFinder:
    """Find checkpoints, or with `entry` the Python files of that name."""

    def __init__(self, temporary_directory: Path, excluded_paths: Iterable[Path] = (), entry: str = "") -> None:
        if entry and (PurePath(entry).name != entry or not entry.endswith(".py")):
            raise UsageError(f"--entry must be a file name such as agent.py, with no directory, not {entry!r}")
        self.extractor = ArchiveExtractor(temporary_directory)
        self.excluded_paths = {path.resolve() for csv in excluded_paths for path in list_gradebook_versions(csv)}
        self.entry = entry

    def find(self, path: Path, name: str) -> list[Submission]:
        """Return at least one Submission for `path`, which the user named."""
        if path.suffix.lower() == ".py" and path.is_file():
            return [Submission(name, path, is_program=True)]
        return self.scan_path(path, name, archive_depth=0, is_top_level=True)

    def scan_path(self, path: Path, name: str, archive_depth: int, is_top_level: bool) -> list[Submission]:
        if path in self.extractor.errors:
            return [Submission(name, path, self.extractor.errors[path])]
        try:
            if is_submission_archive(path, name):
                path, archive_depth = self.extractor.extract_archive(path, archive_depth), archive_depth + 1
            if path.is_dir():
                return self.scan_directory(path, name, archive_depth, is_top_level)
            return [self.classify_file(path, name)]
        except (UsageError, OSError) as error:
            return [Submission(name, path, str(getattr(error, "strerror", None) or error))]

    def classify_file(self, path: Path, name: str) -> Submission:
        if not path.exists():  # a mistyped path or a broken link
            return Submission(name, path, os.strerror(errno.ENOENT))
        file_name = PurePath(name).name.lower()
        if self.entry and file_name == self.entry.lower():
            return Submission(name, path, is_program=True)
        is_checkpoint = has_torch_signature(path, name)
        if not is_checkpoint and (suffix := next(filter(file_name.endswith, UNSUPPORTED_ARCHIVE_SUFFIXES), None)):
            return Submission(name, path, f"{suffix} archives are not supported; extract it, or resubmit a .zip")
        if file_name.endswith(".zip") and not zipfile.is_zipfile(path):
            return Submission(name, path, "the file is truncated or corrupt, or is not a zip archive; resubmit it")
        if not self.entry and (is_checkpoint or file_name.endswith(CHECKPOINT_SUFFIXES)):
            return Submission(name, path)
        return self.make_missing_submission(path, name)

    def make_missing_submission(self, path: Path, name: str) -> Submission:
        suffix = "" if path.is_dir() else PurePath(name).suffix.lower()
        if self.entry:
            error = f"it {'holds no' if path.is_dir() else 'is not named'} {self.entry}; resubmit a file of that name"
        elif suffix == ".py":
            error = "it is a program, which runs only if --evaluate or --entry names it"
        else:
            problem = f"{suffix} files are not supported, so there is" if suffix else "it holds"
            error = f"{problem} no checkpoint; resubmit best.pt or the state_dict"
        return Submission(name, path, error, is_missing=True)

    def list_entries(self, directory: Path) -> list[tuple[str, Path]]:
        """Return sorted (original name, path) pairs, without system files, a run's logs and links to a parent."""
        entries = sorted((self.extractor.get_original_name(path), path) for path in directory.iterdir())
        names = {name for name, _ in entries}
        if {"data.pkl", "version"} <= names and not self.entry:
            raise UsageError("it is a checkpoint that was unzipped; resubmit the file that torch.save wrote")
        ignored_names = {*IGNORED_NAMES, "last.pt"} if "best.pt" in names else IGNORED_NAMES
        excluded_paths = {*self.excluded_paths, directory.resolve(), *directory.resolve().parents}
        entries = [(name, path) for name, path in entries if not name.startswith(".") and name not in ignored_names]
        return [(name, path) for name, path in entries if path.resolve() not in excluded_paths]

    def scan_directory(self, directory: Path, name: str, archive_depth: int, is_top_level: bool) -> list[Submission]:
        entries = self.list_entries(directory)
        has_single_root_entry = is_top_level and len(entries) == 1  # as when a class's directory is zipped
        prefix = "" if name in ("", ".") else os.path.join(name, "")  # PurePath would take an entry "C:" for a drive
        submissions: list[Submission] = []
        missing: list[Submission] = []  # the rows of the entries that hold no submission
        found_stems: list[str] = []  # one for each of the other entries
        for entry_name, path in entries:
            children = self.scan_path(path, prefix + entry_name, archive_depth, has_single_root_entry)
            submissions += children
            if all(child.is_missing for child in children):
                missing += children
            else:
                found_stems.append(entry_name if path.is_dir() else PurePath(entry_name).stem)
        files = [row for row in submissions if row.path.parent == directory and not row.path.is_dir()]
        has_entry_file = any(file.is_program for file in files)
        is_run = (directory / "config.json").exists() and any(file.path.name in CHECKPOINT_NAMES for file in files)
        has_own_work = not found_stems or any(not file.is_missing or file.name.endswith(".py") for file in files)
        is_one_student = (
            files and has_own_work and len(found_stems) <= 1 and (is_run or has_entry_file or not is_top_level)
        )
        # alice.py beside alice.pt is Alice's. A notebook of another name can be all that another student handed in.
        companions = {file for file in files if file.is_missing and PurePath(file.name).stem in found_stems}
        skipped = {row for row in missing if is_one_student and (has_entry_file or not is_notebook(row))}
        rows = [row for row in submissions if row not in companions and row not in skipped]
        rows = rows or [self.make_missing_submission(directory, name)]
        index = next((index for index, row in enumerate(rows) if not row.is_missing), 0)
        skipped_names = sorted(row.name.removeprefix(prefix) for row in skipped)
        rows[index] = rows[index]._replace(skipped_names=(*rows[index].skipped_names, *skipped_names))
        return rows
