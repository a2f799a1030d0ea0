"""Output that coexists with a progress bar and never interrupts training."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm


def print_status(text: str, file: TextIO | None = None) -> None:
    """Print above the progress bar, and ignore a closed or unencodable stream."""
    with contextlib.suppress(OSError, UnicodeError), tqdm.external_write_mode(file):
        print(text, file=file, flush=True)


def print_warning(text: str) -> None:
    print_status(f"warning: {text}", sys.stderr)


@contextlib.contextmanager
def warn_on_error(error_type: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        print_warning(f"{error}; training continues")
