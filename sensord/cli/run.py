"""sensord run"""

import os
import sys
from pathlib import Path

import click

from sensord.cli.common import (
    PATH,
    PATH_TEXT,
    config_option,
    filter_option,
    foreign_model_option,
    model_option,
    plugins_option,
    sockets_option,
)
lazy from sensord.daemon import settings
lazy from sensord.daemon.service import Service


@click.command("run")
@click.option(
    "--interface", "-i", "interfaces", multiple=True, metavar="IFACE", help="An interface, or any. Repeatable."
)
@click.option(
    "--follow", type=PATH_TEXT, multiple=True, metavar="LOG", help="An eve.json or a Zeek log to follow. Repeatable."
)
@plugins_option
@config_option
@click.option("--out", type=PATH, metavar="DIR", help="The directory of logs and state.")
@click.option("--zmq", default="", metavar="ENDPOINT", help="Publish the alerts here.")
@model_option
@filter_option
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Threads that meter flows.")
@sockets_option
@foreign_model_option
@click.option("--check", is_flag=True, help="Only validate the configuration and the model.")
def run_daemon(
    interfaces: tuple[str, ...],
    follow: tuple[str, ...],
    plugins: tuple[str, ...],
    config: Path | None,
    out: Path | None,
    zmq: str,
    model_directory: Path | None,
    bpf_filter: str,
    workers: int | None,
    sockets: Path | None,
    force: bool,
    check: bool,
) -> None:
    """Watch live interfaces, and publish incidents as they happen."""
    paths = {"out": out, "model": model_directory, "sockets": sockets}
    directories = {name: str(path or "") for name, path in paths.items()}
    run_settings = settings.Settings(
        config,
        {
            "capture": {"interfaces": interfaces, "follow": follow, "filter": bpf_filter},
            "zmq": {"endpoint": zmq},
            "daemon": {"workers": workers, **directories},
        },
        plugins,
        force,
    )
    if check:
        settings.validate_config(effective_config := run_settings.read_config())
        version = settings.load_model(effective_config, force, refresh=False).version
        print(f"The configuration is valid, with model {version}.")
        return

    Service(run_settings).run()
    sys.stderr.flush()
    os._exit(0)  # the state is saved; do not wait for a protocol inference thread
