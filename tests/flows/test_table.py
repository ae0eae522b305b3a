"""Test eviction from a full flow table, and timeouts while no packets arrive."""

import numpy as np
import pytest

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.records import FRAME, SECOND, Frames
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Limits
from sensord.flows.meter import Meter
from sensord.flows.records import CONNECTION, SNAPSHOT
from tests.packets import ACK, START, SYN, Packet, build_conversation, export_flows, read_connections, save_capture


@pytest.mark.parametrize("answered", [False, True])
def test_flood_does_not_evict_established_connection(answered, tmp_path):
    flood = []
    for number in range(3000):
        flood.append(Packet(0.041 + number / 1e6, src=f"10.1.{number >> 8}.{number & 255}", flags=SYN))
        flood += [flood[-1].build_reply(flood[-1].time, flags=SYN | ACK, ack=1)] * answered
    conversation = build_conversation()
    path, config = (
        save_capture(tmp_path / "x", [*conversation[:5], *flood, *conversation[5:]]),
        Config(limits=Limits(64, 16)),
    )
    first, *rest = read_connections(path, config=config)
    assert first["history"] == "ShADdFf"
    assert [row["history"] for row in rest] == ["Sh" if answered else "S"] * 3000
    text, counts = export_flows(path, "eve", config=config)
    assert 2900 < counts.evicted["flows"] == text.count('"reason":"forced"')


def test_long_flow_emits_early_snapshot_and_ends_on_idle_timeout(tmp_path):
    stats, meter = CaptureStats(), Meter(SNAPSHOT | CONNECTION)
    decoder = Decoder(stats)
    (frames,) = CaptureInput(save_capture(tmp_path / "x", [Packet(n / 10, protocol=17) for n in range(300)]), stats)
    (busy,) = meter.process_batch(decoder.decode_batch(frames))
    assert busy.records["record_flags"].tolist() == [SNAPSHOT] * 2
    assert busy.records["network_time"][0] - START < 1.2 * SECOND
    tick = Frames(np.empty(0, np.uint8), np.empty(0, FRAME), now=START + 100 * SECOND)
    (silent,) = meter.process_batch(decoder.decode_batch(tick))
    assert silent.records["record_flags"][-1] & CONNECTION
    assert meter.in_use == 0
