"""The payload segments of the reference captures, as the sensor samples them, and a writer of captures for peers."""

import struct
from functools import cache
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.splits import ReferenceCapture, read_reference_captures
from sensord.api.protocols import Findings, sample_segments
from sensord.capture.inputs import CaptureInput
from sensord.inference.sampling import Quotas, Segments
from sensord.payload.signatures import Signatures

_UNLIMITED = Quotas(per_channel=1 << 30, burst_size=1 << 30, per_second=0)
SERVER_ADDRESS = "192.0.2.1"
_CLIENT_PORTS = range(61_000, 65_000)


class SampledCapture(NamedTuple):
    capture: ReferenceCapture
    segments: Segments  # of all services


@cache
def sample_reference_captures() -> list[SampledCapture]:
    signatures, sampled = Signatures(), []
    is_requested = np.ones(len(signatures.services), bool)
    for capture in read_reference_captures():
        findings = Findings()
        frames = CaptureInput(capture.path, findings.counts)
        sampled.append(
            SampledCapture(capture, sample_segments(frames, signatures, is_requested, findings, _UNLIMITED)[0])
        )
    return sampled


def write_segments(path: Path, parts: list[Segments]) -> dict[str, int]:
    """Write `parts` as raw IPv4, with a client address for each conversation. Return each client's part index."""
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101))
        client_indices: dict[tuple[int, int], int] = {}
        for part_index, segments in enumerate(parts):
            for record, payload in zip(segments.records, segments.to_messages().payloads, strict=True):
                index = client_indices.setdefault((part_index, record["conversation"]), len(client_indices))
                client = (10 << 24 | index, _CLIENT_PORTS[index % len(_CLIENT_PORTS)])
                server = (int(IPv4Address(SERVER_ADDRESS)), record["channel"] & 0xFFFF)
                (src, src_port), (dst, dst_port) = (client, server) if record["to_server"] else (server, client)
                if is_tcp := record["channel"] >> 16:
                    header = struct.pack(">HHIIBBHI", src_port, dst_port, record["seq"], 1, 80, 0x18, 65535, 0)
                else:
                    header = struct.pack(">HHHH", src_port, dst_port, 8 + len(payload), 0)
                size = 20 + len(header) + len(payload)
                ip = struct.pack(">BBHIBBHII", 0x45, 0, size, 0, 64, 6 if is_tcp else 17, 0, src, dst)
                file.write(struct.pack("<IIII", 1_700_000_000, 0, size, size) + ip + header + payload)
    return {str(IPv4Address(10 << 24 | index)): part_index for (part_index, _), index in client_indices.items()}
