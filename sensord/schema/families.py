"""Every attack family: its identifiers, its incident policy, and how training labels and models it."""

from functools import lru_cache
from zlib import crc32

import numpy as np

from sensord.schema.family import AlertPattern, Extent, Family, FeatureSubset

BENIGN, NOVEL = "benign", "novel"

_SCAN, _DENIAL = "Detection of a Network Scan", "Attempted Denial of Service"
_TROJAN, _ADMIN = "A Network Trojan was detected", "Attempted Administrator Privilege Gain"
_FLOOD_ONSET = {"dst_flows": 40, "packets_sent": 200}
_FLOOD_EXTENT = Extent(packet_count=100)
_TUNNEL_ONSET = {"zone_names": 4, "messages_sent": 4, "name_length": 50}
_TUNNEL_EXTENT = Extent(packet_count=6)
_ATTEMPT = "icmp_role opening failed established bare_header to_service_port from_service_port"
_STREAM = "packets_sent+ send_rate+ size_sent packets_received bytes_received"
_NAME = (
    "is_dns name_length+ label_length+ name_labels name_digits name_vowels name_switches name_consonants+ name_position"
    " rare_queries+ truncated_names+"
)

FAMILIES = {
    "port_scan": Family(
        title="Port scan",
        signature_id=1_900_001,
        severity=3,
        technique="T1046",
        tactic="TA0007",
        category=_SCAN,
        group="probe",
        score_threshold=10,
        min_extent=Extent(port_count=4),
        explanatory_features=("pair_peers", "pair_failed"),
        alert_pattern=AlertPattern(150, r"\bscan|port.?scan|nmap"),
        onset_thresholds={"pair_peers": 7},
        feature_subsets=(
            FeatureSubset(
                f"{_ATTEMPT} pair_peers+ pair_failed_peers+ pair_failed+ pair_peer_share bytes_sent bytes_received"
                " is_known"
            ),
        ),
    ),
    "host_sweep": Family(
        title="Host sweep",
        signature_id=1_900_002,
        severity=3,
        technique="T1018",
        tactic="TA0007",
        category=_SCAN,
        group="probe",
        score_threshold=8,
        min_extent=Extent(target_count=4),
        explanatory_features=("src_service_failed_peers", "src_service_neighbours"),
        alert_pattern=AlertPattern(140, r"sweep|address.?scan"),
        onset_thresholds={"src_service_peers": 7},
        feature_subsets=(
            FeatureSubset(
                f"{_ATTEMPT} src_service_peers src_service_failed+ src_service_failed_peers+ src_service_neighbours+"
                " src_service_burst to_login_port+ is_dns bytes_sent bytes_received- is_known"
            ),
        ),
    ),
    "syn_flood": Family(
        title="TCP flood",
        signature_id=1_900_003,
        severity=2,
        technique="T1499.001",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        score_threshold=250,
        min_extent=_FLOOD_EXTENT,
        explanatory_features=("dst_burst", "dst_failed"),
        alert_pattern=AlertPattern(70, r"(syn|tcp|ack).?flood"),
        # One host that sends to ever new ports is indistinguishable from a fast scan.
        label_filter=lambda column: (column("is_tcp") > 0) & (column("pair_peers") < 20),
        onset_thresholds=_FLOOD_ONSET,
        feature_subsets=(
            FeatureSubset(
                f"{_ATTEMPT} dst_burst+ dst_service_burst+ dst_service_flows dst_service_failed dst_failed_peers+"
                " packets_sent send_rate bytes_received- messages_received- syn_packets+ channel_burst+ is_known"
            ),
        ),
    ),
    "udp_flood": Family(
        title="UDP flood",
        signature_id=1_900_004,
        severity=2,
        technique="T1498.001",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        min_extent=_FLOOD_EXTENT,
        explanatory_features=("dst_burst", "send_rate", "dst_failed"),
        alert_pattern=AlertPattern(80, r"udp.?flood"),
        label_filter=lambda column: column("is_udp") > 0,
        onset_thresholds=_FLOOD_ONSET,
        feature_subsets=(
            FeatureSubset(
                f"{_STREAM} failed+ from_service_port to_service_port dst_burst+ dst_failed+ dst_failed_peers+"
                " request_changes request_resizes is_known is_dns"
            ),
        ),
    ),
    "icmp_flood": Family(
        title="ICMP flood",
        signature_id=1_900_005,
        severity=2,
        technique="T1498.001",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        min_extent=_FLOOD_EXTENT,
        explanatory_features=("send_rate", "dst_burst", "packets_sent"),
        alert_pattern=AlertPattern(90, r"(icmp|ping).?flood"),
        label_filter=lambda column: column("is_icmp") > 0,
        onset_thresholds=_FLOOD_ONSET,
        feature_subsets=(FeatureSubset(f"{_STREAM} icmp_role dst_burst+ dst_peers+"),),
    ),
    "amplification": Family(
        title="Reflected flood",
        signature_id=1_900_006,
        severity=2,
        technique="T1498.002",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        score_threshold=10,
        min_extent=_FLOOD_EXTENT._replace(packet_rate=5),  # late replies to a client with many peers are slower
        min_mean_score=0.8,
        is_src_reflector=True,
        explanatory_features=("dst_peers", "dst_burst", "size_sent"),
        alert_pattern=AlertPattern(50, r"amplif|reflect(ion|ed) (attack|d?dos|flood)"),
        onset_thresholds=_FLOOD_ONSET,
        feature_subsets=(
            FeatureSubset(
                f"{_ATTEMPT} {_STREAM} dst_burst+ dst_peers dst_failed+ dst_failed_peers+ dst_same_port+ is_dns"
                " is_known"
            ),
        ),
    ),
    "http_flood": Family(
        title="HTTP flood",
        signature_id=1_900_007,
        severity=2,
        technique="T1499.002",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        score_threshold=25,
        min_extent=_FLOOD_EXTENT,
        min_mean_score=0.7,
        explanatory_features=("dst_service_burst", "channel_flows"),
        alert_pattern=AlertPattern(100, r"(http|get|post).?flood"),
        onset_thresholds={"dst_service_flows": 25},
        feature_subsets=(
            FeatureSubset(
                "is_http is_ssl established dst_service_burst+ channel_burst+ channel_flows channel_gap"
                " channel_size_change dst_service_peers messages_sent send_rate age false_browser+ has_referer"
                " by_address channel_refused reply_repeats+ bytes_sent"
            ),
        ),
    ),
    "slow_dos": Family(
        title="Slow denial of service",
        signature_id=1_900_008,
        severity=2,
        technique="T1499.002",
        tactic="TA0040",
        category=_DENIAL,
        group="flood",
        is_keyed_by_target=True,
        score_threshold=25,
        min_mean_score=0.7,
        explanatory_features=("channel_flows", "head_unfinished", "pause_mean"),
        alert_pattern=AlertPattern(60, r"slowloris|slow (http|post|read)"),
        # A connection that is only a second old is indistinguishable from a benign one.
        label_filter=lambda column: (
            (column("head_unfinished") > 0) | (column("age") > 2.5) | (column("bytes_sent") == 0)
        ),
        onset_thresholds={"dst_service_flows": 12},
        feature_subsets=(
            FeatureSubset(
                "is_http is_ssl established head_unfinished+ channel_flows+ channel_burst dst_service_flows"
                " actor_ending target_ending age pauses pause_mean size_sent bytes_received messages_received-"
                " messages_sent false_browser+ channel_size_change channel_gap"
            ),
        ),
    ),
    "brute_force": Family(
        title="Password guessing",
        signature_id=1_900_009,
        severity=2,
        technique="T1110",
        tactic="TA0006",
        category=_ADMIN,
        group="intrusion",
        explanatory_features=("error_replies", "channel_refused", "channel_flows", "reply_repeats"),
        alert_pattern=AlertPattern(40, r"brute|guessing|password spray|(failed|frequent).*(login|logon)|login fail"),
        # Encrypted requests to a web server are indistinguishable from benign ones.
        label_filter=lambda column: (column("is_ssl") == 0) | (column("to_login_port") > 0),
        onset_thresholds={"src_service_flows": 4, "error_replies": 4},
        feature_subsets=(
            FeatureSubset(
                "is_ssh is_http is_ssl is_known is_encrypted to_login_port+ established error_replies+ passwords+"
                " reply_repeats+ channel_flows+ channel_burst+ src_service_flows channel_refused+ channel_peer_share"
                " channel_size_change channel_gap bytes_received- bytes_sent turns pauses pause_mean request_changes"
            ),
        ),
    ),
    "web_attack": Family(
        title="Web attack",
        signature_id=1_900_010,
        severity=2,
        technique="T1190",
        tactic="TA0001",
        category="Web Application Attack",
        group="intrusion",
        explanatory_features=("keywords_web_attack", "channel_refused", "line_symbols"),
        alert_pattern=AlertPattern(
            110, r"sql.?injection|sqlmap|cross.site|\bxss\b|traversal|web application attack|web server|web specific"
        ),
        label_filter=lambda column: (column("bytes_sent") > 0) & (column("is_encrypted") == 0),
        onset_thresholds={"line_symbols": 3, "error_replies": 8, "channel_flows": 15},
    ),
    "lateral_movement": Family(
        title="Lateral movement",
        signature_id=1_900_011,
        severity=1,
        technique="T1021",
        tactic="TA0008",
        category=_ADMIN,
        group="intrusion",
        explanatory_features=("keywords_lateral_movement", "turns"),
        alert_pattern=AlertPattern(120, r"lateral|psexec|eternalblue"),
        label_filter=lambda column: (column("bytes_sent") > 0) & ~np.isin(column("dst_port"), (53, 80, 88, 443)),
    ),
    "botnet_c2": Family(
        title="Command and control",
        signature_id=1_900_012,
        severity=1,
        technique="T1071",
        tactic="TA0011",
        category=_TROJAN,
        group="channel",
        score_threshold=60,
        min_duration_seconds=300,
        explanatory_features=("channel_refused", "channel_gap", "channel_jitter", "false_browser", "pause_mean"),
        alert_pattern=AlertPattern(130, r"\bc2\b|\bcnc\b|c&c|command and control|beacon|botnet|trojan|check.?in\b"),
        onset_thresholds={
            "channel_flows": 5,
            "pauses": 6,
            "src_service_peers": 12,
            "src_failed_peers": 12,
            "channel_gap": 90,
        },
    ),
    "dns_tunnel": Family(
        title="DNS tunnel",
        signature_id=1_900_013,
        severity=1,
        technique="T1071.004",
        tactic="TA0011",
        category=_TROJAN,
        group="channel",
        min_extent=_TUNNEL_EXTENT,
        min_mean_score=0.9,
        explanatory_features=("zone_names", "name_length", "rare_queries"),
        alert_pattern=AlertPattern(10, r"dns.*tunnel|tunnel.*dns|dnscat|iodine"),
        label_filter=lambda column: column("dst_port") == 53,
        onset_thresholds=_TUNNEL_ONSET,
        feature_subsets=(
            FeatureSubset(
                f"{_NAME} raw_queries+ zone_names+ zone_changes- messages_sent+ request_changes+ size_received"
            ),
        ),
    ),
    "icmp_tunnel": Family(
        title="ICMP tunnel",
        signature_id=1_900_014,
        severity=1,
        technique="T1095",
        tactic="TA0011",
        category=_TROJAN,
        group="channel",
        min_extent=_TUNNEL_EXTENT,
        min_mean_score=0.7,
        explanatory_features=("echo_mismatches", "request_changes", "size_sent"),
        alert_pattern=AlertPattern(20, r"icmp.*tunnel|tunnel.*icmp|ptunnel"),
        label_filter=lambda column: column("is_icmp") > 0,
        onset_thresholds=_TUNNEL_ONSET,
        feature_subsets=(
            FeatureSubset(
                "icmp_role echo_mismatches+ request_changes+ request_resizes+ size_sent messages_sent+ sent_share"
            ),
        ),
    ),
    "exfiltration": Family(
        title="Exfiltration",
        signature_id=1_900_015,
        severity=1,
        technique="T1048",
        tactic="TA0010",
        category="Information Leak",
        group="channel",
        min_extent=_TUNNEL_EXTENT,
        min_mean_score=0.9,
        explanatory_features=("zone_names", "name_length", "bytes_sent", "sent_share"),
        alert_pattern=AlertPattern(30, r"exfil"),
        label_filter=lambda column: (column("is_dns") > 0) | (column("bytes_sent") > 2_000_000),
        onset_thresholds=_TUNNEL_ONSET,
        feature_subsets=(FeatureSubset(f"{_NAME} zone_names+ zone_changes- request_changes", required_flag="is_dns"),),
    ),
    "spoofing": Family(
        title="Spoofing",
        signature_id=1_900_016,
        severity=2,
        technique="T1557",
        tactic="TA0006",
        category="Potentially Bad Traffic",
        group="spoofing",
        alert_pattern=AlertPattern(115, r"(arp|llmnr|nbns|mdns|dhcp).?(cache )?(spoof|poison)|rogue dhcp"),
    ),
    "ics_attack": Family(
        title="Attack on an industrial controller",
        signature_id=1_900_017,
        severity=2,
        technique="T0855",
        tactic="TA0106",
        category="Potentially Bad Traffic",
        group="ics_attack",
    ),
    NOVEL: Family(
        title="Unfamiliar behaviour",
        signature_id=1_900_099,
        severity=3,
        technique="",
        tactic="",
        category="Potentially Bad Traffic",
        group=NOVEL,
        score_threshold=8,
    ),
}


def normalize_family(family: str) -> str:
    """Return `family` in lower case, with underscores for spaces and hyphens."""
    return "_".join(family.casefold().replace("-", " ").split())


@lru_cache(1024)
def get_family(label: str) -> Family:
    """Return the family named `label`. A label that a user taught gets a signature id derived from its name."""
    if label in FAMILIES:
        return FAMILIES[label]
    signature_id = 1_910_000 + crc32(label.encode()) % 90_000
    return Family(
        title=label,
        signature_id=signature_id,
        severity=2,
        technique="",
        tactic="",
        category="Potentially Bad Traffic",
        group=label,
    )
