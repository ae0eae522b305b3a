"""The FTP control connection (RFC 959, RFC 2428): a row per file or data channel command, and login attempts.

Only the arguments and reply texts of the commands in _LOGGED_COMMANDS are logged, so passwords and tokens are not.
"""

import posixpath
import re
from contextlib import suppress
from ipaddress import ip_address

from sensord.analyzers.analyzer import CLIENT, SERVER, Analyzer, Signature
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.connections import define_struct
from sensord.analyzers.event_loop import dispatch_events
from sensord.analyzers.heap import TEXT, append_byte, append_literal, append_text, copy_text, free_text, get_text
from sensord.analyzers.lines import (
    LOGIN,
    MAX_FIELD_BYTES,
    emit_login,
    encode_command,
    find_line_end,
    is_tls_handshake,
    parse_command,
    parse_reply_code,
    set_line_text,
)
from sensord.analyzers.rate_limits import RateLimiter
from sensord.analyzers.rows import ROW_QUEUE, discard_row, emit_row, open_row, pop_row, push_row
from sensord.analyzers.scanning import find_byte, find_ignoring_case, parse_integer
from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.analyzers.streams import END, GAP, REJECT, Context, hand_over
from sensord.capture.records import TCP
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper, kernel

MAX_PENDING_COMMANDS = 64  # per connection
MAX_RESOLVED_PER_SECOND = 2000  # rows; later ones keep `arg` as sent, and have no data channel
_FILE_COMMANDS = ("APPE", "DELE", "RETR", "STOR", "STOU")
_COMMAND_NAMES = {encode_command(name): name for name in (*_FILE_COMMANDS, "PORT", "PASV", "EPRT", "EPSV")}
_LOGGED_COMMANDS = tuple(_COMMAND_NAMES)
_SMTP_COMMANDS = tuple(map(encode_command, ("EHLO", "HELO", "LHLO", "MAIL")))
_USER, _PASS, _CWD, _CDUP, _PWD = map(encode_command, ("USER", "PASS", "CWD", "CDUP", "PWD"))
_HOST_PORT = re.compile(",".join([r" *([0-9]{1,3})"] * 6))
_EXTENDED_HOST_PORT = re.compile(r"([!-~])[12]?\1([0-9A-Fa-f:.]*)\1([0-9]{1,5})\1")
_DATA_CHANNEL_COLUMNS = {"passive": "bool", "orig_h": "addr", "resp_h": "addr", "resp_p": "port"}


def _parse_data_channel(command: str, text: str, client: str, server: str) -> tuple[object, ...]:
    """Return the _DATA_CHANNEL_COLUMNS that `text`, the argument of `command` or its reply, announces."""
    is_passive, host, port = command in ("PASV", "EPSV"), "", 0
    if command in ("PORT", "PASV") and (match := _HOST_PORT.search(text)):
        host, port = ".".join(str(int(part)) for part in match.groups()[:4]), int(match[5]) * 256 + int(match[6])
    elif command in ("EPRT", "EPSV") and (match := _EXTENDED_HOST_PORT.search(text)):
        host, port = match[2] or server, int(match[3])
    with suppress(ValueError):
        if 0 < port < 1 << 16:
            return is_passive, client if is_passive else server, str(ip_address(host)), port
    return (None,) * len(_DATA_CHANNEL_COLUMNS)


def _format_url(server: str, directory: str | None, argument: str) -> str:
    path = posixpath.normpath(posixpath.join(directory or ".", argument))
    host = f"[{server}]" if ":" in server else server
    return f"ftp://{host}/{path.lstrip('/') if path.startswith('/') else './' + path}"


class _ArgumentResolver:
    """Replaces file arguments with URLs, and fills the `data_channel` columns."""

    def __init__(self) -> None:
        self._limiter = RateLimiter(MAX_RESOLVED_PER_SECOND)
        self.limiters = {"rate_limited_ftp_commands": self._limiter}

    def __call__(self, batches: dict[str, RecordBatch]) -> None:
        batch, arguments, channels = batches["ftp"], [], []
        indices = self._limiter.select_rows(batch.rows["ts"])
        if not len(indices):
            return
        selected, names = batch[indices], ("command_key", "arg", "reply_msg", "cwd", "id.orig_h", "id.resp_h")
        for key, argument, reply, directory, client, server in zip(*map(selected.get_values, names), strict=True):
            command = _COMMAND_NAMES[key]
            has_url = command in _FILE_COMMANDS and (argument or command == "STOU")  # only it needs no argument
            arguments.append(_format_url(server, directory, argument or "") if has_url else argument)
            announcement = (reply if "SV" in command else argument) or ""
            channels.append(_parse_data_channel(command, announcement, client, server))
        selected.set_values("arg", arguments)
        for name, values in zip(_DATA_CHANNEL_COLUMNS, zip(*channels, strict=True), strict=True):
            selected.set_values(f"data_channel.{name}", values)
        batch.rows[indices], batch.text = selected.rows, selected.text


FTP = RecordType(
    "ftp",
    [
        Column("user", "string"),
        Column("command", "string", labels=Labels("command_key", _COMMAND_NAMES)),
        Column("arg", "string"),
        Column("file_size", "count"),
        Column("reply_code", "count"),
        Column("reply_msg", "string"),
        *(Column(f"data_channel.{name}", zeek_type) for name, zeek_type in _DATA_CHANNEL_COLUMNS.items()),
        Column("cwd", "string", is_logged=False),
        Column("command_key", "count", is_logged=False),
    ],
    create_postprocessor=_ArgumentResolver,
)

