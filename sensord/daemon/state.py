"""The daemon's persistent state: alert aggregates, learned protocols, counters, and checkpoints of followed logs.

It is stored as a snapshot and a change log (`changes.py`). The snapshot is replaced once the log is larger than it.
"""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from sensord import log
from sensord.config import Config
from sensord.daemon import changes
from sensord.detect.schema import Name, check_array
from sensord.engine.engine import Engine
from sensord.errors import SensordError
from sensord.incidents import persistence
from sensord.incidents.tracker import Tracker
from sensord.inference.clustering import PREFIX_BYTES, Category
from sensord.inference.hsmm import AGE_COUNT, DEFAULT_STATE_COUNT, Hsmm
from sensord.inference.online import MAX_PROFILES, LearnedProtocol
from sensord.inference.profile import Profile
from sensord.inference.sampling import CHANNEL_COUNT
from sensord.sources.logs.follower import Checkpoint
from sensord.storage import tensor_file
from sensord.storage.directories import DirectoryLockedError, acquire_lock

FORMAT = 2  # format 1 is a snapshot without a change log
SNAPSHOT_FILE, CHANGE_LOG_FILE = "state.safetensors", "state.changes"
# Megabytes that change with every flow, so they are written less often
DETECTORS_FILE, LOG_DETECTORS_FILE = "detectors.safetensors", "log-detectors.safetensors"
MIN_COMPACTION_BYTES = 1 << 20  # a smaller change log never causes a new snapshot
_Count = Annotated[int, Meta(ge=0, le=1 << 53)]


def try_lock_directory(directory: Path, mode: int) -> bool:
    """Create `directory` and lock it until this process exits. Return False if another process holds the lock."""
    try:
        acquire_lock(directory, mode)
    except DirectoryLockedError:
        return False
    return True


class _Header(msgspec.Struct):
    format: int = FORMAT
    stream: Annotated[int, Meta(ge=1, le=1 << 48)] = msgspec.field(default_factory=lambda: secrets.randbits(48) + 1)
    sequence: _Count = 0
    suppressed: dict[Name, _Count] = {}
    followed: dict[Name, Checkpoint] = {}
    snapshot_id: _Count = 0  # random; a record in the change log applies only to the snapshot with the same id


class _Protocol(msgspec.Struct):
    profile: str
    channels: list[Annotated[int, Meta(ge=0, lt=CHANNEL_COUNT)]]
    category: tuple[Literal[0, 1], _Count, Literal[0, 1]] = msgspec.field(name="kind")
    segment_count: _Count = msgspec.field(name="segments")
    is_established: bool = msgspec.field(name="established")


