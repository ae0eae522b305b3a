"""The margin of a channel: the two outputs of the forest, and protocol facts that say when each of them applies."""

import numpy as np

from sensord.channels.features import FEATURE_INDICES, view_feature_rows
from sensord.channels.rhythm import MIN_GAPS
from sensord.detect.channel_forest import ChannelForest
from sensord.jit import Array, Record, jit_helper, kernel

# The training data has too few reverse shells, stagers, stealers and remote-access sessions.
# These are lower bounds for their margins.
SHELL_MARGIN, WEAK_FACT_MARGIN = 4.0, 2.4
# An upper bound for the rhythm of a poller: below any threshold, but above ordinary traffic in a ranking.
POLLER_MARGIN = 0.0
# An upper bound for a channel that opens an incident only together with others.
SUPPORTING_MARGIN = 1.5
# Without the name of a web server, as in conn.log alone, any popular service that is polled looks like a beacon.
HIDDEN_NAME_PENALTY = 2.0
MIN_BEACON_CONTACTS, MIN_BEACON_SECONDS = 16, 300
MIN_RAPID_BEACON_CONTACTS = 64  # in less than MIN_BEACON_SECONDS
MIN_HIDDEN_CONTACTS, MIN_EXACT_HIDDEN_CONTACTS = 20, 64  # if the server's name is hidden: with jitter, and without
MAX_HIDDEN_PERIOD, MIN_HIDDEN_SIZE_SIMILARITY = 600, 0.75  # seconds; popular services are polled less often
BEACON_SLOPE = 0.1  # of the second output above WEAK_FACT_MARGIN: few real pollers are available to calibrate it
MAX_SCAN_SECONDS = 3600
MIN_JITTER, MIN_JITTER_SECONDS = 0.025, 0.7  # less is explained by latency
MIN_JITTER_STEADINESS = np.float32(0.45)  # of gaps that are uniform within ±50%
MIN_FORGED_CONTACTS, MIN_SESSION_HEARTBEATS, MIN_KEEP_ALIVE_REQUESTS = 8, 12, 24
MIN_FAILED_NAMES, MIN_FAILED_NAME_SHARE, MIN_GENERATED_NAME_SCORE = 3, 0.3, 7.5
MAX_STEALER_BYTES = 50_000  # per connection; a scanned page or a photograph is larger
MIN_ANONYMOUS_UPLOAD_BYTES, MIN_ANONYMOUS_UPLOAD_SHARE = 8 << 20, np.float32(0.9)
_MIN_PEERS = 16  # a host with this many unnamed servers may be a peer-to-peer client
_MIN_REGULARITY = np.float32(0.74)  # a deviation of 35%
# fmt: off
_CLIENT_FAULTS = (
    "post_without_referrer", "binary_request", "no_user_agent", "short_browser_agent", "browser_without_language",
    "no_accept", "address_as_host", "no_server_name", "self_signed", "name_mismatch", "expired",
)
# fmt: on
_MATCHES = np.dtype(
    [(f"is_{name}", "?") for name in ("forged", "probe", "beacon_candidate", "supporting", "excused", "shell")]
    + [("has_weak_fact", "?")]
)


def compute_margins(forest: ChannelForest, features: np.ndarray) -> np.ndarray:
    """Return the uncalibrated log-odds that each channel, a row of `features`, is malicious."""
    matches = _match_rules(features)
    if matches["is_forged"].any():
        features = features.copy()
        features[np.ix_(matches["is_forged"], [FEATURE_INDICES["popularity"], FEATURE_INDICES["client_count"]])] = 0, 1
        matches = _match_rules(features)
    general, beacon = forest.compute_margins(features)
    general = np.where(matches["is_probe"], np.minimum(general, POLLER_MARGIN), general)
    beacon = np.minimum(beacon, WEAK_FACT_MARGIN + BEACON_SLOPE * (beacon - WEAK_FACT_MARGIN))
    margins = np.where(matches["is_beacon_candidate"], np.maximum(general, beacon), general)
    margins = np.where(matches["is_supporting"], np.minimum(margins, SUPPORTING_MARGIN), margins)
    margins = np.where(matches["is_excused"], np.minimum(margins, POLLER_MARGIN), margins)
    margins = margins - HIDDEN_NAME_PENALTY * features[:, FEATURE_INDICES["is_name_hidden"]]
    margins = np.where(matches["has_weak_fact"], np.maximum(margins, WEAK_FACT_MARGIN), margins)
    return np.where(matches["is_shell"], np.maximum(margins, SHELL_MARGIN), margins)


