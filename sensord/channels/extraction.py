"""Kernels that turn application records into events. They read only what a source has: a missing field sets no trait.

Each kernel takes the `rows` of one record type, their `text` (uint8) and an `EventRing`.
"""

from typing import Any

import numpy as np

from sensord.analyzers.heap import ITEM_SEPARATOR
from sensord.analyzers.http_record import COMMON_HEADERS
from sensord.capture.addresses import mix_hash
from sensord.capture.records import IPV4_MAPPED, SECOND
from sensord.channels import names, tokens, traits
from sensord.channels.events import (
    MAX_NAME_BYTES,
    EventRing,
    append_event,
    get_event,
    get_text_start,
    hash_endpoints,
    is_retained,
    set_sample,
)
from sensord.channels.names import NameTables, find_host_end, find_registered_domain, hash_name, to_lower_case
from sensord.channels.tokens import get_magnitude, hash_attribute_types, hash_shape, hash_text, set_token
from sensord.jit import Array, Record, jit_helper, kernel

MIN_BROWSER_AGENT_BYTES = 40
MAX_ANSWERS = 16  # per DNS response
_MAX_MEASURE = (1 << 15) - 1
_NXDOMAIN, _DNS_PORT = 3, 53
_DOT, _SLASH, _QUESTION_MARK, _COMMA, _COLON = b"./?,:"


def _build_words(*words: str) -> np.ndarray:
    """Return a uint8 table in which each row is a length and that many bytes."""
    return np.array([[len(word), *word.encode().ljust(31)] for word in words], np.uint8)


def _build_header_mask(*headers: str) -> int:
    return sum(1 << COMMON_HEADERS.index(header) for header in headers)


_UPLOAD_METHODS, _CONNECT, _BROWSER = _build_words("post", "put"), _build_words("connect"), _build_words("mozilla/")
_ABSOLUTE_URI, _TEXT_TYPES = _build_words("http://"), _build_words("text/", "image/")
_SCRIPT_EXTENSIONS = _build_words("php", "asp", "jsp", "cgi")
_EXECUTABLE_EXTENSIONS = _build_words("exe", "dll", "msi", "sys", "efi")
_EXECUTABLE_TYPES = _build_words("application/x-dosexec", "application/x-executable", "application/x-mach-o")
_ARCHIVE_TYPES = _build_words(
    *("application/" + name for name in ("zip", "x-rar", "x-7z", "msword", "java-archive", "x-ms-shortcut")),
    *("text/" + name for name in ("rtf", "x-script", "x-shellscript")),
)
_FTP_UPLOADS, _REVERSE_ZONE = _build_words("stor", "stou", "appe"), _build_words("in-addr.arpa", "ip6.arpa")
_ACCEPT, _LANGUAGE, _ENCODING, _COOKIE = map(
    _build_header_mask, ("accept", "accept-language", "accept-encoding", "cookie")
)
_NO_CACHE, _VALIDATORS = _build_header_mask("cache-control", "pragma"), _build_header_mask("etag", "last-modified")
_CONTENT_ENCODING = _build_header_mask("content-encoding")


@jit_helper(forceinline=True)
def _get_span(field: Record) -> tuple[Any, Any]:
    """Return the start and end of the TEXT `field`; they are equal if it is missing."""
    start = np.int64(field.offset) if field.length > 0 else 0
    return start, start + max(field.length, 0)


@jit_helper
def _has_prefix(text: Array, span: tuple[int, int], words: Array) -> bool:
    for word in range(len(words)):
        length, matched = words[word, 0], 0
        if length <= span[1] - span[0]:
            while matched < length and to_lower_case(text[span[0] + matched]) == words[word, matched + 1]:
                matched += 1
            if matched == length:
                return True
    return False


@jit_helper
def _count_byte(text: Array, span: tuple[int, int], byte: int) -> int:
    count = 0
    for index in range(span[0], span[1]):
        count += text[np.uint64(index)] == byte
    return count


@jit_helper(forceinline=True)
def _append_row(ring: EventRing, row: Record, text: Array, name_start: int, name_end: int) -> Record:
    key = hash_endpoints(row.orig_h, row.orig_p, row.resp_h, row.resp_p)
    event = append_event(ring, key, row.ts, text, name_start, name_end)
    event.completion_time = row.sequence
    return event


@jit_helper(forceinline=True)
def _set_trait(event: Record, trait: int, condition: bool) -> None:
    if condition:
        event.traits |= trait


