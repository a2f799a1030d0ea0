"""Atomic file writes."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Buffer, Sequence
from pathlib import Path

RENAME_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8)  # seconds. On Windows, a virus scanner briefly locks new files


def write_atomically(
    path: Path, data: Buffer, directory_fd: int | None = None, retry_delays: Sequence[float] = RENAME_RETRY_DELAYS
) -> None:
    """Write a temporary file, fsync it and rename it to `path`. On error, leave `path` unchanged.

    With `directory_fd`, the file goes into that open directory, even if `path.parent` now names another one.
    """
    target = path if directory_fd is None else Path(path.name)
    temporary_path = target.with_name(f".{path.name}.{os.getpid()}.tmp")
    rename = functools.partial(os.replace, temporary_path, target, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary_path, "wb", opener=functools.partial(os.open, mode=0o666, dir_fd=directory_fd)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for delay in retry_delays:
            with contextlib.suppress(PermissionError):
                return rename()
            time.sleep(delay)
        rename()
    except OSError as error:
        error_type = PermissionError if isinstance(error, PermissionError) else OSError
        raise error_type(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path, dir_fd=directory_fd)


def encode_json(contents: object) -> bytes:
    return json.dumps(contents, indent=2).encode()
