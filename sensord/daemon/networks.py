"""The home networks that follow from this host's addresses and routes, read over rtnetlink(7) and kept up to date."""

import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from threading import Thread
from typing import NamedTuple

from sensord import log

MAX_NETWORKS = 1024  # every flagged flow is compared with each
RETENTION_SECONDS = 10  # a removed network stays home while its last flows are scored

type Network = IPv4Network | IPv6Network

_RTM_GETADDR, _RTM_GETROUTE, _NLMSG_ERROR, _NLMSG_DONE = 22, 26, 2, 3
_DUMP_FLAGS = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_MULTICAST_GROUPS = 0x550  # RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_IFADDR | RTMGRP_IPV6_ROUTE
_IFA_ADDRESS, _IFA_LOCAL, _RTA_DST, _RTA_OIF, _RTA_MULTIPATH = 1, 2, 1, 4, 9
_RTN_UNICAST, _REJECT_ROUTE_TYPES = 1, (6, 7, 8)  # RTN_BLACKHOLE, RTN_UNREACHABLE, RTN_PROHIBIT
_FAMILIES = socket.AF_INET, socket.AF_INET6
_MAX_DEFAULT_PREFIX_LENGTH = 3  # VPNs install 0.0.0.0/1 and 128.0.0.0/1, or 2000::/3, as their default route
_MIN_DELEGATED_PREFIX_LENGTH = 48
_RFC_1918_NETWORKS = [*map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"))]
_ALWAYS_HOME = [
    *_RFC_1918_NETWORKS,
    *map(ip_network, ("100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "::1", "fc00::/7", "fe80::/10")),
]


class InterfaceAddress(NamedTuple):
    interface_index: int
    host: Network  # the address alone
    subnet: Network


class InterfaceNetworks:
    """`networks` holds this host's addresses and its LANs' prefixes, without the private ranges."""

    def __init__(self) -> None:
        self.networks: tuple[str, ...] = ()
        self._uplink_addresses: set[InterfaceAddress] = set()
        self._current_networks: set[Network] = set()
        self._expiry_times: dict[Network, float] = {}
        if sys.platform != "linux":
            return
        try:
            notifications = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
            notifications.bind((0, _MULTICAST_GROUPS))
            self._update_networks()
        except OSError as error:
            log.warning(f"cannot read the interfaces' addresses ({error.strerror}); list them in `home_nets`")
        else:
            Thread(target=self._follow_changes, args=[notifications], name="networks", daemon=True).start()

    def _follow_changes(self, notifications: socket.socket) -> None:
        has_failed = False
        while True:
            select.select([notifications], [], [], 1 if self._expiry_times or has_failed else None)
            with suppress(OSError):  # EAGAIN ends the queue; after ENOBUFS, the dump covers the lost notifications
                while notifications.recv(1, socket.MSG_DONTWAIT):
                    pass
            start_time = time.thread_time()
            try:
                self._update_networks()
                has_failed = False
            except OSError as error:
                if not has_failed:
                    log.warning(f"cannot read the interfaces' addresses ({error.strerror}); retrying each second")
                has_failed = True
            time.sleep(0.1 + 50 * (time.thread_time() - start_time))  # at most 2% of a core while routes change

    def _update_networks(self) -> None:
        addresses, (uplink_indices, reject_routes) = set(_read_addresses()), _read_routes()
        # An uplink's subnet remains the provider's while its default route is withdrawn.
        self._uplink_addresses = {
            address
            for address in addresses
            if address.interface_index in uplink_indices or address in self._uplink_addresses
        }
        networks = _select_home_networks(addresses, self._uplink_addresses, reject_routes)
        now, uplink_subnets = time.monotonic(), {address.subnet for address in self._uplink_addresses}
        expiry_times = self._expiry_times | dict.fromkeys(self._current_networks - networks, now + RETENTION_SECONDS)
        self._expiry_times = {
            network: expiry_time
            for network, expiry_time in expiry_times.items()
            if expiry_time > now and network not in uplink_subnets
        }
        self._current_networks = networks
        ordered = sorted(networks | self._expiry_times.keys(), key=lambda each: (-each.num_addresses, str(each)))
        if len(ordered) > MAX_NETWORKS > len(self.networks):
            log.warning(
                f"the interfaces have {len(ordered)} networks, of which the largest {MAX_NETWORKS} are home; "
                "list prefixes that cover the others in `home_nets`"
            )
        self.networks = tuple(map(str, ordered[:MAX_NETWORKS]))


def _select_home_networks(
    addresses: set[InterfaceAddress], uplink_addresses: set[InterfaceAddress], reject_routes: list[Network]
) -> set[Network]:
    public_addresses = {each for each in addresses if not any(map(each.host.overlaps, _ALWAYS_HOME))}
    subnets = {address.subnet for address in public_addresses - uplink_addresses}
    # A DHCPv6 client installs a reject route for the whole delegated prefix (RFC 7084, WPD-5).
    delegated_prefixes = {route for route in reject_routes if any(map(route.overlaps, subnets))}
    if not subnets:  # a host behind a router: a link with RFC 1918 addresses is a LAN in IPv6 too
        lan_indices = {each.interface_index for each in addresses if any(map(each.host.overlaps, _RFC_1918_NETWORKS))}
        subnets = {
            address.subnet
            for address in public_addresses
            if address.interface_index in lan_indices and address.subnet.version == 6
        }
    hosts = {address.host for address in public_addresses if address.subnet not in subnets}
    return hosts | subnets | delegated_prefixes


def _read_addresses() -> Iterator[InterfaceAddress]:
    for message in _request_dump(_RTM_GETADDR):
        family, prefix_length, interface_index = struct.unpack_from("BBxxI", message)  # struct ifaddrmsg
        if family in _FAMILIES:
            attributes = dict(_split_records(message[8:], "HH"))
            local = attributes.get(_IFA_LOCAL) or attributes[_IFA_ADDRESS]
            host = ip_network(ip_address(local))
            has_peer = attributes.get(_IFA_ADDRESS, local) != local  # then `prefix_length` is the peer's
            is_host_only = has_peer or prefix_length <= _MAX_DEFAULT_PREFIX_LENGTH
            subnet = host if is_host_only else host.supernet(new_prefix=prefix_length)
            yield InterfaceAddress(interface_index, host, subnet)


def _read_routes() -> tuple[set[int], list[Network]]:
    """The indices of interfaces with a default route in any table, and the destinations of IPv6 reject routes."""
    uplink_indices, reject_routes = set[int](), []
    for message in _request_dump(_RTM_GETROUTE):
        family, prefix_length, route_type = struct.unpack_from("BB5xB", message)  # struct rtmsg
        if family in _FAMILIES and route_type == _RTN_UNICAST and prefix_length <= _MAX_DEFAULT_PREFIX_LENGTH:
            attributes = dict(_split_records(message[12:], "HH"))
            uplink_indices.update(index for (index,) in struct.iter_unpack("I", attributes.get(_RTA_OIF, b"")))
            uplink_indices.update(index for index, _ in _split_records(attributes.get(_RTA_MULTIPATH, b""), "HxxI"))
        elif route_type in _REJECT_ROUTE_TYPES and prefix_length >= _MIN_DELEGATED_PREFIX_LENGTH:
            destination = dict(_split_records(message[12:], "HH"))[_RTA_DST]
            reject_routes.append(ip_network((destination, prefix_length), strict=False))
    return uplink_indices, reject_routes


def _request_dump(message_type: int) -> Iterator[bytes]:
    """The payload of each reply, for all address families."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as channel:
        channel.send(struct.pack("IHH8x12x", 28, message_type, _DUMP_FLAGS))
        while True:
            for reply_type, payload in _split_records(channel.recv(1 << 16), "IH10x"):
                if reply_type not in (_NLMSG_ERROR, _NLMSG_DONE):
                    yield payload
                elif error_number := -struct.unpack_from("i", payload)[0]:
                    raise OSError(error_number, f"netlink error {error_number}")
                else:
                    return


def _split_records(data: bytes, header_format: str) -> Iterator[tuple[int, bytes]]:
    """The second header field and the payload of each 4-byte-aligned record, whose first field is its length."""
    offset, header_size = 0, struct.calcsize(header_format)
    while offset + header_size <= len(data):
        length, field = struct.unpack_from(header_format, data, offset)
        yield field, data[offset + header_size : offset + length]
        offset += max(length + 3 & ~3, header_size)
