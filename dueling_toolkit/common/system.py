"""The cores, memory and devices that this process may use."""

import contextlib
import functools
import os
import warnings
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


@functools.cache
def can_run_convolution(device: str) -> bool:
    """Try one, since PyTorch also calls a GPU available when it has no kernels for it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 1, 1, device=device)
            return torch.conv2d(ones, ones).item() == 1
    except (RuntimeError, AssertionError):
        return False


def select_device(name: str, prefers_accelerator: bool = True) -> torch.device:
    """A small network is faster on the CPU, where each operation has no launch or transfer cost."""
    if name == "cpu" or (name == "auto" and not prefers_accelerator):
        return torch.device("cpu")
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    for device in is_available if name == "auto" else [name]:
        if is_available[device] and can_run_convolution(device):
            return torch.device(device)
    if name == "auto":
        return torch.device("cpu")
    cause = "this PyTorch has no kernels for this GPU" if is_available[name] else "PyTorch finds no such GPU"
    if name == "cuda" and not torch.version.cuda:
        cause = "this PyTorch is a CPU-only build, as PyPI's is on Windows; pytorch.org has the CUDA builds"
    raise UsageError(f"--device {name} is not available: {cause}; use --device cpu")


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
