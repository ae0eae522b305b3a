"""Test profile learning and the validation of messages against profiles."""

import gzip
import json
import random
import stat
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord.errors import SensordError
from sensord.inference.grammar import ViolationType
from sensord.inference.messages import Messages
from sensord.inference.profile import Profile
from sensord.inference.segmentation.learner import learn_profile
from sensord.inference.signature.mining import learn_signature
from sensord.inference.signature.patterns import PatternMatcher
from sensord.inference.validation import ProfileValidator, describe_violation, get_violated_field_name
from tests.inference.synthetic import Beacon, Key, LittleBeacon, Locker, generate_conversations, to_messages


@cache
def learn_protocol(protocol):
    return learn_profile(to_messages(generate_conversations(protocol(), 100)))


def get_layout(protocol, name):
    kind = next(kind for kind in learn_protocol(protocol).profile.types if kind.name == name)
    return [(field.kind, field.size) for field in kind.fields if field.size or field.max_seen_size]


def write_lines(path, conversations):
    rows = (
        {"hex": p.hex(), "to_server": s, "flow": n}
        for n, conversation in enumerate(conversations)
        for s, p in conversation
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("protocol", "endian"), [(Beacon, "big"), (LittleBeacon, "little")])
def test_a_binary_header_is_found(protocol, endian):
    profile = learn_protocol(protocol).profile
    assert (profile.framing.offset, profile.framing.size, profile.framing.endian) == (6, 2, endian)
    assert {word.hex for word in profile.keywords} == {"b71e", "10", "21", "32", "90", "a1", "b2"}
    header = [("constant", 2), ("constant", 1), ("constant", 1), ("counter", 2), ("length", 2)]
    assert get_layout(protocol, "0x10")[:7] == [*header, ("length", 1), ("string", 0)]
    assert get_layout(protocol, "0x90")[-1][0] == "random"


def test_text_keywords_and_arguments_are_found():
    words = {word.text for word in learn_protocol(Locker).profile.keywords}
    assert words == {"STASH", "FETCH", "PURGE", "KNOCK", "DONE", "HERE", "GONE", "AWAKE"}
    assert [kind for kind, size in get_layout(Locker, "STASH") if not size] == ["string", "length", "string"]


@pytest.mark.parametrize(
    "line", [b"t%(n)04d %(verb)s x\n", b"ACME|%(verb)s|%(n)d\r\n", b"pump%(few)d,%(verb)s,%(n)d\r"]
)
def test_the_type_may_follow_a_tag_a_preamble_or_a_device(line):
    verbs = random.Random(0).choices([b"OPEN", b"SHUT", b"ASK"], k=90)
    payloads = [line % {b"n": n, b"few": n % 4, b"verb": verb} for n, verb in enumerate(verbs)]
    found = learn_profile(Messages.from_payloads(payloads, [True] * 90, range(90)))
    assert [message.type.encode() for message in found.iter_segmented_messages()] == verbs


def test_tlv_records_are_segmented_exactly():
    result = learn_protocol(Key)
    for payload, message in zip(
        result.messages.payloads[::2], list(result.iter_segmented_messages())[::2], strict=True
    ):
        expected_boundaries, offset = {4}, 5
        while offset < len(payload):
            expected_boundaries |= {offset, offset + 1, offset + 2}
            offset += 2 + payload[offset + 1]
        assert set(message.boundaries) == expected_boundaries


def test_the_order_of_types_is_learned():
    script = [(True, b"HELLO a\n"), (False, b"WELCOME\n"), (True, b"ASK b\n"), (False, b"TELL c\n")]
    result = learn_profile(to_messages([script] * 30))
    result.add_conversation()
    assert result.profile.conversation.typical_order == ["client HELLO", "server WELCOME", "client ASK", "server TELL"]


@pytest.mark.parametrize("protocol", [Beacon, LittleBeacon, Locker])
def test_validator_flags_invalid_messages_and_accepts_valid_ones(protocol):
    profile, rng = learn_protocol(protocol).profile, random.Random(1)
    validator = ProfileValidator(profile)
    assert (
        validator.validate_payloads(to_messages(generate_conversations(protocol(), 1000, seed=7)))["violation_type"]
        != ViolationType.NONE
    ).mean() <= 0.001
    for violation, fault, field in [
        ("length", ViolationType.INVALID_LENGTH, "length"),
        ("opcode", ViolationType.UNSEEN_TYPE, "type"),
        ("overlong", ViolationType.OVERLONG_FIELD, "string"),
    ]:
        verdicts = validator.validate_payloads(
            to_messages([[(True, protocol().generate_invalid_message(rng, violation)) for _ in range(300)]])
        )
        assert (verdicts["violation_type"] == fault).mean() >= 0.95
        assert get_violated_field_name(profile, verdicts[0]).startswith(field)
        assert field in describe_violation(profile, verdicts[0])


