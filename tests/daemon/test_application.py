"""Application records in the daemon."""

from tests.conftest import require_programs
from tests.daemon.lab import Subscriber
from tests.identity import traffic
from tests.packets import save_capture
from tests.waiting import read_json_lines, wait_until


def test_daemon_writes_application_records_without_secrets(lab, tmp_path):
    require_programs("tcpreplay")
    client, server = lab.add_host_pair()
    for host in client, server:
        host.run_shell("ip link set eth0 mtu 65535")  # each generated message is one packet
    (tmp_path / "plugin.py").write_text(traffic.PLUGIN)
    daemon = server.start_daemon("-i", "eth0", "--plugin", tmp_path / "plugin.py", config=traffic.CONFIG)
    subscriber = Subscriber(daemon.endpoint)
    subscriber.receive()
    packets = traffic.build_secret_packets()
    client.run("tcpreplay", "--pps=2000", "-i", "eth0", save_capture(tmp_path / "generated.pcap", packets))
    wait_until(lambda: (daemon.out / "smb_files.log").exists())
    assert daemon.get_status()["analyzers"]["dropped_rows"] == 0
    daemon.stop()
    outputs = {path.name: path.read_bytes() for path in daemon.out.rglob("*") if path.is_file()}
    outputs |= {"log": daemon.log.encode(), "zeromq": repr(list(iter(lambda: subscriber.receive(0.2), None))).encode()}
    assert "state.safetensors" in outputs
    for name in "zeromq", "http.log", "application.json", "eve.json", "incidents.jsonl":
        assert b"password=REDACTED" in outputs[name], name
    assert [name for name, content in outputs.items() if any(each in content for each in traffic.SECRET_FORMS)] == []
    assert {event["event_type"] for event in read_json_lines(daemon.out / "eve.json")} == {"alert"}
    daemon.start().stop()  # it accepts its own files


def test_hosts_file_keeps_its_rows_across_a_restart(lab):
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0")
    client.scan_ports("10.7.0.1", count=40)
    (incident,) = wait_until(daemon.read_incidents)
    daemon.stop()
    earlier = {row["ip"]: row for row in read_json_lines(daemon.out / "hosts.jsonl")}
    assert earlier.keys() == {"10.7.0.1", "10.7.0.2"}
    assert earlier["10.7.0.2"]["incidents"] == [incident["id"]]
    assert earlier["10.7.0.2"]["macs"] == [client.run_shell("cat /sys/class/net/eth0/address").strip()]

    client.run_shell("ip address add 10.7.0.3/16 dev eth0")
    daemon.start()
    client.scan_ports("10.7.0.1", source="10.7.0.3", count=1)
    daemon.stop()
    rows = {row["ip"]: row for row in read_json_lines(daemon.out / "hosts.jsonl")}
    assert (rows["10.7.0.2"], rows["10.7.0.3"]["incidents"]) == (earlier["10.7.0.2"], [])
    assert rows["10.7.0.1"]["first_seen"] == earlier["10.7.0.1"]["first_seen"]
    assert rows["10.7.0.1"]["last_seen"] > earlier["10.7.0.1"]["last_seen"]
