"""Benchmark the daemon between two network namespaces that have no route out. Needs root and tcpreplay.

    python -m benchmarks.live MIX FLOOD [--only speed,idle,latency,lesson] [--soak MINUTES] [--kills COUNT]

MIX and FLOOD are the workloads of benchmarks/workloads.py, whose addresses are all loopback's. Both are
replayed, so build MIX only from benign captures.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np

from tests.daemon.lab import SENSORD, Lab, Subscriber, get_metadata, kill_repeatedly, scan_from_many
from tests.waiting import wait_until

SURICATA_CONFIG = Path(__file__).with_name("suricata-application.yaml")
SCAN_COUNT = 100
_UNANSWERED_SCANS = """
import socket, sys, time
for number in range(1, 1 + int(sys.argv[1])):
    for port in range(1, 101):
        with socket.socket() as probe:
            probe.bind((f"10.8.100.{number}", 0))
            probe.setblocking(False)
            probe.connect_ex((f"10.10.0.{number}", port))
    time.sleep(0.2)
"""
_UNANSWERED_SWEEPS = """
import socket, struct, sys, time
for number in range(1, 1 + int(sys.argv[1])):
    with socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP) as probe:
        probe.bind((f"10.8.101.{number}", 0))
        for host in range(1, 101):
            probe.sendto(struct.pack("!HHIIBBH4x", 40000, 445, host, 0, 0x50, 2, 1024), (f"10.10.{number}.{host}", 0))
    time.sleep(0.2)
"""


def read_cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_peak_megabytes(process: subprocess.Popen) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) >> 10


def add_jumbo_host_pair(lab: Lab) -> tuple:
    hosts = lab.add_host_pair()
    for host in hosts:
        host.run_shell("ip link set eth0 mtu 65535")  # some frames of `mix` were captured with offloading
    return hosts


def measure_speed(lab: Lab, options: argparse.Namespace) -> None:
    """Compare CPU time from readiness to exit, including the final flush. Both log flows and application records."""
    client, server = add_jumbo_host_pair(lab)

    rate_options = [f"--pps={options.pps}", "--pps-multi=200", "--timer=nano"] if options.pps else ["--topspeed"]

    def replay_to(process: subprocess.Popen) -> tuple[float, str]:
        before = read_cpu_seconds(process)
        report = client.run("tcpreplay", "-q", *rate_options, "-i", "eth0", options.mix)
        time.sleep(2)
        peak = read_peak_megabytes(process)
        process.send_signal(signal.SIGTERM)
        usage = os.wait4(process.pid, 0)[2]
        seconds, sent = usage.ru_utime + usage.ru_stime - before, int(re.findall(r"Actual: (\d+)", report)[0])
        rate = float(re.findall(r"([\d.]+) pps", report)[0])
        return seconds, f"{sent:,} packets at {rate:,.0f}/s, {1e6 * seconds / sent:.2f} µs of CPU each, {peak} MB"

    daemon = server.start_daemon("-i", "eth0", config="[logs]\nconn = true\napplication = true")
    sensord_seconds, text = replay_to(daemon.process)
    summary = daemon.read_summary()
    print(f"sensord:  {text}, {summary['kernel_drops']:,} dropped, {summary['payloads_shed']:,} payloads shed")
    if shutil.which("suricata"):
        log = lab.directory / "suricata.out"
        command = "suricata", "-v", "-c", SURICATA_CONFIG, "-S", os.devnull, "-k", "none", "-l", lab.directory
        peer = server.start(*command, "--runmode", "workers", "--af-packet=eth0", stdout=log.open("w"))
        wait_until(lambda: "Engine started" in log.read_text(), 120)
        suricata_seconds, text = replay_to(peer)
        dropped = int(re.findall(r"drops: (\d+)", log.read_text())[0])
        print(f"Suricata: {text}, {dropped:,} dropped")
        print(f"sensord takes {sensord_seconds / suricata_seconds:.2f} of its CPU time (target 0.5)")


def measure_idle(lab: Lab, options: argparse.Namespace) -> None:
    daemon = lab.add_host_pair()[1].start_daemon("-i", "eth0")
    time.sleep(2)
    before = read_cpu_seconds(daemon.process)
    time.sleep(20)
    fraction, memory = (read_cpu_seconds(daemon.process) - before) / 20, daemon.get_status()["memory_bytes"] >> 20
    print(f"idle: {fraction:.2%} of a core (target 1%), {memory} MB")


def measure_latency(lab: Lab, options: argparse.Namespace) -> None:
    """Measure the time from a scan's first packet to the subscriber, for closed ports, filtered ones and hosts."""
    client, server = lab.add_host_pair()
    subscriber = Subscriber(server.start_daemon("-i", "eth0", "--workers", options.workers).endpoint)
    subscriber.receive()

    def report_delays(name: str) -> None:
        delays = []
        while len(delays) < SCAN_COUNT and (alert := subscriber.receive_alert(10)):
            if get_metadata(alert, "state") == "open":
                delays.append(time.time() - datetime.fromisoformat(get_metadata(alert, "first_seen")).timestamp())
        median, high = np.percentile(delays, (50, 99)) * 1000
        print(f"{len(delays)} scans of {name}: median {median:.0f} ms, 99th percentile {high:.0f} ms (target 250)")

    scan_from_many(client, server, SCAN_COUNT, 0.2)
    report_delays("40 closed ports")
    client.run_shell("ip route add 10.10.0.0/16 via 10.7.0.1")  # the server does not forward, so nothing answers
    client.start(sys.executable, "-c", _UNANSWERED_SCANS, SCAN_COUNT)
    report_delays("100 filtered ports")
    client.start(sys.executable, "-c", _UNANSWERED_SWEEPS, SCAN_COUNT)
    report_delays("100 absent hosts, from a raw socket")


