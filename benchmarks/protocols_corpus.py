"""Labelled messages for fitting and scoring the protocol learner, and their splits.

The core set is `protocols/` of the reference data. The others are extracted from its captures once, and cached.
"""

import gzip
import json
import os
from pathlib import Path

from benchmarks.protocols_dissection import extract_protocols
from benchmarks.protocols_fields import ADDITIONAL_PROTOCOLS, TEST_PROTOCOLS
from benchmarks.splits import REFERENCE_DIRECTORY
from sensord.inference.messages import MIN_MESSAGES, Messages

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "sensord-benchmarks" / "protocols-3"
MIN_SCORED_MESSAGES = 20


def read_split(split):
    """Return the messages of each protocol in `split`.

    "test" is a third of the scored protocols: nothing is fitted or tuned on them, and their errors are not read.
    "development" is the other scored protocols, which include "core". "auxiliary" protocols are only fitted on.
    """
    if split == "core":
        return _read_protocols(REFERENCE_DIRECTORY / "protocols")
    if not CACHE_DIRECTORY.is_dir():
        _write_protocols(extract_protocols())
    splits = {"test": {}, "development": read_split("core"), "auxiliary": {}}
    for name, rows in _read_protocols(CACHE_DIRECTORY).items():
        is_scored = name in ADDITIONAL_PROTOCOLS and len(rows) >= MIN_SCORED_MESSAGES
        splits["test" if name in TEST_PROTOCOLS else "development" if is_scored else "auxiliary"][name] = rows
    return splits[split]


def to_messages(rows):
    payloads = [bytes.fromhex(row["hex"]) for row in rows]
    return Messages.from_payloads(payloads, (row["to_server"] for row in rows), (row["flow"] for row in rows))


def _read_protocols(directory):
    files = sorted(directory.glob("*.jsonl.gz"))
    return {
        file.name.split(".")[0]: list(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()))
        for file in files
    }


def _write_protocols(protocols):
    CACHE_DIRECTORY.mkdir(parents=True)
    for name, rows in protocols.items():
        if len(rows) >= MIN_MESSAGES:
            (CACHE_DIRECTORY / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
