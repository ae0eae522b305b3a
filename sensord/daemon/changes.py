"""The state's change log: records that are appended to it between two snapshots, and how they are applied.

A record is a 4-byte length and a zstd frame with a checksum. It holds the `daemon` section, the changed parts of the
`cases` and `findings` sections, and the `protocols` section if that has changed. Cases are identified by `head.key`,
which is valid for one tracker only, so a new tracker requires a new snapshot.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from sensord import log
from sensord.incidents import persistence
from sensord.incidents.correlation import IncidentState
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.incidents.tracker import Tracker
from sensord.storage.tensor_file import Section

type Sections = dict[str, Section]

_LENGTH_BYTES = 4
_MAX_RECORD_BYTES = 1 << 30  # decompressed; above the size of a full case table


class CaseChanges:
    """Finds what has changed in `tracker` since this object was created, or since the last `collect_changes`."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._case_versions = self._get_case_versions(persistence.select_aggregates(tracker))
        self._group_versions = {
            group.id: _get_group_version(group) for group, _ in tracker.correlator.memberships.values()
        }

    def collect_changes(self, network_time: int, all_cases: bool) -> Section:
        """A copy of the changed incidents and their cases; with `all_cases`, of every other changed case too."""
        tracker, case_indices = self.tracker, persistence.select_aggregates(self.tracker)
        case_versions = self._get_case_versions(case_indices)
        keys = dict(zip(case_indices.tolist(), case_versions, strict=True))
        groups = persistence.group_aggregates(tracker, keys)
        group_versions = {group.id: _get_group_version(group) for group in groups}
        changed_groups = {
            group: indices
            for group, indices in groups.items()
            if group_versions[group.id] != self._group_versions.get(group.id)
        }
        eligible_keys = case_versions if all_cases else {key for each in changed_groups.values() for key in each}
        changed_cases = {
            number: key
            for number, key in keys.items()
            if key in eligible_keys and case_versions[key] != self._case_versions.get(key)
        }
        incidents, arrays = persistence.pack_incidents(changed_groups)
        for group in changed_groups:
            _, saved_findings = self._group_versions.get(group.id, (0, ()))
            for index, (saved_finding, finding) in enumerate(zip(saved_findings, group.snapshots, strict=False)):
                if saved_finding is finding:
                    del arrays[f"{group.id}.{index}"]
        removed_keys = [*self._case_versions.keys() - case_versions.keys()]
        removed_ids = [*self._group_versions.keys() - group_versions.keys()]
        for key in removed_keys:
            del self._case_versions[key]
        self._case_versions |= {key: case_versions[key] for key in changed_cases.values()}
        self._group_versions = group_versions
        header = {
            "clock": network_time,
            "incidents": incidents,
            "removed_keys": removed_keys,
            "removed_ids": removed_ids,
        }
        return header, arrays | persistence.pack_aggregates(tracker, np.array([*changed_cases], np.int64))

    def _get_case_versions(self, case_indices: np.ndarray) -> dict[int, tuple[Any, int]]:
        table = self.tracker.aggregates.table
        versions = zip(
            table.headers[case_indices].tolist(), table.aggregates["alert_count"][case_indices].tolist(), strict=True
        )
        return dict(zip(table.headers["key"][case_indices].tolist(), versions, strict=True))


def _get_group_version(group: IncidentState) -> tuple[int, tuple[AggregateSnapshot, ...]]:
    return group.revision, tuple(group.snapshots)


def append_record(path: Path, sections: Sections) -> int:
    """Returns the size of the file in bytes, once the record is synced to disk."""
    headers = json.dumps({name: header for name, (header, _) in sections.items()})
    arrays = {
        f"{name}/{key}": np.ascontiguousarray(array)
        for name, (_, section_arrays) in sections.items()
        for key, array in section_arrays.items()
    }
    content = msgspec.msgpack.encode((headers, safetensors.numpy.save(arrays)))
    frame = zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1})
    with path.open("ab") as file:
        file.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def read_records(path: Path) -> Iterator[Sections]:
    """The records before the first that is truncated or corrupt."""
    data, offset = memoryview(path.read_bytes() if path.exists() else b""), 0
    while offset < len(data):
        start = offset + _LENGTH_BYTES
        end, decompressor = start + int.from_bytes(data[offset:start]), zstd.ZstdDecompressor()
        try:
            content = decompressor.decompress(data[start:end], _MAX_RECORD_BYTES)
            if not decompressor.eof:
                raise ValueError("truncated record")
            headers, tensors = msgspec.msgpack.decode(content, type=tuple[str, bytes])
        except (zstd.ZstdError, ValueError) as error:
            log.warning("ignoring the end of the state's change log", file=str(path), offset=offset, why=str(error))
            return
        sections: dict[str, Any] = {name: (header, {}) for name, header in json.loads(headers).items()}
        for qualified_name, array in safetensors.numpy.load(tensors).items():
            name, _, key = qualified_name.partition("/")
            sections[name][1][key] = array
        yield sections
        offset = end


def apply_records(snapshot: Sections, records: Iterable[Sections]) -> Sections:
    """The snapshot that would have been written instead of the last record. Records of other snapshots are skipped."""
    sections, (header, arrays) = dict(snapshot), snapshot["cases"]
    column_names = [name for name in arrays if name.partition(".")[0] in ("head", "case", "features")]
    keys = arrays["head.key"].tolist()
    rows: dict[int, tuple[Mapping[str, np.ndarray], int]] = {key: (arrays, row) for row, key in enumerate(keys)}
    incidents = {each["id"]: _translate_rows(each, keys) for each in header["incidents"]}
    finding_arrays, record_count, network_time = dict(arrays), 0, header["clock"]
    finding_groups = dict(snapshot["findings"][0]) if "findings" in snapshot else {}
    for record in records:
        if record["daemon"][0]["snapshot_id"] != snapshot["daemon"][0].get("snapshot_id"):
            continue
        changes, changed_arrays = record["cases"]
        for key in changes["removed_keys"]:
            del rows[key]
        for incident_id in changes["removed_ids"]:
            del incidents[incident_id]
        for row, key in enumerate(changed_arrays["head.key"].tolist()):  # copied, so that the record can be freed
            rows[key] = {name: changed_arrays[name][row : row + 1].copy() for name in column_names}, 0
        incidents |= {each["id"]: each for each in changes["incidents"]}
        finding_arrays |= changed_arrays
        if "findings" in record:
            finding_groups |= record["findings"][0]
        sections |= record | {"findings": (finding_groups, {})}
        record_count, network_time = record_count + 1, changes["clock"]
    if record_count:
        columns = {
            name: np.concatenate([arrays[name][:0], *(source[name][row : row + 1] for source, row in rows.values())])
            for name in column_names
        }
        row_indices = {key: row for row, key in enumerate(rows)}
        merged_incidents = [_translate_rows(each, row_indices) for each in incidents.values()]
        sections["cases"] = header | {"clock": network_time, "incidents": merged_incidents}, finding_arrays | columns
    return sections


def _translate_rows(incident: dict[str, Any], translation: list[int] | dict[int, int]) -> dict[str, Any]:
    """An incident refers to its cases by row index in a snapshot, and by key in a record."""
    return incident | {"places": [(translation[case], index) for case, index in incident["places"]]}
