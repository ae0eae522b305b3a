"""Search, navigation, layout and contrast of report.html, in headless Chromium."""

import json
import re
import shlex
from contextlib import chdir
from datetime import datetime
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

from sensord.api.analysis import analyze
from sensord.cli import app
from sensord.hunting.views import Views
from sensord.incidents.incident import SEVERITIES
from sensord.sinks.report.incidents import MAX_INCIDENTS
from sensord.sinks.report.page import Report
from tests.conftest import ROOT
from tests.forensics.pages import assert_no_overflow, list_hosts, open_page
from tests.packets import ACK, RST, START, SYN, Packet, save_capture

QUIET_HOST = "172.16.0.9"
IPV6_SCANNER, IPV6_TARGET = (f"fd01:db8:85a3:8d3a:1319:8a2e:c370:{group}" for group in ("7348", "aaaa"))


@pytest.fixture(scope="module")
def busy_results(tmp_path_factory):
    """A day with 300 busy hosts, a quiet one, an IPv6 port scan, and a sweep of 90 hosts in its 19th hour."""
    directory, packets = tmp_path_factory.mktemp("busy"), []
    for number in range(3000):
        client = f"192.168.{10 + number % 300 // 150}.{number % 150 + 1}"
        packets.append(Packet(number * 28.8, client, "10.0.0.2", 2000 + number, 123, 17, payload=b"#" + bytes(47)))
    packets.append(Packet(21_600, QUIET_HOST, "10.0.0.3", 2000, 123, 17, payload=b"#" + bytes(47)))
    probes = [Packet(300 + port / 100, IPV6_SCANNER, IPV6_TARGET, dport=port, flags=SYN) for port in range(1, 400)]
    probes += [Packet(66_000 + host / 50, "10.0.0.7", f"10.0.5.{host}", dport=445, flags=SYN) for host in range(1, 91)]
    packets += probes + [probe.build_reply(probe.time + 0.001, flags=RST | ACK, ack=1) for probe in probes]
    save_capture(directory / "busy.pcap", sorted(packets))
    with chdir(directory):
        analysis = analyze("busy.pcap", "out")
    assert sorted(incident.src for incident in analysis.incidents) == ["10.0.0.7", IPV6_SCANNER]
    return directory / "out/report.html"


@pytest.fixture
def busy_page(browser, busy_results):
    with open_page(browser, busy_results) as page:
        page.goto(busy_results.as_uri())
        yield page


def test_search_finds_hosts_that_are_not_shown(busy_page):
    assert QUIET_HOST not in list_hosts(busy_page)
    busy_page.fill("#search", QUIET_HOST)
    assert list_hosts(busy_page) == [QUIET_HOST]
    assert busy_page.locator("#pairs td.address").all_inner_texts() == [QUIET_HOST, "10.0.0.3"]
    assert busy_page.inner_text("#matches") == "2 found"


def test_search_matches_complete_address_exactly(busy_page):
    for query, expected in {
        "192.168.10.1": ["192.168.10.1"],
        "192.168.10[.]1": ["192.168.10.1"],
        "92.168.10.1": [],
        "192.168.11.": [f"192.168.11.{number}" for number in range(1, 151)],
        IPV6_SCANNER.replace("db8", "0DB8"): [IPV6_SCANNER],
        IPV6_SCANNER[:-1]: [],
    }.items():
        busy_page.fill("#search", query)
        assert sorted(list_hosts(busy_page)) == sorted(expected), query


def test_charts_follow_search(busy_page):
    assert busy_page.locator(".lane:visible").count() == 2 and not busy_page.is_visible(".matching")
    busy_page.fill("#search", QUIET_HOST)
    assert busy_page.locator(".diagram [title]").all_inner_texts() == [QUIET_HOST, "10.0.0.3"]
    assert busy_page.locator(".lane:visible").count() == 0 and QUIET_HOST in busy_page.inner_text(".matching")
    bar, expected = busy_page.locator(".matching path").bounding_box(), locate_time(busy_page, 21_600)
    assert bar["x"] <= expected <= bar["x"] + bar["width"] < expected + 40


def locate_time(page, seconds):
    """Return the x coordinate of `seconds` after START, by interpolation between the labels of two ticks."""
    ticks = [(tick.inner_text(), tick.bounding_box()) for tick in page.locator(".ticks span").all()[:2]]
    times = [datetime.strptime(f"2020-{text}+0000", "%Y-%m-%d %H:%M%z").timestamp() for text, _ in ticks]
    first, second = (box["x"] + box["width"] / 2 for _, box in ticks)
    return first + (second - first) * (START / 1e6 + seconds - times[0]) / (times[1] - times[0])


