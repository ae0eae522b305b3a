"""The sink for parquet/KIND.parquet: the frames of the Python API, converted from the run's other files."""

from collections.abc import Sequence
from typing import Any

from sensord.incidents.incident import Incident
from sensord.sinks.base import RegisteredSink, SinkContext
from sensord.sinks.output_directory import ResultsDirectory
from sensord.storage.atomic import DIRECTORY_MODE
lazy from sensord.sinks.frames import list_record_kinds, scan_channels, scan_hosts, scan_records


class ParquetSink(RegisteredSink):
    """It must follow the sinks whose files it reads."""

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        return context.writes_parquet

    def end_analysis(self, incidents: Sequence[Incident], summary: dict[str, Any]) -> None:
        directory = self.context.get_directory()
        assert isinstance(directory, ResultsDirectory)
        directory.flush_files()
        path = directory.write_path
        frames = {kind: scan_records(path, kind) for kind in list_record_kinds(path)}
        (path / "parquet").mkdir(DIRECTORY_MODE)
        for name, frame in (frames | {"channels": scan_channels(path), "hosts": scan_hosts(path)}).items():
            frame.sink_parquet(directory.open_log(f"parquet/{name}.parquet"))
