"""Where sinks open their files: the staged results of an analysis, and the daemon's rotating logs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from sensord.config import Config
from sensord.formats.zeek.application_logs import LOGGED_PATHS
from sensord.sinks.directory import COMMIT_MARKER, stage_results
from sensord.sinks.owners import DAEMON_SUMMARY
from sensord.sinks.rotation import RotatingLog, RotatingZeekLog
from sensord.storage.atomic import open_private, write_atomically

# Deleted when alerts find the disk full
_EXPENDABLE_LOGS = "conn.log", "flows.json", "application.json", *(f"{path}.log" for path in LOGGED_PATHS)


class OutputDirectory(Protocol):
    path: Path  # as the user named it
    write_path: Path  # where files are written during the run

    def open_log(self, name: str) -> BinaryIO:
        """Return a file to append complete lines to. The directory closes it."""

    def write_file(self, name: str, content: bytes) -> None:
        """Create or replace a whole file."""


class ResultsDirectory:
    """The files of an analysis. They are published together, if it succeeds."""

    def __init__(self, path: Path, write_path: Path, stack: ExitStack) -> None:
        self.path, self.write_path, self._stack = path, write_path, stack
        self._files: list[BinaryIO] = []

    def open_log(self, name: str) -> BinaryIO:
        self._files.append(self._stack.enter_context(open_private(self.write_path / name)))
        return self._files[-1]

    def flush_files(self) -> None:
        """Make what has been written so far readable in `write_path`."""
        for file in self._files:
            file.flush()

    def write_file(self, name: str, content: bytes) -> None:
        self.open_log(name).write(content)


@contextmanager
def open_results(path: Path, file_names: Sequence[str], input_paths: Sequence[Path]) -> Iterator[ResultsDirectory]:
    with stage_results(path, tuple(file_names), input_paths) as staging_directory, ExitStack() as stack:
        yield ResultsDirectory(path, staging_directory, stack)


def check_daemon_files(directory: Path, file_names: Sequence[str]) -> None:
    """Raise OwnershipError if one of `file_names` in `directory`, or a rotated file of one, is not the daemon's."""
    for name in file_names:
        if name == COMMIT_MARKER:
            DAEMON_SUMMARY.check_file(directory / name)
        else:
            RotatingLog(directory / name, 0).check_ownership()


class LogDirectory:
    """The daemon's files, except the journal. Each log has its own size budget, and a failed write is not fatal."""

    def __init__(self, config: Config, file_names: Sequence[str]) -> None:
        """Raise OwnershipError, before any file is written, if another program's file has one of `file_names`."""
        self.path = self.write_path = Path(config.daemon.out)
        self.logs: list[RotatingLog] = []
        self.apply_config(config)
        check_daemon_files(self.path, file_names)

    def open_log(self, name: str) -> Any:
        """A `name` that ends in .log is a Zeek log, whose header is repeated in each rotated file."""
        log_class = RotatingZeekLog if name.endswith(".log") else RotatingLog
        self.logs.append(log_class(self.path / name, self._budget))
        return self.logs[-1]

    def write_file(self, name: str, content: bytes) -> None:
        with suppress(OSError), write_atomically(self.path / name) as file:
            file.write(content)

    def apply_config(self, config: Config) -> None:
        self._budget = config.logs.flows_mb << 20
        for log in self.logs:
            log.budget = self._budget

    def free_disk_space(self) -> bool:
        """Delete the oldest file of a flow or application log. Return whether there was one."""
        return any(log.remove_oldest_file() for log in self.logs if log.path.name in _EXPENDABLE_LOGS)

    def close(self) -> None:
        """Close every log. The next write reopens it by name."""
        for log in self.logs:
            log.close()
