"""Synthetic binary protocols with known fields and types. There are too few real protocols to fit the models on.

A field definition is a function from the state of an exchange to a list of fields, each a `bytes` or a `Keyword`.
"""

import random
import string
import struct
from itertools import accumulate

HEADER_PARTS = {"magic": 0.45, "version": 0.4, "length": 0.7, "number": 0.65, "session": 0.35, "station": 0.3}
HEADER_PARTS |= {"flags": 0.45, "status": 0.2, "reserved": 0.35, "time": 0.1, "direction": 0.2, "checksum": 0.12}
HEADER_PARTS |= {"integer": 0.5, "identifier": 0.12, "address": 0.08}
HEADER_ORDER = {"magic": -2.5, "version": -0.7, "type": -0.3, "length": -0.2}
BODY_PARTS = {"integer": 14, "flags": 2, "reserved": 2.5, "session": 1.5, "checksum": 0.7, "time": 1, "number": 0.6}
BODY_PARTS |= {"address": 1.5, "identifier": 1.5, "float": 0.4, "string": 4, "array": 0.7, "repeated": 1, "blob": 0.7}
BODY_STYLES = {"fields": 12, "records": 4, "opaque": 2, "asn1": 0.7, "varint": 0.5}
SYLLABLES = ["a", "e", "i", "o", "u", "an", "er", "in", "on", "st", "re", "at", "ch", "co", "de", "get", "set", "us"]
SYLLABLES += ["ser", "ver", "na", "me", "da", "ta", "lo", "g", "ma", "po", "rt", "ti", "s", "t", "n"]


class Keyword(bytes):
    """A field that is a magic number, a message's type or a record's tag."""


def generate_word(rng):
    return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 5)))


def generate_value(rng, kind):
    """Return a text value. `kind` is from 0 to 9, and selects its form."""
    word = generate_word(rng)
    match kind:
        case 0 | 1:
            return word if kind else word.capitalize() + generate_word(rng).capitalize()
        case 2 | 3:
            return str(int(10 ** rng.uniform(0, 2 * kind - 2)))
        case 4:
            return f"{word}.{generate_word(rng)}.{rng.choice(['com', 'org', 'txt', 'local'])}"
        case 5:
            return f"{rng.choice(['/', '/', 'C:\\'])}{word}{rng.choice('/_-@')}{generate_word(rng)}"
        case 6:
            return ".".join(str(rng.randrange(256)) for _ in range(rng.choice([2, 4, 4])))
        case 7:
            return rng.randbytes(rng.choice([2, 4, 8, 16])).hex()
        case 8:
            return f"{word.upper()}{rng.choice(['', '-', '_'])}{rng.randrange(100)}"
    return "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(4, 24)))


def build_row(fields, to_server, flow, message_type):
    """Return the labelled message that consists of `fields`."""
    fields = [field for field in fields if field]
    offsets = [0, *accumulate(map(len, fields))]
    return {
        "hex": b"".join(fields).hex(),
        "to_server": to_server,
        "flow": flow,
        "boundaries": offsets[1:-1],
        "type": message_type,
        "keywords": [offsets[index : index + 2] for index, field in enumerate(fields) if isinstance(field, Keyword)],
    }


def choose_weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


