"""Recognize sessions with web shells and HTTP tunnels: opaque requests to a script that nothing links to."""

import numpy as np

from sensord.analyzers.http_record import COMMON_HEADERS
from sensord.analyzers.scanning import compile_literals, contains_literal, has_prefix
from sensord.capture.wire import read_be16, read_u8
from sensord.detect.web.decoding import BASE64_DIGITS
from sensord.detect.web.scoring import get_field, hash_bytes
from sensord.jit import Array, Record, jit_helper

NO_SESSION, SHELL, TUNNEL = range(3)
MIN_OPAQUE_BYTES = 32
MIN_SHELL_REQUESTS = 3  # twice as many for a path without a script's extension
MIN_REPLY_SPREAD = 32  # bytes between the shortest and the longest reply; acknowledgements of uploads vary less
MIN_TUNNEL_POLLS = 3
_AUTHORIZATION_BIT = 1 << COMMON_HEADERS.index("authorization")
_SCRIPT_EXTENSIONS = compile_literals(b".php|.jsp|.asp|.ashx|.asmx|.cfm|phtml")
_COMMAND_OUTPUTS = compile_literals(
    b") gid=|root:x:0:0:|root:*:0:0:|nt authority\\system|microsoft windows [version|volume serial number is"
    b"|windows ip configuration|; for 16-bit app support"
)
_VIEW_STATE, _TEXT_TYPES = compile_literals(b"__viewstate"), compile_literals(b"urlencoded|text/html")

SCRIPT = np.dtype(
    [
        *((name, "i8") for name in ("key", "client_hash", "header_hash", "body_hash", "first_seen", "last_seen")),
        *((name, "i8") for name in ("request_count", "opaque_count", "poll_count", "shortest_reply", "longest_reply")),
        ("is_ordinary", "?"),  # a page links to it, or several clients use it
    ],
    align=True,
)


@jit_helper
def has_script_extension(path: Array) -> bool:
    return contains_literal(path, len(path) - 5, len(path), _SCRIPT_EXTENSIONS)


@jit_helper
def has_command_output(reply: Array) -> bool:
    """Return whether `reply` has the output of id, whoami, ver, dir or ipconfig, or the start of passwd or win.ini."""
    return contains_literal(reply, 0, len(reply), _COMMAND_OUTPUTS)


@jit_helper
def _is_encoded(body: Array) -> bool:
    """Return whether most of `body` is long base64 or hexadecimal values, and none is the state of an ASP.NET form."""
    run_length = encoded_count = digit_count = separator_count = 0
    for byte in body:
        run_length = run_length + 1 if BASE64_DIGITS[byte] < 64 or byte == ord("%") else 0
        encoded_count += run_length if run_length == MIN_OPAQUE_BYTES else run_length > MIN_OPAQUE_BYTES
        digit_count += ord("0") <= byte <= ord("9")
        separator_count += byte in (ord("%"), ord("+"), ord("_"), ord("-"))
    is_random = 20 * digit_count >= len(body) > 8 * separator_count
    return is_random and encoded_count >= 0.7 * len(body) and not contains_literal(body, 0, len(body), _VIEW_STATE)


@jit_helper
def _is_binary(body: Array) -> bool:
    """Return whether `body` has control characters, and is no multipart form, JPEG, PNG, ZIP or gzip file."""
    control_count = 0
    for byte in body:
        control_count += byte < 9 or 13 < byte < 32
    return 25 * control_count >= len(body) and read_be16(body, 0) not in (0x2D2D, 0xFFD8, 0x8950, 0x504B, 0x1F8B)


@jit_helper
def _is_opaque(body: Array) -> bool:
    """Return whether `body` is ciphertext, or the first message of a tunnelled HTTP or SSH connection."""
    if has_prefix(body, 0, b"SSH-2.0-") or (has_prefix(body, 0, b"GET /") and read_u8(body, len(body) - 1) == 10):
        return True
    return len(body) >= MIN_OPAQUE_BYTES and (_is_binary(body) or _is_encoded(body))


@jit_helper
def may_be_shell_request(row: Record, text: Array, is_script: bool) -> bool:
    """Return whether `row` is for a script or, as for a shell in the server's memory, posts a form or text."""
    if is_script or row.body_sample.length < MIN_OPAQUE_BYTES or row.request_headers & _AUTHORIZATION_BIT:
        return is_script
    content_type = get_field(text, row.request_content_type)
    return contains_literal(content_type, 0, len(content_type), _TEXT_TYPES)


@jit_helper
def update_script(script: Record, row: Record, text: Array, is_script: bool) -> int:
    """Add the request `row` to `script` (SCRIPT). Return NO_SESSION, SHELL or TUNNEL."""
    body = get_field(text, row.body_sample)
    body_hash, header_hash = hash_bytes(body, row.request_body_len), hash_bytes(get_field(text, row.header_sample), 0)
    script.request_count += 1
    script.opaque_count += body_hash != script.body_hash and _is_opaque(body)
    if row.status_code == 200:
        length = row.response_body_len
        script.poll_count += length == 0 and header_hash != script.header_hash  # a tunnel's commands are in headers
        if length > 0:
            script.shortest_reply = min(script.shortest_reply or length, length)
            script.longest_reply = max(script.longest_reply, length)
    script.body_hash, script.header_hash = body_hash, header_hash
    if is_script and script.opaque_count and script.poll_count >= MIN_TUNNEL_POLLS and script.longest_reply:
        return TUNNEL
    if script.longest_reply - script.shortest_reply < MIN_REPLY_SPREAD:
        return NO_SESSION
    is_mostly_opaque = 2 * script.opaque_count >= script.request_count
    return SHELL if is_mostly_opaque and script.opaque_count >= MIN_SHELL_REQUESTS * (2 - is_script) else NO_SESSION
