"""The manifest: a directory's captures and their labels."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class ManifestEntry(NamedTuple):
    file: str
    label: str
    attacker_ips: str = ""
    victim_ips: str = ""
    background: str = "benign"


def format_capture_path(label: str, scenario: str, index: int) -> str:
    return f"{'benign' if label == 'benign' else 'attack/' + label}/{scenario}__{index}.pcap"


def write_manifest(output_directory: Path, entries: Iterable[ManifestEntry]) -> None:
    with (output_directory / "manifest.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([ManifestEntry._fields, *sorted(entries)])
