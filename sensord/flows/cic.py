"""The CICFlowMeter features of a CIC flow."""

import math

import numpy as np

from sensord.capture.records import ICMP, ICMP6, SECOND, TCP, UDP
from sensord.flows.records import Flows
from sensord.jit import Array, Record, jit_helper, kernel, prefetch_element
from sensord.schema.cic_features import CIC
from sensord.schema.feature import make_row_dtype

ROW = make_row_dtype(CIC, "f8")
_BASIC_FEATURES = {"dst_port", "protocol", "icmp_type", "icmp_code", "syn_packets", "rst_packets"}
STATISTICAL_FEATURES = {feature.name for feature in CIC} - _BASIC_FEATURES  # those that need CIC_STATISTICS


def compute_cic_features(flows: Flows) -> np.ndarray:
    """Return a float64 matrix [record_count, len(CIC)]. `flows` must have `cic_statistics`."""
    rows = np.empty(len(flows.records), ROW)
    _fill_rows(flows.records, flows.cic_statistics, rows)
    return rows.view(np.float64).reshape(len(rows), len(CIC))


@jit_helper(forceinline=True)
def _divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


@jit_helper
def _compute_variance(count: int, total: int, squares: int) -> float:
    """Return the sample variance, computed in integers around the truncated mean to avoid cancellation."""
    if count < 2:
        return 0.0
    integer_mean = int(total / count)
    remainder = total - integer_mean * count
    return max(squares - integer_mean * (total + remainder) - remainder * remainder / count, 0.0) / (count - 1)


@jit_helper
def _compute_statistics(summary: Record) -> tuple[float, float, int, int]:
    """Return the mean, standard deviation, maximum and minimum of `summary`."""
    if summary.count < 2:
        return float(summary.sum), 0.0, summary.max, summary.min
    deviation = math.sqrt(_compute_variance(np.int64(summary.count), summary.sum, summary.squares))
    return summary.sum / summary.count, deviation, summary.max, summary.min


@jit_helper
def _compute_bulk_features(side: Record) -> tuple[float, float, float]:
    rate = _divide_or_zero(side.bulk_bytes, side.bulk_time / SECOND)
    return _divide_or_zero(side.bulk_bytes, side.bulks), _divide_or_zero(side.bulk_packets, side.bulks), rate


@kernel
def _fill_rows(flows: Array, statistics: Array, rows: Array) -> None:
    """Fill `rows` (ROW [n]) from `flows` (FLOW [n]) and `statistics` (CIC_STATISTICS [n])."""
    for index in range(len(flows)):
        prefetch_element(flows, index + 4)
        prefetch_element(statistics, index + 4)
        fill_basic_features(flows[index], rows[index])
        fill_statistical_features(flows[index], statistics[index], rows[index])


@jit_helper(forceinline=True)
def fill_basic_features(flow: Record, row: Record) -> None:
    """Fill the _BASIC_FEATURES of `row` (ROW) from `flow` (FLOW)."""
    state, icmp = flow.cic_flow, flow.protocol in (ICMP, ICMP6)
    row.dst_port, row.protocol = 0 if icmp else np.int64(flow.ports[1 - state.forward]), flow.protocol
    row.icmp_type = np.int64(flow.ports[state.forward]) if icmp else -1
    row.icmp_code = np.int64(flow.icmp_code) if icmp else -1
    row.syn_packets, row.rst_packets = state.syn, state.rst


@jit_helper
def fill_statistical_features(flow: Record, statistics: Record, row: Record) -> None:
    """Fill the STATISTICAL_FEATURES of `row` (ROW) from `flow` (FLOW) and its `statistics` (CIC_STATISTICS)."""
    fwd, bwd = statistics.sides[flow.cic_flow.forward], statistics.sides[1 - flow.cic_flow.forward]
    _fill_sizes(row, fwd, bwd, statistics.subflows)
    _fill_times(row, flow, statistics, fwd, bwd)
    _fill_tcp(row, statistics, fwd, bwd)


