"""The analyzers under load shedding, which removes the payloads of whole batches."""

import random

from sensord.capture.inputs import CaptureInput
from sensord.capture.live.clock import SteadyClock
from sensord.capture.live.interfaces import LiveFrames
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.sources.live import LiveSource
from tests.identity import traffic
from tests.packets import save_capture


def read_rows(path, get_ring_fill):
    frames = [batch[index : index + 1] for batch in CaptureInput(path, CaptureStats()) for index in range(len(batch))]
    batches = (LiveFrames(each.data, each.records, 0, each.records["offset"] * 0) for each in frames)
    source = LiveSource(batches, Config(), SteadyClock(), get_ring_fill)
    records = (records for batch in source.read_batches() for records in batch.application_records.values())
    return [row for each in records for row in each.to_dicts()], source.analyzer_counters


def test_shed_payloads_become_gaps_and_expose_no_secret(tmp_path):
    path = save_capture(tmp_path / "traffic.pcap", traffic.build_secret_packets())
    all_rows, counters = read_rows(path, lambda: 0.0)
    assert counters["gaps"] == 0
    for seed in range(6):
        generator = random.Random(seed)
        rows, counters = read_rows(path, lambda generator=generator: float(generator.random() < 0.25))
        assert 0 < len(rows) < len(all_rows) and counters["gaps"] > 0
        assert not any(secret.decode() in repr(rows) for secret in traffic.SECRET_FORMS)
