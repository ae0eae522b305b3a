"""Measure the CPU time and size of report.html, and how long Chromium takes to search it.

Usage: python -m benchmarks.forensics_report CAPTURE...
The cost is the CPU time, in a fresh process, of the sink that writes report.html, hunt.json and channels.jsonl.
"""

import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

ROUND_COUNT = 3


def measure_report(capture: Path, out: Path) -> Counter[str]:
    from sensord.api.analysis import analyze
    from sensord.capture.histogram import TrafficHistogram
    from sensord.sinks.report.sink import ReportSink

    cpu_times = Counter[str]()

    def instrument_method(owner: type, name: str, step: str) -> None:
        original = getattr(owner, name)

        def call_with_timing(*arguments):
            before = time.thread_time()
            result = original(*arguments)
            cpu_times[step] += time.thread_time() - before
            return result

        setattr(owner, name, call_with_timing)

    instrument_method(TrafficHistogram, "add_packets", "timeline")
    instrument_method(ReportSink, "__init__", "imports")
    instrument_method(ReportSink, "write_batch", "counting")
    instrument_method(ReportSink, "end_capture_point", "ranking")
    instrument_method(ReportSink, "end_analysis", "page")
    analyze(capture, out)
    return cpu_times


def check_in_browser(report: Path) -> str:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("console", errors.append), page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url == report.as_uri() or errors.append(request))
        page.goto(report.as_uri())
        host = page.evaluate("index.points[0].hosts.at(-1)[0]")  # the least busy one
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def read_cpu_time() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        def measure_search(query: str) -> float:
            started = read_cpu_time()
            page.fill("#search", query)
            page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
            return read_cpu_time() - started

        seconds = max(map(measure_search, ("1", "10.", "com", "", host)))
        is_found = host in page.locator("#hosts td.address:visible").all_inner_texts()
        return f"{len(errors)} errors; finds its least busy host: {is_found}; slowest search {seconds:.2f} CPU s"


def main(captures: list[Path]) -> None:
    for capture in captures:
        with (
            TemporaryDirectory() as out,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
        ):
            cpu_times = min(
                (executor.submit(measure_report, capture, Path(out)).result() for _ in range(ROUND_COUNT)),
                key=Counter.total,
            )
            report = Path(out, "report.html")
            steps = ", ".join(f"{step} {cost:.3f}" for step, cost in cpu_times.items())
            print(f"{capture.name}: {cpu_times.total():.2f} s ({steps}); {report.stat().st_size / 1000:.0f} kB")
            print(f"  in Chromium: {check_in_browser(report)}")


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
