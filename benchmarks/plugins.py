"""Measure the cost of plugins and the speed of log input: python -m benchmarks.plugins MIX.pcap [--runs 5]

Plugins are timed inside one process, taking turns with a run that has none. The logs are timed as whole processes.
"""

import argparse
import gzip
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from sensord import analyze
from sensord.config import Config, Logs
from sensord.hooks import Plugin
from sensord.hooks.intel_index import IndicatorIndex

COPY_COUNT = 6  # of the capture's conn.log, one after another


class BatchPlugin(Plugin):
    def flow_batch(self, batch):
        self.counts["bytes"] += int(batch["orig_bytes"].sum())


class PerConnectionPlugin(Plugin):
    def connection_state_remove(self, c):
        pass


class PerRequestPlugin(Plugin):
    def http_request(self, c, method, original_uri, unescaped_uri, version):
        pass


def write_indicators(path, count=1_000_000):
    """Write random indicators: 30% addresses, 30% domains, 20% URLs, and 20% hashes and fingerprints."""
    generator = random.Random(0)
    types = ["ADDR"] * 6 + ["DOMAIN"] * 6 + ["URL"] * 4 + ["FILE_HASH", "FILE_HASH", "CERT_HASH", "JA3"]
    with path.open("w") as file:
        file.write("#fields\tindicator\tindicator_type\tmeta.source\n")
        for index in range(count):
            kind, digits = types[index % len(types)], generator.randbytes(32).hex()
            value = {
                "ADDR": ".".join(map(str, generator.randbytes(4))),
                "DOMAIN": f"{digits[:12]}.example",
                "URL": f"{digits[:12]}.example/{digits[12:30]}.php",
                "JA3": digits[:32],
            }.get(kind, digits)
            file.write(f"{value}\tIntel::{kind}\tfeed\n")


def measure_intel(capture, runs):
    with tempfile.TemporaryDirectory() as directory:
        write_indicators(path := Path(directory, "intel.dat"))
        initial_kb, load_times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        for _ in range(runs):
            started = time.process_time()
            IndicatorIndex([path], Counter())
            load_times.append(time.process_time() - started)
            if len(load_times) == 1:
                peak_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kb) / 1024
        times = {"without": [], "with": []}
        for _ in range(runs):
            for name, options in ("without", {}), ("with", {"intel": {"files": [str(path)]}}):
                started = time.process_time()
                analyze(capture, config=Config(plugins=options))
                times[name].append(time.process_time() - started)
    load, baseline = min(load_times), min(times["without"])
    print(f"intel: loading takes {load:.2f} s of CPU, with a peak of {peak_mb:.0f} MB")
    print(f"  matching adds {min(times['with']) - load - baseline:.2f} s to {baseline:.2f} s of CPU")


def measure_plugins(capture, runs):
    for writes_output in False, True:
        times = {selected: [] for selected in ((), (BatchPlugin,), (PerConnectionPlugin,), (PerRequestPlugin,))}
        for _ in range(runs):
            for selected, timings in times.items():
                with tempfile.TemporaryDirectory() as directory:
                    wall, cpu = time.perf_counter(), time.process_time()
                    flows = analyze(capture, directory if writes_output else None, plugins=selected).summary["flows"]
                    timings.append((time.perf_counter() - wall, time.process_time() - cpu))
        best = {selected: [*map(min, zip(*timings, strict=True))] for selected, timings in times.items()}
        wall, cpu = best.pop(())
        print(f"{'with' if writes_output else 'without'} --out: {flows:,} flows, {wall:.2f} s, {cpu:.2f} s of CPU")
        for (plugin,), (plugin_wall, plugin_cpu) in best.items():
            overheads = f"wall {plugin_wall / wall - 1:+.1%}, CPU {plugin_cpu / cpu - 1:+.1%}"
            per_flow = f"{(plugin_cpu - cpu) / flows * 1e6:.2f} µs of CPU"
            print(f"  {plugin.__name__:19} {overheads}; a flow: {per_flow}")


def repeat_rows(log, as_json):
    """Repeat the rows of `log`, shifting each copy by one day, and return the row count."""
    lines = log.read_bytes().splitlines(keepends=True)
    rows, start = [line for line in lines if not line.startswith(b"#")], len(b'{"ts":') * as_json
    with log.open("wb") as file:
        file.writelines(lines[: 8 * (not as_json)])
        for day in range(COPY_COUNT):
            file.writelines(
                b"%s%d%s" % (r[:start], int(r[start : start + 10]) + 86400 * day, r[start + 10 :]) for r in rows
            )
    return COPY_COUNT * len(rows)


def measure_logs(capture, runs):
    for as_json in False, True:
        with tempfile.TemporaryDirectory() as directory:
            analyze(capture, directory, config=Config(logs=Logs(zeek_json=as_json)))
            rows = repeat_rows(log := Path(directory, "conn.log"), as_json)
            (compressed := Path(directory, "conn.log.gz")).write_bytes(gzip.compress(log.read_bytes(), 1))
            (all_logs := Path(directory, "all")).mkdir()
            all_rows = rows
            for name in "dns.log", "http.log", "ssl.log":
                all_rows += repeat_rows(Path(directory, name).rename(all_logs / name), as_json)
            (all_logs / log.name).hardlink_to(log)
            for path, row_count in (log, rows), (compressed, rows), (all_logs, all_rows):
                timings = []
                for _ in range(runs):
                    started, used = time.perf_counter(), sum(os.times()[2:4])
                    subprocess.run([sys.executable, "-m", "sensord", "analyze", path], capture_output=True, check=True)
                    timings.append((time.perf_counter() - started, sum(os.times()[2:4]) - used))
                wall, cpu = map(min, zip(*timings, strict=True))
                rates = f"{row_count / wall:,.0f} a second, {row_count / cpu:,.0f} a second of CPU"
                print(f"{path.name}, {'JSON' if as_json else 'TSV'}: {row_count:,} rows, {rates}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=["intel", "plugins", "logs"])
    arguments = parser.parse_args()
    for part in measure_intel, measure_plugins, measure_logs:
        if arguments.only in (None, part.__name__.removeprefix("measure_")):
            part(arguments.capture, arguments.runs)
