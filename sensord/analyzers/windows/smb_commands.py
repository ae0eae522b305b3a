"""Decode the commands of SMB 1 (MS-CIFS, MS-SMB) and of SMB 2 and 3 (MS-SMB2) into one form."""

from typing import NamedTuple

from sensord.analyzers.scanning import has_prefix
from sensord.analyzers.schema import MISSING
from sensord.analyzers.windows.fields import MAX_STRING_BYTES, read_le32, read_le64
from sensord.capture.wire import read_le16, read_u8
from sensord.jit import Array, jit_helper

SMB1_HEADER_BYTES, SMB2_HEADER_BYTES = 32, 64
STATUS_PENDING, STATUS_BUFFER_OVERFLOW, STATUS_MORE_PROCESSING_REQUIRED = 0x103, 0x80000005, 0xC0000016
DISK, PIPE, PRINT = 1, 2, 3  # share types
RELATED = -1  # the `file_key` that refers to the file of the previous command in a compound
# Values of `Command.kind`. LEGACY_LOGON is a session setup request without a security token. Only SMB 1 has
# DELETE_PATH and RENAME_PATH, which name a file without opening it.
OTHER, SESSION_SETUP, LEGACY_LOGON, TREE_CONNECT, TREE_DISCONNECT, CREATE = range(6)
CLOSE, READ, WRITE, TRANSACT, DELETE, RENAME, DELETE_PATH, RENAME_PATH = range(6, 14)
_FSCTL_PIPE_TRANSCEIVE, _TRANS_TRANSACT_NMPIPE = 0x0011C017, 0x26
_ANDX_COMMANDS = (0x24, 0x2D, 0x2E, 0x2F, 0x73, 0x74, 0x75, 0xA2)
_KEY_MULTIPLIER = 0x1E3779B97F4A7C15  # combines two identifiers into one key


class Command(NamedTuple):
    """Offsets refer to the whole message. A field that does not apply to `kind` is MISSING."""

    kind: int
    version: int
    is_response: bool
    is_utf16: bool
    status: int
    message_key: int  # equal in a request and its response
    session_id: int
    tree_key: int
    file_key: int
    start: int  # of the security token, user name, path, service name or data
    end: int
    second_start: int  # of the domain name, file system name or new path
    second_end: int
    share_type: int
    access_mask: int
    options: int
    disposition: int  # in a response, the action taken
    size: int
    times_offset: int  # of four FILETIMEs: creation, access, modification, change
    next_offset: int  # of the next command in the compound; 0 if there is none


@jit_helper
def _locate_string(message: Array, start: int, is_utf16: bool) -> tuple[int, int, int]:
    """Return the bounds of the aligned, NUL-terminated SMB 1 string at `start`, and the offset after its terminator."""
    width = 1 + is_utf16
    start = end = start + start % width
    while end < start + MAX_STRING_BYTES and (read_le16(message, end) if is_utf16 else read_u8(message, end)):
        end += width
    return start, end, end + width


@jit_helper
def decode_smb1_command(message: Array, offset: int) -> Command:
    """Decode the first command of `message` (uint8) if `offset` is 0, else the one after the AndX block at `offset`."""
    code, block = (
        (read_u8(message, offset), read_le16(message, offset + 2))
        if offset
        else (read_u8(message, 4), SMB1_HEADER_BYTES)
    )
    word_count, words = read_u8(message, block), block + 1
    payload = words + 2 * word_count + 2
    is_response, is_utf16, status = read_u8(message, 9) >= 0x80, read_u8(message, 11) >= 0x80, read_le32(message, 5)
    has_next = code in _ANDX_COMMANDS and word_count >= 2 and read_u8(message, words) != 0xFF
    has_next = has_next and words < read_le16(message, words + 2) < len(message)
    if has_next and status != STATUS_MORE_PROCESSING_REQUIRED:
        status = 0  # the status is that of the last command
    kind, file_key = OTHER, read_le16(message, words + 4)
    start = end = second_start = second_end = string_offset = MISSING
    share_type = access_mask = options = disposition = size = times_offset = MISSING
    if code == 0x73:
        kind = SESSION_SETUP
        if word_count == (4 if is_response else 12):
            start, end = payload, payload + read_le16(message, words + (6 if is_response else 14))
        elif word_count in (10, 13) and not is_response:
            kind, string_offset = LEGACY_LOGON, payload + read_le16(message, words + 14)
            string_offset += read_le16(message, words + 16) * (word_count == 13)
    elif code == 0x75:
        kind, string_offset = TREE_CONNECT, payload + read_le16(message, words + 6)
        if is_response:
            start, end, following = _locate_string(message, payload, False)
            second_start, second_end, _ = _locate_string(message, following, is_utf16)
            string_offset = MISSING
            share_type = (
                PIPE if has_prefix(message, start, b"IPC") else PRINT if read_u8(message, start) == 76 else DISK
            )
    elif code == 0x71:
        kind = TREE_DISCONNECT
    elif code in (0xA2, 0x2D):
        kind, string_offset = CREATE, MISSING if is_response else payload
        if code == 0x2D:
            size = read_le32(message, words + 12)
        elif is_response:
            file_key, disposition = read_le16(message, words + 5), read_le32(message, words + 7)
            times_offset, size = words + 11, read_le64(message, words + 55)
        else:
            access_mask, disposition = read_le32(message, words + 15), read_le32(message, words + 35)
            options = read_le32(message, words + 39)
    elif code == 0x04:
        kind, file_key = CLOSE, read_le16(message, words)
    elif code == 0x2E:
        kind = READ
        if is_response and word_count:
            start = read_le16(message, words + 12)
            end = start + read_le16(message, words + 10)
    elif code == 0x2F and not is_response:
        kind, start = WRITE, read_le16(message, words + 22)
        end = start + read_le16(message, words + 20)
        start += 2 * (read_le16(message, words + 14) & 0xC == 0xC)  # a raw pipe message starts with its length
    elif (
        code == 0x25 and word_count >= 10 and (is_response or read_le16(message, words + 28) == _TRANS_TRANSACT_NMPIPE)
    ):
        count_offset = words + (12 if is_response else 22)
        kind, file_key, start = TRANSACT, read_le16(message, words + 30), read_le16(message, count_offset + 2)
        end = start + read_le16(message, count_offset)
    elif code in (0x06, 0x07) and not is_response:
        kind, string_offset = DELETE_PATH if code == 0x06 else RENAME_PATH, payload + 1
    if string_offset != MISSING:
        start, end, following = _locate_string(message, string_offset, is_utf16)
        second_start, second_end, _ = _locate_string(message, following + (kind == RENAME_PATH), is_utf16)
    message_key = read_le16(message, 26) << 16 | read_le16(message, 30)
    return Command(
        kind, 1, is_response, is_utf16, status, message_key, read_le16(message, 28),
        read_le16(message, 24), file_key, start, end, second_start, second_end, share_type, access_mask, options,
        disposition, size, times_offset, words if has_next else 0,
    )  # fmt: skip


