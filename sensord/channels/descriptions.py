"""Channels in words: a summary of the contacts, and a sentence for each group of features that can incriminate."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sensord.capture.addresses import to_address
from sensord.capture.records import SECOND, UDP
from sensord.channels import traits
from sensord.channels.features import FEATURE_INDICES
from sensord.channels.records import LOOKUP_CHANNEL, MAX_COUNTED_CONNECTIONS, RECENT_CONTACTS, RECENT_SIZES
from sensord.channels.rhythm import MISSING, compute_pause_statistics, compute_timing
from sensord.util.text import escape_unprintable

MAX_PERIODIC_DEVIATION = 0.35
MIN_HEARTBEATS = 8
MIN_UPLOAD_BYTES = 1 << 20


def decode_field(channel: np.void, field: str) -> str:
    """Return the text field `name` or `sample` of `channel` (CHANNEL), with unprintable characters escaped."""
    return escape_unprintable(channel[field][: channel[f"{field}_length"]].tobytes().decode(errors="ignore"))


def format_address(address: np.void) -> str:
    return str(to_address(*address.item()))


def format_duration(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def format_bytes(count: int) -> str:
    for unit, size in ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if count >= 10 * size:
            return f"{count / size:,.0f} {unit}"
    return f"{count:,} bytes"


def summarize_channel(channel: np.void) -> str:
    """Return whom the client of `channel` (CHANNEL) called, how often, and at what period if there is one."""
    count, contact_count = int(channel["connection_count"]), int(channel["contact_count"])
    duration = format_duration((channel["last_time"] - channel["first_time"]) / SECOND)
    if channel["kind"] == LOOKUP_CHANNEL:
        return (
            f"made {count:,} queries for non-existent domains in {duration}, such as {decode_field(channel, 'sample')}"
        )
    name, address = decode_field(channel, "name"), format_address(channel["server"])
    route = f"through the proxy {address}" if channel["traits"] & traits.PROXIED else address
    server = f"{name} ({route})" if name else address
    text = f"called {server} on {'udp' if channel['protocol'] == UDP else 'tcp'}/{channel['port']} "
    text += "once" if count == 1 else f"{count:,} times in {duration}"
    rows = np.array([channel])
    timing = compute_timing(rows)
    if 0 <= timing.deviation[0] <= MAX_PERIODIC_DEVIATION:
        bursts = f" in {contact_count:,} bursts" if count > 1.1 * contact_count else ""
        recently = (
            "lately " if contact_count > RECENT_CONTACTS and _has_changed_period(channel, timing.median_gap[0]) else ""
        )
        text += f",{bursts} {recently}every {format_duration(timing.median_gap[0])} ± {timing.deviation[0]:.0%}"
    mean_pause, pause_deviation = compute_pause_statistics(rows)
    if channel["pause_count"] >= MIN_HEARTBEATS * count and pause_deviation[0] <= 2 * MAX_PERIODIC_DEVIATION:
        text += f", with {channel['pause_count']:,} heartbeats every {format_duration(mean_pause[0])}"
        text += f" ± {pause_deviation[0]:.0%}"
    return text


def _has_changed_period(channel: np.void, recent_gap: float) -> bool:
    mean_gap = (channel["last_time"] - channel["first_time"]) / SECOND / (channel["contact_count"] - 1)
    return not 0.7 < mean_gap / recent_gap < 1.4


class Reason(NamedTuple):
    """A group of features. It moved the score if the score falls when they take their `ordinary` values."""

    ordinary: Mapping[str, float]
    describe: Callable[[np.void, np.ndarray], str]  # takes a channel and its features; "" if they are ordinary


def _describe_trait(name: str, sentence: str, *related: str) -> Reason:
    def describe(channel: np.void, _: np.ndarray) -> str:
        count = int(channel["trait_counts"][traits.TRAIT_NAMES.index(name)])
        total = min(int(channel["connection_count"]), MAX_COUNTED_CONNECTIONS)
        return "" if not count else sentence if count >= total else f"{sentence} ({count:,} of {total:,} connections)"

    return Reason(dict.fromkeys((name, *related), 0), describe)


def _describe_above(name: str, limit: float, ordinary: float, describe: Callable[[np.void, float], str]) -> Reason:
    index = FEATURE_INDICES[name]
    return Reason({name: ordinary}, lambda channel, row: describe(channel, row[index]) if row[index] > limit else "")


def _describe_popularity(channel: np.void, features: np.ndarray) -> str:
    if features[FEATURE_INDICES["popularity"]] or not channel["suffix_flags"]:
        return ""
    start = 0 if channel["domain_flags"] else channel["domain_offset"]
    return f"{decode_field(channel, 'name')[start:]} is in no list of popular domains"


def _describe_unconfirmed_name(channel: np.void, features: np.ndarray) -> str:
    is_unconfirmed = channel["traits"] & (traits.DNS_VISIBLE | traits.NAME_CONFIRMED) == traits.DNS_VISIBLE
    if not (is_unconfirmed and channel["suffix_flags"] and features[FEATURE_INDICES["popularity"]]):
        return ""
    return f"it names {decode_field(channel, 'name')}, but no DNS answer gave this address for that domain"


def _describe_generated_names(channel: np.void, _: float) -> str:
    return "" if channel["kind"] == LOOKUP_CHANNEL else "the host also queried generated domains"


def _describe_prevalence(channel: np.void, _: np.ndarray) -> str:
    return "no other host uses it" if channel["client_count"] == 1 and channel["kind"] != LOOKUP_CHANNEL else ""


def _describe_port(channel: np.void, features: np.ndarray) -> str:
    is_known = channel["traits"] & (traits.HTTP | traits.TLS) and channel["port"] not in (8080, 8443)
    if features[FEATURE_INDICES["is_standard_port"]] or not is_known:
        return ""
    return f"{'TLS' if channel['traits'] & traits.TLS else 'HTTP'} on the non-standard port {channel['port']}"


def _describe_upload(channel: np.void, _: float) -> str:
    sent, received = map(format_bytes, channel["payload_bytes"].tolist())
    return f"sent {sent} and received {received}"


def _describe_sizes(channel: np.void, share: float) -> str:
    count = min(int(channel["ended_count"]), RECENT_SIZES)
    size = int(np.median(channel["recent_bytes"][0, :count]))
    return f"{round(share * count)} of the last {count} connections sent about {format_bytes(size)}" if size else ""


REASONS = (
    _describe_trait("shell_output", "sent the prompt or banner of a command shell"),
    _describe_trait("raw_executable", "received an executable outside any known protocol"),
    _describe_trait("mining_login", "logged in to a cryptocurrency mining pool"),
    _describe_trait("executable", "downloaded an executable", "disguised_executable"),
    _describe_trait("disguised_executable", "the executable's URL has another file extension"),
    _describe_trait("mislabelled_response", "binary content was declared as text or an image"),
    _describe_trait("archive_or_script", "downloaded an archive, document or script"),
    _describe_trait("post_without_referrer", "POST without a referrer", "post"),
    _describe_trait("binary_request", "posted data of no known type"),
    _describe_trait("binary_response", "received data of no known type"),
    _describe_trait("no_user_agent", "no User-Agent header"),
    _describe_trait("short_browser_agent", "a browser's User-Agent, but shorter than any real one"),
    _describe_trait("browser_without_language", "a browser's User-Agent without Accept-Language"),
    _describe_trait("no_accept", "no Accept header"),
    _describe_trait("no_accept_encoding", "no Accept-Encoding header"),
    _describe_trait("http_1_0", "HTTP/1.0"),
    _describe_trait("address_as_host", "the Host header is an address or absent"),
    _describe_trait("script_path", "requested a server script directly"),
    _describe_trait("error_status", "answered with an HTTP error"),
    _describe_trait("no_server_name", "TLS without a server name"),
    _describe_trait("no_alpn", "TLS without ALPN, which every browser offers"),
    _describe_trait("self_signed", "self-signed certificate", "single_certificate"),
    _describe_trait("name_mismatch", "the certificate is for another name"),
    _describe_trait("expired", "expired certificate"),
    _describe_trait("ftp_upload", "uploaded a file by FTP"),
    _describe_trait("mail_sent", "sent mail without encryption", "mail_login"),
    _describe_trait("irc_service", "the protocol is IRC"),
    _describe_trait("unknown_service", "the protocol is unknown", "length_prefix", "text_payload"),
    _describe_trait("failed", "the server refused or did not answer"),
    _describe_trait("unresolved", "no DNS answer gave its address"),
    Reason({"popularity": 3, "name_score": MISSING}, _describe_popularity),
    Reason({"name_confirmed": 1}, _describe_unconfirmed_name),
    Reason({"client_count": 10}, _describe_prevalence),
    Reason({"is_standard_port": 1, "is_system_port": 1}, _describe_port),
    _describe_above("is_dynamic_dns", 0, 0, lambda *_: "the name is from a dynamic DNS service"),
    _describe_above("name_score", 9, 4, lambda *_: "the spelling is that of a generated domain"),
    _describe_above("failed_names", 3, 1, lambda _, count: f"at least {count:.0f} different domains, none popular"),
    _describe_above("uploaded_bytes", MIN_UPLOAD_BYTES, 0, _describe_upload),
    _describe_above("sent_similarity", 0.7, 0.2, _describe_sizes),
    _describe_above("generated_names", 3, 0, _describe_generated_names),
    _describe_above(
        "after_download",
        0,
        0,
        lambda channel, _: f"began within {format_duration(channel['download_age'])} of the download of an executable",
    ),
    _describe_above(
        "after_address_lookup", 0, 0, lambda *_: "the host looked up its public address at about that time"
    ),
)
