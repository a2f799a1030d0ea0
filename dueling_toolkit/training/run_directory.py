"""A run's directory: one writer, atomic writes, and no overwriting of another run."""

import contextlib
import os
from collections.abc import Buffer, Iterator, Sequence
from pathlib import Path

from dueling_toolkit.checkpoints.migrations import TEMPORARY_FILE_PATTERNS
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.files import RENAME_RETRY_DELAYS, write_atomically
from dueling_toolkit.common.locks import lock_directory

type FileSignature = tuple[int, int] | None


class DirectoryMovedError(UsageError):
    """The run's directory is no longer at its path."""


def get_file_signature(path: str | Path, directory_fd: int | None = None) -> FileSignature:
    """Return a value that changes whenever the file is replaced, or None if it does not exist."""
    try:
        status = os.stat(path, dir_fd=directory_fd)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


class RunDirectory:
    def __init__(self, path: str | Path, is_new: bool) -> None:
        self.path, self.is_new = Path(path).expanduser(), is_new
        self.checkpoint_signature = None if is_new else get_file_signature(self.path / "last.pt")
        # Open while locked. Windows has none, and cannot rename a locked directory.
        self.directory_fd: int | None = None
        self.is_locked = False

    def check_ownership(self) -> None:
        """Raise UsageError if the directory holds another run, or last.pt has changed since this object saw it."""
        self.check_location()
        if self.is_new and self.path.exists() and any(not path.name.startswith(".") for path in self.path.iterdir()):
            raise UsageError(f"{self.path} is not empty; choose another --run-dir, or continue its run with --resume")
        if get_file_signature(self.path / "last.pt") != self.checkpoint_signature:
            raise UsageError(f"{self.path}: last.pt changed after it was loaded; resume the run again")

    def check_location(self) -> None:
        if self.directory_fd is None:
            return
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self.directory_fd))):
            raise DirectoryMovedError(
                f"{self.path} was renamed or deleted, so the run stopped. "
                "If it was renamed, last.pt is there; continue with --resume and the new name"
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory's lock. Calls can nest."""
        with contextlib.ExitStack() as cleanup:
            if not self.is_locked:
                cleanup.enter_context(lock_directory(self.path))
                cleanup.callback(self.release)
                self.is_locked = True
                self.directory_fd = os.open(self.path, os.O_RDONLY) if os.open in os.supports_dir_fd else None
            self.check_ownership()
            yield

    def release(self) -> None:
        if self.directory_fd is not None:
            os.close(self.directory_fd)
        self.directory_fd, self.is_locked = None, False

    def get_locked_path(self, name: str) -> Path:
        """Return a file's path for use with `dir_fd=self.directory_fd`."""
        return self.path / name if self.directory_fd is None else Path(name)

    def write(self, name: str, data: Buffer, retry_delays: Sequence[float] = RENAME_RETRY_DELAYS) -> None:
        """Write into the directory that was locked, even if it has been renamed."""
        try:
            write_atomically(self.path / name, data, self.directory_fd, retry_delays)
        except OSError:
            self.check_location()
            raise
        finally:
            if name == "last.pt":
                self.checkpoint_signature = get_file_signature(self.get_locked_path(name), self.directory_fd)
                self.is_new = self.checkpoint_signature is None

    def delete(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.get_locked_path(name), dir_fd=self.directory_fd)
        if "last.pt" in names:
            self.checkpoint_signature, self.is_new = None, True

    def discard_run(self) -> None:
        """Delete the files of a run that has learned nothing, so that a corrected command can use the directory."""
        event_names = [path.name for path in self.path.glob("events.out.tfevents.*")]
        self.delete(*event_names, "best.pt", "metrics.csv", "config.json", "last.pt")

    def delete_temporary_files(self) -> None:
        """Delete what a killed process left in the middle of a write."""
        self.delete(*(path.name for pattern in TEMPORARY_FILE_PATTERNS for path in self.path.glob(pattern)))
