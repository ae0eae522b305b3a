"""SMB 1, 2 and 3 over TCP, with or without a NetBIOS session: log-ins, shares, files, and DCE-RPC in named pipes."""

from sensord.analyzers.analyzer import CLIENT, EITHER, Analyzer, Signature
from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import copy_text, free_text
from sensord.analyzers.rows import OVERFLOW, ROW_QUEUE, emit_row, open_row, pop_row, push_row
from sensord.analyzers.schema import MISSING
from sensord.analyzers.streams import DATA, END, NEED_MORE, Context, apply_result, get_data, read_next
from sensord.analyzers.windows.authentication import AUTHENTICATION, finish_authentication, parse_security_token
from sensord.analyzers.windows.dce_rpc import (
    RPC_RECORD_TYPES,
    RPC_STATE,
    RpcPools,
    finish_calls,
    measure_pdu,
    open_association,
    parse_pipe_data,
)
from sensord.analyzers.windows.fields import set_string
from sensord.analyzers.windows.keyed_rows import find_row, remove_row
from sensord.analyzers.windows.ntlm import AUTHENTICATE
from sensord.analyzers.windows.smb_commands import (
    CLOSE,
    CREATE,
    DELETE,
    DELETE_PATH,
    DISK,
    LEGACY_LOGON,
    PIPE,
    READ,
    RELATED,
    RENAME,
    RENAME_PATH,
    SESSION_SETUP,
    SMB1_HEADER_BYTES,
    STATUS_MORE_PROCESSING_REQUIRED,
    TRANSACT,
    TREE_CONNECT,
    TREE_DISCONNECT,
    WRITE,
    Command,
    decode_smb1_command,
    decode_smb2_command,
)
from sensord.analyzers.windows.smb_shares import (
    FILE_DELETE,
    FILE_RENAME,
    FILE_WRITE,
    SHARE_STATE,
    SMB_FILES,
    SMB_MAPPING,
    apply_tree_command,
    complete_open,
    emit_action,
    open_file,
    release_file,
    release_shares,
    store_file,
)
from sensord.analyzers.windows.smb_transactions import SMB1_TRANSACTION, emit_transaction
from sensord.capture.records import TCP
from sensord.capture.wire import read_be32, read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PARSED_BYTES = 68 << 10  # per message: the largest DCE-RPC PDU and its headers
MAX_COMMANDS = 64  # per compound
MAX_PENDING_LOGONS = 256  # per connection
_BULK_HEADER_BYTES = 256  # parsed of a read or write on a disk share; the rest is skipped without buffering
_SMB1, _SMB2, _ENCRYPTED, _COMPRESSED = 0xFF, 0xFE, 0xFD, 0xFC  # the first byte of a message
_PREFIX_BYTES = 8  # the session header and the protocol identifier

_STATE = define_struct(shares=SHARE_STATE, rpc=RPC_STATE, logon=AUTHENTICATION, pending_logons=ROW_QUEUE)


