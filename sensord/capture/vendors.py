"""Vendors' capture headers, tags and mirror encapsulations. Each function returns (the next layer, its offset)."""

from sensord.capture.layers import (
    CAPWAP,
    ETHERNET,
    IPV4,
    IPV6,
    JUNIPER_MIRROR,
    LINK,
    MPLS,
    NOTHING,
    NSH,
    PPP_LAYER,
    RAW_IP,
    TZSP,
    UNKNOWN,
    VXLAN_GPE,
    WIFI,
    WIFI_SWAPPED,
    NextLayer,
    read_ether_type,
)
from sensord.capture.wire import read_be16, read_be32, read_integer, read_u8
from sensord.jit import Array, jit_helper

_PRISM, _RADIOTAP, _AVS = LINK + 119, LINK + 127, LINK + 163
_JUNIPER_MAGIC, _AVS_MAGIC = 0x4D4743, 0x8021100


@jit_helper
def skip_vendor_header(layer: int, frame: Array, offset: int) -> NextLayer:
    """Return the next layer and its offset; `UNKNOWN` for a `layer` that has no decoder."""
    if layer < LINK:
        return _skip_tag(layer, frame, offset)
    if layer == TZSP:
        return _skip_tzsp(frame, offset)
    if layer == CAPWAP:
        return _skip_capwap(frame, offset)
    if layer == VXLAN_GPE:
        return (_map_next_protocol(read_u8(frame, offset + 3)) if read_u8(frame, offset) & 4 else ETHERNET), offset + 8
    if layer == JUNIPER_MIRROR:  # a mirror identifier and a session identifier
        return RAW_IP, offset + 8
    return _skip_capture_header(layer - LINK, frame, offset)


@jit_helper
def _skip_tag(ether_type: int, frame: Array, offset: int) -> NextLayer:
    if ether_type in (0x8926, 0x892F, 0xF1C1):  # Cisco VN-Tag, HSR, 802.1CB
        return read_ether_type(frame, offset + 4)
    if ether_type in (0x8988, 0x893F, 0xDADA):  # Cisco time tag, 802.1BR, Marvell EDSA
        return read_ether_type(frame, offset + 6)
    if ether_type == 0x8909:  # Cisco MetaData (TrustSec)
        return read_ether_type(frame, offset + 2 + 4 * read_u8(frame, offset + 1))
    if ether_type == 0xD28B and read_be16(frame, offset) == 1:  # Arista timestamp of 64 or 48 bits
        return read_ether_type(frame, offset + (12 if read_u8(frame, offset + 3) >> 4 == 1 else 10))
    if ether_type == 0x88E5 and not read_u8(frame, offset) & 0x0C:  # MACsec without encryption
        return read_ether_type(frame, offset + (14 if read_u8(frame, offset) & 0x20 else 6))
    if ether_type == 0x8903:  # Cisco FabricPath
        return ETHERNET, offset + 2
    if ether_type == 0x88E7:  # 802.1ah
        return ETHERNET, offset + 4
    if ether_type == 0x22F3:  # TRILL
        return ETHERNET, offset + 6 + 4 * (read_be16(frame, offset) >> 6 & 31)
    if ether_type == NSH:
        return _map_next_protocol(read_u8(frame, offset + 3)), offset + 4 * (read_u8(frame, offset + 1) & 63)
    if ether_type == 0x883E:  # WCCP in GRE; version 2 adds a redirect header
        return RAW_IP, offset + (0 if read_u8(frame, offset) >> 4 == 4 else 4)
    if 0x8200 <= ether_type <= 0x8370 and ether_type & 15 == 0:  # Aruba's 802.11 in GRE
        return WIFI, offset
    return UNKNOWN, offset


@jit_helper
def _skip_capture_header(link_type: int, frame: Array, offset: int) -> NextLayer:
    if link_type == 258 or (link_type == 149 and read_be32(frame, offset + 4) == 1 << 24):  # PKTAP; macOS writes 149
        inner_link_type = read_integer(frame, offset + 8, 4, False) & 0xFFFF
        return LINK + inner_link_type, offset + read_integer(frame, offset, 4, False)
    if read_be32(frame, offset) >> 8 == _JUNIPER_MAGIC:
        return _skip_juniper(link_type, frame, offset)
    if LINK + link_type in (_PRISM, _AVS):  # drivers also write AVS headers under Prism's link type
        return WIFI, offset + read_integer(frame, offset + 4, 4, read_be32(frame, offset) >> 4 == _AVS_MAGIC)
    if link_type == 117:  # pflog
        return RAW_IP, offset + (read_u8(frame, offset) + 3 & ~3)
    if link_type == 109:  # OpenBSD enc
        return RAW_IP, offset + 12
    if link_type == 226:  # Solaris ipnet
        return RAW_IP, offset + 24
    if link_type in (240, 282):  # netANALYZER, prepended Broadcom switch tag
        return ETHERNET, offset + 4
    if link_type in (281, 284):  # Broadcom and Marvell switch tags
        return read_ether_type(frame, offset + 16)
    if link_type == 285:  # Marvell EDSA
        return ETHERNET, offset
    return UNKNOWN, offset


@jit_helper
def _skip_juniper(link_type: int, frame: Array, offset: int) -> NextLayer:
    flags = read_u8(frame, offset + 3)
    offset += 6 + read_be16(frame, offset + 4) if flags & 0x80 else 4
    if flags & 2:  # a 4-byte protocol number replaces the link-layer header
        return RAW_IP, offset + 4
    if link_type in (167, 178):
        return ETHERNET, offset
    return (PPP_LAYER if link_type in (179, 181) else UNKNOWN), offset


@jit_helper
def _map_next_protocol(number: int) -> int:
    """Return the layer for a Next Protocol number of NSH or VXLAN-GPE."""
    return (IPV4, IPV6, ETHERNET, NSH, MPLS)[number - 1] if 1 <= number <= 5 else UNKNOWN


@jit_helper
def _skip_tzsp(frame: Array, offset: int) -> NextLayer:
    """The port is an ephemeral one, so a payload without TZSP's version and type is ordinary UDP."""
    encapsulation = read_be16(frame, offset + 2)
    if read_be16(frame, offset) not in (0x0100, 0x0101) or encapsulation > 255:
        return NOTHING, offset
    offset += 4
    while offset < len(frame) and read_u8(frame, offset) != 1:  # tag 0 is padding, and tag 1 is the last
        offset += 2 + read_u8(frame, offset + 1) if read_u8(frame, offset) else 1
    for number, layer in (1, ETHERNET), (18, WIFI), (119, _PRISM), (126, _RADIOTAP), (127, _AVS):
        if encapsulation == number:
            return layer, offset + 1
    return UNKNOWN, offset


@jit_helper
def _skip_capwap(frame: Array, offset: int) -> NextLayer:
    preamble, header_length, flags = (
        read_u8(frame, offset),
        4 * (read_u8(frame, offset + 1) >> 3),
        read_be16(frame, offset + 2),
    )
    if preamble == 1:  # DTLS
        return UNKNOWN, offset
    if preamble or header_length < 8 or flags & 0x08:  # not CAPWAP, or a keep-alive
        return NOTHING, offset
    if flags & 0x80 and read_be16(frame, offset + 6) >> 3:  # a fragment after the first
        return UNKNOWN, offset
    offset += header_length
    if not flags & 0x100:
        return ETHERNET, offset
    # Cisco's frame control byte order
    swapped = read_u8(frame, offset) & 15 != 8 and read_u8(frame, offset + 1) & 15 == 8
    return (WIFI_SWAPPED if swapped else WIFI), offset
