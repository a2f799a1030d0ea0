"""Find the files to grade in directories and zip archives, so that every student gets a row."""

import os
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dueling_toolkit.checkpoints.reader import find_pickle_member, is_torch_file
from dueling_toolkit.common.errors import UsageError

MAX_EXTRACTED_BYTES = 4 * 10**9  # over all archives of one command
MAX_ARCHIVE_MEMBERS = 20_000
MAX_ARCHIVE_DEPTH = 3
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".tar", ".zip", ".bin", ".safetensors")
DOCUMENT_SUFFIXES = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".npz")  # zip archives with no submissions
SOURCE_SUFFIXES = (".py", ".ipynb")
OWN_FILE_NAMES = (
    "config.json",
    "metrics.csv",
    "score.json",
    "curve.png",
    "lap.gif",
    "log.txt",
    "summary.csv",
    "summary.png",
)
IGNORED_NAMES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


class Submission(NamedTuple):
    name: str  # as the report shows it
    path: Path
    error: str = ""  # why there is nothing to score


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in IGNORED_NAMES


def has_checkpoint_contents(path: Path) -> bool:
    try:
        return path.suffix.lower() not in DOCUMENT_SUFFIXES and is_torch_file(path)
    except OSError:
        return True  # its row will give the reason


def is_candidate(path: Path) -> bool:
    return path.suffix.lower() in CHECKPOINT_SUFFIXES or has_checkpoint_contents(path)


def is_class_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return has_checkpoint_contents(path) and not find_pickle_member(archive)
    except Exception:  # zipfile raises many types for a corrupt file, and read_checkpoint will report it
        return False


def decode_member_name(member: zipfile.ZipInfo) -> str:
    """Without the UTF-8 flag, macOS and Linux still write UTF-8, and Russian Windows writes code page 866."""
    if member.flag_bits & 0x800 or member.filename != member.orig_filename.replace(os.sep, "/"):
        return member.filename
    raw_name = member.filename.encode("cp437")
    try:
        return raw_name.decode()
    except UnicodeDecodeError:
        return raw_name.decode("cp866")


class SubmissionFinder:
    def __init__(self, temporary_directory: Path, excluded_paths: Iterable[Path] = ()) -> None:
        self.temporary_directory = temporary_directory
        self.excluded_paths = {path.resolve() for path in excluded_paths}
        self.extracted_bytes = 0

    def find(self, path: Path, name: str, depth: int = 0, has_student_entries: bool = True) -> Iterator[Submission]:
        """Yield at least one Submission. The entries of a class's directory or archive are students."""
        try:
            if is_class_archive(path):
                path, depth = self.extract_archive(path, depth), depth + 1
            if not path.is_dir():
                yield Submission(name, path)
                return
            found = list(self.scan_directory(path, name, depth, has_student_entries))
        except (UsageError, OSError) as error:
            yield Submission(name, path, str(getattr(error, "strerror", None) or error))
            return
        yield from found or [Submission(name, path, "it holds no checkpoint; resubmit best.pt or the state_dict")]

    def scan_directory(self, directory: Path, name: str, depth: int, has_student_entries: bool) -> Iterator[Submission]:
        entries = [path for path in sorted(directory.iterdir()) if not is_hidden(path.name)]
        entries = [path for path in entries if path.resolve() not in self.excluded_paths]
        subdirectories = [
            path for path in entries if path.is_dir() and not directory.resolve().is_relative_to(path.resolve())
        ]
        files = [path for path in entries if not path.is_dir() and path.name not in OWN_FILE_NAMES]
        file_names = {path.name for path in files}
        if {"data.pkl", "version"} <= file_names:
            raise UsageError("it is a checkpoint that was unzipped; resubmit the file that torch.save wrote")
        if {"best.pt", "last.pt"} <= file_names:  # a run directory
            files, has_student_entries = [path for path in files if path.name != "last.pt"], False
        elif file_names & {"best.pt", "last.pt"} and (directory / "config.json").exists():
            has_student_entries = False
        candidates = [path for path in files if is_candidate(path)]
        stems = {path.stem for path in (*candidates, *subdirectories)}
        is_wrapper = len(entries) == 1 and has_student_entries  # as when a class's directory is zipped
        found: list[Submission] = []
        for path in entries:
            if (
                path in candidates
                or path in subdirectories
                or (has_student_entries and path in files and path.stem not in stems)
            ):
                found += self.find(path, str(Path(name, path.name)), depth, is_wrapper)
        is_missing = [bool(submission.error) and submission.path in subdirectories for submission in found]
        has_source_files = any(path.suffix.lower() in SOURCE_SUFFIXES for path in files)
        if has_student_entries or not (candidates or has_source_files or all(is_missing)):
            yield from found
        else:  # one student's directory: its subdirectories without checkpoints get no rows
            yield from (submission for submission, missing in zip(found, is_missing, strict=True) if not missing)

    def extract_archive(self, path: Path, depth: int) -> Path:
        directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            size = self.extracted_bytes + sum(member.file_size for member in members)
            if size > MAX_EXTRACTED_BYTES or len(members) > MAX_ARCHIVE_MEMBERS or depth >= MAX_ARCHIVE_DEPTH:
                raise UsageError(
                    f"the archive is over the limit of {MAX_EXTRACTED_BYTES / 1e9:g} GB, {MAX_ARCHIVE_MEMBERS:,} files "
                    f"or {MAX_ARCHIVE_DEPTH} nested archives; extract it and grade the directory"
                )
            self.extracted_bytes = size
            for member in members:
                extract_member(archive, member, directory)
        return directory


def extract_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, directory: Path) -> None:
    name = unicodedata.normalize("NFC", decode_member_name(member)).replace("\\", "/")  # macOS decomposes letters
    parts = PurePosixPath(name.replace(":", "_")).parts
    target = directory.joinpath(*(part for part in parts if part.strip("/.")))  # never outside `directory`
    if name.endswith("/"):
        target.mkdir(parents=True, exist_ok=True)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if member.flag_bits & 1:
        raise UsageError("the archive is encrypted; resubmit it without a password")
    while target.exists():  # a repeated name, or one that differs only in case
        target = target.with_stem(f"{target.stem} (copy)")
    with target.open("wb") as file:
        try:
            with archive.open(member) as source:
                shutil.copyfileobj(source, file)
        except OSError:
            raise
        except Exception:  # a corrupt member must not stop the extraction of the others
            file.seek(0)
            file.truncate()
            file.write(b"PK")  # read_checkpoint reports this as truncated or corrupt
