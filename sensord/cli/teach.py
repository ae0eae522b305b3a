"""sensord teach"""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

import sensord
from sensord.api.descriptions import format_outcome
from sensord.cli.common import (
    PATH,
    benign_labels_option,
    config_option,
    create_progress_logger,
    daemon_option,
    json_option,
    label_column_option,
    label_option,
    labelled_inputs_argument,
    model_directory_option,
    send_daemon_command,
    sockets_option,
)
from sensord.errors import SensordError
lazy from sensord.config import load_config


@click.command("teach")
@labelled_inputs_argument()
@model_directory_option()
@click.option("--from", "results", type=PATH, metavar="DIR", help="A directory that --out wrote.")
@click.option(
    "--incident",
    "--group",
    "incident",
    default="",
    metavar="ID",
    help="Teach this incident, or group, of that directory.",
)
@label_option
@label_column_option
@benign_labels_option
@click.option(
    "--labels", type=PATH, multiple=True, metavar="LOG", help="Label a capture's flows by an eve.json or notice.log."
)
@click.option("--attacker", "attackers", multiple=True, metavar="IP", help="Take only a capture's flows from here.")
@click.option("--victim", "victims", multiple=True, metavar="IP", help="Take only a capture's flows to here.")
@config_option
@click.option("--domain", default="", metavar="NAME", help="A verdict on this domain and its subdomains.")
@click.option("--signature-id", type=click.IntRange(1), metavar="ID", help="A verdict on this signature.")
@click.option("--reason", default="", metavar="TEXT", help="Why; `model history` shows it.")
@click.option("--expires", type=click.DateTime(["%Y-%m-%d"]), metavar="DATE", help="The day (UTC) a verdict ends.")
@click.option("--dry-run", is_flag=True, help="Show and check the lesson, but do not store it.")
@click.option("--force", is_flag=True, help="Take the lesson even if it hides a known attack.")
@click.option("--frozen", is_flag=True, help="Leave a SOINN model's encoder alone; needs no torch.")
@daemon_option
@sockets_option
@json_option
def teach_model(
    inputs: tuple[Path, ...],
    directory: Path | None,
    results: Path | None,
    incident: str,
    label: str,
    config: Path | None,
    domain: str,
    signature_id: int | None,
    reason: str,
    expires: datetime | None,
    dry_run: bool,
    force: bool,
    daemon: bool,
    sockets: Path | None,
    as_json: bool,
    **file_options: Any,
) -> None:
    """Add to a model without its old data. A new directory builds on the bundled model."""
    terms: dict[str, Any] = {"domain": domain, "signature_id": signature_id, "reason": reason}
    expiry_date = expires.date() if expires else None
    is_verdict = bool(incident or domain or signature_id) and not inputs
    if daemon and is_verdict and not (directory or results or config):
        options = {"label": label, "force": force, "dry_run": dry_run, "as_json": as_json}
        expiry_text = expiry_date.isoformat() if expiry_date else ""
        print(send_daemon_command(sockets, "teach", incident=incident, expires=expiry_text, **options, **terms), end="")
        return
    if daemon or not directory:
        raise SensordError("give --model DIR, or for the running daemon only --daemon --incident ID --label NAME")
    if bool(results) != bool(incident) or not (is_verdict or (inputs and not incident)):
        raise SensordError("give either files to learn from, or an incident with --from DIR --incident ID")
    outcome = sensord.teach(
        sensord.inspect(results, incident).incident if results else inputs,
        directory,
        label=label,
        config=load_config(config) if config else None,
        expires=expiry_date,
        force=force,
        dry_run=dry_run,
        on_step=create_progress_logger(),
        **terms,
        **file_options,
    )
    print(format_outcome(outcome, as_json, dry_run), end="")
