"""The task that runs some of the engine's stateful stages on all records of a capture point, in order.

The stages of a lane see what they would see in one process, so a beacon or a scan may span any number of partitions.
A lane writes its outputs in numbered `chunk` files, which the main lane reads as they appear, and then a summary.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np

from sensord.batches import DetectionResult, SourceBatch
from sensord.capture.stats import CaptureStats
from sensord.cluster.job import Job
from sensord.cluster.logs import open_log_sinks
from sensord.cluster.messages import write_messages
from sensord.cluster.scheduling import CurrentTask
from sensord.cluster.source import PartitionSource
from sensord.detect.channels import ChannelDetector
from sensord.detect.findings import Finding
from sensord.detect.model import Model
from sensord.detect.registry import DETECTORS
from sensord.detect.scoring import Predictions
from sensord.engine.engine import Engine, FlowIncidents
from sensord.engine.sink import Sink
from sensord.incidents.incident import Incident
from sensord.inference.stage import InferenceState
from sensord.util.threads import prefetch_in_thread

FLOWS, LOGS = "flows", "logs"  # any other stage is a detector
CHUNK_BATCHES = 16
# The relative CPU time of each stage on `mix`. They only balance the lanes.
_STAGE_COSTS = {FLOWS: 20, LOGS: 8, ChannelDetector.name: 12}
_DEFAULT_COST, _MAIN_COST = 1, 16
_MIN_LANE_COST = 15  # a lane repeats the merge, so none is made for less


class BatchOutput(NamedTuple):
    network_time: int  # of the batch
    findings: list[Finding]
    flows: FlowIncidents | None


class LaneSummary(NamedTuple):
    """A field is None, or empty, if the lane lacks its stage."""

    engine_summary: dict[str, Any]
    inference: InferenceState | None
    channel_state: tuple[dict[str, Any], dict[str, np.ndarray]] | None
    channel_margins: np.ndarray | None
    log_directory_name: str


def assign_lanes(worker_count: int, is_main_on_client: bool, writes_logs: bool) -> list[list[str]]:
    """Divide the stages into lanes of similar cost, at most one for each worker. The first is the main lane.

    On the client, the main lane runs the flow model and no other stage, since plugins read its predictions.
    """
    names = [*[FLOWS] * (not is_main_on_client), *[LOGS] * writes_logs, *(detector.name for detector in DETECTORS)]
    costs = {name: _STAGE_COSTS.get(name, _DEFAULT_COST) for name in names}
    loads = [0 if is_main_on_client else _MAIN_COST]
    loads += [0] * (min(worker_count, (sum(costs.values()) + loads[0]) // _MIN_LANE_COST) - 1)
    lanes: list[list[str]] = [[] for _ in loads]
    for name in sorted(names, key=costs.__getitem__, reverse=True):
        index = loads.index(min(loads))
        lanes[index].append(name)
        loads[index] += costs[name]
    return [[FLOWS], *lanes] if is_main_on_client else lanes


def build_unscored_result(model: Model, batch: SourceBatch, incidents: list[Incident]) -> DetectionResult:
    """Return a result for consumers that read neither features nor predictions."""
    empty = np.empty(0)
    return DetectionResult(model, batch, empty, empty, Predictions(empty, empty, empty, empty), incidents, [])


def run_lane(job: Job, index: int) -> None:
    stages, log_directory = job.lanes[index], None
    source = PartitionSource(job, CaptureStats())
    engine = Engine(source, job.model, job.config, capture_point=job.capture_point)
    detectors = engine.detectors.by_name = {
        name: each for name, each in engine.detectors.by_name.items() if name in stages
    }
    with ExitStack() as stack:
        sinks: Sequence[Sink] = ()
        if LOGS in stages:
            for abandoned in job.directory.glob("logs-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            log_directory = Path(mkdtemp(prefix="logs-", dir=job.directory))
            sinks = stack.enter_context(open_log_sinks(log_directory, job.config, engine.source.signatures.services))
        outputs = _generate_outputs(engine, FLOWS in stages, sinks)
        for number, chunk in enumerate(batched(outputs, CHUNK_BATCHES, strict=False)):
            write_messages(job.get_path("chunk", index, number), chunk)
    engine.protocols.finish_learning()
    channel_state = margins = None
    if isinstance(channel_detector := detectors.get(ChannelDetector.name), ChannelDetector):
        header, arrays = channel_detector.save_state()
        channel_state, margins = (header, dict(arrays)), channel_detector.table.margins
    inference = engine.protocols.export_state() if FLOWS in stages else None
    summary = LaneSummary(
        engine.get_summary(), inference, channel_state, margins, log_directory.name if log_directory else ""
    )
    write_messages(job.get_path("lane", index), [summary])


def _generate_outputs(engine: Engine, scores_flows: bool, sinks: Sequence[Sink]) -> Iterator[BatchOutput]:
    task = CurrentTask()
    for batch in prefetch_in_thread(engine.source.read_batches()):
        task.check_cancellation()
        for sink in sinks:
            sink.write_batch(build_unscored_result(engine.model, batch, []))
        flows = engine.score_flows(engine.feature_extractor.extract_batch(batch))[1] if scores_flows else None
        yield BatchOutput(batch.flows.network_time, engine.detect_findings(batch), flows)
