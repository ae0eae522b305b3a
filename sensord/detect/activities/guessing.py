"""Detect password guessing and spraying from failed logins, at any rate, over days.

Passwords are in no record. A client that retries a stale password is recognized by its single account and by its
connections of equal size.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import field

from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS, SECOND, TCP
from sensord.detect.activities.events import (
    Activity,
    Event,
    append_distinct,
    build_port_mask,
    match_text,
    read_connection_events,
    read_record_events,
    select_exchanges,
    shorten_name,
    sort_events,
)
from sensord.detect.activities.state import EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Finding
from sensord.flows.summaries import summarise_connections
from sensord.schema import features
from sensord.util.text import format_count, format_duration

MAX_SOURCES = 16_384  # pairs of a source and a service
MAX_ACCOUNTS = 64  # of each, that failed and that succeeded
MEMORY_TIMEOUT = 7 * 24 * 3600 * SECOND
MIN_SPRAYED_ACCOUNTS = 6
MIN_FAILURES = 20
MIN_SHORT_SESSIONS = 50  # if no login's result is known
MIN_DISTINCT_SIZES = 5
BURST_DURATION, MIN_BURST_FAILURES = 60 * SECOND, 30
SHORT_SESSION_BYTES = range(500, 6000)  # sent; a key exchange and a few attempts
MIN_LOGGED_IN_BYTES = 50_000  # received
_SESSION_SERVICES = {22: "ssh", 3389: "rdp"}  # encrypted; a session that logs in is long
# The size of a cleartext login varies with its account and, unless that is hashed, with its password.
_CLEARTEXT_SERVICES = {21: "ftp", 23: "telnet", 110: "pop3", 143: "imap", 389: "ldap", 25: "smtp", 587: "smtp"}
_CLEARTEXT_SERVICES |= {3306: "mysql", 5432: "postgresql", 6379: "redis"}
_SERVICES = _SESSION_SERVICES | _CLEARTEXT_SERVICES
_KERBEROS_FAILURES = {"KDC_ERR_PREAUTH_FAILED", "KDC_ERR_C_PRINCIPAL_UNKNOWN", "PREAUTH_FAILED", "CLIENT_NOT_FOUND"}
_DEFAULT_ACCOUNTS = {"root", "admin", "administrator", "sa"}
_ERROR_COLUMN = [feature.name for feature in features.PAYLOAD].index("error_replies")


_IS_LOGIN_PORT = build_port_mask(*_SERVICES)
_HAS_NO_LOGIN_RECORDS = build_port_mask(23, 110, 143, 389, 3306, 5432, 6379)


class _Logins(Activity, kw_only=True, omit_defaults=True):
    """One source's logins to one service. Its events are the failures and the short sessions."""

    service: str = ""
    is_outside: bool = False
    failure_count: int = 0
    short_session_count: int = 0
    failed_accounts: list[str] = field(default_factory=list)  # without a later success
    valid_accounts: list[str] = field(default_factory=list)  # "" if the protocol hides the name
    sizes: list[int] = field(default_factory=list)  # the distinct numbers of bytes that its connections sent
    burst_start: int = 0
    burst_count: int = 0
    has_burst: bool = False
    last_rejected_id: int = 0
    breached_account: str | None = None
    is_breach_reported: bool = False
    reported_time: int = 0  # `last_seen` at the last finding

    def add_failures(self, event: Event, account: str, count: int) -> None:
        self.add_event(event)
        self.failure_count += count
        append_distinct(self.failed_accounts, account, MAX_ACCOUNTS)
        if event.time > self.burst_start + BURST_DURATION:
            self.burst_start, self.burst_count = event.time, 0
        self.burst_count += count
        self.has_burst |= self.burst_count >= MIN_BURST_FAILURES

    def add_success(self, account: str) -> None:
        """Record a login. Unless it follows reported guessing, it excuses the account's failures."""
        if self.reported_count and account not in self.valid_accounts:
            self.breached_account = account
            return
        append_distinct(self.valid_accounts, account, MAX_ACCOUNTS)
        if account in self.failed_accounts and not self.reported_count:
            self.failed_accounts.remove(account)
        if not self.failed_accounts and not self.reported_count:
            self.failure_count = self.short_session_count = self.event_count = self.connection_count = 0
            self.src, self.targets, self.sizes, self.has_burst = "", [], [], False

    @property
    def is_spraying(self) -> bool:
        unknown_count = len({*self.failed_accounts} - {*self.valid_accounts})
        return unknown_count >= MIN_SPRAYED_ACCOUNTS and unknown_count > len(self.valid_accounts)

    def compute_confidence(self) -> float:
        if self.is_spraying:
            return 0.95
        if self.valid_accounts and {*self.failed_accounts} <= {*self.valid_accounts}:
            return 0  # a password that this client knew has changed
        if self.failure_count < MIN_FAILURES:
            return 0.7 * (
                self.is_outside and self.short_session_count >= MIN_SHORT_SESSIONS and not self.valid_accounts
            )
        if len(self.valid_accounts) > len(self.failed_accounts):
            return 0  # a gateway or a terminal server, with a few stale passwords among its users
        has_many_passwords = len(self.sizes) >= MIN_DISTINCT_SIZES
        is_hidden = self.service in _SESSION_SERVICES.values()
        if has_many_passwords or (self.is_outside and (is_hidden or _DEFAULT_ACCOUNTS & {*self.failed_accounts})):
            return 0.95
        # In a cleartext protocol, equal sizes show that a burst repeats one password.
        return 0.8 * (self.has_burst and self.service not in _CLEARTEXT_SERVICES.values())

    def _get_report_interval(self) -> int:
        """Return the time after which a failure causes a finding. Its incident stays open for three times as long."""
        return min(max(self.reported_time - self.first_seen, 600 * SECOND), MEMORY_TIMEOUT // 7)

    @property
    def is_report_due(self) -> bool:
        is_new_breach = self.breached_account is not None and not self.is_breach_reported
        return self.has_grown or is_new_breach or self.last_seen >= self.reported_time + self._get_report_interval()

    def report_finding(self, network_time: int) -> Finding:
        self.reported_time, self.is_breach_reported = self.last_seen, self.breached_account is not None
        targets, duration = self.targets, format_duration((self.last_seen - self.first_seen) / SECOND)
        extent = f"{targets[0] if len(targets) == 1 else format_count(len(targets), 'host')} in {duration}"
        if self.failure_count >= MIN_FAILURES or self.is_spraying:
            texts = [f"{format_count(self.failure_count, f'failed {self.service} login')} to {extent}"]
        else:
            texts = [f"{self.short_session_count:,} {self.service} sessions to {extent}, each too short for a login"]
        if accounts := [*filter(None, self.failed_accounts)]:
            count = ("At least " if len(accounts) == MAX_ACCOUNTS else "") + format_count(len(accounts), "account")
            texts.append(f"{count} tried")  # a user may have typed a password as the name, so none is cited
        if self.breached_account is not None:
            texts.append("A login then succeeded" + (f" as {self.breached_account}" if self.breached_account else ""))
        return self.build_finding(
            texts,
            family="brute_force",
            key=self.service,
            stage="spraying" if self.is_spraying else "guessing",
            confidence=self.compute_confidence() or 0.7,
            protocol=None if self.service == "kerberos" else TCP,
            flow_count=max(self.short_session_count, self.connection_count - self.short_session_count),
            is_successful=self.breached_account is not None,
            network_time=network_time,
            idle_timeout=3 * self._get_report_interval(),
        )


class GuessingDetector(TableDetector):
    name = "guessing"
    table_names = ("sources",)

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.sources = EntryTable(_Logins, MAX_SOURCES, MEMORY_TIMEOUT)

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        for event in sort_events([*_read_logins(batch), *_read_connections(batch)]):
            logins = self._add_event(event)
            if logins and (logins.reported_count or logins.compute_confidence()) and logins.is_report_due:
                yield logins.report_finding(event.network_time)

    def flush_findings(self) -> Iterator[Finding]:
        return (each.report_finding(0) for each in self.sources if each.event_count > each.reported_count > 0)

    def _get_logins(self, event: Event, service: str) -> _Logins:
        logins = self.sources.touch_entry(f"{service} {event.src}", event.time)
        if not logins.service:
            logins.service = service
            logins.is_outside = not self.context.is_home(np.array([to_halves(event.src)], ADDRESS))[0]
        return logins

    def _add_event(self, event: Event) -> _Logins | None:
        match event.content:
            case "conn", sent_bytes, received_bytes:
                return self._add_connection(event, sent_bytes, received_bytes)
            case "rejection", *_:
                logins = self._get_logins(event, _SERVICES[event.dst_port])
                if event.connection_id != logins.last_rejected_id:  # a connection has several snapshots
                    logins.last_rejected_id = event.connection_id
                    logins.add_failures(event, "", 1)
                return logins
            case "ssh", is_success, attempt_count, rejection_count:
                service, account, failure_count = "ssh", "", attempt_count or min(rejection_count or 0, 1)
            case "login", is_success, service, account:
                failure_count = 1
            case _:
                (is_success, account), service, failure_count = event.values, event.kind, 1
                account = (account or "").partition("/")[0].partition("@")[0]
                if not account or account.endswith("$"):  # anonymous, or a computer's random password
                    return None
        logins, account = self._get_logins(event, service), shorten_name(account).lower()
        if is_success:
            logins.add_success(account)
        elif failure_count:
            logins.add_failures(event, account, failure_count)
        return logins

    def _add_connection(self, event: Event, sent_bytes: int, received_bytes: int) -> _Logins | None:
        service = _SERVICES[event.dst_port]
        if event.dst_port in _CLEARTEXT_SERVICES:
            logins = self.sources.find_entry(f"{service} {event.src}", event.time)
            if logins and received_bytes >= MIN_LOGGED_IN_BYTES and _HAS_NO_LOGIN_RECORDS[event.dst_port]:
                logins.add_success("")
            elif logins and logins.failure_count:
                append_distinct(logins.sizes, sent_bytes, MIN_DISTINCT_SIZES)
            return logins
        logins = self._get_logins(event, service)
        if received_bytes >= MIN_LOGGED_IN_BYTES:
            logins.add_success("")
        elif sent_bytes in SHORT_SESSION_BYTES and received_bytes < SHORT_SESSION_BYTES.stop:
            logins.add_event(event)
            logins.short_session_count += 1
        return logins


def _read_logins(batch: TrafficBatch) -> Iterator[Event]:
    records = batch.application_records
    if logins := records.get("login"):
        yield from read_record_events(logins, slice(None), "success", "service", "user")
    if sessions := records.get("ssh"):
        yield from read_record_events(sessions, slice(None), "auth_success", "auth_attempts", "auth_rejections")
    if logins := records.get("ntlm"):
        yield from read_record_events(logins, logins.rows["success"] >= 0, "success", "username")
    if exchanges := records.get("kerberos"):
        mask = exchanges.rows["success"] == 1
        for column in "error_name", "error_msg":
            mask |= match_text(exchanges, column, _KERBEROS_FAILURES.__contains__)
        mask &= match_text(exchanges, "request_type", "AS".__eq__)
        yield from read_record_events(exchanges, mask, "success", "client")


def _read_connections(batch: TrafficBatch) -> Iterator[Event]:
    """Yield the ended connections to login ports, and the snapshots of those in which a server sent an error."""
    records = batch.flows.records
    has_error = batch.payload_features.features[:, _ERROR_COLUMN] > 0
    for kind, indices, is_selected_port in (
        ("conn", batch.ended_indices, _IS_LOGIN_PORT),
        ("rejection", batch.snapshot_indices[has_error], _HAS_NO_LOGIN_RECORDS),
    ):
        if len(indices := select_exchanges(records, indices, is_selected_port)):
            summaries = summarise_connections(records, indices, batch.services)
            mask = (summaries["protocol"] == TCP) & is_selected_port[summaries["resp_p"]]
            if kind == "rejection":  # an error in a long session is not a failed login
                mask &= summaries["resp_bytes"] < SHORT_SESSION_BYTES.start * 2
            yield from read_connection_events(records.take(indices[mask]), summaries.compress(mask), kind)
