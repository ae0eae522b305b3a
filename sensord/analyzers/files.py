"""Files in transit: the type by content, and SHA-256 of executables, archives, scripts and documents.

A protocol's analyzer keeps a FILE_STATE, and calls `open_file`, `append_file_data` and `close_file`.
"""

import hashlib
import zlib
from dataclasses import dataclass
from string import ascii_letters, digits
from typing import Any

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.connections import define_struct
from sensord.analyzers.heap import TEXT, append_text, extend_text, free_text, get_text
from sensord.analyzers.rate_limits import RateLimiter
from sensord.analyzers.rows import OVERFLOW, emit_row, open_row
from sensord.analyzers.scanning import (
    compile_literals,
    contains_literal,
    find_ignoring_case,
    has_prefix,
    has_prefix_ignoring_case,
    read_word,
    strip_whitespace,
)
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType
from sensord.capture.addresses import mix_hash
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper, kernel

SNIFF_BYTES, HASH_BLOCK_BYTES = 512, 1 << 15
MAX_HASHED_FILES, MAX_DECODERS = 1 << 16, 1024  # in transit at once; a decoder has 40 kB
MIN_UNTYPED_BYTES, MAX_UNTYPED_BYTES = 16 << 10, 4 << 20  # of a hashed download of no known type: malware encrypts them
MAX_HASHED_FILES_PER_SECOND = 10_000
MAX_DECODED_BYTES, MAX_DECODED_BYTES_PER_SECOND, _DECODE_STEP_BYTES = 64 << 20, 64 << 20, 1 << 17
VERBATIM, DEFLATED, OPAQUE = range(3)  # the encoding of a file. An OPAQUE one is partial or not decodable.
_FUID_BYTES = 12
_ID_DIGITS = np.frombuffer((digits + ascii_letters).encode(), np.uint8)

# The first bytes, the MIME type, and whether the file is hashed
_MAGIC_NUMBERS = (
    (b"MZ", "application/x-dosexec", True),
    (b"\x7fELF", "application/x-executable", True),
    (b"\xcf\xfa\xed\xfe", "application/x-mach-o-executable", True),
    (b"\xce\xfa\xed\xfe", "application/x-mach-o-executable", True),
    (b"\xca\xfe\xba\xbe", "application/x-java-applet", True),
    (b"dex\n", "application/x-dex", True),
    (b"L\x00\x00\x00\x01\x14\x02\x00", "application/x-ms-shortcut", True),
    (b"PK\x03\x04", "application/zip", True),
    (b"Rar!\x1a\x07", "application/x-rar", True),
    (b"7z\xbc\xaf\x27\x1c", "application/x-7z-compressed", True),
    (b"\x1f\x8b\x08", "application/x-gzip", True),
    (b"BZh", "application/x-bzip2", True),
    (b"\xfd7zXZ\x00", "application/x-xz", True),
    (b"\x28\xb5\x2f\xfd", "application/zstd", True),
    (b"MSCF", "application/vnd.ms-cab-compressed", True),
    (b"!<arch>\n", "application/x-archive", True),
    (b"\xed\xab\xee\xdb", "application/x-rpm", True),
    (b"%PDF-", "application/pdf", True),
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "application/msword", True),
    (b"{\\rt", "text/rtf", True),
    *((magic, "application/x-shockwave-flash", True) for magic in (b"FWS", b"CWS", b"ZWS")),
    (b"#!", "text/x-shellscript", True),
    (b"\x89PNG", "image/png", False),
    (b"\xff\xd8\xff", "image/jpeg", False),
    (b"GIF8", "image/gif", False),
    (b"\x00\x00\x01\x00", "image/x-icon", False),
    (b"wOFF", "application/font-woff", False),
    (b"wOF2", "application/font-woff2", False),
)
_OTHER_TYPES = (
    ("application/x-tar", True),
    ("text/x-php", True),
    ("text/x-script", True),  # PowerShell, batch or Windows Script Host
    ("application/javascript", True),
    ("text/html", False),
    ("application/xml", False),
    ("text/json", False),
    ("text/plain", False),
)
_TYPES = [entry[1:] for entry in _MAGIC_NUMBERS] + list(_OTHER_TYPES)
_TAR, _PHP, _SCRIPT, _JAVASCRIPT, _HTML, _XML, _JSON, _PLAIN = range(len(_MAGIC_NUMBERS), len(_TYPES))
MIME_TYPES = {number: name for number, (name, _) in enumerate(_TYPES)}
_IS_HASHED = np.array([is_hashed for _, is_hashed in _TYPES])
# Each row is a length, and the mask and value of that many bytes in a word.
_MAGIC_TABLE = np.array(
    [
        (len(magic), *np.frombuffer((b"\xff" * len(magic)).ljust(8, b"\0") + magic.ljust(8, b"\0"), np.int64))
        for magic, _, _ in _MAGIC_NUMBERS
    ]
)
_SCRIPT_WORDS = compile_literals(b"@echo off|new-object |powershell|createobject(|invoke-")
_JAVASCRIPT_WORDS = compile_literals(b"function(|function (|var |eval(")


