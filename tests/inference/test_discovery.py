"""Test sampling, clustering and the online learning stage on captures."""

import json
import random
import re
import stat
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from sensord import infer_protocols
from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from sensord.config import Limits
from sensord.flows.meter import Meter
from sensord.flows.records import CONNECTION, SNAPSHOT
from sensord.inference.stage import ProtocolInferenceStage
from sensord.payload.services import ServiceIdentifier
from sensord.payload.signatures import Signatures
from sensord.training.data.captures import LabelledCapture, build_capture_table
from tests.inference.synthetic import Beacon, Key, Locker, build_packets, generate_conversations, write_capture


def infer_profiles(tmp_path, capture_packets, **options):
    return [
        learned.profile
        for learned in infer_protocols(write_capture(tmp_path / "in.pcap", capture_packets), **options).learned
    ]


def run_stage(capture, block_bytes=1 << 20):
    """Run the stage. Return it, each record's conformance, and each violation with its client port."""
    stats, meter, signatures = CaptureStats(), Meter(SNAPSHOT | CONNECTION, Limits()), Signatures()
    services = ServiceIdentifier(signatures, Limits().flows)
    stage, conformance, violations = ProtocolInferenceStage(len(signatures.services), Limits().flows), [], []
    for flows in meter.process_batches(Decoder(stats, "").decode_batches(CaptureInput(capture, stats, block_bytes))):
        found, broken, _ = stage.process_flows(flows, services.identify_services(flows)[1])
        conformance += found[["profile", "broken", "keywords", "likelihood"]].tolist()
        violations += [(int(flows.records["ports"][item.record_index].max()), *item[1:]) for item in broken]
    stage.finish_learning()
    return stage, conformance, violations


def test_two_protocols_on_one_port_give_two_profiles(tmp_path):
    capture_packets = [
        p
        for n, kind in enumerate([Beacon, Key, Locker])
        for p in build_packets(generate_conversations(kind(), 20), 9000, True, 100 * n)
    ]
    assert {(profile.keywords[0].hex, profile.flow_count) for profile in infer_profiles(tmp_path, capture_packets)} == {
        ("b71e", 20),
        ("4b59feed", 20),
        (b"DONE".hex(), 20),
    }


@pytest.mark.parametrize("protocol", [Beacon(), Locker()])
def test_one_protocol_on_many_ports_gives_one_profile(tmp_path, protocol):
    capture_packets = [
        p for port in range(9000, 9010) for p in build_packets(generate_conversations(protocol, 3, seed=port), port)
    ]
    (profile,) = infer_profiles(tmp_path, capture_packets)
    assert (profile.ports, profile.message_count) == (list(range(9000, 9010)), 300)


@pytest.mark.parametrize("protocol", [Beacon(), Locker()])
def test_single_exchanges_on_one_port_form_one_cluster(tmp_path, protocol):
    assert (
        len(
            infer_profiles(tmp_path, build_packets(generate_conversations(protocol, 200, exchanges=1), 9000, tcp=False))
        )
        == 1
    )


@pytest.mark.parametrize("protocol", [Beacon(), Locker()])
def test_reassembly_handles_split_coalesced_reordered_and_duplicate_segments(tmp_path, protocol):
    rng, conversations, resegmented = random.Random(0), generate_conversations(protocol, 30, exchanges=4), []
    for conversation in conversations:
        turns = [
            (side, b"".join(m for s, m in half if s == side))
            for half in (conversation[:2], conversation[2:])
            for side in (1, 0)
        ]
        cuts = [[0, rng.randrange(1, len(turn)), len(turn)] for _, turn in turns]
        resegmented.append([(s == 1, t[a:b]) for (s, t), c in zip(turns, cuts, strict=True) for a, b in pairwise(c)])
    capture_packets = []
    for client, conversation in enumerate(resegmented):
        whole = build_packets([conversation], protocol.port, first_client=client)
        whole[7:9] = whole[8], whole[7], whole[8]
        capture_packets += whole
    (learned,) = infer_protocols(write_capture(tmp_path / "in.pcap", capture_packets)).learned
    assert sorted(learned.frames.payloads) == sorted(
        payload for conversation in conversations for _, payload in conversation
    )


def test_known_protocols_are_learned_only_on_request_and_random_bytes_never(tmp_path):
    rng = random.Random(0)
    web = [[(True, b"GET /%d HTTP/1.1\r\nHost: a\r\n\r\n" % n)] for n in range(30)]
    noise = [[(True, rng.randbytes(size)) for _ in range(5)] for size in [20, 200] * 20]
    capture_packets = build_packets(web, 8080) + build_packets(noise, 9000, first_client=100)
    assert infer_profiles(tmp_path, capture_packets) == []
    assert [profile.name for profile in infer_profiles(tmp_path, capture_packets, include_known=True)] == ["tcp_http"]