def is_beacon_candidate(features: np.ndarray) -> np.ndarray:
    """Select the channels that rhythm alone can incriminate: repeated contacts with a rare, unlisted outside server."""
    return _match_rules(features)["is_beacon_candidate"]


def is_name_forged(features: np.ndarray) -> np.ndarray:
    """Select the channels of a false browser whose popular Host no DNS answer has ever confirmed."""
    return _match_rules(features)["is_forged"]


def list_evidence_kinds(features: np.ndarray) -> set[str]:
    """Return the independent kinds of evidence against one channel, whose `features` are float32 [feature_count]."""
    (row,) = view_feature_rows(features.clip(0)[None])
    payload_traits = "executable", "raw_executable", "shell_output", "mislabelled_response"
    kinds = {
        "rhythm": row["regularity"] >= _MIN_REGULARITY or row["heartbeats"] >= MIN_SESSION_HEARTBEATS,
        "client": sum(row[name] for name in _CLIENT_FAULTS) >= 2 or is_name_forged(features[None])[0],
        "payload": any(row[name] for name in payload_traits),
        "names": row["is_dynamic_dns"] or row["generated_names"] > 3,
        "sequence": row["after_download"] or row["after_address_lookup"],
    }
    return {kind for kind, is_present in kinds.items() if is_present}


def _match_rules(features: np.ndarray) -> np.ndarray:
    """Return _MATCHES for each row of `features`."""
    matches = np.empty(len(features), _MATCHES)
    _fill_matches(view_feature_rows(np.require(features, np.float32, ["C", "W"])), matches)
    return matches


@kernel
def _fill_matches(rows: Array, matches: Array) -> None:
    """Fill `matches` (_MATCHES [n]) for `rows` (FEATURE_ROW [n]). Each rule below tests one such row."""
    for index, row in enumerate(rows):
        match, has_no_context = matches[index], row.after_download <= 0 and row.is_dynamic_dns <= 0
        match.is_forged, match.is_probe = _is_name_forged(row), _is_inbound_probe(row)
        match.is_beacon_candidate, match.is_shell = _is_beacon_candidate(row), _is_remote_shell(row)
        match.is_supporting = has_no_context and _is_single_post(row)
        is_routine = has_no_context and (_is_routine_client(row) or _is_plain_fetch(row))
        match.is_excused = is_routine or _is_stray_lookup(row)
        match.has_weak_fact = _has_weak_fact(row)


@jit_helper(forceinline=True)
def _sum_known(values: Array) -> np.float32:
    """Return the sum of the tuple `values`, in which MISSING counts as 0."""
    total = np.float32(0)
    for value in values:
        total += max(value, np.float32(0))
    return total


@jit_helper
def _has_weak_fact(row: Record) -> bool:
    if row.is_client_private > 0 and row.is_internal == 0:
        if _is_plaintext_upload(row) or _is_anonymous_upload(row):
            return True
        if _is_anonymous_session(row) or _is_keep_alive_beacon(row):
            return True
    is_mining = row.mining_login > 0 and row.is_internal == 0
    return (row.is_client_private > 0 and _is_disguised_session(row)) or _is_hidden_beacon(row) or is_mining


@jit_helper
def _is_beacon_candidate(row: Record) -> bool:
    min_contacts = MIN_BEACON_CONTACTS if row.lifetime >= MIN_BEACON_SECONDS else MIN_RAPID_BEACON_CONTACTS
    is_scan = _is_inbound_probe(row) & (row.lifetime < MAX_SCAN_SECONDS)
    is_rare = (
        (row.popularity <= 0)
        & (row.is_internal <= 0)
        & (row.is_name_hidden <= 0)  # it may be popular
        & (row.client_count <= 3)
        & (row.is_udp <= 0)  # keep-alives of games, calls and tunnels
        & (row.unnamed_servers <= 64)  # a peer-to-peer client has more
        & (row.requests_per_connection <= 16)  # a crawler or a scanner has more
    )
    # A public address that only fails is a scanner. Payload without any reply means that one direction is not captured.
    is_dead = (row.failed > 0.5) & (row.is_client_private > 0)
    return (row.contacts >= min_contacts) & (not is_scan) & is_rare & (is_dead | (row.received_per_connection > 0))


