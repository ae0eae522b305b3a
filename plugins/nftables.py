"""Block attackers for `seconds` with nftables. Unless `enforce` is set, only log the blocks."""

import subprocess
import time
from collections import deque
from ipaddress import ip_address, ip_network
from typing import Annotated, NamedTuple

from msgspec import Meta

from sensord.hooks import Connection, Incident, Plugin, SensordError
from sensord.schema.families import normalize_family

FORGEABLE = {"syn_flood", "udp_flood", "icmp_flood", "amplification"}
PROBES = {"port_scan", "host_sweep"}  # no handshake verifies their source, so blocking them is opt-in
APPLICATION_FLOODS = {"http_flood", "slow_dos"}  # their `src_hosts` may include legitimate clients of the target

# The kernel expires each element, so a block ends at its timeout even if sensord has stopped.
_RULES = """
add table inet {table}
add set inet {table} blocked4 {{ type ipv4_addr; flags timeout; size 65536; }}
add set inet {table} blocked6 {{ type ipv6_addr; flags timeout; size 65536; }}
add chain inet {table} block {{ type filter hook prerouting priority raw; policy accept; }}
flush chain inet {table} block
add rule inet {table} block ip saddr @blocked4 counter drop
add rule inet {table} block ip6 saddr @blocked6 counter drop
"""


_LOWEST_SEVERITY = 4
_MAX_HOSTS = 65536
_RENEWAL_ATTEMPTS = 5  # connections in a minute
_MIN_FLOOD_CONNECTIONS = 20  # in a minute, from one source of an application flood to its target


class _Block(NamedTuple):
    start_time: float
    port: int | None
    attempt_times: deque[float]


def _insert_newest[Key, Value](table: dict[Key, Value], key: Key, value: Value) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _MAX_HOSTS:
        del table[next(iter(table))]


