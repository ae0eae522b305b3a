"""The body of an analyzer's kernel."""

from collections.abc import Callable

from sensord.analyzers.streams import Context, apply_result, get_data, read_next
from sensord.jit import Array, jit_helper


@jit_helper(inline="always")
def dispatch_events(context: Context, states: Array, parse_event: Callable[..., int], pools: tuple[Array, ...]) -> None:
    """Call the helper `parse_event(cursor, heap, data, state, *pools)` for each event of the queued connections."""
    cursor = context.cursors[0]
    while read_next(context):
        state = states[cursor.connection_index]
        apply_result(context, parse_event(cursor, context.heap, get_data(context), state, *pools))
