"""Logging to standard error: one readable line on a terminal, JSON otherwise."""

import json
import sys
from datetime import UTC, datetime


def _write_entry(level: str, event: str, fields: dict[str, object]) -> None:
    if sys.stderr is None:
        return
    timestamp = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    if sys.stderr.isatty():
        line = " ".join([timestamp, f"[{level}]", event, *(f"{name}={value!r}" for name, value in fields.items())])
    else:
        line = json.dumps(fields | {"event": event, "level": level, "timestamp": timestamp}, default=repr)
    print(line + "\n", end="", file=sys.stderr, flush=True)  # one write, so that threads do not interleave


def info(event: str, **fields: object) -> None:
    _write_entry("info", event, fields)


def warning(event: str, **fields: object) -> None:
    _write_entry("warning", event, fields)