@dataclass(slots=True)
class _Transfer:
    """A file whose FILE_BLOCK rows are being hashed. An encoded one has its first bytes in `head` until it is typed."""

    digest: Any
    decoder: Any = None
    head: bytes | None = None
    mime_number: int = MISSING
    sent_bytes: int = 0
    decoded_bytes: int = 0


class _FileHasher:
    """Decodes and hashes the FILE_BLOCK rows of each batch, and completes the files that end in it."""

    def __init__(self) -> None:
        self._transfers: dict[int, _Transfer] = {}
        self._decoder_count = 0
        self._file_limiter = RateLimiter(MAX_HASHED_FILES_PER_SECOND)
        self._byte_limiter = RateLimiter(MAX_DECODED_BYTES_PER_SECOND)
        self.limiters = {"rate_limited_files": self._file_limiter, "rate_limited_decoding": self._byte_limiter}

    def __call__(self, batches: dict[str, RecordBatch]) -> None:
        blocks, finished = batches[FILE_BLOCK.path], {}
        text, fields = blocks.text.data, blocks.rows[["ts", "file_id", "offset", "is_last", "is_encoded", "data"]]
        for time, file_id, offset, is_last, is_encoded, (start, length) in fields.tolist():
            data, transfer = text[start : start + max(length, 0)], self._transfers.get(file_id)
            if not transfer:
                if offset > 0 or len(self._transfers) >= MAX_HASHED_FILES or not self._file_limiter.admit_cost(time):
                    continue
                transfer = self._transfers[file_id] = _Transfer(hashlib.sha256())
                if is_encoded:
                    self._start_decoding(transfer, data)
            if transfer.decoder and offset in (transfer.sent_bytes, MISSING):
                self._decode_block(transfer, data, time, is_last or offset == MISSING)
            elif transfer.digest and not is_encoded:
                transfer.digest.update(data)
            if offset != transfer.sent_bytes or (is_last and transfer.decoder):  # a block or the end is missing
                self._stop_decoding(transfer, is_complete=False)
            transfer.sent_bytes += len(data)
            if is_last:
                finished[file_id] = self._transfers.pop(file_id)
        if finished and (files := batches.get(FILES.path)):
            _complete_files(files, finished)

    def _start_decoding(self, transfer: _Transfer, data: memoryview) -> None:
        """Create a decoder for gzip, zlib or, as some servers send for "deflate", a raw DEFLATE stream."""
        if self._decoder_count >= MAX_DECODERS:
            transfer.digest = None
            return
        header = int.from_bytes(data[:2])
        has_header = header == 0x1F8B or (header & 0x0F00 == 0x0800 and header % 31 == 0)
        transfer.decoder, transfer.head = zlib.decompressobj(32 + 15 if has_header else -15), b""
        self._decoder_count += 1

    def _stop_decoding(self, transfer: _Transfer, is_complete: bool) -> None:
        self._decoder_count -= transfer.decoder is not None
        transfer.decoder, transfer.digest = None, transfer.digest if is_complete else None

    def _decode_block(self, transfer: _Transfer, data: bytes | memoryview, time: int, is_last: bool) -> None:
        """Decode `data`: first SNIFF_BYTES, and the rest only if the type is hashed."""
        while decoder := transfer.decoder:
            max_length = _DECODE_STEP_BYTES if transfer.head is None else SNIFF_BYTES - len(transfer.head)
            try:
                output = decoder.decompress(data, max_length)
            except zlib.error:
                self._stop_decoding(transfer, is_complete=False)
                return
            data, is_drained = decoder.unconsumed_tail, len(output) < max_length
            transfer.digest.update(output)
            transfer.decoded_bytes += len(output)
            is_needed = transfer.decoded_bytes <= MAX_DECODED_BYTES and self._byte_limiter.admit_cost(time, len(output))
            if transfer.head is not None:
                transfer.head += output
                if transfer.head and (not is_drained or decoder.eof or is_last):
                    transfer.mime_number = _detect_decoded_type(np.frombuffer(bytearray(transfer.head), np.uint8))
                    transfer.head = None
                    is_needed = is_needed and transfer.mime_number != MISSING and _TYPES[transfer.mime_number][1]
            if decoder.eof or not is_needed:
                is_complete = is_needed and transfer.mime_number != MISSING and not decoder.unused_data
                self._stop_decoding(transfer, is_complete)
            elif is_drained:
                return


