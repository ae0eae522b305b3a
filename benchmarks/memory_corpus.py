"""The reference captures as scored channels, with the names of their malware."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.channel_corpus import read_batches
from benchmarks.held_out import use_held_out_models
from benchmarks.splits import ReferenceCapture, read_reference_captures
from sensord.detect.channel_model import ChannelModel
from sensord.detect.host_evidence import SUPPORT_RANGE
from sensord.detect.prototypes.embedding import select_leaders
from sensord.payload.signatures import Signatures
from sensord.training.channels.examples import INFECTION_LABELS, extract_channels
from sensord.training.prototypes.metric import Sample, measure_rarities
from sensord.training.prototypes.selection import DUPLICATE_TAU, MAX_ATTACK_PATTERNS, ScoredChannels, filter_hosts

# As the publishers name the files. Caldera's four agents are different programs, so they are no family.
_FAMILY = re.compile(
    "adwind|agenttesla|asprox|asyncrat|cerber|cobalt_strike|cryptowall|dridex|emotet|empire|formbook|globeimposter|"
    "glupteba|hancitor|jaff|kovter|locky|loki_bot|meterpreter|monero|nymaim|quasar|remcos|smokeloader|stowaway|strrat|"
    "teslacrypt|trickbot|ursnif|vawtrak|zemot"
)
_MAX_BENIGN_PER_CAPTURE = 200


class ScoredCapture(NamedTuple):
    capture: ReferenceCapture
    family: str  # empty if it is benign, or its file names no malware
    scored: ScoredChannels  # in an infection, only those of the listed hosts


def read_scored_captures(
    cache_directory: Path, model: ChannelModel, held_out_directory: Path | None = None
) -> list[ScoredCapture]:
    """With `held_out_directory`, the trees of each capture's fold score it, relative to the threshold of `model`."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    service_names, captures = [each.name for each in Signatures([]).services], []
    for capture in read_reference_captures():
        if capture.label in ("benign", *INFECTION_LABELS):
            batches = read_batches(capture.path, cache_directory)
            channels = extract_channels(batches, "packets", service_names, model.name_weights)
            with use_held_out_models(held_out_directory, capture.fold):
                fold_model = ChannelModel.load()
            scored = filter_hosts(ScoredChannels.from_chunks(fold_model, [channels]), capture.attackers, ())
            scored = replace(scored, margins=scored.margins + model.threshold - fold_model.threshold)
            match = capture.label != "benign" and _FAMILY.search(capture.path.name.lower())
            captures.append(ScoredCapture(capture, match[0] if match else "", scored))
    return captures


def build_samples(captures: Sequence[ScoredCapture], model: ChannelModel) -> tuple[list[Sample], list[Sample]]:
    """Return the distinct suspicious channels of each infection, and the distinct channels of each benign capture."""
    malicious, benign = list[Sample](), list[Sample]()
    for capture, family, scored in captures:
        is_benign = capture.label == "benign"
        if len(scored := scored if is_benign else scored[scored.margins >= model.threshold - SUPPORT_RANGE]):
            (benign if is_benign else malicious).append(Sample(family, capture.group, scored.to_descriptors()))
    embedding = measure_rarities([*malicious, *benign])

    def remove_duplicates(sample: Sample, max_count: int) -> Sample:
        rows = select_leaders(embedding.embed_channels(sample.descriptors), DUPLICATE_TAU, max_count)
        return sample._replace(descriptors=sample.descriptors[rows])

    return (
        [remove_duplicates(each, MAX_ATTACK_PATTERNS) for each in malicious],
        [remove_duplicates(each, _MAX_BENIGN_PER_CAPTURE) for each in benign],
    )
