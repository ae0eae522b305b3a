"""The analyzer stage with DNS, HTTP, files and TLS: reassembly, secrets, caps and agreement with Zeek."""

import gzip
import hashlib
import random
import ssl
import struct
import zlib
from collections import defaultdict
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.application_agreement import compare_with_zeek
from sensord.analyzers import dns_wire, files, http, http_headers, reassembly
from sensord.analyzers.stage import AnalyzerStage, analyze_capture
from sensord.capture.records import ACK, SYN
from tests.packets import Packet, read_connections, save_capture

EXECUTABLE = b"MZ" + random.Random(0).randbytes(40_000)
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


def build_client_hello(server_name):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()


CLIENT_HELLO = build_client_hello("inner.example")
TURNS = [
    b"GET /a.exe HTTP/1.1\r\nHost: a.example\r\n\r\nHEAD /b HTTP/1.1\r\nHost: b.example\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    + b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (EXECUTABLE[:7], EXECUTABLE[7:], b""))
    + b"HTTP/1.1 404 Not Found\r\nContent-Length: 9\r\n\r\n",
    b"POST /c HTTP/1.1\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
    b"CONNECT inner.example:443 HTTP/1.1\r\n\r\n",
    b"HTTP/1.1 200 Connection established\r\n\r\n",
    CLIENT_HELLO,
]


def build_connection(turns, rng=None, segment_bytes=1400):
    """Return the packets of alternating client and server `turns`; `rng` cuts, overlaps and shuffles each turn."""
    client = Packet(0, dport=4321, flags=SYN, seq=2**32 - 50)
    senders, sequences = [client, client.build_reply(0)], [client.seq + 1, 501]
    packets = [client, client.build_reply(0, flags=SYN | ACK, seq=500, ack=sequences[0])]
    for index, data in enumerate(turns):
        side, starts = index % 2, {*range(0, len(data), segment_bytes)}
        if rng:
            starts |= {rng.randrange(min(len(data), rng.choice((12, 200, len(data))))) for _ in range(20)}
        bounds = list(zip(sorted(starts), [*sorted(starts)[1:], len(data)], strict=True))
        if rng:
            bounds += [(start, end + rng.randrange(30)) for start, end in rng.choices(bounds, k=5)]
            rng.shuffle(bounds)
        sender = senders[side]._replace(time=index + 1, flags=ACK, ack=sequences[1 - side])
        packets += [sender._replace(seq=sequences[side] + start, payload=data[start:end]) for start, end in bounds]
        sequences[side] += len(data)
    return packets


@pytest.fixture(scope="module")
def analyze_packets(tmp_path_factory):
    path = tmp_path_factory.mktemp("analyzers") / "input.pcap"

    def analyze_packets(packets, **options):
        stage, records = AnalyzerStage(), defaultdict(list)
        for batches in analyze_capture(save_capture(path, packets), stage, **options):
            for name, batch in batches.items():
                assert batch.to_frame().to_dicts() == batch.to_dicts()
                records[name] += batch.to_dicts()
        return records, stage

    return analyze_packets


def test_transactions_files_and_tunnel_are_recorded(analyze_packets, tmp_path):
    records, stage = analyze_packets(build_connection(TURNS))
    assert [(row["method"], row["uri"], row["status_code"], row["response_body_len"]) for row in records["http"]] == [
        ("GET", "/a.exe", 200, len(EXECUTABLE)),
        ("HEAD", "/b", 404, 0),
        ("POST", "/c", 200, 0),
        ("CONNECT", "inner.example:443", 200, 0),
    ]
    assert [(row["mime_type"], row["sha256"]) for row in records["files"]] == [
        ("application/x-dosexec", hashlib.sha256(EXECUTABLE).hexdigest()),
        ("text/plain", None),
    ]
    assert [row["server_name"] for row in records["ssl"]] == ["inner.example"]
    assert stage.heap_bytes == 0
    (connection,) = read_connections(save_capture(tmp_path / "input.pcap", build_connection(TURNS)))
    assert {row["uid"] for rows in records.values() for row in rows} == {connection["uid"]}


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([2048, 1 << 20]))
def test_records_do_not_depend_on_segmentation_or_batch_size(analyze_packets, seed, block_bytes):
    expected = analyze_packets(build_connection(TURNS))[0]
    assert analyze_packets(build_connection(TURNS, random.Random(seed)), block_bytes=block_bytes)[0] == expected


