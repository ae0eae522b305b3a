"""The summary of an analysis, summed over its capture points."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sensord.capture.points import CaptureFile
from sensord.capture.stats import CaptureStats
from sensord.capture.times import to_datetime
from sensord.version import __version__


def merge_summaries(
    point_summaries: Sequence[dict[str, Any]], stats: CaptureStats, inputs: list[dict[str, Any]]
) -> dict[str, Any]:
    """Merge each capture point's `Engine.get_summary` with `stats`, which covers all of them."""
    counts = asdict(stats) | {"skipped": dict(stats.skipped)}
    del counts["bytes_read"]
    return (
        _merge_values(point_summaries)
        | counts
        | {"capture_points": len(point_summaries), "inputs": inputs, "version": __version__}
    )


def describe_input(capture: CaptureFile, point: int, include_hash: bool) -> dict[str, Any]:
    description: dict[str, Any] = {
        "path": capture.name,
        "point": point,
        "bytes": capture.size,
        "packets": capture.packets,
    }
    if capture.packets:
        description |= {"first_seen": to_datetime(capture.earliest), "last_seen": to_datetime(capture.latest)}
    if capture.problem:
        description["problem"] = capture.problem.encode(errors="replace").decode()
    if include_hash and capture.path.is_file():
        with capture.path.open("rb") as file:
            description["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return description


def _merge_values(values: Sequence[Any]) -> Any:
    """Sum integers, also in dictionaries and lists of integers. Concatenate other lists; otherwise take the first."""
    first = values[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for table in values for key in table)
        return {key: _merge_values([table[key] for table in values if key in table]) for key in keys}
    if isinstance(first, list):
        is_count_list = first and isinstance(first[0], int)
        return [*map(sum, zip(*values, strict=True))] if is_count_list else [item for items in values for item in items]
    return sum(values) if type(first) is int else first
