"""Infections within modern benign traffic of the same host.

Most reference infections are old, and have no background. A model that had learned either would miss them here.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.channel_corpus import CorpusExamples, load_name_weights, read_batches
from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS
from sensord.channels.table import ChannelInput
from sensord.payload.signatures import Signatures
from sensord.training.channels.examples import extract_channels, label_channels

BACKGROUND_CAPTURES = 24


def select_background(corpus: Sequence[CorpusExamples]) -> list[CorpusExamples]:
    """Return the benign captures from 2020 or later in `corpus` that have the most channels to named servers."""
    year_2020 = np.datetime64("2020", "us").astype(np.int64)
    modern = [
        each
        for each in corpus
        if each.input.labels.label == "benign"
        and each.examples.view == "packets"
        and not (each.input.is_logs or each.input.labels.is_generated)
        and each.examples.channels["first_time"].max(initial=0) > year_2020
    ]
    return sorted(modern, key=lambda each: -np.count_nonzero(each.examples.channels["suffix_flags"]))[
        :BACKGROUND_CAPTURES
    ]


def _move_batch(batch: ChannelInput, client: np.ndarray, shift: int) -> ChannelInput:
    """Return a copy of `batch`, `shift` microseconds later, in which `client` (ADDRESS) starts every connection."""
    flows, records = batch.flows.copy(), {}
    flows["addresses"][np.arange(len(flows)), flows["connection"]["originator"]] = client
    for times in flows["network_time"], flows["connection"]["start"], flows["connection"]["last"]:
        times += shift
    for path, each in batch.records.items():
        rows = each.rows.copy()
        rows["orig_h"] = client
        for field in {"ts", "sequence", "not_valid_before", "not_valid_after"} & set(rows.dtype.names):
            rows[field] += shift * (rows[field] > 0)
        records[path] = RecordBatch(each.record_type, rows, each.text)
    return ChannelInput(flows, batch.services, records, batch.openings[:0])


def add_background(
    infections: Sequence[CorpusExamples], background: Sequence[CorpusExamples], cache_directory: Path
) -> list[CorpusExamples]:
    """Extract each of `infections` again, directly after `background` on its infected host.

    The channels of the background are then removed, so that they cannot count as a detection.
    """
    name_weights, service_names = load_name_weights(cache_directory), [each.name for each in Signatures([]).services]
    captures = [read_batches(each.input.path, cache_directory) for each in background]
    end_times = [int(each.examples.channels["update_time"].max()) for each in background]
    merged = []
    for infection in infections:
        channels, labels = infection.examples.channels, infection.input.labels
        if len(channels):
            client = np.array(to_halves(labels.attackers[0]), ADDRESS) if labels.attackers else channels["client"][0]
            start = int(channels["first_time"].min())
            batches = [
                _move_batch(batch, client, start - end_time)
                for capture, end_time in zip(captures, end_times, strict=True)
                for batch in capture
            ]
            batches += read_batches(infection.input.path, cache_directory)
            channels = extract_channels(batches, "packets", service_names, name_weights)
            channels = channels[channels["first_time"] >= start]
        merged.append(infection._replace(examples=label_channels(channels, labels, "packets")))
    return merged
