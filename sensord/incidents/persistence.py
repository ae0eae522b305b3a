"""Store and restore a tracker's aggregates and open incidents, for a restart or a model reload.

Families and features are matched by name, so the two trackers' models may differ.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Annotated, Any

import msgspec
import numpy as np

from sensord.flows import index
from sensord.flows.index import HASH_BITS
from sensord.incidents.aggregate_records import ESCALATED, MAX_SAMPLES
from sensord.incidents.aggregates import StateChange, compute_aggregate_key
from sensord.incidents.correlation import IncidentState, compute_dissimilarity
from sensord.incidents.explanation import build_revision
from sensord.incidents.incident import Incident
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.incidents.stored_keys import AGGREGATE_KEYS, HEADER_KEYS, OPTIONAL_KEYS, SNAPSHOT_KEYS
from sensord.incidents.tracker import Tracker
from sensord.jit import Array, kernel
from sensord.storage.tensor_file import Section

MAX_UNREPORTED = 128  # stored aggregates below their threshold; the highest scores are retained
_MAX_COUNTER = 1 << 57  # above any time or count
_COUNTER_KEYS = {"head.clock", "head.told_at", *(f"case.{name}" for name in ("alerts", "flows", "fresh", "failed"))}


def save_tracker(tracker: Tracker, network_time: int) -> Section:
    """Return a copy of the tracker's state as a section of the state file."""
    model, indices = tracker.model, select_aggregates(tracker)
    incidents, arrays = pack_incidents(
        group_aggregates(tracker, {aggregate_index: row for row, aggregate_index in enumerate(indices.tolist())})
    )
    header = {"clock": network_time, "labels": model.labels, "features": model.features, "incidents": incidents}
    return header, pack_aggregates(tracker, indices) | arrays


def select_aggregates(tracker: Tracker) -> np.ndarray:
    """Return the indices of the aggregates to store."""
    headers = tracker.aggregates.table.headers
    used_indices = np.flatnonzero(headers["key"])
    is_reported = headers["reported_alert_count"][used_indices] > 0
    unreported = used_indices[~is_reported][np.argsort(-headers["score"][used_indices[~is_reported]])[:MAX_UNREPORTED]]
    return np.concatenate([used_indices[is_reported], unreported])


