"""Real interfaces, routers and NAT."""

import re
import subprocess
import sys

import pytest

from tests.conftest import require_programs
from tests.daemon.lab import SENSORD, Subscriber, get_metadata
from tests.packets import parse_zeek, read_connections
from tests.waiting import read_json_lines, wait_until

CONN_LOG = "[logs]\nconn = true\n"
SERVER = """
import socket
server = socket.create_server(("", 8080))
print(flush=True)
while True:
    with server.accept()[0] as client:
        client.recv(100)
        client.sendall(bytes(200_000))
"""
FETCH = """
import socket, sys
for _ in range(int(sys.argv[3])):
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
        server.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        while server.recv(1 << 20):
            pass
"""


def start_server(host):
    host.start(sys.executable, "-c", SERVER, stdout=subprocess.PIPE).stdout.readline()


def read_conn_log(daemon):
    return sorted(parse_zeek((daemon.out / "conn.log").read_text()), key=lambda row: (float(row["ts"]), row["uid"]))


@pytest.mark.parametrize("workers", [1, 2])
def test_live_scan_is_published_and_matches_offline_analysis(lab, sensord, workers):
    require_programs("tcpdump")
    client, server = lab.add_host_pair()
    start_server(server)
    daemon = server.start_daemon("-i", "eth0", "--workers", workers, config=CONN_LOG)
    subscriber, file = Subscriber(daemon.endpoint), lab.directory / "same.pcap"
    recorder = server.start("tcpdump", "-B16384", "-UZroot", "-ieth0", "-w", file, stderr=subprocess.PIPE)
    recorder.stderr.readline()
    assert subscriber.receive()[0] == "stats"

    client.run_python(FETCH, "10.7.0.1", 8080, 3)
    client.scan_ports("10.7.0.1")
    alert = subscriber.receive_alert()  # on a link that is idle by now
    assert (get_metadata(alert, "family"), alert["src_ip"], alert["dest_ip"]) == ("port_scan", "10.7.0.2", "10.7.0.1")
    assert alert in daemon.read_alerts()
    daemon.stop()  # with the flows still open

    def count_packets(rows):
        return sum(int(row["orig_pkts"]) + int(row["resp_pkts"]) for row in rows)

    def strip_timestamps(rows):  # each socket stamps its own copy
        return sorted(sorted((k, v) for k, v in row.items() if k not in ("ts", "uid", "duration")) for row in rows)

    wait_until(lambda: file.stat().st_size)
    wait_until(
        lambda: count_packets(read_connections(file)) >= count_packets(read_conn_log(daemon))
    )  # tcpdump flushes them after a second
    recorder.terminate()
    recorder.wait()
    assert len(read_conn_log(daemon)) == 303
    assert strip_timestamps(read_conn_log(daemon)) == strip_timestamps(read_connections(file))
    sensord("analyze", file, "--out", lab.directory / "analysis")
    (live,), (stored,) = (read_json_lines(out / "incidents.jsonl") for out in (daemon.out, lab.directory / "analysis"))
    for key in "family", "src", "dst", "severity":
        assert live[key] == stored[key]
    for key in "flows", "port_count":  # with the timestamps, the predictions on a scan's first few probes may differ
        assert live[key] == pytest.approx(stored[key], abs=10)
    assert not [path for path in (daemon.out, *daemon.out.rglob("*")) if path.stat().st_mode & 0o007]