def test_lost_segment_cancels_hash_but_not_later_transactions(analyze_packets):
    packets = build_connection(TURNS)
    del packets[10]
    records, _ = analyze_packets(packets)
    assert [row["status_code"] for row in records["http"]] == [200, 404, 200, 200]
    assert (records["files"][0]["missing_bytes"], records["files"][0]["sha256"]) == (1400, None)


def test_one_direction_without_handshake_is_analyzed(analyze_packets):
    records, _ = analyze_packets(
        [packet for packet in build_connection(TURNS) if packet.payload and packet.dport == 4321]
    )
    assert [(row["uri"], row["status_code"]) for row in records["http"]][:2] == [("/a.exe", None), ("/b", None)]
    assert records["ssl"][0]["server_name"] == "inner.example"


def test_planted_secrets_are_in_no_column(analyze_packets):
    request = (
        b"POST http://bob:SECRET1@a.example/x;jsessionid=SECRET2?q=1&Pass%77ord=SECRET3&api_key=SECRET4"
        b"&next=%2Fy%3Ftoken%3DSECRET5&j=eyJSECRET6&z=2 HTTP/1.1\r\nHost: bob:SECRET7@a.example\r\n"
        b"Referer: https://bob:SECRET8@b.example/?access_token=SECRET9\r\nCookie: a=SECRET10\r\n"
        b"Authorization: Bearer SECRET11\r\nContent-Length: 8\r\n\r\nSECRET12"
    )
    records, _ = analyze_packets(
        build_connection([request, b"HTTP/1.1 200 OK\r\nSet-Cookie: SECRET13\r\n\r\nSECRET14"])
    )
    assert "SECRET" not in repr(records)
    (row,) = records["http"]
    assert (row["referrer"], row["cookie_length"]) == ("https://b.example/?access_token=REDACTED", 10)
    assert row["uri"].endswith("&z=2")


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("/v1/eyJhbGci.eyJzdWIi.c2ln-_/profile", "/v1/REDACTED/profile"),
        ("/?eyJhbGci.e30.c2ln&a=Bearer%20eyJhbGci.e30.c2ln&b=1", "/?REDACTED&a=Bearer REDACTED&b=1"),
        ("/reset-password/0f3a9c1e5b7d2468/confirm", "/reset-password/REDACTED/confirm"),
        ("/(S(lit3py55t21z5v55vlm25s55))/a.aspx", "/REDACTED/a.aspx"),
        ("/a;JSESSIONID=0F3A", "/a;JSESSIONID=REDACTED"),
        ("/?_csrf=a&code_verifier=b&c=d", "/?_csrf=REDACTED&code_verifier=REDACTED&c=d"),
        ("/auth/login/0f3a9c1e5b7d2468", None),
        ("/session/bundle-0f3a9c1e5b7d2468.js", None),
        ("http://auth.example/0f3a9c1e5b7d2468", None),
    ],
)
def test_uri_and_referrer_are_redacted(analyze_packets, uri, expected):
    records, _ = analyze_packets(build_connection([f"GET {uri} HTTP/1.1\r\nReferer: {uri}\r\n\r\n".encode()]))
    assert records["http"][0]["uri"] == records["http"][0]["referrer"] == (expected or uri)


def build_encoded_download(encoding, body):
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: %s\r\nContent-Length: %d\r\n\r\n" % (encoding, len(body))
    return [b"GET / HTTP/1.1\r\n\r\n", head + body]


@pytest.mark.parametrize(("encoding", "window_bits"), [(b"gzip", 31), (b"deflate", 15), (b"deflate", -15)])
@pytest.mark.parametrize("content", [b"MZ", EXECUTABLE * 3 + bytes(500_000)], ids=["short", "long"])
def test_encoded_executable_is_typed_and_hashed(analyze_packets, encoding, window_bits, content):
    turns = build_encoded_download(encoding, zlib.compress(content, wbits=window_bits))
    records, _ = analyze_packets(build_connection(turns, random.Random(0)), block_bytes=4096)
    (row,) = records["files"]
    assert (row["mime_type"], row["sha256"]) == ("application/x-dosexec", hashlib.sha256(content).hexdigest())
    assert records["http"][0]["resp_mime_types"] == ["application/x-dosexec"]


