"""Accumulate the encoded bytes that each client sends in distinct names under each registered domain.

A name adds its new encoded labels, less an allowance for what benign names of its kind contain, to a decaying level.
"""

from typing import NamedTuple

import numpy as np

from sensord.analyzers import dns_record
from sensord.analyzers.scanning import find_byte, has_prefix
from sensord.capture.addresses import hash_address, is_same_address, mix_hash
from sensord.capture.records import ADDRESS, SECOND
from sensord.channels import names
from sensord.jit import Array, Record, clear_record, jit_helper, kernel

MAX_VOLUMES, MAX_LABELS = 1 << 14, 1 << 17
HALF_LIFE, IDLE_TIMEOUT = 2 * 3600 * SECOND, 6 * 3600 * SECOND
MIN_LEVEL = 300.0
MIN_DATA_QUERIES, MIN_NAME_COUNT = 10, 50  # either suffices; a list needs some look-ups to give its first answer
# Allowances, in bytes of one name
ADDRESS_ALLOWANCE = 28  # an address query may contain a cloud resource's identifier
LIST_ALLOWANCE = 64  # a look-up in a list (RFC 5782) may contain a file's digest
POPULAR_ALLOWANCE = 64  # added for any record type; few attackers have the name server of a top-ranked domain
_MIN_NAME_BYTES = 16
_MIN_ENCODED_LABEL_BYTES, _MAX_WORD_LABEL_BYTES, _MAX_PRIVATE_SUFFIX_BYTES = 6, 45, 12
_MAX_ENCODED_VOWEL_RATIO = 0.3  # English has about 0.4
_MIN_REPLY_BYTES = 8  # of an answer that may carry data
_LONG_REPLY_BYTES, LONG_REPLY_WEIGHT = 128, 10  # in a download, the names may be mere counters
_WAYS = 4  # consecutive slots in which a key may be
_LINK_LOCAL_PORTS = 137, 5353, 5355
_NULL, _KEY, _FIRST_PRIVATE_TYPE = 10, 25, 65280
_DATA_TYPES = dns_record.CNAME, _NULL, dns_record.MX, dns_record.TXT, _KEY, dns_record.SRV, dns_record.ANY
_DOT = ord(".")
_IS_VOWEL = np.isin(np.arange(256), list(b"aeiouyAEIOUY-_"))

_COUNTS = "name_count", "encoded_bytes", "data_query_count", "data_reply_count", "connection_count", "vote_count"
VOLUME = np.dtype(
    [
        *((name, "i8") for name in ("key", "first_seen", "last_seen", "reported_count", *_COUNTS)),
        *((name, "i8") for name in ("domain_length", "last_connection_id", "connection_id", "src_port", "dst_port")),
        ("protocol", "i8"),
        ("level", "f8"),
        ("src", ADDRESS),
        ("dst", ADDRESS),  # the server of most queries, by majority vote
        ("is_list", "?"),
        ("is_popular", "?"),
    ],
    align=True,
)


class Tables(NamedTuple):
    volumes: np.ndarray  # VOLUME
    label_fingerprints: np.ndarray  # int32 [MAX_LABELS], direct-mapped
    eviction_counts: np.ndarray  # int64 [1]


def create_tables() -> Tables:
    return Tables(np.zeros(MAX_VOLUMES + _WAYS, VOLUME), np.zeros(MAX_LABELS, np.int32), np.zeros(1, np.int64))


@jit_helper
def _find_encoded_label(text: Array, start: int, end: int, is_raw_type: bool) -> tuple[int, int]:
    """Return the bounds of the first label in `text[start:end]` that is too long for a word or has too few vowels.

    With `is_raw_type`, vowels do not matter. Without such a label, both bounds are `end`.
    """
    length = vowel_count = 0
    for index in range(start, end + 1):
        if index < end and text[index] != _DOT:
            length += 1
            vowel_count += _IS_VOWEL[text[index]]
            continue
        is_encoded = is_raw_type or length > _MAX_WORD_LABEL_BYTES or vowel_count < _MAX_ENCODED_VOWEL_RATIO * length
        if is_encoded and length >= _MIN_ENCODED_LABEL_BYTES:
            return index - length, index
        length = vowel_count = 0
    return end, end


