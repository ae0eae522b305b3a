"""The top talkers, histograms and host activity that report.html plots."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sensord.capture.histogram import BIN_COUNT, TrafficHistogram
from sensord.capture.records import PACKET
from sensord.flows.summaries import SUMMARY
from sensord.sinks.report.activity import LEVEL_COUNT, ZERO_LEVEL
from sensord.sinks.report.top_talkers import TABLE_SIZES, TopTalkers


def test_top_talkers_retain_heavy_hitters_during_flood():
    flows = np.zeros(400_000, SUMMARY)
    flows["orig_h"]["low"], flows["resp_h"]["low"], flows["orig_frame_bytes"] = np.arange(len(flows)) + 10, 1, 60
    flows["orig_h"]["low"][::40_000], flows["orig_frame_bytes"][::40_000] = 2, 10**6
    top_talkers = TopTalkers()
    top_talkers.add_connections(flows)
    top_entries = top_talkers.get_top_entries()
    assert [(host["address"]["low"], host["flows"]) for host in top_entries.hosts[:2]] == [(1, 400_000), (2, 10)]
    assert not top_entries.is_exact and len(top_entries.hosts) <= TABLE_SIZES[0]


@given(st.lists(st.lists(st.integers(0, 1 << 52) | st.integers(0, 5000), max_size=30), min_size=1, max_size=4))
def test_histogram_counts_every_packet_in_its_bin(points):
    merged = TrafficHistogram()
    for times in points:
        packets, histogram = np.zeros(len(times), PACKET), TrafficHistogram()
        packets["time"] = times
        histogram.add_packets(packets)
        merged.merge_histogram(histogram)
    times = [time for times in points for time in times]
    starts, counts = merged.get_nonempty_bins()
    assert dict(zip(starts, counts[:, 0], strict=True)) == Counter(
        time >> merged.shift << merged.shift for time in times
    )
    assert merged.shift == 0 or (max(times) >> merged.shift - 1) - (min(times) >> merged.shift - 1) >= BIN_COUNT


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), *[st.integers(0, 1 << 40)] * 2), max_size=9), max_size=4))
def test_host_activity_has_bytes_of_each_flow_in_its_bins(batches):
    top_talkers = TopTalkers()
    for batch in filter(None, batches):
        flows = np.zeros(len(batch), SUMMARY)
        flows["orig_h"]["low"], flows["start"], durations = np.transpose(batch)
        flows["resp_h"]["low"], flows["end"], flows["orig_frame_bytes"] = 9, flows["start"] + durations, 10**6
        top_talkers.add_connections(flows)
    hosts, *_, activity, _ = top_talkers.get_top_entries()
    for host, offset, peak, levels in zip(hosts, activity.offsets, activity.peaks, activity.levels, strict=True):
        starts = [start for batch in batches for client, start, _ in batch if host["address"]["low"] in (client, 9)]
        total = sum(ord(level) - ZERO_LEVEL for level in levels) * peak / LEVEL_COUNT
        assert offset == (min(starts) - activity.start) // activity.step
        assert -100 <= total - len(starts) * 10**6 <= 100 + len(levels) * peak / LEVEL_COUNT  # levels round up
