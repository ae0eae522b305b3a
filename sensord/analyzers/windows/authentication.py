"""Security tokens in SMB and DCE-RPC: NTLM or Kerberos, bare or wrapped in GSS-API and SPNEGO (RFC 4178)."""

from sensord.analyzers.connections import define_struct
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.scanning import has_prefix
from sensord.analyzers.schema import MISSING
from sensord.analyzers.windows.asn1 import find_field, locate_content, read_integer_field
from sensord.analyzers.windows.fields import read_le32
from sensord.analyzers.windows.kerberos import AP_REP, AP_REQ, KRB_ERROR, parse_ap_request, parse_error
from sensord.analyzers.windows.ntlm import parse_ntlm_message
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper

AUTHENTICATION = define_struct(ntlm_index="i8", kerberos_index="i8")  # the open rows of one connection
_GSS_TOKEN, _NEG_TOKEN_INIT, _NEG_TOKEN_RESP = 0x60, 0xA0, 0xA1  # DER tags
_ACCEPT_COMPLETED, _REJECT = 0, 2  # values of negState
_MAX_WRAPPERS = 4


@jit_helper
def _unwrap_token(token: Array) -> tuple[int, int]:
    """Return the offset of the mechanism's message in `token` (negative if none), and SPNEGO's negState or MISSING."""
    offset, negotiation_state = 0, MISSING
    for _ in range(_MAX_WRAPPERS):
        tag, content = read_u8(token, offset), locate_content(token, offset)[0]
        if tag == _GSS_TOKEN:
            offset = locate_content(token, content)[1]  # after the mechanism's OID
            offset += 2 * (1 <= read_u8(token, offset) <= 3)  # Kerberos has a token identifier
        elif tag in (_NEG_TOKEN_INIT, _NEG_TOKEN_RESP):
            if tag == _NEG_TOKEN_RESP:
                negotiation_state = read_integer_field(token, content, 0)
            offset = locate_content(token, find_field(token, content, 2))[0]
    return offset, negotiation_state


@jit_helper
def parse_security_token(
    cursor: Record, heap: Array, token: Array, state: Record, ntlm_rows: Array, kerberos_rows: Array
) -> int:
    """Add `token` (uint8) to the rows of the AUTHENTICATION `state`. Return its `success`: 1, 0 or MISSING."""
    offset, negotiation_state = _unwrap_token(token)
    tag, fields = read_u8(token, offset), locate_content(token, offset)[0]
    if has_prefix(token, offset, b"NTLMSSP\0"):
        if not state.ntlm_index or ntlm_rows[state.ntlm_index].message_type >= read_le32(token, offset + 8):
            emit_row(cursor, ntlm_rows, state.ntlm_index)
            state.ntlm_index = open_row(cursor, ntlm_rows)
        parse_ntlm_message(heap, token[offset:], ntlm_rows[state.ntlm_index])
    elif tag == AP_REQ:
        emit_row(cursor, kerberos_rows, state.kerberos_index)
        state.kerberos_index = open_row(cursor, kerberos_rows)
        parse_ap_request(heap, token, fields, kerberos_rows[state.kerberos_index])
    elif tag == KRB_ERROR and state.kerberos_index:
        parse_error(heap, token, fields, kerberos_rows[state.kerberos_index])
        return 0
    if negotiation_state == _ACCEPT_COMPLETED or (tag == AP_REP and state.kerberos_index):
        return 1
    return 0 if negotiation_state == _REJECT else MISSING


@jit_helper
def finish_authentication(
    cursor: Record, state: Record, ntlm_rows: Array, kerberos_rows: Array, success: int, status: int
) -> None:
    """Emit the open rows of the AUTHENTICATION `state` with `success` and `status`, either of which may be MISSING."""
    if state.ntlm_index:
        ntlm_rows[state.ntlm_index].success, ntlm_rows[state.ntlm_index].status = success, status
        emit_row(cursor, ntlm_rows, state.ntlm_index)
    if state.kerberos_index:
        kerberos_rows[state.kerberos_index].success = success
        emit_row(cursor, kerberos_rows, state.kerberos_index)
    state.ntlm_index = state.kerberos_index = 0
