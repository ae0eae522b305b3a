"""Changes in what a host of the site does: a server's first outbound connection, a workstation's first remote service.

Only the daemon runs this, since it needs days of history. Its findings are of low severity.
"""

from collections.abc import Iterator

import numpy as np

from sensord.capture.records import SECOND, TCP
from sensord.detect.activities.events import format_address
from sensord.detect.activities.state import Entry, EntryTable, TableDetector
from sensord.detect.detector import DetectorContext, TrafficBatch
from sensord.detect.findings import Fact, Finding
from sensord.schema.families import NOVEL

DAY = 86_400 * SECOND
WARM_UP, RETENTION = 7 * DAY, 30 * DAY  # for each host
MAX_HOSTS = 16_384
REMOTE_SERVICE_PORTS = 22, 23, 135, 445, 3389, 5900, 5985, 5986  # SSH, Telnet, RPC, SMB, RDP, VNC and WinRM


class _Host(Entry):
    """When it was first seen in each role, or 0."""

    outbound_time: int = 0
    server_time: int = 0

    def get_weight(self) -> int:
        return -min(self.outbound_time or self.server_time, self.server_time or self.outbound_time)


def _select_first_rows(addresses: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return the first row in `mask` of each of `addresses` (ADDRESS [n])."""
    rows = np.flatnonzero(mask)
    keys = addresses["high"][rows] * 0x2545F4914F6CDD1D + addresses["low"][rows]
    return rows[np.unique(keys, return_index=True)[1]].tolist()


class RoleDetector(TableDetector):
    name = "roles"
    table_names = ("hosts",)

    def __init__(self, context: DetectorContext) -> None:
        super().__init__(context)
        self.hosts = EntryTable(_Host, MAX_HOSTS, RETENTION)

    def process_batch(self, batch: TrafficBatch) -> Iterator[Finding]:
        if not self.context.is_live:
            return
        flows = batch.flows.records
        has_exchange = (flows["connection"]["sides"]["payload_bytes"] > 0).all(1)
        rows = np.flatnonzero(has_exchange & (flows["protocol"] == TCP))
        if not len(rows):
            return
        sides = flows["connection"]["originator"][rows]
        clients, servers = flows["addresses"][rows, sides], flows["addresses"][rows, 1 - sides]
        ports, is_inside = flows["ports"][rows, 1 - sides], self.context.is_home(servers)
        is_remote = np.isin(ports, REMOTE_SERVICE_PORTS)
        selected = {
            *_select_first_rows(clients, self.context.is_home(clients) & ~is_inside),
            *_select_first_rows(servers, is_inside & is_remote),
            *_select_first_rows(servers, is_inside & ~is_remote),
        }
        for row in sorted(selected):
            src, dst = format_address(clients[row].item()), format_address(servers[row].item())
            time, port = int(flows["last"][rows[row]]), int(ports[row])
            host = self.hosts.touch_entry(dst if is_inside[row] else src, time)
            if not is_inside[row]:
                if not host.outbound_time and host.server_time and time - host.server_time >= WARM_UP:
                    text = f"The server {src} connected to the outside ({dst}, tcp/{port})"
                    yield _build_finding("first outbound connection", text, src, dst, port, host.server_time, time)
                host.outbound_time = host.outbound_time or time
                continue
            if is_remote[row] and not host.server_time and host.outbound_time and time - host.outbound_time >= WARM_UP:
                text = f"The workstation {dst} served a connection (tcp/{port}, from {src})"
                yield _build_finding("first remote service", text, src, dst, port, host.outbound_time, time)
            host.server_time = host.server_time or time


def _build_finding(stage: str, text: str, src: str, dst: str, port: int, start_time: int, time: int) -> Finding:
    return Finding(
        family=NOVEL,
        key=f"{stage} {dst}",
        stage=stage,
        title=stage.capitalize(),
        confidence=0.3,
        evidence=(Fact(f"{text} for the first time in {(time - start_time) // DAY} days"),),
        first_seen=time,
        last_seen=time,
        src=src,
        dst=dst,
        dst_port=port,
        protocol=TCP,
        severity=4,
    )
