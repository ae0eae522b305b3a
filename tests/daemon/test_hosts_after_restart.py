"""An open incident keeps its host lists in the daemon's state."""

from tests.waiting import wait_until


def test_daemon_lists_hosts_across_a_restart(lab):
    client, server = lab.add_host_pair()
    server.run_shell("ip address add 10.7.0.4/16 dev eth0; ip address add 10.7.0.5/16 dev eth0")
    daemon = server.start_daemon("-i", "eth0", config='[capture]\nfilter = "tcp"')

    def scan_until_listed(target):
        client.scan_ports(target)
        return wait_until(lambda: [each for each in daemon.read_incidents() if target in each["dst_hosts"]])

    (first_revision,) = scan_until_listed("10.7.0.1")
    scan_until_listed("10.7.0.4")
    daemon.stop()
    daemon.start()
    (incident,) = scan_until_listed("10.7.0.5")
    assert (incident["id"], incident["state"]) == (first_revision["id"], "escalated")
    assert sorted(incident["dst_hosts"]) == ["10.7.0.1", "10.7.0.4", "10.7.0.5"]
