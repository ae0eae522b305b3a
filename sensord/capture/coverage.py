"""Report the part of an input that could not be analysed."""

from sensord.capture.stats import CaptureStats
from sensord.errors import SensordError

MIN_SNAP_LENGTH = 333  # holds a DNS query for the longest name, over IPv6 and Ethernet


def check_coverage(stats: CaptureStats) -> None:
    """Add end-of-input warnings to `stats`, or raise if no packet had a supported link type."""
    unsupported = {reason: count for reason, count in stats.skipped.items() if reason.startswith("link type")}
    if unsupported:
        problem = f"cannot read {', '.join(unsupported)}"
        if sum(unsupported.values()) == stats.packets:
            raise SensordError(f"{problem}; capture on an interface with a supported link type, such as Ethernet")
        stats.add_warning(f"{problem}: {sum(unsupported.values())} packets were skipped")
    if stats.skipped["not_ip"] > stats.packets / 2:
        stats.add_warning(
            f"{stats.skipped['not_ip']:,} of {stats.packets:,} packets have no readable IP header and were not "
            "analysed; they may be encrypted, or have an unknown tag or a wrong link type"
        )
    if stats.skipped["filtered"] and stats.skipped.total() - stats.skipped["arp"] == stats.packets:
        stats.add_warning(f"the filter matched none of the {stats.packets:,} packets")
    warn_of_unread_payloads(stats)


def warn_of_unread_payloads(stats: CaptureStats) -> bool:
    """Return whether a warning was added. Truncation at `MIN_SNAP_LENGTH` or more is only counted."""
    is_too_short = stats.truncated_packets > 0 and stats.snap_length < MIN_SNAP_LENGTH
    if stats.undecoded_tunnel_packets:
        stats.add_warning(
            f"{stats.undecoded_tunnel_packets:,} of {stats.packets:,} packets have a tunnel payload that could not be "
            "decoded; they are counted in the tunnel's own flow, and the traffic inside was not analysed"
        )
    if is_too_short:
        stats.add_warning(
            f"{stats.truncated_packets:,} of {stats.packets:,} packets are truncated to {stats.snap_length} bytes or "
            f"less, so {stats.truncated_bytes:,} payload bytes were not analysed: DNS tunnels, attacks in HTTP or TLS, "
            "signatures and unknown protocols may be missed; capture whole packets (snap length 0)"
        )
    return is_too_short or stats.undecoded_tunnel_packets > 0