def find_file_rows(files: RecordBatch, file_ids: np.ndarray) -> np.ndarray:
    """Return the index of the row of `files` for each of `file_ids` (int64 [n]), or -1 if it has none."""
    order = files.rows["file_id"].argsort()
    sorted_ids = files.rows["file_id"].take(order)
    positions = sorted_ids.searchsorted(file_ids)
    return np.where(sorted_ids.take(positions, mode="clip") == file_ids, order.take(positions, mode="clip"), -1)


def _complete_files(files: RecordBatch, transfers: dict[int, _Transfer]) -> None:
    """Fill `sha256`, and the type if it was encoded, of the `files` whose `file_id` is in `transfers`."""
    indices = find_file_rows(files, np.fromiter(transfers, np.int64))
    indices = indices[indices >= 0]
    digests, mime_numbers = [], []
    for file_id, seen_bytes, mime_number in files.rows[["file_id", "seen_bytes", "mime_number"]][indices].tolist():
        transfer = transfers[file_id]
        is_hashed = transfer.digest and transfer.sent_bytes == seen_bytes
        digests.append(transfer.digest.hexdigest().encode() if is_hashed else None)
        mime_numbers.append(max(mime_number, transfer.mime_number))
    files.rows["sha256"][indices] = files.append_texts(digests)
    files.rows["mime_number"][indices] = mime_numbers


FILES = RecordType(
    "files",
    [
        Column("fuid", "string"),
        Column("source", "string"),
        Column("mime_type", "string", labels=Labels("mime_number", MIME_TYPES)),
        Column("filename", "string"),
        Column("duration", "interval"),
        Column("is_orig", "bool"),
        *(Column(name, "count") for name in ("seen_bytes", "total_bytes", "missing_bytes")),
        Column("sha256", "string"),
        *(Column(name, "count", is_logged=False) for name in ("file_id", "mime_number")),
    ],
)
FILE_BLOCK = RecordType(
    "file_block",
    [
        Column("file_id", "count"),
        Column("offset", "count"),
        Column("is_last", "bool"),
        Column("is_encoded", "bool"),
        Column("data", "bytes", is_logged=False, is_sensitive=True),
    ],
    is_internal=True,
    create_postprocessor=_FileHasher,
)

# The first three are the initial modes of the encodings. A file is _CANCELLED after a gap.
_SNIFFING, _DECODING, _COUNTING, _HASHING, _CANCELLED = range(5)
FILE_STATE = define_struct(buffer=TEXT, hashed_bytes="i8", row_index="i4", mode="i4")  # `row_index` 0: no open file


@jit_helper
def detect_mime_type(data: Array) -> int:
    """Return the key in MIME_TYPES for a file that starts with `data`, or MISSING."""
    word, has_control_byte = read_word(data, 0), False
    for number in range(len(_MAGIC_TABLE)):
        if word & _MAGIC_TABLE[number, 1] == _MAGIC_TABLE[number, 2] and len(data) >= _MAGIC_TABLE[number, 0]:
            return number
    if has_prefix(data, 257, b"ustar"):
        return _TAR
    for index in range(len(data)):  # without branches, so that it is vectorised
        has_control_byte |= (data[index] < 9) | (data[index] > 13) & (data[index] < 27)
    if has_control_byte:
        return MISSING
    start, end = strip_whitespace(data, 3 * has_prefix(data, 0, b"\xef\xbb\xbf"), len(data))
    if read_u8(data, start) == ord("<"):
        if has_prefix_ignoring_case(data, start, b"<?php"):
            return _PHP
        is_xml = has_prefix(data, start, b"<?xml") and find_ignoring_case(data, start, end, b"<html") < 0
        return _XML if is_xml else _HTML
    if read_u8(data, start) in (ord("{"), ord("[")) and read_u8(data, strip_whitespace(data, start + 1, end)[0]) in (
        34,
        123,
    ):
        return _JSON
    if contains_literal(data, start, end, _SCRIPT_WORDS):
        return _SCRIPT
    if contains_literal(data, start, end, _JAVASCRIPT_WORDS):
        return _JAVASCRIPT
    return _PLAIN


