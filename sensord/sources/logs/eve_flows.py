"""Convert Suricata's flow events to conn.log rows. Zeek's state and history are inferred from the TCP flags."""

from contextlib import suppress

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import MISSING, Column, RecordType
from sensord.capture.records import ACK, FIN, ICMP, ICMP6, RST, SCTP, SYN, TCP, UDP
from sensord.flows.records import MAX_HISTORY
from sensord.sources.logs.conn_rows import BYTES, IP_BYTES, PACKETS, PORTS, ROW, hash_text
from sensord.sources.logs.record_parser import Field

_PSH = 8
_ETHERNET_BYTES, _VLAN_BYTES = 14, 4
_SIDES = {"orig": ("toserver", "ts"), "resp": ("toclient", "tc")}
_PROTOCOLS = {"TCP": TCP, "UDP": UDP, "ICMP": ICMP, "IPv6-ICMP": ICMP6, "SCTP": SCTP, "IGMP": 2, "GRE": 47, "ESP": 50}
_SERVICES = {"tls": "ssl", "krb5": "krb", "dcerpc": "dce_rpc", "http2": "http", "failed": ""}

FLOW_EVENT = RecordType(
    "conn",
    [
        Column("end", "time"),
        *(Column(name, "string") for name in ("proto", "app_proto", "orig_flags", "resp_flags")),
        *(Column(name, "count") for name in ("vlan", "icmp_type", "icmp_code", "response_icmp_type")),
        *(Column(f"{side}_{unit}", "count") for side in _SIDES for unit in ("pkts", "bytes")),
    ],
)
FLOW_FIELDS = [
    Field("ts", ("flow.start",), is_required=True),
    Field("end", ("flow.end",)),
    *(Field(name, (name,)) for name in ("proto", "app_proto", "vlan", "icmp_type", "icmp_code", "response_icmp_type")),
    *(Field(f"{side}_flags", (f"tcp.tcp_flags_{suffix}",)) for side, (_, suffix) in _SIDES.items()),
    *(
        Field(f"{side}_{unit}", (f"flow.{unit}_{suffix}",), is_required=True)
        for side, (suffix, _) in _SIDES.items()
        for unit in ("pkts", "bytes")
    ),
]


def convert_flow_events(batch: RecordBatch) -> np.ndarray:
    """Return a ROW for each row of `batch` (FLOW_EVENT)."""
    events, rows = batch.rows, np.zeros(len(batch), ROW)
    rows["start"], rows["duration"] = events["ts"], np.maximum(events["end"] - events["ts"], 0)
    rows["connection_id"] = np.maximum(events["connection_id"], 0)
    names, indices = batch.get_distinct_values("proto")
    rows["protocol"] = protocols = np.array([*map(_parse_protocol, names)])[indices]
    names, indices = batch.get_distinct_values("app_proto")
    rows["service"] = np.array([hash_text(_SERVICES.get(name, name) or "") for name in names])[indices]
    icmp_replies = np.where(events["response_icmp_type"] == MISSING, events["icmp_code"], events["response_icmp_type"])
    link_bytes = _ETHERNET_BYTES + _VLAN_BYTES * (events["vlan"] != MISSING)
    is_tcp, flag_pairs = protocols == TCP, np.zeros(len(batch), np.int64)
    for direction, (side, icmp_ports) in enumerate(zip(_SIDES, (events["icmp_type"], icmp_replies), strict=True)):
        texts, indices = batch.get_distinct_values(f"{side}_flags")
        flags, packets = np.array([*map(_parse_flags, texts)])[indices], events[f"{side}_pkts"]
        rows["hosts"][:, direction] = events[f"{side}_h"]
        ip_bytes = np.maximum(events[f"{side}_bytes"] - link_bytes * packets, 0)
        # EVE has no payload size. For TCP, assume the timestamp option, and no payload without PSH.
        is_ipv6 = events["orig_h"]["high"] != 0
        payload = ip_bytes - packets * (20 + 20 * is_ipv6 + np.where(is_tcp, 32, 8))
        has_payload = np.where(is_tcp, flags & _PSH != 0, packets > 0)
        counts = rows["counts"]
        counts[:, PORTS + direction] = np.where(
            np.isin(protocols, (ICMP, ICMP6)), icmp_ports, events[f"{side}_p"]
        ).clip(0, 0xFFFF)
        counts[:, PACKETS + direction], counts[:, IP_BYTES + direction] = packets, ip_bytes
        counts[:, BYTES + direction] = has_payload * np.maximum(payload, is_tcp)
        flag_pairs = flag_pairs << 8 | np.where(is_tcp, flags, _PSH * has_payload)
    keys, indices = np.unique(flag_pairs << 1 | is_tcp, return_inverse=True)
    inferred = [
        _infer_state(
            key >> 9,
            key >> 1 & 255,
            key & 1,
        )
        for key in keys.tolist()
    ]
    rows["state"] = np.array([hash_text(state) for state, _ in inferred])[indices]
    histories = np.array([history for _, history in inferred], f"S{MAX_HISTORY}")
    rows["history"] = histories.view(np.uint8).reshape(-1, MAX_HISTORY)[indices]
    return rows


def _parse_protocol(name: str | None) -> int:
    with suppress(ValueError):
        return _PROTOCOLS.get(name or "") or int(name or "") & 255
    return 255  # reserved


def _parse_flags(text: str | None) -> int:
    with suppress(ValueError):
        return int(text or "", 16) & 255
    return 0


def _infer_state(sent: int, received: int, is_tcp: int) -> tuple[str, str]:
    """Return Zeek's `conn_state` and a plausible `history`, from the union of each side's flags."""
    if not is_tcp:
        return ("SF", "Dd") if received else ("S0", "D")
    letters = (
        ("S", sent & SYN), ("h", received & SYN), ("A", sent & ACK), ("D", sent & _PSH),
        ("a", received & (_PSH | FIN) or (received & ACK and not received & (SYN | RST))), ("d", received & _PSH),
        ("F", sent & FIN), ("f", received & FIN), ("R", sent & RST), ("r", received & RST),
    )  # fmt: skip
    history = "".join(letter for letter, is_present in letters if is_present)
    if not sent & SYN:
        return "OTH", history
    if not received & SYN:
        return "REJ" if received & RST else "RSTOS0" if sent & RST else "SH" if sent & FIN else "S0", history
    if sent & received & FIN:
        return "SF", history
    if (sent | received) & RST:
        return "RSTO" if sent & RST else "RSTR", history
    return "S2" if sent & FIN else "S3" if received & FIN else "S1", history
