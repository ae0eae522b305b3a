"""Build small captures, and read the meter's output for them."""

import io
import struct
from ipaddress import ip_address
from typing import NamedTuple

import polars as pl

from sensord import FlowReader

FIN, SYN, RST, PSH, ACK, URG, ECE, CWR = (1 << bit for bit in range(8))
START = 1_600_000_000 * 10**6
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"
MACS = bytes.fromhex("020000000002 020000000001")


class Packet(NamedTuple):
    time: float  # seconds after START
    src: str = CLIENT
    dst: str = SERVER
    sport: int = 40000
    dport: int = 80
    protocol: int = 6
    flags: int = ACK
    seq: int = 0
    ack: int = 0
    payload: bytes = b""
    window: int = 1000
    identification: int = 1

    @property
    def micros(self):
        return START + round(self.time * 10**6)

    def build_reply(self, time, **fields):
        back = Packet(time, self.dst, self.src, self.dport, self.sport, self.protocol)
        return back._replace(**fields)

    def build_transport(self):
        if self.protocol == 17:
            return struct.pack("!HHHH", self.sport, self.dport, 8 + len(self.payload), 0) + self.payload
        numbers = self.seq % 2**32, self.ack % 2**32
        return (
            struct.pack("!HHIIBBHI", self.sport, self.dport, *numbers, 0x50, self.flags, self.window, 0) + self.payload
        )

    def build_datagram(self):
        return build_ip(self.src, self.dst, self.protocol, self.build_transport(), identity=self.identification)


def build_ip(src, dst, protocol, body, fragment=0, identity=1):
    src, dst = ip_address(src), ip_address(dst)
    if src.version == 6:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, 64) + src.packed + dst.packed + body
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(body), identity, fragment, 64, protocol, 0)
    return header + src.packed + dst.packed + body


def get_ether_type(datagram):
    return b"\x08\x00" if datagram[0] >> 4 == 4 else b"\x86\xdd"


def build_ethernet(datagram, tags=b""):
    return (MACS + tags + get_ether_type(datagram) + datagram).ljust(60, b"\0")


def build_ppp(datagram):
    return (b"\x00\x21" if datagram[0] >> 4 == 4 else b"\x00\x57") + datagram


def build_snap(datagram):
    return bytes.fromhex("aaaa03000000") + get_ether_type(datagram) + datagram


def encapsulate_in_udp(port, header, inner):
    return build_ethernet(Packet(0, "192.0.2.1", "192.0.2.2", 50000, port, 17, payload=header + inner).build_datagram())


def encapsulate_in_ip(protocol, inner):
    return build_ethernet(build_ip("192.0.2.1", "192.0.2.2", protocol, inner))


# name: (link type, a function from an IP datagram to a frame)
LINK_ENCODERS = {
    "ethernet": (1, build_ethernet),
    "vlan": (1, lambda d: build_ethernet(d, bytes.fromhex("81000007"))),
    "qinq": (1, lambda d: build_ethernet(d, bytes.fromhex("88a80007 81000008"))),
    "pppoe": (1, lambda d: MACS + bytes.fromhex("8864 11000001") + struct.pack("!H", len(d) + 2) + build_ppp(d)),
    "mpls": (1, lambda d: MACS + bytes.fromhex("8847 00001040 00002140") + d),
    "llc": (1, lambda d: MACS + b"\x00\x40" + build_snap(d)),
    "sll": (113, lambda d: bytes(14) + get_ether_type(d) + d),
    "sll2": (276, lambda d: get_ether_type(d) + bytes(18) + d),
    "raw": (101, lambda d: d),
    "loopback": (0, lambda d: struct.pack("<I", 2 if d[0] >> 4 == 4 else 30) + d),
    "ppp": (9, lambda d: b"\xff\x03" + build_ppp(d)),
    "hdlc": (104, lambda d: b"\x0f\x00" + get_ether_type(d) + d),
    "fddi": (10, lambda d: b"\x50" + MACS + build_snap(d)),
    "radiotap": (127, lambda d: bytes.fromhex("0000080000000000 8801") + bytes(24) + build_snap(d)),
    "gre": (1, lambda d: encapsulate_in_ip(47, b"\0\0" + get_ether_type(d) + d)),
    "erspan": (
        1,
        lambda d: encapsulate_in_ip(47, bytes.fromhex("100088be 00000001 1000000000000000") + build_ethernet(d)),
    ),
    "ip-in-ip": (1, lambda d: encapsulate_in_ip(4 if d[0] >> 4 == 4 else 41, d)),
    "vxlan": (1, lambda d: encapsulate_in_udp(4789, bytes.fromhex("0800000000000100"), build_ethernet(d))),
    "geneve": (1, lambda d: encapsulate_in_udp(6081, bytes.fromhex("0000655800000100"), build_ethernet(d))),
    "gtp": (1, lambda d: encapsulate_in_udp(2152, struct.pack("!BBHI", 0x30, 0xFF, len(d), 1), d)),
}


