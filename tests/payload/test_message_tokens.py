"""Test that the tokens of a message identify its protocol, and not its values."""

import random

import numpy as np
import pytest

from sensord.jit import kernel
from sensord.payload.message_tokens import compute_message_tokens


@kernel
def run_kernel(data, length):
    return compute_message_tokens(data, length)


def compute_tokens(payload):
    return run_kernel(np.frombuffer(bytearray(payload[:128]), np.uint8), len(payload))


def generate_encrypted_frame(rng):
    body = b"\x9c" + rng.randbytes(rng.randrange(60, 900))
    return len(body).to_bytes(4, "little") + body


GENERATORS = [
    lambda rng: b"INFO|host%d|10.0.0.%d|US|\n" % (rng.randrange(99), rng.randrange(255)),
    lambda rng: b"PING host%d\r\n" % rng.randrange(99),
    lambda rng: b'{"id":%d,"method":"login","user":"u%d"}' % (rng.randrange(999), rng.randrange(99)),
    lambda rng: b"\xc3\x9a" + (size := rng.randrange(1, 900)).to_bytes(2) + b"\x9c" * size,
    generate_encrypted_frame,
]


def test_tokens_are_stable_within_a_protocol_and_differ_between_protocols():
    rng = random.Random(0)
    tokens = [{compute_tokens(generate(rng)) for _ in range(50)} for generate in GENERATORS]
    assert [len(each) for each in tokens] == [1] * len(GENERATORS)
    assert len(set().union(*tokens)) == len(GENERATORS)


@pytest.mark.parametrize("payload", [b"", b"1", b"\0"])
def test_tiny_message_has_no_keyword_tokens(payload):
    assert compute_tokens(payload)[:2] == (0, 0)
