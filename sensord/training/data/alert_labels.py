"""Label a capture's flows by the alerts that Suricata or Zeek raised on it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sensord.capture.addresses import to_halves
from sensord.capture.records import SCTP, SECOND, TCP, UDP
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.errors import SensordError
from sensord.incidents.alerts import Alert
from sensord.schema.families import NOVEL
from sensord.sources.logs.files import EVE, NOTICES
from sensord.sources.logs.stored import StoredLogs
from sensord.training.data.captures import FEATURE_NAMES, UNLABELLED, Keywords, LabelledCapture
from sensord.training.data.columns import to_class_name
from sensord.training.data.table import Table

_BEFORE, _AFTER = SECOND, 60 * SECOND  # tolerances between an alert's time and a snapshot's interval
_NO_ATTACK = ("Not Suspicious Traffic", "Generic Protocol Command Decode")  # Suricata's categories

_Endpoints = frozenset[tuple[tuple[int, int], int]]  # two addresses, each with its port


class AlertLabeller:
    """Labels flows from the alert logs `paths`. A flow without an alert is unlabelled, not benign."""

    def __init__(self, paths: Sequence[Path], label: str = "") -> None:
        self.dropped: Counter[str] = Counter()
        self._label = label
        self._alerts: defaultdict[_Endpoints, list[Alert]] = defaultdict(list)
        logs = StoredLogs.from_paths(paths)
        if unsupported := [path for path in paths if logs.kinds.get(path) not in (EVE, NOTICES)]:
            unsupported[0].stat()
            raise SensordError(f"{unsupported[0]} is neither Suricata's eve.json nor Zeek's notice.log")
        for alert in logs.read_alerts(CaptureStats(), Counter()):
            if not (alert.src and alert.dst):
                self.dropped["alerts that name no flow"] += 1
            elif alert.message in _NO_ATTACK and not label:
                self.dropped["alerts that claim no attack"] += 1
            else:
                endpoints = (to_halves(alert.src), alert.src_port or 0), (to_halves(alert.dst), alert.dst_port or 0)
                self._alerts[frozenset(endpoints)].append(alert)

    def build_table(self, path: Path, keywords: Keywords, config: Config) -> Table:
        """Return all features of each snapshot of a flow that has an alert."""
        hosts = [host[1] for endpoints in self._alerts for host, _ in endpoints]
        matrices, labels, snapshot_count = [], list[str](), 0
        for batch, _, matrix in LabelledCapture(path, UNLABELLED, config=config).extract_features(keywords):
            records = batch.flows.records
            possible = np.flatnonzero(np.isin(records["addresses"]["low"][batch.snapshot_indices], hosts).all(axis=1))
            labelled = {
                index: label
                for index in possible.tolist()
                if (label := self._find_label(records[batch.snapshot_indices[index]]))
            }
            matrices.append(matrix[[*labelled]])
            labels += labelled.values()
            snapshot_count += len(matrix)
        dropped = self.dropped + Counter({"without an alert": snapshot_count - len(labels)})
        return Table(FEATURE_NAMES, np.concatenate(matrices), np.array(labels, str), dropped=dropped)

    def _find_label(self, flow: np.void) -> str:
        ports = flow["ports"].tolist() if flow["protocol"] in (TCP, UDP, SCTP) else (0, 0)
        first, last = flow["connection"]["start"] - _BEFORE, flow["last"] + _AFTER
        candidates = self._alerts.get(frozenset(zip(flow["addresses"].tolist(), ports, strict=True)), ())
        alerts = [alert for alert in candidates if first <= alert.first_seen <= last]
        if not alerts:
            return UNLABELLED
        alert = min(alerts, key=lambda alert: (alert.severity, alert.family == NOVEL))
        described = alert.message if alert.tool == "suricata" and alert.message else alert.name
        return self._label or (to_class_name(described) if alert.family == NOVEL else alert.family)
