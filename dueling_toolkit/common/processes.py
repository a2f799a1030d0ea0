"""Worker processes that run the parent's copy of the script and never outlive the parent."""

import _thread
import concurrent.futures
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import loky
import psutil
from tqdm import tqdm

from dueling_toolkit.common.signals import SAVE_TIMEOUT_SECONDS, block_sigint
from dueling_toolkit.common.user_code import ScriptSource, capture_script, install_script

MAX_WORKERS = 60 if os.name == "nt" else 256  # Windows waits on at most 63 handles


def exit_with_parent(parent: psutil.Process) -> None:
    while parent.is_running() and os.getppid() == parent.pid:
        time.sleep(0.2)
    _thread.interrupt_main(signal.SIGTERM)
    deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
    while callable(signal.getsignal(signal.SIGTERM)) and time.monotonic() < deadline:  # a run is still saving
        time.sleep(0.05)
    os._exit(1)


def initialize_worker(script: ScriptSource) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, args=[psutil.Process(os.getppid())], daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its default lock is a named semaphore, which a killed worker would leak
    install_script(script)


@contextlib.contextmanager
def create_process_pool(
    worker_count: int, script: ScriptSource | None = None
) -> Iterator[concurrent.futures.Executor | None]:
    """Yield a started pool, or None if `worker_count` is 0. On exit, kill its workers."""
    if not worker_count:
        yield None
        return
    # loky would restart a worker whose memory grows by 300 MB, as a replay memory does.
    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=initialize_worker,
        initargs=[script or capture_script()],
        env={"OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"},
    )
    try:
        with block_sigint():  # a worker imports modules before initialize_worker ignores SIGINT
            pool.submit(int)  # the first task starts the workers
        yield pool
    finally:
        pool.shutdown(kill_workers=True)
