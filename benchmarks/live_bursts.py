"""Compare the incidents of the live meter, which scores bursts of probes early, with those of the offline meter.

    python -m benchmarks.live_bursts

It reads the reference captures from files, in batches as short as a live link's. Nothing is sent.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.splits import read_reference_captures
from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.records import ACK, RST, SECOND, SYN, Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Limits
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.flows.meter import Meter
from sensord.flows.probe_bursts import LiveMeter
from sensord.flows.records import CONNECTION, SNAPSHOT
from sensord.sources.packets import PacketSource

BATCH_DURATION = SECOND // 20
CONFIG = Config(limits=Limits(flows=1 << 17, active_flows=1 << 16, analyzer_mb=64, channels=1 << 14))


def read_short_batches(path: Path) -> Iterator[Packets]:
    """End a batch after each BATCH_DURATION that has a packet that may be a probe or its reply."""
    stats = CaptureStats()
    for packets in Decoder(stats).decode_batches(CaptureInput(path, stats)):
        records = packets.records
        intervals = records["network_time"] // BATCH_DURATION
        is_probe = (records["payload_length"] == 0) & (records["flags"] & (SYN | RST | ACK) != ACK)
        for part in filter(len, np.split(records, intervals.searchsorted(np.unique(intervals[is_probe]), "right"))):
            yield Packets(packets.frames, part, int(part["network_time"][-1]))


def has_early_snapshots(path: Path) -> bool:
    meter = LiveMeter(SNAPSHOT | CONNECTION, CONFIG.limits, emit_stream_events=False)
    return any(flows.stream_events is not None for flows in meter.process_batches(read_short_batches(path)))


def list_incidents(path: Path, meter_type: type[Meter], model: Model) -> Counter[tuple[str, str]]:
    """Return the family and source of each incident of severity 1 to 3."""
    engine = Engine(PacketSource(read_short_batches(path), CONFIG, CaptureStats(), meter_type), model, CONFIG)
    last_revisions = {incident.id: incident for result in engine.run() for incident in result.incidents}
    return Counter((each.family, each.src) for each in last_revisions.values() if each.severity < 4)


def main() -> None:
    model, counts = Model.load(), Counter[str]()
    for capture in read_reference_captures():
        kind = "benign" if capture.label == "benign" else "attack"
        try:
            has_bursts = has_early_snapshots(capture.path)
        except SensordError:
            counts["unreadable"] += 1
            continue
        counts[f"{kind} captures"] += 1
        if has_bursts:
            offline, live = (list_incidents(capture.path, each, model) for each in (Meter, LiveMeter))
            counts.update({f"{kind} with bursts": 1, f"{kind} changed": offline != live})
            if offline != live:
                print(f"{capture.path.name} ({capture.label}): adds {[*live - offline]}, loses {[*offline - live]}")
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
