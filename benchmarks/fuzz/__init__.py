"""Fuzz targets, one for each kind of file that sensord parses and one for each application analyzer.

A target is constructed from a working directory and the seed captures. Each call with a seeded `Random` generates one
case and runs it. A `SensordError` is a valid rejection; any other exception is a failure.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.fuzz import analyzers, captures, stored, texts
from sensord.analyzers.registry import ANALYZERS
from sensord.errors import SensordError

Target = Callable[[random.Random], None]
TARGETS: dict[str, Callable[[Path, list[Path]], Target]] = {
    "containers": captures.ContainerTarget,
    "decoders": captures.DecoderTarget,
    "payload": captures.PayloadTarget,
    "logs": texts.LogTarget,
    "profiles": texts.ProfileTarget,
    "models": stored.ModelTarget,
    "state": stored.DaemonStateTarget,
    "incidents": texts.IncidentTarget,
    "tables": texts.TableTarget,
    **{f"analyzer-{analyzer.name}": partial(analyzers.AnalyzerTarget, [analyzer]) for analyzer in ANALYZERS},
    "analyzer-all": partial(analyzers.AnalyzerTarget, ANALYZERS),
    "analyzer-link": analyzers.LinkTarget,
}


def is_accepted(target: Target, seed: int, case: int) -> bool:
    try:
        target(random.Random(f"{seed} {case}"))
    except SensordError:
        return False
    return True
