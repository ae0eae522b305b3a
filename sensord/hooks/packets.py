"""Select the packets that match a handler's BPF filter, and dissect them with Scapy."""

from typing import Any

import numpy as np
lazy from scapy.config import conf

from sensord.capture.decoder import Decoder
from sensord.capture.records import SECOND, Frames, Packets
from sensord.capture.stats import DeferredCaptureStats


class PacketFilter:
    def __init__(self, expression: str) -> None:
        import scapy.layers.all  # noqa: F401 (registers the dissectors)

        self._decoder = Decoder(DeferredCaptureStats(), expression)

    def find_matches(self, packets: Packets) -> list[tuple[int, int]]:
        """Return the network time and the frame index of each matching packet."""
        if not len(packets.records):
            return []
        passed = self._decoder.decode_batch(packets.frames).records["frame"]
        frames, first = np.unique(packets.records["frame"], return_index=True)
        is_match = np.isin(frames, passed)
        return list(
            zip(packets.records["network_time"][first[is_match]].tolist(), frames[is_match].tolist(), strict=True)
        )


def dissect_frame(frames: Frames, index: int) -> Any:
    time, offset, captured, length, link_type = frames.records[index].item()
    data = frames.data[offset : offset + captured].tobytes()
    try:
        packet = conf.l2types.num2layer.get(link_type, conf.raw_layer)(data)
    except Exception:  # as in Scapy's readers: a dissector may raise any exception on malformed input
        packet = conf.raw_layer(data)
    packet.time, packet.wirelen = time / SECOND, length
    return packet
