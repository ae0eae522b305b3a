"""Link layers and tunnel headers. Each `skip` function returns the next layer and its offset.

To add a standard encapsulation, write its function and call it from `_skip_rare_header`. Vendor-specific ones belong in
vendors.py.
"""

from sensord.capture.layers import (
    BRIDGED,
    CAPWAP,
    ERSPAN_2,
    ERSPAN_3,
    ETHER_IP,
    ETHERNET,
    GENEVE,
    GRE,
    GTP,
    IP_PROTOCOL,
    IPV4,
    IPV6,
    JUNIPER_MIRROR,
    L2TP,
    LINK,
    LLC,
    MPLS,
    NOTHING,
    PPP_LAYER,
    RAW_IP,
    SLL,
    SLL2,
    TEREDO,
    TZSP,
    UNKNOWN,
    UNSUPPORTED,
    VLAN_TAGS,
    VXLAN,
    VXLAN_GPE,
    WIFI,
    WIFI_SWAPPED,
    NextLayer,
    read_ether_type,
)
from sensord.capture.vendors import skip_vendor_header
from sensord.capture.wire import read_be16, read_be32, read_le16, read_u8
from sensord.jit import Array, jit_helper

# Control protocols that never contain IP: Wake-on-LAN, CDP, NHRP, RARP, pause frames, LACP, PPPoE discovery, EAPOL,
# LLDP, PTP, CFM and loopback tests
_CONTROL_ETHER_TYPES = (0x842, 0x2000, 0x2001, 0x8035, 0x8808, 0x8809, 0x8863, 0x888E, 0x88CC, 0x88F7, 0x8902, 0x9000)
_SNAP = 0xAAAA0300


@jit_helper(forceinline=True)
def skip_header(layer: int, frame: Array, offset: int) -> NextLayer:
    if layer in (ETHERNET, BRIDGED):
        return read_ether_type(frame, offset + 12)
    if layer in VLAN_TAGS:
        return read_ether_type(frame, offset + 2)
    return _skip_rare_header(layer, frame, offset)


@jit_helper
def _skip_rare_header(layer: int, frame: Array, offset: int) -> NextLayer:
    if layer in (RAW_IP, LINK + 12, LINK + 14, LINK + 228, LINK + 229):
        return _detect_ip_version(frame, offset)
    if layer in (LINK, LINK + 108):  # BSD loopback: an address family, whose numbers differ by system
        return _detect_ip_version(frame, offset + 4)
    if layer == SLL:
        return read_be16(frame, offset + 14), offset + 16
    if layer == SLL2:
        return read_be16(frame, offset), offset + 20
    if layer in (LINK + 9, LINK + 50, PPP_LAYER):
        return _skip_ppp(frame, offset)
    if layer in (LINK + 51, 0x8864):  # PPPoE session
        return PPP_LAYER, offset + 6
    if layer == LINK + 104:  # Cisco HDLC
        return read_be16(frame, offset + 2), offset + 4
    if layer == LINK + 10:  # FDDI
        return LLC, offset + 13
    if layer == LINK + 127:  # radiotap
        return _skip_radiotap(frame, offset)
    if layer == LINK + 192:  # PPI
        return LINK + read_le16(frame, offset + 4), offset + max(read_le16(frame, offset + 2), 8)
    if layer in (WIFI, WIFI_SWAPPED):
        return _skip_wifi(frame, offset, False, layer == WIFI_SWAPPED)
    if layer == LINK + 239:
        return _skip_nflog(frame, offset)
    if layer in (LLC, 0x8870, LINK + 100, LINK + 106):  # also in jumbo frames and over ATM
        return _skip_snap(frame, offset)
    if layer in (0x8847, 0x8848):
        return _skip_mpls(frame, offset)
    if layer == ETHER_IP:
        return ETHERNET, offset + 2
    if layer == L2TP:
        return _skip_l2tp(frame, offset)
    if layer == GRE:
        return _skip_gre(frame, offset)
    if layer == ERSPAN_2:
        return ETHERNET, offset + 8
    if layer == ERSPAN_3:
        return ETHERNET, offset + (20 if read_u8(frame, offset + 11) & 1 else 12)
    if layer == VXLAN:
        return (ETHERNET if read_u8(frame, offset) & 0x08 else NOTHING), offset + 8
    if layer == GENEVE:
        return (read_be16(frame, offset + 2) if read_u8(frame, offset) < 64 else NOTHING), offset + 8 + 4 * (
            read_u8(frame, offset) & 63
        )
    if layer == GTP:
        return _skip_gtp(frame, offset)
    if layer == TEREDO:
        return _skip_teredo(frame, offset)
    if layer in _CONTROL_ETHER_TYPES:
        return NOTHING, offset
    inner, offset = skip_vendor_header(layer, frame, offset)
    return (UNSUPPORTED if inner == UNKNOWN and LINK <= layer < IP_PROTOCOL else inner), offset


