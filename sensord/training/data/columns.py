"""Normalisation of a table's column names and labels."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from sensord.schema.cic_features import CIC
from sensord.schema.families import BENIGN

LABEL_COLUMNS = ("attack_cat", "attack_type", "attack", "label", "labels", "class", "category", "target", "yy")

_KDD = """duration protocol_type service flag src_bytes dst_bytes land wrong_fragment urgent hot num_failed_logins
logged_in num_compromised root_shell su_attempted num_root num_file_creations num_shells num_access_files
num_outbound_cmds is_host_login is_guest_login count srv_count serror_rate srv_serror_rate rerror_rate srv_rerror_rate
same_srv_rate diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count dst_host_same_srv_rate
dst_host_diff_srv_rate dst_host_same_src_port_rate dst_host_srv_diff_host_rate dst_host_serror_rate
dst_host_srv_serror_rate dst_host_rerror_rate dst_host_srv_rerror_rate label difficulty"""
_UNSW = """srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service sload dload spkts dpkts
swin dwin stcpb dtcpb smean dmean trans_depth response_body_len sjit djit stime ltime sinpkt dinpkt tcprtt synack ackdat
is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm
ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm attack_cat label"""
HEADERLESS = {width: _KDD.split()[:width] for width in (41, 42, 43)} | {49: _UNSW.split()}  # by number of columns

_IDENTIFIER = re.compile(
    r"(.*_)?(id|uid|uuid|ip|addr|address|mac|timestamp|date|datetime)|ip(v[46])?_(src|dst)|(src|dst)(ip|addr|mac)?"
    r"|source|destination|(.*_)?(src|source|orig|client)_?port|sport|id_(orig_[hp]|resp_h)"
    r"|ts|[sl]?time|(start|end|first|last)_?(time|seen)|.*_(first|last)_seen_ms|flow_(start|end)_milliseconds"
    r"|index|row|no|unnamed_\d+|difficulty(_level|_score)?|level|attempted_category|prediction|"
)
_SECONDARY_LABEL = re.compile(
    r"(detailed|binary|multi|multiclass|class|true|attack|traffic|sub)_?labels?|labels?_.+|ground_?truth"
    r"|attack_?(cat|category|type|sub_?type|name|class|family)|sub_?(category|cat|class)|traffic_category"
    r"|is_?(attack|malicious|anomaly|benign|normal)"
)
_BENIGN_LABELS = {"benign", "normal", "0"}
_NO_LABEL = {"", "needmanuallabel", "no label", "nan"}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", normalize("NFKC", name).casefold()).strip("_")


_ALIASES = {
    _normalize_name(spelling): feature.name for feature in CIC for spelling in feature.column_aliases if spelling
} | {
    "fwd_header_length_1": "fwd_header_bytes",  # pandas' name for CICIDS2017's repeated column
    "total_tcp_flow_time": "total_duration",
    "smeansz": "smean",  # UNSW-NB15's raw files
    "dmeansz": "dmean",
    "res_bdy_len": "response_body_len",
    "sintpkt": "sinpkt",
    "dintpkt": "dinpkt",
}


def normalize_column_names(header: Sequence[str]) -> list[str]:
    """Return `header` in snake case, with CIC columns mapped to the meter's feature names."""
    names = [_normalize_name(name) for name in header]
    if names[-2:] == ["x78", "yy"]:  # a copy of CICIDS2017 that numbers its columns
        order = [feature.name for feature in CIC if feature.column_aliases[2] and feature.name != "protocol"]
        order.insert(order.index("fwd_bulk_bytes"), "fwd_header_bytes")
        numbered = {f"x{number}": name for number, name in enumerate(order, 1)}
        names = [numbered.get(name, name) for name in names]
    return [_ALIASES.get(name, name) for name in names]


def is_label_name(name: str) -> bool:
    """Return whether `name` denotes a label column, regardless of its values."""
    return name in LABEL_COLUMNS or bool(_SECONDARY_LABEL.fullmatch(name))


def is_identifier(name: str) -> bool:
    """Return whether the column `name` is a row identifier or a label, and so not a feature."""
    return is_label_name(name) or bool(_IDENTIFIER.fullmatch(name))


def normalize_label(label: str) -> str:
    """Return `label` without mis-encoded dashes, redundant spaces or KDD's trailing full stop."""
    name = re.sub(r"(?<=\s)(?:\ufffd+|ï¿1\u20442|\x96|[\u2010-\u2015])(?=\s)", "-", normalize("NFKC", label))
    name = re.sub(r"^(\d+)\.0$", r"\1", " ".join(name.split()).rstrip("."))
    return "".join(filter(str.isprintable, name)).lstrip("=+@")  # it is printed to terminals and spreadsheets


def to_class_name(label: str) -> str:
    """Return the normalized `label`, or an empty string if it names no class."""
    name = normalize_label(label)
    return BENIGN if name.casefold() in _BENIGN_LABELS else "" if name.casefold() in _NO_LABEL else name
