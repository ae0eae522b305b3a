"""The format of intermediate files: a sequence of messages, each a MessagePack header and the bytes of its arrays."""

import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow

from sensord.analyzers.registry import RECORD_TYPES
from sensord.capture.records import FRAME, PACKET
from sensord.errors import PARSE_ERRORS, SensordError
from sensord.flows.context import PAYLOAD_FINGERPRINTS
from sensord.flows.records import CIC_STATISTICS, FLOW, PAYLOAD_SEGMENT
from sensord.inference.sampling import SEGMENT
from sensord.storage.atomic import SECRET_FILE_MODE, write_atomically

# A structured type is stored as its index here.
DTYPES = (
    FRAME,
    PACKET,
    FLOW,
    CIC_STATISTICS,
    PAYLOAD_SEGMENT,
    PAYLOAD_FINGERPRINTS,
    SEGMENT,
    *(t.dtype for t in RECORD_TYPES.values()),
)
_PREFIX = struct.Struct("<QQQ")  # the sizes of the header, the body, and the decompressed body or else 0
_ALIGNMENT = 8
_CODEC = pyarrow.Codec("lz4_raw")  # Zstandard saves a third more space, but takes twice as long to decompress


def create_message_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Create `path` atomically and durably, so that its existence implies that it is complete."""
    return write_atomically(path, durably=True, permissions=SECRET_FILE_MODE)


def write_messages(path: Path, messages: Iterable[object], is_compressed: bool = True) -> None:
    with create_message_file(path) as file:
        for message in messages:
            append_message(file, message, is_compressed)


def append_message(file: BinaryIO, message: object, is_compressed: bool = True) -> None:
    chunks: list[Any] = []
    body_size = 0

    def encode_value(value: Any) -> Any:
        nonlocal body_size
        if isinstance(value, np.generic):
            return value.item()
        offset, padding = body_size, bytes(-value.nbytes % _ALIGNMENT)
        chunks.extend((np.ascontiguousarray(value).reshape(-1).view(np.uint8), padding))
        body_size += value.nbytes + len(padding)
        return _get_dtype_code(value.dtype), value.shape, offset

    header = msgspec.msgpack.encode(message, enc_hook=encode_value)
    raw_size = body_size if is_compressed else 0
    if raw_size:
        chunks = [_CODEC.compress(b"".join(chunks))]
        body_size = len(chunks[0])
    file.write(_PREFIX.pack(len(header), body_size, raw_size) + header + bytes(-len(header) % _ALIGNMENT))
    file.writelines([*chunks, bytes(-body_size % _ALIGNMENT)])


@cache
def _get_dtype_code(dtype: np.dtype) -> int | str:
    return DTYPES.index(dtype) if dtype.names else dtype.str


def read_messages[Message](path: Path, message_type: type[Message]) -> Iterator[Message]:
    """Yield the messages of `path`."""
    with path.open("rb") as file:
        file_size, offset = path.stat().st_size, 0
        while offset < file_size:
            try:
                file.seek(offset)
                header_size, body_size, raw_size = _PREFIX.unpack(file.read(_PREFIX.size))
                header = file.read(header_size)
                offset += _PREFIX.size + header_size + -header_size % _ALIGNMENT
                body = _map_bytes(file, offset, body_size)
                message = _decode_message(header, _CODEC.decompress(body, raw_size) if raw_size else body, message_type)
            except (pyarrow.ArrowIOError, struct.error, *PARSE_ERRORS) as error:
                raise SensordError(f"{path} is damaged ({error}); delete it and run the command again") from None
            offset += body_size + -body_size % _ALIGNMENT
            yield message


def read_message[Message](path: Path, message_type: type[Message]) -> Message:
    """Return the only message of `path`."""
    (message,) = read_messages(path, message_type)
    return message


def _map_bytes(file: BinaryIO, offset: int, size: int) -> memoryview:
    """Map a writable view of a range of `file`, so that nothing is copied and only the pages that are used are read."""
    if not size:
        return memoryview(bytearray())
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=offset - skipped, trackfd=False)
    return memoryview(mapping)[skipped:]


def _decode_message[Message](header: bytes, body: Any, message_type: type[Message]) -> Message:
    def decode_array(_: type, value: Any) -> np.ndarray:
        code, shape, offset = value
        dtype = DTYPES[code] if isinstance(code, int) else np.dtype(code)
        return np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape)

    return msgspec.msgpack.decode(header, type=message_type, dec_hook=decode_array)
