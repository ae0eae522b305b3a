"""A plain Python reference implementation of CICFlowMeter's rules, over lists of packets."""

from itertools import groupby, pairwise
from statistics import fmean, stdev, variance

from tests.packets import ACK, CWR, ECE, FIN, PSH, RST, SYN, URG

SECOND = 10**6


def is_closed(packets):
    finished = set()
    for packet in packets[1:]:
        if packet.flags & RST or (len(finished) == 2 and packet.flags & ACK):
            return True
        if packet.flags & FIN:
            finished.add(packet.src)
    return False


def split_cic_flows(packets):
    """Return one list of packets for each CIC flow."""
    current, done = {}, []
    for packet in packets:
        key = frozenset([(packet.src, packet.sport), (packet.dst, packet.dport)]), packet.protocol
        row = current.setdefault(key, [])
        reopened = packet.flags & (SYN | ACK) == SYN and is_closed(row)
        if row and (packet.micros - row[0].micros > 120 * SECOND or reopened):
            done.append(row)
            current[key] = row = []
        row.append(packet)
    return done + list(current.values())


def compute_statistics(name, values):
    return {
        name.format("Mean"): fmean(values or [0]),
        name.format("Std"): stdev(values) if len(values) > 1 else 0,
        name.format("Max"): max(values, default=0),
        name.format("Min"): min(values, default=0),
    }


def compute_gaps(packets):
    return [later.micros - earlier.micros for earlier, later in pairwise(packets)]


def find_bulks(packets, sender):
    runs = []
    for src, turn in groupby((packet for packet in packets if packet.payload), lambda packet: packet.src):
        for number, packet in enumerate(turn if src == sender else ()):
            if number == 0 or packet.micros - runs[-1][-1].micros > SECOND:
                runs.append([])
            runs[-1].append(packet)
    return [run for run in runs if len(run) >= 4]


def divide_or_zero(numerator, denominator):
    return numerator / denominator if denominator else 0


def compute_features(packets, forward):
    """Return the columns of a row whose forward packets come from the address `forward`."""
    lengths, duration = [len(packet.payload) for packet in packets], sum(compute_gaps(packets))
    spans, span = [], 0
    for gap in compute_gaps(packets):
        spans, span = ([*spans, span], 0) if gap > 5 * SECOND else (spans, span + gap)
    row = {
        "Flow Duration": duration,
        "Flow Bytes/s": sum(lengths) * SECOND / duration if duration else -1,
        "Flow Packets/s": len(packets) * SECOND / duration if duration else -1,
        "Packet Length Variance": variance(lengths) if len(lengths) > 1 else 0,
        "Average Packet Size": fmean(lengths),
        **compute_statistics("Packet Length {}", lengths),
        **compute_statistics("Flow IAT {}", compute_gaps(packets)),
        **compute_statistics("Idle {}", [gap for gap in compute_gaps(packets) if gap > 5 * SECOND]),
        **compute_statistics("Active {}", [span for span in spans if span]),
    }
    flags = {"FIN": FIN, "SYN": SYN, "RST": RST, "PSH": PSH, "ACK": ACK, "URG": URG, "CWR": CWR, "ECE": ECE}
    row |= {f"{name} Flag Count": sum(bool(packet.flags & bit) for packet in packets) for name, bit in flags.items()}
    subflows = sum(gap > SECOND for gap in compute_gaps(packets))
    for side, sender in ("Fwd", forward), ("Bwd", ({packets[0].src, packets[0].dst} - {forward}).pop()):
        sent_packets = [packet for packet in packets if packet.src == sender]
        sizes, runs = [len(packet.payload) for packet in sent_packets], find_bulks(packets, sender)
        bulk_bytes = sum(len(packet.payload) for run in runs for packet in run)
        windows = [
            packet.window for packet in sent_packets if packet.protocol == 6 and (side == "Fwd" or packet.window)
        ]
        row |= {
            "Total Fwd Packet" if side == "Fwd" else "Total Bwd packets": len(sent_packets),
            "FWD Init Win Bytes" if side == "Fwd" else "Bwd Init Win Bytes": windows[0] if windows else 0,
            f"Total Length of {side} Packet": sum(sizes),
            f"{side} IAT Total": sum(compute_gaps(sent_packets)),
            f"{side} Header Length": sum(20 if packet.protocol == 6 else 8 for packet in sent_packets),
            f"{side} Packets/s": divide_or_zero(len(sent_packets) * SECOND, duration),
            f"{side} Act Data Pkts": sum(map(bool, sizes)),
            f"{side} Bytes/Bulk Avg": divide_or_zero(bulk_bytes, len(runs)),
            f"{side} Packet/Bulk Avg": divide_or_zero(sum(map(len, runs)), len(runs)),
            f"{side} Bulk Rate Avg": divide_or_zero(bulk_bytes * SECOND, sum(sum(compute_gaps(run)) for run in runs)),
            f"Subflow {side} Packets": divide_or_zero(len(sent_packets), subflows),
            f"Subflow {side} Bytes": divide_or_zero(sum(sizes), subflows),
            **{
                f"{side} {name} Flags": sum(bool(p.flags & flags[name]) for p in sent_packets)
                for name in ("PSH", "URG", "RST")
            },
            **compute_statistics(side + " Packet Length {}", sizes),
            **compute_statistics(side + " IAT {}", compute_gaps(sent_packets)),
        }
    return row