@pytest.mark.parametrize("error", [-2, -1, 1, 3, 90])
def test_violation_names_invalid_inner_length_field(error):
    payload = Beacon().build_frame(0x10, 1, bytes([6 + error]) + b"sensor\0\0\0\1")
    (verdict,) = ProfileValidator(learn_protocol(Beacon).profile).validate_payloads(to_messages([[(True, payload)]]))
    assert describe_violation(learn_protocol(Beacon).profile, verdict).startswith(
        "field length_2 of message type 1 promises"
    )


def test_sample_does_not_alias_with_alternating_directions():
    messages = to_messages(generate_conversations(Beacon(), 60))
    assert 0.4 < messages.to_server[messages.sample_indices(300)].mean() < 0.6


def test_likelihood_is_higher_for_messages_of_same_protocol():
    validator = ProfileValidator(learn_protocol(Beacon).profile)
    own, other = (
        validator.compute_likelihoods(to_messages(generate_conversations(protocol(), 20, seed=3)))
        for protocol in (Beacon, Locker)
    )
    assert own.mean() > other.mean() + 1


def test_profile_contains_no_field_values(tmp_path):
    script = [(True, b"LOGIN operator hunter2\r\n"), (False, b"OK\r\n")]
    learn_profile(to_messages([script] * 30)).profile.save(tmp_path / "p.json")
    text = (tmp_path / "p.json").read_text()
    assert "LOGIN" in text
    assert "hunter2" not in text and b"hunter2".hex() not in text


payloads = st.binary(max_size=40) | st.text("AB1 =:-&|\r\n", max_size=30).map(str.encode)


@settings(max_examples=100)
@given(st.lists(payloads, min_size=1, max_size=8).filter(any), st.randoms(use_true_random=False))
def test_any_bytes_can_be_learned_and_checked(kinds, rng):
    selected = [rng.choice(kinds) + rng.choice([b"", b"", rng.choice(kinds)]) for _ in range(20)] + kinds * 20
    messages = Messages.from_payloads(
        selected, (n % 3 > 0 for n in range(len(selected))), (n // 7 for n in range(len(selected)))
    )
    result = learn_profile(messages)
    for payload, message in zip(selected, result.iter_segmented_messages(), strict=True):
        assert message.boundaries == sorted(set(message.boundaries) & set(range(1, len(payload))))
        assert {end for span in message.keywords for end in span} <= {0, len(payload), *message.boundaries}
    assert np.isfinite(ProfileValidator(result.profile).compute_likelihoods(messages)).all()
    matcher = PatternMatcher(messages)
    assert all(len(matcher.match_pattern(pattern)) for pattern in learn_signature(result.profile, messages).patterns)
    for protocol in Beacon, Locker:
        assert len(ProfileValidator(learn_protocol(protocol).profile).validate_payloads(messages)) == len(selected)


def test_infer_writes_a_private_profile_and_a_line_for_each_message(sensord, tmp_path):
    conversations = [*generate_conversations(Locker(), 20), [(True, b""), (True, b"\x1b[2JKNOCK\r\n")]]
    process = sensord(
        "protocols", "infer", write_lines(tmp_path / "Locker.jsonl", conversations), "--out", tmp_path / "o"
    )
    lines = list(map(json.loads, (tmp_path / "o/messages.jsonl").read_text().splitlines()))
    assert len(lines) == 202
    assert {"boundaries": [5], "keywords": [[0, 5]], "type": "KNOCK"} in lines
    assert "|4b 4e 4f 43 4b|0d 0a" in process.stdout and "\x1b" not in process.stdout
    assert stat.S_IMODE((tmp_path / "o/locker.json").stat().st_mode) == 0o600
    assert Profile.load(tmp_path / "o/locker.json").conversation


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"hex": "0102"}\n' * 3, "too few messages to learn from: 3, and at least 5"),
        ('{"hex": "01"}\n\n{"hex": "0g"}', "line 3"),
        ('{"flow": 1}', "missing required field `hex`"),
    ],
)
def test_bad_input_names_its_cause(sensord, tmp_path, content, cause):
    (tmp_path / "in.jsonl").write_text(content)
    assert cause in sensord("protocols", "infer", tmp_path / "in.jsonl", status=1).stderr