@kernel
def extract_http_events(rows: Array, text: Array, ring: EventRing) -> None:
    """Add an event for each request."""
    for row in rows:
        if row.method.length <= 0:
            continue
        method, host = _get_span(row.method), _get_span(row.host)
        is_tunnel = _has_prefix(text, method, _CONNECT)
        if is_tunnel:
            host = _get_span(row.uri)
        name_end = find_host_end(text, host[0], host[1])
        event = _append_row(ring, row, text, host[0], name_end)
        _set_trait(event, traits.PROXIED, is_tunnel or _has_prefix(text, _get_span(row.uri), _ABSOLUTE_URI))
        if is_tunnel:
            continue
        agent, is_upload = _get_span(row.user_agent), _has_prefix(text, method, _UPLOAD_METHODS)
        is_browser = _has_prefix(text, agent, _BROWSER)
        event.traits |= traits.HTTP
        _set_trait(event, traits.POST, is_upload)
        _set_trait(event, traits.POST_WITHOUT_REFERRER, is_upload and row.referrer.length <= 0)
        _set_trait(event, traits.REFERRER, row.referrer.length > 0)
        _set_trait(event, traits.NO_USER_AGENT, agent[0] == agent[1])
        _set_trait(event, traits.BROWSER_AGENT, is_browser)
        _set_trait(event, traits.SHORT_BROWSER_AGENT, is_browser and agent[1] - agent[0] < MIN_BROWSER_AGENT_BYTES)
        _set_trait(event, traits.ADDRESS_AS_HOST, name_end == host[0])
        _set_trait(event, traits.ERROR_STATUS, row.status_code >= 400)
        _set_trait(event, traits.BINARY_REQUEST, row.request_body_len > 16 and row.orig_mime_types.length <= 0)
        _set_trait(event, traits.BINARY_RESPONSE, row.response_body_len > 16 and row.resp_mime_types.length <= 0)
        _set_trait(event, traits.ARCHIVE_OR_SCRIPT, _has_prefix(text, _get_span(row.resp_mime_types), _ARCHIVE_TYPES))
        _set_trait(event, traits.EXECUTABLE, _has_prefix(text, _get_span(row.resp_mime_types), _EXECUTABLE_TYPES))
        _describe_uri(ring, event, text, _get_span(row.uri), hash_text(text, method, 0))
        set_token(event, tokens.USER_AGENT, hash_text(text, agent, 1))
        if row.request_headers >= 0:
            _describe_headers(event, row, text)


@jit_helper
def _describe_uri(ring: EventRing, event: Record, text: Array, uri: tuple[int, int], method_hash: int) -> None:
    start, end = uri
    if event.traits & traits.PROXIED:
        start += len("http://")
        while start < end and text[start] != _SLASH:
            start += 1
    path_end, extension_start, depth, transitions, previous_class = start, end, 0, 0, 0
    name_start = directory_end = start
    while path_end < end and text[path_end] != _QUESTION_MARK:
        byte = text[path_end]
        character_class = 1 if 97 <= byte <= 122 else 2 if 65 <= byte <= 90 else 3 if 48 <= byte <= 57 else 0
        transitions += character_class * previous_class != 0 and character_class != previous_class
        depth += byte == _SLASH
        path_end, previous_class = path_end + 1, character_class
        if byte == _DOT:
            extension_start = path_end
        elif byte == _SLASH:
            name_start = path_end
            directory_end = path_end if depth == 2 else directory_end
    extension = extension_start, path_end
    _set_trait(event, traits.SCRIPT_PATH, _has_prefix(text, extension, _SCRIPT_EXTENSIONS))
    _set_trait(event, traits.ROOT_PATH, path_end - start <= 1)
    _set_trait(event, traits.QUERY, path_end < end)
    if event.traits & traits.EXECUTABLE and not _has_prefix(text, extension, _EXECUTABLE_EXTENSIONS):
        event.traits |= traits.DISGUISED_EXECUTABLE
    event.measures[traits.URI_LENGTH] = min(end - start, _MAX_MEASURE)
    event.measures[traits.PATH_DEPTH] = min(depth, _MAX_MEASURE)
    event.measures[traits.PATH_TRANSITIONS] = min(transitions, _MAX_MEASURE)
    set_sample(ring, event, text, start, path_end)
    suffix = (extension_start if extension_start > name_start else path_end), path_end
    set_token(event, tokens.REQUEST_FORM, hash_text(text, suffix, method_hash * 2 + (path_end < end)))
    set_token(event, tokens.PATH_SHAPE, hash_shape(text, (start, path_end)))
    if depth >= 2:
        set_token(event, tokens.DIRECTORY, hash_text(text, (start, directory_end), 1))
    set_token(event, tokens.FILE_NAME, hash_text(text, (name_start, path_end), 1))
    set_token(event, tokens.QUERY_SHAPE, hash_shape(text, (path_end, end)))


