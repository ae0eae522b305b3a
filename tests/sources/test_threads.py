"""The merged output of several meter threads must equal that of one `PacketSource`."""

from pathlib import Path

import numpy as np
import pytest

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from sensord.config import Config, Limits
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.engine.features import FeatureExtractor
from sensord.errors import SensordError
from sensord.flows import meter
from sensord.flows.cic import STATISTICAL_FEATURES
from sensord.sources.packets import PacketSource
from sensord.sources.split.threads import ThreadedSource

DEMO = Path(__file__).parents[2] / "pcaps/demo.pcap"
MODEL = Model.load()


def create_source(path, thread_count=0, block_bytes=1 << 21, config=None):
    config, stats = config or Config(), CaptureStats()
    if not thread_count:
        return PacketSource.from_captures(path, config, block_bytes)
    packets = Decoder(stats).decode_batches(CaptureInput(path, stats, block_bytes))
    return ThreadedSource(packets, config, stats, thread_count)


def run_engine(*arguments):
    engine = Engine(create_source(*arguments), MODEL, Config())
    results = list(engine.run())
    incidents = [incident for result in results for incident in result.incidents]
    return np.concatenate([result.features for result in results]), incidents, engine.get_summary()


def assert_same(single, threaded):
    np.testing.assert_array_equal(single[0], threaded[0])
    assert single[1:] == threaded[1:]


@pytest.mark.parametrize(("count", "block_bytes"), [(1, 1 << 21), (2, 1 << 21), (3, 20_000), (7, 300_000)])
def test_threaded_features_and_incidents_match_single(count, block_bytes):
    single = run_engine(DEMO)
    assert single[1]
    assert_same(single, run_engine(DEMO, count, block_bytes))


def test_threaded_cic_statistics_match_single():
    def extract_features(thread_count):
        extractor = FeatureExtractor(create_source(DEMO, thread_count), Config(), sorted(STATISTICAL_FEATURES), {})
        return np.concatenate([batch.matrix for batch in extractor.extract_batches()])

    single = extract_features(0)
    assert single[:, sorted(STATISTICAL_FEATURES).index("fwd_bytes")].any()
    np.testing.assert_array_equal(extract_features(3), single)


def test_order_holds_when_a_tick_spans_many_batches_of_records(monkeypatch):
    single = run_engine(DEMO)
    monkeypatch.setattr(meter, "RECORDS_PER_BATCH", 16)
    assert_same(single, run_engine(DEMO, 3))


def test_real_captures(shared):
    captures = sorted(path for path in (shared / "captures").rglob("*.pcap*") if path.stat().st_size < 2_000_000)
    assert len(captures) > 100
    for capture in captures[::24]:
        assert_same(run_engine(capture), run_engine(capture, 3))


def test_segments_keep_payload_and_order_relative_to_snapshots():
    def list_events(source):
        for batch in source.read_batches():
            flows, start = batch.flows, 0
            packets = flows.packets.records[flows.payload_segments["packet"]]
            for snapshot in [*flows.records[batch.snapshot_indices], None]:
                end = len(packets) if snapshot is None else snapshot["preceding_segment_count"]
                for packet in packets[start:end]:
                    yield flows.packets.frames.data[packet["payload_offset"] :][: packet["payload_captured"]].tobytes()
                start = end
                if snapshot is not None:
                    yield snapshot["ports"].tolist()

    expected = list(list_events(create_source(DEMO, 0, 100_000)))
    assert len(expected) > 1000
    assert list(list_events(create_source(DEMO, 3, 100_000))) == expected


def collect_application_rows(source):
    rows = {}
    for batch in source.read_batches():
        for path, records in batch.application_records.items():
            rows.setdefault(path, []).extend(records.to_dicts())
    return rows, source.analyzer_counters


def test_application_records_match_single(shared):
    captures = [DEMO]
    for pattern in "*dhcp*.pcap*", "*tls*.pcap*", "*quic*.pcap*":
        captures += sorted(path for path in (shared / "captures").rglob(pattern) if path.stat().st_size < 500_000)[:3]
    paths = set()
    for capture in captures:
        expected = collect_application_rows(create_source(capture))
        assert collect_application_rows(create_source(capture, 3, 20_000)) == expected
        paths |= expected[0].keys()
    assert paths >= {"dns", "http", "ssl", "x509", "dhcp", "dhcp_message", "mac_binding"}


def test_threads_share_the_configured_table():
    source = create_source(DEMO, 4, 100_000, Config(limits=Limits(flows=64, active_flows=16)))
    for batch in source.read_batches():
        assert source.flow_count <= 64
        assert batch.flows.records["table_index"].max(initial=0) < 64
    assert source.evicted_count > 0


def test_input_error_propagates_to_caller():
    with pytest.raises(SensordError, match="not a pcap"):
        run_engine(Path(__file__), 2)
