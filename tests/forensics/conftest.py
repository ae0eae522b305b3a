import shutil

import pytest
from playwright.sync_api import sync_playwright

from sensord.api.analysis import analyze
from tests.conftest import require_programs
from tests.forensics.pages import open_page


@pytest.fixture(scope="module")
def browser():
    require_programs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def load_report(browser, tmp_path):
    """Yield a function that analyses a capture and opens its report."""
    with open_page(browser, tmp_path / "out/report.html") as page:

        def open_report(source, **options):
            analysis = analyze(source, tmp_path / "out", **options)
            page.goto((tmp_path / "out/report.html").as_uri())
            return page, analysis

        yield open_report
