"""Find the flows and packets of an incident in a results directory."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import msgspec

from sensord.capture.records import Frames
from sensord.capture.times import from_datetime
from sensord.errors import SensordError, build_missing_extra_error
from sensord.incidents.incident import Incident
from sensord.incidents.selection import Selection
from sensord.sinks.captures import PcapngWriter, PcapWriter
from sensord.sinks.owners import INSPECT
from sensord.sinks.rotation import list_log_files
from sensord.storage.ownership import write_output
from sensord.util.text import escape_unprintable
lazy from sensord.api.logged_flows import read_logged_flows
lazy from sensord.capture.files import read_file
lazy from sensord.capture.stats import CaptureStats
lazy from sensord.incidents.matching import FrameMatcher


def inspect(
    folder: str | os.PathLike[str], incident_id: str, captures: str | os.PathLike[str] | None = None
) -> Inspection:
    """Load the incident whose id starts with `incident_id`, or the most severe one of the group with that name.

    `captures` is the new directory of its capture files.
    """
    incidents, key = read_incidents(Path(folder)), incident_id.strip().lower()
    members = sorted((each for each in incidents if key and each.group == key), key=Incident.get_sort_key)
    matches = members[:1] or [each for each in incidents if each.id.startswith(key)]
    if len(matches) != 1:
        problem = f"{len(matches)} incidents' ids start with" if matches else "no incident has the id"
        raise SensordError(f"{problem} {incident_id!r}; see {Path(folder, 'incidents.jsonl')}")
    files = [Path(captures, Path(name).name) if captures else Path(name) for name in matches[0].files]
    return Inspection(Path(folder), matches[0], files)


def read_incidents(directory: Path) -> list[Incident]:
    """Return the last revision of each incident in `directory`."""
    path, incidents = directory / "incidents.jsonl", dict[str, Incident]()
    try:
        for file in list_log_files(path):  # a daemon rotates them, and adds a line for each revision
            with file.open("rb") as lines:
                incidents |= {each.id: each for each in _decode_incidents(lines)}
        for each in incidents.values():
            _validate_incident(each)
    except FileNotFoundError, NotADirectoryError:
        raise SensordError(f"{directory} holds no incidents.jsonl; pass the directory that --out wrote") from None
    except (ValueError, RecursionError) as error:
        raise SensordError(f"{path} is damaged ({error}); analyse the captures again") from None
    return [*incidents.values()]


def _decode_incidents(lines: BinaryIO) -> Iterator[Incident]:
    """Decode `lines`, skipping an incomplete last line: the daemon is writing it, or was interrupted."""
    decode = msgspec.json.Decoder(Incident).decode
    return (decode(line) for line in lines if line.strip() and line.endswith((b"\n", b"}")))


def _validate_incident(incident: Incident) -> None:
    """Raise ValueError for values that fit their types but that the packet filter or a lesson cannot use."""
    for host in *filter(None, (incident.src, incident.dst)), *(h for each in incident.selections for h in each.hosts):
        ip_address(host)
    for host in *incident.src_hosts, *incident.dst_hosts:
        ip_address(host)
    for network in filter(None, (each.network for each in incident.selections)):
        ip_network(network)
    numbers = incident.dst_port, *(number for each in incident.selections for number in (each.protocol, each.port))
    if any(not 0 <= (number or 0) <= 0xFFFF for number in numbers) or "\0" in "".join(incident.files):
        raise ValueError("a port, protocol or file name is impossible")
    behaviour = incident.behaviour
    if behaviour and behaviour.mean.keys() != behaviour.spread.keys():
        raise ValueError("a feature lacks its mean or spread")
    if behaviour and not all(abs(behaviour.mean[name]) < 50 > spread >= 0 for name, spread in behaviour.spread.items()):
        raise ValueError("a feature is out of range")


class _Input(msgspec.Struct):
    path: str
    bytes: int = 0
    packets: int = 0


class _Summary(msgspec.Struct):
    inputs: list[_Input] = []


@dataclass(frozen=True)
class Inspection:
    directory: Path
    incident: Incident
    files: Sequence[Path]

    def flows(self, limit: int = 20) -> tuple[list[dict[str, str]], int]:
        """Return the first `limit` connections in conn.log that match the incident's filter, and their total count."""
        path = self.directory / "conn.log"
        return read_logged_flows(path, self.incident, limit) if path.exists() and path.stat().st_size else ([], 0)

    def read_frames(self) -> Iterator[Frames]:
        """Return the frames of `files` that match the incident's filter."""
        incident = self.incident
        if not self.files:
            raise SensordError("the incident names no capture file; use its filter on a capture of that time")
        first, last = from_datetime(incident.first_seen), from_datetime(incident.last_seen)
        return select_frames(self.files, incident.selections, first, last)

    def write_packets(self, path: str | os.PathLike[str], limit: int | None = None) -> int:
        """Write up to `limit` packets as pcap, or as pcapng if `path` has that suffix. Return the packet count."""
        inputs = (
            [*self.files, *(Path(each.path) for each in _read_inputs(self.directory))] if Path(path).exists() else []
        )
        return write_frames(self.read_frames(), Path(path), inputs, limit)

    def dissect(self, limit: int = 5) -> list[Any]:
        """Dissect the first `limit` packets with tshark, and return pyshark's packet objects."""
        try:
            from pyshark.tshark.output_parser.tshark_xml import packet_from_xml_packet
        except ImportError:
            raise build_missing_extra_error("dissecting", "wireshark") from None
        if not shutil.which("tshark"):
            raise SensordError("dissecting needs Wireshark's tshark; install it (on Debian, the package tshark)")
        with TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, "packets.pcapng")
            self.write_packets(path, limit)
            # pyshark's own capture kills tshark as it exits, and sometimes reports that as a crash.
            tshark = subprocess.run(["tshark", "-n", "-r", path, "-T", "pdml"], capture_output=True)
        if tshark.returncode:
            raise SensordError(f"tshark failed: {escape_unprintable(tshark.stderr.decode(errors='replace').strip())}")
        return [packet_from_xml_packet(xml) for xml in re.findall(rb"<packet>.*?</packet>", tshark.stdout, re.DOTALL)]


