"""Hours of a benign network, including traffic that resembles attacks, for counting false incidents. It is not training
data.
"""

from pathlib import Path

from pcaps.benign import devices, lan, media, monitoring, name_resolution, servers, transfers, vendors, web, windows
from pcaps.wire.capture_builder import Activity, CaptureBuilder
from pcaps.wire.hosts import ANDROID, EMBEDDED, LINUX, MACOS, WINDOWS, Host, TcpIpStack

HOUR = 3600
FIRST_HOUR = 8  # the clock time at which the capture starts

# Continuous server activities, and each one's packet limit per hour.
SERVER_ACTIVITIES: list[tuple[Activity, int]] = [
    (monitoring.generate_health_checks, 12_000),
    (monitoring.generate_port_checks, 6000),
    (monitoring.generate_ping_monitor, 4000),
    (monitoring.generate_snmp_polling, 6000),
    (lan.generate_router_arp, 3000),
    (devices.generate_industrial_polling, 8000),
    (media.generate_vpn, 3000),
]
DEVICE_ACTIVITIES = (
    devices.generate_gadget,
    devices.generate_mqtt,
    media.generate_desk_phone,
    lan.generate_announcements,
)
# Services whose load changes every hour.
VARIABLE_LOAD_ACTIVITIES: list[tuple[Activity, int]] = [
    (servers.generate_web_server, 10_000),
    (servers.generate_reverse_proxy, 4000),
    (servers.generate_mail_server, 4000),
    (servers.generate_database_client, 4000),
    (name_resolution.generate_resolver, 4000),
    (web.generate_nat_gateway, 10_000),
    (web.generate_crawler, 2000),
    (monitoring.generate_log_shipping, 1500),
    (transfers.generate_ssh_automation, 2000),
    (devices.generate_ntp_server, 500),
]
# User activities, and the probability that each starts in a working hour.
USER_ACTIVITIES: list[tuple[Activity, float]] = [
    (windows.generate_file_shares, 0.15),
    (servers.generate_web_application, 0.08),
    (transfers.generate_cloud_sync, 0.04),
    (web.generate_api_client, 0.03),
    (vendors.generate_vendor_protocol, 0.03),
    (transfers.generate_terminal_session, 0.03),
    (media.generate_phone_call, 0.03),
    (media.generate_video, 0.02),
    (media.generate_streaming, 0.02),
    (transfers.generate_downloads, 0.01),
    (transfers.generate_remote_desktop, 0.01),
    (monitoring.generate_ping, 0.01),
    (transfers.generate_ftp, 0.004),
    (monitoring.generate_traceroute, 0.004),
    (media.generate_peer_to_peer, 0.003),
    (media.generate_game, 0.003),
    (web.generate_outage, 0.003),
]


class OfficeSimulation:
    def __init__(self, host_count: int, hours: float, seed: int) -> None:
        self.builder = builder = CaptureBuilder(f"office {seed}", snaplen=600, prefix="10.20.0.0")
        builder.ipv6, builder.loss_rate, builder.offload_segments, builder.duration = False, 0.002, 4, hours * HOUR
        builder.network.resolver = builder.network.create_internal_host(LINUX)
        self.servers = [(self._create_host(LINUX), *role) for role in SERVER_ACTIVITIES[: max(1, host_count // 12)]]
        self.variable_load_servers = [
            (self._create_host(LINUX), *role) for role in VARIABLE_LOAD_ACTIVITIES[: max(1, host_count // 12)]
        ]
        self.devices = [self._create_host(EMBEDDED) for _ in range(host_count // 10)]
        workstation_count = host_count - len(self.servers) - len(self.variable_load_servers) - len(self.devices)
        self.workstations = [
            self._create_host(builder.rng.choose_one(WINDOWS, WINDOWS, WINDOWS, MACOS, LINUX, ANDROID))
            for _ in range(workstation_count)
        ]
        builder.network.restrict_internal_hosts(
            [*self.workstations, *self.devices, *(host for host, _, _ in self.servers + self.variable_load_servers)]
        )

    def write(self, path: Path) -> None:
        """Generate and flush one hour at a time, so that only the periodic traffic stays buffered."""
        with path.open("wb") as file:
            self._add_periodic_traffic()
            for start in range(0, int(self.builder.duration) or 1, HOUR):
                self._simulate_hour(start)
                self.builder.flush(file, before=start + HOUR)
            self.builder.flush(file)

    def _create_host(self, stack: TcpIpStack) -> Host:
        return self.builder.network.create_internal_host(stack)

    def _add_periodic_traffic(self) -> None:
        builder, end = self.builder, self.builder.duration
        for host, activity, max_packets in self.servers:
            builder.run_activity(activity, host, 0, end, max_packets * end / HOUR)
        for device in self.devices:
            builder.run_activity(
                builder.rng.choice(DEVICE_ACTIVITIES), device, builder.rng.uniform(0, 60), end, 500 * end / HOUR
            )
        for host in self.workstations + self.devices:
            builder.run_activity(devices.generate_ntp, host, builder.rng.uniform(0, 60), end)

    def _simulate_hour(self, start: int) -> None:
        builder, rng, end = self.builder, self.builder.rng, start + HOUR
        hour = (FIRST_HOUR + start // HOUR) % 24
        for host, activity, max_packets in self.variable_load_servers:
            builder.run_activity(activity, host, start + rng.uniform(0, 600), end, max_packets)
        for workstation in self.workstations:
            builder.ipv6 = workstation.v4[3] % 8 == 0
            if hour == FIRST_HOUR:
                self._start_workday(workstation, start + rng.uniform(0, HOUR / 2))
            if FIRST_HOUR <= hour < FIRST_HOUR + 9:
                self._add_user_traffic(workstation, start, end)
            elif hour == 1 and rng.bernoulli(0.05):
                builder.run_activity(transfers.generate_backup, workstation, start + rng.uniform(0, 1800), end, 15_000)
        builder.ipv6 = False

    def _start_workday(self, workstation: Host, time: float) -> None:
        builder, workday_end = self.builder, time + 9 * HOUR
        for activity in (
            devices.generate_push_service,
            web.generate_update_checks,
            builder.rng.choose_one(servers.generate_mail_client, web.generate_long_polling),
        ):
            builder.run_activity(activity, workstation, time, workday_end, 2500)
        builder.set_activity_limits(time, workday_end)
        lan.send_discovery_traffic(builder, workstation, 600)

    def _add_user_traffic(self, workstation: Host, start: float, end: float) -> None:
        builder, rng = self.builder, self.builder.rng
        builder.set_activity_limits(start, end)
        if workstation.stack is WINDOWS and rng.bernoulli(0.6):
            windows.log_on(builder, workstation, rng.uniform(start, end))
        for _ in range(rng.randint(0, 3)):
            builder.run_activity(web.generate_browsing, workstation, rng.uniform(start, end - 60), end, 500)
        for activity, probability in USER_ACTIVITIES:
            if rng.bernoulli(probability):
                builder.run_activity(activity, workstation, rng.uniform(start, end - 300), end, 3000)