class Nftables(Plugin):
    enforce: Annotated[bool, Meta(description="Apply the blocks; requires CAP_NET_ADMIN")] = False
    seconds: Annotated[int, Meta(ge=1, le=90 * 86400, description="The duration of a block")] = 3600
    families: Annotated[frozenset[str], Meta(description="The families whose sources are blocked")] = frozenset(
        ("brute_force", "web_attack", "http_flood", "slow_dos")
    )
    min_score: Annotated[float, Meta(ge=0, le=1, description="The lowest score of an incident that blocks")] = 0.9
    never: Annotated[
        tuple[str, ...], Meta(description="Networks that are never blocked, in addition to the home networks")
    ] = ()
    table: Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_]*\Z", description="The nftables table")] = "sensord"

    def sensord_check(self) -> None:
        self._families = {*map(normalize_family, self.families)}
        if forgeable := {family for family in FORGEABLE if normalize_family(family) in self._families}:
            raise SensordError(
                f"the sources of {', '.join(sorted(forgeable))} may be forged, so they are never blocked"
            )
        try:
            self._never = [ip_network(network, strict=False) for network in self.never]
        except ValueError as error:
            raise SensordError(f"[plugins.nftables] `never`: {error}") from None

    def sensord_init(self) -> None:
        self._blocks: dict[str, _Block] = {}  # by host, least recently blocked first
        self._handshake_hosts: dict[str, None] = {}  # least recently seen first
        self._unverified: dict[str, Incident] = {}  # by source; reconsidered at its next handshake
        # The next three are keyed by (source, target).
        self._connection_counts: dict[tuple[str, str], tuple[float, int]] = {}  # a minute's start, and its count
        self._high_rate_times: dict[tuple[str, str], float] = {}  # when the count last reached the minimum
        self._deferred: dict[tuple[str, str], Incident] = {}  # listed sources that are below the minimum
        self._pending_hosts: set[str] = set()
        self._next_flush_time = 0.0
        try:
            self._run_nft(_RULES.format(table=self.table))
        except OSError as error:
            raise SensordError(str(error)) from None
        self._log = self.log_stream("blocks", ts="time", incident_id="string", src="addr", action="string")

    def new_connection(self, c: Connection) -> None:
        """Capture precedes the firewall, so a blocked host's attempts on the attacked port renew its block."""
        host, now = c.id.orig_h, self.network_time
        if "h" in c.history and ("A" in c.history or "D" in c.history):
            _insert_newest(self._handshake_hosts, host, None)
            self._count_connection(host, c.id.resp_h)
            incident = self._unverified.pop(host, None)
            if incident and now - incident.last_seen.timestamp() <= 60:
                self._handle_sources(incident, [host])
        block = self._blocks.get(host)
        if block and now - block.start_time < self.seconds and block.port in (None, c.id.resp_p):
            block.attempt_times.append(now)
            is_attacking = len(block.attempt_times) == _RENEWAL_ATTEMPTS and now - block.attempt_times[0] <= 60
            if is_attacking and now - block.start_time >= min(10, self.seconds / 4):
                self.counts["renewed"] += 1
                self._block_hosts([host], block.port)

    def incident(self, incident: Incident) -> None:
        if normalize_family(incident.family) not in self._families or (
            incident.state == "closed" and incident.revision > 1
        ):
            return
        self._handle_sources(incident, [*filter(None, dict.fromkeys([incident.src, *incident.src_hosts]))])

    def _count_connection(self, host: str, target: str) -> None:
        """Count an established connection, and reconsider a deferred source once it reaches the minimum rate."""
        pair, now = (host, target), self.network_time
        start_time, count = self._connection_counts.get(pair, (now, 0))
        if now - start_time > 60:
            start_time, count = now, 0
        _insert_newest(self._connection_counts, pair, (start_time, count + 1))
        if count + 1 >= _MIN_FLOOD_CONNECTIONS:
            _insert_newest(self._high_rate_times, pair, now)
            incident = self._deferred.pop(pair, None)
            if incident and now - incident.last_seen.timestamp() <= self.seconds:
                self._handle_sources(incident, [host])

    def _handle_sources(self, incident: Incident, sources: list[str]) -> None:
        hosts = []
        for host in sources:
            action = self._get_exemption(incident, host) or ("blocked" if self.enforce else "would block")
            if action == "blocked" and time.time() - incident.last_seen.timestamp() > self.seconds:
                action = "spared as past"  # an old capture is being analysed
            if action == "blocked":
                hosts.append(host)
            if action == "spared as forgeable" and not incident.behaviour:  # a finding may precede `new_connection`
                _insert_newest(self._unverified, host, incident)
            if action == "spared as low rate":
                _insert_newest(self._deferred, (host, incident.dst), incident)
            self.counts[action] += 1
            self._log.write(ts=incident.last_seen.timestamp(), incident_id=incident.id, src=host, action=action)
        self._block_hosts(hosts, incident.dst_port if incident.port_count == 1 else None)

    def sensord_done(self) -> None:
        self._flush_blocks()

    def _get_exemption(self, incident: Incident, host: str) -> str:
        address = ip_address(host)
        if self.is_home(host) or address.is_multicast or "%" in host or any(address in net for net in self._never):
            return "spared as ours"
        if incident.behaviour:
            has_handshakes = incident.behaviour.mean.get("established", 0) >= 0.5
            is_verified = has_handshakes and (incident.src_count == 1 or host in self._handshake_hosts)
        else:  # findings or a digest; another tool's alert has no `model`
            is_verified = incident.proto == "tcp" and bool(incident.model) and host in self._handshake_hosts
        if FORGEABLE & set(incident.also) or (incident.family not in PROBES and not is_verified):
            return "spared as forgeable"
        # On a live link, inbound probes are in a digest from the first source.
        is_digest = incident.src_count > 1 or incident.family in PROBES
        if incident.score < self.min_score or (incident.severity == _LOWEST_SEVERITY and not is_digest):
            return "spared as uncertain"
        if incident.family in APPLICATION_FLOODS and incident.src_count > 1:
            high_rate_time = self._high_rate_times.get((host, incident.dst))
            if high_rate_time is None or self.network_time - high_rate_time > self.seconds:
                return "spared as low rate"
        return ""

    def _block_hosts(self, hosts: list[str], port: int | None) -> None:
        """Queue `hosts`. Calls to `nft` are batched, so that a burst of incidents stays within the handler timeout."""
        if not hosts:
            return
        if not self._pending_hosts:
            self.schedule(0.5, self._flush_blocks)
        for host in hosts:
            _insert_newest(self._blocks, host, _Block(self.network_time, port, deque(maxlen=_RENEWAL_ATTEMPTS)))
        self._pending_hosts.update(hosts)
        if time.monotonic() >= self._next_flush_time:
            self._flush_blocks()

    def _flush_blocks(self) -> None:
        """Apply the pending blocks in one transaction, which also recreates a deleted table."""
        hosts, self._pending_hosts = self._pending_hosts, set()
        if hosts:
            commands = [_RULES.format(table=self.table)]
            for address in map(ip_address, hosts):
                element = f"element inet {self.table} blocked{address.version} {{ {address}"
                add_command = f"add {element} timeout {self.seconds}s }}"
                # `add` alone keeps the timeout of an existing element.
                commands += add_command, f"delete {element} }}", add_command
            self._run_nft("\n".join(commands) + "\n")
            self._next_flush_time = time.monotonic() + 0.5

    def _run_nft(self, commands: str) -> None:
        if self.enforce:
            process = subprocess.run(["nft", "-f", "-"], input=commands, capture_output=True, text=True, check=False)
            if process.returncode:
                raise OSError(f"nft failed: {process.stderr.strip().partition(chr(10))[0]}")