@jit_helper(forceinline=True)
def get_udp_tunnel(frame: Array, offset: int, src_port: int, dst_port: int, length: int) -> int:
    """Return the tunnel layer of the UDP payload at `offset`, or `NOTHING`."""
    if dst_port in (4789, 8472):
        return VXLAN
    if dst_port == 6081:
        return GENEVE
    if dst_port == 2152 or src_port == 2152:
        return GTP
    if dst_port == 3544 or src_port == 3544:
        return TEREDO
    if min(src_port, dst_port) >= 1024 and length >= 28:  # otherwise a DNS reply or a probe uses the port by chance
        if dst_port == 5247 or src_port == 5247:
            return CAPWAP
        if dst_port == 1701 or src_port == 1701:
            return L2TP
        for port, layer in (37008, TZSP), (4790, VXLAN_GPE), (4754, GRE), (6635, MPLS):
            if dst_port == port:
                return layer
        # RTP uses this port too, so the IPv4 or IPv6 length after the 8-byte header must fit.
        if dst_port == 30030 and length - 8 in (read_be16(frame, offset + 10), read_be16(frame, offset + 12) + 40):
            return JUNIPER_MIRROR
    # Teredo's relays use any port: look for a whole IPv6 packet with an address in its prefix.
    is_complete_ipv6 = read_u8(frame, offset) >> 4 == 6 and read_be16(frame, offset + 4) + 40 == length
    return (
        TEREDO
        if is_complete_ipv6 and 0x20010000 in (read_be32(frame, offset + 8), read_be32(frame, offset + 24))
        else NOTHING
    )


@jit_helper(forceinline=True)
def get_ip_tunnel(protocol: int) -> int:
    """Return the tunnel layer of the IP protocol number `protocol`, or `NOTHING`."""
    for number, layer in (4, IPV4), (41, IPV6), (47, GRE), (97, ETHER_IP), (137, MPLS), (143, ETHERNET):
        if protocol == number:
            return layer
    return NOTHING


@jit_helper
def detect_mislabelled_link(frame: Array, frame_length: int) -> NextLayer:
    """Detect Cisco ISL, or the 802.11 or raw IP of Windows pktmon, in an Ethernet frame without IP."""
    if read_be32(frame, 0) in (0x01000C00, 0x03000C00) and read_u8(frame, 4) == 0 and read_u8(frame, 5) >> 4 == 0:
        return ETHERNET, 26
    layer, offset = _skip_wifi(frame, 0, False, False)
    if layer == LLC and read_be32(frame, offset) == _SNAP:
        return layer, offset
    layer = _detect_ip_version(frame, 0)[0]
    ip_length = read_be16(frame, 2) if layer == IPV4 else read_be16(frame, 4) + 40
    return (layer if ip_length == frame_length else NOTHING), 0


@jit_helper
def _detect_ip_version(frame: Array, offset: int) -> NextLayer:
    version = read_u8(frame, offset) >> 4
    if version == 4:
        return IPV4, offset
    return (IPV6 if version == 6 else NOTHING), offset


@jit_helper
def _skip_snap(frame: Array, offset: int) -> NextLayer:
    return (
        read_be16(frame, offset + 6)
        if read_be32(frame, offset) == _SNAP and read_u8(frame, offset + 4) == 0
        else NOTHING
    ), offset + 8


@jit_helper
def _skip_ppp(frame: Array, offset: int) -> NextLayer:
    if read_u8(frame, offset) in (0x0F, 0x8F):  # serial links may carry Cisco's framing instead
        return LINK + 104, offset
    if read_be16(frame, offset) == 0xFF03:
        offset += 2
    size = 1 if read_u8(frame, offset) & 1 else 2
    protocol = read_u8(frame, offset) if size == 1 else read_be16(frame, offset)
    return (
        IPV4 if protocol == 0x21 else IPV6 if protocol == 0x57 else 0x8847 if protocol == 0x281 else NOTHING
    ), offset + size