@jit_helper
def _describe_headers(event: Record, row: Record, text: Array) -> None:
    headers, response_headers = row.request_headers, max(row.response_headers, 0)
    event.traits |= traits.HEADERS
    set_token(event, tokens.HEADER_ORDER, row.header_order_hash)
    body_magnitude = 1 + get_magnitude(row.request_body_len)
    set_token(event, tokens.REQUEST_BODY, hash_text(text, _get_span(row.request_content_type), body_magnitude))
    if row.status_code > 0:
        set_token(event, tokens.RESPONSE, hash_text(text, _get_span(row.content_type), response_headers))
    event.measures[traits.HEADER_COUNT] = min(row.header_count, _MAX_MEASURE)
    _set_trait(event, traits.NO_ACCEPT, headers & _ACCEPT == 0)
    _set_trait(event, traits.NO_ACCEPT_ENCODING, headers & _ENCODING == 0)
    is_browser = event.traits & traits.BROWSER_AGENT != 0
    _set_trait(event, traits.BROWSER_WITHOUT_LANGUAGE, is_browser and headers & _LANGUAGE == 0)
    _set_trait(event, traits.HTTP_1_0, row.request_version == 10)
    _set_trait(event, traits.COOKIE, headers & _COOKIE != 0)
    _set_trait(event, traits.NO_CACHE, headers & _NO_CACHE != 0)
    _set_trait(event, traits.CACHEABLE, response_headers & _VALIDATORS != 0)
    if event.traits & (traits.BINARY_RESPONSE | traits.EXECUTABLE) and not response_headers & _CONTENT_ENCODING:
        _set_trait(event, traits.MISLABELLED_RESPONSE, _has_prefix(text, _get_span(row.content_type), _TEXT_TYPES))
    common_count = 0
    while headers:
        headers, common_count = headers & headers - 1, common_count + 1
    _set_trait(event, traits.UNCOMMON_HEADER, row.header_count > common_count)


