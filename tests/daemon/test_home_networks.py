"""The gateway's own addresses and prefixes are home networks; the rest of the provider's subnet is not."""

import json
import sys

import pytest

from sensord.daemon.state import DETECTORS_FILE
from tests.conftest import require_programs
from tests.waiting import wait_until

READ_NETWORKS = """
import json
from sensord.daemon.networks import InterfaceNetworks
print(json.dumps(InterfaceNetworks().networks))
"""
SCAN_FROM_THE_INTERNET = """
import random, socket, sys, time
random.seed(1)
for number in range(int(sys.argv[1])):
    for port in random.sample(range(1, 10000), 30):
        with socket.socket() as probe:
            probe.bind((f"198.18.{number // 250}.{1 + number % 250}", 0))
            probe.settimeout(0.2)
            probe.connect_ex(("203.0.113.9", port))
        time.sleep(0.001)
"""
SCAN_OVER_IPV6 = """
import socket, sys, time
for port in range(1, 301):
    with socket.socket(socket.AF_INET6) as probe:
        probe.settimeout(2)
        probe.connect_ex((sys.argv[1], port))
    time.sleep(0.001)
"""
GATEWAY = "address add 203.0.113.9/24 dev wan; address add 192.168.1.1/24 dev lan; "
DEFAULT_ROUTE = "route add default via 203.0.113.1"


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (
            f"{GATEWAY}{DEFAULT_ROUTE}; address add 2001:db8:f::9/64 dev wan; address add 2001:db8:1:1::1/64 dev lan;"
            "route add unreachable 2001:db8:1::/56; route add blackhole 2001:db8:bad::/48",
            "203.0.113.9/32 2001:db8:f::9/128 2001:db8:1:1::/64 2001:db8:1::/56",
        ),
        (f"{GATEWAY}{DEFAULT_ROUTE} table 7; address add 192.0.2.1/28 dev lan", "203.0.113.9/32 192.0.2.0/28"),
        (f"{GATEWAY}route add 0.0.0.0/1 via 203.0.113.1", "203.0.113.9/32"),
        (
            f"{GATEWAY}address add 192.0.2.9/24 dev lan;"
            "route add default nexthop via 203.0.113.1 nexthop via 192.0.2.1",
            "203.0.113.9/32 192.0.2.9/32",
        ),
        ("address add 203.0.113.9 peer 192.0.2.1/24 dev wan", "203.0.113.9/32"),
        (
            "address add 192.168.1.5/24 dev lan; address add 2001:db8:1::5/64 dev lan;"
            "route add default via 192.168.1.1",
            "2001:db8:1::/64",
        ),
    ],
    ids=["delegated_prefix", "policy_routing", "vpn_routes", "multipath", "point_to_point", "host_behind_a_router"],
)
def test_home_networks_follow_from_addresses_and_routes(lab, commands, expected):
    host = lab.add_host()
    host.run_shell("ip link add wan type veth peer name lan; echo 0 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
    host.run_shell("".join(f"ip {command};" for command in f"link set wan up; link set lan up; {commands}".split(";")))
    assert set(json.loads(host.run_python(READ_NETWORKS))) == set(expected.split())


def test_internet_scanners_make_one_incident_after_the_address_changes(lab):
    internet, gateway = lab.add_host(), lab.add_host()
    internet.add_link("eth0", "203.0.113.1/24", gateway, "wan", "203.0.113.8/24")
    internet.run_shell("ip route add local 198.18.0.0/16 dev lo")
    gateway.run_shell(f"ip {DEFAULT_ROUTE}")
    daemon = gateway.start_daemon("-i", "wan", config='home_nets = ["192.0.2.0/24"]')
    assert daemon.get_status()["home_nets"] == ["192.0.2.0/24", "203.0.113.8/32"]

    gateway.run_shell("ip address flush dev wan; ip address add 203.0.113.9/24 dev wan")
    wait_until(lambda: "203.0.113.0/24" in daemon.get_status()["home_nets"])  # without a default route, it is a LAN
    gateway.run_shell(f"ip {DEFAULT_ROUTE}")
    wait_until(lambda: "203.0.113.9/32" in daemon.get_status()["home_nets"])
    daemon.reload("")
    internet.run_python(SCAN_FROM_THE_INTERNET, 200)
    wait_until(lambda: daemon.get_status()["home_nets"] == ["203.0.113.9/32"])
    daemon.stop()
    scans = [incident for incident in daemon.read_incidents() if incident["family"] == "port_scan"]
    assert [incident["direction"] for incident in scans] == ["inbound"]
    assert scans[0]["src_count"] > 100
    assert len(daemon.read_incidents()) <= 3
    file_sizes = {path.name: path.stat().st_size for path in (daemon.out / "state").iterdir()}
    assert file_sizes.pop(DETECTORS_FILE) < 2 << 20  # the slow scan table has 280 bytes for each of 6,000 probes
    assert sum(file_sizes.values()) < 1 << 20


def test_nftables_blocks_a_host_in_the_providers_subnet_but_no_ipv6_lan_host(lab):
    require_programs("nft")
    lan_host, gateway, neighbour = lab.add_host(), lab.add_host(), lab.add_host()
    lan_host.add_link("eth0", "192.168.1.2/24", gateway, "lan", "192.168.1.1/24")
    neighbour.add_link("eth0", "203.0.113.1/24", gateway, "wan", "203.0.113.9/24")
    for host in lan_host, gateway, neighbour:
        host.run_shell("echo 0 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
    gateway.run_shell(f"ip {DEFAULT_ROUTE}")
    daemon = gateway.start_daemon("-i", "any", config='[plugins.nftables]\nenforce = true\nfamilies = ["port_scan"]')
    for host, interface, address in (
        (gateway, "wan", "2001:db8:f::9"),
        (gateway, "lan", "2001:db8:1::1"),
        (neighbour, "eth0", "2001:db8:f::1"),
        (lan_host, "eth0", "2001:db8:1::2"),
    ):
        host.run_shell(f"ip address add {address}/64 dev {interface} nodad")
    wait_until(lambda: "2001:db8:1::/64" in daemon.get_status()["home_nets"])
    lan_host.run_python(SCAN_OVER_IPV6, "2001:db8:1::1")
    wait_until(lambda: daemon.get_status()["plugins"]["nftables"]["counts"].get("spared as ours"))
    scanner = neighbour.start(sys.executable, "-c", SCAN_OVER_IPV6, "2001:db8:f::9")
    wait_until(lambda: "2001:db8:f::1" in gateway.run_shell("nft list ruleset"))
    scanner.kill()
    assert "2001:db8:1::2" not in gateway.run_shell("nft list ruleset")
