"""Extract zip archives. A member that cannot be named or decompressed affects no other member."""

import hashlib
import ntpath
import os
import shutil
import tempfile
import unicodedata
import zipfile
from pathlib import Path

from dueling_toolkit.common.errors import UsageError

MAX_EXTRACTED_BYTES = 4 * 10**9  # over all archives of one command
MAX_ARCHIVE_MEMBERS = 20_000
MAX_ARCHIVE_DEPTH = 3
MAX_NAME_BYTES = 255
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800
DEFLATE64 = 9


def decode_member_name(member: zipfile.ZipInfo) -> str:
    """Without the UTF-8 flag, macOS and Linux still write UTF-8, and Russian Windows writes code page 866."""
    if member.flag_bits & UTF8_FLAG or member.filename != member.orig_filename.replace(os.sep, "/"):
        return member.filename
    raw_name = member.filename.encode("cp437")
    try:
        return raw_name.decode()
    except UnicodeDecodeError:
        return raw_name.decode("cp866")


def hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def make_portable_name(name: str) -> str:
    """Return `name`, or its hash if Windows, the length limit or this locale's encoding rejects it."""
    try:
        is_portable = len(os.fsencode(name)) <= MAX_NAME_BYTES and ":" not in name and not ntpath.isreserved(name)
    except UnicodeEncodeError:
        is_portable = False
    return name if is_portable else hash_name(name)


def copy_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> str:
    """Write `member` to `target`. Return the reason if that fails, or else an empty string."""
    if member.flag_bits & ENCRYPTED_FLAG:
        return "the archive is encrypted; resubmit it without a password"
    with target.open("wb") as file:
        try:
            with archive.open(member) as source:
                shutil.copyfileobj(source, file)
        except NotImplementedError:
            method = "Deflate64" if member.compress_type == DEFLATE64 else f"method {member.compress_type}"
            return f"Python cannot decompress this archive ({method}); extract it and grade the directory"
        except Exception as error:  # each decompressor raises its own types
            return getattr(error, "strerror", None) or "the file is corrupt in its archive; resubmit it"
    return ""


class ArchiveExtractor:
    def __init__(self, temporary_directory: Path) -> None:
        self.temporary_directory = temporary_directory
        self.extracted_bytes = 0
        self.original_names: dict[Path, str] = {}
        self.errors: dict[Path, str] = {}  # for the members whose contents are missing

    def get_original_name(self, path: Path) -> str:
        return self.original_names.get(path, path.name)

    def extract_archive(self, path: Path, depth: int) -> Path:
        """Return a new directory with the contents of `path`, which is nested in `depth` other archives."""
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
                self.extract_member(archive, member, directory)
        return directory

    def extract_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, directory: Path) -> None:
        name = unicodedata.normalize("NFC", decode_member_name(member)).replace("\\", "/")  # macOS decomposes letters
        parts = [part for part in name.split("/") if part.strip(".")]  # never outside `directory`
        is_directory = name.endswith("/") or not parts
        try:
            target = self.create_path(directory, parts, is_directory)
        except OSError:  # the path is too long, or a file has the name of one of its directories
            target = self.create_path(directory, ["/".join(parts)], is_directory)
        if not is_directory and (error := copy_member(archive, member, target)):
            self.errors[target] = error

    def create_path(self, path: Path, parts: list[str], is_directory: bool) -> Path:
        """Create a directory or a new empty file below `path`, and record the original name of each part."""
        for index, part in enumerate(parts, 1):
            path /= hash_name(part) if "/" in part else make_portable_name(part)
            if is_directory or index < len(parts):
                path.mkdir(exist_ok=True)
            else:
                while path.exists():  # a repeated name, or one that differs only in case
                    path = path.with_name(hash_name(path.name))
                path.touch()
            self.original_names[path] = part
        return path
