"""Which records of Suricata and Zeek are alerts, and which endpoint is the attacker."""

import json
import subprocess
from collections import Counter

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from sensord import analyze
from sensord.sources.logs.alerts import AlertReader
from sensord.sources.logs.conn_rows import ConnReader, hash_text
from sensord.sources.logs.files import detect_log_kind
from tests.conftest import require_programs
from tests.sources.logs.test_conn_log import ROW

CLIENT, SERVER = ("203.0.113.9", 40000), ("192.168.1.10", 8000)
SURICATA_CONFIG = """%YAML 1.1
---
outputs:
  - eve-log: {enabled: yes, filetype: regular, filename: eve.json, types: [alert, {drop: {alerts: yes}}]}
"""
SURICATA_RULES = """
alert tcp any any -> any any (msg:"request"; content:"whoami"; sid:1;)
alert tcp any any -> any any (msg:"reply"; content:"uid=0"; sid:2;)
alert tcp any any -> any any (msg:"reply of the target"; content:"uid=0"; target:src_ip; sid:3;)
alert tcp any any -> any any (msg:"reply to the target"; content:"uid=0"; target:dest_ip; sid:4;)
alert tcp any any -> any any (msg:"request of the target"; content:"whoami"; target:src_ip; sid:5;)
alert tcp any any -> any any (msg:"CnC checkin"; content:"whoami"; target:src_ip; sid:6;)
drop tcp any any -> any any (msg:"dropped"; content:"exit"; sid:7;)
"""


def read_alerts(*records):
    counts = Counter()
    return [*AlertReader(counts).read("\n".join(map(json.dumps, records)).encode())], counts


def get_endpoints(alert):
    return (alert.src, alert.src_port), (alert.dst, alert.dst_port)


@pytest.fixture(scope="module")
def eve_records(tmp_path_factory):
    require_programs("suricata")
    directory = tmp_path_factory.mktemp("suricata")
    segments = [(CLIENT, "S", b""), (SERVER, "SA", b""), (CLIENT, "A", b""), (CLIENT, "PA", b"whoami")]
    segments += [(SERVER, "PA", b"uid=0"), (CLIENT, "PA", b"exit")]
    packets, sequence_numbers = [], {CLIENT: 100, SERVER: 500}
    for sender, flags, payload in segments:
        receiver = SERVER if sender == CLIENT else CLIENT
        tcp = TCP(sport=sender[1], dport=receiver[1], flags=flags, seq=sequence_numbers[sender])
        tcp.ack = sequence_numbers[receiver] * ("A" in flags)
        ethernet = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
        packets.append(ethernet / IP(src=sender[0], dst=receiver[0]) / tcp / payload)
        sequence_numbers[sender] += len(payload) + ("S" in flags)
    wrpcap(str(directory / "input.pcap"), packets)
    (directory / "config.yaml").write_text(SURICATA_CONFIG)
    (directory / "rules").write_text(SURICATA_RULES)
    command = "suricata -c config.yaml -S rules -k none --runmode single --simulate-ips -r input.pcap -l ."
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return [*map(json.loads, (directory / "eve.json").read_text().splitlines())]


@pytest.mark.parametrize("omitted_field", ["", "direction", "flow"])
def test_suricata_alerts_name_the_attacker_as_src(eve_records, omitted_field):
    alerts, _ = read_alerts(*({key: record[key] for key in record if key != omitted_field} for record in eve_records))
    expected = dict.fromkeys([1, 2, 3, 6, 7], (CLIENT, SERVER)) | dict.fromkeys([4, 5], (SERVER, CLIENT))
    assert {alert.signature_id: get_endpoints(alert) for alert in alerts} == expected


def test_drop_record_is_not_a_second_alert(eve_records):
    dropped = [record for record in eve_records if record.get("alert", {}).get("signature_id") == 7]
    assert sorted(record["event_type"] for record in dropped) == ["alert", "drop"]
    assert read_alerts(*dropped)[1] == {"alerts": 1, "other_records": 1}


def test_notices_name_the_attacker_as_src():
    connection = {"id.orig_h": CLIENT[0], "id.orig_p": CLIENT[1], "id.resp_h": SERVER[0], "id.resp_p": SERVER[1]}
    (reply, victim), _ = read_alerts(
        {"ts": 1.0, "note": "Signatures::Sensitive_Signature", "src": SERVER[0], "dst": CLIENT[0]} | connection,
        {"ts": 1.0, "note": "HTTP::SQL_Injection_Victim", "src": SERVER[0]},
    )
    assert get_endpoints(reply) == (CLIENT, SERVER)
    assert (victim.src, victim.dst) == ("", SERVER[0])


def write_zeek_log(path, stream_name, records, as_json):
    lines = [*map(json.dumps, records)]
    if not as_json:
        lines = ["#separator \\x09", f"#path\t{stream_name}", "\t".join(["#fields", *records[0]])]
        lines += ["\t".join(map(str, record.values())) for record in records]
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("as_json", [False, True])
def test_zeek_directory_counts_each_notice_once(tmp_path, as_json):
    notice = {"ts": 1.7e9, "note": "Signatures::Sensitive_Signature", "src": CLIENT[0]}
    notes = "CaptureLoss::Too_Much_Loss", "CaptureLoss::Too_Little_Traffic", "PacketFilter::Dropped_Packets"
    signature_match = {"ts": 1.7e9, "src_addr": CLIENT[0], "note": notice["note"], "sig_id": "test"}
    write_zeek_log(tmp_path / "notice.log", "notice", [notice, *(notice | {"note": note} for note in notes)], as_json)
    write_zeek_log(tmp_path / "signatures.log", "signatures", [signature_match], as_json)
    alarm_log = tmp_path / ("notice_alarm.00:00:00-01:00:00.log" if as_json else "renamed.log")
    write_zeek_log(alarm_log, "notice_alarm", [notice], as_json)

    analysis = analyze(tmp_path)
    assert analysis.summary["logs"] == {"alerts": 1, "housekeeping": 3}
    assert [(incident.src, incident.alerts) for incident in analysis.incidents] == [(CLIENT[0], 1)]
    assert detect_log_kind(tmp_path / "signatures.log") == ""
    assert analyze(alarm_log).summary["logs"] == {"alerts": 1}


@pytest.mark.parametrize(
    ("services", "expected"),
    [
        ("ssl", "ssl"),
        ("quic,ssl", "quic"),
        ("smtp,ssl", "smtp"),
        ("http,ssl", "http"),
        ("http,websocket", "http"),
        ("gssapi,smb,ntlm,dce_rpc,krb", "smb"),
        ("-http,ssh", "ssh"),
        ("-", ""),
    ],
)
def test_service_list_yields_the_outermost_service(services, expected):
    for ordered in services, ",".join(reversed(services.split(","))):
        (rows,) = ConnReader("conn.log", Counter()).read(json.dumps(ROW | {"service": ordered}).encode() + b"\n")
        assert rows["service"].tolist() == [hash_text(expected)]
