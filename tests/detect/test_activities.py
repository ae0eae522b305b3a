"""Lateral movement, guessing, slow scans and spoofing, and the benign traffic that resembles each."""

import random
import struct
from ipaddress import ip_address
from types import SimpleNamespace

import numpy as np
import pytest

from sensord import analyze
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.config import Config
from sensord.detect.activities import guessing, slow_scans
from sensord.detect.activities.guessing import GuessingDetector
from sensord.detect.activities.lateral import LateralMovementDetector
from sensord.detect.activities.name_spoofing import NameSpoofingDetector
from sensord.detect.detector import DetectorContext
from sensord.flows.records import FLOW
from sensord.incidents.alerts import HomeNetworks
from sensord.schema import features
from tests.packets import ACK, RST, START, SYN, Packet, build_conversation, build_pcap, save_capture

CLIENT, SERVER, OUTSIDE = "10.0.0.1", "10.0.0.2", "203.0.113.7"


def build_row(log_path, seconds=0, src=CLIENT, dst=SERVER, sport=40000, dport=445, **columns):
    endpoints = {"id.orig_h": src, "id.orig_p": sport, "id.resp_h": dst, "id.resp_p": dport}
    return log_path, {"ts": START / 1e6 + seconds, "connection_id": 1 + seconds, **endpoints, **columns}


def detect_findings(detector_type, rows, rows_per_batch=1000):
    """Return the last finding of each activity. A new detector restores the state after each batch."""
    context = DetectorContext(Config(), None, [], HomeNetworks([]).contains_addresses)
    detector, findings, no_indices = detector_type(context), [], np.empty(0, np.int64)
    for start in range(0, len(rows), rows_per_batch):
        part = rows[start : start + rows_per_batch]
        batch = SimpleNamespace(
            application_records={
                path: RecordBatch.from_dicts(RECORD_TYPES[path], [row for each, row in part if each == path])
                for path in {path for path, _ in part}
            },
            flows=SimpleNamespace(records=np.empty(0, FLOW)),
            payload_features=SimpleNamespace(features=np.empty((0, len(features.PAYLOAD)))),
            snapshot_indices=no_indices,
            ended_indices=no_indices,
        )
        findings += detector.process_batch(batch)
        state, detector = detector.save_state(), detector_type(context)
        detector.restore_state(state)
    return list({(each.src, each.key): each for each in [*findings, *detector.flush_findings()]}.values())


def build_call(endpoint, operation, seconds=0, **columns):
    return build_row("dce_rpc", seconds, endpoint=endpoint, operation=operation, **columns)


def build_ticket(service, seconds=0, cipher="rc4-hmac", **ends):
    return build_row("kerberos", seconds, request_type="TGS", success=True, service=service, cipher=cipher, **ends)


def build_write(share, name):
    return build_row("smb_files", action="SMB::FILE_WRITE", path=rf"\\server\{share}", name=name)


REPLICATION = [build_call("drsuapi", "DRSDomainControllerInfo", 1), build_call("drsuapi", "DRSGetNCChanges", 2)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([build_call("svcctl", "CreateServiceW")], ["service creation"]),
        ([build_call("svcctl", "QueryServiceStatus"), build_call("IWbemServices", "ExecQuery")], []),
        ([build_write("ADMIN$", "Agent.EXE")], ["executable copy"]),
        ([build_write("C$", "report.docx"), build_write("software", "setup.exe")], []),
        (REPLICATION, ["dcsync"]),
        (REPLICATION[1:], []),
        ([build_ticket("cifs/files", src="10.0.0.9", dst=CLIENT), *REPLICATION], []),
        ([build_call("netlogon", "NetrServerReqChallenge", has_weak_challenge=True)], ["zerologon"]),
        ([build_call("netlogon", "NetrServerAuthenticate3", 30 * index) for index in range(100)], []),
        ([build_ticket(f"MSSQLSvc/db{index}", index) for index in range(3)], ["kerberoasting"]),
        ([build_ticket(f"MSSQLSvc/db{index}", 3600 * index) for index in range(9)], []),
        ([build_ticket(f"cifs/host{index}", index) for index in range(9)], []),
        ([build_ticket(f"HTTP/web{index}", index, "aes256-cts-hmac-sha1-96") for index in range(9)], []),
        ([build_row("http", dport=5985, method="POST", uri="/wsman?PSVersion=5.1")], ["winrm"]),
        ([build_row("http", dport=5985, method="POST", uri="/wsman/subscriptions/1")], []),
    ],
)
def test_lateral_movement_follows_what_operations_do(rows, expected):
    findings = detect_findings(LateralMovementDetector, rows, rows_per_batch=2)
    assert [(each.stage, each.src, each.dst) for each in findings] == [(stage, CLIENT, SERVER) for stage in expected]


