"""Suricata's EVE flow records."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from sensord.flows.summaries import PHASES, SUMMARY
from sensord.formats.layout import ADDRESS, CHARACTERS, HEX_BYTE, INTEGER, TIME, WORD, Field, Layout
from sensord.payload.signatures import Service

_TIME = ["Y-m-dTH:M:S.f+0000"]
_NAMED_PROTOCOLS = {
    1: "ICMP",
    2: "IGMP",
    6: "TCP",
    17: "UDP",
    47: "GRE",
    50: "ESP",
    51: "AH",
    58: "IPv6-ICMP",
    132: "SCTP",
}
PROTOCOL_NAMES = [_NAMED_PROTOCOLS.get(number, f"{number:03}") for number in range(256)]


def build_flow_layout(services: Sequence[Service], with_detection: bool) -> Layout:
    """Return the layout of an EVE flow record.

    With `with_detection`, the key `alerted` is omitted, because an incident can open after its flows were written.
    """

    def make_number_field(key: str, source: str, prefix: str = ",") -> Field:
        return Field(INTEGER, source, f'{prefix}"{key}":')

    def make_string_field(
        key: str, kind: int, source: str, choices: Sequence[str] = (), prefix: str = ",", suffix: str = ""
    ) -> Field:
        return Field(kind, source, f'{prefix}"{key}":"', '"' + suffix, choices=choices)

    fields = [
        make_string_field("timestamp", TIME, "end", _TIME, prefix="{"),
        make_number_field("flow_id", "flow_id"),
        Field(INTEGER, "vlan", ',"vlan":[', "]"),
        make_string_field("src_ip", ADDRESS, "orig_h", prefix=',"event_type":"flow",'),
        make_number_field("src_port", "src_port"),
        make_string_field("dest_ip", ADDRESS, "resp_h"),
        make_number_field("dest_port", "dst_port"),
        make_string_field("proto", WORD, "protocol", PROTOCOL_NAMES),
        make_number_field("icmp_type", "icmp_type"),
        make_number_field("icmp_code", "icmp_code"),
        make_string_field("app_proto", WORD, "service", [service.app_proto for service in services]),
        make_number_field("pkts_toserver", "orig_frames", prefix=',"flow":{'),
        make_number_field("pkts_toclient", "resp_frames"),
        make_number_field("bytes_toserver", "orig_frame_bytes"),
        make_number_field("bytes_toclient", "resp_frame_bytes"),
        make_string_field("start", TIME, "start", _TIME),
        make_string_field("end", TIME, "end", _TIME),
        make_number_field("age", "age"),
        make_string_field("state", WORD, "phase", PHASES),
        make_string_field(
            "reason",
            WORD,
            "reason",
            ("timeout", "forced", "shutdown"),
            suffix="}" if with_detection else ',"alerted":false}',
        ),
        make_string_field("community_id", CHARACTERS, "community_id"),
        make_string_field("tcp_flags", HEX_BYTE, "flags", prefix=',"tcp":{'),
        make_string_field("tcp_flags_ts", HEX_BYTE, "orig_flags"),
        make_string_field("tcp_flags_tc", HEX_BYTE, "resp_flags", suffix="}"),
    ]
    return Layout(SUMMARY, fields, "}\n")


class EveFlowWriter:
    def __init__(self, file: BinaryIO, services: Sequence[Service]) -> None:
        self._layout, self._file = build_flow_layout(services, with_detection=False), file

    def write(self, summaries: np.ndarray) -> None:
        self._file.write(self._layout.render_records(summaries)[0].data)

    def close(self) -> None:
        """Do nothing: EVE has no footer."""
