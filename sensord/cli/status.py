"""sensord status"""

import json
from datetime import timedelta
from pathlib import Path

import click

from sensord.cli.common import json_option, send_daemon_command, sockets_option
from sensord.util.text import escape_unprintable


def _format_baseline(counters: dict[str, int]) -> str:
    remaining = timedelta(seconds=counters["warm_up_seconds_left"])
    state = f"warming up, {remaining} left" if remaining else "active"
    return f"{state}; {counters['established_site_prototypes']:,} of {counters['site_prototypes']:,} prototypes in use"


@click.command("status")
@sockets_option
@json_option
def print_status(sockets: Path | None, as_json: bool) -> None:
    """Print the status of the running daemon."""
    reply = send_daemon_command(sockets, "status")
    if as_json:
        print(json.dumps(reply))
        return

    def format_counts(counts: dict[str, int]) -> str:
        return ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count) or "none"

    latency = reply["latency_seconds"]
    rows = {
        "sensor": f"{reply['name']}, sensord {reply['version']}, up {timedelta(seconds=int(reply['uptime_seconds']))}",
        "model": f"{reply['model']}; {reply['learned_protocols']} protocols learned",
        "baseline": _format_baseline(reply["detectors"]["channels"]),
        "interfaces": ", ".join(f"{name} ({state})" for name, state in reply["interfaces"].items()),
        "packets": f"{reply['packets']:,}; dropped by the kernel: {reply['kernel_drops']:,}",
        "in no flow": format_counts(reply["skipped"]),
        "load": f"{'OVERLOADED' if reply['overloaded'] else 'keeping up'}; payloads shed: {reply['payloads_shed']:,}",
        "flows": f"{reply['flows']:,} ended",
        "incidents": f"{reply['incidents']:,} since the start, {reply['open_incidents']:,} open",
        "suppressed": format_counts(reply["suppressed"]),
        "tables": ", ".join(
            f"{name} {used:,} of {reply['table_size'][name]:,}" for name, used in reply["table_used"].items()
        ),
        "evicted": format_counts(reply["evicted"]),
        "analyzers": format_counts(reply["analyzers"]),
        "queues": "ring {ring_share:.0%}, batches {batches}, unsaved alerts {unsaved_alerts}".format(**reply["queues"]),
        "latency": f"median {1000 * latency['50']:.0f} ms, 99th percentile {1000 * latency['99']:.0f} ms",
        "lost lines": format_counts(reply["lost_lines"]),
        "delivery": f"backlog: {format_counts(reply['delivery_backlog'])}; "
        f"dropped: {format_counts(reply['delivery_dropped'])}",
        "memory": f"{reply['memory_bytes'] >> 20} MB",
        "alerts": f"{reply['endpoint']} and {reply['out']}",
    }
    for name, text in rows.items():
        print(f"{name:11} {escape_unprintable(text)}")