@kernel
def _detect_decoded_type(data: Array) -> int:
    """Return the key in MIME_TYPES for a file that starts with `data` (uint8 [n]), or MISSING."""
    return detect_mime_type(data)


@jit_helper
def open_file(cursor: Record, heap: Array, file: Record, rows: Array, number: int, encoding: int) -> None:
    """Open the connection's file `number`. If its `encoding` is OPAQUE, it is only counted."""
    file.row_index, file.hashed_bytes, file.mode = open_row(cursor, rows), 0, encoding
    row = rows[file.row_index]
    file.mode = _COUNTING if file.row_index == OVERFLOW else file.mode
    row.file_id = mix_hash(cursor.connection_id + mix_hash(number)) & 0x7FFFFFFFFFFFFFFF
    row.is_orig, row.seen_bytes, row.missing_bytes, row.duration = cursor.is_client, 0, 0, 0
    offset, rest = extend_text(heap, row.fuid, _FUID_BYTES), np.uint64(row.file_id)
    if offset:
        heap[offset] = ord("F")
        for index in range(offset + 1, offset + _FUID_BYTES):
            heap[np.uint64(index)], rest = _ID_DIGITS[rest % np.uint64(62)], rest // np.uint64(62)


@jit_helper
def _finish_sniffing(head: Array, file: Record, row: Record) -> None:
    """Set the type of `file` from its first bytes `head` (uint8), and decide whether to hash it."""
    row.mime_number = detect_mime_type(head) if len(head) else MISSING
    is_payload = not row.is_orig and MIN_UNTYPED_BYTES <= row.total_bytes <= MAX_UNTYPED_BYTES
    is_hashed = _IS_HASHED[row.mime_number] if row.mime_number >= 0 else is_payload
    file.mode = _HASHING if is_hashed else _COUNTING


@jit_helper
def _emit_block(cursor: Record, heap: Array, file: Record, row: Record, blocks: Array, is_last: bool) -> None:
    """Move the buffer of `file` to a FILE_BLOCK row. After a gap, its missing offset cancels the hash."""
    index = open_row(cursor, blocks)
    block = blocks[index]
    block.file_id, block.is_last, block.is_encoded = row.file_id, is_last, file.mode == _DECODING
    block.offset = MISSING if row.missing_bytes else file.hashed_bytes
    free_text(heap, block.data)
    block.data.offset, block.data.length = file.buffer.offset, file.buffer.length
    file.hashed_bytes += max(file.buffer.length, 0)
    file.buffer.length = 0
    emit_row(cursor, blocks, index)


@jit_helper
def append_file_data(
    cursor: Record, heap: Array, file: Record, rows: Array, blocks: Array, data: Array, gap_length: int
) -> None:
    """Add `data` (uint8), then `gap_length` missing bytes, to the open `file`."""
    row, start = rows[file.row_index], 0
    row.seen_bytes += len(data)
    row.missing_bytes += gap_length
    row.duration = max(row.duration, cursor.time - row.ts)
    if (
        file.mode == _SNIFFING
        and file.buffer.length <= 0
        and (len(data) >= SNIFF_BYTES or len(data) == row.total_bytes)
    ):
        _finish_sniffing(data[:SNIFF_BYTES], file, row)
    elif file.mode == _SNIFFING:
        start = SNIFF_BYTES - max(file.buffer.length, 0)
        append_text(heap, file.buffer, data, 0, start)
        if file.buffer.length >= SNIFF_BYTES or gap_length:
            _finish_sniffing(get_text(heap, file.buffer), file, row)
    if file.mode in (_HASHING, _DECODING):
        append_text(heap, file.buffer, data, start, len(data))
        if file.buffer.length >= HASH_BLOCK_BYTES or gap_length:
            _emit_block(cursor, heap, file, row, blocks, False)
            file.mode = _CANCELLED if gap_length else file.mode


@jit_helper
def close_file(cursor: Record, heap: Array, file: Record, rows: Array, blocks: Array, is_complete: bool) -> int:
    """Emit the open `file`, with a hash only if `is_complete`. Return its key in MIME_TYPES, or MISSING."""
    row = rows[file.row_index]
    if file.mode == _SNIFFING:
        _finish_sniffing(get_text(heap, file.buffer), file, row)
    if file.mode != _COUNTING:
        file.hashed_bytes = file.hashed_bytes if is_complete else MISSING
        _emit_block(cursor, heap, file, row, blocks, True)
    free_text(heap, file.buffer)
    emit_row(cursor, rows, np.int64(file.row_index))
    file.row_index = 0
    return row.mime_number
