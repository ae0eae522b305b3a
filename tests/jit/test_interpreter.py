"""Kernels give the same results as plain Python (`NUMBA_DISABLE_JIT=1`) as compiled."""

import json
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord import jit
from sensord.jit.cache_directory import get_cache_root
from sensord.jit.interpreter import interpret_function
from tests.packets import ACK, RST, SYN, Packet, build_conversation, save_capture

RECORD = np.dtype([("small", "u1"), ("signed", "i4"), ("unsigned", "u8"), ("single", "f4"), ("flag", "?")])


def compute_expressions(records, left, right, integers, floats):
    record = records[0]
    record.small, record.signed, record.unsigned, record.single, record.flag = left, left, left, right, right & 2
    integers[0] = left * right + (left << (right & 63))
    integers[1] = record.small * 300 + record.signed * record.signed
    integers[2] = record.unsigned * np.uint64(right) >> np.uint64(7)
    integers[3] = (left > 0) + (right > 0) + record.flag
    integers[4] = left // (right & 3) + left % (right & 3)
    integers[5] = np.int32(left ^ right) + np.uint32(right) + ~left + abs(right)
    floats[0] = record.single * np.float32(0.1)
    floats[1] = record.single * 0.1
    floats[2] = record.signed / (right & 1)
    floats[3] = math.sqrt(record.signed) + max(record.single, 1) / 3
    return record.small + 1, record.flag


compiled = jit.kernel(compute_expressions)
int64s = st.integers(-(2**63), 2**63 - 1)


@given(int64s, int64s)
def test_interpreted_arithmetic_equals_compiled(left, right):
    results = []
    for function in compiled, interpret_function(compute_expressions, is_kernel=True):
        records, integers, floats = np.zeros(1, RECORD), np.zeros(6, np.int64), np.zeros(4)
        results.append([function(records, left, right, integers, floats), records.tolist(), integers, floats])
    np.testing.assert_equal(*results)


def test_interpreted_kernel_checks_bounds():
    with pytest.raises(IndexError):
        interpret_function(compute_expressions, is_kernel=True)(np.zeros(1, RECORD), 1, 1, np.zeros(1), np.zeros(1))


def test_analyze_reports_same_incidents_uncompiled(sensord, tmp_path):
    probes = [Packet(port / 100, "10.0.0.7", dport=port, flags=SYN) for port in range(1, 100)]
    resets = [probe.build_reply(probe.time + 0.001, flags=RST | ACK, ack=1) for probe in probes]
    packets = sorted([*probes, *resets, *build_conversation(0.5)], key=lambda packet: packet.time)
    capture = save_capture(tmp_path / "scan.pcap", packets)

    def read_incidents(name, **variables):
        sensord("analyze", capture, "--out", tmp_path / name, env=os.environ | variables)
        return [json.loads(line) for line in (tmp_path / name / "incidents.jsonl").read_text().splitlines()]

    expected = read_incidents("compiled")
    assert expected
    (tmp_path / "cache").mkdir(0o700)
    for path in get_cache_root().glob("sensord.channels.popularity-*.bin"):  # plain Python needs minutes to build it
        (tmp_path / "cache" / path.name).symlink_to(path)
    assert read_incidents("interpreted", NUMBA_DISABLE_JIT="1", SENSORD_CACHE=str(tmp_path / "cache")) == expected
    assert not list(tmp_path.glob("cache/*/*.nbc"))
