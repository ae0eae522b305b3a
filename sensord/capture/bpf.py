"""A BPF interpreter for decoded frames.

libpcap compiles the expression for plain Ethernet. The program sees each packet's innermost IP header behind an
Ethernet header, whatever its encapsulation, so `port 80` also matches tagged and tunnelled packets. An expression that
mentions an encapsulation, such as `vlan 7`, sees Ethernet frames unmodified.
"""

import ctypes
import re
from typing import Any

import numpy as np
lazy from scapy.arch.common import compile_filter as compile_with_libpcap
lazy from scapy.error import Scapy_Exception

from sensord.capture.wire import read_u8
from sensord.errors import SensordError
from sensord.jit import Array, jit_helper

INSTRUCTION = np.dtype([("code", "u2"), ("if_true", "u1"), ("if_false", "u1"), ("constant", "u4")])
SCRATCH_WORDS = 16
MAX_BACKWARD_JUMPS = 256  # `protochain` makes one for each extension header
_UINT32_MASK = 0xFFFFFFFF
_ANCILLARY_OFFSET = 0xFFFFF000  # linux/filter.h: SKF_AD_OFF, from which loads read socket metadata


def compile_filter(expression: str) -> np.ndarray:
    try:
        program = compile_with_libpcap(expression, linktype=1)
    except ImportError:
        raise SensordError("filters need libpcap; install it (on Debian, the package libpcap0.8)") from None
    except Scapy_Exception:
        raise SensordError(f"cannot compile the filter {expression!r}; see `man pcap-filter` for the syntax") from None
    instructions = np.frombuffer(ctypes.string_at(program.bf_insns, 8 * program.bf_len), INSTRUCTION).copy()
    is_absolute_load = instructions["code"] & 0xE7 == 0x20
    if (instructions["constant"][is_absolute_load] >= _ANCILLARY_OFFSET).any():
        raise SensordError(
            f"the filter {expression!r} uses `inbound`, `outbound` or `ifindex`, which are not in a packet's bytes; "
            "select by address (`src net`, `ether src`), or choose interfaces with -i"
        )
    return instructions


def mentions_encapsulation(expression: str) -> bool:
    return re.search(r"\b(vlan|mpls|pppoe[sd]|geneve|vxlan)\b", expression) is not None


@jit_helper
def _load_bytes(frame: Array, network: int, ether_type: int, ethernet: bool, offset: int, size: int) -> int:
    """Return `size` big-endian bytes at `offset` of the frame as the filter sees it; -1 past its end."""
    if offset + size > 14 + len(frame) - network:
        return -1
    value = 0
    for position in range(offset, offset + size):
        if position < 12:
            byte = read_u8(frame, position) if ethernet else 0
        else:
            byte = (
                read_u8(frame, network + position - 14) if position >= 14 else ether_type >> 8 * (13 - position) & 255
            )
        value = value << 8 | byte
    return value


@jit_helper
def _apply_alu_operation(operation: int, left: int, right: int) -> int:
    """Return the 32-bit result of the BPF_ALU `operation`; -1 for a division by zero."""
    if operation in (0x30, 0x90):
        if right == 0:
            return -1
        return left // right if operation == 0x30 else left % right
    if operation in (0x60, 0x70):
        if right > 31:
            return 0
        return left << right & _UINT32_MASK if operation == 0x60 else left >> right
    if operation in (0x40, 0x50):
        return left | right if operation == 0x40 else left & right
    if operation == 0xA0:
        return left ^ right
    if operation in (0x00, 0x10):
        return (left + right if operation == 0x00 else left - right) & _UINT32_MASK
    return (left * right if operation == 0x20 else -left) & _UINT32_MASK


@jit_helper
def matches_filter(
    program: Array, scratch: Array, frame: Array, length: int, network: int, ether_type: int, ethernet: bool
) -> bool:
    """Run `program` (INSTRUCTION [n]) on `frame` (uint8 [n]). `scratch` is int64 [SCRATCH_WORDS]."""
    accumulator: Any = 0
    index: Any = 0
    program_counter = backward_jumps = 0
    while 0 <= program_counter < len(program) and accumulator >= 0 and index >= 0:
        instruction = program[program_counter]
        code, constant = np.int64(instruction.code), np.int64(instruction.constant)
        instruction_class, mode = code & 7, code & 0xE0
        operand = index if code & 8 else constant
        program_counter += 1
        if instruction_class <= 1:  # load
            value = constant if mode == 0 else scratch[constant & 15] if mode == 0x60 else length
            if mode in (0x20, 0x40, 0xA0):
                offset = constant + (index if mode == 0x40 else 0)
                value = _load_bytes(frame, network, ether_type, ethernet, offset, 4 >> (code >> 3 & 3))
                value = 4 * (value & 15) if mode == 0xA0 and value >= 0 else value
            accumulator, index = (value, index) if instruction_class == 0 else (accumulator, value)
        elif instruction_class <= 3:  # store
            scratch[constant & 15] = accumulator if instruction_class == 2 else index
        elif instruction_class == 4:
            accumulator = _apply_alu_operation(code & 0xF0, accumulator, operand)
        elif instruction_class == 5 and code & 0xF0 == 0:
            distance = int(np.int32(constant))
            program_counter, backward_jumps = program_counter + distance, backward_jumps + (distance < 0)
            if backward_jumps > MAX_BACKWARD_JUMPS:
                break
        elif instruction_class == 5:
            test = code & 0xF0
            equal, above = accumulator == operand, accumulator > operand
            is_true = (
                accumulator & operand != 0 if test == 0x40 else (equal and test != 0x20) or (above and test != 0x10)
            )
            program_counter += instruction.if_true if is_true else instruction.if_false
        elif instruction_class == 6:
            return (accumulator if code & 0x10 else constant) != 0
        else:
            accumulator, index = (index, index) if code & 0x80 else (accumulator, accumulator)
    return False