class State:
    """An unusable state file is renamed, and the daemon starts without it: not starting would lose more."""

    def __init__(self, directory: Path) -> None:
        self._path, self._change_log_path = directory / SNAPSHOT_FILE, directory / CHANGE_LOG_FILE
        for temporary_path in directory.glob(".*.safetensors.*"):
            temporary_path.unlink()
        self._saved: dict[str, tensor_file.Section] = {}
        self._header = _Header()
        if self._path.exists():
            with self._quarantine_on_error():
                self._read_files()
        self.stream, self.sequence, self.checkpoints = self._header.stream, self._header.sequence, self._header.followed
        self._writer = ThreadPoolExecutor(1, "state")
        self._writing: Future[None] | None = None
        self.failing = False
        self._case_changes: changes.CaseChanges | None = None
        self._snapshot_id = self._snapshot_bytes = self._change_log_bytes = 0
        self._protocols_digest = ""

    def _read_files(self) -> None:
        saved = tensor_file.read_sections(self._path)
        if (written := saved["daemon"][0]["format"]) > FORMAT:
            raise SensordError(f"{self._path} has format {written}, from a newer release; upgrade sensord")
        saved = changes.apply_records(saved, changes.read_records(self._change_log_path))
        self._header, self._saved = msgspec.convert(saved["daemon"][0], _Header), saved

    @contextmanager
    def _quarantine_on_error(self) -> Iterator[None]:
        try:
            with tensor_file.translate_parse_errors(self._path):
                yield
        except tensor_file.CorruptFileError as error:
            quarantine_path = self._path.replace(self._path.with_suffix(".damaged"))
            with suppress(FileNotFoundError):
                self._change_log_path.replace(quarantine_path.with_name(f"{CHANGE_LOG_FILE}.damaged"))
            log.warning(
                "the saved state is damaged; starting without it", kept_as=str(quarantine_path), why=error.cause
            )

    def restore_engine(self, engine: Engine, revisions: Mapping[str, int]) -> None:
        saved, self._saved = self._saved, {}
        if saved:
            with self._quarantine_on_error():
                protocols = _unpack_protocols(saved["protocols"])
                persistence.validate_section(Tracker(engine.model, Config(), live=True), saved["cases"])
                engine.findings.restore_entries(saved["findings"][0] if "findings" in saved else {}, revisions)
                engine.protocols.restore_protocols(protocols)
                engine.restore_incidents(saved["cases"], revisions)
                engine.previous_suppression_counts = Counter(self._header.suppressed)

    def restore_detectors(self, engine: Engine, file_name: str) -> None:
        if not (path := self._path.with_name(file_name)).exists():
            return
        try:
            engine.detectors.restore_states(tensor_file.read_sections(path))
        except tensor_file.CorruptFileError as error:
            kept_as = str(path.replace(path.with_suffix(".damaged")))
            log.warning("the detectors' state is damaged; starting without it", kept_as=kept_as, why=error.cause)

    def save_detectors(self, engine: Engine, file_name: str) -> Future[None]:
        """Copy the detectors' state now, and write it in a thread."""
        return self._writer.submit(_write_detectors, self._path.with_name(file_name), engine.detectors.save_states())

    def save_engine(
        self,
        engine: Engine,
        sequence: int,
        checkpoints: dict[str, Checkpoint],
        wait: bool = False,
        complete: bool = True,
    ) -> bool:
        """Copy the changes now, and write them in a thread. Return False if the previous write is still running.

        Without `complete`, only the counters and the incidents with a new revision or finding are included.
        """
        if self._writing:
            if not self._writing.done() and not wait:
                return False
            self._writing.result()
        # A caller that waits, such as a stop, is not delayed by a compaction.
        needs_compaction = not wait and self._change_log_bytes > max(self._snapshot_bytes, MIN_COMPACTION_BYTES)
        case_changes = self._case_changes
        if not case_changes or case_changes.tracker is not engine.tracker or self.failing or needs_compaction:
            self._case_changes, self._snapshot_id = changes.CaseChanges(engine.tracker), secrets.randbits(48) + 1
            is_snapshot, cases = True, engine.save_incidents()
        else:
            is_snapshot, cases = False, case_changes.collect_changes(engine.source.get_time(), all_cases=complete)
        suppressed = dict(engine.get_suppression_counts())
        header = _Header(FORMAT, self.stream, sequence, suppressed, checkpoints, self._snapshot_id)
        sections = {"daemon": (msgspec.to_builtins(header), {}), "cases": cases}
        sections["findings"] = engine.findings.collect_changes(all_entries=is_snapshot), {}
        protocols = engine.protocols.protocols if complete or is_snapshot else None
        self._writing = self._writer.submit(self._write_sections, sections, protocols, is_snapshot)
        if wait:
            self._writing.result()
        return True

    def _write_sections(
        self, sections: changes.Sections, protocols: Sequence[LearnedProtocol] | None, is_snapshot: bool
    ) -> None:
        if protocols is not None:
            digest = tensor_file.compute_digest(section := _pack_protocols(protocols))
            if is_snapshot or digest != self._protocols_digest:
                sections, self._protocols_digest = sections | {"protocols": section}, digest
        try:
            if is_snapshot:
                tensor_file.write_sections(self._path, sections)
                self._change_log_path.write_bytes(b"")
                self._snapshot_bytes, self._change_log_bytes = self._path.stat().st_size, 0
            else:
                self._change_log_bytes = changes.append_record(self._change_log_path, sections)
            self.failing = False
        except OSError as error:
            if not self.failing:
                log.warning(f"cannot save the state: {error.strerror}; the last one stays", file=str(self._path))
            self.failing = True


def _write_detectors(path: Path, sections: changes.Sections) -> None:
    try:
        tensor_file.write_sections(path, sections)
    except OSError as error:
        log.warning(f"cannot save the detectors' state: {error.strerror}; the last one stays", file=str(path))


def _pack_protocols(protocols: Sequence[LearnedProtocol]) -> tensor_file.Section:
    entries = [
        {
            "profile": msgspec.json.encode(protocol.profile).decode(),
            "channels": sorted(map(int, protocol.channels)),
            "kind": [*map(int, protocol.category)],
            "segments": int(protocol.segment_count),
            "established": bool(protocol.is_established),
        }
        for protocol in protocols
    ]
    return {"known": entries}, {str(index): protocol.histogram for index, protocol in enumerate(protocols)}


def _unpack_protocols(section: tensor_file.Section) -> list[LearnedProtocol]:
    header, arrays = section
    protocols = []
    for index, entry in enumerate(msgspec.convert(header["known"], list[_Protocol])):
        profile, heads = msgspec.json.decode(entry.profile, type=Profile), arrays[str(index)]
        check_array("heads", heads, np.float32, 1, max_magnitude=1.001)
        shapes = [table.shape for table in Hsmm.from_stored(profile.hsmm).tables]
        if len(heads) != 256 * PREFIX_BYTES or index >= MAX_PROFILES or shapes[2] != (AGE_COUNT, DEFAULT_STATE_COUNT):
            raise ValueError("a protocol's tables have other sizes")
        is_tcp, service, is_text = entry.category
        kind = Category(is_tcp, service, bool(is_text))
        protocols.append(
            LearnedProtocol(
                profile, frozenset(entry.channels), heads, kind, entry.segment_count, entry.is_established, index + 1
            )
        )
    return protocols
