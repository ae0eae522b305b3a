"""Convert captures to flow tables, without detection."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy import polars

from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput, Source
from sensord.capture.records import Packets
from sensord.capture.stats import CaptureStats
from sensord.config import Config
from sensord.errors import SensordError
from sensord.flows.meter import Meter
from sensord.flows.records import CIC_FLOW, CONNECTION, Flows
from sensord.sinks.cic_rows import CsvWriter, Rows, build_rows
from sensord.sinks.owners import FLOWS
from sensord.storage.ownership import write_output
from sensord.util.threads import prefetch_in_thread
lazy from sensord.flows.summaries import summarise_connections
lazy from sensord.formats.eve.flows import EveFlowWriter
lazy from sensord.formats.zeek.conn_log import ConnLog
lazy from sensord.payload.services import ServiceIdentifier
lazy from sensord.payload.signatures import Signatures
lazy from sensord.sinks.arrow import ArrowBatchBuilder, write_parquet

_BLOCK_BYTES = 2 << 20  # with so few stages, small batches cost no time and save memory
_QUEUED_BLOCKS = 4
FORMATS = {".csv": "csv", ".parquet": "parquet", ".log": "zeek", ".json": "eve", ".jsonl": "eve"}


@dataclass
class FlowCounts(CaptureStats):
    flows: int = 0
    evicted: dict[str, int] = field(default_factory=dict)  # flows finished early because the table was full


@dataclass
class FlowReader:
    """The flows of captures. Iterate for Polars data frames with CICFlowMeter's columns, or `write` a file.

    `counts` accounts for every packet once the flows have been read.
    """

    source: Source
    bpf_filter: str = ""
    columns: str = "corrected"
    config: Config = field(default_factory=Config)
    on_progress: Callable[[int, int], None] = lambda done, total: None
    counts: FlowCounts = field(default_factory=FlowCounts, init=False)

    def __iter__(self) -> Iterator[polars.DataFrame]:
        batches = ArrowBatchBuilder(self.columns).build_batches(self._extract_rows(self._open_packets()))
        return map(polars.DataFrame, prefetch_in_thread(batches))

    def write(self, path: str | os.PathLike[str]) -> FlowCounts:
        """Write the flows to `path`, in the format that its suffix selects."""
        path = Path(path)
        if path.suffix.lower() not in FORMATS:
            raise SensordError(f"{path}: cannot tell the format; end the name in one of {', '.join(FORMATS)}")
        packets = self._open_packets()  # first, or the temporary file in an input directory would be read too
        # An earlier output inside an input directory is not a capture, so only the paths in `source` are compared.
        sources = self.source if isinstance(self.source, list | tuple) else [self.source]
        input_paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
        with write_output(path, FLOWS, input_paths) as file:
            return self._write_flows(packets, file, FORMATS[path.suffix.lower()])

    def write_to(self, file: BinaryIO, format_name: str) -> FlowCounts:
        if format_name not in FORMATS.values():
            raise SensordError(
                f"no format is called {format_name!r}; choose from {', '.join(dict.fromkeys(FORMATS.values()))}"
            )
        return self._write_flows(self._open_packets(), file, format_name)

    def _write_flows(self, packets: Iterator[Packets], file: BinaryIO, format_name: str) -> FlowCounts:
        if format_name == "parquet":
            builder = ArrowBatchBuilder(self.columns)
            # Whole row groups are queued, so that the meter continues while one is compressed.
            write_parquet(file, builder.schema, prefetch_in_thread(builder.build_batches(self._extract_rows(packets))))
        elif format_name == "csv":
            table = CsvWriter(file, self.columns)
            for rows in prefetch_in_thread(self._extract_rows(packets), 2):
                table.write(rows)
                file.flush()  # a reader at the end of a pipe gets each flow as it ends
        else:
            self._write_connections(packets, file, format_name)
        file.flush()
        return self.counts

    def _write_connections(self, packets: Iterator[Packets], file: BinaryIO, format_name: str) -> None:
        signatures = Signatures([*map(Path, self.config.signatures)])
        services = ServiceIdentifier(signatures, self.config.limits.flows)
        writer = (ConnLog if format_name == "zeek" else EveFlowWriter)(file, signatures.services)
        flow_batches = self._measure_flows(packets, CONNECTION)
        for flows, (flow_services, _) in prefetch_in_thread(
            (flows, services.identify_services(flows)) for flows in flow_batches
        ):
            writer.write(summarise_connections(flows.records, np.arange(len(flows.records)), flow_services))
        writer.close()

    def _open_packets(self) -> Iterator[Packets]:
        """Open `source`. An invalid path or filter raises here, before anything is written."""
        self.counts = FlowCounts()
        frames = CaptureInput(self.source, self.counts, _BLOCK_BYTES)
        self._input_bytes = frames.size
        return Decoder(self.counts, self.bpf_filter).decode_batches(frames)

    def _extract_rows(self, packets: Iterator[Packets]) -> Iterator[Rows]:
        return (build_rows(flows) for flows in self._measure_flows(packets, CIC_FLOW) if len(flows.records))

    def _measure_flows(self, packets: Iterator[Packets], record_flags: int) -> Iterator[Flows]:
        counts, meter = self.counts, Meter(record_flags, self.config.limits)
        for flows in meter.process_batches(prefetch_in_thread(packets, _QUEUED_BLOCKS)):
            counts.flows, counts.evicted = counts.flows + len(flows.records), {"flows": meter.evicted}
            self.on_progress(counts.bytes_read, self._input_bytes)
            yield flows
