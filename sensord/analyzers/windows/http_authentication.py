"""The NTLM and Negotiate (RFC 4559) authentication schemes of HTTP. The credentials of other schemes are not read."""

from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np

from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import TEXT, append_byte, free_text, get_text
from sensord.analyzers.scanning import find_byte, has_prefix_ignoring_case, strip_whitespace
from sensord.analyzers.schema import MISSING
from sensord.analyzers.windows.authentication import AUTHENTICATION, finish_authentication, parse_security_token
from sensord.analyzers.windows.ntlm import AUTHENTICATE
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper

HTTP_AUTHENTICATION = define_struct(token=TEXT, rows=AUTHENTICATION)  # `token` is empty between calls
_BASE64_VALUES = np.array([f"{ascii_uppercase}{ascii_lowercase}{digits}+/".find(chr(byte)) for byte in range(256)])


@jit_helper
def parse_authentication_header(
    cursor: Record, heap: Array, line: Array, state: Record, ntlm: Array, kerberos: Array
) -> None:
    """Add the token in the header `line` (uint8), if any, to the HTTP_AUTHENTICATION `state`."""
    start, end = strip_whitespace(line, find_byte(line, 0, len(line), ord(":")) + 1, len(line))
    if not has_prefix_ignoring_case(line, start, b"ntlm ") and not has_prefix_ignoring_case(line, start, b"negotiate "):
        return
    start, end = strip_whitespace(line, find_byte(line, start, end, ord(" ")), end)
    bits = bit_count = 0
    while start < end and _BASE64_VALUES[read_u8(line, start)] >= 0:
        bits, bit_count, start = (bits & 0xFF) << 6 | _BASE64_VALUES[read_u8(line, start)], bit_count + 6, start + 1
        if bit_count >= 8:
            bit_count -= 8
            append_byte(heap, state.token, bits >> bit_count)
    parse_security_token(cursor, heap, get_text(heap, state.token), state.rows, ntlm, kerberos)
    free_text(heap, state.token)


@jit_helper
def apply_response_status(cursor: Record, status_code: int, state: Record, ntlm: Array, kerberos: Array) -> None:
    """Emit the rows of `state` if the response with `status_code` decides them; MISSING emits them undecided."""
    rows = state.rows
    if status_code == MISSING:
        finish_authentication(cursor, rows, ntlm, kerberos, MISSING, MISSING)
    elif status_code >= 200 and (
        rows.kerberos_index or (rows.ntlm_index and ntlm[rows.ntlm_index].message_type == AUTHENTICATE)
    ):
        finish_authentication(cursor, rows, ntlm, kerberos, int(status_code not in (401, 407)), MISSING)
