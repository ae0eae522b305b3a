"""Kerberos 5 over UDP and TCP (RFC 4120): a row per exchange. Encrypted parts are never copied."""

from typing import Any

from sensord.analyzers.analyzer import CLIENT, SERVER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.event_loop import dispatch_events
from sensord.analyzers.heap import append_byte, append_integer, append_text, copy_text, free_text, start_item
from sensord.analyzers.rows import discard_row, emit_row, open_row
from sensord.analyzers.scanning import has_prefix, parse_integer, strip_whitespace
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType
from sensord.analyzers.streams import (
    DATA,
    END,
    MAX_MESSAGE_BYTES,
    NEED_MORE,
    REJECT,
    Context,
)
from sensord.analyzers.windows.asn1 import MAX_ELEMENTS, find_field, locate_content, read_integer_field
from sensord.analyzers.windows.fields import MAX_STRING_BYTES, set_string
from sensord.capture.records import SECOND, TCP, UDP
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

AS_REQ, AS_REP, TGS_REQ, TGS_REP, AP_REQ, AP_REP, KRB_ERROR = 0x6A, 0x6B, 0x6C, 0x6D, 0x6E, 0x6F, 0x7E  # DER tags
PRINCIPAL_UNKNOWN, CLIENT_REVOKED, PREAUTH_FAILED, PREAUTH_REQUIRED = 6, 18, 24, 25  # values of `error_code`
RC4_HMAC = 23  # a value of `cipher_id`
_NETBIOS_ADDRESS = 20
_PREAUTHENTICATION_TYPES = (2, 14, 15, 16, 138)  # encrypted timestamp, PKINIT, encrypted challenge

# fmt: off
_CIPHER_NAMES = {
    1: "des-cbc-crc", 2: "des-cbc-md4", 3: "des-cbc-md5", 5: "des3-cbc-md5", 7: "des3-cbc-sha1", 16: "des3-cbc-sha1-kd",
    17: "aes128-cts-hmac-sha1-96", 18: "aes256-cts-hmac-sha1-96", 19: "aes128-cts-hmac-sha256-128",
    20: "aes256-cts-hmac-sha384-192", 23: "rc4-hmac", 24: "rc4-hmac-exp", 25: "camellia128-cts-cmac",
    26: "camellia256-cts-cmac",
}
# fmt: on
ERROR_NAMES = {
    code: prefix + name
    for prefix, first_code, names in (
        (
            "KDC_ERR_",
            0,
            "NONE NAME_EXP SERVICE_EXP BAD_PVNO C_OLD_MAST_KVNO S_OLD_MAST_KVNO C_PRINCIPAL_UNKNOWN "
            "S_PRINCIPAL_UNKNOWN PRINCIPAL_NOT_UNIQUE NULL_KEY CANNOT_POSTDATE NEVER_VALID POLICY BADOPTION "
            "ETYPE_NOSUPP SUMTYPE_NOSUPP PADATA_TYPE_NOSUPP TRTYPE_NOSUPP CLIENT_REVOKED SERVICE_REVOKED TGT_REVOKED "
            "CLIENT_NOTYET SERVICE_NOTYET KEY_EXPIRED PREAUTH_FAILED PREAUTH_REQUIRED SERVER_NOMATCH "
            "MUST_USE_USER2USER PATH_NOT_ACCEPTED SVC_UNAVAILABLE",
        ),
        (
            "KRB_AP_ERR_",
            31,
            "BAD_INTEGRITY TKT_EXPIRED TKT_NYV REPEAT NOT_US BADMATCH SKEW BADADDR BADVERSION MSG_TYPE MODIFIED "
            "BADORDER",
        ),
        ("KRB_AP_ERR_", 44, "BADKEYVER NOKEY MUT_FAIL BADDIRECTION METHOD BADSEQ INAPP_CKSUM"),
        ("KRB_ERR_", 52, "RESPONSE_TOO_BIG"),
        ("KRB_ERR_", 60, "GENERIC FIELD_TOOLONG"),
        ("KDC_ERR_", 68, "WRONG_REALM"),
    )
    for code, name in enumerate(names.split(), first_code)
}


def _fill_error_messages(batches: dict[str, Any]) -> None:
    """Set `error_msg` to `error_name` in the rows whose error had no text."""
    batches["kerberos"].fill_labels()
    rows = batches["kerberos"].rows
    is_missing = rows["error_msg"]["length"] == MISSING
    rows["error_msg"][is_missing] = rows["error_name"][is_missing]