def test_too_few_messages_reports_required_count(sensord, tmp_path):
    capture = write_capture(tmp_path / "in.pcap", build_packets(generate_conversations(Beacon(), 1, exchanges=2), 9000))
    assert (
        "tcp_9000: too few messages to learn from: 4, and at least 5" in sensord("protocols", "infer", capture).stdout
    )


@pytest.mark.parametrize("tcp", [True, False])
@pytest.mark.parametrize("protocol", [Beacon(), Locker()])
def test_stage_reports_only_violating_flows_for_any_batch_size(tmp_path, protocol, tcp):
    rng, conversations, expected = random.Random(0), generate_conversations(protocol, 200), {}
    for client in range(60, 200, 7):
        violation = ["length", "opcode", "overlong"][client % 3]
        conversations[client][2 * (client % 5)] = True, protocol.generate_invalid_message(rng, violation)
        expected[40000 + client] = {"opcode": "type", "overlong": "string"}.get(violation, violation)
    capture = write_capture(tmp_path / "in.pcap", build_packets(conversations, protocol.port, tcp))
    stage, conformance, violations = run_stage(capture)
    assert {port: field.split("_")[0] for port, _, field, _, _ in violations} == expected
    assert [count for *_, count in violations] == [1] * len(expected)
    assert (
        np.mean([profile > 0 and keywords > 0 > likelihood for profile, _, keywords, likelihood in conformance]) > 0.8
    )
    assert run_stage(capture, block_bytes=4096)[1:] == (conformance, violations)

    shown = json.dumps([stage.get_summary(), violations])
    assert '"established": true' in shown and "FETCH" not in shown and "b71e" not in shown
    stage.save_profiles(tmp_path / "profiles")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "profiles").iterdir()] == [0o600]


@pytest.mark.parametrize("protocol", [Beacon(), Locker()])
def test_message_split_across_segments_is_valid(tmp_path, protocol):
    conversations = generate_conversations(protocol, 120)
    for client, conversation in enumerate(conversations[60:]):
        cut = 1 + client % (len(conversation[2][1]) - 1)
        conversation[2:3] = (True, conversation[2][1][:cut]), (True, conversation[2][1][cut:])
    assert run_stage(write_capture(tmp_path / "in.pcap", build_packets(conversations, protocol.port)))[2] == []


def test_analyze_lists_the_profile_and_raises_a_low_incident_that_names_the_field(sensord, tmp_path):
    conversations = generate_conversations(Locker(), 80)
    conversations[70][2] = True, b"FETCH " + b"secret" * 20 + b"\r\n"
    sensord("analyze", write_capture(tmp_path / "in.pcap", build_packets(conversations, 9000)), "--out", tmp_path / "o")
    (profile,) = json.loads((tmp_path / "o/summary.json").read_text())["protocols"]["profiles"]
    assert (profile["name"], profile["types"], profile["established"]) == ("tcp_9000", 8, True)
    incidents = map(json.loads, (tmp_path / "o/incidents.jsonl").read_text().splitlines())
    (incident,) = (incident for incident in incidents if "learned protocol" in incident["title"])
    assert (incident["severity"], incident["src_port"], incident["state"]) == (4, 40070, "closed")
    assert "field string_1 of message type" in incident["evidence"][1]["text"]
    assert "Unknown protocol tcp_9000" in (tmp_path / "o/report.html").read_text()
    for path in (tmp_path / "o").glob("*.*"):
        assert b"secret" not in path.read_bytes() and b"FETCH" not in path.read_bytes()


def test_analyze_counts_the_ports_that_get_no_profile(sensord, tmp_path):
    """The learning budget covers fewer protocols than these 12, which differ in their magic number."""
    packets = []
    for index in range(12):
        magic = random.Random(index).randbytes(8)
        conversations = [[(True, magic + bytes([n, 0, 0, number]) * 8)] for number in range(8) for n in range(8)]
        packets += build_packets(conversations, 9000 + index)
    process = sensord("analyze", write_capture(tmp_path / "in.pcap", packets))
    counts = re.search(r"Unknown protocols: (\d+) learned, (\d+) ports without a profile", process.stdout).groups()
    assert sum(map(int, counts)) == 12


