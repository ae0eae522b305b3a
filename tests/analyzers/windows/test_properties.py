"""Properties of every Windows protocol: independence of segmentation, tolerance of corruption, and no secrets."""

import random

import pytest

from tests.analyzers.windows import traffic
from tests.analyzers.windows.traffic import analyze_dialogue, analyze_packets, build_packets

DIALOGUES = {
    "kerberos": traffic.build_kerberos_dialogue(),
    "dce_rpc": traffic.build_rpc_dialogue(),
    "http": traffic.build_http_dialogue(),
    "smb1": traffic.build_smb1_dialogue(),
    "smb2": traffic.build_smb2_dialogue(),
}
pytestmark = pytest.mark.parametrize("dialogue", DIALOGUES.values(), ids=DIALOGUES)


@pytest.mark.parametrize("segment_bytes", [3, 7, 100])
def test_records_do_not_depend_on_segment_size_or_order(dialogue, segment_bytes):
    expected, packets, generator = analyze_dialogue(dialogue), build_packets(dialogue, segment_bytes), random.Random(1)
    assert expected
    assert analyze_packets(packets)[0] == expected
    packets[2:] = sorted(packets[2:], key=lambda packet: (packet.time, generator.random()))
    assert analyze_packets(packets, block_bytes=4096)[0] == expected


def test_no_field_contains_a_password_ticket_or_content(dialogue):
    assert any(traffic.SECRET in message for _, message in dialogue)
    assert traffic.SECRET.decode() not in repr(analyze_dialogue(dialogue))


def test_corrupt_connections_leak_no_memory_and_do_not_affect_an_intact_one(dialogue):
    generator, packets = random.Random(2), []
    for port in range(10000, 10600):
        messages = [(is_client, bytearray(message)) for is_client, message in dialogue]
        for _, message in generator.choices(messages, k=generator.randint(1, 6)):
            offset = generator.randrange(len(message))
            if generator.random() < 0.2:
                del message[offset + 1 :]
            else:
                message[offset] = generator.choice((0, 0x7F, 0x80, 0x84, 0xFF, generator.randrange(256)))
        connection = build_packets([(is_client, bytes(message)) for is_client, message in messages], 200, port)
        lossless_from = (len(dialogue) - 2) / 1000  # segments behind a final hole stay in the heap until the next batch
        packets += (packet for packet in connection if packet.time > lossless_from or generator.random() > 0.02)
    records = analyze_packets(sorted(packets + build_packets(dialogue), key=lambda packet: packet.time))[0]
    for path, expected in analyze_dialogue(dialogue).items():
        assert [row for row in records[path] if row["id.orig_p"] == 40000] == expected
        assert len(records[path]) > 100
