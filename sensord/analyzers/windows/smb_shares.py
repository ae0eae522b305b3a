"""The shares and open files of an SMB connection, and their records. File content is never copied.

A connected share or open file is a row that is never emitted; each action on it emits a copy.
"""

from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import TEXT, append_byte, append_literal, copy_text, free_text, get_text
from sensord.analyzers.rows import ROW_QUEUE, discard_row, emit_row, open_row, pop_row, push_row
from sensord.analyzers.scanning import FNV_OFFSET, update_hash
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType
from sensord.analyzers.windows.fields import read_filetime, read_le32, set_string
from sensord.analyzers.windows.keyed_rows import find_row, remove_row
from sensord.analyzers.windows.smb_commands import DISK, PIPE, PRINT, TREE_CONNECT, Command
from sensord.capture.records import SECOND
from sensord.jit import Array, Record, jit_helper

MAX_TREES, MAX_FILES = 64, 256  # per connection, both of open ones and of pending requests; the oldest is dropped
MAX_RECENT_FILES, REPEAT_SECONDS = 128, 180  # per connection: an identical row within this interval is not emitted
FILE_OPEN, FILE_WRITE, FILE_DELETE, FILE_RENAME, PIPE_OPEN, PRINT_OPEN = range(6)  # values of `action_id`
_ACTION_NAMES = ("FILE_OPEN", "FILE_WRITE", "FILE_DELETE", "FILE_RENAME", "PIPE_OPEN", "PRINT_OPEN")
_DELETE_ON_CLOSE = 0x1000

SMB_MAPPING = RecordType(
    "smb_mapping",
    [
        Column("path", "string"),
        Column("service", "string"),
        Column("native_file_system", "string"),
        Column("share_type", "string", labels=Labels("share_type_id", {DISK: "DISK", PIPE: "PIPE", PRINT: "PRINT"})),
        *(Column(name, "int", is_logged=False) for name in ("share_type_id", "version", "key")),
    ],
)

SMB_FILES = RecordType(
    "smb_files",
    [
        Column("fuid", "string"),  # always missing: files in SMB are not analyzed
        Column("action", "enum", labels=Labels("action_id", dict(enumerate(f"SMB::{name}" for name in _ACTION_NAMES)))),
        Column("path", "string"),
        Column("name", "string"),
        Column("size", "count"),
        Column("prev_name", "string"),
        *(Column(f"times.{name}", "time") for name in ("modified", "accessed", "created", "changed")),
        Column("access_mask", "count", is_logged=False),  # DesiredAccess
        Column("create_options", "count", is_logged=False),
        Column("create_action", "count", is_logged=False),  # 0 superseded, 1 opened, 2 created, 3 overwritten
        *(Column(name, "int", is_logged=False) for name in ("action_id", "share_type_id", "version")),
        # The state of an open file; missing in an emitted row
        *(Column(name, "int", is_logged=False) for name in ("key", "response_key", "association_index")),
        *(Column(name, "bool", is_logged=False) for name in ("is_written", "is_closed")),
    ],
)

# `recent_files` has 8 bytes per row: a 32-bit hash, and the Unix second at which it last occurred.
SHARE_STATE = define_struct(
    recent_files=TEXT, pending_trees=ROW_QUEUE, trees=ROW_QUEUE, pending_files=ROW_QUEUE, files=ROW_QUEUE
)


@jit_helper
def apply_tree_command(
    cursor: Record, heap: Array, message: Array, command: Command, state: Record, trees: Array
) -> None:
    """Apply a TREE_CONNECT or TREE_DISCONNECT `command` to the SHARE_STATE `state`. `trees` is a row pool."""
    if command.kind != TREE_CONNECT:
        discard_row(trees, remove_row(trees, state.trees, command.tree_key))
        return
    queue = state.trees if command.is_response else state.pending_trees
    if command.is_response:
        index = remove_row(trees, state.pending_trees, command.message_key)
        if command.status:
            discard_row(trees, index)
            return
        index = index or open_row(cursor, trees)
        discard_row(trees, remove_row(trees, queue, command.tree_key))
        tree, row_index = trees[index], open_row(cursor, trees)
        row = trees[row_index]
        tree.key, tree.share_type_id = command.tree_key, command.share_type
        row.ts, row.share_type_id, row.version = tree.ts, command.share_type, command.version
        copy_text(heap, row.path, tree.path)
        set_string(heap, row.service, message, command.start, command.end, False)
        set_string(heap, row.native_file_system, message, command.second_start, command.second_end, command.is_utf16)
        emit_row(cursor, trees, row_index)
    else:
        index = open_row(cursor, trees)
        trees[index].key = command.message_key
        set_string(heap, trees[index].path, message, command.start, command.end, command.is_utf16)
    push_row(trees, queue, index)
    if queue.length > MAX_TREES:
        cursor.evicted_transactions += 1
        discard_row(trees, pop_row(trees, queue, 0))


