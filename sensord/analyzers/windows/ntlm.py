"""NTLM messages (MS-NLMP) inside other protocols: a row per authentication. Challenges and responses are not copied."""

from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.windows.fields import read_le32, set_string
from sensord.capture.wire import read_le16
from sensord.jit import Array, Record, jit_helper

NEGOTIATE, CHALLENGE, AUTHENTICATE = 1, 2, 3  # message types
_MAX_ATTRIBUTES = 32  # read from a challenge's target information
_V1_RESPONSE_BYTES = 24

NTLM = RecordType(
    "ntlm",
    [
        Column("username", "string"),
        Column("hostname", "string"),
        Column("domainname", "string"),
        Column("server_nb_computer_name", "string"),
        Column("server_dns_computer_name", "string"),
        Column("server_tree_name", "string"),
        Column("success", "bool"),
        Column("status", "count", is_logged=False),  # SMB's NTSTATUS, or the status of the next DCE-RPC reply
        Column("version", "count", is_logged=False),  # of the response: 1 or 2; 0 if it is empty (anonymous)
        Column("message_type", "count", is_logged=False),  # of the last message; below AUTHENTICATE, no log-in attempt
        Column("key", "int", is_logged=False),  # identifies a pending row within an SMB connection
    ],
)


@jit_helper
def _set_payload_string(heap: Array, text: Record, message: Array, descriptor: int, is_utf16: bool) -> None:
    """Set `text` to the string whose length and offset are at offset `descriptor`."""
    start = read_le32(message, descriptor + 4)
    set_string(heap, text, message, start, start + read_le16(message, descriptor), is_utf16)


@jit_helper
def parse_ntlm_message(heap: Array, message: Array, row: Record) -> None:
    """Add the names in `message` (uint8, starting with the NTLMSSP signature) to the NTLM `row`."""
    row.message_type = read_le32(message, 8)
    if row.message_type == CHALLENGE and read_le16(message, 22) & 0x80:  # NTLMSSP_NEGOTIATE_TARGET_INFO
        offset = read_le32(message, 44)
        for _ in range(_MAX_ATTRIBUTES):
            attribute, end = read_le16(message, offset), offset + 4 + read_le16(message, offset + 2)
            if attribute == 0:
                break
            if attribute == 1:
                set_string(heap, row.server_nb_computer_name, message, offset + 4, end, True)
            elif attribute == 3:
                set_string(heap, row.server_dns_computer_name, message, offset + 4, end, True)
            elif attribute == 5:
                set_string(heap, row.server_tree_name, message, offset + 4, end, True)
            offset = end
    elif row.message_type == AUTHENTICATE:
        is_utf16, response_length = read_le16(message, 60) & 1 != 0, read_le16(message, 20)
        row.version = (response_length > 0) + (response_length > _V1_RESPONSE_BYTES)
        _set_payload_string(heap, row.domainname, message, 28, is_utf16)
        _set_payload_string(heap, row.username, message, 36, is_utf16)
        _set_payload_string(heap, row.hostname, message, 44, is_utf16)
