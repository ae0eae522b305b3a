"""The content of report.html, in headless Chromium."""

import hashlib
import ipaddress
import shlex
import shutil
import subprocess

import htpy as h
import pytest
from msgspec.structs import replace
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from pcaps.infection import CONTROL_DOMAIN, DOWNLOAD_DOMAIN, EXECUTABLE, HOST_NAME, USER
from sensord.channels.records import RECENT_CONTACTS
from sensord.hunting.views import Views
from sensord.inference.profile import Profile
from sensord.sinks.report.page import Report
from sensord.sinks.report.protocols import render_protocols_section
from tests.conftest import ROOT, require_programs
from tests.forensics.pages import assert_no_overflow, list_hosts

DEMO, INFECTION = ROOT / "pcaps/demo.pcap", ROOT / "pcaps/infection.pcap"


def test_report_opens_with_story_of_compromised_host(load_report):
    page, _ = load_report(INFECTION)
    assert page.locator("section").first.get_attribute("id") == "compromised"
    assert page.locator(".story dd").all_inner_texts()[:3] == ["192.168.10.21", HOST_NAME, USER]
    download, beacon = page.locator(".story ol > li").all_inner_texts()
    url, digest = f"http://{DOWNLOAD_DOMAIN}/docs/invoice_0412.jpg", hashlib.sha256(EXECUTABLE).hexdigest()
    assert url in download and digest in download and CONTROL_DOMAIN in beacon and "JA4" in beacon
    assert all(value in page.inner_text(".indicators") for value in (url, digest, CONTROL_DOMAIN))
    assert page.locator("#hunting .contacts path").first.get_attribute("d").count("M") == RECENT_CONTACTS
    assert digest in page.inner_text("#files") and "were encrypted" in page.inner_text("#skipped")
    assert {*page.locator("#sites .rare").all_inner_texts()} == {DOWNLOAD_DOMAIN, CONTROL_DOMAIN}
    assert page.locator("a:not([href^='#'])").count() == 0
    assert_no_overflow(page)
    page.fill("#search", USER)
    assert list_hosts(page) == ["192.168.10.21"] and page.is_visible(".story") and not page.is_visible("#files")


def test_report_lists_ranked_incidents_first(load_report):
    page, analysis = load_report(DEMO, hash_inputs=True)
    assert page.inner_text("h1") == f"1 compromised host and {len(analysis.incidents)} incidents in demo.pcap"
    assert page.locator("#incidents .toggle").all_inner_texts() == [incident.title for incident in analysis.incidents]
    assert page.locator(".lane").count() == len(analysis.incidents)
    assert page.locator("#incidents .gauge .seen").first.is_visible()
    assert page.locator(".chart:not(.matching) path").count() == 2
    for text in analysis.incidents[0].filter, analysis.summary["inputs"][0]["sha256"], analysis.summary["model"]:
        assert text in page.inner_text("body")
    page.locator("#incidents .copy").first.click()
    assert page.evaluate("getSelection().toString()").strip() == analysis.incidents[0].filter


def test_incident_table_sorts_and_filters(load_report):
    page, analysis = load_report(DEMO)
    by_flows = [incident.title for incident in sorted(analysis.incidents, key=lambda incident: -incident.flows)]
    for expected in by_flows, by_flows[::-1]:
        page.click("#incidents th:has-text('Flows')")
        assert page.locator("#incidents .toggle").all_inner_texts() == expected
    page.click("#hosts th:has-text('Host')")
    hosts = [host for host in page.locator("#hosts td.address").all_inner_texts() if ":" not in host]
    assert len(hosts) > 10 and hosts == sorted(hosts, key=ipaddress.ip_address)

    page.fill("#search", "198.18.4.26")
    assert page.locator("#incidents .toggle:visible").all_inner_texts() == ["Password guessing"]
    assert page.locator("#hosts td.address:visible").all_inner_texts() == ["198.18.4.26"]
    page.fill("#search", "")
    assert page.locator("#incidents .toggle:visible").count() == len(by_flows)


