"""Small captures of beacons and benign look-alikes, and the channels that they form."""

import random
import struct

import numpy as np

from sensord.channels.descriptions import decode_field
from sensord.channels.names import NAME_WEIGHT_COUNT
from sensord.channels.records import CHANNEL
from sensord.channels.table import ChannelTable
from sensord.config import Config
from sensord.detect.channels import to_channel_input
from sensord.payload.signatures import Signatures
from sensord.sources.packets import PacketSource
from tests.packets import ACK, PSH, Packet, build_conversation, save_capture

HOST, CONTROLLER, RESOLVER, PROXY = "192.168.7.20", "198.51.100.9", "192.168.7.1", "192.168.7.2"
DOMAIN = "harbourlanternworks.net"
SERVICE_NAMES = [service.name for service in Signatures([]).services]
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def build_check_in(name=DOMAIN):
    headers = f"POST /gate.php HTTP/1.1\r\nHost: {name}\r\nUser-Agent: Mozilla/4.0\r\nContent-Length: 32\r\n\r\n"
    return headers.encode() + bytes(range(128, 160))


def build_beacon(count=40, period=30, start=0, servers=(CONTROLLER,), request=None, src=HOST, dport=80):
    generator, packets, time = random.Random(count), [], start
    for index in range(count):
        ends = {"src": src, "dst": servers[index % len(servers)], "dport": dport}
        packets += build_conversation(time, 20000 + int(time) % 40000, request or build_check_in(), REPLY, **ends)
        time += period * generator.uniform(0.95, 1.05)
    return packets


def build_session(messages, period, dst=CONTROLLER, dport=4781):
    """Return one open connection in which the client sends each of `messages`, and the server echoes a byte."""
    packets = build_conversation(src=HOST, dst=dst, dport=dport)[:3]
    sequence = 101
    for index, message in enumerate(messages):
        sent = packets[0]._replace(time=1 + index * period, flags=PSH | ACK, seq=sequence, ack=501 + index)
        sequence += len(message)
        packets.append(sent._replace(payload=message))
        packets.append(
            sent.build_reply(sent.time + 0.01, flags=PSH | ACK, seq=501 + index, ack=sequence, payload=b"\1")
        )
    return packets


def build_lookup(time, name, address=None):
    """Return a query for `name`, answered with the IPv4 `address` or else with NXDOMAIN."""
    question = b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0\0\1\0\1"
    header = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0)
    query = Packet(time, HOST, RESOLVER, 30000 + int(time * 10) % 30000, 53, 17, payload=header + question)
    answer = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + bytes(map(int, address.split("."))) if address else b""
    header = struct.pack("!6H", 7, 0x8180 if address else 0x8183, 1, bool(address), 0, 0)
    return [query, query.build_reply(time + 0.01, payload=header + question + answer)]


def save_packets(path, packets):
    return save_capture(path, sorted(packets, key=lambda packet: packet.time))


def create_table(**options):
    return ChannelTable(SERVICE_NAMES, np.zeros(NAME_WEIGHT_COUNT), **options)


def add_capture(table, path, **options):
    """Add the capture at `path` to `table`. Return each state in which a channel was due for scoring."""
    chunks = [np.empty(0, CHANNEL)]
    for batch in PacketSource.from_captures(path, Config(), **options).read_batches():
        chunks += table.add_batch(to_channel_input(batch))
    return np.concatenate([*chunks, *table.flush_channels()])


def extract_channels(tmp_path, packets):
    """Return the final channels of `packets` by name."""
    table = create_table()
    add_capture(table, save_packets(tmp_path / "input.pcap", packets))
    return {decode_field(channel, "name"): channel for channel in table.channels}
