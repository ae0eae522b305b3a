"""The labelled inputs of the channel model, with a cache of what the sources emit for them."""

import lzma
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.splits import REFERENCE_DIRECTORY, read_reference_captures, read_reference_log_sets
from pcaps import scenarios
from pcaps.manifest import write_manifest
from pcaps.training import write_training_captures
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.stats import CaptureStats
from sensord.channels.openings import OPENING, copy_openings
from sensord.channels.table import RECORD_PATHS, ChannelInput
from sensord.channels.updates import LONG_CONNECTION
from sensord.config import Config
from sensord.engine.source import Source
from sensord.flows.records import CONNECTION, FLOW
from sensord.payload.signatures import Signatures
from sensord.sources.logs.conn_source import ConnLogSource
from sensord.sources.packets import PacketSource
from sensord.training.channels.examples import (
    INFECTION_LABELS,
    VIEWS,
    Examples,
    Labels,
    extract_channels,
    label_channels,
)
from sensord.training.channels.name_model import fit_name_weights
from sensord.training.data.manifests import read_entries

TRAINING_ONLY = -1  # in place of a fold
# Traffic with other labels, such as web shells and lateral movement, is neither an infection nor clearly free of one.
TRAINING_LABELS = ("benign", "brute_force", "port_scan", "host_sweep", *INFECTION_LABELS)
_GENERATED_SHARE = 0.6


class CorpusInput(NamedTuple):
    path: Path  # a capture, or a directory of Zeek's logs
    labels: Labels
    fold: int

    @property
    def is_logs(self) -> bool:
        return self.path.is_dir()


class CorpusExamples(NamedTuple):
    input: CorpusInput
    flow_count: int
    examples: Examples


def list_inputs(cache_directory: Path) -> list[CorpusInput]:
    captures = [
        CorpusInput(each.path, Labels(each.label, each.attackers, each.victims), each.fold)
        for each in read_reference_captures()
        if each.label in TRAINING_LABELS
    ]
    return [*captures, *_list_log_sets(), *_list_generated(cache_directory / "generated")]


def _list_log_sets() -> Iterator[CorpusInput]:
    for each in read_reference_log_sets():
        infections = (
            Labels(*attack, has_benign_background=bool(attack.victims))
            for attack in each.attacks
            if attack.label == "botnet_c2"
        )
        yield CorpusInput(each.path, next(infections, Labels("benign")), each.fold)


def _list_generated(directory: Path) -> Iterator[CorpusInput]:
    if not (directory / "manifest.tsv").exists():
        attacks = scenarios.ATTACK_SCENARIOS[:]
        scenarios.ATTACK_SCENARIOS[:] = [each for each in attacks if each.family in INFECTION_LABELS]
        try:
            write_manifest(directory, list(write_training_captures(directory, 1, _GENERATED_SHARE)))
        finally:
            scenarios.ATTACK_SCENARIOS[:] = attacks
    for entry in read_entries(directory / "manifest.tsv"):
        if "in_names" not in entry.path.name:  # exfiltration in DNS names is the flow model's
            labels = Labels(entry.label, entry.attackers, entry.victims, is_generated=True, has_benign_background=True)
            yield CorpusInput(entry.path, labels, TRAINING_ONLY)


def open_source(path: Path) -> Source:
    if path.is_dir():
        return ConnLogSource(sorted(path.rglob("*.log*")), Config(), CaptureStats(), Counter())
    return PacketSource.from_captures(path, Config())


def get_cache_path(path: Path, cache_directory: Path) -> Path:
    return cache_directory / f"{path.parent.name}-{path.name}.npz"


def read_batches(path: Path, cache_directory: Path) -> list[ChannelInput]:
    """Return the channel table's input for `path`, from the cache if it is there."""
    cache_path = get_cache_path(path, cache_directory)
    if not cache_path.exists():
        arrays = {}
        for index, batch in enumerate(open_source(path).read_batches()):
            flows = batch.flows.records
            durations = flows["connection"]["last"] - flows["connection"]["start"]
            is_used = (flows["record_flags"] & CONNECTION != 0) | (durations >= LONG_CONNECTION)
            arrays |= {f"{index}.flows": flows[is_used], f"{index}.services": batch.services[is_used]}
            arrays[f"{index}.openings"] = copy_openings(batch.flows, batch.segment_services)
            if path.is_dir():
                arrays[f"{index}.log_time"] = np.array([batch.flows.network_time])
            for name, records in batch.application_records.items():
                if name in RECORD_PATHS:
                    arrays |= {f"{index}.{name}": records.rows, f"{index}.{name}.text": records.text}
        np.savez(cache_path, **{key: array.view(np.uint8) for key, array in arrays.items()})
    return _load_batches(cache_path)


def _load_batches(cache_path: Path) -> list[ChannelInput]:
    batches = []
    with np.load(cache_path) as arrays:
        while f"{(index := len(batches))}.flows" in arrays:
            records = {
                name: RecordBatch(
                    RECORD_TYPES[name], arrays[f"{index}.{name}"].view(RECORD_TYPES[name].dtype), arrays[text_key]
                )
                for name in RECORD_PATHS
                if (text_key := f"{index}.{name}.text") in arrays
            }
            flows, services = arrays[f"{index}.flows"].view(FLOW), arrays[f"{index}.services"].view(np.int16)
            log_time = int(arrays[key].view(np.int64)[0]) if (key := f"{index}.log_time") in arrays else None
            openings = arrays[f"{index}.openings"].view(OPENING)
            batches.append(ChannelInput(flows, services, records, openings, log_time))
    return batches


def load_name_weights(cache_directory: Path) -> np.ndarray:
    path = cache_directory / "name_weights.npy"
    if not path.exists():
        lists = (REFERENCE_DIRECTORY / "datasets" / "dga" / f"test_{name}.csv.xz" for name in ("dga", "non_dga"))
        np.save(path, fit_name_weights(*(lzma.decompress(each.read_bytes()).decode().split() for each in lists)))
    return np.load(path)


def extract_corpus(cache_directory: Path) -> list[CorpusExamples]:
    """Return the examples of every input in each view. Delete `cache_directory` after a change to the sources."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    name_weights, service_names = load_name_weights(cache_directory), [each.name for each in Signatures([]).services]
    corpus = []
    for each in list_inputs(cache_directory):
        batches = read_batches(each.path, cache_directory)
        flow_count = sum(np.count_nonzero(batch.flows["record_flags"] & CONNECTION) for batch in batches)
        for view in ("packets", "conn") if each.is_logs else VIEWS:  # logs need no mask to be logs
            channels = extract_channels(batches, view, service_names, name_weights)
            corpus.append(CorpusExamples(each, int(flow_count), label_channels(channels, each.labels, view)))
    return corpus
