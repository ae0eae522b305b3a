"""The detector of web attacks, on `http` records."""

from collections.abc import Iterator
from functools import cached_property

import msgspec
import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.http_record import HTTP
from sensord.detect.detector import Detector, DetectorContext, TrafficBatch
from sensord.detect.findings import Finding, validate_finding
from sensord.detect.web.activities import create_tables, update_activities
from sensord.detect.web.evidence import Examples, build_finding
from sensord.detect.web.model import read_model
from sensord.detect.web.scoring import RequestScorer
from sensord.storage.structured_arrays import KEY_ONLY, restore_slots, split_slots
from sensord.storage.tensor_file import Section

MAX_URLS, MAX_URL_LENGTH = 4, 500  # of a finding


class WebDetector(Detector):
    name = "web"

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self._tables = create_tables()
        self._examples: dict[int, tuple[int, Examples]] = {}  # by slot: the activity's key, and its examples
        self._request_count = 0
        if context.is_live:  # load the kernels before capture starts
            list(self.process_requests(RecordBatch.from_dicts(HTTP, [])))

    @cached_property
    def scorer(self) -> RequestScorer:
        return RequestScorer(read_model())

    def process_batch(self, batch: TrafficBatch) -> list[Finding]:
        requests = batch.application_records.get("http")
        return [*self.process_requests(requests)] if requests else []

    def process_requests(self, requests: RecordBatch) -> Iterator[Finding]:
        rows, text = (np.require(array, requirements=("C", "W")) for array in (requests.rows, requests.text))
        requests = RecordBatch(requests.record_type, rows, text)  # one array type, so one compilation
        self._request_count += len(rows)
        is_home = [self.context.is_home(np.ascontiguousarray(rows[name])) for name in ("orig_h", "resp_h")]
        arguments = rows, text, self.scorer.score_requests(requests), *is_home, self.scorer.model.threshold
        index, slot = update_activities(*arguments, self._tables, 0)
        while slot >= 0:
            examples = self._add_example(slot, requests[index : index + 1])
            yield build_finding(self._tables.activities[slot], examples, int(rows["ts"][index]))
            index, slot = update_activities(*arguments, self._tables, index + 1)

    def flush_findings(self) -> list[Finding]:
        activities = self._tables.activities
        slots = np.flatnonzero(
            (activities["reported_count"] > 0) & (activities["reported_count"] < activities["request_count"])
        )
        activities["reported_count"][slots] = activities["request_count"][slots]
        return [build_finding(activities[slot], self._examples[slot][1], 0) for slot in slots.tolist()]

    def get_counters(self) -> dict[str, int]:
        return {"requests": self._request_count, "evicted_activities": int(self._tables.eviction_counts[0])}

    def save_state(self) -> Section:
        tables = self._tables
        arrays = split_slots("activities", tables.activities) | split_slots("scripts", tables.scripts)
        examples = msgspec.to_builtins(self._examples, str_keys=True)
        return {"examples": examples}, arrays | split_slots("visits", tables.visits.view(KEY_ONLY))

    def restore_state(self, section: Section) -> None:
        (header, arrays), tables = section, create_tables()
        restore_slots("activities", arrays, tables.activities)
        restore_slots("scripts", arrays, tables.scripts)
        restore_slots("visits", arrays, tables.visits.view(KEY_ONLY))
        examples = msgspec.convert(header["examples"], dict[int, tuple[int, Examples]], str_keys=True)
        for slot in np.flatnonzero(tables.activities["reported_count"]).tolist():
            validate_finding(build_finding(tables.activities[slot], examples[slot][1], 0))
        self._tables, self._examples = tables, examples

    def _add_example(self, slot: int, request: RecordBatch) -> Examples:
        """Add the URL of the single row of `request` to the examples of the activity in `slot`."""
        activity, row = self._tables.activities[slot], request.rows[0]
        key, examples = self._examples.get(slot, (0, None))
        if key != activity["key"] or not examples:
            examples = Examples((), int(row["orig_p"]), max(int(row["connection_id"]), 0))
        if len(examples.urls) < MAX_URLS:
            (host,), (uri,) = request.get_values("host"), request.get_values("uri")
            url = f"http://{host or request.get_values('id.resp_h')[0]}{uri}" if uri.startswith("/") else uri
            examples = examples._replace(urls=tuple(dict.fromkeys((*examples.urls, url[:MAX_URL_LENGTH]))))
        self._examples[slot] = int(activity["key"]), examples
        return examples