@pytest.mark.parametrize(
    ("body", "mime_type"),
    [
        (gzip.compress(b"<html>" * 1000), "text/html"),
        (gzip.compress(EXECUTABLE)[:-100], "application/x-dosexec"),
        (gzip.compress(EXECUTABLE) * 2, "application/x-dosexec"),
        (gzip.compress(b"MZ" + bytes(files.MAX_DECODED_BYTES), 1), "application/x-dosexec"),
        (b"\xff" * 100, None),
    ],
    ids=["html", "truncated", "concatenated", "oversized", "corrupt"],
)
def test_encoded_body_has_no_hash(analyze_packets, body, mime_type):
    records, _ = analyze_packets(build_connection(build_encoded_download(b"gzip", body)))
    assert [(row["mime_type"], row["sha256"]) for row in records["files"]] == [(mime_type, None)]


def test_encoded_body_with_a_gap_has_a_type(analyze_packets):
    packets = build_connection(build_encoded_download(b"gzip", gzip.compress(EXECUTABLE)))
    del packets[10]
    (row,) = analyze_packets(packets, block_bytes=4096)[0]["files"]
    assert (row["mime_type"], row["sha256"]) == ("application/x-dosexec", None)


def test_tls_is_detected_after_a_long_download(analyze_packets):
    records, _ = analyze_packets(build_connection([b"\x90" * 100_000, CLIENT_HELLO], segment_bytes=100))
    assert records["ssl"][0]["server_name"] == "inner.example"


def test_truncated_dns_message_keeps_its_complete_questions(analyze_packets):
    message = struct.pack("!6H", 7, 0, 3, 0, 0, 0) + b"\1a\0\0\1\0\1" + b"\1b\0\0\1\0\1" + b"\5c"
    records, _ = analyze_packets([Packet(0, dport=5353, protocol=17, payload=message)])
    assert [row["query"] for row in records["dns"]] == ["a", "b"]


def test_unprintable_bytes_are_escaped(analyze_packets):
    records, _ = analyze_packets(build_connection([b"GET /%0a%1b%ff%c3%a9 HTTP/1.1\r\n\r\n"]))
    assert records["http"][0]["uri"] == "/\\x0a\\x1b\\xffé"


def test_endless_headers_are_capped(analyze_packets):
    request = b"GET / HTTP/1.1\r\nUser-Agent: " + b"a" * 200_000 + b"\r\n" + b"A: b\r\n" * 5000 + b"\r\n"
    records, stage = analyze_packets(build_connection([request, OK]))
    (row,) = records["http"]
    assert (row["header_count"], row["status_code"]) == (http_headers.MAX_HEADERS, 200)
    assert len(row["user_agent"]) < http.MAX_LINE_BYTES
    assert stage.get_counters()["truncated_messages"] == 1


def test_stalled_stream_is_capped(analyze_packets):
    packets = build_connection([b"GET / HTTP/1.1\r\n\r\n" * 2 * reassembly.MAX_STREAM_SEGMENTS], segment_bytes=18)
    del packets[3]
    records, stage = analyze_packets(packets)
    assert len(records["http"]) == 2 * reassembly.MAX_STREAM_SEGMENTS - 1
    assert stage.get_counters()["reassembly_overflows"] == 1
    assert stage.get_counters()["evicted_transactions"] == len(records["http"]) - http.MAX_PENDING_REQUESTS


def build_dns_query(name):
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + name + struct.pack("!HH", 1, 1)


def test_dns_pointer_loops_are_capped(analyze_packets):
    names = b"\xc0\x0c", b"\x01a\xc0\x0c"
    records, _ = analyze_packets([Packet(0, dport=53, protocol=17, payload=build_dns_query(name)) for name in names])
    assert [row["query"] for row in records["dns"]] == ["", ".".join("a" * (dns_wire.MAX_POINTERS + 1))]


def test_dns_over_tcp_is_detected_on_any_port(analyze_packets):
    query = build_dns_query(b"\x07Example\x03org\x00")
    records, _ = analyze_packets(build_connection([(len(query).to_bytes(2) + query) * 2], segment_bytes=3))
    assert [(row["proto"], row["query"]) for row in records["dns"]] == [("tcp", "example.org")] * 2


def test_rows_agree_with_zeek(shared):
    totals, matches, differences = compare_with_zeek(shared / "oracles/zeek/application")
    assert totals.total() > 120
    assert matches.total() >= 0.95 * totals.total(), differences
