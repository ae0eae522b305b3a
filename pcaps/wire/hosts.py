"""Hosts, their addresses, and the parameters of their TCP/IP stacks."""

import ipaddress
from dataclasses import dataclass

from pcaps.wire.random_source import RandomSource


@dataclass(frozen=True)
class TcpIpStack:
    ttl: int
    syn_window: int
    window: int
    options: str  # of a SYN, in order: Mss, Sack, Timestamp, Window scale, Nop, End
    ports: range
    port_step: int  # the largest step from one ephemeral port to the next
    syn_retries: tuple[float, ...]  # seconds after the first SYN


LINUX = TcpIpStack(64, 64240, 502, "MSTNW", range(32768, 61000), 14, (1, 3, 7, 15, 31))
OLD_LINUX = TcpIpStack(64, 29200, 229, "MSTNW", range(32768, 61000), 1, (1, 3, 7, 15))
ANDROID = TcpIpStack(64, 65535, 343, "MSTNW", range(37000, 50000), 40, (1, 3, 7))
WINDOWS = TcpIpStack(128, 64240, 1026, "MNWNNS", range(49152, 65536), 1, (1, 3, 7, 15))
OLD_WINDOWS = TcpIpStack(128, 8192, 256, "MNWNNS", range(49152, 65536), 1, (3, 9))
LEGACY = TcpIpStack(128, 16384, 17520, "MNNS", range(1025, 5000), 1, (3, 9))
MACOS = TcpIpStack(64, 65535, 2058, "MNWNNTSEE", range(49152, 65536), 1, (1, 2, 3, 4, 5, 7, 11))
EMBEDDED = TcpIpStack(255, 5840, 5840, "M", range(1024, 65536), 1, (2, 6, 14))
STACKS = (LINUX, LINUX, LINUX, OLD_LINUX, ANDROID, WINDOWS, WINDOWS, WINDOWS, OLD_WINDOWS, LEGACY, MACOS, EMBEDDED)

# External addresses come from the ranges reserved for benchmarks and documentation.
EXTERNAL_V4_BASE = int(ipaddress.ip_address("198.18.0.0"))
EXTERNAL_ADDRESS_COUNT = 1 << 17
EXTERNAL_V6_PREFIX = bytes.fromhex("20010db8")


@dataclass(eq=False, slots=True)
class Host:
    v4: bytes
    v6: bytes
    mac: bytes
    stack: TcpIpStack = LINUX
    rtt: float = 0.0003  # seconds from the sensor to the host and back
    hops: int = 0
    mss: int = 1460
    port_cursor: int = 0
    ip_id: int = 0

    def format_address(self, ipv6: bool = False) -> str:
        return str(ipaddress.ip_address(self.v6 if ipv6 else self.v4))

    def allocate_port(self, rng: RandomSource) -> int:
        self.port_cursor += 1 + int(rng.random() * self.stack.port_step)
        return self.stack.ports[self.port_cursor % len(self.stack.ports)]


def create_multicast_host(v4: str, v6: str) -> Host:
    """Return a host that represents a multicast or broadcast destination."""
    packed = ipaddress.ip_address(v4).packed
    mac = b"\xff" * 6 if packed[3] == 255 else b"\x01\x00\x5e" + bytes([packed[1] & 127]) + packed[2:]
    return Host(packed, ipaddress.ip_address(v6).packed, mac)


class Network:
    """One site and the external network behind its gateway. Each address maps to one `Host` instance."""

    def __init__(self, rng: RandomSource, prefix: str | None = None) -> None:
        self.rng = rng
        prefix = prefix or rng.choose_one(
            f"10.{rng.randrange(250)}.{rng.randrange(200)}.0",
            f"172.{rng.randrange(16, 32)}.{rng.randrange(200)}.0",
            f"192.168.{rng.randrange(200)}.0",
        )
        self.base = int(ipaddress.ip_address(prefix))
        self.prefix_v6 = b"\xfd" + rng.random_bytes(7)
        self.latency = rng.log_uniform(0.00005, 0.004)  # from virtual switches to Wi-Fi
        self.hosts: dict[int, Host] = {}
        self.host_pool: list[Host] = []
        self.gateway = self.get_internal_host(1)
        self.resolver = rng.choose_one(self.gateway, self.create_internal_host(), self.create_external_host())
        self.domain_controller = self.create_internal_host(WINDOWS)
        self.file_server = self.create_internal_host(WINDOWS)
        self.broadcast = create_multicast_host(str(ipaddress.ip_address(self.base + 255)), "ff02::1")

    def restrict_internal_hosts(self, host_pool: list[Host]) -> None:
        """Make `create_internal_host` choose from `host_pool` instead of adding a host."""
        self.host_pool = host_pool

    def create_internal_host(self, stack: TcpIpStack | None = None) -> Host:
        """Return a new internal host. Offsets below 30 are reserved for `get_internal_host`."""
        if self.host_pool:
            return self.rng.choice(self.host_pool)
        offset = self.rng.randrange(30, 255)
        while self.base + offset in self.hosts or offset % 256 in (0, 255):
            offset += self.rng.randrange(1, 40)
        return self.get_internal_host(offset, stack)

    def get_internal_host(self, offset: int, stack: TcpIpStack | None = None) -> Host:
        rtt = self.latency * self.rng.log_uniform(0.4, 3)
        mac = b"\x02" + self.rng.random_bytes(5)
        return self._get_or_create_host(self.base + offset, self.prefix_v6, mac, stack, rtt, hops=0, mss=1460)

    def create_external_host(self, stack: TcpIpStack | None = None) -> Host:
        """Return a new external host."""
        offset = self.rng.randrange(EXTERNAL_ADDRESS_COUNT)
        while EXTERNAL_V4_BASE + offset in self.hosts:
            offset = self.rng.randrange(EXTERNAL_ADDRESS_COUNT)
        return self.get_external_host(offset, stack)

    def get_external_host(self, offset: int, stack: TcpIpStack | None = None) -> Host:
        rng = self.rng
        address, prefix = EXTERNAL_V4_BASE + offset % EXTERNAL_ADDRESS_COUNT, EXTERNAL_V6_PREFIX + rng.random_bytes(4)
        mss = rng.choose_one(1460, 1460, 1460, 1440, 1412, 1380, 1360)
        return self._get_or_create_host(
            address, prefix, self.gateway.mac, stack, rng.log_uniform(0.004, 0.3), rng.randrange(5, 22), mss
        )

    def create_host(self, stack: TcpIpStack | None = None) -> Host:
        return self.create_internal_host(stack) if self.rng.bernoulli(0.5) else self.create_external_host(stack)

    def _get_or_create_host(
        self, address: int, prefix: bytes, mac: bytes, stack: TcpIpStack | None, rtt: float, hops: int, mss: int
    ) -> Host:
        if address not in self.hosts:
            v4, cursor = address.to_bytes(4), self.rng.getrandbits(16)
            stack = stack or self.rng.choose_one(*STACKS)
            self.hosts[address] = Host(v4, prefix + bytes(4) + v4, mac, stack, rtt, hops, mss, cursor, cursor)
        return self.hosts[address]
