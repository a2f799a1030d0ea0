"""Termination signals as KeyboardInterrupt, raised only where a run can save its checkpoint."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

SAVE_TIMEOUT_SECONDS = 10


class InterruptState(threading.local):
    """Only the main thread receives signals, so other threads never see an interrupt."""

    is_pending = False  # it stays set, since Python discards an exception that is raised in a finalizer
    is_deferred = False
    signal_time = -math.inf


state = InterruptState()


def check_interrupt() -> None:
    """Raise KeyboardInterrupt if a signal has arrived. Long loops poll this."""
    if state.is_pending:
        raise KeyboardInterrupt


def handle_signal(*_: object) -> None:
    """Ignore repeats for SAVE_TIMEOUT_SECONDS. A later one also interrupts code that has not polled since the first."""
    if time.monotonic() > state.signal_time + SAVE_TIMEOUT_SECONDS:
        is_overdue = state.is_pending
        state.is_pending, state.signal_time = True, time.monotonic()
        if is_overdue or not state.is_deferred:
            check_interrupt()


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay an interrupt until `check_interrupt` or the end of the block."""
    was_deferred, state.is_deferred = state.is_deferred, True
    try:
        yield
    finally:
        state.is_deferred = was_deferred
    if not was_deferred:
        check_interrupt()


@contextlib.contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if is_main_thread else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # respects nohup
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if handle_signal not in previous_handlers.values():
            vars(state).clear()


@contextlib.contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread, and in processes that it starts. Windows has no signal masks."""
    with contextlib.ExitStack() as cleanup:
        if hasattr(signal, "pthread_sigmask"):
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield
