"""The features of CICFlowMeter's table, with the column names of each edition.

The detector uses almost none of them: they separate networks and tools better than attacks from benign traffic.
"""

from collections.abc import Iterator
from dataclasses import replace

from sensord.schema.feature import Feature

EDITIONS = ("corrected", "cicids2018", "cicids2017")
_STATISTIC_LABELS = {"Total": "Sum", "Mean": "Mean", "Std": "Sample deviation", "Max": "Maximum", "Min": "Minimum"}


def _declare_column(
    name: str, unit: str, label: str, *aliases: str, is_integer: bool = False, note: str = ""
) -> Feature:
    """Declare one feature. `aliases` are its column names in the order of EDITIONS; the last applies to the rest."""
    padded_aliases = aliases + aliases[-1:] * (len(EDITIONS) - len(aliases))
    return Feature(
        name, unit, label, note, column_aliases=padded_aliases, is_integer_column=is_integer, in_detector=False
    )


def _declare_directions(name: str, unit: str, label: str, *aliases: str, is_integer: bool = False) -> Iterator[Feature]:
    """Declare a forward and a backward feature from templates in which `{}` stands for the direction."""
    for prefix, direction in ("Fwd", "forward"), ("Bwd", "backward"):
        column_names = (alias.format(prefix) for alias in aliases)
        yield _declare_column(
            name.format(prefix.lower()), unit, label.format(direction), *column_names, is_integer=is_integer
        )


def _declare_statistics(
    name: str, unit: str, quantity: str, statistics: str, *aliases: str, is_incidental: bool = False
) -> Iterator[Feature]:
    """Declare a feature for each word of `statistics`, from alias templates in which `{}` stands for that word."""
    for statistic in statistics.split():
        column_names = [alias.format(statistic) for alias in aliases]
        if statistic == "Total":  # the 2018 edition abbreviates it
            column_names = [column_names[0], aliases[0].format("Tot"), column_names[0]]
        feature = _declare_column(
            f"{name}_{statistic.lower()}",
            unit,
            f"{_STATISTIC_LABELS[statistic]} of {quantity}",
            *column_names,
            is_integer=statistic not in ("Mean", "Std"),
        )
        yield replace(feature, is_incidental=is_incidental)


def _declare_tcp_flag(flag: str, misspelling: str = "") -> Feature:
    """Declare the count of packets with `flag`, which the 2017 and 2018 editions call `misspelling` if it is given."""
    old_aliases = [f"{misspelling} Flag Count"] if misspelling else [f"{flag} Flag Cnt", f"{flag} Flag Count"]
    return _declare_column(
        f"{flag.lower()}_packets",
        "packets",
        f"Packets with {flag}",
        f"{flag} Flag Count",
        *old_aliases,
        is_integer=True,
    )


def _declare_bulk(prefix: str, direction: str) -> Iterator[Feature]:
    for name, unit, label, *suffixes in (
        ("bytes", "bytes", "Payload per {} bulk", "Bytes/Bulk Avg", "Byts/b Avg", "Avg Bytes/Bulk"),
        ("packets", "packets", "Packets per {} bulk", "Packet/Bulk Avg", "Pkts/b Avg", "Avg Packets/Bulk"),
        ("rate", "bytes/s", "Rate within {} bulks", "Bulk Rate Avg", "Blk Rate Avg", "Avg Bulk Rate"),
    ):
        aliases = (f"{prefix} {suffix}" for suffix in suffixes)
        yield _declare_column(f"{prefix.lower()}_bulk_{name}", unit, label.format(direction), *aliases)


def _declare_subflow(prefix: str, direction: str) -> Iterator[Feature]:
    for quantity, abbreviation in ("Packets", "Pkts"), ("Bytes", "Byts"):
        unit = quantity.lower()
        aliases = (f"Subflow {prefix} {word}" for word in (quantity, abbreviation, quantity))
        label = f"{direction.title()} {unit} per gap of over 1 s"
        yield _declare_column(f"subflow_{prefix.lower()}_{unit}", unit, label, *aliases, note="0 without gaps")


