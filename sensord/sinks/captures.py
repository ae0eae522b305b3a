"""Write frames as a capture file."""

import struct
from typing import BinaryIO

from sensord.capture.records import SECOND, Frames
from sensord.errors import SensordError

SNAP_LENGTH = 262_144
_ETHERNET = 1


class PcapWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._link_type: int | None = None

    def write(self, frames: Frames) -> None:
        data = frames.data.data
        for time, offset, captured, length, link_type in frames.records.tolist():
            if link_type != self._link_type:
                self._write_header(link_type)
            self._file.write(struct.pack("<4I", time // SECOND % (1 << 32), time % SECOND, captured, length))
            self._file.write(data[offset : offset + captured])

    def close(self) -> None:
        if self._link_type is None:
            self._write_header(_ETHERNET)

    def _write_header(self, link_type: int) -> None:
        if self._link_type is not None:
            raise SensordError(
                f"pcap cannot store several link types ({self._link_type} and {link_type}); "
                "use a file name that ends in .pcapng"
            )
        self._link_type = link_type
        self._file.write(struct.pack("<I2H4I", 0xA1B2C3D4, 2, 4, 0, 0, SNAP_LENGTH, link_type))


class PcapngWriter:
    """Writes one section, with one interface for each link type."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._interfaces: dict[int, int] = {}
        self._write_block(0x0A0D0D0A, struct.pack("<I2Hq", 0x1A2B3C4D, 1, 0, -1))

    def write(self, frames: Frames) -> None:
        data = frames.data.data
        for time, offset, captured, length, link_type in frames.records.tolist():
            header = struct.pack("<5I", self._get_interface_id(link_type), *divmod(time, 1 << 32), captured, length)
            self._write_block(6, header + data[offset : offset + captured])

    def close(self) -> None:
        if not self._interfaces:
            self._get_interface_id(_ETHERNET)

    def _get_interface_id(self, link_type: int) -> int:
        if link_type not in self._interfaces:
            self._interfaces[link_type] = len(self._interfaces)
            self._write_block(1, struct.pack("<2HI", link_type, 0, SNAP_LENGTH))
        return self._interfaces[link_type]

    def _write_block(self, block_type: int, body: bytes) -> None:
        body += bytes(-len(body) % 4)
        size = struct.pack("<I", len(body) + 12)
        self._file.write(struct.pack("<I", block_type) + size + body + size)
