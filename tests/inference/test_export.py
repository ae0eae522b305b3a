"""Test the exported dissectors in tshark and the exported rules in Suricata."""

import json
import random
import shutil
import subprocess
from collections import Counter

import pytest
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from sensord import Config, infer_protocols
from sensord.errors import SensordError
from sensord.inference.export import rules, wireshark
from sensord.inference.export.review import CheckResult, review_signature
from sensord.inference.profile import Pattern, Profile, Signature
from sensord.inference.segmentation.learner import learn_profile
from tests.conftest import ROOT, require_programs
from tests.inference.synthetic import (
    Beacon,
    Key,
    LittleBeacon,
    Locker,
    Packet,
    build_packets,
    generate_conversations,
    to_messages,
    write_capture,
)


def run_tshark(script, capture, *fields):
    require_programs("tshark")
    command = ["tshark", "-n", "-r", capture, "-X", f"lua_script:{script}", "-Tfields", *(f"-e{f}" for f in fields)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Lua" not in process.stderr + process.stdout
    return [row for row in (line.split("\t") for line in process.stdout.splitlines()) if any(row)]


def read_alerts(rules_path, capture, directory):
    """Run Suricata, and return its alerts."""
    require_programs("suricata")
    (directory / "suricata.yaml").write_text(
        "%YAML 1.1\n---\noutputs:\n  - eve-log: {enabled: yes, filename: eve.json, types: [alert]}\n"
    )
    shutil.rmtree(directory / "log", ignore_errors=True)
    (directory / "log").mkdir()
    command = ["suricata", "-c", directory / "suricata.yaml", "-S", rules_path, "-k", "none", "-r", capture]
    subprocess.run([*command, "-l", directory / "log", "--runmode", "single", "--init-errors-fatal"], check=True)
    return list(map(json.loads, (directory / "log/eve.json").read_text().splitlines()))


def run_suricata(rules_path, capture, directory):
    """Run Suricata, and return the server port of each alert."""
    return [min(event["src_port"], event["dest_port"]) for event in read_alerts(rules_path, capture, directory)]


@pytest.mark.parametrize("tcp", [True, False])
@pytest.mark.parametrize("protocol", [Beacon(), LittleBeacon(), Locker()])
def test_tshark_shows_the_fields(tmp_path, protocol, tcp):
    conversations = generate_conversations(protocol, 40)
    capture = write_capture(tmp_path / "in.pcap", build_packets(conversations, protocol.port, tcp))
    (profile,) = (learned.profile for learned in infer_protocols(capture).learned)
    (tmp_path / "d.lua").write_text(wireshark.generate_dissector(profile))
    sent = [payload for conversation in conversations for _, payload in conversation]
    names = ["type", "string_1", "length_1"] + ["counter_1"] * (profile.encoding == "binary")
    rows = run_tshark(tmp_path / "d.lua", capture, *(f"sensord_{profile.name}.{name}" for name in names))
    for payload, row in zip(sent, rows, strict=True):
        if payload.startswith(b"STASH"):
            assert row == payload.decode().split()[:3]
        elif profile.encoding == "binary":
            number = int.from_bytes(payload[4:6], profile.framing.endian)
            name = payload[9:-4].decode() if payload[3] == 0x10 else ""
            assert row == [f"0x{payload[3]:02x}", name, str(len(payload) - 8), str(number)]


@pytest.mark.parametrize("protocol", [Beacon(), LittleBeacon(), Locker()])
def test_exports_match_by_content_without_ports(sensord, tmp_path, protocol):
    learn_profile(to_messages(generate_conversations(protocol, 40)), "made_up").profile.save(tmp_path / "p.json")
    for name in "p.rules", "p.lua":
        sensord("protocols", "export", tmp_path / "p.json", "-o", tmp_path / name)
    other = Locker() if isinstance(protocol, Beacon) else Beacon()
    mixed = build_packets(generate_conversations(protocol, 5, seed=1), 1001) + build_packets(
        generate_conversations(protocol, 4, seed=2), 1002, tcp=False
    )
    capture = write_capture(tmp_path / "in.pcap", mixed + build_packets(generate_conversations(other, 5), 1003))
    assert sorted(run_suricata(tmp_path / "p.rules", capture, tmp_path)) == [1001] * 5 + [1002] * 4
    assert run_suricata(tmp_path / "p.rules", ROOT / "pcaps/demo.pcap", tmp_path) == []
    assert len(run_tshark(tmp_path / "p.lua", capture, "sensord_made_up.type")) == 90


def test_rule_requires_correct_length_field(tmp_path):
    profile = learn_profile(to_messages(generate_conversations(Beacon(), 40))).profile
    (tmp_path / "p.rules").write_text(rules.generate_suricata_rules(profile))
    capture_packets = [
        Packet(0, 1002 + error, True, Beacon().build_frame(0x21, 1, b"abcd", error)) for error in (-1, 0, 1)
    ]
    assert run_suricata(tmp_path / "p.rules", write_capture(tmp_path / "in.pcap", capture_packets), tmp_path) == [1002]


def test_exports_escape_special_characters_in_keywords(tmp_path):
    magic = b"\"]]\\;)\n'"
    conversations = [
        [(True, magic + bytes([0, 0, kind, 0, 0, n]) + bytes(kind))] for n in range(40) for kind in (34, 92)
    ]
    capture = write_capture(tmp_path / "in.pcap", build_packets(conversations, 1001, tcp=False))
    (profile,) = (learned.profile for learned in infer_protocols(capture).learned)
    assert magic.hex() in {word.hex for word in profile.keywords}
    (tmp_path / "p.rules").write_text(rules.generate_suricata_rules(profile))
    (tmp_path / "p.lua").write_text(wireshark.generate_dissector(profile))
    assert run_suricata(tmp_path / "p.rules", capture, tmp_path) == [1001] * 80
    assert run_tshark(tmp_path / "p.lua", capture, "sensord_udp_1001.keyword_1") == [[magic.hex()]] * 80


def infer_profile(tmp_path, conversations, port=9000, extra_packets=()):
    capture = write_capture(tmp_path / "training.pcap", [*build_packets(conversations, port), *extra_packets])
    (learned,) = infer_protocols(capture).learned
    return learned.profile


def test_rules_from_other_tuya_devices_match_a_held_out_device(shared, tmp_path):
    capture = shared / "captures/benign/ndpi__tuya_lp.pcap"
    packets = rdpcap(str(capture))
    patterns = set()
    for device in sorted({packet[IP].src for packet in packets}):
        (learned,) = infer_protocols([packet for packet in packets if packet[IP].src != device]).learned
        patterns.update(learned.profile.signature.patterns)
        assert ([keyword.hex for keyword in learned.profile.keywords], learned.profile.header_size) == (
            ["000055aa"],
            20,
        )
    assert [pattern.prefix for pattern in patterns] == ["000055aa"]  # so one run of Suricata tests every device
    learned.profile.ports = []
    (tmp_path / "p.rules").write_text(rules.generate_suricata_rules(learned.profile))
    alerts = read_alerts(tmp_path / "p.rules", capture, tmp_path)
    assert {alert["src_ip"] for alert in alerts} == {packet[IP].src for packet in packets}


def test_export_options_reach_suricata_and_cover_a_rare_type(sensord, tmp_path):
    conversations = generate_conversations(Locker(), 20)
    conversations[3].append((True, b"REBOOT now\r\n"))
    infer_profile(tmp_path, conversations).save(tmp_path / "p.json")
    other_port = build_packets([[(True, b"REBOOT later\r\n")], [(True, b"RESET later\r\n")]], 1001)
    capture, message = write_capture(tmp_path / "in.pcap", other_port), 'Locker "C2"; sid:1; \\'
    options = "--any-port", "--name", "locker", "--msg", message, "--classtype", "trojan-activity", "--check", capture
    process = sensord("protocols", "export", tmp_path / "p.json", "-o", tmp_path / "p.rules", *options)
    assert "20 of 20 held-out conversations" in process.stderr
    assert "1 of 2 sampled conversations match; tcp 1001: 1" in process.stderr
    assert "classtype:trojan-activity;" in (tmp_path / "p.rules").read_text()
    (alert,) = read_alerts(tmp_path / "p.rules", capture, tmp_path)
    assert (alert["alert"]["signature"], alert["dest_port"]) == (message, 1001)


@pytest.mark.parametrize("protocol", [LittleBeacon(), Locker()])
def test_exported_signature_file_makes_the_protocol_known_on_any_port(tmp_path, protocol):
    profile = infer_profile(tmp_path, generate_conversations(protocol, 20))
    profile.name = "plant"
    (tmp_path / "plant.toml").write_text(rules.generate_signature_file(profile))
    packets = build_packets(generate_conversations(protocol, 9, seed=5), 1001)
    packets += build_packets(generate_conversations(Key(), 9), 1002)
    config = Config(signatures=(str(tmp_path / "plant.toml"),))
    findings = infer_protocols(write_capture(tmp_path / "in.pcap", packets), include_known=True, config=config)
    flow_counts = {learned.profile.name: learned.profile.flow_count for learned in findings.learned}
    assert flow_counts == {"tcp_plant": 9, "tcp_1002": 9}


def test_pattern_uses_the_clear_header_of_an_encrypted_protocol(tmp_path):
    rng = random.Random(0)
    repeated_block = rng.randbytes(16)
    bodies = (repeated_block + rng.randbytes(rng.randrange(200, 400)) for _ in range(12))
    conversations = [[(True, b"\xc3\x9a" + len(body).to_bytes(2) + body)] for body in bodies]
    profile = infer_profile(tmp_path, conversations)
    (pattern,) = profile.signature.patterns
    assert (pattern.prefix, pattern.framing.offset, profile.header_size) == ("c39a", 2, 4)
    assert profile.types[0].fields[-1].kind == "random"


def test_fit_is_measured_on_held_out_conversations(tmp_path):
    """Each conversation has its own constant prefix, so no pattern can match another conversation."""
    conversations = [[(True, bytes([200 + index] * 6) + bytes([0, n])) for n in range(8)] for index in range(2)]
    signature = infer_profile(tmp_path, conversations).signature
    assert (signature.held_out_count, signature.held_out_match_count) == (2, 0)


def test_export_refuses_patterns_that_miss_most_held_out_conversations(sensord, tmp_path):
    profile = Profile.load(ROOT / "tests/inference/beacon-version-1.json")
    profile.ports, profile.signature = [7411], Signature([Pattern("c8c8c8c8")], 4, 0, 0)
    profile.save(tmp_path / "p.json")
    arguments = "protocols", "export", tmp_path / "p.json", "-o", tmp_path / "p.rules"
    process = sensord(*arguments, status=1)
    assert "miss 4 of 4 held-out conversations" in process.stderr and "--force" in process.stderr
    assert not (tmp_path / "p.rules").exists()
    sensord(*arguments, "--force")
    assert "# warning: the patterns miss 4 of 4 held-out conversations" in (tmp_path / "p.rules").read_text()


@pytest.mark.parametrize(
    ("held_out", "check", "warning", "error"),
    [
        ((20, 20), CheckResult(9, Counter(), Counter({("tcp", 7411): 5})), None, None),
        ((20, 20), None, "not checked against benign traffic", None),
        ((20, 17), CheckResult(9, Counter(), Counter()), "miss 3 of 20", None),
        ((0, 0), CheckResult(9, Counter(), Counter()), "may depend on values", None),
        ((20, 20), CheckResult(9, Counter(), Counter({("tcp", 80): 2})), "2 conversations on other ports", None),
        ((20, 20), CheckResult(9, Counter(smtp=1), Counter()), None, "known protocols in the --check captures: smtp"),
    ],
)
def test_review_reports_doubtful_patterns(held_out, check, warning, error):
    profile = Profile.load(ROOT / "tests/inference/beacon-version-1.json")
    profile.ports, profile.signature = [7411], Signature([Pattern("b71e01")], *held_out, 0)
    for problems, expected in zip(review_signature(profile, False, check), (warning, error), strict=True):
        assert [expected in problem for problem in problems] == [True] if expected else not problems


def test_pattern_that_matches_a_known_protocol_is_dropped(tmp_path):
    conversations = [[(True, b"KNOCK a\r\n"), (False, b"AWAKE b\r\n"), (True, b"STATUS c\r\n")]] * 6
    web = build_packets([[(True, b"GET / HTTP/1.1\r\n\r\n"), (False, b"STATUS ok")]], 80, first_client=50)
    signature = infer_profile(tmp_path, conversations, extra_packets=web).signature
    assert {bytes.fromhex(pattern.prefix) for pattern in signature.patterns} == {b"KNOCK ", b"AWAKE "}
    assert signature.other_count == 1


def test_unspecific_pattern_is_exported_only_with_a_port(tmp_path):
    profile = infer_profile(tmp_path, [[(True, b"\x81" + bytes([128 + n]) * (n + 1))] for n in range(20)])
    assert "-> any [9000]" in rules.generate_suricata_rules(profile)
    with pytest.raises(SensordError, match="too few fixed bytes"):
        rules.generate_signature_file(profile)


def test_version_1_profile_exports_rules(tmp_path):
    profile = Profile.load(ROOT / "tests/inference/beacon-version-1.json")
    profile.ports = []
    (tmp_path / "p.rules").write_text(rules.generate_suricata_rules(profile))
    capture = write_capture(tmp_path / "in.pcap", build_packets(generate_conversations(Beacon(), 3, seed=4), 1001))
    assert run_suricata(tmp_path / "p.rules", capture, tmp_path) == [1001] * 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [(rules.RuleOptions(message="a\nalert"), "one line"), (rules.RuleOptions(classtype="a; drop"), "classtype")],
)
def test_invalid_rule_option_is_rejected(options, cause):
    with pytest.raises(SensordError, match=cause):
        rules.generate_suricata_rules(Profile.load(ROOT / "tests/inference/beacon-version-1.json"), options)
