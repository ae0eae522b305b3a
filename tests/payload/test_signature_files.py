"""Test that a user's signature either matches or is rejected with an error that names it."""

import pytest

from sensord.config import Config
from sensord.errors import SensordError
from sensord.payload.signatures import Signatures
from tests.packets import Packet, read_connections, save_capture


def write_signature_file(directory, rule):
    (directory / "plant.toml").write_text(f"[plant]\nudp = [{rule}]\n")
    return directory / "plant.toml"


@pytest.mark.parametrize(
    "rule",
    [
        '{ contains = "unit=" }',
        "{ length = { at = 2, size = 1, plus = 3 } }",
        *(f"{{ hex = ['{spelling}'] }}" for spelling in ("CA FE", "ca:fe", "0xca, 0xfe", r"\xca\xfe", "0xcafe")),
    ],
)
def test_valid_rule_identifies_service(rule, tmp_path):
    packets = [Packet(0, protocol=17, payload=b"\xca\xfe\x06unit=7"), Packet(1, sport=9, protocol=17, payload=b"other")]
    config = Config(signatures=[str(write_signature_file(tmp_path, rule))])
    assert [row["service"] for row in read_connections(save_capture(tmp_path / "x", packets), config=config)] == [
        "plant",
        "-",
    ]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("", "plant has no rule"),
        ("{ min_size = 4 }", "a rule needs"),
        ('{ text = ["A"], at = -1 }', r"plant: .*udp\[0\].at"),
        ('{ text = ["A"], max_size = 99999999999 }', "max_size"),
        ('{ text = ["A"], length = { at = 2 } }', "size"),
        ('{ hex = ["cg"] }', "'g' is not a hexadecimal digit"),
    ],
)
def test_invalid_rule_is_rejected(rule, words, tmp_path):
    with pytest.raises(SensordError, match=words):
        Signatures([write_signature_file(tmp_path, rule)])
