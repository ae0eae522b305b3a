"""How connections form channels, and the table's caps and state."""

import random

import numpy as np
import pytest
from publicsuffixlist import PublicSuffixList

from sensord.channels import names, traits
from sensord.channels.descriptions import decode_field, format_address, summarize_channel
from sensord.channels.features import FEATURE_INDICES, compute_channel_features
from sensord.channels.popularity import load_popularity_tables
from sensord.channels.rhythm import MISSING
from sensord.storage.structured_arrays import split_fields
from tests.channels.traffic import (
    CONTROLLER,
    DOMAIN,
    HOST,
    PROXY,
    REPLY,
    add_capture,
    build_beacon,
    build_check_in,
    build_lookup,
    build_session,
    create_table,
    extract_channels,
    save_packets,
)
from tests.packets import SYN, Packet, build_conversation


def get_feature(channel, name):
    return compute_channel_features(np.array([channel]))[0, FEATURE_INDICES[name]]


def assert_equal_rows(actual, expected):
    np.testing.assert_equal(split_fields("", actual), split_fields("", expected))


@pytest.mark.parametrize(
    "name",
    [
        "a.b.example.com",
        "WWW.Example.co.uk",
        "x.y.github.io",
        "a.b.c.ck",
        "a.www.ck",
        "a.b.xn--55qx5d.cn",
        "pc.lan",
        "pc",
    ],
)
def test_registered_domain_agrees_with_the_public_suffix_library(name):
    text = np.frombuffer(bytearray(name + "\n", "ascii"), np.uint8)
    domain = PublicSuffixList(accept_unknown=False).privatesuffix(name) or name
    actual, expected = np.empty((2, 1), np.int64)
    names.hash_lines(load_popularity_tables().suffixes, text, actual)
    names.hash_lines(np.empty(0, np.int64), np.frombuffer(bytearray(domain + "\n", "ascii"), np.uint8), expected)
    assert actual == expected


def test_rotating_addresses_and_subdomains_form_one_channel(tmp_path):
    packets = build_beacon(20, 60, servers=(CONTROLLER, CONTROLLER, "198.51.100.10"))
    packets += build_beacon(20, 60, start=1200, request=build_check_in(f"cdn.{DOMAIN}:80"))
    (channel,) = extract_channels(tmp_path, packets).values()
    assert (channel["contact_count"], format_address(channel["server"])) == (40, CONTROLLER)
    assert get_feature(channel, "median_gap") == pytest.approx(60, rel=0.05)
    assert get_feature(channel, "post_without_referrer") == 1
    assert get_feature(channel, "self_signed") == MISSING
    assert summarize_channel(channel).startswith(f"called {DOMAIN} ({CONTROLLER}) on tcp/80 40 times in ")


def test_proxied_connections_are_keyed_by_their_target(tmp_path):
    packets = []
    for start, name in enumerate([DOMAIN, "www.wikipedia.org"]):
        request = f"CONNECT {name}:443 HTTP/1.1\r\n\r\n".encode()
        packets += build_beacon(5, start=start * 7, servers=[PROXY], dport=3128, request=request)
    channels = extract_channels(tmp_path, packets)
    popularity = {name: get_feature(channel, "popularity") for name, channel in channels.items()}
    assert popularity == {DOMAIN: 0, "www.wikipedia.org": 3}
    assert get_feature(channels[DOMAIN], "is_internal") == 0


def test_dns_answer_names_a_connection_and_heartbeats_are_counted_once(tmp_path):
    channel = extract_channels(tmp_path, build_lookup(-1, DOMAIN, CONTROLLER) + build_session([b"\2\7"] * 50, 10))[
        DOMAIN
    ]
    assert (channel["connection_count"], channel["pause_count"], *channel["payload_bytes"]) == (1, 49, 100, 50)
    assert "49 heartbeats every 10.0 s ± 0%" in summarize_channel(channel)