def pack_aggregates(tracker: Tracker, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the stored arrays, with one row for each aggregate in `indices`."""
    table = tracker.aggregates.table
    arrays = _get_columns(table.headers[indices], table.aggregates[indices])
    sampled = np.arange(MAX_SAMPLES) < arrays["case.alerts"][:, None]
    return arrays | {"features": np.where(sampled[..., None], table.features[indices], np.float32(0))}


def group_aggregates(tracker: Tracker, references: Mapping[int, int]) -> dict[IncidentState, dict[int, int]]:
    """Map each open incident to {`references[aggregate_index]`: snapshot index} for its open aggregates."""
    incident_states: dict[IncidentState, dict[int, int]] = {}
    for aggregate_index, (incident_state, snapshot_index) in tracker.correlator.memberships.items():
        incident_states.setdefault(incident_state, {})[references[aggregate_index]] = snapshot_index
    return incident_states


def pack_incidents(
    incident_states: Mapping[IncidentState, Mapping[int, int]],
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Return a header entry for each incident, and the feature array of each snapshot."""
    incidents, arrays = [], dict[str, np.ndarray]()
    for incident_state, snapshot_indices in incident_states.items():
        snapshots = [
            {key: msgspec.to_builtins(getattr(snapshot, field)) for key, field in SNAPSHOT_KEYS.items()}
            | {"features": None}  # stored as an array
            for snapshot in incident_state.snapshots
        ]
        arrays |= {
            f"{incident_state.id}.{snapshot_index}": snapshot.features
            for snapshot_index, snapshot in enumerate(incident_state.snapshots)
        }
        incidents.append(
            {
                "id": incident_state.id,
                "revision": incident_state.revision,
                "places": [*snapshot_indices.items()],
                "findings": snapshots,
            }
        )
    return incidents, arrays


def restore_tracker(tracker: Tracker, saved: Section, network_time: int, revisions: Mapping[str, int]) -> None:
    """Fill the empty `tracker`, omitting families that its model lacks. Continue after the published `revisions`."""
    (header, arrays), table, model = saved, tracker.aggregates.table, tracker.model
    labels = [header["labels"][label] for label in arrays["case.label"]]
    rows = [row for row, label in enumerate(labels) if label in model.labels][: len(table.headers)]
    indices = {row: aggregate_index for aggregate_index, row in enumerate(rows)}
    headers, aggregates = table.headers[: len(rows)], table.aggregates[: len(rows)]
    for key, column in _get_columns(headers, aggregates).items():
        column[:] = arrays[key][rows] if _has_key(arrays, key) else 0
    aggregates["label"] = [model.labels.index(labels[row]) for row in rows]
    clock_offset = max(header["clock"] - network_time, 0)  # a machine may boot with its clock in the past
    headers["network_time"] -= clock_offset
    aggregates["first_network_time"] -= clock_offset
    _rebuild_index(table.state, table.buckets, headers, aggregates, table.policies)

    def convert_features(matrix: np.ndarray) -> np.ndarray:
        """Reorder the columns for the model, and fill a new feature with its baseline median."""
        known = dict(zip(header["features"], np.moveaxis(matrix, -1, 0), strict=True))
        columns = [
            known.get(name, np.full(matrix.shape[:-1], model.baseline_percentiles[name][1])) for name in model.features
        ]
        return np.stack(columns, -1).astype(np.float32)

    table.features[: len(rows)] = convert_features(arrays["features"][rows])
    for incident in header["incidents"]:
        incident_state = IncidentState(incident["id"], max(incident["revision"], revisions.get(incident["id"], 0)))
        snapshot_indices = {
            indices[row]: snapshot_index for row, snapshot_index in incident["places"] if row in indices
        }
        for snapshot_index, stored in enumerate(incident["findings"]):
            fields = {field: stored[key] for key, field in SNAPSHOT_KEYS.items() if _has_key(stored, key)}
            fields |= {
                "features": convert_features(arrays[f"{incident_state.id}.{snapshot_index}"]),
                "is_closed": snapshot_index not in snapshot_indices.values(),
            }
            fields |= {name: fields[name] - clock_offset for name in ("first_network_time", "last_network_time")}
            incident_state.snapshots.append(msgspec.convert(fields, AggregateSnapshot))
        for aggregate_index, snapshot_index in snapshot_indices.items():
            tracker.correlator.register_aggregate(aggregate_index, incident_state, snapshot_index)


def validate_section(tracker: Tracker, saved: Section) -> None:
    """Restore `saved` into a temporary `tracker` and build every incident, so that invalid state raises now."""
    header, arrays = saved
    for name, array in arrays.items():
        if not np.isfinite(array).all() or (
            name in _COUNTER_KEYS and not ((array >= 0) & (array < _MAX_COUNTER)).all()
        ):
            raise ValueError(f"array `{name}` has a value that is not finite or is out of range")
    restore_tracker(
        tracker, saved, msgspec.convert(header["clock"], Annotated[int, msgspec.Meta(ge=0, lt=_MAX_COUNTER)]), {}
    )
    table = tracker.aggregates.table
    for aggregate_index in np.flatnonzero(table.headers["key"]).tolist():
        snapshot = _build_snapshot(tracker, aggregate_index)
        incident_state, _ = tracker.correlator.memberships.get(aggregate_index, (IncidentState("new"), 0))
        for snapshots in [snapshot], *([stored] for stored in incident_state.snapshots):
            compute_dissimilarity(snapshot, snapshots[0])
            msgspec.json.decode(
                msgspec.json.encode(build_revision(replace(incident_state, snapshots=snapshots), tracker.model)),
                type=Incident,
            )


def _build_snapshot(tracker: Tracker, aggregate_index: int) -> AggregateSnapshot:
    table = tracker.aggregates.table
    aggregate = table.aggregates[aggregate_index]
    samples = table.features[aggregate_index, : min(aggregate["alert_count"], MAX_SAMPLES)]
    change = StateChange(
        ESCALATED, aggregate_index, int(table.headers[aggregate_index]["network_time"]), aggregate, samples
    )
    return AggregateSnapshot.from_state_change(change, tracker.model.labels[aggregate["label"]])


def get_open_ids(tracker: Tracker) -> set[str]:
    return {incident_state.id for incident_state, _ in tracker.correlator.memberships.values()}


def publish_pending_revisions(tracker: Tracker) -> Iterator[Incident]:
    """Yield a revision of each open incident that has gained alerts since its last revision."""
    table, changed = tracker.aggregates.table, {}
    for aggregate_index, (incident_state, snapshot_index) in tracker.correlator.memberships.items():
        if table.aggregates[aggregate_index]["alert_count"] != incident_state.snapshots[snapshot_index].alert_count:
            incident_state.snapshots[snapshot_index] = _build_snapshot(tracker, aggregate_index)
            changed[incident_state.id] = incident_state
    for incident_state in changed.values():
        yield build_revision(incident_state, tracker.model)


def _get_columns(headers: np.ndarray, aggregates: np.ndarray) -> dict[str, Any]:
    """Return a view of each field of `headers` and `aggregates`, by its stored key."""
    return {
        key: reduce(lambda view, field: view[field], path.split("."), records)
        for records, paths in ((headers, HEADER_KEYS), (aggregates, AGGREGATE_KEYS))
        for key, path in paths.items()
    }


def _has_key(stored: Mapping[str, Any], key: str) -> bool:
    """Return whether `stored` has `key`. Raise ValueError if it is missing and not in OPTIONAL_KEYS."""
    if key not in stored and key not in OPTIONAL_KEYS:
        raise ValueError(f"the stored aggregates lack the key `{key}`")
    return key in stored


@kernel
def _rebuild_index(states: Array, buckets: Array, headers: Array, aggregates: Array, policies: Array) -> None:
    """Recompute the keys of `headers` [n] from `aggregates` (AGGREGATE [n]), and insert them into `buckets`."""
    states[0].allocated_count = len(headers)
    for aggregate_index in range(len(headers)):
        aggregate = aggregates[aggregate_index]
        key_address = aggregate.first_dst if policies[aggregate.label].is_keyed_by_target else aggregate.first_src
        headers[aggregate_index].key = compute_aggregate_key(
            key_address, aggregate.label, aggregate.is_digest != 0, states[0].hash_seed
        )
        index.insert_entry(buckets, headers[aggregate_index].key & HASH_BITS, aggregate_index)