@jit_helper
def _is_hidden_beacon(row: Record) -> bool:
    """Match frequent, equal exchanges of one host with an outside web server whose name the source does not show."""
    min_contacts = MIN_HIDDEN_CONTACTS if _has_jitter(row) else MIN_EXACT_HIDDEN_CONTACTS
    is_periodic = (row.steadiness >= MIN_JITTER_STEADINESS) & (row.median_gap <= MAX_HIDDEN_PERIOD)
    is_repeated = (row.contacts >= min_contacts) & (row.lifetime >= MIN_BEACON_SECONDS)
    is_equal = min(row.sent_similarity, row.received_similarity) >= MIN_HIDDEN_SIZE_SIMILARITY
    is_rare = (row.client_count == 1) & (_sum_known((row.popularity, row.is_internal, row.is_udp)) == 0)
    is_answered = (row.received_per_connection > 0) & (_sum_known((row.web_service, row.tls_service)) > 0.5)
    return (row.is_name_hidden > 0) & is_periodic & is_repeated & is_equal & is_rare & is_answered


@jit_helper
def _is_routine_client(row: Record) -> bool:
    """Match the channels whose client hides nothing and does what such a client is for.

    The clients are an HTTP library, a page's script, standard TLS, and SSH, mail or another known protocol. Jitter is
    routine only where the exchange is visible, since TLS may hide an implant and a referrer may be forged.
    """
    has_library_headers = _sum_known((row.no_accept, row.no_accept_encoding)) < 2
    has_no_payload = _sum_known((row.binary_request, row.executable, row.mislabelled_response)) == 0
    is_library = (row.no_user_agent == 0) & (row.browser_agent == 0) & has_library_headers & has_no_payload
    is_script = (row.referrer > 0.5) & (row.browser_without_language <= 0) & has_no_payload
    is_tls = (row.tls > 0) & (_sum_known((row.no_server_name, row.no_alpn, row.self_signed, row.name_mismatch)) == 0)
    is_service = _sum_known((row.ssh_service, row.mail_service, row.ftp_service, row.other_service)) > 0.5

    is_page = (row.http > 0) & (_sum_known((row.post, row.binary_response, row.archive_or_script)) == 0)
    is_poller = ((row.contacts > MIN_GAPS) | is_page) & (not _has_jitter(row))
    is_listed_tls = (row.tls > 0) & (row.popularity > 0)
    is_visible = (is_library & (row.binary_response == 0)) | is_service
    is_named_poller = is_visible & (row.contacts > MIN_GAPS) & (row.name_confirmed > 0)
    return ((is_library | is_script | is_tls | is_service) & (is_poller | is_listed_tls)) | is_named_poller


@jit_helper
def _is_plain_fetch(row: Record) -> bool:
    """Match GET requests without a payload: a short visit to a site, or an exactly periodic connectivity check."""
    is_plain = (row.http > 0) & (
        _sum_known((row.post, row.binary_response, row.archive_or_script, row.executable, row.address_as_host)) == 0
    )
    is_confirmed, is_short = row.name_confirmed > 0, row.contacts <= MIN_GAPS
    has_all_headers = (row.browser_without_language == 0) & (row.browser_agent > 0)
    has_all_headers &= _sum_known((row.no_accept, row.no_accept_encoding, row.short_browser_agent)) == 0
    is_visit = is_short & (has_all_headers | (is_confirmed & (row.popularity > 0)))
    is_check = (
        (not is_short) & is_confirmed & (not _has_jitter(row)) & (_sum_known((row.query, row.browser_agent)) == 0)
    )
    return is_plain & (is_visit | is_check)


@jit_helper
def _is_single_post(row: Record) -> bool:
    """Match one contact that posts text to a named web server on the standard port, like an app's telemetry."""
    has_payload = _sum_known((row.binary_request, row.mislabelled_response, row.executable, row.archive_or_script)) > 0
    is_standard = _sum_known((row.is_named, row.is_standard_port)) == 2
    return (row.contacts == 1) & (row.post > 0) & is_standard & (not has_payload)


@jit_helper
def _is_remote_shell(row: Record) -> bool:
    """Match a client that sends a shell's output, or that receives an executable and goes on talking.

    Without its start, a connection's client may be a Telnet server. The data connection of FTP sends nothing.
    """
    is_stager = (row.raw_executable > 0) & (row.sent_per_connection > 0) & (row.popularity < 2)
    return ((row.shell_output > 0) | is_stager) & (row.midstream < 1)


