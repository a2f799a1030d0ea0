"""The cores, memory and devices that this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import psutil
import torch

from dueling_toolkit.common.errors import UsageError

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DEFAULT_CORE_COUNT = min(CORE_COUNT, 4)  # a container can see many more cores than its quota allows
CGROUP_MEMORY_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit_bytes() -> float:
    """Return 90% of the smallest of physical memory, the container's limit and the unused `ulimit -v`."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_limit != psutil.RLIM_INFINITY:
            limits.append(address_limit - process.memory_info().vms)
    return 0.9 * min(limits)


@contextlib.contextmanager
def use_one_thread() -> Iterator[None]:
    """Make rounding, and so each episode, the same in every process."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def select_device(name: str) -> torch.device:
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(device for device in is_available if is_available[device])
    if not is_available.get(name):
        raise UsageError(f"--device {name} is not available on this machine; use --device cpu")
    return torch.device(name)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
