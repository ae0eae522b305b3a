"""Tell text messages from binary ones, and find the line end that delimits them."""

import re

import numpy as np

from sensord.inference.messages import Messages
from sensord.jit import Array, jit_helper, kernel

NAME = re.compile(rb"([A-Za-z0-9][\w.-]{0,63})[:=]")


@jit_helper(boundscheck=True)
def is_text_message(message: Array) -> bool:
    size, printable_count, zero_count = min(len(message), 48), 0, 0
    for byte in message[:size]:
        printable_count += 32 <= byte < 127 or 9 <= byte <= 13
        zero_count += byte == 0
    return printable_count >= 0.85 * size and zero_count <= 1


@kernel
def _mark_text(data: Array, offsets: Array, mask: Array) -> None:
    """Fill `mask` (bool [n]) for the messages in `data` (uint8) with `offsets` (int64 [n + 1])."""
    for index in range(len(mask)):
        mask[index] = is_text_message(data[offsets[index] : offsets[index + 1]])


def classify_text_messages(messages: Messages) -> np.ndarray:
    mask = np.empty(len(messages), bool)
    _mark_text(messages.data, messages.offsets, mask)
    return mask


def is_text(messages: Messages) -> bool:
    return bool(classify_text_messages(messages).mean() >= 0.7)


def find_line_end(messages: Messages) -> bytes:
    """Return the line terminator if each message is one line, otherwise empty bytes."""
    payloads = messages.select_messages(messages.sample_indices(300)).payloads
    for ending in b"\r\n", b"\n", b"\r":
        if np.mean([payload.endswith(ending) for payload in payloads]) >= 0.8:
            blocks = [payload.count(ending) > 1 and _is_block(payload.split(ending)) for payload in payloads]
            return ending if np.mean(blocks) < 0.2 else b""
    return b""


def _is_block(lines: list[bytes]) -> bool:
    return not lines[-2] or bool(NAME.match(lines[1]) and not NAME.match(lines[0]))