# `multiline_code` is the code of the multi-line reply in progress, or 0.
_STATE = define_struct(user=TEXT, cwd=TEXT, pending=ROW_QUEUE, multiline_code="i8", has_command="?", has_gap="?")


@kernel
def _analyze_connections(context: Context, states: Array, rows: Array, logins: Array) -> None:
    """Parse the queued connections. `states` is _STATE [connection_count]; the pools are those of FTP and LOGIN."""
    dispatch_events(context, states, _parse_event, (rows, logins))


@jit_helper
def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array, logins: Array) -> int:
    if cursor.event in (END, GAP):  # after a gap, replies cannot be matched with the pending commands
        state.multiline_code, state.has_gap = 0, True
        while state.pending.head:
            _finish_command(cursor, state, rows)
        return 0
    if is_tls_handshake(data):
        hand_over(cursor)
        return 0
    end = find_line_end(cursor, data)
    if end and cursor.is_client:
        return _parse_request(cursor, heap, data[:end], state, rows)
    if end:
        _parse_reply(cursor, heap, data[:end], state, rows, logins)
    return end


@jit_helper
def _finish_command(cursor: Record, state: Record, rows: Array) -> None:
    """Emit or discard the oldest pending command."""
    index = pop_row(rows, state.pending, 0)
    if rows[index].command_key in _LOGGED_COMMANDS:
        emit_row(cursor, rows, index)
    else:
        discard_row(rows, index)


@jit_helper
def _parse_request(cursor: Record, heap: Array, line: Array, state: Record, rows: Array) -> int:
    command, start = parse_command(line)
    if command in _SMTP_COMMANDS and not state.has_command:
        return REJECT
    if not start:
        return len(line)
    state.has_command = True
    if command == _USER:  # a proxy accepts user:password@host
        colon = find_byte(line, start, len(line), ord(":"))
        set_line_text(heap, state.user, line, start, len(line) if colon < 0 else colon)
    index = open_row(cursor, rows)
    row = rows[index]
    row.command_key = command
    if state.user.length > 0:
        copy_text(heap, row.user, state.user)
    if (command in _LOGGED_COMMANDS or command == _CWD) and len(line) > start + 2:
        url_start, at_sign = find_ignoring_case(line, start, len(line), b"://") + 3, len(line)
        while url_start > start and at_sign >= url_start and read_u8(line, at_sign) != ord("@"):
            at_sign -= 1
        has_userinfo = start < url_start <= at_sign  # a proxy accepts ftp://user:password@host/path
        set_line_text(heap, row.arg, line, at_sign + 1 if has_userinfo else start, len(line))
        copy_text(heap, row.cwd, state.cwd)
    push_row(rows, state.pending, index)
    if state.pending.length > MAX_PENDING_COMMANDS:
        cursor.evicted_transactions += 1
        _finish_command(cursor, state, rows)
    return len(line)


@jit_helper
def _parse_reply(cursor: Record, heap: Array, line: Array, state: Record, rows: Array, logins: Array) -> None:
    code = parse_reply_code(line)
    if not code or state.multiline_code not in (0, code):
        return
    state.multiline_code = code if read_u8(line, 3) == ord("-") else 0
    if state.multiline_code or code == 220 or not state.pending.head:
        return
    row = rows[state.pending.head]
    command, row.reply_code = row.command_key, code
    may_echo_secret = find_ignoring_case(line, 0, len(line), b"pass ") >= 0 or (state.has_gap and code >= 500)
    if command in _LOGGED_COMMANDS and not may_echo_secret:
        set_line_text(heap, row.reply_msg, line, 4, len(line))
    if code < 200:
        size_end = size_start = find_ignoring_case(line, 0, len(line), b" bytes")
        while ord("0") <= read_u8(line, size_start - 1) <= ord("9"):
            size_start -= 1
        row.file_size = parse_integer(line, size_start, size_end, 10)
        return
    if command in (_USER, _PASS) and code in (230, 530):
        copy_text(heap, logins[emit_login(cursor, heap, logins, b"ftp", code == 230)].user, row.user)
    elif command == _PWD and code == 257:
        start = find_byte(line, 0, len(line), ord('"')) + 1
        set_line_text(heap, state.cwd, line, start, max(start, find_byte(line, start, len(line), ord('"'))))
    elif command in (_CWD, _CDUP) and code < 300:
        argument = get_text(heap, row.arg)
        if read_u8(argument, 0) == ord("/") or state.cwd.length > MAX_FIELD_BYTES:
            free_text(heap, state.cwd)
        if state.cwd.length > 0:
            append_byte(heap, state.cwd, ord("/"))
        append_text(heap, state.cwd, argument, 0, len(argument))
        if command == _CDUP:
            append_literal(heap, state.cwd, b"..")
    _finish_command(cursor, state, rows)


ANALYZER = Analyzer(
    "ftp",
    _analyze_connections,
    _STATE,
    [FTP, LOGIN],
    [Signature(TCP, SERVER, rb"220[ \-\r]"), Signature(TCP, CLIENT, rb"[Uu][Ss][Ee][Rr] ", (21,))],
)