@pytest.mark.parametrize("interfaces", [("-i", "lan", "-i", "wan"), ("-i", "any")])
def test_nat_packets_are_deduplicated_and_attributed_to_internal_host(lab, interfaces):
    require_programs("nft", "ethtool")
    inside, gateway, outside = lab.add_host(), lab.add_host(), lab.add_host()
    inside.add_link("eth0", "192.168.7.2/24", gateway, "lan", "192.168.7.1/24")
    outside.add_link("eth0", "198.18.0.2/24", gateway, "wan", "198.18.0.1/24")
    inside.run_shell("ip route add default via 192.168.7.1")
    gateway.run_shell(
        "echo 1 > /proc/sys/net/ipv4/ip_forward; ethtool -K lan tso off gso off >/dev/null;"  # it splits large frames
        "nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; };"
        "add rule ip nat out oifname wan masquerade random;"
        "add chain ip nat in { type nat hook prerouting priority -100; };"
        "add rule ip nat in iifname wan tcp dport 80 dnat to 192.168.7.2:8080;"
        "add table ip test; add chain ip test arrivals { type filter hook prerouting priority -300; };"
        "add rule ip test arrivals ip protocol tcp counter;"
        "add chain ip test loss { type filter hook forward priority 0; };"  # it causes retransmissions
        "add rule ip test loss meta length > 1000 numgen inc mod 16 == 2 drop'"
    )
    start_server(inside)
    start_server(outside)
    daemon = gateway.start_daemon(*interfaces, config=CONN_LOG)
    inside.scan_ports("198.18.0.2")
    inside.run_python(FETCH, "198.18.0.2", 8080, 2)
    outside.run_python(FETCH, "198.18.0.1", 80, 2)
    daemon.stop()

    assert [(each["family"], each["src"], each["dst"]) for each in daemon.read_incidents()] == [
        ("port_scan", "192.168.7.2", "198.18.0.2")
    ]
    rows = read_conn_log(daemon)
    assert [(row["conn_state"], row["orig_pkts"], row["resp_pkts"]) for row in rows[:300]] == [("REJ", "1", "1")] * 300
    fetches = [(row["id.orig_h"], row["id.resp_h"], row["id.resp_p"], row["resp_bytes"]) for row in rows[300:]]
    outward, inward = ("192.168.7.2", "198.18.0.2"), ("198.18.0.2", "192.168.7.2")
    assert fetches == [(*hosts, "8080", "200000") for hosts in (outward, outward, inward, inward)]
    # Retransmissions count, and their number depends on scheduling, so the reference is the kernel's own counter.
    arrivals = re.search(r"packets (\d+) bytes (\d+)", gateway.run_shell("nft list chain ip test arrivals"))
    totals = [sum(int(row[f"orig_{unit}"]) + int(row[f"resp_{unit}"]) for row in rows) for unit in ("pkts", "ip_bytes")]
    assert totals == [*map(int, arrivals.groups())]
    assert any("t" in row["history"] for row in rows)


@pytest.mark.parametrize("ring_mb", [8, 0])
def test_loopback_tun_vlan_tags_and_a_filter(lab, ring_mb):
    client, server = lab.add_host_pair()
    server.run_shell("ip tuntap add mode tun tun0; ip link set tun0 up")
    config = f"{CONN_LOG}eve_flows = true\n[capture]\nring_mb = {ring_mb}"
    daemon = server.start_daemon(
        "-i", "lo", "-i", "tun0", "-i", "eth0", "--filter", "udp and not port 9", config=config
    )
    assert "promiscuity 1" in server.run_shell("ip -d link show eth0")
    prelude = "import socket, fcntl, struct, os; from tests.packets import *; "
    send = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', %d)); "
    datagram = "Packet(0, '10.7.0.2', '10.7.0.1', dport=%d, protocol=17).build_datagram()"
    tun = "tun = os.open('/dev/net/tun', os.O_RDWR); "
    tun += "fcntl.ioctl(tun, 0x400454CA, struct.pack('16sH22x', b'tun0', 0x1001)); "
    server.run_python(prelude + send % 1001 + send % 9 + tun + f"os.write(tun, {datagram % 1002})")
    tagged = f"MACS + bytes.fromhex('8100002a0800') + {datagram % 1003}"
    client.run_python(prelude + f"socket.socket(socket.AF_PACKET, socket.SOCK_RAW).sendto({tagged}, ('eth0', 0))")
    daemon.stop()
    flows = read_json_lines(daemon.out / "flows.json")
    assert sorted((flow["dest_port"], flow["flow"]["pkts_toserver"], flow.get("vlan")) for flow in flows) == [
        (1001, 1, None),
        (1002, 1, None),
        (1003, 1, [42]),
    ]


def test_removed_interface_is_reported_and_reopened(lab):
    client, server = lab.add_host_pair()
    daemon = server.start_daemon("-i", "eth0")

    def wait_for_state(state):
        wait_until(lambda: daemon.get_status()["interfaces"] == {"eth0": state})

    server.run_shell("ip link set eth0 down")
    wait_for_state("down")
    server.run_shell("ip link delete eth0")
    wait_for_state("gone")
    client.add_link("eth0", "10.7.0.2/16", server, "eth0", "10.7.0.1/16")
    wait_for_state("up")
    client.scan_ports("10.7.0.1")
    assert wait_until(daemon.read_incidents)[0]["src"] == "10.7.0.2"
    assert "the interface is down" in daemon.log


def test_unknown_interface_and_missing_capability_give_one_line_errors(lab):
    require_programs("setpriv")
    server = lab.add_host_pair()[1]
    for wrapper, name, words in (
        ((), "eht0", "there is no interface eht0; choose one of: eth0"),
        (("setpriv", "--bounding-set=-net_raw"), "eth0", "capturing needs the capability CAP_NET_RAW"),
    ):
        command = *wrapper, *SENSORD, "run", "-i", name, "--out", lab.directory / "out"
        process = server.start(*command, stderr=subprocess.PIPE, text=True)
        (line,) = process.stderr.readlines()
        assert words in line
        assert process.wait() == 1
    assert not (lab.directory / "out").exists()
