"""The command line: one thin module per command. Each imports its machinery lazily, so that help is instant."""

import gc
import os
import sys

from sensord.cli.termination import report_errors, unwind_on_signals, warn_of_low_memory
lazy from sensord.cli.commands import app  # an interrupt during this import is reported like any other


def main() -> None:
    gc.set_threshold(500_000)  # starting up makes about half as many objects, and no garbage
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own allocator retains tens of megabytes
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or its idle threads spin for a tenth of a second
    try:
        with report_errors(), unwind_on_signals():
            warn_of_low_memory()
            app()
    finally:
        if "torch" not in sys.modules:  # whose extensions would report leaks
            gc.freeze()  # skips a 0.1 s garbage collection at exit
