"""Frames from Scapy's packet objects."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from scapy.config import conf
from scapy.packet import Packet

from sensord.capture.containers import MAX_TIMESTAMP_SECONDS
from sensord.capture.records import FRAME, SECOND, Frames
from sensord.errors import SensordError

_BATCH_SIZE = 4096
_RAW_IP = 101


def to_frames(packets: Iterator[Any]) -> Iterator[Frames]:
    while batch := list(islice(packets, _BATCH_SIZE)):
        data, records = bytearray(), []
        for packet in batch:
            link_type, frame = _get_link_type(packet), bytes(packet)
            length = max(packet.wirelen or 0, len(frame))
            micros = min(max(packet.time, 0), MAX_TIMESTAMP_SECONDS) * SECOND
            time = round(micros) if isinstance(micros, float) else int(micros)  # exact times are truncated, as in files
            records.append((time, len(data), len(frame), length, link_type))
            data += frame
        yield Frames(np.frombuffer(data, np.uint8), np.array(records, FRAME))


def _get_link_type(packet: Any) -> int:
    if not isinstance(packet, Packet):
        raise SensordError(f"cannot read a {type(packet).__name__}; give paths or Scapy packets")
    if packet.name in ("IP", "IPv6"):
        return _RAW_IP
    if type(packet) not in conf.l2types.layer2num:
        raise SensordError(
            f"packets start with {packet.name}, so Scapy has not kept their link type; give the capture's path instead"
        )
    return conf.l2types.layer2num[type(packet)]
