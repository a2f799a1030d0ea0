"""One writer per directory."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from dueling_toolkit.common.errors import UsageError


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its .lock file. Raise UsageError if another writer holds it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory.resolve() / ".lock"
    lock: filelock.BaseFileLock = filelock.FileLock(lock_path, timeout=0)
    try:
        try:
            lock.acquire()
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            lock = filelock.SoftFileLock(lock_path.with_suffix(".soft"), timeout=0)  # some NFS mounts have no flock
            lock.acquire()
    except filelock.Timeout:
        advice = f"wait for it or stop it. If none is running on any host, delete {lock.lock_file}"
        raise UsageError(f"{directory} is in use by another process; {advice}") from None
    try:
        yield
    finally:
        lock.release()
