"""Concatenate batches of frames."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from sensord.capture.records import FRAME, Frames

NO_FRAMES = Frames(np.empty(0, np.uint8), np.empty(0, FRAME))


def concatenate_frames(parts: Sequence[Frames]) -> Frames:
    """Copy the frames of `parts` into one batch, in order. No part may be empty."""
    data, records, size = [], [], 0
    for frames in parts:
        rebased = frames.records.copy()
        start, end = int(rebased["offset"].min()), int((rebased["offset"] + rebased["captured"]).max())
        rebased["offset"] += size - start
        data.append(frames.data[start:end])
        records.append(rebased)
        size += end - start
    return Frames(np.concatenate(data), np.concatenate(records, dtype=FRAME))


def coalesce_batches(batches: Iterable[Frames], size: int) -> Iterator[Frames]:
    """Concatenate small `batches` up to `size` bytes, to amortise per-batch costs. An empty one flushes."""
    pending: list[Frames] = []
    pending_bytes = 0
    for frames in chain(batches, [NO_FRAMES]):
        is_small = len(frames) > 0 and len(frames.data) < size // 4
        if is_small:
            pending.append(frames)
            pending_bytes += len(frames.data)
        if pending and (not is_small or pending_bytes >= size):
            yield concatenate_frames(pending)
            pending, pending_bytes = [], 0
        if len(frames) and not is_small:
            yield frames
