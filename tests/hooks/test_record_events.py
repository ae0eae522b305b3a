"""The events and batches of application records, and the intel plugin, which uses them."""

import hashlib
import json
import re

import pytest

from sensord import analyze, try_plugin
from sensord.errors import SensordError
from sensord.hooks import Plugin
from sensord.hooks.events import EVENTS
from sensord.hooks.record_events import BATCH_EVENTS, RECORD_EVENTS
from tests.conftest import ROOT
from tests.sources.logs.test_application_logs import COMMON, UID, encode_json

DEMO = ROOT / "pcaps/demo.pcap"
JA3, JA4, SHA1, SHA256, FILE_HASH = "a" * 32, "t13d1516h2_8daaf6152771_02713d6af862", "b" * 40, "c" * 64, "d" * 64


@pytest.fixture
def logs(tmp_path):
    records = {
        "dns": {"query": "a.dns.test", "qtype": 1, "qclass": 1, "rcode": 0, "answers": ["b.test", "192.0.2.1", "::1"]}
        | {"TTLs": [1, 2, 3], "trans_id": 7, "proto": "udp"},
        "http": {"method": "GET", "host": "Web.test:80", "uri": "/a b?token=hunter2", "version": "1.1"}
        | {"status_code": 200, "status_msg": "OK"},
        "ssl": {"server_name": "tls.test", "established": True, "ja3": JA3, "ja4": JA4, "cert_chain_fps": [SHA256]},
        "x509": {"fingerprint": SHA256, "sha1": SHA1, "certificate.subject": "CN=tls.test"},
        "files": {"fuid": "F1", "sha256": FILE_HASH},
        "ssh": {"client": "SSH-2.0-a", "auth_success": False},
    }
    (directory := tmp_path / "logs").mkdir()
    for offset, (path, record) in enumerate(records.items()):
        (directory / f"{path}.log").write_bytes(encode_json(COMMON | record | {"ts": 100 + offset}))
    return directory


def record_calls(source, names):
    calls = []

    def create_handler(name):
        return lambda self, *arguments: calls.append((name, self.network_time, *arguments))

    analysis = analyze(source, plugins=[type("Recorder", (Plugin,), {name: create_handler(name) for name in names})])
    assert not analysis.summary["plugins"]["Recorder"]["errors"]
    return calls


def test_events_have_zeeks_arguments_and_no_secret(logs):
    calls = record_calls(logs, RECORD_EVENTS)
    arguments = {name: arguments for name, _, *arguments in calls}
    assert all(len(values) == len(EVENTS[name].arguments) for name, values in arguments.items())
    c, message, *question = arguments["dns_request"]
    assert (c.uid, c.id.resp_p, c.proto, c.dns.rcode, message.id, message.QR) == (UID, 53, "udp", 0, 7, False)
    assert question == ["a.dns.test", 1, 1]
    replies = [(name, values[2].TTL, values[3]) for name, values in arguments.items() if re.match("dns.*reply", name)]
    assert sorted(replies) == [
        ("dns_AAAA_reply", 3, "::1"),
        ("dns_A_reply", 2, "192.0.2.1"),
        ("dns_CNAME_reply", 1, "b.test"),
    ]
    assert arguments["http_request"][1:] == ["GET", "/a b?token=REDACTED", "/a b?token=REDACTED", "1.1"]
    assert arguments["http_reply"][1:] == ["1.1", 200, "OK"]
    assert arguments["ssl_extension_server_name"][1:] == [True, ["tls.test"]]
    assert arguments["x509_certificate"][2].subject == "CN=tls.test"
    assert arguments["file_hash"][0].id == "F1" and arguments["file_hash"][1:] == ["sha256", FILE_HASH]
    assert {"ssl_established", "ssh_client_version", "ssh_auth_failed", "log_ssh"} <= arguments.keys()
    assert not {"ssh_server_version", "ssh_auth_successful", "dns_rejected"} & arguments.keys()
    assert "hunter2" not in repr(calls) and not hasattr(arguments["log_http"][0], "raw_uri")
    assert [*dict.fromkeys(time for _, time, *_ in calls)] == [*range(100, 106)]


