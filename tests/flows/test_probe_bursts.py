"""The live meter emits a fast scan's snapshots at once, and those of similar benign traffic after the usual delay."""

import numpy as np
import pytest

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.records import SECOND
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Limits
from sensord.flows.meter import Meter
from sensord.flows.probe_bursts import MAX_EARLY_SNAPSHOTS, LiveMeter
from sensord.flows.records import CONNECTION, SNAPSHOT
from sensord.sources.split.threads import ThreadedSource
from tests.packets import ACK, FIN, RST, START, SYN, Packet, build_capture

ACCEPTED, REFUSED = SYN | ACK, RST | ACK


class PacketWithOptions(Packet):
    """It has the TCP options of Windows: MSS, window scale and SACK."""

    def build_transport(self):
        header = super().build_transport()
        return header[:12] + b"\x80" + header[13:] + bytes.fromhex("020405b4 01030308 01010402")


def build_probes(count, reply_flags, vary="dport", interval=0.001, round_trip=0.0001, first=1, flags=SYN, is_raw=False):
    """Return `count` connection attempts that differ in `vary`, and their replies unless `reply_flags` is None."""
    packets, packet_type = [], Packet if is_raw else PacketWithOptions
    for number in range(first, first + count):
        target = {"dport": number} if vary == "dport" else {"dst": f"10.1.{number >> 8}.{number & 255}"}
        packets.append(probe := packet_type((number - first) * interval, sport=30000 + number, flags=flags, **target))
        if reply_flags is not None:
            packets.append(probe.build_reply(probe.time + round_trip, flags=reply_flags, ack=1))
    return packets


def read_flow_records(meter_type, packets, path):
    """Return the records of `packets`, in batches of 10, and each record's delay after its connection's start."""
    path.write_bytes(build_capture(sorted(packets, key=lambda packet: packet.time)))
    stats, meter = CaptureStats(), meter_type(SNAPSHOT | CONNECTION, Limits(4096, 2048), True)
    frames = (batch[start : start + 10] for batch in CaptureInput(path, stats) for start in range(0, len(batch), 10))
    batches = meter.process_batches(Decoder(stats).decode_batches(frames))
    records = np.concatenate([flows.records.copy() for flows in batches])
    return records, records["network_time"] - records["connection"]["start"]


@pytest.mark.parametrize(
    ("packets", "expected_count"),
    [
        pytest.param(build_probes(40, REFUSED), 40, id="closed ports"),
        pytest.param(build_probes(40, REFUSED, "dst"), 40, id="refused sweep"),
        pytest.param(build_probes(150, None), 150, id="filtered ports"),
        pytest.param(build_probes(150, None, flags=FIN, is_raw=True), 150, id="FIN scan"),
        pytest.param(build_probes(150, None, "dst", is_raw=True), 150, id="SYN sweep of a scanner"),
        pytest.param(build_probes(150, None, "dst"), 0, id="unanswered connections of an operating system"),
        pytest.param(build_probes(400, ACCEPTED, "dst", round_trip=0.01, is_raw=True), 0, id="half-open checks"),
        pytest.param(build_probes(1000, None), MAX_EARLY_SNAPSHOTS, id="long scan"),
        pytest.param(build_probes(10, REFUSED), 0, id="few refusals"),
        pytest.param(build_probes(100, REFUSED, interval=0.05), 0, id="slow scan"),
        pytest.param(build_probes(200, ACCEPTED, "dst", round_trip=0.3), 0, id="crawler"),
        pytest.param(build_probes(50, ACCEPTED, round_trip=0.3), 0, id="ports of a distant server"),
        pytest.param(build_probes(400, ACCEPTED, round_trip=0.01), 0, id="passive FTP"),
        pytest.param(build_probes(50, REFUSED, "dst") + build_probes(50, ACCEPTED, "dst", first=99), 0, id="P2P"),
    ],
)
def test_early_snapshot_count(packets, expected_count, tmp_path):
    records, delays = read_flow_records(LiveMeter, packets, tmp_path / "probes.pcap")
    expected_records, _ = read_flow_records(Meter, packets, tmp_path / "probes.pcap")
    is_early = delays < SECOND // 4
    assert (is_early.sum(), (delays[~is_early] >= SECOND).all()) == (expected_count, True)
    assert (np.diff(records["connection"]["start"][records["record_flags"] == SNAPSHOT]) >= 0).all()
    for flag in SNAPSHOT, CONNECTION:  # no record is lost or repeated
        ports, expected_ports = (each["ports"][each["record_flags"] & flag > 0] for each in (records, expected_records))
        assert {*map(tuple, ports)} == {*map(tuple, expected_ports)}
        assert len(ports) == len(expected_ports)


@pytest.mark.parametrize("vary", ["dport", "dst"])
def test_threads_yield_early_snapshots_with_their_own_batch(vary, tmp_path):
    (path := tmp_path / "probes.pcap").write_bytes(build_capture(build_probes(250, None, vary, is_raw=True)))
    stats, config = CaptureStats(), Config(limits=Limits(4096, 2048))
    source = ThreadedSource(Decoder(stats).decode_batches(CaptureInput(path, stats)), config, stats, 2, LiveMeter)
    times = [batch.flows.network_time for batch in source.read_batches() for _ in batch.snapshot_indices]
    assert times == [START + 249_000] * 250
