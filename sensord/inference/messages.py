"""The messages of one protocol in columnar form: the input of the learner and the validator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from sensord.errors import SensordError
from sensord.jit import Array, kernel
from sensord.util.compression import open_text

MIN_MESSAGES, MAX_MESSAGES = 5, 500_000  # that a profile is learned from
MAX_BYTES = 16 << 20
MAX_MESSAGE_BYTES = 65_535
_GOLDEN_RATIO = 1.618034


@dataclass(frozen=True)
class Messages:
    data: np.ndarray  # the concatenated payloads
    offsets: np.ndarray  # message i is data[offsets[i] : offsets[i + 1]]
    to_server: np.ndarray
    flow: np.ndarray  # the conversation id of each message

    @classmethod
    def from_payloads(cls, payloads: Sequence[bytes], to_server: Iterable[bool], flow: Iterable[int]) -> Messages:
        data = np.frombuffer(bytearray().join(payloads), np.uint8)
        offsets = np.cumsum([0, *map(len, payloads)])
        return cls(data, offsets, np.fromiter(to_server, bool), np.fromiter(flow, np.int64))

    def __len__(self) -> int:
        return len(self.flow)

    @cached_property
    def payloads(self) -> list[bytes]:
        joined = self.data.tobytes()
        return [joined[start:end] for start, end in pairwise(self.offsets.tolist())]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def message_index(self) -> np.ndarray:
        """The message index of each byte."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def position(self) -> np.ndarray:
        """The offset of each byte within its message."""
        return np.arange(len(self.data)) - self.offsets[self.message_index]

    def select_messages(self, selected_indices: np.ndarray, max_length: int | None = None) -> Messages:
        """Return the messages at `selected_indices`, each truncated to `max_length` bytes."""
        lengths = self.lengths[selected_indices].clip(max=max_length)
        data, offsets = gather_spans(self.data, self.offsets[:-1][selected_indices], lengths)
        return Messages(data, offsets, self.to_server[selected_indices], self.flow[selected_indices])

    def sample_indices(self, count: int) -> np.ndarray:
        """Return a stratified sample of up to `count` indices, with jitter against aliasing with the direction."""
        count = min(count, len(self))
        strata = np.arange(count + 1) * len(self) // max(count, 1)
        return strata[:-1] + (np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(strata)).astype(np.int64)

    def get_prefixes(self, width: int) -> np.ndarray:
        """Return the first `width` bytes of each message as a row, padded with -1."""
        inside = np.arange(width) < self.lengths[:, None]
        rows = np.full(inside.shape, -1)
        rows[inside] = self.data[(self.offsets[:-1, None] + np.arange(width))[inside]]
        return rows


def gather_spans(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate spans of `data`. Return the copy and the offsets of the spans in it."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    copy = np.empty(offsets[-1], data.dtype)
    source = np.require(data, requirements=["C", "W"]).view(np.uint8)
    _copy_spans(source, starts.astype(np.int64), offsets, data.itemsize, copy.view(np.uint8))
    return copy, offsets


@kernel(boundscheck=True)
def _copy_spans(data: Array, starts: Array, offsets: Array, item_size: int, copy: Array) -> None:
    """Copy spans of `data` to `copy` (both uint8). `starts` (int64 [n]) and `offsets` (int64 [n + 1]) count items."""
    for span in range(len(starts)):
        source, target = (
            data[starts[span] * item_size :],
            copy[offsets[span] * item_size : offsets[span + 1] * item_size],
        )
        for index in range(len(target)):
            target[index] = source[index]


class _Line(msgspec.Struct):
    hex: str
    to_server: bool = True
    flow: int | str = 0


def read_messages(path: Path) -> Messages:
    """Read JSON Lines with `hex`, `to_server` and `flow`. The file may be compressed."""
    decoder = msgspec.json.Decoder(_Line, strict=False)
    payloads: list[bytes] = []
    to_server, flow, size = [], [], 0
    flow_numbers: dict[int | str, int] = {}
    with open_text(path) as lines:
        for line_number, text in enumerate(lines, 1):
            if not text.strip():
                continue
            try:
                line = decoder.decode(text)
                payloads.append(bytes.fromhex(line.hex.replace(":", "")))
            except (ValueError, RecursionError) as error:
                raise SensordError(f"{path}, line {line_number}: {error}; give JSON Lines in UTF-8") from error
            if len(payloads[-1]) > MAX_MESSAGE_BYTES:
                raise SensordError(
                    f"{path}, line {line_number}: a message may have {MAX_MESSAGE_BYTES:,} bytes at most"
                )
            to_server.append(line.to_server)
            flow.append(flow_numbers.setdefault(line.flow, len(flow_numbers)))
            size += len(payloads[-1])
            if len(payloads) > MAX_MESSAGES or size > MAX_BYTES:
                raise SensordError(f"{path}: over {MAX_MESSAGES:,} messages or {MAX_BYTES >> 20} MB; give a part")
    return Messages.from_payloads(payloads, to_server, flow)