KERBEROS = RecordType(
    "kerberos",
    [
        Column("request_type", "string", labels=Labels("request_tag", {AS_REQ: "AS", TGS_REQ: "TGS", AP_REQ: "AP"})),
        Column("client", "string"),
        Column("service", "string"),
        Column("success", "bool"),
        Column("error_msg", "string"),
        Column("from", "time"),
        Column("till", "time"),
        Column("cipher", "string", labels=Labels("cipher_id", _CIPHER_NAMES)),
        Column("forwardable", "bool"),
        Column("renewable", "bool"),
        Column("client_name", "string", is_logged=False),  # without the realm; a machine account ends with $
        Column("realm", "string", is_logged=False),
        Column("hostname", "string", is_logged=False),  # the client's NetBIOS address in an AS request
        Column("error_code", "count", is_logged=False),
        Column("error_name", "string", is_logged=False, labels=Labels("error_code", ERROR_NAMES)),
        Column("cipher_id", "int", is_logged=False),  # of the ticket
        Column("reply_cipher_id", "int", is_logged=False),  # of the part that is encrypted for the client
        Column("offered_ciphers", "vector[count]", is_logged=False),  # without negative (private) types
        Column("has_preauthentication", "bool", is_logged=False),  # AS requests only
        *(Column(name, "count", is_logged=False) for name in ("kdc_options", "request_tag")),
    ],
    create_postprocessor=lambda: _fill_error_messages,
)

_STATE = define_struct(row_index="i8", nonce="i8", is_confirmed="?")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count], and `rows` the pool of KERBEROS."""
    dispatch_events(context, states, _parse_event, (rows,))


@jit_helper
def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int:
    if cursor.event == END:
        emit_row(cursor, rows, state.row_index)
        return 0
    length, message = len(data), data
    if cursor.is_tcp:
        length = 4 + read_be32(data, 0)
        if length > MAX_MESSAGE_BYTES:
            return REJECT if cursor.event == DATA else 0
        if len(data) < length and cursor.event == DATA:
            return NEED_MORE
        message = data[4:length]
    tag, fields = read_u8(message, 0), locate_content(message, 0)[0]
    is_request = tag in (AS_REQ, TGS_REQ)
    if (
        not (is_request or tag in (AS_REP, TGS_REP, KRB_ERROR))
        or read_integer_field(message, fields, int(is_request)) != 5
    ):
        if cursor.event != DATA:
            return 0
        return REJECT if cursor.is_tcp or not state.is_confirmed else length
    state.is_confirmed = True
    if is_request:
        nonce = read_integer_field(message, find_field(message, fields, 4), 7)
        is_preauthenticated = _has_preauthentication(message, fields)
        if cursor.is_tcp or not state.row_index or nonce * 2 + is_preauthenticated != state.nonce:  # not a repetition
            emit_row(cursor, rows, state.row_index)
            state.row_index, state.nonce = open_row(cursor, rows), nonce * 2 + is_preauthenticated
            row = rows[state.row_index]
            row.request_tag, row.has_preauthentication = tag, int(is_preauthenticated) if tag == AS_REQ else MISSING
            _parse_request_body(heap, message, find_field(message, fields, 4), row)
        return length
    index, state.row_index = state.row_index or open_row(cursor, rows), 0
    row = rows[index]
    if tag == KRB_ERROR:
        parse_error(heap, message, fields, row)
    else:
        row.request_tag, row.success = tag - 1, 1
        row.reply_cipher_id = read_integer_field(message, find_field(message, fields, 6), 0)
        if row.client.length < 0:
            _set_client(heap, row, message, find_field(message, fields, 4), find_field(message, fields, 3))
        _parse_ticket(heap, message, find_field(message, fields, 5), row)
    if row.error_code == PREAUTH_REQUIRED and _is_routine_prompt(heap, row.error_msg):
        discard_row(rows, index)
    else:
        emit_row(cursor, rows, index)
    return length


@jit_helper
def _is_routine_prompt(heap: Array, text: Record) -> bool:
    """Return whether `text` is MIT's or Heimdal's text for PREAUTH_REQUIRED, for which Zeek writes no row."""
    return text.length > 0 and (
        has_prefix(heap, text.offset + 0, b"NEEDED_PREAUTH") or has_prefix(heap, text.offset + 0, b"Need to use PA-ENC")
    )


@jit_helper
def _set_principal(heap: Array, text: Record, data: Array, principal: int) -> None:
    """Replace `text` with the components of the PrincipalName element `principal`, joined by slashes, if it exists."""
    element, end = locate_content(data, find_field(data, principal, 1))
    if element >= 0:
        free_text(heap, text)
    for index in range(MAX_ELEMENTS):
        if not 0 <= element < end or text.length >= MAX_STRING_BYTES:
            break
        if index:
            append_byte(heap, text, ord("/"))
        start, element = locate_content(data, element)
        append_text(heap, text, data, start, min(element, start + MAX_STRING_BYTES - max(text.length, 0)))


@jit_helper
def _set_client(heap: Array, row: Record, data: Array, principal: int, realm: int) -> None:
    """Set `client_name`, `realm` and `client` (name/realm) from the elements `principal` and `realm`."""
    start, end = locate_content(data, realm)
    set_string(heap, row.realm, data, start, end, False)
    _set_principal(heap, row.client_name, data, principal)
    copy_text(heap, row.client, row.client_name)
    append_byte(heap, row.client, ord("/"))
    append_text(heap, row.client, data, start, min(end, start + MAX_STRING_BYTES))


@jit_helper
def _read_time(data: Array, element: int) -> int:
    """Return the KerberosTime `element` (YYYYMMDDHHMMSSZ) in Unix microseconds; MISSING if invalid or before 1970."""
    start, end = locate_content(data, element)
    digits = parse_integer(data, start, min(end, start + 14), 10)
    if digits < 19700101000000:
        return MISSING
    date, time = divmod(digits, 1_000_000)
    year, month = divmod(date // 10000 * 12 + date // 100 % 100 - 3, 12)  # years start in March
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + date % 100 - 719469
    return (days * 86400 + time // 10000 * 3600 + time // 100 % 100 * 60 + time % 100) * SECOND


@jit_helper
def _has_preauthentication(data: Array, fields: int) -> bool:
    element, end = locate_content(data, find_field(data, fields, 3))
    for _ in range(MAX_ELEMENTS):
        if 0 <= element < end:
            if read_integer_field(data, element, 1) in _PREAUTHENTICATION_TYPES:
                return True
            element = locate_content(data, element)[1]
    return False


@jit_helper
def _parse_request_body(heap: Array, data: Array, body: int, row: Record) -> None:
    """Fill `row` from the KDC-REQ-BODY element `body`, which is NOT_FOUND in a truncated message."""
    if body < 0:
        return
    row.kdc_options = read_be32(data, locate_content(data, find_field(data, body, 0))[0] + 1)
    row.forwardable, row.renewable = row.kdc_options >> 30 & 1, row.kdc_options >> 23 & 1
    if row.request_tag == AS_REQ:
        _set_client(heap, row, data, find_field(data, body, 1), find_field(data, body, 2))
    _set_principal(heap, row.service, data, find_field(data, body, 3))
    row.from_, row.till = _read_time(data, find_field(data, body, 4)), _read_time(data, find_field(data, body, 5))
    element, end = locate_content(data, find_field(data, body, 8))
    for _ in range(MAX_ELEMENTS):
        if 0 <= element < end:
            start, element = locate_content(data, element)
            if element - start == 1 and read_u8(data, start) < 0x80:
                start_item(heap, row.offered_ciphers)
                append_integer(heap, row.offered_ciphers, read_u8(data, start))
    element, end = locate_content(data, find_field(data, body, 9))
    for _ in range(MAX_ELEMENTS):
        if 0 <= element < end:
            if read_integer_field(data, element, 0) == _NETBIOS_ADDRESS:
                start, name_end = locate_content(data, find_field(data, element, 1))
                start, name_end = strip_whitespace(data, start, min(name_end, start + 15))
                set_string(heap, row.hostname, data, start, name_end, False)
            element = locate_content(data, element)[1]


@jit_helper
def _parse_ticket(heap: Array, data: Array, ticket: int, row: Record) -> int:
    """Set `service` and `cipher_id` from the Ticket element `ticket`. Return the element of its realm."""
    fields = locate_content(data, ticket)[0]
    _set_principal(heap, row.service, data, find_field(data, fields, 2))
    row.cipher_id = read_integer_field(data, find_field(data, fields, 3), 0)
    return find_field(data, fields, 1)


@jit_helper
def parse_ap_request(heap: Array, data: Array, fields: int, row: Record) -> None:
    """Fill `row` from the SEQUENCE element `fields` of an AP-REQ. The client's name is encrypted."""
    row.request_tag = AP_REQ
    _set_client(heap, row, data, -1, _parse_ticket(heap, data, find_field(data, fields, 3), row))


