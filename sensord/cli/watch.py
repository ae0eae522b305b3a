"""sensord watch"""

from pathlib import Path

import click
lazy import msgspec

from sensord.cli.common import PATH, json_option
from sensord.errors import SensordError
lazy from sensord.sinks.zeromq.endpoints import get_default_endpoint, get_default_socket_directory, read_key
lazy from sensord.sinks.zeromq.merged import MergedEveLog, format_alert_line
lazy from sensord.sinks.zeromq.subscriber import AlertSubscriber, Checkpoint, receive_alerts


@click.command("watch")
@click.argument("endpoints", nargs=-1, help="ZeroMQ endpoints; else the daemon on this machine.")
@click.option("--out", type=PATH, metavar="DIR", help="Merge the alerts into DIR/eve.json, and resume from there.")
@click.option("--all", "backlog", is_flag=True, help="Start with the oldest alert that is kept.")
@click.option("--until-done", is_flag=True, help="End when every publisher has ended.")
@click.option("--key", type=PATH, metavar="FILE", help="This client's secret key.")
@click.option(
    "--server-key",
    "servers",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="The sensors' public key: one for all, or one for each.",
)
@json_option
def watch_alerts(
    endpoints: tuple[str, ...],
    out: Path | None,
    backlog: bool,
    until_done: bool,
    key: Path | None,
    servers: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Follow the alerts of one sensor or several.

    Alerts that were missed are fetched again, so each comes once and in order.
    """
    endpoints = endpoints or (get_default_endpoint(get_default_socket_directory()),)
    if bool(key) != bool(servers) or len(servers) not in (0, 1, len(endpoints)):
        raise SensordError("give --key with one --server-key for all endpoints, or with one for each")
    merged = MergedEveLog(out) if out else None
    feeds = [
        AlertSubscriber(
            endpoint,
            merged.get_checkpoint(endpoint) if merged else Checkpoint(),
            backlog or until_done,
            (read_key(key), read_key(servers[number % len(servers)])) if key else None,
        )
        for number, endpoint in enumerate(endpoints)
    ]
    for alerts in receive_alerts(feeds, until_done):
        if merged:
            merged.add_alerts(alerts)
        for _, record in alerts:
            print(msgspec.json.encode(record).decode() if as_json else format_alert_line(record), flush=True)
