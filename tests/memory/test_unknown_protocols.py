"""A taught trojan with a protocol of its own is recognised by its keywords and shape."""

import random
import re
import struct

import pytest

from sensord import analyze, teach
from tests.channels.traffic import save_packets
from tests.packets import Packet, build_conversation


def build_text_messages(generator):
    return b"HELO|id=%d&os=Windows %d&user=%s\n" % (
        generator.getrandbits(30),
        generator.randint(7, 11),
        b"x" * generator.randint(3, 20),
    ), b"WAIT 30\n"


def build_framed_ciphertext(generator):
    length = generator.randint(200, 400)
    return b"KRX\x01" + struct.pack("<I", length) + generator.randbytes(length), generator.randbytes(16)


def build_other_messages(generator):
    return b'{"sensor":%d,"celsius":%d}\n' % (generator.getrandbits(20), generator.getrandbits(6)), b'{"ok":1}\n'


def build_run(build_messages, src, dst, port, protocol=6, count=6):
    generator, packets = random.Random(port), []
    for index in range(count):
        time, message, reply = index * generator.uniform(5, 9) + index * 9, *build_messages(generator)
        if protocol == 17:
            request = Packet(time, src, dst, 30_000 + index, port, 17, payload=message)
            packets += request, request.build_reply(time + 0.05, payload=reply)
        else:
            packets += build_conversation(time, 30_000 + index, message, reply, src=src, dst=dst, dport=port)
    return packets


@pytest.mark.parametrize(
    ("build_messages", "protocol"), [(build_text_messages, 6), (build_framed_ciphertext, 6), (build_text_messages, 17)]
)
def test_trojan_is_named_on_another_port_and_server_but_another_protocol_is_not(tmp_path, build_messages, protocol):
    taught = build_run(build_messages, "192.168.7.20", "198.51.100.9", 4781, protocol)
    capture = save_packets(tmp_path / "taught.pcap", taught)
    model = teach(capture, tmp_path / "model", label="krx", attackers=["192.168.7.20"]).model
    packets = build_run(build_messages, "10.9.8.77", "203.0.113.50", 9021, protocol, count=12)
    packets += build_run(build_other_messages, "10.9.8.78", "198.51.100.9", 4781, protocol)
    incidents = analyze(save_packets(tmp_path / "other.pcap", packets), tmp_path / "out", model=model).incidents
    (incident,) = [each for each in incidents if each.family == "krx"]
    assert (incident.src, incident.dst_port) == ("10.9.8.77", 9021)
    assert incident.evidence[1].feature == "similarity" and incident.evidence[1].observed >= 0.5
    if build_messages is build_text_messages:
        report = (tmp_path / "out/report.html").read_text()
        assert "Unknown protocol" in re.search(f'<tbody id="incident-{incident.id}".*?</tbody>', report, re.DOTALL)[0]
