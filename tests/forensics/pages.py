"""Open and check pages in headless Chromium."""

from contextlib import contextmanager

from tests.waiting import TIMEOUT_SECONDS


@contextmanager
def open_page(browser, path):
    """Yield a blank page. Assert that it logs no error, and requests nothing but `path`."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    yield page
    page.close()
    assert not errors


def assert_no_overflow(page):
    for width in 360, 768, 1024:
        page.set_viewport_size({"width": width, "height": 700})
        excess = page.locator("html, .incidents, .card").evaluate_all(
            "all => all.map(e => e.scrollWidth - e.clientWidth)"
        )
        assert not any(excess), width


def list_hosts(page):
    return page.locator("#hosts td.address:visible").all_inner_texts()
