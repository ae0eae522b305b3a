"""The HTTP requests of the reference captures and logs."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from xopen import xopen

from benchmarks.splits import read_reference_captures, read_reference_log_sets
from sensord.analyzers import http
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.stage import AnalyzerStage, analyze_capture
from sensord.detect.web.scoring import PARTS
from sensord.sources.logs.zeek_records import ZeekRecordReader

PUBLIC_SERVER = "public_server"  # the label of a log whose requests include real, unlabelled probes
_PUBLIC_SERVER_LOGS = {"activecm__cloud_server_2d"}


class Recording(NamedTuple):
    """A capture or a set of logs."""

    name: str
    label: str
    fold: int
    is_test: bool
    attackers: tuple[str, ...]
    victims: tuple[str, ...]
    batches: list[RecordBatch]

    @property
    def has_benign_text(self) -> bool:
        """Whether no request is a web attack. Malware's check-ins are none."""
        return self.label in ("benign", "botnet_c2", "exfiltration")

    @property
    def has_attack_text(self) -> bool:
        return self.label in ("web_attack", PUBLIC_SERVER)

    def list_texts(self) -> list[bytes]:
        """Return the distinct texts that the model scores."""
        values = (value for batch in self.batches for name in PARTS for value in batch.get_values(name) if value)
        return [value.encode() if isinstance(value, str) else bytes(value) for value in dict.fromkeys(values)]


def _read_captures(include_test: bool) -> Iterator[Recording]:
    for capture in read_reference_captures():
        if include_test or not capture.is_test:
            results = analyze_capture(capture.path, AnalyzerStage(analyzers=[http.ANALYZER]))
            batches = [result["http"] for result in results if "http" in result]
            name, label, hosts = capture.path.name, capture.label, (capture.attackers, capture.victims)
            yield Recording(name, label, capture.fold, capture.is_test, *hosts, batches)


def _read_logs() -> Iterator[Recording]:
    for log_set in read_reference_log_sets():
        name, batches = log_set.path.name, []
        for path in sorted(log_set.path.rglob("http.*")):
            with xopen(path, "rb") as file:
                batches += ZeekRecordReader("http", Counter()).read(file.read())
        label = PUBLIC_SERVER if name in _PUBLIC_SERVER_LOGS else "benign"
        yield Recording(name, label, log_set.fold, False, (), (), batches)


def read_recordings(include_test: bool) -> list[Recording]:
    return [*_read_captures(include_test), *_read_logs()]
