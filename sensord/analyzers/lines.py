"""Routines for the analyzers of line-based protocols, and their common record of login attempts."""

from sensord.analyzers.heap import append_literal, set_text
from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.scanning import find_byte, parse_integer, strip_whitespace, to_lower
from sensord.analyzers.schema import Column, RecordType
from sensord.capture.wire import read_be16, read_u8
from sensord.jit import Array, Record, jit_helper

MAX_FIELD_BYTES = 1024  # of a text copied from one line

LOGIN = RecordType(
    "login", [Column("service", "string"), Column("user", "string"), Column("success", "bool")], is_logged=False
)


@jit_helper
def find_line_end(cursor: Record, data: Array) -> int:
    """Return the offset after the first LF in `data`, or 0 (NEED_MORE) if there is none."""
    return find_byte(data, cursor.resume_offset, len(data), 10) + 1


@jit_helper
def set_line_text(heap: Array, text: Record, data: Array, start: int, end: int) -> None:
    """Replace `text` with `data[start:end]`, stripped of whitespace and truncated to MAX_FIELD_BYTES."""
    start, end = strip_whitespace(data, start, end)
    set_text(heap, text, data, start, min(end, start + MAX_FIELD_BYTES))


def encode_command(name: str) -> int:
    """Return the value of `parse_command` for the command `name`."""
    return int.from_bytes(name.lower().encode())


@jit_helper
def parse_command(line: Array) -> tuple[int, int]:
    """Return the first word of `line` as a big-endian integer in lower case (0 if over 4 bytes), and its end offset."""
    command, offset = 0, 0
    while read_u8(line, offset) > 32:
        if offset == 4:
            return 0, offset
        command, offset = command << 8 | to_lower(read_u8(line, offset)), offset + 1
    return command, offset


@jit_helper
def parse_reply_code(line: Array) -> int:
    """Return the three-digit code at the start of an FTP or SMTP reply `line`, or 0 if it has none."""
    code = parse_integer(line, 0, 3, 10)
    return code if code >= 100 and read_u8(line, 3) in (32, 45, 13, 10) else 0


@jit_helper
def is_tls_handshake(data: Array) -> bool:
    """Return whether `data` starts with a TLS handshake record or an SSLv2-compatible ClientHello."""
    return read_be16(data, 0) == 0x1603 or (read_u8(data, 0) >= 0x80 and read_be16(data, 2) == 0x0103)


@jit_helper
def emit_login(cursor: Record, heap: Array, logins: Array, service: bytes, is_success: bool) -> int:
    """Emit a row of the LOGIN pool `logins`, and return its index."""
    index = open_row(cursor, logins)
    append_literal(heap, logins[index].service, service)
    logins[index].success = is_success
    emit_row(cursor, logins, index)
    return index
