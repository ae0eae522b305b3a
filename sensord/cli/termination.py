"""Report an error, an interrupt or exhausted memory in one line, and end the process."""

import errno
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sensord.capture.pipes import end_pipes_on_interrupt
from sensord.cli.address_space import adapt_to_address_space_limit, get_address_space_limit
from sensord.errors import SensordError
from sensord.util.memory import MB, get_available_memory, get_resident_memory
lazy from sensord import log

# How the dynamic loader, threading, C++ and PyTorch report a failed allocation
_ALLOCATION_FAILURE = r"failed to map segment|cannot map zero-fill|can't start new thread|bad_alloc|allocate memory"
_LOW_MEMORY_FRACTION = 0.9
_MAX_ALLOCATION_RATE = 2000 * MB  # bytes per second; determines how often the memory is checked
_MIN_CHECK_INTERVAL = 0.02  # seconds


@contextmanager
def report_errors() -> Iterator[None]:
    """Exit with status 1 and one line after a SensordError, an OSError or a failed allocation."""
    threading.excepthook = _report_thread_error
    try:
        adapt_to_address_space_limit()
        yield
    except Exception as error:
        _exit_if_out_of_memory(error)
        if not isinstance(error, SensordError | OSError):
            raise
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{os.fsdecode(error.filename)}: {error.strerror}"
        sys.exit("sensord: " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message))


def _report_thread_error(arguments: threading.ExceptHookArgs) -> None:
    _exit_if_out_of_memory(arguments.exc_value)
    threading.__excepthook__(arguments)


def _exit_if_out_of_memory(error: BaseException | None) -> None:
    if _is_out_of_memory(error):
        _print_last_line(_describe_memory_exhaustion())
        os._exit(1)  # other threads and the exit handlers would fail too, each with a traceback


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether a failed allocation is `error` or caused it."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if not isinstance(error, SensordError) and re.search(_ALLOCATION_FAILURE, str(error)):
            return True
        error = error.__context__
    return False


def _describe_memory_exhaustion() -> str:
    remedy = "free some memory"
    if limit := get_address_space_limit():
        remedy = f"raise the address space limit of {limit // MB:,} MB (ulimit -v)"
    return f"out of memory; {remedy}, or use a smaller input or lower `limits` in the configuration"


def _print_last_line(message: str) -> None:
    """Flush standard output, and print `message` to standard error. Either may be closed."""
    for stream, text in (sys.stdout, ""), (sys.stderr, f"sensord: {message}\n"):
        with suppress(OSError, ValueError, AttributeError):
            stream.write(text)
            stream.flush()


def warn_of_low_memory() -> None:
    """Start a thread that warns once near the memory limit, since the kernel's SIGKILL there cannot be reported."""
    limit = get_available_memory()

    def poll_memory() -> None:
        while (headroom := _LOW_MEMORY_FRACTION * limit - get_resident_memory(include_files=False)) > 0:
            time.sleep(max(headroom / _MAX_ALLOCATION_RATE, _MIN_CHECK_INTERVAL))
        log.warning(
            f"almost out of memory: the kernel kills this process at {limit // MB:,} MB; "
            "allow more, or use a smaller input or lower `limits` in the configuration"
        )

    threading.Thread(target=poll_memory, name="memory", daemon=True).start()


@contextmanager
def unwind_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM and SIGHUP, so that temporary files are removed, then re-raise them.

    The process ends by the signal, without finalizing the interpreter under threads that still run kernels.
    """
    caught: list[int] = []

    def install_handler(signal_number: int, raise_interrupt: Callable[..., Any]) -> None:
        def handle_signal(*arguments: Any) -> None:
            try:
                raise_interrupt(*arguments)
            except KeyboardInterrupt:
                if signal_number in caught or signal_number != signal.SIGINT:
                    signal.signal(signal_number, signal.SIG_DFL)  # a further one ends the process at once
                caught.append(signal_number)
                raise

        signal.signal(signal_number, handle_signal)

    end_pipes_on_interrupt()
    if callable(handler := signal.getsignal(signal.SIGINT)):  # not in a background job
        install_handler(signal.SIGINT, handler)
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # not under nohup
            install_handler(signal_number, signal.default_int_handler)
    sys.unraisablehook = _repeat_discarded_interrupt
    try:
        yield
    finally:
        if caught:
            signal.signal(caught[0], signal.SIG_DFL)
            if caught[0] == signal.SIGINT:
                _print_last_line("interrupted")
            signal.raise_signal(caught[0])


def _repeat_discarded_interrupt(unraisable: Any) -> None:
    """Python discards an exception in a finalizer or a callback, so raise a KeyboardInterrupt again after it."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        threading.Timer(0.01, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    elif not isinstance(unraisable.exc_value, MemoryError):  # the next allocation reports it
        sys.__unraisablehook__(unraisable)
