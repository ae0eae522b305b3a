"""Fitting of the channel forest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import lightgbm

from sensord.channels.features import FEATURE_INDICES, FEATURE_NAMES
from sensord.channels.records import LOOKUP_CHANNEL
from sensord.channels.rhythm import MISSING
from sensord.detect.channel_forest import ChannelForest
from sensord.detect.channel_rules import MIN_BEACON_CONTACTS, is_beacon_candidate
from sensord.detect.forest import Forest
from sensord.training.channels.examples import BENIGN, INFECTION_LABELS, MALICIOUS, Examples
from sensord.training.methods.boosting import to_forest

# Few real infections are available, so the direction of a feature is fixed wherever it is known.
# fmt: off
INCRIMINATING = (
    "post_without_referrer", "no_user_agent", "short_browser_agent", "address_as_host", "script_path", "executable",
    "disguised_executable", "archive_or_script", "binary_request", "binary_response", "no_accept", "no_accept_encoding",
    "browser_without_language", "http_1_0", "mislabelled_response", "no_server_name", "no_alpn", "single_certificate",
    "name_mismatch", "self_signed", "expired", "ftp_upload", "shell_output", "raw_executable",
    "unresolved", "contacts", "regularity", "steadiness",
    "pause_regularity", "sent_similarity", "uploaded_bytes", "is_dynamic_dns", "name_score", "after_download",
    "after_address_lookup", "generated_names", "failed_names", "failed_name_share", "received_similarity", "heartbeats",
    "text_payload", "length_prefix", "post", "mail_login", "mining_login",
)
EXCULPATING = (
    "popularity", "client_count", "port_count", "is_internal", "referrer", "other_service", "midstream", "is_udp",
    "is_name_hidden", "unnamed_servers", "is_standard_port", "ssh_service",
)
BEACON_FEATURES = (
    "contacts", "regularity", "steadiness", "sent_similarity", "received_similarity", "lifetime",
    "port_count", "midstream", "other_service", "ssh_service", "is_dynamic_dns", "referrer",
)
# fmt: on
UNUSED = ("headers", "hello", "dns_visible", "subject", "certificate")  # they describe the source or the era
PARAMETERS = {
    "objective": "binary",
    "num_iterations": 200,
    "learning_rate": 0.1,
    "num_leaves": 8,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.2,
    "lambda_l2": 8.0,
    "max_bin": 31,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}
BEACON_PARAMETERS = PARAMETERS | {"num_iterations": 100, "num_leaves": 6, "feature_fraction": 0.4, "lambda_l2": 10.0}
ENSEMBLE_SIZE = 4  # with so few infections, the margins near the threshold depend on the seed
VIEW_WEIGHTS = {"packets": 1.0, "logs": 0.4, "conn": 0.3}
GENERATED_WEIGHT, MALICIOUS_WEIGHT = 0.3, 3.0
PERSISTENT_CONTACTS, PERSISTENT_WEIGHT = 8, 2.0
UNLISTED_COPY_WEIGHT, DYNAMIC_COPY_WEIGHT, OTHER_REPEATED_WEIGHT = 0.3, 0.15, 0.1
INTERNAL_COPY_WEIGHT, POLLER_COPY_WEIGHT = 2.0, 0.15
_INTERNAL_POLLER = {
    "is_internal": 1,
    "is_named": 0,
    "popularity": 0,
    "client_count": 1,
    "address_count": 1,
    "name_score": MISSING,
    "has_subdomain": MISSING,
}
MAX_ROWS_PER_INPUT = 500  # of each target
GENERATED_ROWS = 8000


class Sample(NamedTuple):
    features: np.ndarray
    weights: np.ndarray
    targets: np.ndarray


def _sample_rows(examples: Examples, target: int) -> Sample:
    """Return weighted rows of `examples` with `target`. An input weighs less than its channel count."""
    channels, rows = examples.channels, np.flatnonzero(examples.targets == target)
    activity = (channels["contact_count"] + channels["pause_count"] // 2)[rows]
    _, channel_indices, state_counts = np.unique(channels["key"][rows], return_inverse=True, return_counts=True)
    weights = 1 / np.sqrt(state_counts[channel_indices])
    total = MALICIOUS_WEIGHT * len(state_counts) ** 0.25 if target == MALICIOUS else len(state_counts) ** 0.7
    total *= VIEW_WEIGHTS[examples.view] * (GENERATED_WEIGHT if examples.labels.is_generated else 1)
    weights *= total / max(weights.sum(), 1e-9)
    if target == MALICIOUS:
        is_persistent = (activity >= PERSISTENT_CONTACTS) | (channels["kind"][rows] == LOOKUP_CHANNEL)
        # The first contacts of a generated beacon show only the habits of the generator.
        weights *= np.where(is_persistent, PERSISTENT_WEIGHT, 0.1 if examples.labels.is_generated else 1)
    if len(rows) > MAX_ROWS_PER_INPUT:  # keep the rare channels with many contacts
        probabilities = np.minimum(MAX_ROWS_PER_INPUT * np.sqrt(activity) / np.sqrt(activity).sum(), 1)
        is_kept = np.random.default_rng(0).random(len(rows)) < probabilities
        rows, weights = rows[is_kept], (weights / probabilities)[is_kept]
    return Sample(examples.features[rows], weights, np.full(len(rows), target))


def _merge_samples(samples: Sequence[Sample]) -> Sample:
    return Sample(*(np.concatenate(arrays) for arrays in zip(*samples, strict=True)))


def _subsample_rows(sample: Sample, row_count: int) -> Sample:
    """Keep about `row_count` rows, in proportion to their weights, and at least half of the malicious ones."""
    probabilities = (row_count * sample.weights / sample.weights.sum()).clip(0.5 * (sample.targets == MALICIOUS), 1)
    is_kept = np.random.default_rng(0).random(len(probabilities)) < probabilities
    return Sample(sample.features[is_kept], sample.weights[is_kept] / probabilities[is_kept], sample.targets[is_kept])


def _copy_as_unlisted(sample: Sample, is_copied: np.ndarray, weight: float) -> Sample:
    """Return the rows `is_copied` that have a listed server as if it were unlisted, and used by one host."""
    is_copied = is_copied & (sample.features[:, FEATURE_INDICES["popularity"]] > 0)
    features = sample.features[is_copied]
    name_scores = np.random.default_rng(len(features)).normal(5, 2.5, len(features)).clip(0)
    name_scores[features[:, FEATURE_INDICES["is_named"]] == 0] = MISSING
    for name, value in ("popularity", 0), ("client_count", 1), ("name_score", name_scores):
        features[:, FEATURE_INDICES[name]] = value
    return Sample(features, weight * sample.weights[is_copied], sample.targets[is_copied])


def _copy_visits(sample: Sample) -> Sample:
    """Return the short benign channels to listed domains as if the domains were unlisted.

    Most domains of old captures have left the lists, and most infections are old. Without these copies, the forest
    would take any visit to a small site for an infection.
    """
    is_named, contacts = (sample.features[:, FEATURE_INDICES[name]] for name in ("is_named", "contacts"))
    return _copy_as_unlisted(sample, (is_named > 0) & (contacts < PERSISTENT_CONTACTS), UNLISTED_COPY_WEIGHT)


def _copy_pollers(sample: Sample) -> Sample:
    """Return the persistent benign channels to listed servers as if they were the agents of unlisted vendors."""
    activity = sample.features[:, [FEATURE_INDICES["contacts"], FEATURE_INDICES["heartbeats"]]].max(1)
    is_outside = sample.features[:, FEATURE_INDICES["is_internal"]] == 0
    return _copy_as_unlisted(sample, is_outside & (activity >= PERSISTENT_CONTACTS), POLLER_COPY_WEIGHT)


def _copy_as_internal(sample: Sample) -> Sample:
    """Return the persistent benign channels as if they were health checks of an inside address.

    A real network has many of these, and the reference captures have fewer of them than implants in a lab.
    """
    is_copied = sample.features[:, FEATURE_INDICES["contacts"]] >= PERSISTENT_CONTACTS
    features = sample.features[is_copied]
    for name, value in _INTERNAL_POLLER.items():
        features[:, FEATURE_INDICES[name]] = value
    for name in "address_as_host", "no_accept_encoding", "unresolved", "regularity", "steadiness", "sent_similarity":
        column = features[:, FEATURE_INDICES[name]]
        column[column != MISSING] = 1
    return Sample(features, INTERNAL_COPY_WEIGHT * sample.weights[is_copied], sample.targets[is_copied])


def _copy_as_dynamic(sample: Sample) -> Sample:
    """Return the malicious channels to unlisted domains as if they used dynamic DNS, which few families here do."""
    is_named, popularity = (sample.features[:, FEATURE_INDICES[name]] for name in ("is_named", "popularity"))
    is_copied = (is_named > 0) & (popularity == 0)
    features = sample.features[is_copied]
    features[:, FEATURE_INDICES["is_dynamic_dns"]] = 1
    return Sample(features, DYNAMIC_COPY_WEIGHT * sample.weights[is_copied], sample.targets[is_copied])


def _select_beacon_rows(sample: Sample) -> Sample:
    """Return the candidates, and at a low weight the repeated benign outside channels, of which few are candidates."""
    is_candidate = is_beacon_candidate(sample.features)
    is_repeated = sample.features[:, FEATURE_INDICES["contacts"]] >= MIN_BEACON_CONTACTS
    is_outside = sample.features[:, FEATURE_INDICES["is_internal"]] == 0
    is_selected = is_candidate | (is_repeated & is_outside & (sample.targets == BENIGN))
    weights = sample.weights * np.where(is_candidate, 1, OTHER_REPEATED_WEIGHT)
    return Sample(sample.features[is_selected], weights[is_selected], sample.targets[is_selected])


def fit_channel_forest(inputs: Sequence[Examples]) -> ChannelForest:
    real: list[Sample] = []
    generated: list[Sample] = []
    pollers = []
    for each in inputs:
        samples, benign = generated if each.labels.is_generated else real, _sample_rows(each, BENIGN)
        if each.labels.label in INFECTION_LABELS:
            malicious = _sample_rows(each, MALICIOUS)
            samples += [malicious, _copy_as_dynamic(malicious)]
        samples += [benign, _copy_as_internal(benign)]
        if not each.labels.is_generated:
            samples.append(_copy_visits(benign))
        pollers.append(_copy_pollers(benign))
    merged = _merge_samples([*real, _subsample_rows(_merge_samples(generated), GENERATED_ROWS)])
    general_names = [name for name in FEATURE_NAMES if name not in UNUSED]
    sample = _merge_samples([merged, *pollers])
    general, *others = (
        _fit_forest(sample, general_names, PARAMETERS | {"seed": seed}) for seed in range(ENSEMBLE_SIZE)
    )
    beacon = _fit_forest(_select_beacon_rows(merged), BEACON_FEATURES, BEACON_PARAMETERS)
    return ChannelForest(Forest.concatenate_outputs([general, beacon]), Forest.concatenate_outputs(others))


def _fit_forest(sample: Sample, names: Sequence[str], parameters: dict[str, Any]) -> Forest:
    columns = np.array([FEATURE_INDICES[name] for name in names])
    dataset = lightgbm.Dataset(sample.features[:, columns], sample.targets, weight=10 * sample.weights)
    incriminating = (*INCRIMINATING, "lifetime") if names is BEACON_FEATURES else INCRIMINATING
    directions = [(name in incriminating) - (name in EXCULPATING) for name in names]
    return to_forest(lightgbm.train(parameters | {"monotone_constraints": directions}, dataset), columns)
