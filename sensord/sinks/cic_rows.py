"""The columns of each edition of the CICFlowMeter table, and a CSV writer for its rows."""

from typing import BinaryIO, NamedTuple

import numpy as np

from sensord.capture import records
from sensord.errors import SensordError
from sensord.flows.cic import compute_cic_features
from sensord.flows.records import Flows
from sensord.formats.layout import ADDRESS, INTEGER, LITERAL, NUMBER, TIME, Field, Layout
from sensord.jit import Array, kernel
from sensord.schema.cic_features import CIC, EDITIONS

LABEL = "NeedManualLabel"  # CICFlowMeter's value for an unlabelled row
KEY = np.dtype(
    [("src", records.ADDRESS), ("dst", records.ADDRESS)]
    + [(name, "i8") for name in ("src_port", "dst_port", "protocol", "start")]
)
_FLOW_ID = [
    Field(ADDRESS, "src", after="-"),
    Field(ADDRESS, "dst", after="-"),
    Field(INTEGER, "src_port", after="-"),
    Field(INTEGER, "dst_port", after="-"),
    Field(INTEGER, "protocol"),
]


class Rows(NamedTuple):
    keys: np.ndarray  # KEY
    features: np.ndarray  # float64 [row_count, len(CIC)]


def build_rows(flows: Flows) -> Rows:
    keys = np.empty(len(flows.records), KEY)
    _fill_keys(flows.records, keys)
    return Rows(keys, compute_cic_features(flows))


@kernel
def _fill_keys(flows: Array, keys: Array) -> None:
    """Fill `keys` (KEY [row_count]) from `flows` (FLOW [row_count]). ICMP flows get port 0."""
    for index in range(len(flows)):
        flow, key = flows[index], keys[index]
        side, has_ports = flow.cic_flow.forward, flow.protocol not in (records.ICMP, records.ICMP6)
        key.src, key.dst = flow.addresses[side], flow.addresses[1 - side]
        key.src_port, key.dst_port = flow.ports[side] * has_ports, flow.ports[1 - side] * has_ports
        key.protocol, key.start = flow.protocol, flow.cic_flow.start


def list_columns(edition: str) -> list[tuple[str, list[Field]]]:
    """Return the name of each column of `edition`, with the fields that render its text."""
    if edition not in EDITIONS:
        raise SensordError(f"unknown column edition {edition!r}; choose from {', '.join(EDITIONS)}")
    edition_index = EDITIONS.index(edition)
    features = [
        (feature.column_aliases[edition_index], [Field(NUMBER, index)])
        for index, feature in enumerate(CIC)
        if feature.column_aliases[edition_index]
    ]
    source, destination = ("Source", "Destination") if edition == "cicids2017" else ("Src", "Dst")
    return [
        ("Flow ID", _FLOW_ID),
        (f"{source} IP", [Field(ADDRESS, "src")]),
        (f"{source} Port", [Field(INTEGER, "src_port")]),
        (f"{destination} IP", [Field(ADDRESS, "dst")]),
        *features[:2],
        ("Timestamp", [Field(TIME, "start", choices=["d/m/Y H:M:S" if edition_index else "Y-m-d H:M:S.f"])]),
        *features[2:],
        ("Label", [Field(LITERAL, 0, LABEL)]),
    ]


class CsvWriter:
    def __init__(self, file: BinaryIO, edition: str) -> None:
        selected_columns = list_columns(edition)
        if edition == "cicids2017":  # this edition repeats a column, and readers depend on column positions
            names = [name for name, _ in selected_columns]
            selected_columns.insert(
                names.index("Fwd Avg Bytes/Bulk"), selected_columns[names.index("Fwd Header Length")]
            )
        fields = [
            *selected_columns[0][1],
            *(field._replace(before="," + field.before) for _, (field,) in selected_columns[1:]),
        ]
        self._layout, self._file = Layout(KEY, fields), file
        file.write(",".join(name for name, _ in selected_columns).encode() + b"\n")

    def write(self, rows: Rows) -> None:
        self._file.write(self._layout.render_records(rows.keys, rows.features)[0].data)

    def close(self) -> None:
        """Do nothing: CSV has no footer."""