def _read_inputs(directory: Path) -> list[_Input]:
    summary = directory / "summary.json"
    try:
        return msgspec.json.decode(summary.read_bytes(), type=_Summary).inputs if summary.exists() else []
    except (ValueError, RecursionError) as error:
        raise SensordError(f"{summary} is damaged ({error}); write the packets to a new file") from None


def list_capture_paths(directory: Path) -> list[Path]:
    """Return the capture files of the analysis in `directory`. A log has no packets, and a pipe no size."""
    paths = [Path(each.path) for each in _read_inputs(directory) if each.packets and each.bytes]
    if not paths:
        raise SensordError(f"{directory} names no capture file, so there are no packets to extract")
    return paths


def select_frames(files: Sequence[Path], selections: Sequence[Selection], first: int, last: int) -> Iterator[Frames]:
    """Return the frames of `files` that match one of `selections`, from the time `first` to `last` (microseconds)."""
    for path in files:
        if not os.path.isfile(path):  # noqa: PTH113 (a name may be too long for pathlib)
            raise SensordError(f"the capture {path} is no file any more; pass its new directory with --captures")
    matcher = FrameMatcher(selections, first, last)
    return (matcher.select_frames(frames) for path in files for frames in read_file(path, CaptureStats()))


def write_frames(batches: Iterator[Frames], path: Path, input_paths: Sequence[Path], limit: int | None = None) -> int:
    """Write up to `limit` frames to `path`, which must not be one of `input_paths`. Return their count."""
    count = 0
    with (
        write_output(path, INSPECT, input_paths, accept_identical=True) as file,
        closing((PcapngWriter if path.suffix.lower() == ".pcapng" else PcapWriter)(file)) as capture,
    ):
        for frames in batches:
            frames = frames if limit is None else frames[: limit - count]
            capture.write(frames)
            count += len(frames)
            if count == limit:
                break
    return count