@kernel
def extract_tls_events(rows: Array, text: Array, ring: EventRing) -> None:
    """Add an event for each handshake."""
    for row in rows:
        start, end = _get_span(row.server_name)
        end = find_host_end(text, start, end)
        event = _append_row(ring, row, text, start, end)
        event.traits = traits.TLS
        _set_trait(event, traits.NO_SERVER_NAME, start == end)
        _set_trait(event, traits.INCOMPLETE_HANDSHAKE, row.established == 0)
        if row.cipher_count >= 0:
            event.traits |= traits.HELLO
            _set_trait(event, traits.NO_ALPN, row.client_alpn.length <= 0)
        if row.cert_chain_fps.length > 0:
            event.traits |= traits.CERTIFICATE
            is_single = _count_byte(text, _get_span(row.cert_chain_fps), ITEM_SEPARATOR) == 0
            _set_trait(event, traits.SINGLE_CERTIFICATE, is_single)
            _set_trait(event, traits.NAME_MISMATCH, row.sni_matches_cert == 0)
        if row.subject.length >= 0 and row.issuer.length >= 0:
            subject, issuer = _get_span(row.subject), _get_span(row.issuer)
            event.traits |= traits.SUBJECT
            is_self_signed = hash_name(text, subject[0], subject[1]) == hash_name(text, issuer[0], issuer[1])
            _set_trait(event, traits.SELF_SIGNED, is_self_signed)
            lifetime = get_magnitude((row.not_valid_after - row.not_valid_before) // (86400 * SECOND))
            shape = hash_attribute_types(text, subject, 2 * lifetime + is_self_signed)
            set_token(event, tokens.CERTIFICATE_SHAPE, shape)
            set_token(event, tokens.ISSUER, hash_text(text, issuer, 1))
            event.measures[traits.SUBJECT_FIELDS] = min(1 + _count_byte(text, subject, _COMMA), _MAX_MEASURE)
        if row.not_valid_after > 0:
            _set_trait(event, traits.EXPIRED, row.not_valid_after < row.ts)
            days = (row.not_valid_after - row.not_valid_before) // (86400 * SECOND)
            event.measures[traits.VALIDITY_DAYS] = min(max(days, 0), _MAX_MEASURE)
        if row.ja4.length > 0:
            set_token(event, tokens.CLIENT_HELLO, hash_text(text, _get_span(row.ja4), 1))
        if row.cipher.length > 0:
            version_hash = hash_text(text, _get_span(row.version), 1)
            set_token(event, tokens.SERVER_HELLO, hash_text(text, _get_span(row.cipher), version_hash))
        start, end = _get_span(row.ja3)
        set_sample(ring, event, text, start, end)


@kernel
def extract_ftp_events(rows: Array, text: Array, ring: EventRing) -> None:
    """Add an event for each upload command."""
    for row in rows:
        if _has_prefix(text, _get_span(row.command), _FTP_UPLOADS):
            _append_row(ring, row, text, 0, 0).traits = traits.FTP_UPLOAD


@kernel
def extract_smtp_events(rows: Array, text: Array, ring: EventRing) -> None:
    """Add an event for each mail transaction."""
    for row in rows:
        event = _append_row(ring, row, text, 0, 0)
        _set_trait(event, traits.MAIL_SENT, row.mailfrom.length > 0)
        _set_trait(event, traits.MAIL_LOGIN, row.is_authenticated == 1)


@kernel
def extract_dns_events(rows: Array, text: Array, ring: EventRing, answers: EventRing, tables: NameTables) -> None:
    """Add an event to `ring` for each non-existent unlisted domain, and to `answers` for each resolved address.

    A name with more than `www` before its registered domain is skipped: it is a look-up in a zone that exists, such as
    a blocklist, a reputation service or a search domain.
    """
    for row in rows:
        start, end = _get_span(row.query)
        if row.resp_p != _DNS_PORT or start == end:
            continue
        if row.rcode == _NXDOMAIN:
            domain_start, flags = find_registered_domain(tables.suffixes, text, start, end)
            if (
                flags
                and domain_start - start <= len("www.")
                and not _has_prefix(text, (domain_start, end), _REVERSE_ZONE)
                and not names.find_flags(tables.domains, hash_name(text, domain_start, end))
            ):
                _append_row(ring, row, text, domain_start, end).traits = traits.FAILED_LOOKUP
        item_start, answers_end = _get_span(row.answers)
        for _ in range(MAX_ANSWERS):
            if item_start >= answers_end:
                break
            item_end = item_start
            while item_end < answers_end and text[item_end] != ITEM_SEPARATOR:
                item_end += 1
            key = _hash_answer(text, item_start, item_end)
            if key != 0:
                _add_answer(answers, key, row.ts + max(row.rtt, 0), text, max(start, end - MAX_NAME_BYTES), end)
            item_start = item_end + 1


@jit_helper(forceinline=True)
def get_answer_key(high: int, low: int) -> int:
    """Return the key in the ring of answers of an IPv4 address, or of the first 64 bits of an IPv6 address."""
    return mix_hash(high or low)


@jit_helper
def _hash_answer(text: Array, start: int, end: int) -> int:
    """Return `get_answer_key` of the address that `text[start:end]` spells, or 0 if it is no address."""
    is_ipv6 = _count_byte(text, (start, end), _COLON) >= 2
    base, separator, bits = (16, _COLON, 16) if is_ipv6 else (10, _DOT, 8)
    value = group = group_count = 0
    for index in range(start, end + 1):
        byte = to_lower_case(text[index]) if index < end else separator
        digit = byte - 48 if 48 <= byte <= 57 else byte - 87 if 97 <= byte <= 102 else base
        if byte == separator:
            if group_count == 4 or (is_ipv6 and index > start and text[index - 1] == _COLON):
                break
            value, group, group_count = value << bits | group, 0, group_count + 1
        elif digit < base:
            group = group * base + digit
        else:
            return 0
    if is_ipv6:
        return get_answer_key(value << 16 * (4 - group_count), 0)
    return get_answer_key(0, IPV4_MAPPED | value) if group_count == 4 else 0


@jit_helper(forceinline=True)
def _add_answer(answers: EventRing, key: int, time: int, text: Array, start: int, end: int) -> None:
    """Record that `text[start:end]` resolved to the address `key`, unless a recent event already says so."""
    sequence = answers.buckets[key & len(answers.buckets) - 1]
    if sequence and is_retained(answers, sequence - len(answers.events) // 2 * (sequence > len(answers.events) // 2)):
        latest = get_event(answers, sequence)
        offset = get_text_start(answers, latest)
        is_same_address = latest.key == key and latest.time <= time and offset >= 0
        if is_same_address and hash_name(answers.text, offset, offset + latest.name_length) == hash_name(
            text, start, end
        ):
            return
    append_event(answers, key, time, text, start, end)
