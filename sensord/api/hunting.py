"""The hunting views of a results directory, of the daemon's state, or of captures and logs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
lazy import numpy as np

from sensord.errors import SensordError
from sensord.hunting.views import FORMAT, HUNT_FILE, Views
lazy from sensord.api.analysis import analyze
lazy from sensord.api.inspection import read_incidents
lazy from sensord.capture.inputs import Source
lazy from sensord.channels.table import join_channel_fields
lazy from sensord.config import Config
lazy from sensord.detect.channel_model import ChannelModel
lazy from sensord.detect.channels import ChannelDetector, score_channels
lazy from sensord.hunting.channels import ScoredChannels
lazy from sensord.hunting.records import RecordSummary
lazy from sensord.hunting.summary import build_views
lazy from sensord.incidents.incident import Incident
lazy from sensord.sinks.hunting import ViewCollector
lazy from sensord.storage import tensor_file

_DETECTOR_FILES = "detectors.safetensors", "log-detectors.safetensors"  # of packets, and of followed logs


def hunt(
    source: Source,
    *,
    config: Config | None = None,
    bpf_filter: str = "",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Views:
    """Rank the channels of `source`: what `analyze` takes, its results directory, or the daemon's directory."""
    paths = source if isinstance(source, list | tuple) else [source]
    if len(paths) == 1 and isinstance(paths[0], str | os.PathLike) and (directory := Path(paths[0])).is_dir():
        if views := _read_stored_views(directory):
            if bpf_filter:
                raise SensordError(f"--filter selects packets, but {directory} holds only results")
            return views
        if (directory / "incidents.jsonl").exists() and (directory / "conn.log").exists():
            source = [directory / "conn.log"]  # results without hunt.json have no other log of traffic
    collector = ViewCollector()
    analyze(source, config=config, bpf_filter=bpf_filter, on_progress=on_progress, sinks=[collector])
    return collector.get_views()


def list_shared_indicators(directory: Path, incidents: Sequence[Incident]) -> list[str]:
    views = _read_stored_views(directory, incidents)
    return views.shared_indicators if views else []


def _read_stored_views(directory: Path, incidents: Sequence[Incident] | None = None) -> Views | None:
    if (path := directory / HUNT_FILE).is_file():
        try:
            if (version := msgspec.json.decode(content := path.read_bytes(), type=_Header).format) > FORMAT:
                raise SensordError(f"{path} has format {version}, from a newer release; upgrade sensord")
            return msgspec.json.decode(content, type=Views)
        except (ValueError, RecursionError) as error:
            raise SensordError(f"{path} is damaged ({error}); analyse the captures again") from None
    candidates = (parent / name for parent in (directory, directory / "state") for name in _DETECTOR_FILES)
    if not (state_paths := [path for path in candidates if path.is_file()]):
        return None
    if incidents is None:
        parents = directory, directory.absolute().parent
        incidents = next((read_incidents(each) for each in parents if (each / "incidents.jsonl").is_file()), [])
    model, tables = ChannelModel.load(), [*map(_read_channel_table, state_paths)]
    table = np.concatenate([each.view(np.uint8) for each in tables]).view(tables[0].dtype)
    views = build_views(ScoredChannels(model, table, score_channels(model, table)), RecordSummary(), incidents)
    views.warnings.append(
        "the daemon's state has only channels; for zones, fingerprints and executables, pass its application logs"
    )
    return views


class _Header(msgspec.Struct):
    format: int


def _read_channel_table(path: Path) -> np.ndarray:
    _, arrays = tensor_file.read_sections(path, ChannelDetector.name)[ChannelDetector.name]
    with tensor_file.translate_parse_errors(path):
        return join_channel_fields("channels", arrays)