@jit_helper
def _add_fingerprint(fingerprints: Array, key: int, text: Array, start: int, end: int) -> bool:
    """Store the fingerprint of `text[start:end]` under `key`, and return whether it is new."""
    text_hash = mix_hash(key + names.hash_name(text, start, end))
    is_new = fingerprints[text_hash & MAX_LABELS - 1] != text_hash >> 32
    fingerprints[text_hash & MAX_LABELS - 1] = text_hash >> 32
    return is_new


@jit_helper
def _add_labels(fingerprints: Array, key: int, text: Array, start: int, end: int, is_raw_type: bool) -> int:
    """Add the encoded labels in `text[start:end]` to `fingerprints`. Return the length of those new to `key`."""
    new_bytes = 0
    start, label_end = _find_encoded_label(text, start, end, is_raw_type)
    while start < end:
        new_bytes += (label_end - start) * _add_fingerprint(fingerprints, key, text, start, label_end)
        start, label_end = _find_encoded_label(text, label_end, end, is_raw_type)
    return new_bytes


@jit_helper
def _find_domain(suffixes: Array, text: Array, start: int, end: int) -> int:
    """Return the start of the registered domain. Without a public suffix it is a short last label, or else empty."""
    domain_start, suffix_flags = names.find_registered_domain(suffixes, text, start, end)
    if suffix_flags:
        return domain_start
    for index in range(end - 1, max(start, end - 2 - _MAX_PRIVATE_SUFFIX_BYTES), -1):
        if text[index] == _DOT:
            return index + 1
    return end


@jit_helper
def _has_list_answer(row: Record, text: Array) -> bool:
    """Return whether the first answer is a mail policy (`v=spf1`), or a list's: in 127.0.0.0/8, but not 127.0.0.1."""
    start, length = np.int64(row.answers.offset), np.int64(row.answers.length)
    if row.qtype == dns_record.TXT:
        separator = find_byte(text, start, start + min(int(length), len(b"TXT 255 v=")), ord("="))
        return separator > start and has_prefix(text, separator - 1, b"v=")
    is_localhost = length == len(b"127.0.0.1") and has_prefix(text, start, b"127.0.0.1")
    return bool(row.qtype == dns_record.A and length > 0 and has_prefix(text, start, b"127.") and not is_localhost)


@jit_helper
def _find_or_create_volume(tables: Tables, key: int, row: Record) -> int:
    """Return the slot of `key`. A new key replaces an idle one, or else the unreported one with the lowest level."""
    volumes, first_slot = tables.volumes, key & MAX_VOLUMES - 1
    victim_slot, victim_level = first_slot, np.inf
    for slot in range(first_slot, first_slot + _WAYS):
        volume = volumes[slot]
        is_idle = not volume.key or row.ts - volume.last_seen > IDLE_TIMEOUT
        if volume.key == key and not is_idle:
            return slot
        level = -1.0 if is_idle else volume.level + MIN_LEVEL * volume.reported_count
        if level < victim_level:
            victim_slot, victim_level = slot, level
    tables.eviction_counts[0] += victim_level > 0
    volume = volumes[victim_slot]
    clear_record(volume)
    volume.key, volume.src, volume.first_seen, volume.last_seen = key, row.orig_h, row.ts, row.ts
    return victim_slot


