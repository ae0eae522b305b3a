"""Mutation operators for bytes, text, parsed documents and arrays."""

import bz2
import copy
import gzip
import json
import lzma
import re
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np

EDGE_BYTES = (
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\0\0",
    b"\xff\xff",
    b"\0\1",
    b"\xff\xff\xff\x7f",
    b"\x81\0",
    b"\x86\xdd",
)
NUMBERS = (0, 1, -1, 2, 255, 256, 65535, 65536, 2**30, 2**31, 2**32, 10**11, 10**17, 2**63 - 1, 2**63, -(2**63), 10**30)
REALS = (0.5, -0.5, 1e-300, 1e30, 1e308, float("nan"), float("inf"))
TEXTS = (
    *(
        "",
        " ",
        "-",
        "x" * 300,
        "\0",
        "\x1b[2J",
        "\ud800",
        "é٣",
        "../x",
        "/",
        "::",
        "::ffff:1.2.3.4",
        "fe80::1%x",
        "0x1",
    ),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "1970-01-01T00:00:00+23:59", "2025-01-01T00:00:00"),
)
_EDGE_VALUES = (*NUMBERS, *REALS, *TEXTS, None, True, [], {}, [[]], [None], [-1], {"": None})
_EDGE_TOKENS = (
    *(str(value).encode(errors="surrogatepass") for value in (*NUMBERS, *REALS, *TEXTS)),
    *(b"\t", b"\r", b"\n", b"\n#", b'"', b"\\", b"\\x", b"\\ud800", b",", b"[" * 5000, b'{"a":' * 5000, b"9" * 5000),
)
_COMPRESSORS = partial(gzip.compress, compresslevel=1, mtime=0), partial(lzma.compress, preset=0), partial(bz2.compress)


def mutate_bytes(content: bytes, rng: Random, patches: int = 0) -> bytes:
    """Overwrite bytes at random offsets, preserving the length."""
    mutated = bytearray(content)
    for _ in range(bool(content) and (patches or 1 + int(len(content) * 10 ** rng.uniform(-4.5, -1.5)))):
        offset, other = rng.randrange(len(content)), rng.randrange(len(content))
        patch = rng.choice((rng.choice(EDGE_BYTES), rng.randbytes(1), content[other:][: rng.randrange(24)]))
        mutated[offset : offset + len(patch)] = patch
    return bytes(mutated[: len(content)])


def splice_bytes(content: bytes, rng: Random) -> bytes:
    """Delete or duplicate a random range, or truncate `content`."""
    one, other = (rng.randint(0, len(content)) for _ in range(2))
    return content[:one] + content[other:] * (rng.random() < 0.7)


def compress_randomly(content: bytes, rng: Random) -> bytes:
    """Compress `content` with probability 0.1, and mutate half of the compressed results."""
    if rng.random() < 0.9:
        return content
    compressed = rng.choice(_COMPRESSORS)(content)
    return rng.choice((compressed, compressed, mutate_bytes(compressed, rng, 1), splice_bytes(compressed, rng)))


def mutate_tokens(text: bytes, rng: Random) -> bytes:
    """Replace random tokens with edge-case values or with other tokens of `text`."""
    tokens = re.findall(rb"[\w.+:-]+|.", text, re.DOTALL)
    for _ in range(bool(tokens) and rng.choice((1, 1, 2, 5, 1 + len(tokens) // 50))):
        tokens[rng.randrange(len(tokens))] = rng.choice(rng.choice((_EDGE_TOKENS, tokens)))
    return b"".join(tokens)


def mutate_text(text: bytes, rng: Random) -> bytes:
    return rng.choice((mutate_tokens, mutate_tokens, mutate_tokens, mutate_bytes, splice_bytes))(text, rng)


def mutate_document(document: Any, rng: Random) -> Any:
    """Return a copy with one or two values deleted, repeated or replaced. Each path is equally likely."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice((1, 1, 2))):
        locations: dict[str, list[tuple[Any, Any]]] = {}
        for kind, *location in _iter_locations(root, ""):
            locations.setdefault(kind, []).append(tuple(location))
        parent, key = rng.choice(rng.choice([*locations.values()]))
        value, action = parent[key], rng.randrange(8)
        if action == 0 and parent is not root:
            del parent[key]
        elif action == 1 and isinstance(value, list):
            parent[key] = value * rng.choice((0, 2, 40))
        else:
            same_type_values = {int: (*NUMBERS, *range(12)), float: REALS, str: TEXTS}.get(type(value), _EDGE_VALUES)
            parent[key] = copy.deepcopy(rng.choice(same_type_values if action < 6 else _EDGE_VALUES))
    return root[0]


def _iter_locations(parent: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each value's path, parent and key. All items of a list or of a large mapping share one path."""
    named = isinstance(parent, dict) and len(parent) < 48
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield (child_path := f"{path}.{key if named else ''}"), parent, key
        if isinstance(parent[key], dict | list):
            yield from _iter_locations(parent[key], child_path)


def mutate_json(text: bytes, rng: Random) -> bytes:
    if rng.random() < 0.2:
        return mutate_text(text, rng)
    return json.dumps(mutate_document(json.loads(text), rng)).encode()


def mutate_array(array: np.ndarray, rng: Random) -> np.ndarray:
    """Return `array` with another dtype, another shape, or edge-case values."""
    with np.errstate(all="ignore"):
        if rng.random() < 0.1:
            return array.astype(rng.choice(("f2", "f4", "f8", "i4", "i8", "u1", "u4", "u8", "?")))
        if rng.random() < 0.3 or not array.size:
            shapes = array[:0], array[1:], array[..., 1:], array[..., :0], array.ravel(), array[None], array.T
            return rng.choice((*shapes, np.concatenate([array, array])))
        mutated, value = array.copy(), np.array(rng.choice((*NUMBERS[:14], *REALS))).astype(array.dtype)
        mutated.reshape(-1)[rng.choice((rng.randrange(array.size), 0, -1, slice(None)))] = value
        return mutated
