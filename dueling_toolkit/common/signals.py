"""Termination signals as KeyboardInterrupt, so that a run saves its checkpoint before it exits."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

BOX2D_MODULES = ("Box2D.", "gymnasium.envs.box2d.")
SAVE_TIMEOUT_SECONDS = 10


def is_inside_box2d(frame: FrameType | None) -> bool:
    module_names = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    return any(name.startswith(BOX2D_MODULES) for name in module_names)


@contextlib.contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM or SIGHUP, and ignore repeats for SAVE_TIMEOUT_SECONDS."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if is_main_thread else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # respects nohup
    ignore_signals_until = 0.0

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal ignore_signals_until
        # An exception would leave the b2World locked in a contact callback, and be lost in handle_unraisable.
        is_in_hook = any(caller.f_code is handle_unraisable.__code__ for caller, _ in traceback.walk_stack(frame))
        if is_in_hook or is_inside_box2d(frame):
            threading.Timer(0.002, signal.raise_signal, [number]).start()
        elif time.monotonic() > ignore_signals_until:
            ignore_signals_until = time.monotonic() + SAVE_TIMEOUT_SECONDS
            raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        """Repeat an interrupt that was raised in a finalizer or a GC callback, where Python discards exceptions."""
        nonlocal ignore_signals_until
        if numbers and unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.002, signal.raise_signal, [numbers[0]]).start()
            ignore_signals_until = 0.0
        else:
            previous_hook(unraisable)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    previous_hook, sys.unraisablehook = sys.unraisablehook, handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread, and in processes that it starts. Windows has no signal masks."""
    with contextlib.ExitStack() as cleanup:
        if hasattr(signal, "pthread_sigmask"):
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield
