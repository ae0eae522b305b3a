"""Accumulate what each client has done to each web server, and select the activities to report."""

from typing import NamedTuple

import numpy as np

from sensord.analyzers.scanning import find_byte, has_prefix, has_prefix_ignoring_case
from sensord.capture.addresses import hash_address, mix_hash
from sensord.capture.records import ADDRESS, SECOND
from sensord.capture.wire import read_u8
from sensord.detect.web.model import SYNTAX_KINDS
from sensord.detect.web.scoring import PARTS, get_field, hash_bytes
from sensord.detect.web.shells import (
    SCRIPT,
    has_command_output,
    has_script_extension,
    may_be_shell_request,
    update_script,
)
from sensord.jit import Array, Record, clear_record, jit_helper, kernel

MAX_ACTIVITIES, MAX_SCRIPTS, MAX_VISITS = 1 << 14, 1 << 14, 1 << 18
IDLE_TIMEOUT, REPORT_INTERVAL = 3600 * SECOND, 60 * SECOND
OUTBOUND_MARGIN = 2.0  # log-odds above the threshold: browsing the Internet has the most varied benign text
MIN_SCAN_LEVEL, SUCCESS_PENALTY = 30, 4  # a new missing path adds 1 to the level, and a success subtracts the penalty
_WAYS = 8  # consecutive slots in which a key may be

_COUNTS = "request_count", "attack_count", "missing_count", "output_count", "class_count", "connection_count"
ACTIVITY = np.dtype(
    [
        *((name, "i8") for name in ("key", "first_seen", "last_seen", "connection_id", *_COUNTS, "scan_level")),
        *((name, "i8") for name in ("report_time", "reported_count", "reported_signs")),
        ("src", ADDRESS),
        ("dst", ADDRESS),
        ("dst_port", "i8"),  # 0 for the download of a class, in which `dst` is the client
        ("kind_counts", "i4", len(SYNTAX_KINDS)),
        ("part_counts", "i4", len(PARTS)),
        ("status_counts", "i4", 6),  # of the attacks, by the status's first digit; 0 is no reply
        ("margin", "f8"),  # the highest score, less its threshold
        *((name, "i8") for name in ("session", "session_count", "opaque_count", "shortest_reply", "longest_reply")),
        ("is_scan", "?"),
    ],
    align=True,
)


class Tables(NamedTuple):
    activities: np.ndarray  # ACTIVITY
    scripts: np.ndarray  # SCRIPT
    visits: np.ndarray  # int32: fingerprints of a client, a server, a path and whether it was served
    eviction_counts: np.ndarray  # int64 [1]: of reported activities


def create_tables() -> Tables:
    activities, scripts = np.zeros(MAX_ACTIVITIES + _WAYS, ACTIVITY), np.zeros(MAX_SCRIPTS, SCRIPT)
    return Tables(activities, scripts, np.zeros(MAX_VISITS, np.int32), np.zeros(1, np.int64))


@jit_helper(inline="always")  # numba lets only an inlined function return a slice
def _get_path(url: Array) -> Array:
    start = 0 if read_u8(url, 0) == ord("/") else max(find_byte(url, len(b"https://"), len(url), ord("/")), 0)
    end = find_byte(url, start, len(url), ord("?"))
    return url[start : end if end >= 0 else len(url)]


@jit_helper
def _has_visit(visits: Array, visit_hash: int) -> bool:
    return visits[visit_hash & MAX_VISITS - 1] == visit_hash >> 32


@jit_helper
def _find_activity(activities: Array, key: int, now: int) -> int:
    """Return the slot of `key`, or -1 if it is absent or idle."""
    for slot in range(key & MAX_ACTIVITIES - 1, (key & MAX_ACTIVITIES - 1) + _WAYS):
        if activities[slot].key == key and now - activities[slot].last_seen <= IDLE_TIMEOUT:
            return slot
    return -1


@jit_helper
def _create_activity(tables: Tables, key: int, row: Record, is_reversed: bool) -> int:
    """Replace the oldest activity in the slots of `key`, where a reported one is IDLE_TIMEOUT younger."""
    slot, oldest_time = 0, 1 << 62
    for candidate in range(key & MAX_ACTIVITIES - 1, (key & MAX_ACTIVITIES - 1) + _WAYS):
        other = tables.activities[candidate]
        time = -1 if other.key == key else other.last_seen + IDLE_TIMEOUT * (other.reported_count > 0)
        if time < oldest_time:
            slot, oldest_time = candidate, time
    activity = tables.activities[slot]
    tables.eviction_counts[0] += activity.reported_count > 0 and oldest_time >= row.ts
    clear_record(activity)
    activity.key, activity.first_seen, activity.dst_port = key, row.ts, 0 if is_reversed else row.resp_p
    src, dst = (row.resp_h, row.orig_h) if is_reversed else (row.orig_h, row.resp_h)
    activity.src.high, activity.src.low, activity.dst.high, activity.dst.low = src.high, src.low, dst.high, dst.low
    return slot


@jit_helper
def _find_script(scripts: Array, key: int, client_hash: int, now: int) -> Record:
    script = scripts[key & MAX_SCRIPTS - 1]
    if script.key != key or (now - script.last_seen > IDLE_TIMEOUT and not script.is_ordinary):
        clear_record(script)
        script.key, script.client_hash, script.first_seen = key, client_hash, now
    script.last_seen = now
    return script