@jit_helper
def open_file(cursor: Record, heap: Array, command: Command, state: Record, files: Array, trees: Array) -> int:
    """Return the index of a new SMB_FILES row, without a name, on the share of `command`."""
    index, tree_index = open_row(cursor, files), find_row(trees, state.trees, command.tree_key)
    file = files[index]
    file.size = file.association_index = file.is_written = file.is_closed = 0
    file.version, file.access_mask, file.create_options = command.version, command.access_mask, command.options
    if tree_index:
        file.share_type_id = trees[tree_index].share_type_id
        copy_text(heap, file.path, trees[tree_index].path)
    return index


@jit_helper
def release_file(files: Array, associations: Array, index: int) -> None:
    """Discard the row `index` of `files`, which is in no queue, and its DCE-RPC association. Ignore an `index` of 0."""
    if index:
        discard_row(associations, files[index].association_index)
        files[index].association_index = 0
        discard_row(files, index)


@jit_helper
def store_file(cursor: Record, files: Array, associations: Array, queue: Record, index: int, key: int) -> None:
    """Append row `index` to `queue` with `key`, replacing any row with that key, up to MAX_FILES."""
    release_file(files, associations, remove_row(files, queue, key))
    files[index].key = key
    push_row(files, queue, index)
    if queue.length > MAX_FILES:
        cursor.evicted_transactions += 1
        release_file(files, associations, pop_row(files, queue, 0))


@jit_helper
def _is_repeated(heap: Array, recent_files: Record, row: Record, time: int) -> bool:
    """Record `row` in `recent_files`. Return whether an identical row occurred within REPEAT_SECONDS before `time`."""
    digest, second = FNV_OFFSET, time // SECOND & 0xFFFFFFFF
    for text in (row.path, row.name, row.prev_name):
        for byte in get_text(heap, text):
            digest = update_hash(digest, byte + 0)
    for value in (row.action_id, row.size, row.times_modified, row.times_created, row.times_changed):
        digest = update_hash(update_hash(digest, value & 0xFFFFFFFF), value >> 32)
    entries = get_text(heap, recent_files)
    for offset in range(0, len(entries) - 7, 8):
        if read_le32(entries, offset) == digest:
            previous_second = read_le32(entries, offset + 4)
            for index in range(4):
                entries[offset + 4 + index] = second >> 8 * index & 255
            return second - previous_second < REPEAT_SECONDS
    if len(entries) >= 8 * MAX_RECENT_FILES:
        free_text(heap, recent_files)
    for index in range(8):
        append_byte(heap, recent_files, (digest if index < 4 else second) >> 8 * (index & 3))
    return False


@jit_helper
def emit_action(cursor: Record, heap: Array, state: Record, files: Array, file: Record, action: int, time: int) -> None:
    """Emit a copy of `file` with `action` and `time`, unless it has no name or repeats a recent row."""
    file.action_id = action
    if file.name.length < 0 or (file.times_modified > 0 and _is_repeated(heap, state.recent_files, file, cursor.time)):
        return
    index = open_row(cursor, files)
    row = files[index]
    copy_text(heap, row.path, file.path)
    copy_text(heap, row.name, file.name)
    copy_text(heap, row.prev_name, file.prev_name)
    row.ts, row.action_id, row.size, row.version = time, action, file.size, file.version
    row.times_modified, row.times_accessed = file.times_modified, file.times_accessed
    row.times_created, row.times_changed = file.times_created, file.times_changed
    row.access_mask, row.create_options, row.create_action = file.access_mask, file.create_options, file.create_action
    row.share_type_id = file.share_type_id
    emit_row(cursor, files, index)


@jit_helper
def complete_open(
    cursor: Record, heap: Array, message: Array, command: Command, state: Record, files: Array, file: Record
) -> None:
    """Add the successful CREATE response `command` to `file`, and emit its rows."""
    file.size, file.create_action, offset = max(command.size, 0), command.disposition, command.times_offset
    if offset != MISSING and read_filetime(message, offset + 16) > 0:
        file.times_created, file.times_accessed = read_filetime(message, offset), read_filetime(message, offset + 8)
        file.times_modified, file.times_changed = (
            read_filetime(message, offset + 16),
            read_filetime(message, offset + 24),
        )
    if file.name.length < 0:
        append_literal(heap, file.name, b"<share_root>")
    action = PIPE_OPEN if file.share_type_id == PIPE else PRINT_OPEN if file.share_type_id == PRINT else FILE_OPEN
    emit_action(cursor, heap, state, files, file, action, file.ts)
    if action == FILE_OPEN and max(file.create_options, 0) & _DELETE_ON_CLOSE:
        emit_action(cursor, heap, state, files, file, FILE_DELETE, file.ts)


@jit_helper
def release_shares(state: Record, files: Array, trees: Array, associations: Array) -> None:
    """Discard every row of the SHARE_STATE `state`."""
    for queue in (state.pending_files, state.files):
        while queue.head:
            release_file(files, associations, pop_row(files, queue, 0))
    for queue in (state.pending_trees, state.trees):
        while queue.head:
            discard_row(trees, pop_row(trees, queue, 0))
