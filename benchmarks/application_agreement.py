"""Measure how well the application records agree with Zeek's logs and with tshark.

python -m benchmarks.application_agreement SHARED_DIRECTORY [TSHARK_CACHE_DIRECTORY]
"""

import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.schema import Column
from sensord.analyzers.stage import analyze_capture

UNCOMPARED_COLUMNS = ("ts", "uid", "uids", "fuid", "orig_fuids", "resp_fuids")  # masked in Zeek's baselines, or random
TSHARK_FILTER = "(dns.flags.response==0 || http.request.method || tls.handshake.type==1) && !icmp && !icmpv6"
TSHARK_FIELDS = (
    "frame.protocols dns.qry.name http.request.method http.request.uri tls.handshake.extensions_server_name "
    "tls.handshake.ja3"
)


def read_records(capture: Path) -> dict[str, list[dict[str, Any]]]:
    records = defaultdict(list)
    for batches in analyze_capture(capture):
        for path, batch in batches.items():
            records[path] += batch.to_dicts()
    return records


def format_zeek_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(format_zeek_value(item).replace(",", "\\x2c") for item in value) or "(empty)"
    if isinstance(value, bool):
        return "FT"[value]
    return "-" if value is None else f"{value:.6f}" if isinstance(value, float) else str(value) or "(empty)"


def is_equal(column: Column, expected: str, value: Any) -> bool:
    """Return whether `value` equals Zeek's text `expected`. Sets are unordered, and times may be rounded either way."""
    actual = format_zeek_value(value)
    if column.zeek_type.startswith("set"):
        return sorted(actual.split(",")) == sorted(expected.split(","))
    if column.zeek_type == "time" and "-" not in (actual, expected):
        return expected.startswith("X") or abs(value - float(expected)) < 2e-6  # X: masked in the baseline
    if column.name == "host_key_fingerprint":  # the baselines have a prefix
        return actual[:39] == expected[:39]
    return actual == expected


def compare_with_zeek(directory: Path) -> tuple[Counter[str], Counter[str], list[str]]:
    """Return, by log, the numbers of Zeek's rows and of those that we reproduce, and a line for each difference."""
    totals, matches, differences = Counter[str](), Counter[str](), []
    for capture in sorted(directory.glob("*.pcap*")):
        logs = {path: log for path in RECORD_TYPES if (log := capture.with_suffix(f".{path}.log")).exists()}
        if not logs:
            continue
        records = read_records(capture)
        for path, log in logs.items():
            lines = log.read_text().replace("\\\\", "\\").splitlines()
            names = next(line for line in lines if line.startswith("#fields")).split("\t")[1:]
            written = {column.name for column in RECORD_TYPES[path].logged_columns} - {*UNCOMPARED_COLUMNS}
            for line in (line for line in lines if not line.startswith("#")):
                expected = {name: value for name, value in zip(names, line.split("\t"), strict=True) if name in written}
                candidates = [
                    {
                        name: (value, actual)
                        for name, value in expected.items()
                        if not is_equal(RECORD_TYPES[path].get_column(name), value, actual := record[name])
                    }
                    for record in records[path]
                ]
                closest = min(candidates, key=len, default=None)
                totals[path] += 1
                if closest == {}:
                    matches[path] += 1
                    del records[path][candidates.index(closest)]
                else:
                    differences.append(f"{log.name}: (expected, actual) {closest}")
    return totals, matches, differences


def normalize_request(method: str, uri: str) -> str:
    """Return the method and the printable ASCII path, without the parameters, which may be redacted."""
    return f"{method} {re.split(r'[?;=]|[^ -\[\]-~]', uri)[0]}"


def normalize_query(query: str) -> str:
    """Return `query` in lower case up to its first unprintable byte, which tshark escapes differently."""
    return re.split(r"[^ -\[\]-~]", query)[0].lower().replace("<root>", "")