@jit_helper
def _count_name(volume: Record, row: Record, encoded_bytes: int, is_data_type: bool, has_long_reply: bool) -> None:
    allowance = LIST_ALLOWANCE if volume.is_list else 0 if is_data_type else ADDRESS_ALLOWANCE
    allowance += POPULAR_ALLOWANCE * volume.is_popular
    volume.level *= 0.5 ** (max(row.ts - volume.last_seen, 0) / HALF_LIFE)
    volume.level += max(encoded_bytes + LONG_REPLY_WEIGHT * has_long_reply - allowance, 0)
    volume.first_seen, volume.last_seen = min(volume.first_seen, row.ts), max(volume.last_seen, row.ts)
    volume.name_count += 1
    volume.encoded_bytes += encoded_bytes
    volume.data_query_count += is_data_type
    volume.data_reply_count += is_data_type and row.answers.length >= _MIN_REPLY_BYTES
    volume.connection_count += row.connection_id != volume.last_connection_id
    volume.last_connection_id = row.connection_id
    if not volume.vote_count:
        volume.dst, volume.connection_id, volume.src_port = row.resp_h, row.connection_id, row.orig_p
        volume.dst_port, volume.protocol = row.resp_p, row.ip_protocol
    volume.vote_count += 1 if is_same_address(volume.dst, row.resp_h) else -1


@kernel
def update_volumes(
    rows: Array, text: Array, suffixes: Array, domains: Array, tables: Tables, first_index: int
) -> tuple[int, int]:
    """Add `rows` (DNS) from `first_index` on. Return the row index and slot of the first volume to report, or -1.

    `text` (uint8) holds the rows' texts. `suffixes` and `domains` are name tables (int64). A volume is reported when
    it reaches MIN_LEVEL, and whenever its names have doubled.
    """
    for index in range(first_index, len(rows)):
        row = rows[index]
        start, end = np.int64(row.query.offset), np.int64(row.query.offset) + row.query.length
        is_data_type = row.qtype in _DATA_TYPES or row.qtype >= _FIRST_PRIVATE_TYPE
        min_length = _MIN_NAME_BYTES if is_data_type else _MIN_NAME_BYTES + ADDRESS_ALLOWANCE // 2
        if end - start < min_length or row.resp_p in _LINK_LOCAL_PORTS or row.opcode > 0:
            continue
        is_raw_type = row.qtype in (_NULL, _KEY) or row.qtype >= _FIRST_PRIVATE_TYPE
        is_service_name = row.qtype == dns_record.SRV and has_prefix(text, start, b"_")
        has_long_reply = (is_raw_type or row.qtype == dns_record.TXT) and row.answers.length >= _LONG_REPLY_BYTES
        if is_service_name or not (has_long_reply or _find_encoded_label(text, start, end, is_raw_type)[0] < end):
            continue
        domain_start = _find_domain(suffixes, text, start, end)
        if not (has_long_reply or _find_encoded_label(text, start, domain_start, is_raw_type)[0] < domain_start):
            continue
        domain_hash = names.hash_name(text, domain_start, end)
        key = mix_hash(hash_address(row.orig_h, 0) + domain_hash) | 1 << 62
        slot = _find_or_create_volume(tables, key, row)
        volume = tables.volumes[slot]
        if not volume.name_count:
            volume.domain_length = end - domain_start
            volume.is_popular = names.find_flags(domains, domain_hash) & names.IN_TOP_LIST != 0
        if not volume.is_list and _has_list_answer(row, text):
            volume.is_list, volume.level = True, 0.0
        encoded_bytes = _add_labels(tables.label_fingerprints, key, text, start, domain_start, is_raw_type)
        has_long_reply = has_long_reply and _add_fingerprint(tables.label_fingerprints, ~key, text, start, end)
        if not (encoded_bytes or has_long_reply):
            continue
        _count_name(volume, row, encoded_bytes, is_data_type, has_long_reply)
        has_enough_names = volume.data_query_count >= MIN_DATA_QUERIES or volume.name_count >= MIN_NAME_COUNT
        if volume.level >= MIN_LEVEL and has_enough_names and volume.name_count >= 2 * volume.reported_count:
            volume.reported_count = volume.name_count
            return index, slot
    return len(rows), -1