@jit_helper(forceinline=True)
def _fill_sizes(row: Record, fwd: Record, bwd: Record, subflows: int) -> None:
    fwd_lengths, bwd_lengths = fwd.lengths, bwd.lengths
    packets, size = fwd_lengths.count + bwd_lengths.count, fwd_lengths.sum + bwd_lengths.sum
    row.fwd_packets, row.bwd_packets, row.fwd_bytes, row.bwd_bytes = (
        fwd_lengths.count,
        bwd_lengths.count,
        fwd_lengths.sum,
        bwd_lengths.sum,
    )
    row.fwd_length_mean, row.fwd_length_std, row.fwd_length_max, row.fwd_length_min = _compute_statistics(fwd_lengths)
    row.bwd_length_mean, row.bwd_length_std, row.bwd_length_max, row.bwd_length_min = _compute_statistics(bwd_lengths)
    row.fwd_segment_mean, row.bwd_segment_mean = row.fwd_length_mean, row.bwd_length_mean
    row.length_min = (
        min(fwd_lengths.min, bwd_lengths.min)
        if fwd_lengths.count and bwd_lengths.count
        else max(fwd_lengths.min, bwd_lengths.min)
    )
    row.length_max = max(fwd_lengths.max, bwd_lengths.max)
    row.length_mean = row.packet_size_mean = size / packets
    row.length_variance = _compute_variance(packets, size, fwd_lengths.squares + bwd_lengths.squares)
    row.length_std = math.sqrt(row.length_variance)
    row.down_up_ratio = _divide_or_zero(bwd_lengths.count, fwd_lengths.count)
    row.fwd_data_packets, row.bwd_data_packets = fwd.data_packets, bwd.data_packets
    row.fwd_bulk_bytes, row.fwd_bulk_packets, row.fwd_bulk_rate = _compute_bulk_features(fwd)
    row.bwd_bulk_bytes, row.bwd_bulk_packets, row.bwd_bulk_rate = _compute_bulk_features(bwd)
    row.subflow_fwd_packets, row.subflow_fwd_bytes = (
        _divide_or_zero(fwd_lengths.count, subflows),
        _divide_or_zero(fwd_lengths.sum, subflows),
    )
    row.subflow_bwd_packets, row.subflow_bwd_bytes = (
        _divide_or_zero(bwd_lengths.count, subflows),
        _divide_or_zero(bwd_lengths.sum, subflows),
    )


@jit_helper(forceinline=True)
def _fill_times(row: Record, flow: Record, statistics: Record, fwd: Record, bwd: Record) -> None:
    seconds = statistics.last / SECOND
    row.duration = statistics.last
    row.total_duration = flow.cic_flow.start + statistics.last - statistics.origin if flow.protocol in (TCP, UDP) else 0
    row.byte_rate = (row.fwd_bytes + row.bwd_bytes) / seconds if seconds else -1.0
    row.packet_rate = (row.fwd_packets + row.bwd_packets) / seconds if seconds else -1.0
    row.fwd_packet_rate, row.bwd_packet_rate = (
        _divide_or_zero(row.fwd_packets, seconds),
        _divide_or_zero(row.bwd_packets, seconds),
    )
    row.gap_mean, row.gap_std, row.gap_max, row.gap_min = _compute_statistics(statistics.gaps)
    row.fwd_gap_mean, row.fwd_gap_std, row.fwd_gap_max, row.fwd_gap_min = _compute_statistics(fwd.gaps)
    row.bwd_gap_mean, row.bwd_gap_std, row.bwd_gap_max, row.bwd_gap_min = _compute_statistics(bwd.gaps)
    row.fwd_gap_total, row.bwd_gap_total = fwd.gaps.sum, bwd.gaps.sum
    row.active_mean, row.active_std, row.active_max, row.active_min = _compute_statistics(statistics.active)
    row.idle_mean, row.idle_std, row.idle_max, row.idle_min = _compute_statistics(statistics.idle)


@jit_helper(forceinline=True)
def _fill_tcp(row: Record, statistics: Record, fwd: Record, bwd: Record) -> None:
    row.psh_packets, row.urg_packets = fwd.psh + bwd.psh, fwd.urg + bwd.urg
    row.fin_packets, row.ack_packets = statistics.fin, statistics.ack
    row.cwr_packets, row.ece_packets = statistics.cwr, statistics.ece
    row.fwd_psh, row.fwd_urg, row.fwd_rst = fwd.psh, fwd.urg, fwd.rst
    row.bwd_psh, row.bwd_urg, row.bwd_rst = bwd.psh, bwd.urg, bwd.rst
    row.fwd_header_bytes, row.bwd_header_bytes = fwd.header_bytes, bwd.header_bytes
    row.fwd_header_min, row.bwd_header_min = fwd.min_header, bwd.min_header
    row.fwd_first_window, row.bwd_first_window = fwd.window, bwd.window
    row.fwd_retransmissions, row.bwd_retransmissions = fwd.retransmissions, bwd.retransmissions
    row.retransmissions = fwd.retransmissions + bwd.retransmissions
