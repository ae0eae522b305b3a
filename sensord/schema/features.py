"""Every flow feature, in the groups and the order in which kernels compute them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from sensord.schema.cic_features import CIC
from sensord.schema.feature import Feature

_declare_flag = partial(Feature, is_flag=True, is_flow_type=True)
_declare_category_flag = partial(_declare_flag, is_categorical=True)
_declare_code = partial(Feature, is_categorical=True, is_evidence=False, in_conn_log=True)
_declare_transport = partial(_declare_category_flag, is_evidence=False, in_conn_log=True)
_declare_logged_flag = partial(_declare_category_flag, in_conn_log=True)

# Of the whole connection so far. The *initiator* is its originator or, if only one endpoint has sent, that one.
BEHAVIOUR = (
    _declare_transport("is_tcp", "", "the protocol is TCP"),
    _declare_transport("is_udp", "", "the protocol is UDP"),
    _declare_transport("is_icmp", "", "the protocol is ICMP or ICMPv6"),
    _declare_transport("is_arp", "", "the protocol is ARP", in_conn_log=False),
    _declare_code(
        "icmp_role", "", "1 for an ICMP or ARP request, 2 for a reply, 3 for an error, 4 for others", is_flow_type=True
    ),
    _declare_logged_flag("to_group", "", "it is sent to a multicast or the broadcast address, or is multicast DNS"),
    _declare_flag(
        "outbound",
        "",
        "the initiator's address is private and the responder's is not",
        in_detector=False,
        in_conn_log=True,
    ),
    _declare_logged_flag("to_service_port", "", "the responder's port is below 1024 or a known server's"),
    _declare_logged_flag("from_service_port", "", "the initiator's port is below 1024 or a known server's"),
    _declare_logged_flag("to_login_port", "", "the responder's port is that of a login, mail or database service"),
    _declare_code("opening", "", "First TCP flags: 1 SYN, 2 SYN-ACK, 3 ACK, 4 RST, 5 FIN with ACK, 6 anything else"),
    _declare_logged_flag("established", "", "a TCP handshake was seen to complete"),
    _declare_logged_flag("failed", "", "it was unanswered or reset, and the initiator never continued after a reply"),
    _declare_flag(
        "bare_header",
        "",
        "a failed TCP attempt has next to no options, as when a tool and no stack made it",
        is_monotonic=True,
    ),
    _declare_code("actor_ending", "", "0 while open, 1 after the initiator's FIN, 2 after its RST"),
    _declare_code("target_ending", "", "0 while open, 1 after the responder's FIN, 2 after its RST"),
    Feature("age", "s", "First to last packet of the connection", is_incidental=True, in_conn_log=True),
    Feature("packets_sent", "packets", "Packets from the initiator", is_incidental=True, in_conn_log=True),
    Feature("packets_received", "packets", "Packets from the responder", is_incidental=True, in_conn_log=True),
    Feature("bytes_sent", "bytes", "Payload from the initiator", is_incidental=True, in_conn_log=True),
    Feature("bytes_received", "bytes", "Payload from the responder", is_incidental=True, in_conn_log=True),
    Feature("messages_sent", "packets", "Packets with new payload from the initiator", is_incidental=True),
    Feature("messages_received", "packets", "Packets with new payload from the responder", is_incidental=True),
    Feature("size_sent", "bytes", "Mean payload of the initiator's messages", is_incidental=True),
    Feature("size_received", "bytes", "Mean payload of the responder's messages", is_incidental=True),
    Feature("sent_share", "share", "The initiator's part of all payload", in_conn_log=True),
    Feature(
        "send_rate", "packets/s", "Rate at which the initiator sends", "taken over 0.1 s at least", in_conn_log=True
    ),
    Feature("turns", "", "Changes of the side that sends payload", is_incidental=True),
    Feature("pauses", "", "Silences of over 0.5 s between messages"),
    Feature("pause_mean", "s", "Mean length of the silences between messages"),
    Feature(
        "pause_variation",
        "",
        "Unevenness of the silences between messages",
        "their deviation over their mean, or -1 with fewer than three",
    ),
)


class WindowScope(NamedTuple):
    """A window over the connections that share a key. Its *peers* are the distinct values of another field."""

    name: str
    key_label: str
    peer_label: str
    has_incidental_peers: bool = False
    has_logged_peers: bool = True  # conn.log has the field that identifies a peer
    has_detector_timing: bool = False  # the bundled model uses its gap, jitter, size change and refusal ratio


SCOPES = (
    WindowScope("src", "from the initiator", "Hosts", has_incidental_peers=True),
    WindowScope("dst", "to the responder", "Sources", has_incidental_peers=True),
    WindowScope("pair", "from the initiator to the responder", "Ports"),
    WindowScope("src_service", "from the initiator to this port on any host", "Hosts", has_detector_timing=True),
    WindowScope("dst_service", "to this port of the responder", "Sources"),
    WindowScope(
        "channel",
        "from the initiator to this port of the responder",
        "Changes of first message",
        has_logged_peers=False,
        has_detector_timing=True,
    ),
)


def _declare_window(scope: WindowScope) -> Iterator[Feature]:
    prefix, key, peers = scope.name, scope.key_label, scope.peer_label
    declare_count = partial(Feature, in_conn_log=True)
    declare_peers = partial(Feature, in_conn_log=scope.has_logged_peers)
    declare_timing = partial(Feature, is_incidental=True, in_conn_log=True, in_detector=scope.has_detector_timing)
    yield declare_count(f"{prefix}_burst", "", f"Connections {key} in about 2 s", is_monotonic=True)
    yield declare_count(f"{prefix}_flows", "", f"Connections {key} in about 10 min", is_incidental=True)
    yield declare_peers(
        f"{prefix}_peers", "", f"{peers} among connections {key}", is_incidental=scope.has_incidental_peers
    )
    yield declare_peers(
        f"{prefix}_peer_share", "share", f"{peers} per connection {key}", is_incidental=True, is_evidence=False
    )
    yield declare_count(f"{prefix}_failed", "share", f"Unanswered or reset connections {key}")
    yield declare_peers(
        f"{prefix}_failed_peers", "", f"{peers} among unanswered or reset connections {key}", is_monotonic=True
    )
    yield Feature(
        f"{prefix}_refused",
        "share",
        f"Connections {key} answered with an error",
        is_monotonic=True,
        in_detector=scope.has_detector_timing,
    )
    yield declare_timing(f"{prefix}_gap", "s", f"Time between connections {key}")
    yield declare_timing(f"{prefix}_jitter", "share", f"Unevenness of the time between connections {key}")
    yield declare_timing(f"{prefix}_size_change", "share", f"Change in size between connections {key}")


WINDOWS = tuple(feature for scope in SCOPES for feature in _declare_window(scope))
CONTEXT = (
    *WINDOWS,
    Feature(
        "src_service_neighbours",
        "",
        "Hosts that the initiator tried on this port right after one of the same subnet",
        is_monotonic=True,
        in_conn_log=True,
    ),
    Feature(
        "dst_same_port",
        "share",
        "The responder's sources that sent from the same port as the one before",
        in_conn_log=True,
    ),
    Feature(
        "zone_flows", "", "DNS connections from the initiator about this domain in about 10 min", is_incidental=True
    ),
    Feature(
        "zone_names",
        "",
        "Different names that the initiator asked for under this domain in about 10 min",
        is_monotonic=True,
    ),
)

KEYWORD_FAMILIES = ("web_attack", "lateral_movement")
FLAGGED_SERVICES = ("dns", "http", "ssl", "ssh")  # each has a feature `is_<service>`

# Of each direction's first payload segments. *Requests* come from the originator; an inapplicable feature is -1.
PAYLOAD = (
    _declare_category_flag("is_known", "", "a signature names the protocol"),
    _declare_category_flag("is_encrypted", "", "the protocol is an encrypted one, or the payload looks random"),
    *(_declare_logged_flag(f"is_{service}", "", f"the protocol is {service}") for service in FLAGGED_SERVICES),
    Feature("request_size", "bytes", "Size of the first request", in_detector=False),
    Feature("reply_size", "bytes", "Size of the first reply", in_detector=False),
    Feature("request_changes", "share", "Requests whose content differs from the one before"),
    Feature("request_resizes", "share", "Requests whose size differs from the one before"),
    Feature("error_replies", "", "Replies that refuse a name, a path or a log-in", is_monotonic=True),
    Feature("reply_repeats", "", "Replies of the same size as the one before, each to a request of its own"),
    Feature("echo_mismatches", "", "Echo replies that differ from their request", is_monotonic=True),
    Feature("line_length", "bytes", "Longest first line of an HTTP request"),
    Feature(
        "line_symbols",
        "",
        "Most quotes, brackets and spaces in an HTTP request's first line, once unescaped",
        is_monotonic=True,
    ),
    _declare_category_flag("head_unfinished", "", "the first HTTP request's header has not ended", is_monotonic=True),
    Feature("header_lines", "", "Header lines in the first HTTP request"),
    _declare_flag(
        "false_browser",
        "",
        "an HTTP request claims to be a browser's, but states no language as theirs do",
        is_monotonic=True,
    ),
    _declare_flag("has_referer", "", "an HTTP request says which page led to it"),
    _declare_flag("by_address", "", "an HTTP request or a TLS hello asks for the server by address, not by name"),
    Feature("passwords", "", "Requests with a password in the clear"),
    Feature("name_length", "characters", "Mean length of the DNS names asked for", is_monotonic=True),
    Feature("label_length", "characters", "Mean length of a DNS name's longest label", is_monotonic=True),
    Feature("name_labels", "", "Mean number of labels in a DNS name"),
    Feature("name_digits", "share", "Digits in a DNS name's longest label"),
    Feature("name_vowels", "share", "Vowels in a DNS name's longest label"),
    Feature("name_switches", "share", "Switches between digits and upper and lower case in a DNS name's longest label"),
    Feature(
        "name_consonants", "characters", "Longest run without a vowel in a DNS name's longest label", is_monotonic=True
    ),
    Feature("name_position", "", "Labels after a DNS name's longest"),
    Feature("rare_queries", "share", "DNS queries for TXT, NULL, CNAME, MX, ANY or private records", is_monotonic=True),
    Feature("raw_queries", "share", "DNS queries for NULL, KEY or private records", is_monotonic=True),
    Feature("zone_changes", "share", "DNS queries about another domain than the one before"),
    Feature("truncated_names", "share", "DNS queries that the capture truncates within the name", is_evidence=False),
    *(  # only models of release 0.1.0 contain keywords
        Feature(f"keywords_{family}", "", f"Keywords typical of {family.replace('_', ' ')}", in_detector=False)
        for family in KEYWORD_FAMILIES
    ),
)

# Conformance of a connection's messages to the learned profile of its protocol; all are 0 without a profile.
PROFILE = (
    _declare_flag("has_profile", "", "its protocol is one that was learned", in_detector=False),
    Feature(
        "profile_keywords", "", "The profile's keywords in a message, on average", is_monotonic=True, in_detector=False
    ),
    Feature(
        "profile_likelihood",
        "bits",
        "Log-likelihood of each side's first message under the profile, for a byte",
        in_detector=False,
    ),
    Feature("profile_breaks", "", "Messages that broke the profile since the last look", in_detector=False),
)

ALL = {feature.name: feature for feature in (*CIC, *BEHAVIOUR, *CONTEXT, *PAYLOAD, *PROFILE)}
