"""sensord protocols infer, sensord protocols export"""

import json
import re
import sys
from collections import Counter
from enum import StrEnum
from pathlib import Path

import click
lazy from msgspec.structs import replace
lazy from rich.console import Console

from sensord.cli.common import (
    PATH,
    UNCHECKED_PATH,
    OrderedGroup,
    config_option,
    filter_option,
    json_option,
    show_progress,
)
from sensord.errors import SensordError, build_missing_extra_error
lazy from sensord.api.protocols import Findings, count_pattern_matches, infer_protocols
lazy from sensord.config import load_config
lazy from sensord.inference.display import describe_signature, format_protocol
lazy from sensord.inference.export import rules, wireshark
lazy from sensord.inference.export.review import review_signature
lazy from sensord.inference.messages import MIN_MESSAGES
lazy from sensord.inference.profile import Profile
lazy from sensord.inference.segmentation.conversation import can_learn_conversation
lazy from sensord.sinks.owners import PROTOCOLS_EXPORT
lazy from sensord.storage.atomic import SECRET_FILE_MODE
lazy from sensord.storage.ownership import write_output

MAX_LISTED_UNDERSAMPLED = MAX_LISTED_MATCHES = 10


class Format(StrEnum):
    LUA = "lua"
    SURICATA = "suricata"
    SIGNATURE = "signature"


_FORMATS_BY_SUFFIX = {".rules": Format.SURICATA, ".toml": Format.SIGNATURE}


@click.group("protocols", cls=OrderedGroup)
def manage_protocols() -> None:
    """Learn unknown protocols; write a dissector or rules."""


@manage_protocols.command("infer")
@click.argument(
    "inputs", nargs=-1, required=True, type=UNCHECKED_PATH, help="Captures, or one .jsonl file of messages."
)
@click.option(
    "--out", type=PATH, metavar="DIR", help="The directory for the profiles. Without it, they are only shown."
)
@click.option("--all", "include_known", is_flag=True, help="Learn known protocols as well.")
@filter_option
@config_option
@json_option
def infer_profiles(
    inputs: tuple[Path, ...], out: Path | None, include_known: bool, bpf_filter: str, config: Path | None, as_json: bool
) -> None:
    """Learn the fields, keywords and message types of each unknown protocol."""
    with show_progress() as update_progress:
        findings = infer_protocols(
            inputs,
            include_known=include_known,
            bpf_filter=bpf_filter,
            config=load_config(config),
            on_progress=update_progress,
        )
    if out:
        findings.write(out)
    if as_json:
        print(json.dumps(findings.summary()))
    else:
        _print_result(findings)
        if out and findings.learned:
            print(f"profiles are in {out}", file=sys.stderr)
    if findings.learned and not can_learn_conversation():
        print(build_missing_extra_error("learning the order of message types", "order"), file=sys.stderr)


def _print_result(findings: Findings) -> None:
    console = Console(soft_wrap=True)
    for learned in findings.learned:
        console.print(*format_protocol(learned), "", sep="\n")
    for name, count in list(findings.too_few.items())[:MAX_LISTED_UNDERSAMPLED]:
        print(f"{name}: too few messages to learn from: {count}, and at least {MIN_MESSAGES} are needed")
    if len(findings.too_few) > MAX_LISTED_UNDERSAMPLED:
        print(f"{len(findings.too_few) - MAX_LISTED_UNDERSAMPLED:,} more have too few messages")
    if not findings.learned and not findings.too_few:
        print("no unknown protocol was found; --all learns the known ones")
    for what, counts in ("payload segments", findings.left_out), ("packets", findings.counts.skipped):
        if counts:
            print(
                f"{what} left out:",
                "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common()),
                file=sys.stderr,
            )