def build_pcap(frames, link_type=1, order="<", nano=False):
    """`frames` are (microseconds, bytes)."""
    out = [struct.pack(order + "IHHiIII", 0xA1B23C4D if nano else 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, link_type)]
    for micros, frame in frames:
        fraction = micros % 10**6 * (1000 if nano else 1)
        out += struct.pack(order + "IIII", micros // 10**6, fraction, len(frame), len(frame)), frame
    return b"".join(out)


def build_pcapng(frames, link_type=1, order="<", nano=False):
    def build_block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(order + "II", kind, len(body) + 12) + body + struct.pack(order + "I", len(body) + 12)

    resolution = struct.pack(order + "HHB3x", 9, 1, 9) * nano
    out = [build_block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1))]
    out.append(build_block(1, struct.pack(order + "HHI", link_type, 0, 0) + resolution))
    for micros, frame in frames:
        high, low = divmod(micros * (1000 if nano else 1), 2**32)
        out.append(build_block(6, struct.pack(order + "IIIII", 0, high, low, len(frame), len(frame)) + frame))
    return b"".join(out)


def build_capture(packets, wrapping="ethernet", container=build_pcap, **options):
    link_type, wrap = LINK_ENCODERS[wrapping]
    return container([(packet.micros, wrap(packet.build_datagram())) for packet in packets], link_type, **options)


def save_capture(path, content):
    path.write_bytes(content if isinstance(content, bytes) else build_capture(content))
    return path


def build_conversation(
    time=0.0, sport=40000, request=b"GET / HTTP/1.1\r\n\r\n", reply=b"HTTP/1.1 200 OK\r\n\r\n", isn=100, **ends
):
    """Return a complete TCP connection of eight packets, 10 ms apart."""
    first = Packet(time, sport=sport, flags=SYN, seq=isn, **ends)
    sent, received = isn + 1 + len(request), 501 + len(reply)
    return [
        first,
        first.build_reply(time + 0.01, flags=SYN | ACK, seq=500, ack=isn + 1),
        first._replace(time=time + 0.02, flags=ACK, seq=isn + 1, ack=501),
        first._replace(time=time + 0.03, flags=PSH | ACK, seq=isn + 1, ack=501, payload=request),
        first.build_reply(time + 0.04, flags=PSH | ACK, seq=501, ack=sent, payload=reply),
        first._replace(time=time + 0.05, flags=FIN | ACK, seq=sent, ack=received),
        first.build_reply(time + 0.06, flags=FIN | ACK, seq=received, ack=sent + 1),
        first._replace(time=time + 0.07, flags=ACK, seq=sent + 1, ack=received + 1),
    ]


def export_flows(source, form, **options):
    file = io.BytesIO()
    counts = FlowReader(source, **options).write_to(file, form)
    return file.getvalue().decode(), counts


def read_cic_rows(source, **options):
    """Return the CIC rows in time order."""
    frames = list(FlowReader(source, **options))
    return pl.concat(frames).sort("Timestamp", "Flow ID").to_dicts() if frames else []


def parse_zeek(text):
    lines = text.splitlines()
    names = next(line for line in lines if line.startswith("#fields")).split("\t")[1:]
    return [dict(zip(names, line.split("\t"), strict=True)) for line in lines if not line.startswith("#")]


def read_connections(source, **options):
    """Return the rows of conn.log in time order."""
    return sorted(
        parse_zeek(export_flows(source, "zeek", **options)[0]), key=lambda row: (float(row["ts"]), row["uid"])
    )