@jit_helper
def _has_jitter(row: Record) -> bool:
    """Match the channels whose period is randomized within a range, as an implant's is."""
    deviation = 1 / row.regularity - 1
    is_inexact = (deviation >= MIN_JITTER) & (deviation * row.median_gap >= MIN_JITTER_SECONDS)
    return is_inexact & (row.steadiness >= MIN_JITTER_STEADINESS)


@jit_helper
def _is_name_forged(row: Record) -> bool:
    is_false_browser = _sum_known((row.browser_without_language, row.short_browser_agent)) > 0.5
    is_unconfirmed = (row.dns_visible > 0.9) & (row.name_confirmed == 0)
    is_popular = (row.is_named > 0) & (row.popularity > 0)
    return is_false_browser & is_unconfirmed & is_popular & (row.contacts >= MIN_FORGED_CONTACTS)


@jit_helper
def _is_inbound_probe(row: Record) -> bool:
    """Match the public clients that ask a server, by address, for what it does not have."""
    return (row.is_client_private == 0) & (row.address_as_host > 0.5) & (row.error_status > 0.5)


@jit_helper
def _is_stray_lookup(row: Record) -> bool:
    """Match look-up channels of typos, or of the missing domains that a mail server or a resolver is asked for."""
    is_ordinary = row.name_score < MIN_GENERATED_NAME_SCORE
    is_minority = row.failed_name_share < MIN_FAILED_NAME_SHARE
    return (row.failed_names > 0) & ((row.failed_names < MIN_FAILED_NAMES) | (is_ordinary & is_minority))


@jit_helper
def _is_plaintext_upload(row: Record) -> bool:
    """Match unencrypted FTP uploads and small authenticated mails to an unlisted server that one host uses."""
    is_mail = (row.mail_login > 0) & (row.mail_sent > 0)
    is_upload = (row.ftp_upload > 0) | (is_mail & (row.sent_per_connection <= MAX_STEALER_BYTES))
    return is_upload & (row.popularity == 0) & (row.client_count == 1)


@jit_helper
def _is_anonymous_upload(row: Record) -> bool:
    """Match bulk uploads over TLS to an unlisted address that has no name, and that one host uses."""
    is_upload = (row.uploaded_bytes >= MIN_ANONYMOUS_UPLOAD_BYTES) & (row.sent_share >= MIN_ANONYMOUS_UPLOAD_SHARE)
    is_rare = (_sum_known((row.is_named, row.popularity, row.is_udp)) == 0) & (row.client_count == 1)
    return is_upload & is_rare & (row.no_server_name == 1) & (row.unnamed_servers < _MIN_PEERS)


@jit_helper
def _is_anonymous_session(row: Record) -> bool:
    """Match TLS on a non-standard port, without server name or certificate chain, with heartbeats or dynamic DNS."""
    is_anonymous = _sum_known((row.no_server_name, row.no_alpn, row.single_certificate)) == 3
    is_session = (row.heartbeats >= MIN_SESSION_HEARTBEATS) | (row.is_dynamic_dns > 0)
    is_rare = (row.popularity < 2) & (row.client_count <= 3) & (row.unnamed_servers < _MIN_PEERS)
    return is_anonymous & is_session & is_rare & (_sum_known((row.is_udp, row.is_standard_port)) == 0)


@jit_helper
def _is_disguised_session(row: Record) -> bool:
    """Match the false browsers that keep calling a bare address, inside or outside, and post opaque data to it."""
    is_false_browser = (row.browser_without_language > 0.5) & (row.no_accept > 0.5)
    is_opaque = (row.address_as_host > 0.5) & (row.binary_request > 0)
    is_persistent = _sum_known((row.contacts, row.heartbeats)) >= MIN_BEACON_CONTACTS
    is_rare = (row.popularity == 0) & (row.client_count <= 3)
    return is_false_browser & is_opaque & is_persistent & is_rare


@jit_helper
def _is_keep_alive_beacon(row: Record) -> bool:
    """Match the false browsers that send periodic requests to a rare server within one HTTP connection."""
    is_false_browser = _sum_known((row.browser_without_language, row.short_browser_agent)) > 0.5
    is_repeated = min(row.heartbeats, row.requests_per_connection) >= MIN_KEEP_ALIVE_REQUESTS
    is_rare = (row.popularity == 0) & (row.client_count <= 3)
    return is_false_browser & is_repeated & is_rare & (row.pause_regularity >= _MIN_REGULARITY)