# In the order of CICFlowMeter's columns. Lengths are of transport payload.
CIC = (
    _declare_column("dst_port", "", "Destination port", "Dst Port", "Dst Port", "Destination Port", is_integer=True),
    _declare_column("protocol", "", "IP protocol number", "Protocol", is_integer=True),
    _declare_column("duration", "µs", "First to last packet", "Flow Duration", is_integer=True),
    _declare_column(
        "fwd_packets",
        "packets",
        "Forward packets",
        "Total Fwd Packet",
        "Tot Fwd Pkts",
        "Total Fwd Packets",
        is_integer=True,
    ),
    _declare_column(
        "bwd_packets",
        "packets",
        "Backward packets",
        "Total Bwd packets",
        "Tot Bwd Pkts",
        "Total Backward Packets",
        is_integer=True,
    ),
    *_declare_directions(
        "{}_bytes",
        "bytes",
        "Payload sent {}",
        "Total Length of {} Packet",
        "TotLen {} Pkts",
        "Total Length of {} Packets",
        is_integer=True,
    ),
    *_declare_statistics(
        "fwd_length",
        "bytes",
        "forward lengths",
        "Max Min Mean Std",
        "Fwd Packet Length {}",
        "Fwd Pkt Len {}",
        "Fwd Packet Length {}",
    ),
    *_declare_statistics(
        "bwd_length",
        "bytes",
        "backward lengths",
        "Max Min Mean Std",
        "Bwd Packet Length {}",
        "Bwd Pkt Len {}",
        "Bwd Packet Length {}",
    ),
    _declare_column(
        "byte_rate",
        "bytes/s",
        "Payload over duration",
        "Flow Bytes/s",
        "Flow Byts/s",
        "Flow Bytes/s",
        note="-1 without one",
    ),
    _declare_column(
        "packet_rate",
        "packets/s",
        "Packets over duration",
        "Flow Packets/s",
        "Flow Pkts/s",
        "Flow Packets/s",
        note="-1 without one",
    ),
    *_declare_statistics("gap", "µs", "gaps between packets", "Mean Std Max Min", "Flow IAT {}"),
    *_declare_statistics(
        "fwd_gap", "µs", "gaps between forward packets", "Total Mean Std Max Min", "Fwd IAT {}", is_incidental=True
    ),
    *_declare_statistics(
        "bwd_gap", "µs", "gaps between backward packets", "Total Mean Std Max Min", "Bwd IAT {}", is_incidental=True
    ),
    *_declare_directions("{}_psh", "packets", "Packets sent {} with PSH", "{} PSH Flags", is_integer=True),
    *_declare_directions("{}_urg", "packets", "Packets sent {} with URG", "{} URG Flags", is_integer=True),
    *_declare_directions("{}_rst", "packets", "Packets sent {} with RST", "{} RST Flags", "", is_integer=True),
    *_declare_directions(
        "{}_header_bytes",
        "bytes",
        "Transport headers sent {}",
        "{} Header Length",
        "{} Header Len",
        "{} Header Length",
        is_integer=True,
    ),
    *_declare_directions(
        "{}_packet_rate",
        "packets/s",
        "Packets sent {}, over the whole duration",
        "{} Packets/s",
        "{} Pkts/s",
        "{} Packets/s",
    ),
    *_declare_statistics("length", "bytes", "lengths", "Min Max", "Packet Length {}", "Pkt Len {}", "{} Packet Length"),
    *_declare_statistics(
        "length", "bytes", "lengths", "Mean Std", "Packet Length {}", "Pkt Len {}", "Packet Length {}"
    ),
    _declare_column(
        "length_variance",
        "bytes²",
        "Sample variance of lengths",
        "Packet Length Variance",
        "Pkt Len Var",
        "Packet Length Variance",
    ),
    _declare_tcp_flag("FIN"),
    replace(_declare_tcp_flag("SYN"), in_detector=True, is_evidence=False),
    replace(_declare_tcp_flag("RST"), in_detector=True),
    *map(_declare_tcp_flag, ("PSH", "ACK", "URG")),
    _declare_tcp_flag("CWR", "CWE"),
    _declare_tcp_flag("ECE"),
    _declare_column("down_up_ratio", "", "Backward packets per forward packet", "Down/Up Ratio"),
    _declare_column(
        "packet_size_mean", "bytes", "Mean of lengths", "Average Packet Size", "Pkt Size Avg", "Average Packet Size"
    ),
    *_declare_directions(
        "{}_segment_mean",
        "bytes",
        "Mean of {} lengths",
        "{} Segment Size Avg",
        "{} Seg Size Avg",
        "Avg {} Segment Size",
    ),
    *_declare_bulk("Fwd", "forward"),
    *_declare_bulk("Bwd", "backward"),
    *_declare_subflow("Fwd", "forward"),
    *_declare_subflow("Bwd", "backward"),
    _declare_column(
        "fwd_first_window",
        "bytes",
        "First forward TCP window, unscaled",
        "FWD Init Win Bytes",
        "Init Fwd Win Byts",
        "Init_Win_bytes_forward",
        is_integer=True,
    ),
    _declare_column(
        "bwd_first_window",
        "bytes",
        "First backward TCP window above 0, unscaled",
        "Bwd Init Win Bytes",
        "Init Bwd Win Byts",
        "Init_Win_bytes_backward",
        is_integer=True,
    ),
    _declare_column(
        "fwd_data_packets",
        "packets",
        "Forward packets with payload",
        "Fwd Act Data Pkts",
        "Fwd Act Data Pkts",
        "act_data_pkt_fwd",
        is_integer=True,
    ),
    _declare_column(
        "bwd_data_packets", "packets", "Backward packets with payload", "Bwd Act Data Pkts", "", is_integer=True
    ),
    _declare_column(
        "fwd_header_min",
        "bytes",
        "Smallest forward transport header",
        "Fwd Seg Size Min",
        "Fwd Seg Size Min",
        "min_seg_size_forward",
        is_integer=True,
    ),
    _declare_column(
        "bwd_header_min", "bytes", "Smallest backward transport header", "Bwd Seg Size Min", "", is_integer=True
    ),
    *_declare_statistics("active", "µs", "spans that end in a gap of over 5 s", "Mean Std Max Min", "Active {}"),
    *_declare_statistics("idle", "µs", "gaps of over 5 s", "Mean Std Max Min", "Idle {}"),
    _declare_column("icmp_code", "", "ICMP code", "ICMP Code", "", is_integer=True, note="-1 for other protocols"),
    _declare_column("icmp_type", "", "ICMP type", "ICMP Type", "", is_integer=True, note="-1 for other protocols"),
    *_declare_directions(
        "{}_retransmissions", "packets", "Repeated segments sent {}", "{} TCP Retrans. Count", "", is_integer=True
    ),
    _declare_column("retransmissions", "packets", "Repeated segments", "Total TCP Retrans. Count", "", is_integer=True),
    _declare_column(
        "total_duration",
        "µs",
        "Duration with the rows that this one continues",
        "Total Connection Flow Time",
        "",
        is_integer=True,
        note="0 unless TCP or UDP",
    ),
)