def test_print_style_is_light_and_expanded(load_report):
    page, _ = load_report(DEMO)
    colour = "getComputedStyle(document.body).color"
    light, detail = page.evaluate(colour), page.locator(".detail").first
    page.click("#theme")
    page.locator(".toggle").first.click()
    assert page.evaluate(colour) != light and not detail.is_visible()
    page.emulate_media(media="print")
    assert page.evaluate(colour) == light and detail.is_visible()


def test_each_capture_point_has_own_timeline(load_report, tmp_path):
    require_programs("editcap")
    subprocess.run(["editcap", "-t", "40000000", DEMO, tmp_path / "later.pcap"], check=True)
    page, analysis = load_report([DEMO, tmp_path / "later.pcap"])
    cards = page.locator("#timeline .card").all()
    assert [card.locator(".lane").count() for card in cards] == [len(analysis.incidents) // 2] * 2


def test_benign_capture_reports_no_incidents(load_report):
    page, analysis = load_report(DEMO, bpf_filter="udp port 123")
    assert page.inner_text("h1") == "No incidents in demo.pcap"
    assert page.locator("#services td.address").all_inner_texts() == ["ntp", "udp 123"]
    assert f"{analysis.summary['skipped']['filtered']:,}" in page.inner_text("#skipped")


@pytest.mark.parametrize(("packets", "headline"), [(0, "No traffic"), (1, "No incidents")])
def test_report_renders_for_zero_or_one_packet(load_report, tmp_path, packets, headline):
    content = DEMO.read_bytes()
    (tmp_path / "small.pcap").write_bytes(content[: 24 + packets * (16 + int.from_bytes(content[32:36], "little"))])
    page, _ = load_report(tmp_path / "small.pcap")
    assert page.inner_text("h1") == f"{headline} in small.pcap"


def test_markup_in_file_name_is_escaped(load_report, tmp_path):
    name = "<img src=x onerror=alert(1)>\"'&amp;.pcap"
    (tmp_path / name).write_bytes(DEMO.read_bytes()[:-3])
    page, _ = load_report(tmp_path / name)
    for selector in "h1", ".banner", "#inputs", "#incidents":
        assert name in page.inner_text(selector)
    assert page.locator("img").count() == 0


def test_report_renders_non_utf8_file_name(load_report, tmp_path):
    page, _ = load_report(shutil.copy(DEMO, tmp_path / "caf\udce9.pcap"))
    assert "caf\\xe9.pcap" in page.inner_text("h1")


def test_field_map_escapes_markup_and_omits_values(load_report, tmp_path):
    packets = []
    for number in range(400):
        line = f"{('<img>', '<hr>')[number % 2]} {number * 7919} hunter2\r\n"
        ends = IP(src=f"10.0.0.{number % 9 + 2}", dst="10.0.0.1") / UDP(sport=5000 + number // 10, dport=7777)
        packets.append(Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / ends / line)
        packets[-1].time = 1e9 + number
    page, _ = load_report(packets)
    assert "udp_7777" in page.inner_text("#protocols") and page.locator("#protocols .field").count() > 3
    assert page.locator("img, hr").count() == 0 and "hunter2" not in page.content()

    profile = Profile.load(tmp_path / "out/protocols/udp_7777.json")
    profile.types[0].name = "<img>"  # as `protocols infer` names a type, by its keyword
    (tmp_path / "out/report.html").write_text(str(h.html[h.meta(charset="utf-8"), render_protocols_section([profile])]))
    page.reload()
    assert "<img>" in page.inner_text("#protocols") and page.locator("img").count() == 0


def test_teach_command_of_novel_group_succeeds(load_report, sensord, tmp_path):
    page, analysis = load_report(DEMO)
    novel = [replace(incident, family="novel", group="long names") for incident in analysis.incidents[:2]]
    (tmp_path / "out/report.html").write_bytes(
        Report(tmp_path / "out", []).render_html(novel, analysis.summary, Views())
    )
    page.reload()
    assert page.locator("#novel td:first-child").all_inner_texts() == ["long names"]
    assert page.locator("#novel .tag").count() == 2
    command = page.inner_text("#novel code").replace("NAME", "benign").replace("MODEL", str(tmp_path / "model"))
    sensord(*shlex.split(command)[1:])
    assert list((tmp_path / "model").iterdir())
