"""Synthetic protocols, generators of their valid and invalid messages, and a capture writer."""

import random
import string
import struct
from ipaddress import IPv4Address
from typing import NamedTuple

from sensord.inference.messages import Messages


def generate_word(rng, min_length=3, max_length=12):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(min_length, max_length))).encode()


class Beacon:
    """Binary: magic, opcode, a counter, the body's length, the body."""

    port, endian = 7411, ">"

    def build_frame(self, opcode, number, body, error=0):
        return b"\xb7\x1e" + struct.pack(f"{self.endian}BBHH", 1, opcode, number, (len(body) + error) % 65536) + body

    def encode_name(self, rng, name):
        return bytes([len(name)]) + name + struct.pack(f"{self.endian}I", rng.randrange(5000))

    def generate_exchange(self, rng, number):
        opcode, request, reply = rng.choice(
            [
                (0x10, self.encode_name(rng, generate_word(rng)), rng.randbytes(8)),
                (0x21, struct.pack(f"{self.endian}HH", rng.randrange(300), 2), rng.randbytes(2 * rng.randint(1, 9))),
                (0x32, b"", struct.pack(f"{self.endian}I", rng.randrange(70_000))),
            ]
        )
        return self.build_frame(opcode, number, request), self.build_frame(opcode | 0x80, number, reply)

    def generate_invalid_message(self, rng, violation):
        number = rng.randrange(1000)
        if violation == "length":
            return self.build_frame(
                0x10, number, self.encode_name(rng, generate_word(rng)), rng.choice([-3, -1, 1, 2, 40, 3000])
            )
        if violation == "opcode":
            return self.build_frame(rng.randrange(0x40, 0x80), number, rng.randbytes(4))
        return self.build_frame(0x10, number, self.encode_name(rng, generate_word(rng, 30, 200)))


class LittleBeacon(Beacon):
    port, endian = 7412, "<"


class Locker:
    """Text: a command and its arguments on a line, answered by a status. PUT gives its value's length."""

    port = 7500

    def generate_exchange(self, rng, number):
        value = generate_word(rng, 2, 20)
        request, reply = rng.choice(
            [
                (b"STASH %s %d %s" % (generate_word(rng), len(value), value), b"DONE %d" % number),
                (b"FETCH %s" % generate_word(rng), b"HERE %s" % value),
                (b"FETCH %s" % generate_word(rng), b"GONE"),
                (b"PURGE %s %d" % (generate_word(rng), rng.randrange(900)), b"DONE %d" % number),
                (b"KNOCK", b"AWAKE %d" % rng.randrange(10**6)),
            ]
        )
        return request + b"\r\n", reply + b"\r\n"

    def generate_invalid_message(self, rng, violation):
        if violation == "length":
            value = generate_word(rng, 4, 20)
            return b"STASH %s %d %s\r\n" % (generate_word(rng), len(value) + rng.choice([-3, -1, 1, 40]), value)
        if violation == "opcode":
            return b"%s %s\r\n" % (generate_word(rng, 4, 6).upper(), generate_word(rng))
        return b"FETCH %s\r\n" % generate_word(rng, 30, 200)


class Key:
    """Binary, with nothing in common with Beacon: a magic word, a type, and tagged records."""

    port = 7600

    def generate_exchange(self, rng, number):
        records = b"".join(bytes([tag, len(v)]) + v for tag in rng.sample(range(1, 7), 3) for v in [generate_word(rng)])
        kind = rng.randint(1, 3)
        return b"KY\xfe\xed" + bytes([kind]) + records, b"KY\xfe\xed" + bytes([kind + 8]) + rng.randbytes(kind)


def generate_conversations(protocol, count, seed=0, exchanges=5):
    """Return `count` conversations, each a list of (to_server, payload)."""
    rng = random.Random(seed)
    return [
        [
            (side == 0, payload)
            for number in range(first, first + exchanges)
            for side, payload in enumerate(protocol.generate_exchange(rng, number))
        ]
        for first in (rng.randrange(60_000) for _ in range(count))
    ]


def to_messages(conversations):
    rows = [
        (payload, to_server, flow)
        for flow, conversation in enumerate(conversations)
        for to_server, payload in conversation
    ]
    return Messages.from_payloads(*zip(*rows, strict=True))


class Packet(NamedTuple):
    client: int
    port: int
    to_server: bool
    payload: bytes
    flags: int | None = None  # None for UDP
    seq: int = 0
    ack: int = 0


def build_packets(conversations, port, tcp=True, first_client=0):
    """Return the packets of complete TCP connections or UDP exchanges, in sequence."""
    result = []
    for client, conversation in enumerate(conversations, first_client):
        if not tcp:
            result += [Packet(client, port, to_server, payload) for to_server, payload in conversation]
            continue
        seq = {True: 2**32 - 40, False: 7000}  # the client's numbers wrap
        steps = [
            (True, b"", 0x02),
            (False, b"", 0x12),
            (True, b"", 0x10),
            *((*message, 0x18) for message in conversation),
        ]
        for to_server, payload, flags in [*steps, (True, b"", 0x11), (False, b"", 0x11), (True, b"", 0x10)]:
            result.append(Packet(client, port, to_server, payload, flags, seq[to_server], seq[not to_server]))
            seq[to_server] = (seq[to_server] + len(payload) + bool(flags & 3)) % 2**32
    return result


def write_capture(path, packets, gap=0.02, server="192.0.2.1"):
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1))
        for index, packet in enumerate(packets):
            endpoints = [
                (bytes([192, 0, 2, 10 + packet.client % 8]), 40000 + packet.client),
                (IPv4Address(server).packed, packet.port),
            ]
            (src, src_port), (dst, dst_port) = endpoints if packet.to_server else endpoints[::-1]
            if packet.flags is None:
                header = struct.pack(">HHHH", src_port, dst_port, 8 + len(packet.payload), 0)
            else:
                header = struct.pack(">HHIIBBHI", src_port, dst_port, packet.seq, packet.ack, 80, packet.flags, 9999, 0)
            size, protocol = 20 + len(header) + len(packet.payload), 17 if packet.flags is None else 6
            ip = struct.pack(">BBHIBBH", 0x45, 0, size, 0, 64, protocol, 0) + src + dst
            frame = b"\2\0\0\0\0\1\2\0\0\0\0\2\x08\0" + ip + header + packet.payload
            seconds, micros = divmod(round(index * gap * 1e6), 10**6)
            file.write(struct.pack("<IIII", 1_700_000_000 + seconds, micros, len(frame), len(frame)) + frame)
    return path
