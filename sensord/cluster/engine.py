"""The main lane's engine, which takes the outputs of the other lanes in place of running their stages."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from sensord.batches import DetectionResult, SourceBatch
from sensord.capture.stats import CaptureStats
from sensord.cluster.job import Job
from sensord.cluster.lanes import FLOWS, BatchOutput, LaneSummary, build_unscored_result
from sensord.cluster.messages import read_message, read_messages
from sensord.cluster.source import PartitionSource
from sensord.detect.channels import ChannelDetector
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.util.threads import prefetch_in_thread


class MainEngine(Engine):
    """`wait_for_output` returns once a lane has written a file. `stats.bytes_read` follows the engine's progress."""

    def __init__(self, job: Job, stats: CaptureStats, wait_for_output: Callable[[Path], None]) -> None:
        self._source = PartitionSource(job, stats)
        super().__init__(self._source, job.model, job.config, capture_point=job.capture_point)
        self._job, self._wait_for_output = job, wait_for_output
        self._lane_summaries: list[dict[str, Any]] = []

    def run(self) -> Iterator[DetectionResult]:
        job, stats, detectors = self._job, self.source.stats, self.detectors.by_name
        byte_count, lanes = stats.bytes_read, [*map(self._read_outputs, range(len(job.lanes)))]
        self.detectors.by_name = {name: each for name, each in detectors.items() if name in job.main_stages}
        for batch in prefetch_in_thread(self.source.read_batches()):
            stats.bytes_read = int(byte_count * self._source.progress)
            yield self._build_result(batch, [*map(next, lanes)])
        self.protocols.finish_learning()
        self.detectors.by_name = detectors
        for index in range(len(job.lanes)):
            self._wait_for_output(path := job.get_path("lane", index))
            self._restore_stages(read_message(path, LaneSummary))

    def _read_outputs(self, lane_index: int) -> Iterator[BatchOutput]:
        for number in count():
            self._wait_for_output(path := self._job.get_path("chunk", lane_index, number))
            yield from read_messages(path, BatchOutput)

    def _build_result(self, batch: SourceBatch, outputs: list[BatchOutput]) -> DetectionResult:
        if any(output.network_time != batch.flows.network_time for output in outputs):
            raise SensordError("the lanes have merged different batches; install the same sensord on every worker")
        findings = [*self.detect_findings(batch), *(finding for output in outputs for finding in output.findings)]
        if FLOWS not in self._job.main_stages:
            (flows,) = (output.flows for output in outputs if output.flows)
            return build_unscored_result(self.model, batch, self.combine_incidents(batch, findings, flows))
        _, protocols, matrix = extracted = self.feature_extractor.extract_batch(batch)
        predictions, flows = self.score_flows(extracted)
        incidents = self.combine_incidents(batch, findings, flows)
        return DetectionResult(
            self.model, batch, matrix, protocols.conformance, predictions, incidents, protocols.profiles
        )

    def _restore_stages(self, summary: LaneSummary) -> None:
        self._lane_summaries.append(summary.engine_summary)
        if summary.inference:
            self.protocols.import_state(summary.inference)
        if summary.channel_state:
            detector = self.detectors.by_name[ChannelDetector.name]
            assert isinstance(detector, ChannelDetector)
            detector.restore_state(summary.channel_state)
            detector.table.margins[:] = summary.channel_margins

    def get_summary(self) -> dict[str, Any]:
        summary = super().get_summary()
        for lane in self._lane_summaries:
            summary["detectors"] |= lane["detectors"]
            summary["alerts"] += lane["alerts"]
            summary["suppressed"] = [*map(sum, zip(summary["suppressed"], lane["suppressed"], strict=True))]
            summary["protocols"]["common_new_types"] += lane["protocols"]["common_new_types"]
            for table in "context", "cases":
                summary["evicted"][table] += lane["evicted"][table]
        return summary
