"""Locate the frames in a block of a pcap or pcapng file."""

import numpy as np

from sensord.capture.records import FRAME, SECOND, Frames
from sensord.capture.wire import read_be16, read_be32, read_integer, read_le16, read_u8
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.util.buffers import BufferPool

MAX_RECORD_BYTES = 16 << 20  # a longer record or block is treated as corruption
MAX_INTERFACES = 4096  # in one pcapng section
MAX_TIMESTAMP_SECONDS = 1 << 33  # the year 2242; later times are clamped, to prevent overflow

# Magic number: (time units in a second, bytes in a record's header)
_PCAP_MAGIC = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (10**9, 16), 0xA1B2CD34: (10**6, 24)}
_PCAP_HEADER, _SECTION_HEADER = 24, 12
_PCAP_VERSION = 0x00020004, 0x02000400  # 2.4, in either byte order
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14

_STATE = np.dtype(
    [("interfaces", "i8"), ("time", "i8"), ("header", "i8"), ("big_endian", "?"), ("has_invalid_record", "?")],
    align=True,
)
_INTERFACE_INFO = np.dtype([("link_type", "i8"), ("snap_length", "i8"), ("units", "i8"), ("epoch", "i8")])


class ContainerParser:
    """The parser state of one file, whose blocks are passed to `split_frames` in order."""

    def __init__(self) -> None:
        self._state = np.zeros(1, _STATE)
        self._interfaces = np.empty(MAX_INTERFACES, _INTERFACE_INFO)
        self._frame_pool = BufferPool()
        self._expects_header = True  # also after an invalid record: `cat` may have concatenated two files
        self.is_recognised = self.is_corrupt = False

    def split_frames(self, data: np.ndarray) -> tuple[Frames, int]:
        """Return the complete frames in `data`, and the number of bytes consumed."""
        records, count, consumed_bytes = self._frame_pool.allocate_array(len(data) // 16, FRAME), 0, 0
        while True:
            if self._expects_header:
                if len(data) - consumed_bytes < _PCAP_HEADER:
                    break
                consumed_bytes += self._read_file_header(data[consumed_bytes : consumed_bytes + _PCAP_HEADER].tobytes())
                if self.is_corrupt:
                    break
            found_count, consumed_bytes = _split_frames(
                data, consumed_bytes, self._state, self._interfaces, records[count:]
            )
            count += found_count
            self._expects_header = bool(self._state["has_invalid_record"][0])
            if not self._expects_header:
                break
        return Frames(data, records[:count]), consumed_bytes

    def get_format(self) -> tuple[int, bool, bytes]:
        """Return the state that determines how the next record is parsed."""
        state = self._state[0]
        return int(state["header"]), bool(state["big_endian"]), self._interfaces[: state["interfaces"]].tobytes()

    def _read_file_header(self, header: bytes) -> int:
        for order in "little", "big":
            words = [int.from_bytes(header[offset : offset + 4], order) for offset in range(0, _PCAP_HEADER, 4)]
            if words[0] in _PCAP_MAGIC:
                units, record_header = _PCAP_MAGIC[words[0]]
                self._state[0] = 1, 0, record_header, order == "big", False
                self._interfaces[0] = words[5] & 0xFFFF, 0, units, 0
                self.is_recognised = True
                return _PCAP_HEADER
            is_valid_size = _SECTION_HEADER <= words[1] <= MAX_RECORD_BYTES and words[1] % 4 == 0
            if words[0] == _SECTION and words[2] == _BYTE_ORDER_MAGIC and is_valid_size:
                self._state[0] = 0, self._state["time"][0], 0, order == "big", False
                self.is_recognised = True
                return 0
        self.is_corrupt = True
        return 0


@kernel
def _split_frames(data: Array, offset: int, states: Array, interfaces: Array, frames: Array) -> tuple[int, int]:
    """Fill `frames` (FRAME [n]) from `data[offset:]` (uint8). Return the frame count and the next offset.

    `states` is _STATE [1], and `interfaces` is _INTERFACE_INFO [MAX_INTERFACES].
    """
    state = states[0]
    if state.header:
        return _split_pcap(data, offset, state, interfaces[0], frames)
    return _split_pcapng(data, offset, state, interfaces, frames)


@jit_helper(forceinline=True)
def _read_u32(data: Array, offset: int, state: Record) -> int:
    return read_integer(data, offset, 4, state.big_endian)


@jit_helper(forceinline=True)
def _prefetch_ahead(data: Array, fetched: int, offset: int) -> int:
    """Prefetch the 2 kB after `offset`. Each header locates the next, so cache misses would be serial."""
    while fetched < offset + 2048:
        for line in range(0, 512, 64):
            prefetch_element(data, fetched + line)
        fetched += 512
    return fetched


@jit_helper
def _is_pcap_header(data: Array, offset: int) -> bool:
    return read_be32(data, offset + 4) in _PCAP_VERSION and 0xA1B2 in (
        read_be16(data, offset),
        read_le16(data, offset + 2),
    )


@jit_helper
def _is_zero_filled(data: Array, offset: int) -> bool:
    """Return whether the record header at `offset` is zeros, which a crash leaves at the end of a file."""
    return read_be32(data, offset) | read_be32(data, offset + 4) | read_be32(data, offset + 12) == 0


@jit_helper
def _split_pcap(data: Array, offset: int, state: Record, interface: Record, frames: Array) -> tuple[int, int]:
    count, fetched = 0, offset
    while offset + state.header <= len(data):
        fetched = _prefetch_ahead(data, fetched, offset)
        captured = _read_u32(data, offset + 8, state)
        if captured > MAX_RECORD_BYTES or (
            captured == 0 and (_is_pcap_header(data, offset) or _is_zero_filled(data, offset))
        ):
            state.has_invalid_record = True
            break
        if offset + state.header + captured > len(data):
            break
        fraction = _read_u32(data, offset + 4, state)
        time = _read_u32(data, offset, state) * SECOND + (fraction if interface.units == SECOND else fraction // 1000)
        _fill_frame(
            frames[count], time, offset + state.header, captured, _read_u32(data, offset + 12, state), interface
        )
        count += 1
        offset += state.header + captured
    return count, offset


@jit_helper
def _split_pcapng(data: Array, offset: int, state: Record, interfaces: Array, frames: Array) -> tuple[int, int]:
    count, fetched = 0, offset
    while offset + 12 <= len(data):
        fetched = _prefetch_ahead(data, fetched, offset)
        block_type = _read_u32(data, offset, state)
        if block_type == _SECTION:
            state.big_endian = read_be32(data, offset + 8) == _BYTE_ORDER_MAGIC
            state.interfaces = 0
        size = _read_u32(data, offset + 4, state)
        state.has_invalid_record = (
            not 12 <= size <= MAX_RECORD_BYTES
            or size % 4 != 0
            or (block_type > _PACKET and _is_pcap_header(data, offset))
        )
        if state.has_invalid_record or offset + size > len(data):
            break
        block = data[offset : offset + size - 4]
        if block_type == _INTERFACE:
            state.has_invalid_record = state.interfaces == len(interfaces)
            if not state.has_invalid_record:
                _read_interface(block, state, interfaces[state.interfaces])
                state.interfaces += 1
        elif block_type in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET):
            state.has_invalid_record = not _read_packet(block, block_type, offset, state, interfaces, frames[count])
            count += not state.has_invalid_record
        if state.has_invalid_record:
            break
        offset += size
    return count, offset


@jit_helper
def _read_interface(block: Array, state: Record, interface: Record) -> None:
    interface.link_type = read_integer(block, 8, 2, state.big_endian)
    interface.snap_length = _read_u32(block, 12, state)
    interface.units, interface.epoch = SECOND, 0
    offset = 16
    while offset + 4 <= len(block):
        code, size = (
            read_integer(block, offset, 2, state.big_endian),
            read_integer(block, offset + 2, 2, state.big_endian),
        )
        if code == _RESOLUTION_OPTION:
            power = read_u8(block, offset + 4)
            interface.units = 1 << min(power & 127, 62) if power & 128 else 10 ** min(power, 18)
        elif code == _OFFSET_OPTION:
            interface.epoch = max(
                -MAX_TIMESTAMP_SECONDS, min(read_integer(block, offset + 4, 8, state.big_endian), MAX_TIMESTAMP_SECONDS)
            )
        offset += 4 + (size + 3 & ~3)


@jit_helper
def _read_packet(block: Array, block_type: int, offset: int, state: Record, interfaces: Array, frame: Record) -> bool:
    if block_type == _SIMPLE_PACKET:  # it has no timestamp, so it takes the previous packet's
        if state.interfaces == 0 or len(block) < 12:
            return False
        length = _read_u32(block, 8, state)
        captured = min(length, len(block) - 12, interfaces[0].snap_length or length)
        _fill_frame(frame, state.time, offset + 12, captured, length, interfaces[0])
        return True
    number = _read_u32(block, 8, state) if block_type == _PACKET else read_integer(block, 8, 2, state.big_endian)
    captured = _read_u32(block, 20, state)
    if number >= state.interfaces or 28 + captured > len(block):
        return False
    interface = interfaces[number]
    ticks, units = (
        np.uint64(_read_u32(block, 12, state) << 32 | _read_u32(block, 16, state)),
        np.uint64(interface.units),
    )
    seconds = np.int64(min(ticks // units, np.uint64(MAX_TIMESTAMP_SECONDS))) + interface.epoch
    state.time = max(seconds, 0) * SECOND + np.int64(float(ticks % units) * SECOND / interface.units)
    _fill_frame(frame, state.time, offset + 28, captured, _read_u32(block, 24, state), interface)
    return True


@jit_helper(forceinline=True)
def _fill_frame(frame: Record, time: int, offset: int, captured: int, length: int, interface: Record) -> None:
    frame.time, frame.offset, frame.captured = time, offset, captured
    frame.length = max(captured, min(length, MAX_RECORD_BYTES))
    frame.link_type = interface.link_type
