"""Check that the report of an infection has what tshark finds, given the manifest's infected host and servers.

Usage: python -m benchmarks.forensics_completeness OUTPUT_DIRECTORY NAME...
NAME is a part of the file name of a reference capture. Files are hashed in memory, and never written.
"""

import hashlib
import html
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.splits import ReferenceCapture, read_reference_captures
from sensord.analyzers.uris import redact_uri
from sensord.api.analysis import analyze

# Executables, archives and documents
PAYLOAD_PREFIXES = b"MZ", b"\x7fELF", b"PK\3\4", b"Rar!", b"%PDF", b"\xd0\xcf\x11\xe0", b"{\\rt", b"FWS", b"CWS", b"ZWS"
PLACEHOLDERS = {"", "NULL", "WORKGROUP", "00:00:00:00:00:00"}  # tshark's values that identify nothing
MIN_BINARY_BYTES = 16 << 10  # of any other download from a listed server that is not text or an image


def run_tshark(capture: Path, display_filter: str, *options: str) -> str:
    command = ["tshark", "-n", "-r", capture, "-o", "tcp.reassemble_out_of_order:TRUE", "-Y", display_filter, *options]
    return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout


def read_fields(capture: Path, display_filter: str, *fields: str) -> list[list[str]]:
    output = run_tshark(capture, display_filter, "-Tfields", "-Eoccurrence=f", *(f"-e{field}" for field in fields))
    return [line.split("\t") for line in output.splitlines()]


def hash_downloads(capture: Path, host: str, servers: set[str]) -> Iterator[str]:
    """Yield the SHA-256 of each payload that `host` has downloaded."""
    display_filter = f"http.response.code == 200 && http.file_data && ip.dst == {host}"
    for packet in json.loads(run_tshark(capture, display_filter, "-Tjson", "-x", "-Jhttp ip")):
        layers = packet["_source"]["layers"]
        body = bytes.fromhex(layers["http"].get("http.file_data_raw", [""])[0])
        is_binary = b"\0" in body and not body.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"\0\0\1\0"))
        is_opaque = is_binary and len(body) >= MIN_BINARY_BYTES and layers["ip"]["ip.src"] in servers
        if body.startswith(PAYLOAD_PREFIXES) or is_opaque:
            yield hashlib.sha256(body).hexdigest()


def find_expected_values(capture: ReferenceCapture) -> tuple[dict[str, set[str]], list[str]]:
    """Return tshark's values by kind, and the listed servers that exchanged data, in order of first contact."""
    host, servers = capture.attackers[0], set(capture.victims)
    columns = {
        "MAC": "eth.src",
        "name": "dhcp.option.hostname browser.server ntlmssp.auth.hostname",
        "user": "kerberos.CNameString ntlmssp.auth.username",
        "address": "ip.dst",
        "domain": "http.host tls.handshake.extensions_server_name",
        "URL": "http.request.uri",
        "JA3": "tls.handshake.ja3",
    }
    fields = ["ip.src", "tcp.len", *" ".join(columns.values()).split()]
    expected, contacted = {kind: set[str]() for kind in columns}, dict[str, None]()
    for values in read_fields(capture.path, f"ip.src == {host} && !icmp", *fields):
        row = dict(zip(fields, values, strict=True))
        is_listed = row["ip.dst"] in servers and row["tcp.len"] not in ("", "0")
        if row["ip.dst"] in servers:
            contacted[row["ip.dst"]] = None
        for kind, names in columns.items():
            if is_listed or kind in ("MAC", "name", "user"):
                expected[kind] |= {row[name] for name in names.split()} - PLACEHOLDERS
    expected["name"] |= {name[:-1] for name in expected["user"] if name.endswith("$")}
    expected["user"] = {name for name in expected["user"] if not name.endswith("$")}
    expected["domain"] = {name.partition(":")[0] for name in expected["domain"]}
    expected["URL"] = {*map(redact_uri, expected["URL"])}
    expected["SHA-256"] = {*hash_downloads(capture.path, host, servers)}
    return {"host": {host}} | expected, [server for server in contacted if server in expected["address"]]


def compare_report(capture: ReferenceCapture, directory: Path) -> None:
    """Print how many values of each kind are in the text of the report, and in its story of the host."""
    analyze(capture.path, directory)
    page = re.sub(r"<script.*?</script>", "", (directory / "report.html").read_text(), flags=re.DOTALL)
    story = "".join(re.findall(r"<article[^>]*story.*?</article>", page, re.DOTALL)[:1])
    page, story = (
        html.unescape(re.sub(r"<wbr>|(<[^>]*>)", lambda tag: " " * bool(tag[1]), text)).lower()
        for text in (page, story)
    )
    expected, servers = find_expected_values(capture)
    print(capture.path.name)
    for kind, values in expected.items():
        patterns = {value: re.compile(re.escape(value.lower()) + r"(?!\d)") for value in values}
        absent = sorted(value for value, pattern in patterns.items() if not pattern.search(page))
        story_count = sum(bool(pattern.search(story)) for pattern in patterns.values())
        examples = "".join(f"\n    absent: {value[:100]}" for value in absent[:3])
        print(f"  {kind}: {len(values) - len(absent)} of {len(values)}; {story_count} in the story{examples}")
    positions = [match.start() for server in servers if (match := re.search(re.escape(server) + r"(?!\d)", story))]
    print(f"  servers in order of first contact: {positions == sorted(positions)}", flush=True)


def main(output_directory: Path, names: list[str]) -> None:
    captures = read_reference_captures()
    for name in names:
        compare_report(next(capture for capture in captures if name in capture.path.name), output_directory / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
