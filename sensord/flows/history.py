"""Zeek's `history`: a letter for each type of event from a side, in upper case for the originator."""

import numpy as np

from sensord.flows.records import MAX_HISTORY
from sensord.jit import Record, jit_helper

SYN_LETTER, SYN_ACK_LETTER, ACK_LETTER, DATA_LETTER, FIN_LETTER, RST_LETTER = b"SHADFR"
FIN_RST_LETTER, ODD_FLAGS_LETTER, FLIP_LETTER = b"IQ^"
GAP, RETRANSMISSION, ZERO_WINDOW = range(3)
_REPEAT_LETTERS = tuple(b"GTW")


@jit_helper
def append_letter(connection: Record, side: int, letter: int) -> None:
    if connection.history_length < MAX_HISTORY:
        lower = side != connection.originator and letter != FLIP_LETTER
        connection.history[connection.history_length] = letter + (32 if lower else 0)
        connection.history_length += 1


@jit_helper(forceinline=True)
def append_once(connection: Record, side: int, letter: int) -> bool:
    """Append `letter` unless `side` already has it. Return whether it was appended."""
    bit = 1 << (letter & 31)
    if connection.sides[side].history_mask & bit:
        return False
    connection.sides[side].history_mask |= bit
    append_letter(connection, side, letter)
    return True


@jit_helper
def append_control(connection: Record, side: int, letter: int, seq: int) -> None:
    """Append the `letter` of a SYN, FIN or RST if its sequence number `seq` is new."""
    last = connection.sides[side].last_control
    index = 1 if letter == FIN_LETTER else 2 if letter == RST_LETTER else 0
    if not append_once(connection, side, letter) and last[index] != seq & 0xFFFFFFFF:
        append_letter(connection, side, letter)
    last[index] = seq


@jit_helper
def count_repeat(connection: Record, side: int, event: int) -> None:
    """Count a recurring `event`, and append its letter at the 1st, 10th, 100th... occurrence."""
    connection.sides[side].repeats[event] += 1
    count = np.int64(connection.sides[side].repeats[event])
    while count >= 10 and count % 10 == 0:
        count //= 10
    if count == 1:
        append_letter(connection, side, _REPEAT_LETTERS[event])
