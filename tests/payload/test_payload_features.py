"""Test the payload features and the windowed features derived from them."""

import pytest
from scapy.layers.dns import DNS, DNSQR

from pcaps.protocols import logins, tls
from pcaps.wire.random_source import RandomSource
from sensord.schema.features import ALL
from tests.flows.test_properties import read_snapshots
from tests.packets import ACK, PSH, SYN, Packet, build_conversation, save_capture

FIREFOX = b"User-Agent: Mozilla/5.0 Firefox\r\n"


@pytest.fixture
def last_snapshot(tmp_path):
    def extract_last_snapshot(packets):
        return dict(
            zip(ALL, read_snapshots(save_capture(tmp_path / "x", sorted(packets)), 1 << 20)[-1].tolist(), strict=True)
        )

    return extract_last_snapshot


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (b"Host: a.example\r\n" + FIREFOX + b"accept-language: en\r\nReferer: /\r\n\r\n", (4, 0, 1, 0)),
        (b"Host: 10.0.0.2:8080\r\n" + FIREFOX + b"\r\n", (2, 1, 0, 1)),
        (b"Host: [2001:db8::1]\r\nUser-Agent: curl/8\r\n\r\n", (2, 0, 0, 1)),
        (b"Host: 1.example\r\n" + FIREFOX, (-1, -1, -1, 0)),  # the headers are incomplete
    ],
)
def test_http_header_features(last_snapshot, head, expected):
    row = last_snapshot(build_conversation(request=b"GET / HTTP/1.1\r\n" + head))
    assert tuple(row[name] for name in ("header_lines", "false_browser", "has_referer", "by_address")) == expected


@pytest.mark.parametrize(("name", "cut", "expected"), [("a.example", None, 0), ("", None, 1), ("", 90, -1)])
def test_by_address_reflects_sni_presence(last_snapshot, name, cut, expected):
    hello = tls.build_client_hello(RandomSource("hello"), name, True, 1)[:cut]
    assert (
        last_snapshot(build_conversation(request=hello, reply=b"\x16\3\3\0\1\2", dport=443))["by_address"] == expected
    )


@pytest.mark.parametrize(
    "request_with",
    [
        b"GET / HTTP/1.1\r\nHost: a.example\r\nUser-Agent: a long enough name\r\nAuthorization: Basic %d\r\n\r\n",
        b"POST /a/path/that/fills/the/first/bytes/of/the/request HTTP/1.1\r\n\r\nuser=ann&password=%d",
        b'POST /a/path/that/fills/the/first/bytes/of/the/request HTTP/1.1\r\n\r\n{"pwd=": 1, "Pass":"%d"}',
    ],
)
def test_channel_peers_counts_distinct_passwords(last_snapshot, request_with):
    for passwords, different in (range(8), 8), ([7] * 8, 1):
        row = last_snapshot(
            p for n, word in enumerate(passwords) for p in build_conversation(n, 40000 + n, request_with % word)
        )
        assert (row["passwords"], round(row["channel_peers"])) == (1, different)


@pytest.mark.parametrize("service", ["FTP", "TELNET", "POP3", "IMAP", "SMTP", "MYSQL", "POSTGRES", "REDIS", "LDAP"])
@pytest.mark.parametrize("right", [True, False])
def test_failed_login_counts_as_error_reply(last_snapshot, service, right):
    login = getattr(logins, service)
    packets, sent, received = [Packet(0, dport=login.port, flags=SYN, seq=99)], 100, 500
    for number, (request, response) in enumerate(
        login.build_greeting(RandomSource("a")) + login.build_attempt("ann", "secret", right), 1
    ):
        request_packet = packets[0]._replace(time=number / 50, flags=PSH | ACK, seq=sent, ack=received, payload=request)
        sent += len(request)
        packets += (
            request_packet,
            request_packet.build_reply(
                request_packet.time + 0.01, flags=PSH | ACK, seq=received, ack=sent, payload=response
            ),
        )
        received += len(response)
    assert last_snapshot(packets)["error_replies"] == (not right)


def test_names_are_counted_per_zone_case_insensitively(last_snapshot):
    names = ["a.one.co.uk", "b.two.co.uk", "A.One.Co.Uk", "c.example.com", "x.y.one.co.uk"]
    queries = [bytes(DNS(rd=1, qd=DNSQR(qname=name))) for name in names]
    row = last_snapshot(
        Packet(n, sport=5000 + n, dport=53, protocol=17, payload=query) for n, query in enumerate(queries)
    )
    assert (round(row["zone_flows"]), round(row["zone_names"])) == (3, 2)


@pytest.mark.parametrize(("pattern", "neighbours"), [("10.1.1.{}", 19), ("10.1.{}.1", 0)])
def test_neighbour_count_distinguishes_subnet_from_scattered_hosts(last_snapshot, pattern, neighbours):
    row = last_snapshot(Packet(n / 100, dst=pattern.format(n + 1), flags=SYN) for n in range(20))
    assert (round(row["src_service_neighbours"]), row["bare_header"]) == (neighbours, 1)


def test_out_of_order_snapshot_does_not_decay_burst_count(last_snapshot):
    """A second packet delays a connection's first snapshot, so snapshots are not in start order."""
    syns = [Packet(n / 1000, sport=2000 + n, flags=SYN) for n in range(900)]
    again = [syn._replace(time=syn.time + 0.9) for syn in syns[::2]]
    assert last_snapshot([*syns, *again])["dst_burst"] > 600
