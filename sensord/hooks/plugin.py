"""The plugin base class and the `event` decorator."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sensord.capture.records import SECOND
from sensord.hooks.events import Connection
from sensord.hooks.records import RecordConnection
from sensord.hooks.streams import LogStream
from sensord.schema.families import NOVEL

if TYPE_CHECKING:
    from sensord.hooks.dispatch import Dispatcher

type _Hooks = Dispatcher  # the loader evaluates a plugin's annotations, but not an alias


def event(handler: Any = None, /, *, priority: int = 0, filter: str = "") -> Any:
    """Give a handler a priority (the higher runs first) or, for `packet`, a BPF filter."""
    if not isinstance(priority, int):
        raise TypeError(f"`priority` must be an integer, not {priority!r}")

    def annotate_handler(function: Any) -> Any:
        function.priority, function.filter = priority, filter
        return function

    return annotate_handler(handler) if handler else annotate_handler


class Plugin:
    """Each public method handles the event of its name. Each public annotated attribute is an option."""

    name: str  # of its file or entry point
    counts: Counter[str]  # the plugin's counters, which the summary reports
    _hooks: _Hooks

    @property
    def network_time(self) -> float:
        """Packet time, in seconds since 1970; 0 before the first packet."""
        return self._hooks.timers.now / SECOND

    def schedule(self, seconds: float, function: Callable[..., object], *arguments: object) -> None:
        """Call `function` after `seconds` of network time, or at the end of the input."""
        self._hooks.timers.add_timer(self.name, seconds, function, arguments, repeat=False)

    def every(self, seconds: float, function: Callable[..., object], *arguments: object) -> None:
        self._hooks.timers.add_timer(self.name, seconds, function, arguments, repeat=True)

    def notice(
        self,
        note: str,
        msg: str | bytes,
        *,
        conn: Connection | RecordConnection | None = None,
        src: str = "",
        dst: str = "",
        severity: int = 3,
        family: str = NOVEL,
        identifier: object = None,
        suppress_for: float = 3600,
    ) -> None:
        """Raise an incident. Another with the same note and identifier, by default its hosts, is suppressed."""
        if conn:
            src, dst = src or conn.id.orig_h, dst or conn.id.resp_h
        key = self.name, note, str((src, dst) if identifier is None else identifier)
        notices, now = self._hooks.notices, self._hooks.timers.now
        if reason := notices.get_drop_reason(key, now):
            self.counts[reason] += 1
        elif notices.add_notice(key, now, suppress_for, msg, conn, src, dst, severity, family):
            self.counts["notices"] += 1
        else:
            self.counts["notices suppressed"] += 1

    def log_stream(self, path: str, /, **columns: str) -> LogStream:
        """Create `path`.log in the output directory. `columns` maps names to Zeek types."""
        return self._hooks.streams.create_stream(path, columns)

    def is_home(self, address: str) -> bool:
        """Return whether `address` is private or in `home_nets`."""
        return address in self._hooks.home

    def disable_event(self, name: str) -> None:
        """Remove this plugin's handler of the event `name`."""
        self._hooks.disable_handlers(self.name, name)
