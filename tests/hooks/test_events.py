"""Events, priorities, timers, notices and streams, through `analyze` and the test kit."""

from collections import Counter

import msgspec
import pytest
from scapy.layers.inet import IP, TCP, UDP

from sensord import analyze, try_plugin
from sensord.hooks import Fact, Plugin, event
from sensord.hooks.notices import MAX_PER_MINUTE
from tests.conftest import ROOT

DEMO = ROOT / "pcaps/demo.pcap"
START = 1_600_000_000


def build_segment(time, port, flags, back=False, seq=0, ack=0):
    ends = [("10.0.0.1", port), ("10.0.0.2", 80)][:: -1 if back else 1]
    packet = IP(src=ends[0][0], dst=ends[1][0]) / TCP(sport=ends[0][1], dport=ends[1][1], flags=flags, seq=seq, ack=ack)
    packet.time = START + time
    return packet


def build_three_connections():
    """One that lasts, one that is refused and one that is ignored."""
    lasting = [
        build_segment(0, 1, "S"),
        build_segment(0.1, 1, "SA", True, ack=1),
        build_segment(0.2, 1, "A", seq=1, ack=1),
    ]
    others = [build_segment(2, 2, "S"), build_segment(2.1, 2, "RA", True, ack=1), build_segment(4, 3, "S")]
    return [
        *lasting,
        *others,
        build_segment(30, 1, "FA", seq=1, ack=1),
        build_segment(30.1, 1, "FA", True, seq=1, ack=2),
    ]


def test_connection_events_are_raised_once_in_zeek_order():
    told = []

    def create_recorder(name):
        return lambda self, c: told.append((c.id.orig_p, name, c.conn_state))

    names = "new_connection", "connection_established", "connection_attempt", "connection_rejected"
    try_plugin(
        type("Order", (Plugin,), {n: create_recorder(n) for n in (*names, "connection_state_remove")}),
        build_three_connections(),
    )
    assert told == [
        (1, "new_connection", "S1"),
        (1, "connection_established", "S1"),
        (2, "new_connection", "REJ"),
        (2, "connection_rejected", "REJ"),
        (3, "new_connection", "S0"),
        (2, "connection_state_remove", "REJ"),
        (3, "connection_attempt", "S0"),
        (3, "connection_state_remove", "S0"),
        (1, "connection_state_remove", "SF"),
    ]


def test_objects_and_columns_agree_with_conn_log():
    objects, columns, begun = [], [], Counter()

    class Both(Plugin):
        def new_connection(self, c):
            begun[c.uid] += 1

        def connection_state_remove(self, c):
            objects.append(c)

        def flow_batch(self, batch):
            names = "uid", "orig_h", "resp_p", "conn_state", "local_orig", "duration", "orig_bytes", "service"
            columns.extend(zip(*(batch[name].tolist() for name in names), strict=True))
            assert [c.uid for c in batch.connections(batch["resp_p"] == 22)] == [*batch["uid"][batch["resp_p"] == 22]]

    rows = try_plugin(Both, DEMO).logs["conn"]
    assert len(rows) > 2000 and begun == Counter(row["uid"] for row in rows)
    for c, row, cells in zip(objects, rows, columns, strict=True):
        flat = msgspec.structs.asdict(c) | {f"id.{k}": v for k, v in msgspec.structs.asdict(c.id).items()}
        assert row.items() <= flat.items()
        assert cells == (
            c.uid,
            c.id.orig_h,
            c.id.resp_p,
            c.conn_state,
            c.local_orig,
            c.duration,
            c.orig_bytes,
            c.service,
        )


def test_flow_scored_verdicts_match_incidents():
    class Flagged(Plugin):
        def flow_scored(self, c, verdict):
            self.counts["flagged"] += verdict.family != "benign" and verdict.score > 0.5

    summary = analyze(DEMO, plugins=[Flagged]).summary
    assert summary["plugins"]["Flagged"]["counts"]["flagged"] == summary["alerts"] > 1000


def test_higher_priorities_run_first_across_plugins():
    order = []

    def create_plugin(priority):
        handler = event(priority=priority)(lambda self: order.append(priority))
        return type(f"At{priority}", (Plugin,), {"sensord_init": handler})

    analyze(build_three_connections(), plugins=[create_plugin(-5), create_plugin(0), create_plugin(7)])
    assert order == [7, 0, -5]


def test_timers_interleave_with_events_in_network_time():
    told = []

    class Clock(Plugin):
        def sensord_init(self):
            self.every(10, self._record_event, "tick")
            self.schedule(1000, self._record_event, "left over")

        def connection_rejected(self, c):
            self.schedule(c.ts + 15 - self.network_time, self._record_event, c.id.orig_p)

        def _record_event(self, what):
            told.append((what, round(self.network_time - START, 3)))

    try_plugin(Clock, build_three_connections())
    assert told == [("tick", 10), (2, 17), ("tick", 20), ("tick", 30), ("left over", 30.1)]