class SyntheticProtocol:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.endian = rng.choice(["big", "big", "big", "little", "little"])
        self.word_size = rng.choice([0, 0, 0, 0, 1, 2, 4, 4])  # the usual size of an integer, if there is one
        self.constant_probability = rng.uniform(0.1, 0.7)  # a capture of few hosts has many constant fields
        self.string_style = rng.randrange(6)
        parts = ["type", *(part for part, probability in HEADER_PARTS.items() if rng.random() < probability)]
        parts += rng.choices(["integer", "integer", "reserved", "session", "station"], k=rng.choice([0, 0, 0, 1, 2, 5]))
        self.header_parts = sorted(parts, key=lambda part: rng.random() + HEADER_ORDER.get(part, 0))
        self.header = [self._define_field(part) for part in self.header_parts]
        self.type_keys = self._define_type_keys(rng.choice([1, 2, 2, 3, 4, 5, 6, 8, 12]))
        self.type_weights = [rng.random() ** 3 + 0.02 for _ in self.type_keys]
        self.body_style, self.records = choose_weighted(rng, BODY_STYLES), self._define_records()
        shared_bodies, shared_probability = [self._define_body(), self._define_body()], rng.choice([0, 0.3, 0.3, 0.9])
        self.bodies = {
            (key, is_reply): shared_bodies[is_reply] if rng.random() < shared_probability else self._define_body()
            for keys in self.type_keys
            for is_reply, key in enumerate(keys)
        }
        self.trailer = rng.choice([None] * 6 + [self._define_field("checksum")] * 2 + [self._define_field("integer")])
        self.length_origin = rng.choice(["message", "message", "body", "field"])

    def _encode_integer(self, value, size):
        return (value % 256**size).to_bytes(size, self.endian)

    def _choose_size(self, *sizes):
        size = self.rng.choice(sizes)
        return self.word_size if self.word_size and size <= 4 and self.rng.random() < 0.7 else size

    def _define_type_keys(self, count):
        """Return the key of the request and of the reply for each of `count` types."""
        rng, size = self.rng, self._choose_size(1, 1, 1, 1, 2, 2, 4)
        if rng.random() < 0.12:
            size = rng.choice([1, 1, 3, 4, 4, 8, 12])
            words = [generate_word(rng).encode()[:size].ljust(size, b"\0") for _ in range(2 * count)]
            words = [word.upper() if size <= 4 else word for word in words]
            return list(zip(words[:count], words[count:], strict=True))
        limit = rng.choice([count + 2, 2 * count + 2, 32, 127, 127 if size == 1 else 1200])
        codes = rng.sample(range(rng.choice([0, 1, 1]), limit), count)
        shift = rng.choice([0] * 6 + [3, 4]) * (limit <= 16)
        reply_offset = rng.choice([0, 0, 0, 1, 1, 1 << 8 * min(size, 2) - 1, limit, 256 * (size > 1)])
        replies = [code + reply_offset for code in codes] if rng.random() < 0.85 else [limit] * count
        base = rng.choice([0] * 8 + [0x40, 0x80, 0xA0])
        return [
            tuple(self._encode_integer((code << shift) + base, size) for code in pair)
            for pair in zip(codes, replies, strict=True)
        ]

    def _cache_values(self, generate, scopes=("message", "message", "exchange", "flow", "pool", "pool", "reply")):
        """Return a definition that calls `generate` once for each message, exchange, flow, ... or only once."""
        rng, values = self.rng, {}
        scope = "protocol" if rng.random() < self.constant_probability else rng.choice(scopes)
        pool_size = rng.randint(2, 6)

        def get_fields(state):
            key = int(rng.random() ** 2 * pool_size) if scope == "pool" else state.get(scope)
            if key not in values:
                values[key] = generate()
            return values[key]

        return get_fields

    def _define_integer(self, size):
        rng = self.rng
        bits = min(rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 8, 10, 12, 16, 20]), 8 * size)
        base = rng.randrange(1 << bits)
        generate = rng.choice(
            [lambda: rng.randrange(1 << bits)] * 4
            + [lambda: int(2 ** rng.uniform(0, bits))] * 3
            + [lambda: 1 << rng.randrange(bits + 1), lambda: base + rng.randrange(20), lambda: rng.choice([0, 0, base])]
            + [
                lambda: rng.choice([1, 3, 5, 6]) * 10 ** rng.randrange(bits // 4 + 1),
                lambda: rng.choice([-1, -1, base]),
            ]
        )
        return self._cache_values(lambda: [self._encode_integer(generate(), size)])

    def _define_field(self, part):
        rng, encode, constant = self.rng, self._encode_integer, self.rng.randbytes(16)
        size = self._choose_size(1, 1, 1, 2, 2, 2, 4, 4)
        match part:
            case "type":
                return lambda state: [Keyword(state["key"])]
            case "magic":
                letters = generate_word(rng).upper().encode() + b"X" * 4
                magic = rng.choice([constant, constant, letters, constant[:1] + letters])[
                    : rng.choice([1, 2, 2, 4, 4, 4])
                ]
                return lambda state: [Keyword(magic)]
            case "version":
                version = [encode(rng.randint(1, 5), self._choose_size(1, 1, 1, 2)), *rng.choice([[], [], [b"\0"]])]
                return lambda state: version
            case "length":
                size = max(2, self._choose_size(2, 2, 2, 4, 4)) if rng.random() < 0.9 else rng.choice([1, 1, 3])
                return lambda state: [bytes(size)]
            case "reserved":
                size = rng.choice([size] * 6 + [3, 6, 8, 8, 16])
                return lambda state: [bytes(size)]
            case "number":
                size, step = self._choose_size(1, 2, 2, 4, 4, 4, 8), rng.choice([1, 1, 1, 1, 2, 160])
                origin = rng.choice([0, 0, 0, 7919, 2_654_435_761])
                return lambda state: [encode((state["flow"] + 1) * origin + state["ordinal"] * step, size)]
            case "time":
                size, scale = rng.choice([(4, 1), (4, 1), (8, 1000), (8, 10**7), (8, 1 << 32)])
                start, interval = rng.randrange(10**9, 18 * 10**8), rng.choice([0.1, 1, 30, 1000])
                return lambda state: [
                    encode(int((start + (state["exchange"] + rng.random()) * interval) * scale), size)
                ]
            case "direction":
                first, step = rng.choice([(0, 1), (1, 1), (0, 128), (128, 64)])
                return lambda state: [encode(first + step * state["reply"], size)]
            case "status":
                return lambda state: [encode(state["reply"] * (rng.random() < 0.2) * rng.choice(constant[:3]), size)]
            case "flags":
                masks = [1 << rng.randrange(8 * size) for _ in range(rng.randint(1, 6))]
                return self._cache_values(lambda: [encode(sum({mask for mask in masks if rng.random() < 0.6}), size)])
            case "checksum":
                size = rng.choice([1, 2, 2, 2, 4, 4])
                return lambda state: [rng.randbytes(size)]
            case "session":
                size = rng.choice([2, 4, 4, 4, 8])
                return self._cache_values(lambda: [rng.randbytes(size)], ["flow", "flow", "exchange", "pool"])
            case "identifier":
                size = rng.choice([6, 8, 12, 16, 16, 16, 20, 32, 32])
                return self._cache_values(lambda: [rng.randbytes(size)])
            case "station":
                return self._cache_values(lambda: [encode(rng.choice(constant) >> constant[0] % 7, size)], ["flow"])
            case "address":
                return self._define_address()
            case "float":
                layout = (">" if self.endian == "big" else "<") + rng.choice("fffd")
                return self._cache_values(lambda: [struct.pack(layout, constant[0] + rng.random())])
            case "string":
                return self._define_string()
            case "blob":
                return self._cache_values(lambda: [encode(count := rng.randint(3, 40), size), rng.randbytes(count)])
            case "array" | "repeated":
                item = self._define_fields(1 if part == "array" else rng.randint(2, 5), is_flat=True)
                get_count = self._cache_values(lambda: rng.randint(1, 5))
                return lambda state: self._repeat_fields(item, get_count(state), size, state)
        return self._define_integer(rng.choice([size] * 15 + [3, 8]))

    def _repeat_fields(self, item, count, count_size, state):
        items = (item(state | {"message": (state["message"], index)}) for index in range(count))
        return [self._encode_integer(count, count_size), *(field for fields in items for field in fields)]

    def _define_address(self):
        rng = self.rng
        ipv4 = [
            (b"\xc0\xa8" + rng.randbytes(1), 4, True),
            (b"\x0a\0", 4, False),
            (b"", 4, True),
            (b"\xff" * 3, 4, False),
        ]
        mac, link_local = (b"\0" + rng.randbytes(2), 6, False), (b"\xfe\x80" + bytes(6), 16, False)
        ipv6 = b"\x20\x01" + rng.randbytes(4) + bytes(9), 16, True
        prefix, size, has_port = rng.choice([*ipv4, mac, link_local, ipv6])
        port_size = 2 * (has_port and rng.random() < 0.5)
        return self._cache_values(lambda: [prefix + rng.randbytes(size - len(prefix)), rng.randbytes(port_size)])

    def _define_string(self):
        rng, encode = self.rng, self._encode_integer
        style = self.string_style if rng.random() < 0.8 else rng.randrange(7)
        kind, size, width = rng.randrange(10), self._choose_size(1, 1, 2, 2, 4), rng.choice([8, 16, 16, 20, 32, 64])
        terminator, word_count = rng.choice([b"", b"", b"\0"]), rng.choice([1] * 7 + [4])

        def generate_fields():
            text = " ".join(generate_value(rng, kind) for _ in range(word_count)).encode()
            match style:
                case 0 | 1:
                    return [encode(len(text + terminator), size), text + terminator]
                case 2:
                    return [text + b"\0"]
                case 3:
                    return [text[: width - 1].ljust(width, b"\0")]
                case 4:
                    return [encode(len(text), 4), text, bytes(-len(text) % 4)]
                case 5 if width < 20:
                    return [
                        encode(len(text) * (1 + width // 16), size),
                        (text + terminator).decode().encode("utf-16-le"),
                    ]
            return [b"".join(bytes([len(label)]) + label for label in text.split(b".")) + b"\0"]

        return self._cache_values(generate_fields)

    def _define_fields(self, count, is_flat=False):
        parts = [choose_weighted(self.rng, BODY_PARTS) for _ in range(count)]
        parts = ["integer" if is_flat and part in ("array", "repeated") else part for part in parts]
        definitions = [self._define_field(part) for part in parts]
        return lambda state: [field for definition in definitions for field in definition(state)]

    def _define_records(self):
        """Return the definitions of tag-length-value records of one format."""
        rng = self.rng
        tag_size, length_size = rng.choice([(1, 1), (1, 1), (2, 2), (2, 2), (2, 2), (1, 2), (2, 1), (4, 4), (1, 4)])
        included_size = rng.choice([0, 0, tag_size + length_size])
        alignment, is_length_first = rng.choice([1, 1, 4]) if tag_size > 1 else 1, rng.random() < 0.1

        def define_record(tag):
            define_value, tag_field = (
                self._define_fields(rng.choice([1] * 5 + [2, 3, 5]), True),
                Keyword if tag_size > 1 else bytes,
            )

            def get_fields(state):
                value = define_value(state)
                if len(value) == 2 and len(value[1]) > 4:  # the record's length replaces the string's
                    value = value[1:]
                size = sum(map(len, value))
                header = [tag_field(self._encode_integer(tag, tag_size))]
                header.insert(not is_length_first, self._encode_integer(size + included_size, length_size))
                return [*header, *value, bytes(-size % alignment)]

            return get_fields

        return [define_record(tag) for tag in rng.sample(range(1, rng.choice([16, 64, 250])), 12)]

    def _define_self_describing_value(self, depth):
        """Return the definition of a nested value in the style of ASN.1, or with variable-length integers."""
        rng, is_asn1 = self.rng, self.body_style == "asn1"
        number = rng.randint(1, 9)
        if depth and rng.random() < 0.3 * depth:
            children = [self._define_self_describing_value(depth - 1) for _ in range(rng.randint(1, 4))]
            tag = rng.choice([0x30, 0x30, 0xA0 + number]) if is_asn1 else number << 3 | 2

            def define_value(state):
                return [field for child in children for field in child(state)]
        elif rng.random() < 0.5:
            kind, tag = rng.randrange(10), rng.choice([4, 4, 12, 0x80 + number]) if is_asn1 else number << 3 | 2
            define_value = self._cache_values(lambda: [generate_value(rng, kind).encode()])
        else:
            tag, size = 2 if is_asn1 else number << 3, rng.choice([0, 0, 0, 1, 2, 3])
            define_value = self._cache_values(
                lambda: [bytes(byte | 128 * (not is_asn1) for byte in rng.randbytes(size)) + bytes([rng.randrange(20)])]
            )

        def get_fields(state):
            value = define_value(state)
            size = sum(map(len, value))
            length = [b"\x82", size.to_bytes(2)] if size > 127 else [bytes([size])]
            return [bytes([tag]), *(length if is_asn1 or tag & 7 else []), *value]

        return get_fields

    def _define_body(self):
        rng = self.rng
        if self.body_style in ("asn1", "varint"):
            return self._define_self_describing_value(4)
        field_counts = [0, 1, 2, 2, 3, 4, 5, 6, 9, 14] if self.body_style == "fields" else [0, 0, 0, 1, 2]
        leading = self._define_fields(rng.choice(field_counts))
        if self.body_style == "records":
            records = [(record, rng.choice([1, 1, 0.5])) for record in rng.sample(self.records, rng.randint(1, 7))]
            return lambda state: (
                leading(state)
                + [field for record, probability in records if rng.random() < probability for field in record(state)]
            )
        if rng.random() > (0.85 if self.body_style == "opaque" else 0.1):
            return leading
        minimum, spread, is_text = rng.randint(8, 60), rng.choice([1, 16, 80]), rng.random() < 0.3

        def generate_tail():
            size = minimum + rng.randrange(spread)
            if is_text:
                return " ".join(generate_value(rng, rng.randrange(7)) for _ in range(size // 8)).encode()
            return rng.randbytes(size)

        return lambda state: [*leading(state), generate_tail()]

    def _build_message(self, state):
        header = [definition(state) for definition in self.header]
        body = self.bodies[state["key"], state["reply"]](state) + (self.trailer(state) if self.trailer else [])
        self.key_offset = sum(len(field) for fields in header[: self.header_parts.index("type")] for field in fields)
        if "length" in self.header_parts:
            index = self.header_parts.index("length")
            counted = {"message": header, "body": [], "field": header[index + 1 :]}[self.length_origin]
            length = sum(len(field) for fields in [*counted, body] for field in fields)
            header[index] = [self._encode_integer(length, len(header[index][0]))]
        return [field for fields in [*header, body] for field in fields]

    def generate_rows(self, exchange_count=None):
        rng, rows = self.rng, []
        flow_length, reply_probability = rng.choice([1, 3, 10, 40]), rng.choice([1, 1, 1, 0.5, 0])
        for exchange in range(exchange_count or rng.choice([30, 80, 200])):
            flow, ordinal = divmod(exchange, flow_length)
            keys = rng.choices(self.type_keys, self.type_weights)[0]
            for is_reply in range(1 + (rng.random() < reply_probability)):
                state = {"flow": flow, "ordinal": ordinal, "exchange": exchange, "message": len(rows)}
                fields = self._build_message(state | {"reply": is_reply, "key": keys[is_reply]})
                rows.append(build_row(fields, not is_reply, flow, keys[is_reply].hex()))
        return rows