@jit_helper
def parse_error(heap: Array, data: Array, fields: int, row: Record) -> None:
    """Complete `row` from the SEQUENCE element `fields` of a KRB-ERROR."""
    row.success, row.error_code = 0, max(read_integer_field(data, fields, 6), MISSING)
    principal, realm = find_field(data, fields, 8), find_field(data, fields, 7)
    if row.client.length < 0 and max(principal, realm) >= 0:
        _set_client(heap, row, data, principal, realm)
    _set_principal(heap, row.service, data, find_field(data, fields, 10))
    start, end = locate_content(data, find_field(data, fields, 11))
    set_string(heap, row.error_msg, data, start, end - (read_u8(data, end - 1) == 0), False)


# After the tag: a length of 1, 2 or 3 bytes, then a SEQUENCE
_HEADER = rb"[\x20-\x82][\x01-\xff].[\x30\x7e\x7f\x81\xa0\xa1]"
_REQUEST, _RESPONSE, _RECORD_MARK = rb"[\x6a\x6c]" + _HEADER, rb"[\x6b\x6d\x7e]" + _HEADER, rb"\x00\x00.."

ANALYZER = Analyzer(
    "kerberos",
    _analyze_connections,
    _STATE,
    [KERBEROS],
    [
        Signature(UDP, CLIENT, _REQUEST),
        Signature(UDP, SERVER, _RESPONSE),
        Signature(TCP, CLIENT, _RECORD_MARK + _REQUEST, matches_midstream=True),
        Signature(TCP, SERVER, _RECORD_MARK + _RESPONSE, matches_midstream=True),
    ],
)