@kernel
def _analyze_connections(
    context: Context,
    states: Array,
    files: Array,
    trees: Array,
    transactions: Array,
    calls: Array,
    associations: Array,
    ntlm: Array,
    kerberos: Array,
) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count]; the rest are row pools."""
    cursor, heap, pools = context.cursors[0], context.heap, RpcPools(calls, associations, ntlm, kerberos)
    while read_next(context):
        state, data = states[cursor.connection_index], get_data(context)
        if cursor.event == END:
            while state.pending_logons.head:
                emit_row(cursor, ntlm, pop_row(ntlm, state.pending_logons, 0))
            emit_row(cursor, kerberos, state.logon.kerberos_index)
            finish_calls(cursor, state.rpc, pools)
            release_shares(state.shares, files, trees, associations)
        result, parsed_length = _frame_message(cursor, data, state.shares, trees)
        message, offset, file_index = data[4:parsed_length], 0, 0
        if read_u8(message, 0) == _SMB1:
            emit_transaction(cursor, message, transactions)
        for _ in range(MAX_COMMANDS if len(message) > SMB1_HEADER_BYTES else 0):
            command = _decode_command(message, offset)
            if command.kind in (SESSION_SETUP, LEGACY_LOGON):
                _apply_session_setup(cursor, heap, message, command, state, ntlm, kerberos)
            elif command.kind in (TREE_CONNECT, TREE_DISCONNECT):
                apply_tree_command(cursor, heap, message, command, state.shares, trees)
            elif command.kind >= CREATE:
                file_index = _apply_file_command(
                    cursor, heap, message, command, state.shares, files, trees, associations, file_index
                )
                if (
                    file_index > OVERFLOW
                    and READ <= command.kind <= TRANSACT
                    and files[file_index].share_type_id == PIPE
                ):
                    _forward_pipe_data(cursor, heap, message, command, state.rpc, files[file_index], pools)
            offset = command.next_offset
            if not offset:
                break
        cursor.truncated_messages += offset != 0
        apply_result(context, result)


@jit_helper
def _decode_command(message: Array, offset: int) -> Command:
    if read_u8(message, 0) == _SMB1:
        return decode_smb1_command(message, offset)
    return decode_smb2_command(message, offset)


@jit_helper
def _is_message_start(data: Array, offset: int) -> bool:
    return (
        read_u8(data, offset) == 0
        and read_be32(data, offset + 4) & 0xFCFFFFFF == 0xFC534D42
        and read_be32(data, offset) >= 4
    )


@jit_helper
def _frame_message(cursor: Record, data: Array, state: Record, trees: Array) -> tuple[int, int]:
    """Return the result for `apply_result`, and the number of leading bytes of `data` to parse as a message."""
    if not _is_message_start(data, 0):  # NetBIOS session control, or the rest of a message after a gap
        offset = 0
        while cursor.event == DATA and offset + _PREFIX_BYTES <= len(data) and not _is_message_start(data, offset):
            offset += 1
        return offset, 0
    length = 4 + read_be32(data, 0)
    if read_u8(data, 4) in (_ENCRYPTED, _COMPRESSED):
        return length, 0
    parsed_length, is_bulk = min(length, MAX_PARSED_BYTES), False
    if min(length, len(data)) >= _BULK_HEADER_BYTES:
        command = _decode_command(data[4:length], 0)
        is_bulk = command.kind in (READ, WRITE)
        is_single = read_u8(data, 37) == 0xFF if command.version == 1 else read_be32(data, 24) == 0
        tree_index = find_row(trees, state.trees, command.tree_key) if is_bulk and is_single else 0
        if tree_index and trees[tree_index].share_type_id == DISK:
            parsed_length = _BULK_HEADER_BYTES
    if len(data) < parsed_length and cursor.event == DATA:
        return NEED_MORE, 0
    cursor.truncated_messages += length > MAX_PARSED_BYTES and not is_bulk
    return length, parsed_length


@jit_helper
def _apply_session_setup(
    cursor: Record, heap: Array, message: Array, command: Command, state: Record, ntlm: Array, kerberos: Array
) -> None:
    """Add `command` to the log-ins of the _STATE `state`. `ntlm` and `kerberos` are row pools.

    Log-ins may be interleaved, so an NTLM row is queued by message key until the response, then by session ID.
    """
    logon, pending = state.logon, state.pending_logons
    key, next_key = ~command.session_id, command.message_key
    if command.is_response:
        key, next_key = next_key, key
    logon.ntlm_index, success = remove_row(ntlm, pending, key), MISSING
    if command.kind == LEGACY_LOGON:
        logon.ntlm_index = logon.ntlm_index or open_row(cursor, ntlm)
        row = ntlm[logon.ntlm_index]
        row.message_type = AUTHENTICATE
        set_string(heap, row.username, message, command.start, command.end, command.is_utf16)
        set_string(heap, row.domainname, message, command.second_start, command.second_end, command.is_utf16)
    else:
        success = parse_security_token(cursor, heap, message[command.start : command.end], logon, ntlm, kerberos)
    if command.is_response and (command.status != STATUS_MORE_PROCESSING_REQUIRED or success == 0):
        finish_authentication(cursor, logon, ntlm, kerberos, int(command.status == 0), command.status)
    elif logon.ntlm_index:
        ntlm[logon.ntlm_index].key = next_key
        push_row(ntlm, pending, logon.ntlm_index)
    if pending.length > MAX_PENDING_LOGONS:
        cursor.evicted_transactions += 1
        emit_row(cursor, ntlm, pop_row(ntlm, pending, 0))


@jit_helper
def _apply_file_command(
    cursor: Record,
    heap: Array,
    message: Array,
    command: Command,
    state: Record,
    files: Array,
    trees: Array,
    associations: Array,
    previous_index: int,
) -> int:
    """Apply `command` to the SHARE_STATE `state`. Return the index of the open or pending file it refers to, or 0.

    `previous_index` is that result for the previous command of the compound.
    """
    kind, index = command.kind, 0
    if command.is_response:
        if kind == CREATE:
            index = remove_row(files, state.pending_files, command.message_key)
            is_open = index and not command.status
            if is_open:
                complete_open(cursor, heap, message, command, state, files, files[index])
            if is_open and not files[index].is_closed:
                store_file(cursor, files, associations, state.files, index, command.file_key)
            else:
                release_file(files, associations, index)
            return 0
        index = state.files.head if kind in (READ, TRANSACT) else 0
        while index and files[index].response_key != command.message_key:
            index = files[index].next
        return index

    has_path = kind in (CREATE, DELETE_PATH, RENAME_PATH)
    if not has_path:
        index = previous_index if command.file_key == RELATED else find_row(files, state.files, command.file_key)
    is_rpc = kind == TRANSACT or (kind == WRITE and measure_pdu(message, command.start) == command.end - command.start)
    if has_path or (is_rpc and not index):  # a pipe may have been opened before the capture started
        index = open_file(cursor, heap, command, state, files, trees)
        if has_path:
            set_string(heap, files[index].name, message, command.start, command.end, command.is_utf16)
        if kind == CREATE:
            store_file(cursor, files, associations, state.pending_files, index, command.message_key)
        elif is_rpc:
            store_file(cursor, files, associations, state.files, index, command.file_key)
    if not index:
        return 0
    file, action = files[index], MISSING
    is_pending = not has_path and find_row(files, state.files, file.key) != index
    if is_rpc and command.start < command.end and file.share_type_id == MISSING:
        file.share_type_id = PIPE
    if kind in (READ, TRANSACT):
        file.response_key = command.message_key
    elif kind == WRITE and file.share_type_id != PIPE and not file.is_written:
        action, file.is_written = FILE_WRITE, 1
    elif kind in (DELETE, DELETE_PATH):
        action = FILE_DELETE
    elif kind in (RENAME, RENAME_PATH):
        start, end = (command.start, command.end) if kind == RENAME else (command.second_start, command.second_end)
        action = FILE_RENAME
        copy_text(heap, file.prev_name, file.name)
        set_string(heap, file.name, message, start, end, command.is_utf16)
    if action != MISSING:
        emit_action(cursor, heap, state, files, file, action, cursor.time)
    if action == FILE_RENAME and is_pending:  # its FILE_OPEN is yet to be emitted
        copy_text(heap, file.name, file.prev_name)
    free_text(heap, file.prev_name)
    if kind == CLOSE and is_pending:
        file.is_closed = 1
    elif kind in (CLOSE, DELETE_PATH, RENAME_PATH):
        release_file(files, associations, index if has_path else remove_row(files, state.files, file.key))
        return 0
    return index


@jit_helper
def _forward_pipe_data(
    cursor: Record, heap: Array, message: Array, command: Command, state: Record, file: Record, pools: RpcPools
) -> None:
    """Pass the data of `command` on the pipe `file` to DCE-RPC. `state` is an RPC_STATE."""
    if command.start >= command.end:
        return
    file.association_index = file.association_index or open_association(cursor, state, pools.associations)
    association = pools.associations[file.association_index]
    buffer = association.server_buffer if command.is_response else association.client_buffer
    parse_pipe_data(cursor, heap, message[command.start : command.end], buffer, state, association, pools)
    if command.end > len(message):  # the rest of the PDU is missing
        free_text(heap, buffer)


ANALYZER = Analyzer(
    "smb",
    _analyze_connections,
    _STATE,
    [SMB_FILES, SMB_MAPPING, SMB1_TRANSACTION, *RPC_RECORD_TYPES],
    [
        Signature(TCP, EITHER, rb"\x00...[\xfc-\xff]SMB", matches_midstream=True),
        Signature(TCP, CLIENT, rb"\x81\x00\x00.\x20[A-P]{16}"),  # a NetBIOS session request
    ],
)
