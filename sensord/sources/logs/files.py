"""Detect the kind of a log file, and read it in blocks of complete lines."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sensord.capture.stats import CaptureStats
from sensord.errors import SensordError
from sensord.util.compression import MAX_LINE_BYTES, DecompressedFile
from sensord.util.threads import prefetch_in_thread
lazy from sensord.analyzers.registry import RECORD_TYPES

EVE, NOTICES, CONNECTIONS = "eve", "notice", "conn"  # any other kind is the path of an application log
BLOCK_BYTES = 4 << 20
_HEAD_BYTES = 1 << 16
_BOM = b"\xef\xbb\xbf"
_ALARM_LOG_PATH = re.compile(rb'(^#path\W|"_path"\s*:\s*")notice_alarm\b', re.MULTILINE)
_LOG_PATH = re.compile(rb'(?:^#path\W|"_path"\s*:\s*")(\w+)', re.MULTILINE)
_COMMON_NAMES = {b"ts", b"uid", b"id", b"orig_h", b"orig_p", b"resp_h", b"resp_p", b"proto"}
_MIN_DECLARED_NAMES, _MIN_DECLARED_SHARE = 3, 0.6  # of the other column names, to identify a log by them alone
_REQUIRED_FIELDS = {
    EVE: {b"timestamp", b"event_type"},
    CONNECTIONS: {b"ts", b"conn_state"},
    NOTICES: {b"ts", b"note"},
}


def _normalize_head(head: bytes) -> bytes:
    """Remove a BOM, and convert a bare row of column names (`zeek-cut -m`) to a `#fields` line."""
    head = head.removeprefix(_BOM)
    return b"#fields\t" + head if head.startswith(b"ts\t") else head


def read_head(path: Path) -> bytes:
    with io.BufferedReader(DecompressedFile(path)) as file:
        return _normalize_head(file.read(_HEAD_BYTES))


def extract_header(head: bytes) -> bytes:
    """Return the complete `#` lines of `head`."""
    lines = _normalize_head(head).splitlines(keepends=True)
    return b"".join(line for line in lines if line.startswith(b"#") and line.endswith(b"\n"))


def detect_kind_from_text(head: bytes, file_name: str = "") -> str:
    """Return EVE, NOTICES, CONNECTIONS or the path of an application log, or an empty string for other content."""
    if (head := _normalize_head(head)).lstrip().startswith((b"#", b"{", b"[")):
        fields = re.search(rb"^#fields\W.*", head, re.MULTILINE)
        names = re.findall(rb"\w+", fields[0]) if fields else re.findall(rb'(\w+)"\s*:', head)
        if {b"sig_id", b"src_addr"} <= set(names):  # signatures.log also has `ts` and `note`
            return ""
        kind = next((kind for kind, required in _REQUIRED_FIELDS.items() if required <= set(names)), "")
        return kind or _detect_application_log(head, file_name, {name.removeprefix(b"id_") for name in names})
    return ""


def _detect_application_log(head: bytes, file_name: str, names: set[bytes]) -> str:
    """Identify the log by its `#path` or `_path`, else by `file_name`, else by its column `names`."""
    own_names, match_counts = names - _COMMON_NAMES, {}
    for path, record_type in RECORD_TYPES.items():
        needs_endpoints = record_type.get_column("uid").is_logged and path != "files"
        if record_type.is_logged and b"ts" in names and (b"orig_h" in names or not needs_endpoints):
            declared = " ".join(f"{column.name} {column.field}" for column in record_type.columns)
            match_counts[path] = len(own_names.intersection(re.findall(rb"\w+", declared.encode())))
    if stated := _LOG_PATH.search(head):
        path = stated[1].decode().removesuffix("_red")  # Corelight's reduced logs
        return path if match_counts.get(path) else ""
    if match_counts.get(path := re.split(r"\W", file_name.lower())[0]):
        return path
    path = max(match_counts, key=match_counts.__getitem__, default="")
    return path if match_counts.get(path, 0) >= max(_MIN_DECLARED_NAMES, _MIN_DECLARED_SHARE * len(own_names)) else ""


def detect_log_kind(path: Path) -> str:
    """Detect the kind from the content, or from the file name if the file is empty."""
    try:
        head = read_head(path) if path.is_file() else b"?"
    except OSError:  # reading it as a capture reports the cause
        return ""
    return detect_kind_from_text(head, path.name) if head.strip() else detect_kind_from_name(path)


def detect_kind_from_name(path: Path) -> str:
    named = re.fullmatch(r"(eve|notice|conn)(?:_alarm)?\b.*\.(json|log)\b.*", path.name.lower())
    return named[1] if named else ""


def find_duplicate_logs(kinds: Mapping[Path, str]) -> list[Path]:
    """Each notice_alarm.log with a notice.log in the same directory: Zeek writes every alarm to both."""
    notice_logs = [path for path, kind in kinds.items() if kind == NOTICES]
    alarm_logs = [path for path in notice_logs if _is_alarm_log(path)]
    directories = {path.absolute().parent for path in notice_logs if path not in alarm_logs}
    return [path for path in alarm_logs if path.absolute().parent in directories]


def _is_alarm_log(path: Path) -> bool:
    return "notice_alarm" in path.name.lower() or (path.is_file() and bool(_ALARM_LOG_PATH.search(read_head(path))))


class LineBuffer:
    """Buffers an incomplete last line. One over the length limit is truncated, and counted as unreadable."""

    def __init__(self) -> None:
        self.remainder = b""

    def split_complete_lines(self, data: bytes | bytearray) -> bytes:
        end = data.rfind(b"\n") + 1
        if end:
            lines, remainder = self.remainder + memoryview(data)[:end], bytes(data[end:])
        else:  # a follower's initial remainder is a header of complete lines
            pending = self.remainder + data
            end = pending.rfind(b"\n") + 1
            lines, remainder = pending[:end], pending[end:]
        self.remainder = remainder if len(remainder) <= MAX_LINE_BYTES else b"?"
        return _normalize_head(lines)

    def flush(self) -> bytes:
        return self.split_complete_lines(b"\n") if self.remainder else b""


@contextmanager
def count_lines(
    path: Path, stats: CaptureStats, counts: Counter[str], is_required: bool = True
) -> Iterator[Counter[str]]:
    """Yield a line counter for one file. Warn of unreadable lines, and if `is_required`, raise if all are."""
    file_counts: Counter[str] = Counter()
    yield file_counts
    counts.update(file_counts)
    if is_required and file_counts["unreadable"] and file_counts["unreadable"] == file_counts.total():
        raise SensordError(
            f"{path}: no line has the fields and values of its kind of log; expected the original log, a record a line"
        )
    if file_counts["unreadable"]:
        stats.add_warning(f"{path}: {file_counts['unreadable']:,} lines could not be read")


def read_blocks(path: Path, stats: CaptureStats) -> Iterator[bytes]:
    """Yield all that can be read; a file that is damaged part-way ends with a warning.

    Each file is read ahead in a thread of its own, since decompression takes longer than parsing.
    """
    position, unpacked = 0, DecompressedFile(path)
    for block, next_position in prefetch_in_thread(_read_positioned_blocks(unpacked)):
        stats.bytes_read, position = stats.bytes_read + next_position - position, next_position
        yield block
    if unpacked.error:
        stats.add_warning(f"{path}: {unpacked.error}; the lines before that were read")


def _read_positioned_blocks(unpacked: DecompressedFile) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of complete lines, each with the position in the stored file after it."""
    lines, buffer = LineBuffer(), bytearray(BLOCK_BYTES)
    with io.BufferedReader(unpacked) as stream:
        while size := stream.readinto(buffer):
            del buffer[size:]
            yield lines.split_complete_lines(buffer), unpacked.compressed_file.tell()
        yield lines.flush(), unpacked.compressed_file.tell()
