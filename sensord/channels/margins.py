"""The latest margin of each row of the channel table, so that ranking all channels needs no second scoring."""

from sensord.channels.keyed import KeyedTable, find_row
from sensord.jit import Array, kernel


@kernel
def store_margins(table: KeyedTable, channels: Array, margins: Array, stored_margins: Array) -> None:
    """Write `margins` (float64 [n]) of `channels` (CHANNEL [n]) to `stored_margins`, which is parallel to `table`."""
    for index in range(len(channels)):
        row = find_row(table, channels[index].key)
        if row >= 0:
            stored_margins[row] = margins[index]