def build_login(seconds, username, success=False, **ends):
    return build_row("ntlm", seconds, username=username, success=success, **ends)


def test_a_month_of_slow_guessing_is_found_and_a_success_is_cited():
    rows = [
        build_row("ssh", 600 * index, OUTSIDE, dport=22, auth_success=False, auth_attempts=1) for index in range(4320)
    ]
    (finding,) = detect_findings(GuessingDetector, rows)
    assert finding.evidence[0].text == "4,320 failed ssh logins to 10.0.0.2 in 30 days"
    assert not finding.is_successful
    rows.append(build_row("ssh", 600 * 4320, OUTSIDE, dport=22, auth_success=True, auth_attempts=1))
    assert detect_findings(GuessingDetector, rows)[0].is_successful


def test_slow_spraying_is_found():
    rows = [build_login(7200 * index, f"user{index}") for index in range(10)]
    (finding,) = detect_findings(GuessingDetector, [*rows, build_login(90_000, "carol", True)], rows_per_batch=3)
    assert (finding.stage, finding.evidence[-1].text) == ("spraying", "A login then succeeded as carol")


@pytest.mark.parametrize(
    "rows",
    [
        [build_login(600 * index, "alice") for index in range(500)],
        [build_login(0, "alice", True), *(build_login(index, "alice") for index in range(1, 500))],
        [build_login(60 * index, f"user{index // 2}", index % 2 == 1) for index in range(200)],
        [build_login(index, "laptop$") for index in range(200)],
    ],
    ids=["stale password", "changed password", "typing errors on a terminal server", "computer account"],
)
def test_ordinary_failures_are_not_guessing(rows):
    assert detect_findings(GuessingDetector, rows) == []


def test_a_flood_of_sources_does_not_evict_a_slow_guesser(monkeypatch):
    monkeypatch.setattr(guessing, "MAX_SOURCES", 64)
    rows = [build_login(index, f"user{index}") for index in range(3)]
    rows += [build_login(10, "bob", src=f"10.9.{index // 250}.{index % 250}") for index in range(1000)]
    rows += [build_login(20 + index, f"user{3 + index}") for index in range(3)]
    assert [finding.src for finding in detect_findings(GuessingDetector, rows)] == [CLIENT]


def build_answer(name, port=5355, answer=SERVER):
    return build_row("dns", dport=port, query=name, answers=[answer], opcode=0)


def build_offer(server, address, xid, lease_time=3600):
    columns = {"msg_type": "OFFER", "mac": "02:00:00:00:00:01", "server_addr": server, "assigned_addr": address}
    return build_row("dhcp_message", xid, server, xid=xid, lease_time=lease_time, **columns)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([build_answer(name) for name in ("files", "prnter", "intranet")], ["name spoofing"]),
        ([build_answer("WPAD", 137)], ["name spoofing"]),
        ([build_answer("prnter"), build_row("ntlm", 1, server_nb_computer_name="WIN-1")], ["name spoofing"]),
        (
            [build_answer("files"), build_answer("FILES", 137), build_row("ntlm", 1, server_nb_computer_name="FILES")],
            [],
        ),
        ([build_answer(f"HOST{index}", 137, f"10.0.1.{index}") for index in range(9)], []),
        ([build_answer(f"alias{index}.local", 5353) for index in range(9)], []),
        (
            [*(build_offer("10.0.0.254", "10.0.0.50", xid) for xid in (1, 2)), build_offer(SERVER, "10.0.0.9", 2, 60)],
            ["rogue dhcp"],
        ),
        ([build_offer("10.0.0.254", "10.0.0.50", 1), build_offer(SERVER, "10.0.0.150", 1)], []),
    ],
)
def test_name_service_spoofing(rows, expected):
    findings = detect_findings(NameSpoofingDetector, rows)
    assert [(each.stage, each.src) for each in findings] == [(stage, SERVER) for stage in expected]


