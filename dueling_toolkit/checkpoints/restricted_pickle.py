"""Load a torch.save file that also holds Python objects, without importing or calling anything that it names.

Every global except OrderedDict becomes a placeholder that only records its arguments and state. Tensors are rebuilt
from the file's bytes, and only on request, so a pickled replay buffer costs no memory.
"""

import functools
import math
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from dueling_toolkit.common.errors import UsageError

STORAGE_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
MAX_STORAGE_BYTES = 2**28

type StorageReader = Callable[[str, int], bytes]  # from a storage key and a maximum size


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


class Placeholder:
    global_name = ""
    arguments: tuple[Any, ...]
    items: list[tuple[Any, Any]]  # of a dictionary-like object
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments, placeholder.items, placeholder.state = arguments, [], None
        return placeholder

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, item: Any) -> None:
        """Discard the items of a list-like object, such as a deque of transitions."""

    extend = add = append


def rebuild_tensor(read_storage: StorageReader, arguments: tuple[Any, ...]) -> Tensor:
    (_, storage_type, key, *_), offset, shape, strides, *_ = arguments
    data = read_storage(key, MAX_STORAGE_BYTES + 1)
    if storage_type.global_name not in STORAGE_DTYPES or max(len(data), math.prod(shape)) > MAX_STORAGE_BYTES:
        raise UsageError(f"a weight must be floating-point and at most {MAX_STORAGE_BYTES:,} bytes")
    storage = torch.frombuffer(bytearray(data), dtype=STORAGE_DTYPES[storage_type.global_name])
    return storage.as_strided(shape, strides, offset)  # as_strided checks the bounds


class RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read_storage: StorageReader) -> None:
        super().__init__(file, encoding="latin1")
        self.read_storage = read_storage
        self.storage_types: dict[str, str] = {}  # by storage key

    def find_class(self, module_name: str, name: str) -> Any:
        global_name = f"{module_name}.{name}"
        if global_name == "collections.OrderedDict":
            return OrderedDict
        if global_name == "torch._utils._rebuild_tensor_v2":
            load = functools.partial(rebuild_tensor, self.read_storage)
            return lambda *arguments: LazyTensor(tuple(arguments[2]), functools.partial(load, arguments))
        if global_name.startswith("torch._utils._rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Placeholder", (Placeholder,), {"global_name": global_name})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage":  # the legacy format also refers to each module's class in this way
            return persistent_id[1]
        self.storage_types[persistent_id[2]] = persistent_id[1].global_name
        return persistent_id


def load_archived_pickle(archive: zipfile.ZipFile, pickle_name: str) -> Any:
    def read_storage(key: str, max_bytes: int) -> bytes:
        with archive.open(f"{pickle_name.removesuffix('.pkl')}/{key}") as file:
            return file.read(max_bytes)

    with archive.open(pickle_name) as file:
        return RestrictedUnpickler(file, read_storage).load()


def load_legacy_pickle(file: IO[bytes]) -> Any:
    """Read the format before PyTorch 1.6: five pickles, and then each storage's element count and bytes."""
    spans: dict[str, tuple[int, int]] = {}

    def read_storage(key: str, max_bytes: int) -> bytes:
        position, size = spans[key]
        file.seek(position)
        return file.read(min(size, max_bytes))

    for _ in ("magic number", "version", "system information"):
        RestrictedUnpickler(file, read_storage).load()
    unpickler = RestrictedUnpickler(file, read_storage)
    contents = unpickler.load()
    for key in RestrictedUnpickler(file, read_storage).load():
        size = int.from_bytes(file.read(8), "little") * STORAGE_DTYPES[unpickler.storage_types[key]].itemsize
        spans[key] = file.tell(), size
        file.seek(size, os.SEEK_CUR)
    return contents
