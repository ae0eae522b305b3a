"""Read integers from untrusted bytes (uint8 [n]). Every read is bounds-checked, and returns 0 if out of bounds."""

import numpy as np

from sensord.jit import Array, jit_helper


@jit_helper(forceinline=True)
def read_u8(data: Array, offset: int) -> int:
    return np.int64(data[np.uint64(offset)]) if 0 <= offset < len(data) else 0  # type: ignore[return-value]


@jit_helper(forceinline=True)
def _read_big_endian(data: Array, offset: int, size: int) -> int:
    value = 0
    if 0 <= offset <= len(data) - size:
        for byte in range(size):
            value = value << 8 | data[np.uint64(offset + byte)]
    return value


@jit_helper(forceinline=True)
def _read_little_endian(data: Array, offset: int, size: int) -> int:
    value = 0
    if 0 <= offset <= len(data) - size:
        for byte in range(size):
            value |= np.int64(data[np.uint64(offset + byte)]) << 8 * byte  # type: ignore[assignment]
    return value


@jit_helper(forceinline=True)
def read_be16(data: Array, offset: int) -> int:
    return _read_big_endian(data, offset, 2)


@jit_helper(forceinline=True)
def read_be32(data: Array, offset: int) -> int:
    return _read_big_endian(data, offset, 4)


@jit_helper(forceinline=True)
def read_be64(data: Array, offset: int) -> int:
    return _read_big_endian(data, offset, 8)


@jit_helper(forceinline=True)
def read_le16(data: Array, offset: int) -> int:
    return _read_little_endian(data, offset, 2)


@jit_helper(forceinline=True)
def read_integer(data: Array, offset: int, size: int, big_endian: bool) -> int:
    return _read_big_endian(data, offset, size) if big_endian else _read_little_endian(data, offset, size)