def build_arp(seconds, operation, mac_number, sender, target):
    mac, hosts = bytes([2, 0, 0, 0, 0, mac_number]), [ip_address(f"10.0.0.{host}").packed for host in (sender, target)]
    message = struct.pack("!HHBBH", 1, 0x800, 6, 4, operation) + mac + hosts[0] + bytes(6) + hosts[1]
    return START + round(seconds * 1e6), b"\xff" * 6 + mac + b"\x08\x06" + message


def build_resolution(seconds, client, address, mac_number):
    return [build_arp(seconds, 1, client, client, address), build_arp(seconds + 0.01, 2, mac_number, address, client)]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([build_arp(20 + 2 * index, 2, 66, 1, 5) for index in range(3)], [("10.0.0.66", "10.0.0.5")]),
        ([frame for index in range(20) for frame in build_resolution(20 * index + 20, 5, 100 + index % 4, 1)], []),
        ([frame for index in range(20) for frame in build_resolution(20 * index + 20, 5, 1, (1, 66)[index % 2])], []),
        ([build_arp(20 + index, 1 + index % 2, 66, 1, 1) for index in range(10)], []),
        ([build_arp(20 + index, 2, 1 + index % 2, 1, 5 + index % 2) for index in range(40)], []),
    ],
    ids=["poisoning", "proxy ARP", "one address behind two MACs", "failover", "load-balancing bond"],
)
def test_arp_spoofing(tmp_path, frames, expected):
    capture = build_pcap([*build_resolution(0, 5, 1, 1), *build_resolution(1, 66, 1, 1), *frames])
    incidents = analyze(save_capture(tmp_path / "arp.pcap", capture)).incidents
    assert [(each.src, each.dst) for each in incidents if each.family == "spoofing"] == expected


def build_refusal(seconds, dst, dport):
    sport = 20000 + seconds % 40000
    probe = Packet(seconds, CLIENT, dst, sport, dport, flags=SYN)
    return [probe, Packet(seconds + 0.001, dst, CLIENT, dport, sport, flags=RST | ACK)]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([(SERVER, port) for port in random.Random(1).sample(range(1, 1024), 100)], ["port_scan"]),
        ([(f"10.0.1.{host}", 445) for host in range(100)], ["host_sweep"]),
        ([(f"10.0.1.{index % 5}", 443) for index in range(100)], []),
        ([(f"198.51.100.{host}", 6881) for host in range(100)], []),
    ],
    ids=["ports", "hosts", "health checks of stopped services", "peer-to-peer"],
)
def test_a_scan_over_days_is_one_incident(tmp_path, targets, expected):
    packets = [packet for index, target in enumerate(targets) for packet in build_refusal(3000 * index, *target)]
    incidents = analyze(save_capture(tmp_path / "scan.pcap", packets)).incidents
    assert [(each.family, each.src, each.flows) for each in incidents] == [(name, CLIENT, 100) for name in expected]


def test_a_flood_does_not_evict_a_slow_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(slow_scans, "MAX_SCANS", 64)
    packets = [packet for port in range(1, 41) for packet in build_refusal(3000 * port, SERVER, port)]
    packets += [Packet(30_001, f"198.18.{index >> 8}.{index & 255}", "10.0.0.9", flags=SYN) for index in range(3000)]
    analysis = analyze(save_capture(tmp_path / "scan.pcap", sorted(packets, key=lambda packet: packet.time)))
    assert [(each.src, each.flows) for each in analysis.incidents if each.family == "port_scan"] == [(CLIENT, 40)]
    assert analysis.summary["detectors"]["slow_scans"]["skipped_flows"] > 2000


@pytest.mark.parametrize(("password_lengths", "expected"), [(range(4, 14), ["brute_force"]), ([8], [])])
def test_a_protocol_without_login_records_is_judged_by_its_errors(tmp_path, password_lengths, expected):
    passwords = [b"x" * password_lengths[index % len(password_lengths)] for index in range(40)]
    packets = [
        packet
        for index, password in enumerate(passwords)
        for packet in build_conversation(
            900 * index, 40000 + index, b"a1 LOGIN bob %s\r\n" % password, b"a1 NO failed\r\n", dport=143
        )
    ]
    incidents = analyze(save_capture(tmp_path / "imap.pcap", packets)).incidents
    assert [each.family for each in incidents if each.severity < 4] == expected