def test_a_repeating_timer_skips_a_gap_of_years():
    class Ticks(Plugin):
        def sensord_init(self):
            self.every(1, lambda: self.counts.update(["ticks"]))

    assert try_plugin(Ticks, [build_segment(0, 1, "S"), build_segment(10**8, 2, "S")]).counts["ticks"] <= 2


def test_packet_gets_only_what_its_filter_matches():
    got = []

    class Syns(Plugin):
        @event(filter="tcp[13] == 2")
        def packet(self, packet):
            got.append((packet[TCP].sport, packet.time - START, self.network_time - START))

    try_plugin(Syns, build_three_connections())
    assert got == [(1, 0, 0), (2, 2, 2), (3, 4, 4)]


def test_unknown_protocol_is_raised_once():
    packets = []
    for number in range(600):
        body = b"\x7e\x91" + bytes([number % 3]) + number.to_bytes(2) + b"\x00\x04" + (number * 37 % 900).to_bytes(4)
        packets.append(IP(src="10.0.0.1", dst="10.0.0.2") / UDP(sport=30000 + number // 10, dport=7777) / body)
        packets[-1].time = START + number
    told = []

    class Learned(Plugin):
        def unknown_protocol(self, protocol):
            told.append(protocol)

    try_plugin(Learned, packets)
    assert [(protocol.transport, protocol.ports) for protocol in told] == [("udp", [7777])]


def test_notice_policy_runs_before_publication(tmp_path):
    told = []

    class Policy(Plugin):
        def notice_policy(self, incident):
            incident.severity = 4
            incident.evidence.append(Fact("ours\x1b[31m\n"))
            return incident.family != "port_scan"

        def incident(self, incident):
            told.append((incident.family, incident.severity))
            incident.family = "spoilt"

    analysis = analyze(DEMO, tmp_path, plugins=[Policy])
    assert {i.family for i in analysis.incidents} == {"syn_flood", "brute_force", "dns_tunnel"}
    assert {severity for _, severity in told} == {4} and "port_scan" not in dict(told)
    assert {(i.severity, i.evidence[-1].text) for i in analysis.incidents} == {(4, "ours\\x1b[31m\\n")}
    assert analysis.summary["incidents"] == 3 and "port_scan" not in (tmp_path / "eve.json").read_text()


def test_revisions_stay_consecutive_after_veto():
    told = []

    class Picky(Plugin):
        def notice_policy(self, incident):
            return incident.family == "port_scan" and incident.revision == 2

        def incident(self, incident):
            told.append((incident.revision, incident.state))

    try_plugin(Picky, DEMO)
    assert told == [(1, "open"), (2, "closed")]


def test_notices_are_suppressed_and_join_conn_log():
    class Noisy(Plugin):
        def new_connection(self, c):
            self.notice("Seen", "once a pair", conn=c)
            self.notice("Timed", "again after 3 s", src=c.id.orig_h, suppress_for=3)

    trial = try_plugin(Noisy, build_three_connections())
    assert Counter(notice.note for notice in trial.notices) == {"Seen": 1, "Timed": 2}
    assert trial.counts["notices suppressed"] == 3
    (row,) = (row for row in trial.logs["notice"] if row["note"] == "Sensord::Seen")
    assert row["uid"] == next(conn["uid"] for conn in trial.logs["conn"] if conn["id.orig_p"] == 1)


def test_recursive_notices_stop_at_rate_limit():
    class Echo(Plugin):
        def sensord_init(self):
            self.schedule(1000, self.notice, "First", "")

        def incident(self, incident):
            self.notice("Again", "", identifier=incident.id)

    trial = try_plugin(Echo, build_three_connections())
    assert len(trial.notices) == MAX_PER_MINUTE and trial.counts["notices over the limit"] == 1


@pytest.mark.parametrize("row", [{"n": "seven"}, {"host": "nowhere"}, {"other": 1}])
def test_log_stream_rejects_unknown_columns_and_wrong_types(row):
    class Writer(Plugin):
        cells: dict

        def sensord_init(self):
            self.log_stream("mine", n="count", host="addr", tags="set[string]").write(**self.cells)

    good = {"n": 7, "tags": ["a,b"]}
    assert try_plugin(Writer, build_three_connections(), cells=good).logs["mine"] == [good]
    with pytest.raises(AssertionError, match="failed 1 times"):
        try_plugin(Writer, build_three_connections(), cells=row)
