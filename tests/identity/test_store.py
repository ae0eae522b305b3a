"""The identity tables: attribution in time, their caps, and the ring of recent records."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.addresses import to_halves
from sensord.capture.records import SECOND
from sensord.config import Config, Limits
from sensord.identity.attributes import MAX_VALUES
from sensord.identity.recent import MAX_TEXT_BYTES, RecentRecords
from sensord.identity.store import IdentityStore, Period
from sensord.incidents.incident import Host

ADDRESS, FIRST_MAC, SECOND_MAC = "10.0.0.9", "02:00:00:00:00:0a", "02:00:00:00:00:0b"


def add_rows(store, path, *rows):
    store.add_records({path: RecordBatch.from_dicts(RECORD_TYPES[path], rows)})


def describe_host(store, seconds, address=ADDRESS):
    return store.describe_host(address, Period(seconds * SECOND, seconds * SECOND))


def get_server_name(store, address, seconds):
    return store.get_server_name(address, Period(seconds * SECOND, seconds * SECOND))


def test_names_and_users_follow_the_lease():
    store = IdentityStore(Config())
    leases = (100, FIRST_MAC, "desk", "alice"), (200, SECOND_MAC, "laptop", "bob"), (300, FIRST_MAC, "desk", "alice")
    for time, mac, name, user in leases:
        request = {"ts": time, "mac": mac, "msg_type": "REQUEST", "host_name": name, "requested_addr": ADDRESS}
        add_rows(store, "dhcp_message", request, {"ts": time, "mac": mac, "msg_type": "ACK", "assigned_addr": ADDRESS})
        add_rows(store, "ntlm", {"ts": time + 5, "id.orig_h": ADDRESS, "username": user, "success": True})
    for time, mac, name, user in leases:
        assert describe_host(store, time + 50) == Host(ADDRESS, [mac], [name], [user])


def test_zeek_rows_name_a_host_but_refused_logins_and_offers_do_not():
    store, client = IdentityStore(Config()), {"ts": 10, "id.orig_h": ADDRESS}
    lease = {
        "ts": 1,
        "mac": FIRST_MAC,
        "client_fqdn": "desk.",
        "assigned_addr": ADDRESS,
        "msg_types": ["REQUEST", "ACK"],
    }
    add_rows(store, "dhcp", lease, lease | {"ts": 2, "mac": SECOND_MAC, "host_name": "x", "msg_types": ["OFFER"]})
    logins = ("alice/LAB", True), ("DESK$/LAB", True), ("guessed/LAB", False)
    add_rows(store, "kerberos", *(client | {"request_type": "AS", "client": n, "success": s} for n, s in logins))
    add_rows(store, "ntlm", client | {"username": "ALICE"}, client | {"username": "guessed", "success": False})
    assert describe_host(store, 20) == Host(ADDRESS, [FIRST_MAC], ["desk"], ["alice"])


def test_router_mac_is_not_attributed():
    store = IdentityStore(Config())
    bindings = (ADDRESS, 63), ("8.8.8.8", 128), ("10.0.0.1", 64), ("fe80::1", 1)
    add_rows(store, "mac_binding", *({"ts": 1, "mac": FIRST_MAC, "addr": addr, "ttl": ttl} for addr, ttl in bindings))
    assert [describe_host(store, 2, address).macs for address, _ in bindings] == [[], [], [FIRST_MAC], [FIRST_MAC]]


def test_nbns_and_mdns_name_hosts_but_not_groups_or_services():
    store = IdentityStore(Config())
    nbns = {"ts": 1, "id.orig_h": ADDRESS, "id.resp_p": 137, "opcode": 5, "query_bytes": 68, "netbios_suffix": 0x20}
    mdns = {"ts": 2, "id.resp_p": 5353, "answers": [ADDRESS]}
    rows = nbns | {"query": "DESK"}, nbns | {"query": "WORKGROUP", "netbios_suffix": 0}
    rows += nbns | {"query": "OTHER", "opcode": 0}, mdns | {"query": "pi.local"}, mdns | {"query": "_ipp._tcp.local"}
    add_rows(store, "dns", *rows)
    assert describe_host(store, 3).hostnames == ["DESK", "pi"]
    assert get_server_name(store, ADDRESS, 3) == ""


def test_domains_realms_and_workgroups_are_not_host_names():
    store, client = IdentityStore(Config()), {"ts": 1, "id.orig_h": ADDRESS}
    nbns = client | {"id.resp_p": 137, "opcode": 5, "query_bytes": 68}
    names = ("LAB", 0, True), ("ADMINS", 0x20, True), ("DESK", 0, False)
    add_rows(store, "dns", *(nbns | {"query": q, "netbios_suffix": s, "is_group_name": g} for q, s, g in names))
    add_rows(store, "kerberos", client | {"hostname": "LAB.TEST"})
    add_rows(store, "netbios_datagram", {"ts": 1, "sender": ADDRESS, "source_name": "WORKGROUP  "})
    add_rows(store, "ntlm", {"ts": 1, "id.resp_h": ADDRESS, "server_nb_computer_name": "LAB.TEST"})
    names = ("lab.test", "LAB.TEST"), ("desk.lab.test", "LAB"), ("DESK-2", "DESK-2")  # the last is a local account
    add_rows(store, "ntlm", *(client | {"ts": 2, "hostname": name, "domainname": domain} for name, domain in names))
    assert describe_host(store, 3).hostnames == ["DESK", "desk.lab.test", "DESK-2"]


def test_server_name_is_the_latest_before_the_time():
    store, servers = IdentityStore(Config()), ["198.51.100.7", "2001:db8::7"]
    add_rows(store, "dns", {"ts": 100, "id.resp_p": 53, "query": "a.test", "answers": ["cdn.test", *servers]})
    add_rows(store, "ssl", {"ts": 200, "id.resp_h": servers[0], "server_name": "b.test"})
    request = {"ts": 300, "id.resp_h": servers[0], "uri": "/", "host": "C.test:8080"}
    add_rows(store, "http", request, request | {"ts": 310, "host": servers[0]})
    add_rows(store, "http", request | {"ts": 320, "uri": "http://proxied.test/", "host": "proxied.test"})
    names = [get_server_name(store, servers[0], time) for time in (50, 150, 250, 350, 100_000)]
    assert names == ["", "a.test", "b.test", "c.test", ""]
    assert get_server_name(store, servers[1], 350) == "a.test"


def test_full_tables_evict_idle_entries_and_count_them():
    store = IdentityStore(Config(limits=Limits(identity_mb=1)))
    for block in range(40):
        addresses = [ADDRESS, *(f"10.1.{block}.{host}" for host in range(250))]
        add_rows(store, "mac_binding", *({"ts": 1, "mac": FIRST_MAC, "addr": each, "ttl": 64} for each in addresses))
    assert store.get_counters()["host_attributes"] > 8000
    assert [len(describe_host(store, 1, each).macs) for each in (ADDRESS, "10.1.0.0", "10.1.39.249")] == [1, 0, 1]
    add_rows(store, "ntlm", *({"ts": 2 + index, "id.orig_h": ADDRESS, "username": f"u{index}"} for index in range(99)))
    assert describe_host(store, 200).users == [f"u{index}" for index in range(99 - MAX_VALUES, 99)]


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 90, 2000, 3000])), min_size=1, max_size=150))
def test_ring_returns_an_intact_suffix_of_the_rows_of_a_pair(entries):
    ring = RecentRecords(RECORD_TYPES["http"], ["uri"], 12_000)
    rows = [
        {"ts": index, "id.orig_h": f"10.0.0.{host}", "id.resp_h": ADDRESS, "uri": chr(65 + index % 26) * length}
        for index, (host, length) in enumerate(entries)
    ]
    for start in range(0, len(rows), 7):
        ring.add_records(RecordBatch.from_dicts(RECORD_TYPES["http"], rows[start : start + 7]))
    client = rows[-1]["id.orig_h"]
    batch = ring.find_records(np.array([to_halves(ADDRESS) + to_halves(client)]))
    expected = [
        (row["ts"], row["uri"] if len(row["uri"]) <= MAX_TEXT_BYTES else None)
        for row in rows
        if row["id.orig_h"] == client
    ]
    assert list(zip(batch.get_values("ts"), batch.get_values("uri"), strict=True)) == expected[-len(batch) :]
