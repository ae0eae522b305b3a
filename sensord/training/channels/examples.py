"""Labelled channels from labelled traffic, extracted by the table that detection uses."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.schema import MISSING
from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS
from sensord.channels import names
from sensord.channels.features import FEATURE_INDICES, compute_channel_features
from sensord.channels.records import CHANNEL, LOOKUP_CHANNEL
from sensord.channels.table import ChannelInput, ChannelTable

type View = Literal["packets", "logs", "conn"]  # all fields, those of Zeek's default logs, or conn.log alone

VIEWS: tuple[View, ...] = "packets", "logs", "conn"
INFECTION_LABELS = "botnet_c2", "exfiltration"
UNLABELLED, BENIGN, MALICIOUS = -1, 0, 1
_PACKET_ONLY_FIELDS = "pauses", "pause_sum", "pause_squares", "turns"
_MIN_FAILED_NAMES = 6
_POPULAR_PERCENT = 92  # of the invented servers in generated benign traffic, which stand for real services


class Labels(NamedTuple):
    """What a manifest says about one capture or set of logs."""

    label: str
    attackers: tuple[str, ...] = ()
    victims: tuple[str, ...] = ()
    is_generated: bool = False
    has_benign_background: bool = False  # in an infection: whether the other channels are known to be benign


class Examples(NamedTuple):
    """Each state in which the channels of one input were scored, in order."""

    labels: Labels
    view: View
    channels: np.ndarray  # CHANNEL
    features: np.ndarray
    targets: np.ndarray  # MALICIOUS, BENIGN or UNLABELLED


def mask_batch(batch: ChannelInput, view: View) -> ChannelInput:
    """Return `batch` without the fields that `view` lacks."""
    if view == "packets":
        return batch
    flows, masked = batch.flows.copy(), {}
    for name in _PACKET_ONLY_FIELDS:
        flows["connection"][name] = 0
    for path, records in batch.records.items() if view == "logs" else ():
        masked[path] = RecordBatch(records.record_type, records.rows.copy(), records.text)
        for column in records.record_type.columns:
            if not column.is_logged:
                masked[path].rows[column.field] = MISSING
    return batch._replace(flows=flows, records=masked, openings=batch.openings[:0])


def extract_channels(
    batches: Iterable[ChannelInput], view: View, service_names: Sequence[str], name_weights: np.ndarray
) -> np.ndarray:
    table = ChannelTable(service_names, name_weights)
    chunks = [chunk.copy() for batch in batches for chunk in table.add_batch(mask_batch(batch, view))]
    return np.concatenate([np.empty(0, CHANNEL), *chunks, *table.flush_channels()])


def match_addresses(addresses: np.ndarray, listed: Sequence[str]) -> np.ndarray:
    return np.isin(addresses, np.array([*map(to_halves, listed)], ADDRESS))


def _is_selected(channels: np.ndarray, percent: int) -> np.ndarray:
    """Select a pseudorandom `percent` of the servers of `channels`."""
    return (channels["server_key"] >> 16) % 100 < percent


def label_channels(channels: np.ndarray, labels: Labels, view: View) -> Examples:
    """Label `channels`. Where no server is listed, the infected host's unpopular outside servers are the suspects."""
    is_attacker = match_addresses(channels["client"], labels.attackers) | (not labels.attackers)
    is_infection, is_lookup = labels.label in INFECTION_LABELS, channels["kind"] == LOOKUP_CHANNEL
    is_listed = match_addresses(channels["server"], labels.victims) & is_attacker & is_infection
    if labels.is_generated:
        is_popular = _is_selected(channels, _POPULAR_PERCENT) & ~is_listed & ~is_lookup
        channels["domain_flags"][is_popular & ~channels["is_server_private"]] |= names.IN_TOP_LIST
    features = compute_channel_features(channels)
    targets = np.full(len(channels), BENIGN if labels.has_benign_background or not is_infection else UNLABELLED)
    if is_infection:
        column = {name: features[:, index] for name, index in FEATURE_INDICES.items()}
        # A page that a browser loads is rarely the malware's, even on an infected host.
        is_browsing = (column["referrer"] > 0) & (column["executable"] <= 0) & (column["binary_response"] <= 0)
        is_suspect = is_attacker & (column["popularity"] < 2) & ~is_browsing
        is_outside_suspect = is_suspect & (column["is_internal"] == 0) & ~is_lookup
        if labels.victims:
            is_malicious = is_listed & (~is_browsing | labels.is_generated)
        else:  # without names, a suspect may be any service that the host uses
            is_malicious = (is_outside_suspect if is_outside_suspect.any() else is_suspect) & (view != "conn")
        targets[is_malicious] = MALICIOUS
        if labels.is_generated:  # nothing tells a generated beacon within the site from a health check
            targets[is_malicious & (column["is_internal"] > 0)] = UNLABELLED
        is_own_lookup = is_lookup & is_attacker
        targets[is_own_lookup] = np.where(column["failed_names"] >= _MIN_FAILED_NAMES, MALICIOUS, UNLABELLED)[
            is_own_lookup
        ]
    return Examples(labels, view, channels, features, targets)
