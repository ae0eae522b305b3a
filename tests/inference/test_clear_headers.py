"""`analyze` learns the clear header of a protocol whose body is encrypted."""

import random

import pytest

from sensord import analyze
from tests.inference.synthetic import build_packets, write_capture
from tests.inference.test_discovery import run_stage


def write_encrypted_capture(path, conversation_count, magic=b"\xc3\x9a"):
    """Each message is `magic`, a length and random bytes. Without `magic`, it is all random."""
    rng = random.Random(0)

    def build_message():
        body = rng.randbytes(rng.randrange(150, 300))
        return magic + len(body).to_bytes(2) + body if magic else body

    conversations = [[(index % 2 == 0, build_message()) for index in range(4)] for _ in range(conversation_count)]
    return write_capture(path, build_packets(conversations, 9000))


def test_report_shows_field_map_of_clear_header(tmp_path):
    analysis = analyze(write_encrypted_capture(tmp_path / "in.pcap", 15), tmp_path / "results")
    assert [profile["name"] for profile in analysis.summary["protocols"]["profiles"]] == ["tcp_9000"]
    assert "tcp_9000" in (tmp_path / "results/report.html").read_text()


@pytest.mark.parametrize("block_bytes", [2048, 1 << 20])
def test_few_messages_are_learned_only_for_the_port_of_an_incident(tmp_path, block_bytes):
    stage, _, violations = run_stage(write_encrypted_capture(tmp_path / "in.pcap", 4), block_bytes)
    assert stage.profiles == violations == []
    stage.learn_ports([("tcp", 9000)])
    (profile,) = stage.profiles
    assert (profile.header_size, profile.framing.offset, profile.message_count, profile.flow_count) == (4, 2, 16, 4)


def test_ciphertext_without_a_header_has_no_profile(tmp_path):
    stage, _, _ = run_stage(write_encrypted_capture(tmp_path / "in.pcap", 30, magic=b""))
    stage.learn_ports([("tcp", 9000)])
    assert stage.profiles == []
