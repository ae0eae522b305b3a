"""The logs that a live sensor follows."""

import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sensord import log
from sensord.batches import SourceBatch
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.errors import SensordError
from sensord.incidents.alerts import Alert
from sensord.sources.logs.alerts import AlertReader
from sensord.sources.logs.conn_flows import MAX_LOG_DELAY
from sensord.sources.logs.conn_rows import ROW
from sensord.sources.logs.conn_source import ConnRowSource
from sensord.sources.logs.files import (
    EVE,
    NOTICES,
    detect_kind_from_name,
    detect_kind_from_text,
    detect_log_kind,
    find_duplicate_logs,
)
from sensord.sources.logs.follower import Checkpoint, LogFollower
from sensord.sources.logs.readers import RowReader, create_reader, load_reader_kernels
from sensord.util.text import escape_unprintable

_IDLE_TIMEOUT = 2.0  # seconds without a row, after which all buffered rows are released
_RELEASE_INTERVAL = 1.0  # seconds between two releases of rows


class FollowedLogs(ConnRowSource):
    """Detects each log's kind from its first lines. `counts` receives the line counts.

    No method blocks: `read_batches` yields what `poll_logs` and `close` have released, and can be called again.
    """

    def __init__(
        self, paths: Sequence[Path], config: Config, counts: Counter[str], checkpoints: Mapping[str, Checkpoint]
    ) -> None:
        super().__init__(config, CaptureStats())
        kinds = {path: detect_log_kind(path) or detect_kind_from_name(path) for path in paths}
        self._kinds, self._has_packets = set(kinds.values()), bool(config.capture.interfaces)
        duplicate_logs = find_duplicate_logs(kinds)
        for path in duplicate_logs:
            log.warning(f"not following {path}: its rows are duplicates of rows in notice.log")
        self._followers = [
            LogFollower(path, checkpoints.get(_get_checkpoint_key(path)))
            for path in paths
            if path not in duplicate_logs
        ]
        self._alert_readers: dict[Path, AlertReader] = {}
        self._row_readers: dict[Path, RowReader] = {}
        self._counts = counts
        # The first batch is empty. Processing it loads the kernels.
        self._batches = deque([self._build_batch(np.empty(0, ROW), {})])
        if paths:
            load_reader_kernels()
        self._last_row_time = self._last_release_time = 0.0

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        return {_get_checkpoint_key(follower.path): follower.checkpoint for follower in self._followers}

    def read_batches(self) -> Iterator[SourceBatch]:
        while self._batches:
            yield self._batches.popleft()

    def poll_logs(self) -> list[Alert]:
        """Read the new lines of every log. Return the alerts among them, and buffer the other rows."""
        alerts, now = list[Alert](), time.monotonic()
        for follower in self._followers:
            block = follower.read_new_lines()
            self._create_readers(follower.path, block)
            try:
                if alert_reader := self._alert_readers.get(follower.path):
                    alerts += alert_reader.read(block)
                if reader := self._row_readers.get(follower.path):
                    for rows in reader.read(block):
                        self._last_row_time = now
                        self._batches += self._add_rows(rows)
            except SensordError as error:
                log.warning(str(error))
                self._counts["unreadable"] += block.count(b"\n")
        if now - self._last_release_time > _RELEASE_INTERVAL:
            self._last_release_time = now
            if is_idle := now - self._last_row_time > _IDLE_TIMEOUT:
                self._flush_readers()
            self._batches += self._release_rows(retained_time=0 if is_idle else MAX_LOG_DELAY)
        return alerts

    def close(self) -> None:
        """Close the files, and release every buffered row."""
        for follower in self._followers:
            follower.close()
        self._flush_readers()
        self._batches += self._flush_rows()

    def _flush_readers(self) -> None:
        for reader in self._row_readers.values():
            for rows in reader.flush():
                self._batches += self._add_rows(rows)

    def _create_readers(self, path: Path, block: bytes) -> None:
        """Create the readers of `path`, if it has none and `block` identifies its kind."""
        if path in self._alert_readers or path in self._row_readers or not block.strip():
            return
        kind = detect_kind_from_text(block, path.name)
        if not kind:
            self._counts["unreadable"] += block.count(b"\n")
            return
        self._kinds.add(kind)
        if kind in (EVE, NOTICES):
            self._alert_readers[path] = AlertReader(self._counts)
        if kind != NOTICES and not (kind == EVE and self._has_packets):
            self._row_readers[path] = create_reader(path, kind, self._counts, self._kinds)


def _get_checkpoint_key(path: Path) -> str:
    return escape_unprintable(os.fsencode(path.absolute()), 4096)