def test_only_unlisted_registered_domains_count_as_failed_names(tmp_path):
    queries = ["xkqjzvbw.com", "www.qpzmwoxn.net", "9.2.0.192.zen.spamhaus.org", "wpad.lan", "a1b2.lookup.zzqqxxjj.com"]
    packets = [packet for index, name in enumerate(queries) for packet in build_lookup(index * 5, name)]
    (channel,) = extract_channels(tmp_path, packets).values()
    name_count = compute_channel_features(np.array([channel]))[0, FEATURE_INDICES["failed_names"]]
    assert (name_count, decode_field(channel, "sample")) == (2, "qpzmwoxn.net")


@pytest.mark.parametrize(
    ("message", "is_shell"),
    [(b"Microsoft Windows [Version 10.0]\r\n", True), (b"www@shop:/srv$ ", True), (b"total: 12 $ ", False)],
)
def test_shell_output_from_the_client_is_recognized(tmp_path, message, is_shell):
    (channel,) = extract_channels(tmp_path, build_session([message], 1)).values()
    assert bool(channel["traits"] & traits.SHELL_OUTPUT) == is_shell


def test_scored_states_do_not_depend_on_the_batch_size(tmp_path):
    generator = random.Random(1)
    packets = build_beacon(70) + build_session([build_check_in()] * 40, 9, dport=8080)
    for index in range(60):
        time, address = generator.uniform(0, 2000), f"203.0.113.{generator.randrange(1, 9)}"
        packets += build_lookup(time, f"site{index % 13}zq.com", generator.choice([address, None]))
        packets += build_conversation(time + 0.1, 5000 + index, b"\1\2\3", REPLY[::-1], src=HOST, dst=address, dport=99)
    path = save_packets(tmp_path / "input.pcap", packets)
    expected = add_capture(create_table(), path)
    assert len(expected) > 30
    assert_equal_rows(add_capture(create_table(), path, block_bytes=2048), expected)


def test_scan_and_flood_do_not_evict_a_beacon(tmp_path):
    packets = build_beacon(10, 600)
    for index in range(3000):
        source, time = f"10.1.{index // 250}.{index % 250 + 1}", 700 + index / 10
        packets.append(Packet(time, source, "203.0.113.5", flags=SYN))
        packets.append(Packet(time, HOST, "203.0.113.6", dport=1000 + index, flags=SYN))
    table = create_table(capacity=64)
    add_capture(table, save_packets(tmp_path / "input.pcap", packets))
    assert len(table.channels) == 64
    assert table.get_counters()["evicted_channels"] > 2000
    assert [channel["contact_count"] for channel in table.channels if channel["name_length"]] == [10]


def test_forged_sources_evict_nothing_once_the_hosts_table_is_full(tmp_path):
    host_capacity = 16_384
    sources = (f"10.1.{index // 250}.{index % 250 + 1}" for index in range(host_capacity + 2000))
    packets = [Packet(index / 1000, source, "203.0.113.5", flags=SYN) for index, source in enumerate(sources)]
    packets += (Packet(100 + 60 * index, HOST, "203.0.113.6", 2000 + index, flags=SYN) for index in range(10))
    table = create_table(capacity=2 * host_capacity)
    add_capture(table, save_packets(tmp_path / "input.pcap", packets))
    assert table.channels["contact_count"].tolist() == [1] * host_capacity + [9]


def test_restored_table_continues_its_channels(tmp_path):
    first, second = create_table(), create_table()
    add_capture(first, save_packets(tmp_path / "first.pcap", build_beacon(6)))
    second.restore_arrays(first.to_arrays())
    assert_equal_rows(second.channels, first.channels)
    add_capture(second, save_packets(tmp_path / "second.pcap", build_beacon(5, start=180)))
    assert (second.channels["contact_count"].tolist(), second.channels["client_count"].tolist()) == ([11], [1])