def read_tshark_values(capture: Path, cache_directory: Path) -> dict[str, set[str]]:
    """Return tshark's distinct DNS queries, HTTP requests, server names and JA3 hashes."""
    cached = cache_directory / f"{capture.name}.tsv"
    if not cached.exists():
        command = ["tshark", "-n", "-r", str(capture), "-o", "tcp.reassemble_out_of_order:TRUE", "-Y", TSHARK_FILTER]
        command += ["-T", "fields", "-E", "aggregator=\x1f", *(f"-e{field}" for field in TSHARK_FIELDS.split())]
        cached.write_bytes(subprocess.run(command, capture_output=True, check=False).stdout)
    values = defaultdict(set)
    for line in cached.read_text(errors="replace").split("\n")[:-1]:
        protocols, *fields = line.split("\t")
        queries, methods, uris, names, hashes = ([*filter(None, field.split("\x1f"))] for field in fields[:5])
        values["dns"] |= {normalize_query(query) for query in queries if query != "<Name too long>"}
        if ":tcp" in protocols and ":ssdp" not in protocols:
            decoded = (unquote_to_bytes(uri).decode("latin-1") for uri in uris)
            values["http"] |= set(map(normalize_request, methods, decoded, strict=False))
        if ":dtls" not in protocols:
            transport = "quic" if ":quic" in protocols else "tls"
            values[f"{transport} server_name"] |= set(names)
            values[f"{transport} ja3"] |= set(hashes)
    return values


def compare_with_tshark(captures: list[Path], cache_directory: Path) -> tuple[Counter[str], Counter[str], list[str]]:
    """Return, by kind, the numbers of tshark's distinct values per capture and of those found, and the misses."""
    totals, matches, differences = Counter[str](), Counter[str](), []
    for capture in captures:
        expected_values = read_tshark_values(capture, cache_directory)
        if not any(expected_values.values()):
            continue
        actual = defaultdict(set)
        for batches in analyze_capture(capture):
            if dns := batches.get("dns"):
                actual["dns"] |= {normalize_query(query or "") for query in dns.get_values("query")}
            if http := batches.get("http"):
                uris = (unquote_to_bytes(uri or b"").decode("latin-1") for uri in http.get_values("raw_uri"))
                actual["http"] |= set(map(normalize_request, http.get_values("method"), uris, strict=True))
            if ssl := batches.get("ssl"):
                for name in ("server_name", "ja3"):
                    actual[name] |= set(ssl.get_values(name))
        if additional := actual["ja3"] - expected_values["tls ja3"] - expected_values["quic ja3"] - {None}:
            differences.append(f"{capture.name}: {len(additional)} ja3 that tshark lacks, e.g. {min(additional)!r}")
        for kind, expected in expected_values.items():
            missing = expected - actual[kind.split()[-1]]
            totals[kind] += len(expected)
            matches[kind] += len(expected) - len(missing)
            if missing:
                differences.append(f"{capture.name}: {len(missing)}/{len(expected)} {kind}, e.g. {min(missing)[:60]!r}")
    return totals, matches, differences


def print_report(peer: str, totals: Counter[str], matches: Counter[str], differences: list[str]) -> None:
    print(*differences, sep="\n")
    for kind, total in (+totals).items():
        print(f"{peer} {kind}: {matches[kind]} of {total} ({matches[kind] / total:.2%})", flush=True)
    print(f"{peer} total: {matches.total()} of {totals.total()} ({matches.total() / totals.total():.2%})", flush=True)


def main() -> None:
    shared = Path(sys.argv[1])
    print_report("Zeek", *compare_with_zeek(shared / "oracles/zeek/application"))
    if len(sys.argv) > 2:
        cache_directory = Path(sys.argv[2])
        cache_directory.mkdir(exist_ok=True)
        captures = sorted(path for pattern in ("*.pcap*", "*.cap*") for path in shared.glob(f"captures*/**/{pattern}"))
        print_report("tshark", *compare_with_tshark(captures, cache_directory))


if __name__ == "__main__":
    main()
