"""Tests wait for conditions, never for fixed times. The timeout only ends a test that has failed."""

import json
import time

TIMEOUT_SECONDS = 300  # seconds: enough to compile every kernel on a busy machine


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.05)
    return value


def read_json_lines(path):
    """Return the complete lines of a log that may be missing or still being written."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [*map(json.loads, lines)]
