"""The owner of each output file, with the content checks that identify a file without an ownership tag."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

lazy import polars

from sensord.storage.ownership import ContentCheck, Owner, match_prefix
lazy from sensord.formats.zeek.application_logs import LOGGED_PATHS
lazy from sensord.sinks import cic_rows

_EVE_ALERT = rb'"metadata":\{"sequence":\["\d+"\],"incident_id":'
# Suricata writes more keys in these positions, such as "in_iface", and more counters.
_EVE_FLOW = (
    rb'\A\{"timestamp":"[^"]+\+0000","flow_id":\d+,("vlan":\[\d+\],)?"event_type":"flow",'
    rb'[^\n]*"reason":"\w+"(,"alerted":false)?\},"community_id":'
)
_EVE_APPLICATION = rb'\A\{"timestamp":"[^"]+\+0000","event_type":"\w+","flow_id":'
_EVE_STATS = rb'\A[^\n]*"stats":\{"uptime":\d+,"decoder":\{"pkts":\d+\},'
# Zeek's uids encode 96 bits, and ours 64 bits in 11 digits. A log without rows consists of comment lines.
_CONN_ROW = rb'(#.*\n)*(\Z|[\d.]+\tC\w{11}\t|\{"ts":[\d.]+,"uid":"C\w{11}")'

_is_eve_log = match_prefix(rb"\A[^\n]*" + b"|".join([_EVE_ALERT, _EVE_FLOW, _EVE_APPLICATION, _EVE_STATS]))
_is_conn_log = match_prefix(rb"\A(?=\{|(#.*\n)*#fields\t.*\tip_proto\tcommunity_id[\t\n])" + _CONN_ROW)
_is_application_log = match_prefix(rb'\A(#.*\n)*(\Z|[\d.]+\tC\w{11}[\t,]|\{"ts":[\d.]+,"uids?":\[?"C\w{11}")')
_is_notice_log = match_prefix(rb'\A(#.*\n)*#fields\t.*\tincident_id\tseverity[\t\n]|\A[^\n]*"peer_descr":"sensord"')
_is_incident_log = match_prefix(rb'\A\{(?=[^\n]*"id":"\w+")(?=[^\n]*"revision":\d)(?=[^\n]*"family":)')
_is_daemon_summary = match_prefix(rb'(?s)\A(?=.*"uptime_seconds":)(?=.*"ip_packets":)')
_has_summary_counts = match_prefix(rb'(?s)\A\{(?=.*"packets":)(?=.*"skipped":)(?=.*"ip_packets":)')

CONTENT_CHECKS: dict[str, ContentCheck] = {
    "eve.json": _is_eve_log,
    "flows.json": _is_eve_log,
    "application.json": _is_eve_log,
    "conn.log": _is_conn_log,
    "notice.log": _is_notice_log,
    "incidents.jsonl": _is_incident_log,
    "hosts.jsonl": match_prefix(rb'\A\{"ip":"[^"]+","macs":[^\n]*"incidents":'),
}


def is_analysis_summary(path: Path) -> bool:
    return _has_summary_counts(path) and not _is_daemon_summary(path)


def _has_default_permissions(path: Path) -> bool:
    """Return whether the user and mode of `path` are those of a file that this process would create."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXO | stat.S_IWGRP)


def _is_in_sensor_directory(path: Path) -> bool:
    """Return whether `path` is in the output directory of `run` or `analyze`."""
    return path.with_name("incidents.jsonl").exists()


def _is_in_watch_directory(path: Path) -> bool:
    return path.with_name("places.json").exists() and not _is_in_sensor_directory(path)


def get_daemon_log_owner(file_name: str) -> Owner:
    """Return the owner of the daemon's log `file_name` and its rotated files.

    A plugin's log has no distinctive content, so its user and mode identify it.
    """
    is_own_content = CONTENT_CHECKS.get(file_name, _has_default_permissions)
    if file_name.removesuffix(".log") in LOGGED_PATHS and file_name != "x509.log":  # which has no uid
        is_own_content = _is_application_log
    return Owner("run", lambda path: is_own_content(path) and not _is_in_watch_directory(path), appends=True)


def _is_unlabelled_flow_table(path: Path, scan: Callable[[Path], polars.LazyFrame]) -> bool:
    """CICFlowMeter writes the same columns, so the user and mode must match too."""
    try:
        table = scan(path)
        names = table.collect_schema().names()
        has_flow_columns = names[:1] + names[-1:] == ["Flow ID", "Label"] and _has_default_permissions(path)
        return has_flow_columns and table.select(polars.col("Label").eq_missing(cic_rows.LABEL).all()).collect().item()
    except polars.exceptions.PolarsError:
        return False


def _is_flows_output(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        return _is_unlabelled_flow_table(path, lambda path: polars.scan_csv(path, infer_schema=False, glob=False))
    if path.suffix.lower() == ".parquet":
        return _is_unlabelled_flow_table(path, lambda path: polars.scan_parquet(path, glob=False))
    is_daemon_or_analysis_log = path.name in CONTENT_CHECKS and _is_in_sensor_directory(path)
    return (_is_conn_log(path) or match_prefix(_EVE_FLOW)(path)) and not is_daemon_or_analysis_log


def _is_classify_output(path: Path) -> bool:
    if path.suffix.lower() != ".parquet":
        return match_prefix(rb"\Aprediction,score,novel\n")(path)
    try:
        return polars.scan_parquet(path, glob=False).collect_schema().names() == ["prediction", "score", "novel"]
    except polars.exceptions.PolarsError:
        return False


def _is_evaluate_output(path: Path) -> bool:
    """A plot is identified by its experiment's key in the results.json beside it."""
    results_path = path.with_name("results.json")
    if not results_path.is_file() or not match_prefix(rb'\A\{\n "[a-z]+": \{\n  ".*": \[\n   \{\n')(results_path):
        return False
    return path == results_path or f'\n "{path.stem}": {{'.encode() in results_path.read_bytes()


DAEMON_SUMMARY = Owner("run", _is_daemon_summary)
WATCH_LOG = Owner("watch", lambda path: _is_eve_log(path) and not _is_in_sensor_directory(path), appends=True)
WATCH_CHECKPOINT = Owner("watch", match_prefix(rb'(?s)\A\{\s*"format":\s*\d+,.*"places":'))
FLOWS = Owner("flows", _is_flows_output)
CLASSIFY = Owner("classify", _is_classify_output)
EVALUATE = Owner("evaluate", _is_evaluate_output)
INSPECT = Owner("inspect")  # the content of a capture file does not identify its writer
PROTOCOLS_INFER = Owner(
    "protocols infer",
    match_prefix(rb'\A\{\s*"version": \d+,\s*"name": "\w+",\s*"transport":|\A\{"boundaries":\[[\d,]*\],"keywords":'),
)
PROTOCOLS_EXPORT = Owner(
    "protocols export",
    match_prefix(rb"\A(-- A Wireshark dissector|# Rules|# Signatures) for \w+, written by sensord\.\n"),
)