@jit_helper
def decode_smb2_command(message: Array, offset: int) -> Command:
    """Decode the command whose header is at `offset` in `message` (uint8)."""
    code, body, is_response = (
        read_le16(message, offset + 12),
        offset + SMB2_HEADER_BYTES,
        read_u8(message, offset + 16) & 1 != 0,
    )
    status = read_le32(message, offset + 8) if is_response else 0
    kind, file_id, start, length = OTHER, body + 16, 0, 0
    share_type = access_mask = options = disposition = size = times_offset = MISSING
    if code == 1:
        descriptor = body + (4 if is_response else 12)
        kind, start, length = SESSION_SETUP, read_le16(message, descriptor), read_le16(message, descriptor + 2)
    elif code == 3:
        kind, share_type = TREE_CONNECT, read_u8(message, body + 2)
        if not is_response:
            start, length = read_le16(message, body + 4), read_le16(message, body + 6)
    elif code == 4:
        kind = TREE_DISCONNECT
    elif code == 5 and is_response:
        kind, file_id, disposition = CREATE, body + 64, read_le32(message, body + 4)
        times_offset, size = body + 8, read_le64(message, body + 48)
    elif code == 5:
        kind, start, length = CREATE, read_le16(message, body + 44), read_le16(message, body + 46)
        access_mask, disposition = read_le32(message, body + 24), read_le32(message, body + 36)
        options = read_le32(message, body + 40)
    elif code == 6:
        kind, file_id = CLOSE, body + 8
    elif code == 8:
        kind, start, length = READ, read_u8(message, body + 2), read_le32(message, body + 4) * is_response
    elif code == 9 and not is_response:
        kind, start, length = WRITE, read_le16(message, body + 2), read_le32(message, body + 4)
    elif code == 11 and read_le32(message, body + 4) == _FSCTL_PIPE_TRANSCEIVE:
        descriptor = body + (32 if is_response else 24)
        kind, file_id = TRANSACT, body + 8
        start, length = read_le32(message, descriptor), read_le32(message, descriptor + 4)
    elif code == 17 and not is_response and read_u8(message, body + 2) == 1:  # SET_INFO of a file
        information_class, start = read_u8(message, body + 3), read_le16(message, body + 8)
        if information_class == 10:
            kind, start, length = RENAME, start + 20, read_le32(message, offset + start + 16)
        elif information_class in (13, 64) and read_u8(message, offset + start) & 1:
            kind = DELETE
    if status == STATUS_PENDING or body + 4 > len(message):
        kind = OTHER
    elif status not in (0, STATUS_BUFFER_OVERFLOW, STATUS_MORE_PROCESSING_REQUIRED):
        length = 0
    persistent_id, volatile_id = read_le64(message, file_id), read_le64(message, file_id + 8)
    file_key = RELATED if persistent_id == volatile_id == -1 else persistent_id * _KEY_MULTIPLIER + volatile_id
    session_id = read_le64(message, offset + 40)
    tree_key = session_id * _KEY_MULTIPLIER + read_le32(message, offset + 36)
    if offset and read_u8(message, offset + 16) & 4:  # a related command uses the tree of the first one
        tree_key = read_le64(message, 40) * _KEY_MULTIPLIER + read_le32(message, 36)
    next_offset = offset + read_le32(message, offset + 20)
    return Command(
        kind, 2, is_response, True, status, read_le64(message, offset + 24), session_id, tree_key, file_key,
        offset + start, offset + start + length, MISSING, MISSING, share_type, access_mask, options, disposition, size,
        times_offset, next_offset if body <= next_offset < len(message) else 0,
    )  # fmt: skip