def measure_lesson(lab: Lab, options: argparse.Namespace) -> None:
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0")
    client.scan_ports("10.7.0.1")
    (incident,) = wait_until(daemon.read_incidents)
    for label in "benign", "inventory":
        before, started = daemon.get_status()["model"], time.monotonic()
        command = "teach", "--daemon", "--sockets", daemon.sockets, "--incident", incident["id"], "--label", label
        subprocess.run([*SENSORD, *command], check=True, stdout=subprocess.DEVNULL)
        assert daemon.get_status()["model"] != before
        print(f"a lesson with the label {label} took effect in {time.monotonic() - started:.1f} s (target 5 s)")


def run_soak_test(lab: Lab, options: argparse.Namespace) -> None:
    client, server = add_jumbo_host_pair(lab)
    daemon = server.start_daemon("-i", "eth0", config="[logs]\nconn = true\napplication = true\nflows_mb = 64")
    seconds = int(60 * options.soak)
    replay_options = f"--pps={options.rate}", "--pps-multi=200", "--timer=nano", f"--duration={seconds}", "--loop=1000"
    for capture in options.mix, options.flood:
        client.start("tcpreplay", "-q", *replay_options, "-i", "eth0", capture, stdout=subprocess.DEVNULL)
    started, memory = time.monotonic(), []
    for tenth in range(1, 11):
        time.sleep(max(started + tenth * seconds / 10 - time.monotonic(), 0))
        memory.append(daemon.get_status()["memory_bytes"] >> 20)
        print(f"  {tenth * seconds / 10:.0f} s: {memory[-1]} MB", file=sys.stderr)
        if tenth == 7:
            client.scan_ports("10.7.0.1", count=200, pause=0.02)
    peak, started = read_peak_megabytes(daemon.process), time.monotonic()
    daemon.stop()
    summary = daemon.read_summary()
    families = [incident["family"] for incident in daemon.read_incidents() if incident["src"] == "10.7.0.2"]
    print(f"soak: memory by tenths {memory} MB, peak {peak} MB (target 512); the hidden scan gave {families}")
    print(f"  {summary['packets']:,} packets, {summary['kernel_drops']:,} dropped; evicted: {summary['evicted']}")
    print(f"  {summary['incidents']} incidents; SIGTERM took {time.monotonic() - started:.1f} s (target 5 s)")


def run_kill_test(lab: Lab, options: argparse.Namespace) -> None:
    alert_count = kill_repeatedly(lab, options.kills, random.Random(0))
    print(f"after each of {options.kills} kills it started with its state; all {alert_count} alerts seen were on disk")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mix", type=Path)
    parser.add_argument("flood", type=Path)
    parser.add_argument("--only", default="speed,idle,latency,lesson")
    parser.add_argument("--pps", type=int, help="packets a second in the speed trial; else tcpreplay's top speed")
    parser.add_argument("--workers", type=int, default=1, help="of the daemon in the latency trial")
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="run only the soak")
    parser.add_argument("--rate", type=int, default=20_000, help="packets a second of each workload in the soak")
    parser.add_argument("--kills", type=int, metavar="COUNT", help="run only the SIGKILL trial")
    options = parser.parse_args()
    options.mix, options.flood = options.mix.resolve(), options.flood.resolve()
    named = {
        trial.__name__.removeprefix("measure_"): trial
        for trial in (measure_speed, measure_idle, measure_latency, measure_lesson)
    }
    for trial in (
        [run_soak_test]
        if options.soak
        else [run_kill_test]
        if options.kills
        else map(named.get, options.only.split(","))
    ):
        with tempfile.TemporaryDirectory() as directory, closing(Lab(Path(directory))) as lab:
            trial(lab, options)


if __name__ == "__main__":
    main()