@jit_helper
def _skip_mpls(frame: Array, offset: int) -> NextLayer:
    if not read_u8(frame, offset + 2) & 1:
        return 0x8847, offset + 4
    if read_u8(frame, offset + 4) >> 4 == 0:  # a pseudowire's control word
        return ETHERNET, offset + 8
    return RAW_IP, offset + 4


@jit_helper
def _skip_radiotap(frame: Array, offset: int) -> NextLayer:
    present, fields = read_u8(frame, offset + 4), offset + 8
    while read_u8(frame, fields - 1) & 0x80:
        fields += 4
    if present & 1:  # an aligned 64-bit timer comes before the flags
        fields = offset + (fields - offset + 7 & ~7) + 8
    padded = present & 2 != 0 and read_u8(frame, fields) & 0x20 != 0
    return _skip_wifi(frame, offset + read_le16(frame, offset + 2), padded, False)


@jit_helper
def _skip_wifi(frame: Array, offset: int, padded: bool, swapped: bool) -> NextLayer:
    frame_type, flags = read_u8(frame, offset + swapped), read_u8(frame, offset + 1 - swapped)
    if frame_type & 0x4C != 0x08:  # carries no data
        return NOTHING, offset
    size = 30 if flags & 3 == 3 else 24
    aggregated = False
    if frame_type & 0x80:  # quality of service
        aggregated = read_u8(frame, offset + size) & 0x80 != 0
        size += 6 if flags & 0x80 else 2
    offset += (size + 3 & ~3 if padded else size) + (14 if aggregated else 0)
    # a driver that decrypts may leave the flag, and the 8-byte IV
    if flags & 0x40 and read_be32(frame, offset) != _SNAP:
        return (LLC if read_be32(frame, offset + 8) == _SNAP else UNKNOWN), offset + 8
    return LLC, offset


@jit_helper
def _skip_l2tp(frame: Array, offset: int) -> NextLayer:
    flags = read_be16(frame, offset)
    if flags & 0xB4FF != 2:  # only version 2's data messages
        return NOTHING, offset
    offset += 6 + (2 if flags & 0x4000 else 0) + (4 if flags & 0x0800 else 0)
    return PPP_LAYER, offset + (2 + read_be16(frame, offset) if flags & 0x0200 else 0)


@jit_helper
def _skip_nflog(frame: Array, offset: int) -> NextLayer:
    offset += 4
    while offset + 4 <= len(frame):
        # attributes are in the writer's byte order, and their types are small
        big_endian = read_u8(frame, offset + 2) == 0
        size = read_be16(frame, offset) if big_endian else read_le16(frame, offset)
        if read_u8(frame, offset + 2) + read_u8(frame, offset + 3) == 9:
            return RAW_IP, offset + 4
        offset += max(size + 3 & ~3, 4)
    return NOTHING, offset


@jit_helper
def _skip_gre(frame: Array, offset: int) -> NextLayer:
    flags, protocol_type = read_be16(frame, offset), read_be16(frame, offset + 2)
    sequenced = flags & 0x1000 != 0
    offset += 4 + 4 * ((flags >> 15) + (flags >> 13 & 1) + sequenced + (flags >> 7 & 1))
    if protocol_type == ERSPAN_2 and not sequenced:  # type I has no header of its own
        return ETHERNET, offset
    return (UNKNOWN if flags & 0x4000 else protocol_type), offset


@jit_helper
def _skip_gtp(frame: Array, offset: int) -> NextLayer:
    flags = read_u8(frame, offset)
    if flags >> 4 != 3 or read_u8(frame, offset + 1) != 0xFF:  # only version 1's user data
        return NOTHING, offset
    offset += 12 if flags & 7 else 8
    while flags & 4 and read_u8(frame, offset - 1) and read_u8(frame, offset):
        offset += 4 * read_u8(frame, offset)
    return RAW_IP, offset


@jit_helper
def _skip_teredo(frame: Array, offset: int) -> NextLayer:
    if read_be16(frame, offset) == 1:  # authentication
        offset += 13 + read_u8(frame, offset + 2) + read_u8(frame, offset + 3)
    if read_be16(frame, offset) == 0:  # origin indication
        offset += 8
    bubble = read_u8(frame, offset + 6) == 59
    # Other traffic may happen to use the port. Teredo's has an address in its prefix, or a link-local one.
    tunnelled = (
        0x20010000 in (read_be32(frame, offset + 8), read_be32(frame, offset + 24))
        or read_be32(frame, offset + 8) == 0xFE800000
    )
    return (IPV6 if tunnelled and not bubble else NOTHING), offset
