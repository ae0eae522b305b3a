"""The engine: source batches in; features, predictions and incidents out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sensord.batches import DetectionResult, SourceBatch
from sensord.capture.points import ALL_TIME
from sensord.config import Config
from sensord.detect.findings import Finding
from sensord.detect.model import Model
from sensord.detect.scoring import Predictions
from sensord.engine.detectors import DetectorStage
from sensord.engine.features import FeatureBatch, FeatureExtractor
from sensord.engine.source import Source
from sensord.incidents import persistence
from sensord.incidents.finding_tracker import FindingTracker
from sensord.incidents.incident import Incident
from sensord.incidents.tracker import TimedRevision, Tracker
from sensord.incidents.verdicts import add_lesson_suppressions
from sensord.incidents.violations import ViolationTracker
from sensord.schema import features
from sensord.storage.tensor_file import Section
from sensord.util.threads import prefetch_in_thread


class FlowIncidents(NamedTuple):
    """The revisions that one batch causes without the detectors."""

    revisions: list[TimedRevision]  # from the flow model
    violations: list[Incident]  # of learned protocols


class Engine:
    """Detects incidents in the batches of `source`.

    Offline, each stage runs in its own thread. With `live`, all run in the caller's thread and none waits for
    protocol inference, so the caller may reload, save or inspect the engine between two results.
    """

    def __init__(
        self,
        source: Source,
        model: Model,
        config: Config,
        *,
        live: bool = False,
        capture_point: int = 1,
    ) -> None:
        self.source, self._is_live, self._capture_point = source, live, capture_point
        config = self._set_model(model, config)
        self.feature_extractor = FeatureExtractor(source, config, self.model.features, self.model.metadata.keywords)
        self.protocols = self.feature_extractor.protocols
        self.protocols.is_blocking = not live
        self.violations = ViolationTracker(self.model, config, capture_point)
        self.detectors = DetectorStage(config, model, [each.name for each in source.signatures.services], live)
        self.findings = FindingTracker(config, self.model.version, capture_point)
        self.findings.parent_families = self.model.metadata.parent_families
        self._connection_count = self._incident_count = 0
        self._previous_alert_count = self._previous_dropped_count = 0  # of the trackers that reloads replaced
        self.previous_suppression_counts: Counter[str] = Counter()  # of those trackers, and of earlier runs

    def _set_model(self, model: Model, config: Config, section: Section | None = None) -> Config:
        """Create the stages that depend on the model, with the incidents in `section`. An error changes nothing.

        Return `config` with the suppressions of the model's lessons.
        """
        config = add_lesson_suppressions(config, model)
        model = self.source.select_model(model)
        model.bind(list(features.ALL))  # rejects a model that needs other features
        tracker = Tracker(model, config, self._is_live, self._capture_point)
        if section:
            persistence.restore_tracker(tracker, section, self.source.get_time(), {})
        self.model, self.tracker, self._suppressions = model, tracker, config.suppress
        return config

    def run(self) -> Iterator[DetectionResult]:
        """Yield a result for each batch that the source provides."""
        results = map(self._detect_incidents, self.feature_extractor.extract_batches(threaded=not self._is_live))
        if self._is_live:
            yield from results
        else:
            yield from prefetch_in_thread(results)
            self.protocols.finish_learning()

    def _detect_incidents(self, extracted: FeatureBatch) -> DetectionResult:
        batch, protocols, matrix = self.source.to_wall_time(extracted.batch), extracted.protocols, extracted.matrix
        predictions, flow_incidents = self.score_flows(FeatureBatch(batch, protocols, matrix))
        incidents = self.combine_incidents(batch, self.detect_findings(batch), flow_incidents)
        return DetectionResult(
            self.model, batch, matrix, protocols.conformance, predictions, incidents, protocols.profiles
        )

    def score_flows(self, extracted: FeatureBatch) -> tuple[Predictions, FlowIncidents]:
        """This step and `detect_findings` share no state, so a cluster runs them in separate processes."""
        batch, protocols, matrix = extracted
        records, network_time = batch.flows.records, batch.flows.network_time
        predictions = self.model.score(matrix, nearest=False)
        revisions = [*self.tracker.add_predictions(records, batch.snapshot_indices, matrix, predictions, network_time)]
        violations = [*self.violations.add_violations(records, protocols.violations, network_time)]
        return predictions, FlowIncidents(revisions, violations)

    def detect_findings(self, batch: SourceBatch) -> list[Finding]:
        return self.detectors.detect_findings(batch, is_last=batch.flows.network_time >= ALL_TIME.stop)

    def combine_incidents(self, batch: SourceBatch, findings: list[Finding], flows: FlowIncidents) -> list[Incident]:
        """Return the revisions that the results of `detect_findings` and `score_flows` for `batch` cause."""
        incidents = [
            *self.findings.add_findings(findings, batch.flows.network_time, flows.revisions, self.model),
            *flows.violations,
        ]
        self._connection_count += len(batch.ended_indices)
        self._incident_count += sum(incident.revision == 1 for incident in incidents)
        return incidents

    def reload(self, model: Model, config: Config) -> set[str]:
        """Continue a live engine with `model` and `config`. Return the ids of open incidents that cannot continue."""
        open_ids, section = self.get_open_ids(), self.save_incidents()
        suppression_counts, aggregates = self.get_suppression_counts(), self.tracker.aggregates
        config = self._set_model(model, config, section)
        self.previous_suppression_counts = suppression_counts
        self._previous_alert_count += aggregates.alert_count
        self._previous_dropped_count += aggregates.dropped_count
        self.violations.apply_config(self.model, config)
        self.detectors.apply_config(config, model)
        self.findings.apply_config(config, self.model.version)
        self.findings.parent_families = self.model.metadata.parent_families
        self.feature_extractor.select_features(self.model.features, self.model.metadata.keywords)
        return open_ids - self.get_open_ids()

    def save_incidents(self) -> Section:
        """Return a copy of the tracker's state, for `restore_incidents`."""
        return persistence.save_tracker(self.tracker, self.source.get_time())

    def restore_incidents(self, section: Section, revisions: Mapping[str, int]) -> None:
        """Continue the incidents in `section`. `revisions` holds the last published revision of each id."""
        persistence.restore_tracker(self.tracker, section, self.source.get_time(), revisions)
        self.findings.restore_flow_incidents(self.tracker.list_open_incidents())

    def get_open_ids(self) -> set[str]:
        return self.findings.get_open_ids()

    def publish_pending_revisions(self) -> list[Incident]:
        """Return a revision of each open incident that has changed since its last revision."""
        now = self.source.get_time()
        flow_revisions = [(now, incident) for incident in persistence.publish_pending_revisions(self.tracker)]
        return [*self.findings.add_findings((), now, flow_revisions), *self.findings.publish_pending_revisions()]

    def get_suppression_counts(self) -> Counter[str]:
        """Return the alerts that each rule has suppressed since it was added, by the rule's description."""
        counts: Counter[str] = Counter()
        for rule, match_count in zip(self._suppressions, self._count_rule_matches(), strict=True):
            terms = msgspec.structs.asdict(rule).items()
            name = " ".join(f"{key}={value}" for key, value in terms if value not in ("", None)) or "everything"
            counts[name] = counts.get(name, self.previous_suppression_counts[name]) + match_count
        return counts

    def _count_rule_matches(self) -> list[int]:
        flow_counts = np.add(self.tracker.aggregates.suppressed_counts, self.violations.aggregates.suppressed_counts)
        return (flow_counts + self.findings.suppressions.match_counts).tolist()

    def get_summary(self) -> dict[str, Any]:
        """Return the counters so far, with the keys of summary.json."""
        stats, aggregates = self.source.stats, self.tracker.aggregates
        return {
            "packets": stats.packets,
            "ip_packets": stats.ip_packets,
            "flows": self._connection_count,
            "alerts": self._previous_alert_count + aggregates.alert_count,
            "incidents": self._incident_count,
            "skipped": dict(stats.skipped),
            "repaired_times": stats.repaired_times,
            "suppressed": [*self.get_suppression_counts().values()] if self._is_live else self._count_rule_matches(),
            "protocols": self.protocols.get_summary() | {"common_new_types": self.violations.unreported_count},
            "evicted": {
                "flows": self.source.evicted_count,
                "context": self.feature_extractor.context.evicted,
                "cases": self._previous_dropped_count + aggregates.dropped_count + self.findings.dropped_count,
            },
            "detectors": self.detectors.get_counters(),
            "analyzers": dict(sorted(self.source.analyzer_counters.items())),
            "warnings": stats.warnings,
            "model": self.model.version,
        }
