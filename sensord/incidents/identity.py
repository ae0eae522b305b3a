"""The `id`, `revision` and `state` of incidents. No other module computes them.

A stage that merges or vetoes revisions publishes its own sequence, so it holds its own `Identity` for each incident.
"""

import hashlib
from dataclasses import dataclass

from msgspec.structs import replace

from sensord.incidents.incident import Incident

_ID_LENGTH = 12  # hexadecimal digits


def compute_incident_id(origin: str, capture_point: int = 1) -> str:
    """Hash `origin` to an id. Capture points count from 1, and give the same attack different ids."""
    incident_id = _hash_text(origin)
    return incident_id if capture_point == 1 else _hash_text(f"{incident_id} {capture_point}")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]


@dataclass(eq=False)
class Identity:
    """An incident's id, and the number of its last issued revision."""

    id: str
    revision: int = 0

    def issue_revision(self, incident: Incident, is_closed: bool) -> Incident:
        """Return a shallow copy of `incident` with this id, the next revision number and the resulting state."""
        self.revision += 1
        state = "open" if self.revision == 1 else "escalated"
        return replace(incident, id=self.id, revision=self.revision, state="closed" if is_closed else state)


def close_incident(incident: Incident) -> Incident:
    """Return the closing revision that follows `incident`, with unchanged content."""
    return Identity(incident.id, incident.revision).issue_revision(incident, is_closed=True)
