"""The transaction requests of SMB 1 (MS-CIFS 2.2.4), whose subcommands and sizes reveal exploits such as MS17-010."""

from sensord.analyzers.rows import emit_row, open_row
from sensord.analyzers.schema import Column, RecordType
from sensord.analyzers.windows.fields import read_le32
from sensord.analyzers.windows.smb_commands import SMB1_HEADER_BYTES
from sensord.capture.wire import read_le16, read_u8
from sensord.jit import Array, Record, jit_helper

TRANSACTION, TRANSACTION_SECONDARY, TRANSACTION2, TRANSACTION2_SECONDARY = 0x25, 0x26, 0x32, 0x33
NT_TRANSACT, NT_TRANSACT_SECONDARY = 0xA0, 0xA1

SMB1_TRANSACTION = RecordType(
    "smb1_transaction",
    [
        Column("command", "count"),
        Column("subcommand", "count"),  # missing in a secondary request, or without setup words
        Column("total_data_count", "count"),
    ],
    is_logged=False,
)


@jit_helper
def emit_transaction(cursor: Record, message: Array, rows: Array) -> None:
    """Emit a row to `rows`, the pool of SMB1_TRANSACTION, if the SMB 1 `message` (uint8) is a transaction request."""
    command, words = read_u8(message, 4), SMB1_HEADER_BYTES + 1
    is_nt = command in (NT_TRANSACT, NT_TRANSACT_SECONDARY)
    is_request = read_u8(message, 9) < 0x80 and read_u8(message, SMB1_HEADER_BYTES) >= 8
    if is_request and (is_nt or command in (TRANSACTION, TRANSACTION_SECONDARY, TRANSACTION2, TRANSACTION2_SECONDARY)):
        index = open_row(cursor, rows)
        row = rows[index]
        row.command = command
        row.total_data_count = read_le32(message, words + 7) if is_nt else read_le16(message, words + 2)
        if command == NT_TRANSACT:
            row.subcommand = read_le16(message, words + 36)
        elif command in (TRANSACTION, TRANSACTION2) and read_u8(message, words + 26):
            row.subcommand = read_le16(message, words + 28)
        emit_row(cursor, rows, index)