def test_events_and_batches_from_packets_agree_and_are_in_time_order():
    calls = record_calls(DEMO, [*RECORD_EVENTS, *BATCH_EVENTS, "connection_state_remove"])
    times = [time for _, time, *_ in calls]
    assert times == sorted(times)
    batches = [call[2] for call in calls if call[0] == "http_batch"]
    requests = [call for call in calls if call[0] == "http_request"]
    assert [uri for batch in batches for uri in batch["uri"].drop_nulls()] == [call[4] for call in requests] != []
    connections = {call[2].uid: call[2] for call in calls if call[0] == "connection_state_remove"}
    assert all(call[2].community_id == connections[call[2].uid].community_id for call in requests[:20])
    assert not {"raw_uri", "body_sample"} & {*batches[0].to_frame().columns}
    with pytest.raises(KeyError, match="no column 'raw_uri'"):
        batches[0]["raw_uri"]


def test_documented_server_name_plugin(logs, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if "ssl_extension_server_name" in block)
    (tmp_path / "names.py").write_text(code)
    (notice,) = try_plugin(tmp_path / "names.py", logs, suffixes=[".test"]).notices
    assert (notice.src, notice.uid, notice.evidence[0].text) == ("10.0.0.1", UID, "10.0.0.1 connected to tls.test")
    assert len(code.splitlines()) <= 10 and not try_plugin(tmp_path / "names.py", logs).notices


INDICATORS = {
    ("DNS.test.", "DOMAIN"): "DNS::IN_REQUEST",
    ("web.test", "DOMAIN"): "HTTP::IN_HOST_HEADER",
    ("tls.test", "DOMAIN"): "SSL::IN_SERVER_NAME",
    ("http://web.test/a%20b?token=other", "URL"): "HTTP::IN_URL",
    (JA3, "JA3"): "SSL::IN_JA3",
    (JA4, "JA4"): "SSL::IN_JA4",
    (SHA1, "CERT_HASH"): "X509::IN_CERT",
    (SHA256, "CERT_HASH"): "X509::IN_CERT",
    (FILE_HASH.upper(), "FILE_HASH"): "Files::IN_HASH",
}


@pytest.mark.parametrize("is_plain_list", [False, True])
def test_intel_matches_every_type(logs, tmp_path, is_plain_list):
    unmatched = [("eb.test", "DOMAIN"), ("web.test/a", "URL"), (hashlib.sha256().hexdigest(), "FILE_HASH")]
    if is_plain_list:
        lines = [f"{value.replace('.test', '[.]test')}  # comment" for value, _ in [*INDICATORS, *unmatched]]
    else:
        lines = ["#fields\tindicator\tindicator_type", *map("\tIntel::".join, [*INDICATORS, *unmatched])]
    (tmp_path / "intel").write_text("\n".join(lines))
    trial = try_plugin("intel", logs, files=[str(tmp_path / "intel")])
    assert sorted(row["seen.where"] for row in trial.logs["intel"]) == sorted(INDICATORS.values())
    assert trial.counts == {"indicators": 12, "notices": 9} and {row["uid"] for row in trial.logs["intel"]} == {UID}


def test_intel_if_in_limits_the_notice(logs, tmp_path):
    rows = "dns.test\tIntel::DOMAIN\tSSL::IN_SERVER_NAME\ntls.test\tIntel::DOMAIN\tSSL::IN_SERVER_NAME"
    (tmp_path / "intel").write_text(f"#fields\tindicator\tindicator_type\tmeta.if_in\n{rows}")
    trial = try_plugin("intel", logs, files=[str(tmp_path / "intel")])
    assert len(trial.logs["intel"]) == 2
    assert [notice.evidence[0].text for notice in trial.notices] == ["tls.test is listed by intel"]


def test_intel_reports_line_numbers_of_irregular_rows(logs, tmp_path, sensord):
    rows = "dns.test\tIntel::DOMAIN\ta\textra", "web.test", "tls.test\tIntel::DOMAIN", f"{JA3}\tIntel::FILE_HASH\ta"
    (tmp_path / "intel").write_text("\n".join(["#fields\tindicator\tindicator_type\tmeta.source", *rows]))
    (tmp_path / "sensord.toml").write_text(f"[plugins.intel]\nfiles = {json.dumps([str(tmp_path / 'intel')])}")
    result = sensord("analyze", logs, "--config", tmp_path / "sensord.toml")
    for expected in (
        "lines 2, 4: not 3 columns",
        "line 3: no indicator and type",
        "line 5: files are matched by SHA-256",
    ):
        assert expected in result.stderr
    assert result.stdout.count("is listed by") == 2
    (tmp_path / "intel").write_text("a table\twithout a header\n")
    with pytest.raises(SensordError, match="line 1: not an address"):
        try_plugin("intel", logs, files=[str(tmp_path / "intel")])
