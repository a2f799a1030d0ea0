"""Read checkpoints and other PyTorch files. No file can run code."""

import contextlib
import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dueling_toolkit.checkpoints.course_weights import extract_course_networks
from dueling_toolkit.checkpoints.migrations import migrate
from dueling_toolkit.checkpoints.records import FORMAT, Checkpoint
from dueling_toolkit.checkpoints.restricted_pickle import load_archived_pickle, load_legacy_pickle
from dueling_toolkit.common.errors import UsageError, is_out_of_memory, prefix_errors
from dueling_toolkit.common.system import get_memory_limit_bytes

RESUBMIT = "resubmit torch.save(network.state_dict(), path)"
LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    buffer = io.BytesIO()  # torch.save would report a file's OSError as a RuntimeError
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def find_checkpoint(path: str | Path) -> Path:
    """Return `path`, or for a run directory its best.pt or else its last.pt."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    for name in ("best.pt", "last.pt"):
        if (path / name).exists():
            return path / name
    raise UsageError(f"{path}: the directory holds no checkpoint")


def read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def is_torch_file(path: Path) -> bool:
    """Return whether `path` starts as a zip archive or a pickle does."""
    return path.is_file() and read_magic(path).startswith((b"PK", b"\x80"))


def find_pickle_member(archive: zipfile.ZipFile) -> str | None:
    """Return the name of data.pkl if `archive` was written by torch.save, which puts all files in one directory."""
    names = archive.namelist()
    root = names[0].partition("/")[0] if names else ""
    return f"{root}/data.pkl" if f"{root}/data.pkl" in names else None


@contextlib.contextmanager
def translate_parser_errors(path: Path, message: str) -> Iterator[None]:
    """Report a parser's failure as a UsageError. Malformed input makes the libraries raise almost any type."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UsageError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            message = f"the file's {path.stat().st_size:,} bytes do not fit in the available memory"
        raise UsageError(message) from error


def load_weights_only(path: Path, size: int) -> Any:
    if size > get_memory_limit_bytes():
        raise MemoryError
    with path.open("rb") as file:  # given a name, torch.load would choose a format by its suffix
        return torch.load(file, map_location="cpu", weights_only=True)


def is_loadable_safely(path: Path) -> bool:
    try:
        return not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except pickle.UnpicklingError:  # a pickle protocol that weights_only lacks
        return False


def read_archive(path: Path) -> list[Checkpoint]:
    with translate_parser_errors(path, "the file is truncated or corrupt; resubmit it"):
        archive = zipfile.ZipFile(path)
    with archive, translate_parser_errors(path, "the file is corrupt; resubmit it"):
        if not (pickle_name := find_pickle_member(archive)):
            raise UsageError(f"the file is a zip archive that torch.save did not write; {RESUBMIT}")
        if pickle_name.replace("data.pkl", "constants.pkl") in archive.namelist():
            raise UsageError(f"the file is TorchScript, which could run code; {RESUBMIT}")
        for member in archive.infolist():
            if not member.CRC:  # saved without checksums. zipfile skips the check of a member with no CRC attribute
                del member.CRC
        if not is_loadable_safely(path):
            return import_without_unpickling(archive, pickle_name)
        if corrupt_member := archive.testzip():  # torch.load ignores the checksums
            raise UsageError(f"the file is corrupt: {corrupt_member} fails its checksum; resubmit it")
        try:
            contents = load_weights_only(path, sum(member.file_size for member in archive.infolist()))
        except pickle.UnpicklingError:
            return import_without_unpickling(archive, pickle_name)
    return interpret_contents(contents)


def import_without_unpickling(archive: zipfile.ZipFile, pickle_name: str) -> list[Checkpoint]:
    try:
        return import_course_networks(load_archived_pickle(archive, pickle_name))
    except UsageError as error:
        raise UsageError(f"{error}. Its Python objects could run code and were skipped") from None


def import_course_networks(contents: Any) -> list[Checkpoint]:
    checkpoints = []
    for key, weights in extract_course_networks(contents):
        settings = {"dueling": "value_stream.0.weight" in weights}
        checkpoints.append(
            Checkpoint(format=FORMAT, task="CarRacing", settings=settings, driver=weights, imported_from=key)
        )
    return checkpoints


def is_state_dict(value: Any) -> bool:
    is_dense = lambda tensor: isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided  # noqa: E731
    return isinstance(value, dict) and bool(value) and all(map(is_dense, value.values()))


def interpret_contents(contents: Any) -> list[Checkpoint]:
    required_types = {"format": int, "task": str, "settings": dict}
    is_own = isinstance(contents, dict) and all(
        isinstance(contents.get(key), cls) for key, cls in required_types.items()
    )
    if not is_own:
        return import_course_networks(contents)
    if not is_state_dict(contents.get("driver")):
        raise UsageError("the checkpoint's 'driver' is not a state_dict of dense tensors")
    return [migrate(contents)]


def read_checkpoints(path: Path) -> list[Checkpoint]:
    """Read a checkpoint of any released format, or one for each of the course's networks in another file."""
    magic = read_magic(path)
    if magic.startswith(b"PK"):
        return read_archive(path)
    if LEGACY_MAGIC in magic:
        problem = "the file has PyTorch's legacy format, and is truncated or corrupt"
        with path.open("rb") as file, translate_parser_errors(path, f"{problem}; {RESUBMIT}"):
            return import_course_networks(load_legacy_pickle(file))
    if magic.startswith(b"\x80"):
        raise UsageError(f"the file is a plain pickle, which could run code; {RESUBMIT}")
    raise UsageError(f"the file {'was not written by torch.save' if magic else 'is empty'}; {RESUBMIT}")


def check_finite_weights(checkpoint: Checkpoint) -> None:
    for name, weight in checkpoint["driver"].items():
        if not weight.isfinite().all():
            raise UsageError(f"{name} contains NaN or infinity")


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a file that holds one policy, or a run directory's best checkpoint."""
    path = find_checkpoint(path)
    with prefix_errors(path):
        first, *others = read_checkpoints(path)
        if others:
            keys = f"{first['imported_from']!r}, {others[0]['imported_from']!r}{', ...' if others[1:] else ''}"
            raise UsageError(
                f"the file holds {1 + len(others)} networks, under the keys {keys}; "
                "--evaluate scores each of them; save the state_dict of one in a file of its own"
            )
        check_finite_weights(first)
        return first
