"""The output of capture: batches of frames, and of the packets decoded from them."""

from dataclasses import dataclass

import numpy as np

SECOND = 1_000_000  # all times are integer microseconds since 1970

FRAME = np.dtype(
    [
        ("time", "i8"),
        ("offset", "i4"),  # of the frame in its batch's bytes
        ("captured", "i4"),
        ("length", "i4"),  # on the wire
        ("link_type", "i4"),
    ]
)

# An address is the two big-endian halves of an IPv6 address; IPv4 is mapped into ::ffff:0:0/96.
ADDRESS = np.dtype([("high", "i8"), ("low", "i8")])
IPV4_MAPPED = 0xFFFF << 32

PACKET = np.dtype(
    [
        ("src", ADDRESS),
        ("dst", ADDRESS),
        ("src_port", "u2"),  # ICMP: the type
        ("dst_port", "u2"),  # ICMP: the counterpart type, or else the code
        ("protocol", "i2"),
        ("vlan", "i2"),
        ("time", "i8"),
        ("network_time", "i8"),  # follows `time`, but is monotonic: see timeline.py
        ("seq", "u4"),
        ("ack", "u4"),
        ("frame", "i4"),  # index in the batch's frames
        ("frame_length", "i4"),
        ("ip_length", "i4"),  # of the whole datagram; 0 in a fragment that does not complete it
        ("payload_length", "i4"),  # above the transport header, as sent
        ("payload_offset", "i4"),  # in the batch's bytes
        ("payload_captured", "i4"),
        ("window", "u2"),
        ("flags", "u1"),
        ("header_length", "u1"),  # of the transport header; 0 if it is truncated
        ("icmp_code", "u1"),
        ("trailing", "?"),  # a non-first fragment, assigned to its first fragment's flow
    ],
    align=True,
)

ICMP, TCP, UDP, ICMP6, SCTP = 1, 6, 17, 58, 132
ARP = 0x806  # not an IP protocol; treated as one so that the detector sees ARP sweeps
FIN, SYN, RST, PSH, ACK, URG, ECE, CWR = (1 << bit for bit in range(8))


@dataclass(frozen=True, slots=True)
class Frames:
    data: np.ndarray  # bytes
    records: np.ndarray  # FRAME
    now: int = 0  # the current time of a live capture, which advances even without frames

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, part: slice) -> Frames:
        return Frames(self.data, self.records[part], self.now)


@dataclass(frozen=True, slots=True)
class Packets:
    frames: Frames
    records: np.ndarray  # PACKET
    network_time: int  # a lower bound on the `network_time` of all later packets
