"""The laboratory's process 1 for `tools.py`: a test host for each tool, routed by the servers' namespace."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path

from pcaps.manifest import ManifestEntry, format_capture_path, write_manifest
from pcaps.protocols import words
from pcaps.record import lab
from pcaps.record.lab import SERVER_NETNS_PREFIX, run_command
from pcaps.record.rounds import run_tcpdump
from pcaps.record.tools import FIREWALLED, PATHS, SUBNET, TOOLS, WORDS, Tool
from pcaps.wire.random_source import RandomSource

MAX_PARALLEL_TOOLS = 6
MAX_PACKETS = 30_000  # per tool
LIVE_HOSTS = (1, 3, 9, 10, 20, 21, 50, 101, 102, 200)  # the subnet's hosts
FIREWALL = f"""
table ip lab {{
    chain in {{
        type filter hook input priority 0
        ip daddr {FIREWALLED} tcp dport {{ 22, 80, 443 }} accept
        ip daddr {FIREWALLED} meta l4proto {{ tcp, udp }} drop
    }}
}}
"""


def prepare_lab() -> None:
    rng = RandomSource("tools")
    WORDS.write_text("".join(f"{rng.choice(words.WORDS)}{host_index}\n" for host_index in range(400)))
    PATHS.write_text("".join(f"{word}{end}\n" for word, end in product(words.WORDS, ("", "s", "_old", ".bak", "2"))))
    for host in LIVE_HOSTS:
        run_command(*SERVER_NETNS_PREFIX, "ip", "address", "add", f"{SUBNET}.{host}/32", "dev", "lo")
    run_command(*SERVER_NETNS_PREFIX, "ip", "link", "set", "lo", "up")
    run_command(*SERVER_NETNS_PREFIX, "sh", "-c", "echo 0 > /proc/sys/net/ipv4/ip_forward")
    run_command(*SERVER_NETNS_PREFIX, "nft", FIREWALL)


def add_host(host_index: int) -> tuple[str, ...]:
    """Create a test host's namespace, and return the command prefix that runs a program in it."""
    name, lan = f"host{host_index}", f"10.80.{host_index}"
    host_prefix = ("ip", "netns", "exec", name)
    run_command("ip", "netns", "add", name)
    run_command(*SERVER_NETNS_PREFIX, "ip", "link", "add", name, "type", "veth", "peer", "name", "wire", "netns", name)
    for netns_prefix, device, address in (SERVER_NETNS_PREFIX, name, 1), (host_prefix, "wire", 7):
        run_command(*netns_prefix, "ip", "address", "add", f"{lan}.{address}/24", "dev", device)
        run_command(*netns_prefix, "ethtool", "-K", device, "tx", "off", "tso", "off", "gso", "off")
        run_command(*netns_prefix, "ip", "link", "set", device, "up")
    run_command(*host_prefix, "ip", "link", "set", "lo", "up")
    run_command(
        *host_prefix, "ip", "route", "add", "default", "via", f"{lan}.1"
    )  # the servers' namespace forwards nothing
    return host_prefix


@contextmanager
def run_in_background(prefix: tuple[str, ...], command: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run a shell command, and kill its process group when the block exits."""
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        [*prefix, "sh", "-c", command],
        stdin=devnull,
        stdout=devnull,
        stderr=devnull,
        cwd=lab.HOME,
        env=os.environ | {"HOME": str(lab.HOME)},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def record_tool(output_directory: Path, file: str, host_index: int, tool: Tool, seconds: float) -> ManifestEntry:
    host_prefix, lan = add_host(host_index), f"10.80.{host_index}"
    command, victim, server = (text.format(lan=lan, router=f"{lan}.1") for text in tool[2:])
    recording = lab.HOME / f"{host_index}.pcap"
    with ExitStack() as stack:
        stack.enter_context(run_tcpdump(recording, 640, MAX_PACKETS, "ip or arp", host_prefix))
        if server:
            stack.enter_context(run_in_background(SERVER_NETNS_PREFIX, server))
            time.sleep(1)
        with run_in_background(host_prefix, command) as process, suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
    sent = subprocess.run(
        ["tcpdump", "-Zroot", "-nr", recording, "-c", "5", "src", f"{lan}.7"], capture_output=True
    ).stdout
    if sent.count(b"\n") < 5:
        raise SystemExit(f"the command sent fewer than 5 packets: {command}")
    (output_directory / file).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(recording, output_directory / file)
    return (
        ManifestEntry(file, tool.label)
        if tool.label == "benign"
        else ManifestEntry(file, tool.label, f"{lan}.7", victim)
    )


if __name__ == "__main__":
    destination, duration, only = Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]
    lab.build_lab()
    prepare_lab()
    run_counts: Counter[str] = Counter()
    with ThreadPoolExecutor(MAX_PARALLEL_TOOLS) as pool:
        jobs = []
        for index, selected_tool in enumerate(tool for tool in TOOLS if tool.name in only or not only):
            run_counts[selected_tool.name] += 1
            name = format_capture_path(
                selected_tool.label, "tool_" + selected_tool.name, run_counts[selected_tool.name]
            )
            jobs.append(pool.submit(record_tool, destination, name, index + 1, selected_tool, duration))
        write_manifest(destination, [job.result() for job in jobs])
