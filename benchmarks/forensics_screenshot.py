"""Make docs/report.png, the top of the report for the demo captures.

Usage: python -m benchmarks.forensics_screenshot
"""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from sensord.api.analysis import analyze

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 1240

with TemporaryDirectory() as directory, chdir(directory), sync_playwright() as playwright:
    analyze([ROOT / "pcaps/demo.pcap", ROOT / "pcaps/infection.pcap"], "results")
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": WIDTH, "height": 2400})
    report = Path(directory, "results/report.html")
    report.write_text(report.read_text().replace(directory, "/cases"))
    page.goto(report.as_uri())
    for toggle in page.locator(".toggle").all():
        toggle.click()
    incidents = page.locator("#incidents").bounding_box()
    top = {"x": 0, "y": 0, "width": WIDTH, "height": incidents["y"] + incidents["height"] + 20}
    page.screenshot(path=ROOT / "docs/report.png", clip=top)
