"""JA4 against the examples in its specification (FoxIO, technical_details/JA4.md), and JA3 after a retry."""

import hashlib

import pytest

from tests.analyzers.dialogues import CLIENT, SERVER, TLS_HELLO, Dialogue, add_length, collect_records

CIPHERS = "1301 1302 1303 c02b c02f c02c c030 cca9 cca8 c013 c014 009c 009d 002f 0035"
EXTENSIONS = "001b 0000 0033 0010 4469 0017 002d 000d 0005 0023 0012 002b ff01 000b 000a 0015"
ALGORITHMS = "0403 0804 0401 0503 0805 0501 0806 0601"


def compute_ja4(alpn=b"h2", algorithms=ALGORITHMS, ciphers=CIPHERS):
    """Return the JA4 of the specification's hello, with GREASE in its ciphers, extensions and versions."""
    values = {
        "0000": add_length(b"\0" + add_length(b"example.org", 2), 2),
        "0010": add_length(add_length(alpn, 1), 2),
        "000d": add_length(bytes.fromhex(algorithms), 2),
        "002b": add_length(bytes.fromhex("7a7a 0304 0303"), 1),
    }
    names = ["1a1a", *EXTENSIONS.split()]
    extensions = b"".join(bytes.fromhex(name) + add_length(values.get(name, b""), 2) for name in names)
    body = b"\3\3" + bytes(33) + add_length(bytes.fromhex("0a0a" + ciphers), 2) + b"\1\0" + add_length(extensions, 2)
    record = b"\x16\3\1" + add_length(b"\1" + add_length(body, 3), 2)
    return collect_records(Dialogue([(CLIENT, record)]))["ssl"][0]["ja4"]


def test_ja4_equals_the_examples():
    assert compute_ja4() == "t13d1516h2_8daaf6152771_e5627efa2ab1"
    assert compute_ja4(algorithms="") == "t13d1516h2_8daaf6152771_6d807ffa2a79"
    assert compute_ja4(ciphers="") == "t13d0016h2_000000000000_e5627efa2ab1"


@pytest.mark.parametrize(
    ("alpn_hex", "expected"),
    [("", "00"), ("68", "hh"), ("ab", "ab"), ("abcd", "ad"), ("30ab", "3b"), ("3031abcd", "3d"), ("30abcd31", "01")],
)
def test_alpn_characters_equal_the_examples(alpn_hex, expected):
    assert compute_ja4(bytes.fromhex(alpn_hex))[8:10] == expected


def test_fingerprints_after_hello_retry_request_describe_the_first_hello():
    """As in Suricata: the server's request changes the second hello, which therefore does not identify the client."""
    retry_random, extensions = hashlib.sha256(b"HelloRetryRequest").digest(), b"\0\x2b\0\2\3\4"
    retry_request = b"\2" + add_length(b"\3\3" + retry_random + b"\0\x13\1\0" + add_length(extensions, 2), 3)
    second_hello = TLS_HELLO.replace(b"\0\x15\1\x2c", b"\0\x2c\1\x2c")  # a cookie replaces the padding
    messages = [(CLIENT, TLS_HELLO), (SERVER, b"\x16\3\3" + add_length(retry_request, 2)), (CLIENT, second_hello)]
    (retried,), (first,), (second,) = (
        collect_records(Dialogue(selected))["ssl"] for selected in (messages, messages[:1], messages[2:])
    )
    assert retried["ssl_history"] == "CjC"
    assert retried["ja3"] == hashlib.md5(b"771,4865,0-16-43-21,,", usedforsecurity=False).hexdigest() != second["ja3"]
    assert retried["ja4"] == first["ja4"] != second["ja4"]
