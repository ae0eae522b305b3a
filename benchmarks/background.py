"""An attack capture merged, in memory, into benign traffic of a hundred times its flows."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sensord.capture.batching import concatenate_frames
from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.records import SECOND, Frames
from sensord.capture.stats import CaptureStats, DeferredCaptureStats
from sensord.config import Config
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.incidents.incident import Incident
from sensord.sources.packets import PacketSource

BACKGROUND_FACTOR, MIN_BACKGROUND_FLOWS, MAX_BACKGROUND_FLOWS = 100, 500, 100_000
_MAX_PACKETS_PER_FLOW = 40  # a capture of bulk transfers adds time, but few flows
_MIX_PACKETS_PER_FLOW = 13
_BATCH_FRAMES = 50_000
_LEAD_TIME = 60 * SECOND


def read_frames(path: Path, max_count: int = 1 << 62) -> Frames:
    """Return the first `max_count` frames of `path`."""
    batches, count = [], 0
    for frames in filter(len, CaptureInput(path, DeferredCaptureStats())):
        batches.append(concatenate_frames([frames]))  # a copy, since the reader may reuse its buffer
        if (count := count + len(frames)) >= max_count:
            break
    return concatenate_frames(batches)[:max_count]


def shift_frames(frames: Frames, start: int) -> Frames:
    records = frames.records.copy()
    records["time"] += start - records["time"][0]
    return Frames(frames.data, records)


class Background:
    """Real benign captures with their own addresses, which an attack may share. Beyond them, a prefix of `mix`."""

    def __init__(self, flow_counts: Mapping[Path, int], mix: Path) -> None:
        captures = ((read_frames(path), count) for path, count in flow_counts.items() if count)
        self._captures = [(frames, count) for frames, count in captures if len(frames) <= _MAX_PACKETS_PER_FLOW * count]
        self._mix = read_frames(mix, MAX_BACKGROUND_FLOWS * _MIX_PACKETS_PER_FLOW)

    def merge_attack(self, path: Path, flow_count: int) -> Frames:
        """Return the frames of `path` among benign captures that start at random times before or during it."""
        attack, rng = read_frames(path), np.random.default_rng(flow_count)
        first, last = attack.records["time"][0], attack.records["time"].max()
        missing_count = int(np.clip(BACKGROUND_FACTOR * flow_count, MIN_BACKGROUND_FLOWS, MAX_BACKGROUND_FLOWS))
        parts = [attack]
        for index in rng.permutation(len(self._captures)):
            frames, count = self._captures[index]
            parts.append(shift_frames(frames, rng.integers(max(first - _LEAD_TIME, 0), last + 1)))
            if (missing_count := missing_count - count) <= 0:
                break
        else:
            parts.append(shift_frames(self._mix[: missing_count * _MIX_PACKETS_PER_FLOW], first))
        merged = concatenate_frames(parts)
        return Frames(merged.data, merged.records[np.argsort(merged.records["time"], kind="stable")])


def analyze_frames(frames: Frames, model: Model) -> tuple[list[Incident], int]:
    """Return the last revision of each incident in `frames`, and the number of flows."""
    config, stats = Config(), CaptureStats()
    batches = (frames[start : start + _BATCH_FRAMES] for start in range(0, len(frames), _BATCH_FRAMES))
    engine = Engine(PacketSource(Decoder(stats).decode_batches(batches), config, stats), model, config)
    incidents = {incident.id: incident for result in engine.run() for incident in result.incidents}
    return [*incidents.values()], engine.get_summary()["flows"]
