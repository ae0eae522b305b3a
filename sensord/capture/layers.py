"""Layer identifiers. A layer is named by its EtherType where it has one, so most headers can simply return theirs."""

from sensord.capture.wire import read_be16
from sensord.jit import Array, jit_helper

NextLayer = tuple[int, int]  # the next layer and its offset

IPV4, IPV6, ARP_LAYER = 0x0800, 0x86DD, 0x0806
BRIDGED, PPP_LAYER, ERSPAN_2, ERSPAN_3, MPLS, NSH = 0x6558, 0x880B, 0x88BE, 0x22EB, 0x8847, 0x894F
LINK = 1 << 16  # plus a pcap link type
IP_PROTOCOL = 2 << 16  # plus a protocol number
LLC, GRE, VXLAN, GENEVE, GTP, TEREDO, L2TP, ETHER_IP = range(3 << 16, (3 << 16) + 8)
TZSP, CAPWAP, VXLAN_GPE, JUNIPER_MIRROR, WIFI_SWAPPED = range(4 << 16, (4 << 16) + 5)

ETHERNET, RAW_IP, WIFI, SLL, SLL2 = LINK + 1, LINK + 101, LINK + 105, LINK + 113, LINK + 276
VLAN_TAGS = (0x8100, 0x88A8, 0x9100, 0x9200)

# Terminal values; network.py has those of IP
NOTHING = 0  # the payload is not IP
UNSUPPORTED = -1  # a link type without a decoder
UNKNOWN = -5  # any other header without a decoder, which may contain IP


@jit_helper(forceinline=True)
def read_ether_type(frame: Array, offset: int) -> NextLayer:
    ether_type = read_be16(frame, offset)
    return (ether_type if ether_type > 1500 else LLC), offset + 2