@manage_protocols.command("export")
@click.argument("profile", type=UNCHECKED_PATH, help="A profile, as `infer` or the sensor wrote it.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(Format, case_sensitive=False),
    help="Default: suricata for -o *.rules, signature for *.toml, else lua.",
)
@click.option("--output", "-o", type=PATH, metavar="FILE", help="Without it, standard output.")
@click.option("--name", help="The protocol's name, in place of the profile's.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    multiple=True,
    metavar="N",
    help="Server ports, in place of the learned ones.",
)
@click.option("--any-port", is_flag=True, help="Match by content alone.")
@click.option("--sid", type=click.IntRange(1, 4_000_000_000), metavar="N", help="The first rule's id.")
@click.option("--msg", help="The rules' alert message.")
@click.option("--classtype", help="The rules' class. Default: misc-activity.")
@click.option(
    "--check",
    type=UNCHECKED_PATH,
    multiple=True,
    metavar="CAPTURE",
    help="Count the conversations in it that the rules match.",
)
@click.option(
    "--force", is_flag=True, help="Write rules that miss most held-out conversations or match a known protocol."
)
def export_profile(
    profile: Path,
    output_format: Format | None,
    output: Path | None,
    name: str | None,
    port: tuple[int, ...],
    any_port: bool,
    sid: int | None,
    msg: str | None,
    classtype: str | None,
    check: tuple[Path, ...],
    force: bool,
) -> None:
    """Write a Wireshark dissector in Lua, Suricata rules, or a signature file for sensord."""
    output_format = output_format or _FORMATS_BY_SUFFIX.get(output.suffix.lower() if output else "", Format.LUA)
    if port and (any_port or output_format == Format.SIGNATURE):
        raise SensordError("--port cannot be combined with --any-port or a signature file, which match on every port")
    if (msg or classtype) and output_format != Format.SURICATA:
        raise SensordError("--msg and --classtype apply only to --format suricata")
    if check and output_format == Format.LUA:
        raise SensordError("--check applies only to --format suricata and --format signature")
    if name is not None and not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise SensordError(f"--name {name!r} must be up to 64 lower-case letters, digits and _, starting with a letter")
    learned = Profile.load(profile)
    ports = [] if any_port or output_format == Format.SIGNATURE else [*port] or learned.ports
    exported = replace(learned, name=name or learned.name, ports=ports)
    match output_format:
        case Format.SURICATA:
            options = rules.RuleOptions(sid, msg, classtype or rules.DEFAULT_CLASSTYPE)
            text = rules.generate_suricata_rules(exported, options)
        case Format.SIGNATURE:
            text = rules.generate_signature_file(exported)
        case Format.LUA:
            text = wireshark.generate_dissector(exported)
    if output_format != Format.LUA:
        notes = _review_export(learned, exported, check, force)
        text = text.replace("\n", "".join(f"\n# {note}" for note in notes) + "\n", 1)  # below the title
    if output:  # keywords may be secrets
        with write_output(output, PROTOCOLS_EXPORT, [profile, *check], SECRET_FILE_MODE) as file:
            file.write(text.encode())
    else:
        sys.stdout.write(text)


def _review_export(learned: Profile, exported: Profile, captures: tuple[Path, ...], force: bool) -> list[str]:
    """Print and return the fit of the patterns and any warnings. Without `force`, raise SensordError for a bad fit."""
    notes, check = [describe_signature(learned)], None
    if captures:
        check = count_pattern_matches(rules.select_patterns(exported), exported.ports, exported.transport, captures)
        counts = check.by_service + Counter({f"{key[0]} {key[1]}": count for key, count in check.by_port.items()})
        details = "".join(f"; {label}: {count:,}" for label, count in counts.most_common(MAX_LISTED_MATCHES))
        notes.append(f"--check: {counts.total():,} of {check.sampled_count:,} sampled conversations match{details}")
    review = review_signature(learned, bool(exported.ports), check)
    notes += [f"warning: {problem}" for problem in review.warnings + review.errors * force]
    print(*notes, sep="\n", file=sys.stderr)
    if review.errors and not force:
        raise SensordError(f"{'; '.join(review.errors)}; learn from more traffic, or specify --force to export them")
    return notes