def test_engine_does_not_import_the_learner():
    program = "import sys, sensord.engine.engine; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "sensord.inference.stage" in modules and "sensord.inference.segmentation.field_model" not in modules


def test_unseen_types_from_many_clients_make_three_incidents(sensord, tmp_path):
    conversations = generate_conversations(Beacon(), 200)
    for client in range(180, 188):
        conversations[client][0] = True, Beacon().generate_invalid_message(random.Random(client), "opcode")
    result = json.loads(
        sensord("analyze", write_capture(tmp_path / "in.pcap", build_packets(conversations, 9000)), "--json").stdout
    )
    assert sum("learned protocol" in incident["title"] for incident in result["incidents"]) == 3
    assert result["summary"]["protocols"]["common_new_types"] == 5


def test_unestablished_profile_reports_no_violations(tmp_path):
    conversations = generate_conversations(Beacon(), 19)
    conversations[-1][0] = True, Beacon().generate_invalid_message(random.Random(0), "length")
    stage, _, violations = run_stage(write_capture(tmp_path / "in.pcap", build_packets(conversations, 9000)))
    assert (violations, [profile["established"] for profile in stage.get_summary()["profiles"]]) == ([], [False])


def test_benign_captures_cause_no_violations(shared):
    captures = sorted((shared / "captures/benign").iterdir())
    assert [capture.name for capture in captures if run_stage(capture)[2]] == []


def test_feature_table_includes_profile_conformance(tmp_path):
    capture = write_capture(tmp_path / "in.pcap", build_packets(generate_conversations(Beacon(), 200), 9000))
    table = build_capture_table(LabelledCapture(capture, "benign"), {})
    columns = table.select_features(["has_profile", "profile_keywords", "profile_likelihood"]).values
    assert not columns[0].any()
    assert columns[-1, 0] == 1 and columns[-1, 1] > 0 > columns[-1, 2]


def test_multicast_flow_raises_no_violation(tmp_path):
    conversations = generate_conversations(Beacon(), 100)
    conversations[-1][0] = True, Beacon().generate_invalid_message(random.Random(0), "length")
    packets = build_packets(conversations, 9000, tcp=False)
    counts = [
        len(run_stage(write_capture(tmp_path / "in.pcap", packets, server=server))[2])
        for server in ("192.0.2.1", "239.1.2.3", "192.0.2.255")
    ]
    assert counts == [1, 0, 0]


def test_stream_without_structure_is_not_established(tmp_path):
    """Like a game's updates: a few leading values, no magic number and no length field. Later ones are longer."""
    rng = random.Random(0)
    conversations = [
        [(index % 2 == 0, bytes([rng.choice([1, 2, 3]), index, *rng.choices(range(5), k=size)])) for index in range(10)]
        for size in [*rng.choices(range(8, 14), k=100), 200]
    ]
    stage, _, violations = run_stage(write_capture(tmp_path / "in.pcap", build_packets(conversations, 9000, False)))
    assert ([protocol.is_established for protocol in stage.protocols], violations) == ([False], [])


def test_requested_port_is_learned_from_six_messages(tmp_path):
    packets = build_packets(generate_conversations(Locker(), 1, exchanges=3), 9000)
    stage = run_stage(write_capture(tmp_path / "in.pcap", packets))[0]
    assert stage.profiles == []
    stage.learn_ports([("udp", 9000), ("tcp", 9000), ("icmp", None)])
    assert [(profile.name, profile.message_count) for profile in stage.profiles] == [("tcp_9000", 6)]


def test_protocol_on_one_long_connection_is_established_and_checked(tmp_path):
    (conversation,) = generate_conversations(Beacon(), 1, exchanges=2500)
    conversation[-200::2] = [(True, Beacon().generate_invalid_message(random.Random(0), "opcode"))] * 100
    stage, _, violations = run_stage(write_capture(tmp_path / "in.pcap", build_packets([conversation], 9000)))
    assert [(protocol.is_established, protocol.profile.flow_count) for protocol in stage.protocols] == [(True, 1)]
    assert {field for _, _, field, _, _ in violations} == {"type"}


def test_incident_on_a_protocol_with_few_messages_shows_its_field_map(sensord, shared, tmp_path):
    (capture,) = (shared / "captures-extended/attack/botnet_c2").glob("*aurora_reverse_shell*")
    sensord("analyze", capture, "--out", tmp_path / "o")
    (profile,) = json.loads((tmp_path / "o/summary.json").read_text())["protocols"]["profiles"]
    assert profile["messages"] < 20
    assert f"Unknown protocol {profile['name']}" in (tmp_path / "o/report.html").read_text()
