"""Run the registered detectors."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from sensord import log
from sensord.batches import SourceBatch
from sensord.config import Config
from sensord.detect import registry
from sensord.detect.detector import DetectorContext
from sensord.detect.findings import Finding
from sensord.detect.model import Model
from sensord.errors import PARSE_ERRORS
from sensord.incidents.alerts import HomeNetworks
from sensord.incidents.finding_tracker import get_network_time
from sensord.storage.tensor_file import Section


class DetectorStage:
    def __init__(self, config: Config, model: Model, service_names: Sequence[str], is_live: bool) -> None:
        self._service_names, self._is_live = service_names, is_live
        context = self._build_context(config, model)
        self.by_name = {detector_type.name: detector_type(context) for detector_type in registry.DETECTORS}

    def _build_context(self, config: Config, model: Model) -> DetectorContext:
        is_home = HomeNetworks(config.home_nets).contains_addresses
        return DetectorContext(config, model, self._service_names, is_home, self._is_live)

    def detect_findings(self, batch: SourceBatch, is_last: bool) -> list[Finding]:
        findings = [finding for detector in self.by_name.values() for finding in detector.process_batch(batch)]
        if is_last:
            totals = [finding for detector in self.by_name.values() for finding in detector.flush_findings()]
            findings += _schedule_totals(totals, findings)
        return findings

    def apply_config(self, config: Config, model: Model) -> None:
        context = self._build_context(config, model)
        for detector in self.by_name.values():
            detector.apply_context(context)

    def get_counters(self) -> dict[str, dict[str, int]]:
        return {name: detector.get_counters() for name, detector in self.by_name.items()}

    def save_states(self) -> dict[str, Section]:
        return {name: detector.save_state() for name, detector in self.by_name.items()}

    def restore_states(self, sections: Mapping[str, Section]) -> None:
        """Restore each detector that has a section. One whose section is invalid starts without it."""
        for name in sorted(sections.keys() & self.by_name.keys()):
            try:
                self.by_name[name].restore_state(sections[name])
            except PARSE_ERRORS as error:
                log.warning("a detector's saved state is invalid; starting without it", detector=name, why=repr(error))


def _schedule_totals(totals: Sequence[Finding], findings: Sequence[Finding]) -> list[Finding]:
    """Return `totals` with network times no earlier than those of the `findings` that they replace.

    A record may complete long after its timestamp, for example at a timeout or after a backward step of the clock.
    """
    times: dict[tuple[str, str], int] = {}
    for finding in *findings, *totals:
        times[finding.src, finding.key] = max(times.get((finding.src, finding.key), 0), get_network_time(finding))
    return [replace(finding, network_time=times[finding.src, finding.key]) for finding in totals]