def test_version_1_profile_round_trips_byte_for_byte():
    path = Path(__file__).with_name("beacon-version-1.json")
    assert Profile.load(path).encode_json() == path.read_bytes()


def test_a_stored_profile_of_version_1_still_checks_messages():
    validator = ProfileValidator(Profile.load(Path(__file__).with_name("beacon-version-1.json")))
    assert not validator.validate_payloads(to_messages(generate_conversations(Beacon(), 20, seed=9)))[
        "violation_type"
    ].any()
    assert validator.validate_payloads(
        to_messages([[(True, Beacon().generate_invalid_message(random.Random(0), "opcode"))]])
    )["violation_type"].all()


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 2}, "newer sensord"), ({"name": 'x"; drop'}, "not a protocol profile")]
)
def test_unsupported_or_invalid_profile_is_rejected(tmp_path, change, cause):
    learn_protocol(Beacon).profile.save(path := tmp_path / "p.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SensordError, match=cause):
        Profile.load(path)


def test_boundary_f1_on_real_text_protocols_meets_minimum(shared):
    """A regression test of the bundled models, which were fitted on these protocols."""
    scores = []
    for name in "ftp", "imap", "smtp", "ssdp":
        rows = list(map(json.loads, gzip.decompress((shared / f"protocols/{name}.jsonl.gz").read_bytes()).splitlines()))
        found = learn_profile(
            Messages.from_payloads(
                *zip(*((bytes.fromhex(r["hex"]), r["to_server"], r["flow"]) for r in rows), strict=True)
            )
        )
        pairs = [
            (set(m.boundaries), set(row["boundaries"]))
            for m, row in zip(found.iter_segmented_messages(), rows, strict=True)
        ]
        scores.append(2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs))
    assert np.mean(scores) >= 0.88


def test_overlong_number_is_not_a_type_key(tmp_path):
    profile = learn_profile(to_messages([[(True, b"9" * 600 + b" on\r\n"), (False, b"OK done\r\n")]] * 40)).profile
    profile.save(tmp_path / "profile.json")
    assert max(len(kind.key) for kind in Profile.load(tmp_path / "profile.json").types) == len(b"OK".hex())


def test_five_messages_give_a_profile_with_lower_confidence():
    few = learn_profile(to_messages([[(True, Beacon().build_frame(0x32, 900 + 77 * n, bytes(n))) for n in range(5)]]))
    assert "b71e" in {keyword.hex[:4] for keyword in few.profile.keywords}
    few_confidence, many_confidence = (
        np.mean([field.confidence for field in result.profile.types[0].fields if field.size])
        for result in (few, learn_protocol(Beacon))
    )
    assert 0 < few_confidence < many_confidence <= 1


@pytest.mark.parametrize("conversation_count", [3, 22, 100])
def test_text_arguments_are_split_at_every_separator(conversation_count):
    result = learn_profile(to_messages(generate_conversations(Locker(), conversation_count)))
    for payload, message in zip(result.messages.payloads, result.iter_segmented_messages(), strict=True):
        spaces = [offset for offset, byte in enumerate(payload) if byte == ord(" ")]
        assert message.boundaries == sorted({*spaces, *(offset + 1 for offset in spaces), len(payload) - 2})


@pytest.mark.parametrize("separator", [b"|", b";", b"\t", b"#"])
def test_record_is_split_at_every_separator(separator):
    records = [
        [b"hello", b"%04X" % (n * 977), b"LAB-PC", b"root", b"Some System 9", b"64-bit", b"n-a"] for n in range(9)
    ]
    result = learn_profile(Messages.from_payloads(list(map(separator.join, records)), [True] * 9, [0] * 9))
    for record, payload, message in zip(
        records, result.messages.payloads, result.iter_segmented_messages(), strict=True
    ):
        fields = [payload[start:end] for start, end in pairwise([0, *message.boundaries, len(payload)])]
        assert fields[::2] == record


def test_infer_without_hmmlearn_names_the_extra(tmp_path):
    program = "import sys; sys.modules['hmmlearn'] = None; from sensord.cli import main; main()"
    path = write_lines(tmp_path / "locker.jsonl", generate_conversations(Locker(), 5))
    command = [sys.executable, "-c", program, "protocols", "infer", path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "STASH" in process.stdout and "pip install '.[order]'" in process.stderr


def test_opaque_field_has_no_size_limit():
    validator = ProfileValidator(learn_protocol(Beacon).profile)
    reply = Beacon().build_frame(0xA1, 1, random.Random(0).randbytes(900))
    assert validator.validate_payloads(to_messages([[(False, reply)]]))["violation_type"] == ViolationType.NONE