def test_timeline_marks_align_with_axis_and_traffic(busy_page):
    mark = busy_page.locator(".lane:has-text('10.0.0.7') i").bounding_box()
    assert mark["x"] == pytest.approx(locate_time(busy_page, 66_000), abs=1)
    plot = busy_page.locator(".chart svg").nth(1)
    box, steps = plot.bounding_box(), re.findall(r"V([\d.]+)H([\d.]+)", plot.locator("path").get_attribute("d"))
    _, (_, sweep_end) = sorted((float(height), float(end)) for height, end in steps)[:2]
    assert 0 <= box["x"] + box["width"] * sweep_end / 100 - mark["x"] <= box["width"] / len(steps)


def test_jump_leaves_incident_below_headings(load_report, tmp_path):
    page, analysis = load_report(ROOT / "pcaps/demo.pcap")
    copies = [replace(analysis.incidents[0], id=f"a{number:011x}") for number in range(MAX_INCIDENTS + 1)]
    (tmp_path / "out/report.html").write_bytes(Report(tmp_path, []).render_html(copies, analysis.summary, Views()))
    page.reload()
    page.evaluate("id => { location.hash = id }", f"incident-{copies[40].id}")
    heading, row = (page.locator(each).first.bounding_box() for each in ("#incidents th", ":target .head"))
    assert row["y"] >= heading["y"] + heading["height"]
    assert row["y"] >= page.locator("header").bounding_box()["height"]
    page.fill("#search", copies[-1].id)
    assert copies[-1].id in page.inner_text("#omitted")


def test_incident_toggles_after_copy_and_reports_its_state(busy_page):
    busy_page.locator("#incidents .copy").first.click()
    toggle, detail = busy_page.locator(".toggle").first, busy_page.locator(".detail").first
    for control, expected in (toggle, "false"), (busy_page.locator(".head td").first, "true"):
        control.click()
        assert toggle.get_attribute("aria-expanded") == expected and detail.is_visible() == (expected == "true")


def test_copied_command_works_in_another_directory(busy_page, tmp_path):
    command = busy_page.locator("#incidents code:has-text('sensord inspect')").first.inner_text()
    with chdir(tmp_path):
        app(shlex.split(command)[1:], standalone_mode=False)
    assert (tmp_path / command.split()[-1]).stat().st_size > 1000


def test_every_target_of_incident_is_shown_as_involved(busy_page, busy_results):
    busy_page.fill("#search", "10.0.5.")
    incidents = map(json.loads, busy_results.with_name("incidents.jsonl").read_text().splitlines())
    (targets,) = (incident["dst_hosts"] for incident in incidents if incident["src"] == "10.0.0.7")
    assert len(targets) > 80
    for selector in "#hosts tr:has(.tag) .address", "#pairs tr:has(.tag) .address + .address":
        assert sorted(busy_page.locator(selector).all_inner_texts()) == sorted(targets)


def test_page_does_not_overflow(busy_page):
    for query in "", IPV6_SCANNER:
        busy_page.fill("#search", query)
        assert_no_overflow(busy_page)


def test_printing_during_search_includes_every_incident(busy_page):
    busy_page.fill("#search", "10.0.0.7")
    assert busy_page.locator(".detail:visible").count() == 1
    busy_page.emulate_media(media="print")
    assert busy_page.locator(".detail:visible").count() == 2
    busy_page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert IPV6_SCANNER in list_hosts(busy_page)


def test_severity_tags_meet_wcag_contrast(busy_page):
    read_colours = """(tag, severity) => {
        tag.className = `tag severity-${severity}`;
        const context = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
        return ["color", "backgroundColor"].map((name) => {
            context.fillStyle = getComputedStyle(tag)[name];
            context.clearRect(0, 0, 1, 1);
            context.fillRect(0, 0, 1, 1);
            return [...context.getImageData(0, 0, 1, 1).data];
        });
    }"""
    for scheme, severity in product(("light", "dark"), SEVERITIES):
        busy_page.emulate_media(color_scheme=scheme)
        colours = np.array(busy_page.locator(".tag").first.evaluate(read_colours, severity)) / 255
        linear = np.where(colours <= 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)
        darker, lighter = sorted(linear[:, :3] @ [0.2126, 0.7152, 0.0722] + 0.05)
        assert (colours[:, 3] == 1).all() and lighter / darker >= 4.5
