"""Detect error replies in protocols that are targets of name, path and password enumeration."""

from sensord.capture.wire import read_be16, read_be32, read_be64, read_u8
from sensord.jit import Array, jit_helper

_NXDOMAIN = 3
_HTTP, _ERR, _WRONG, _SMB, _SMB2, _NO = map(
    int.from_bytes, (b"HTTP", b"-ERR", b"-WRO", b"\xffSMB", b"\xfeSMB", b" NO ")
)
_FATAL, _INCORRECT = int.from_bytes(b"SFAT"), int.from_bytes(b"ncorrect")
_LOGON_FAILURE = 0x6D0000C0  # little-endian on the wire
_INVALID_CREDENTIALS = 0x0A0131  # LDAP's result code 49
_KERBEROS_ERROR, _UNKNOWN_PRINCIPAL, _PREAUTH_FAILED = 0x7E, 6, 24


@jit_helper(forceinline=True)
def is_name_error(reply: Array) -> bool:
    return read_u8(reply, 3) & 15 == _NXDOMAIN


@jit_helper
def is_error_reply(reply: Array) -> bool:
    first_word = read_be32(reply, 0)
    offset = 9 if first_word == _HTTP else 0  # a status of 4xx or 5xx, in HTTP, FTP or SMTP
    if (
        52 <= read_u8(reply, offset) <= 53
        and 48 <= read_u8(reply, offset + 1) <= 57
        and read_u8(reply, offset + 3) == 32
    ):
        return 48 <= read_u8(reply, offset + 2) <= 57
    if first_word == _HTTP:
        return False
    if read_be32(reply, 4) in (_SMB, _SMB2):
        return read_be32(reply, 9 if read_be32(reply, 4) == _SMB else 12) == _LOGON_FAILURE
    return (
        first_word in (_ERR, _WRONG)  # POP3 and Redis
        or (read_be16(reply, 4) == 0xFF15 and read_u8(reply, 6) == 4)  # MySQL's 1045
        or (read_u8(reply, 0) == 69 and read_be32(reply, 5) == _FATAL)  # PostgreSQL
        or (len(reply) < 256 and _contains_login_failure(reply))
    )


@jit_helper
def _contains_login_failure(reply: Array) -> bool:
    """Search `reply` for the failure codes of IMAP, Telnet, LDAP and Kerberos, whose offsets vary."""
    is_ldap, is_kerberos = read_u8(reply, 0) == 0x30, _KERBEROS_ERROR in (read_u8(reply, 0), read_u8(reply, 4))
    for offset in range(min(len(reply), 80)):
        byte = reply[offset]
        if (byte == 32 and offset < 10 and read_be32(reply, offset) == _NO) or (
            byte == 110 and read_be64(reply, offset) == _INCORRECT
        ):
            return True
        if is_ldap and offset < 24 and read_be32(reply, offset) >> 8 == _INVALID_CREDENTIALS:
            return True
        if is_kerberos and read_be32(reply, offset) == 0xA6030201:
            return read_u8(reply, offset + 4) in (_UNKNOWN_PRINCIPAL, _PREAUTH_FAILED)
    return False
