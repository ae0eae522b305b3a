"""Test packet encoding and attack labels on a single CaptureBuilder."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP, defragment
from scapy.layers.l2 import Ether

from pcaps.protocols import directory, dns, rpc, tls
from pcaps.protocols.smb import SmbSession
from pcaps.protocols.ssh import SshConnection
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import WINDOWS
from pcaps.wire.tcp import TcpConnection
from tests.conftest import require_programs


def create_builder(seed):
    builder = CaptureBuilder(str(seed))
    builder.ipv6, builder.loss_rate, builder.offload_segments, builder.min_frame_length = False, 0, 1, 0
    return builder


def decode_packets(builder):
    return [Ether(record[16:]) for _, record in sorted(builder.frames)]


@settings(max_examples=30)
@given(st.integers(), st.lists(st.tuples(st.integers(0, 1), st.binary(min_size=1, max_size=2000)), max_size=5))
def test_tcp_sequence_numbers_match_payload(seed, script):
    builder = create_builder(seed)
    connection = TcpConnection(
        builder, builder.network.create_internal_host(), builder.network.create_external_host(), 9, 1
    ).open()
    for endpoint, data in script:
        connection.send(endpoint, data)
    connection.close()
    streams, expected = [b"", b""], {}
    for segment in (packet[TCP] for packet in decode_packets(builder)):
        endpoint, data = int(segment.sport == 9), bytes(segment.payload)
        assert segment.seq == expected.get(endpoint, segment.seq)
        expected[endpoint] = (segment.seq + len(data) + (segment.flags.S or segment.flags.F)) % 2**32
        streams[endpoint] += data
    assert streams == [b"".join(data for sender, data in script if sender == endpoint) for endpoint in (0, 1)]


@settings(max_examples=30)
@given(st.integers(0, 9000))
def test_fragmented_datagram_reassembles_with_valid_checksum(size):
    builder = create_builder(size)
    payload = builder.rng.random_bytes(size)
    UdpFlow(builder, builder.network.create_internal_host(), builder.network.create_external_host(), 9).send_request(
        1, payload
    )
    (reassembled,) = defragment([packet[IP] for packet in decode_packets(builder)])
    reference = IP(src=reassembled.src, dst=reassembled.dst) / UDP(sport=reassembled.sport, dport=9) / payload
    assert bytes(reassembled[UDP]) == bytes(reference)[20:]


def test_attack_traffic_to_unlabelled_host_is_rejected():
    builder = create_builder(1)
    attacker, victim, bystander = (builder.network.create_internal_host() for _ in range(3))
    builder.label_attack([attacker], [victim])
    with pytest.raises(ValueError, match="labelled benign"):
        TcpConnection(builder, attacker, bystander, 80, 1)


@pytest.mark.parametrize(("any_victim", "expected_ports"), [(False, {2}), (True, set())])
def test_benign_traffic_between_labelled_hosts_is_omitted(any_victim, expected_ports):
    builder = create_builder(1)
    attacker, victim, bystander = (builder.network.create_internal_host() for _ in range(3))
    builder.label_attack([attacker], [] if any_victim else [victim])
    for port, peer in enumerate((victim, bystander), 1):
        builder.run_activity(
            lambda builder, host, port=port: UdpFlow(builder, host, attacker, port).send_request(1, b""), peer, 0, 9
        )
    assert {packet.dport for packet in decode_packets(builder)} == expected_ports


def test_tshark_dissects_dialogues(tmp_path):
    require_programs("tshark")
    builder = create_builder(3)
    for time in range(0, 1200, 100):
        client, server = builder.network.create_internal_host(WINDOWS), builder.network.create_internal_host(WINDOWS)
        dns.resolve_name(builder, client, "www.example.com", time)
        tls.open_connection(
            builder, client, builder.network.create_external_host(), 443, time, "www.example.com"
        ).exchange_messages(bytes(99), bytes(999))
        SshConnection(builder, client, server, 22, time).open()
        directory.request_kerberos_ticket(builder, client, server, time, "user", "cifs")
        session = SmbSession(builder, client, server, 445, time).open().log_on("user", kerberos=time % 200 == 0)
        session.connect_tree("IPC$")
        rpc.call_over_pipe(session, rpc.SERVICES, [(12, 400, 30)])
        rpc.call_via_endpoint_mapper(builder, client, server, time, rpc.REPLICATION, [(3, 400, 900)])
    with (tmp_path / "dialogues.pcap").open("wb") as file:
        builder.flush(file)
    command = ["tshark", "-n", "-r", file.name, "-Tfields", "-e_ws.col.Info", "-e_ws.expert.message", "-e_ws.malformed"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for phrase in (
        "Certificate",
        "New Keys",
        "TGS-REP",
        "NTLMSSP_AUTH",
        "CreateServiceW request",
        "DsGetNCChanges request",
    ):
        assert phrase in output
    for warning in (
        "Malformed",
        "not captured",
        "wasn't captured",
        "Retransmission",
        "Window Full",
        "Unknown header",
    ):
        assert warning not in output