@jit_helper
def _is_class_download(row: Record, text: Array, path: Array) -> bool:
    """Return whether a Java runtime has loaded a class over HTTP, as it does after a JNDI lookup."""
    is_java = has_prefix(get_field(text, row.user_agent), 0, b"Java/")
    return is_java and row.status_code == 200 and has_prefix_ignoring_case(path, len(path) - 6, b".class")


@jit_helper
def _is_report_due(activity: Record) -> bool:
    """Return whether `activity` has a new sign of an attack, has doubled or has grown for REPORT_INTERVAL."""
    signs = (activity.attack_count > 0) + 2 * activity.is_scan + 4 * (activity.output_count > 0)
    signs += 8 * (activity.class_count > 0) + 16 * (activity.session > 0) + 32 * (activity.status_counts[2] > 0)
    is_due = signs != activity.reported_signs or activity.request_count >= 2 * activity.reported_count
    if not signs or not (is_due or activity.last_seen - activity.report_time >= REPORT_INTERVAL):
        return False
    activity.reported_signs, activity.reported_count = signs, activity.request_count
    activity.report_time = activity.last_seen
    return True


@kernel
def update_activities(
    rows: Array,
    text: Array,
    scores: Array,
    is_home_client: Array,
    is_home_server: Array,
    threshold: float,
    tables: Tables,
    start: int,
) -> tuple[int, int]:
    """Add the `http` `rows[start:]` to `tables`, up to the first that makes a report due.

    `scores` is SCORE [n], and the two masks are bool [n]. Return that row's index and its activity's slot, or (n, -1).
    """
    for index in range(start, len(rows)):
        row, score = rows[index], scores[index]
        uri = get_field(text, row.uri)
        is_proxied = has_prefix(uri, 0, b"http://")
        is_outbound = is_home_client[index] and (is_proxied or not is_home_server[index])
        margin = score.value - threshold - OUTBOUND_MARGIN * is_outbound
        path = _get_path(uri)
        is_attack, is_class = margin >= 0, _is_class_download(row, text, path)
        if not len(uri) or (is_outbound and not is_attack and not is_class):
            continue

        server_hash = hash_address(row.resp_h, row.resp_p)
        key, path_hash = hash_address(row.orig_h, server_hash), hash_bytes(path, 0)
        referrer = get_field(text, row.referrer)
        is_linked = len(referrer) > 0 and _has_visit(tables.visits, mix_hash(key ^ hash_bytes(_get_path(referrer), 0)))
        is_served, is_missing = 200 <= row.status_code < 300 or row.status_code == 304, False
        if (is_served and row.request_body_len <= 0) or row.status_code in (400, 403, 404):
            visit_hash = mix_hash(key ^ path_hash ^ (not is_served))
            is_missing = not (is_served or is_linked or _has_visit(tables.visits, visit_hash))
            tables.visits[visit_hash & MAX_VISITS - 1] = visit_hash >> 32

        session, is_script, script = 0, has_script_extension(path), tables.scripts[0]
        # Between two outside addresses, a shell differs from a device's or malware's check-in by its session cookie.
        is_inbound = not is_outbound and (is_home_server[index] or row.cookie_length > 0)
        if is_inbound and may_be_shell_request(row, text, is_script):
            script = _find_script(tables.scripts, mix_hash(server_hash ^ path_hash), key, row.ts)
            is_other_client = script.client_hash != key
            script.is_ordinary |= is_served and (is_linked or (is_other_client and row.request_body_len > 0))
            if not script.is_ordinary and not is_other_client:
                session = update_script(script, row, text, is_script)
        has_input = row.request_body_len > 0 or len(uri) > len(path)
        may_run_commands = is_attack or (is_inbound and is_script and has_input and not is_linked)
        has_output = may_run_commands and has_command_output(get_field(text, row.response_sample))

        if is_class := is_class and not is_attack:
            key = hash_address(row.orig_h, hash_address(row.resp_h, 0))
        is_suspicious = is_attack or is_missing or is_class or has_output or session > 0
        slot = _find_activity(tables.activities, key, row.ts)
        if not is_suspicious:
            if slot >= 0 and is_served:
                tables.activities[slot].scan_level = max(tables.activities[slot].scan_level - SUCCESS_PENALTY, 0)
            continue
        slot = slot if slot >= 0 else _create_activity(tables, key, row, is_class)
        activity = tables.activities[slot]
        activity.first_seen, activity.last_seen = min(activity.first_seen, row.ts), max(activity.last_seen, row.ts)
        activity.request_count += 1
        activity.connection_count += activity.connection_id != row.connection_id
        activity.connection_id = row.connection_id
        activity.missing_count += is_missing
        activity.scan_level += is_missing
        activity.is_scan |= activity.scan_level >= MIN_SCAN_LEVEL
        activity.output_count += has_output
        activity.class_count += is_class
        if is_attack:
            activity.attack_count += 1
            activity.kind_counts[score.kind] += 1
            activity.part_counts[score.part] += 1
            activity.status_counts[row.status_code // 100 if 100 <= row.status_code < 600 else 0] += 1
            activity.margin = max(activity.margin, margin)
        if session:
            activity.session, activity.session_count = session, script.request_count
            activity.opaque_count, activity.first_seen = (
                script.opaque_count,
                min(activity.first_seen, script.first_seen),
            )
            activity.shortest_reply, activity.longest_reply = script.shortest_reply, script.longest_reply
        if _is_report_due(activity):
            return index, slot
    return len(rows), -1
