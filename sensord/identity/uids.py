"""Find the conn.log `uid` of an incident's connection. A log's own uid is longer than the id derived from it."""

from collections import OrderedDict

import numpy as np
from msgspec.structs import replace

from sensord.flows.identity import MAX_UID_BYTES
from sensord.flows.uids import format_uid
from sensord.incidents.incident import Incident

MAX_RECENT_UIDS = 1 << 20  # 32 bytes each
MAX_INCIDENT_UIDS = 1 << 16


class UidIndex:
    """A ring buffer of the most recent uids from logs, and the uids that incidents have used."""

    def __init__(self) -> None:
        self._ids, self._uids = (
            np.zeros(MAX_RECENT_UIDS, np.int64),
            np.zeros((MAX_RECENT_UIDS, MAX_UID_BYTES), np.uint8),
        )
        self._added_count = 0
        self._used: OrderedDict[int, str] = OrderedDict()

    def add_uids(self, connection_ids: np.ndarray, uids: np.ndarray) -> None:
        """Add the non-empty `uids` (uint8 [n, MAX_UID_BYTES]) of `connection_ids` (int64 [n])."""
        rows = np.flatnonzero(uids[:, 0])
        slots = (self._added_count + np.arange(len(rows))) % MAX_RECENT_UIDS
        self._ids[slots], self._uids[slots] = connection_ids[rows], uids.take(rows, axis=0)
        self._added_count += len(rows)

    def add_uid(self, incident: Incident) -> Incident:
        """Return `incident` with the uid of its connection, if it has one and the uid is still known."""
        if not incident.connection or incident.uid:
            return incident
        find_uid = self._find_uid if self._added_count else format_uid
        return replace(incident, uid=find_uid(incident.connection_id))

    def _find_uid(self, connection_id: int) -> str:
        uid = self._used.pop(connection_id, "")
        if not uid and len(slots := np.flatnonzero(self._ids[: self._added_count] == connection_id)):
            uid = bytes(self._uids[slots[0]]).rstrip(b"\0").decode()
        self._used[connection_id] = uid
        if len(self._used) > MAX_INCIDENT_UIDS:
            self._used.popitem(last=False)
        return uid
