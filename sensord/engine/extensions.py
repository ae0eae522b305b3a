"""Between the pipeline and the outputs: other tools' alerts join the incidents, and then the plugins have their say."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sensord.batches import DetectionResult
from sensord.config import Config
from sensord.detect.model import Model
from sensord.formats.zeek.plugin_logs import LogRow
from sensord.identity.enrichment import IncidentEnricher
from sensord.identity.uids import UidIndex
from sensord.incidents.alert_correlation import AlertCorrelator
from sensord.incidents.alerts import Alert
from sensord.incidents.incident import Incident
from sensord.incidents.verdicts import VerdictLabels, add_lesson_suppressions
from sensord.inference.profile import Profile
from sensord.payload.signatures import Service
lazy from sensord.hooks import dispatch, loading
lazy from sensord.hooks.dispatch import Dispatcher
lazy from sensord.hooks.loading import PluginSpecifier


class Extensions:
    """Its methods return the incidents to publish. With no plugins and no logs, they are the pipeline's own."""

    def __init__(
        self,
        config: Config,
        model: Model,
        services: Sequence[Service],
        plugins: Sequence[PluginSpecifier] = (),
        joining: bool = False,
        live: bool = False,
    ) -> None:
        config, self._verdict_labels = add_lesson_suppressions(config, model), VerdictLabels(model)
        self.log_counts: Counter[str] = Counter()
        self._alert_correlator = AlertCorrelator(config, self.log_counts) if joining else None
        self._incident_count = 0
        self._uids = UidIndex()
        self.enricher = IncidentEnricher(config)
        self.hooks: Dispatcher | None = None
        if plugins or config.plugins:
            self.hooks = dispatch.Dispatcher(loading.load_plugins(plugins, config.plugins), config, services, live)
            self.hooks.enrich_notice = self._enrich_incident

    def add_alerts(self, alerts: Iterable[Alert], now: int = 0) -> list[Incident]:
        return self._publish_incidents(self._alert_correlator.add_alerts(alerts, now) if self._alert_correlator else [])

    def process_result(self, result: DetectionResult) -> list[Incident]:
        if result.batch.uids is not None:
            self._uids.add_uids(result.batch.flows.records["connection"]["logged_id"], result.batch.uids)
        self.enricher.add_records(result.batch.application_records, result.batch.flows.records)
        if self.hooks:
            self.hooks.dispatch_batch(result)
            self.hooks.dispatch_protocols(result.profiles)
        return self.add_incidents(result.incidents)

    def add_incidents(self, incidents: list[Incident]) -> list[Incident]:
        if self._alert_correlator:
            incidents = [joined for incident in incidents for joined in self._alert_correlator.merge_incident(incident)]
        return self._publish_incidents(incidents)

    def restore_incidents(self, opened: Iterable[Incident]) -> None:
        """Go on from the last revisions that were published before a restart."""
        for incident in opened:
            self.enricher.remember_incident(incident)
            if self._alert_correlator:
                self._alert_correlator.restore_incident(incident)
            if self.hooks:
                self.hooks.restore_incident(incident)

    def close_orphans(self, closings: list[Incident]) -> list[Incident]:
        """Take the closing revisions of incidents that the pipeline cannot continue."""
        if self._alert_correlator:
            self._alert_correlator.remove_incidents(incident.id for incident in closings)
        return self._publish_incidents(closings)

    def apply_config(self, config: Config, model: Model) -> None:
        """Take other home networks, suppressions and verdicts."""
        config, self._verdict_labels = add_lesson_suppressions(config, model), VerdictLabels(model)
        self.enricher.apply_config(config)
        if self._alert_correlator:
            self._alert_correlator.apply_config(config)
        if self.hooks:
            self.hooks.apply_config(config)

    def add_profiles(self, profiles: Sequence[Profile]) -> list[Incident]:
        """Those that a pipeline has learned after its last judgement."""
        if self.hooks:
            self.hooks.dispatch_protocols(profiles)
        return self._publish_incidents([])

    def flush_incidents(self) -> list[Incident]:
        incidents = self._publish_incidents(self._alert_correlator.flush_alerts() if self._alert_correlator else [])
        return incidents + self._count_incidents(self.hooks.stop_plugins() if self.hooks else [])

    def drain_log_rows(self) -> list[LogRow]:
        """What plugins have written since the last call."""
        return self.hooks.streams.drain_rows() if self.hooks else []

    def get_summary(self) -> dict[str, Any]:
        """To lay over the pipeline's."""
        plugins = self.hooks.get_summary() if self.hooks else {}
        return {"incidents": self._incident_count, "logs": dict(+self.log_counts), "plugins": plugins} | {
            "identity_evicted": self.enricher.get_counters()
        }

    def _publish_incidents(self, incidents: list[Incident]) -> list[Incident]:
        incidents = [self._uids.add_uid(self._enrich_incident(incident)) for incident in incidents]
        return self._count_incidents(self.hooks.publish_incidents(incidents) if self.hooks else incidents)

    def _enrich_incident(self, incident: Incident) -> Incident:
        return self._verdict_labels.label_incident(self.enricher.enrich_incident(incident))

    def _count_incidents(self, incidents: list[Incident]) -> list[Incident]:
        self._incident_count += sum(incident.revision == 1 for incident in incidents)
        return incidents
