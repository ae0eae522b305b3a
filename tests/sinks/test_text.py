"""Compare the compiled formatters with Python's."""

from datetime import UTC, datetime, timedelta
from ipaddress import IPv6Address

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord import FlowReader
from sensord.capture.addresses import to_halves
from sensord.capture.records import ADDRESS as HALVES
from sensord.formats.layout import ADDRESS, INTEGER, NUMBER, SECONDS, TIME, Field, Layout
from tests.conftest import ROOT
from tests.packets import export_flows

RECORD = np.dtype([("address", HALVES), ("value", "i8")])


def render_field(field, address=(0, 0), value=0, number=0.0):
    text, _ = Layout(RECORD, [field], end="").render_records(np.array([(address, value)], RECORD), np.array([[number]]))
    return text.tobytes().decode()


@given(st.lists(st.sampled_from([0, 0, 1, 0xAB, 0xFFF, 0xFFFF]), min_size=8, max_size=8))
def test_address_format_matches_ipaddress(groups):
    address = IPv6Address(":".join(f"{group:x}" for group in groups))
    assert render_field(Field(ADDRESS, "address"), to_halves(str(address))) == str(address.ipv4_mapped or address)


@given(st.integers(0, 2**63 - 1))
def test_integer_and_seconds_formats_match_python(value):
    assert render_field(Field(INTEGER, "value"), value=value) == str(value)
    assert render_field(Field(SECONDS, "value"), value=value) == f"{value // 10**6}.{value % 10**6:06}"


def test_integers_at_each_power_of_ten():
    for value in (10**exponent + offset for exponent in range(19) for offset in (-1, 0, 1)):
        assert render_field(Field(INTEGER, "value"), value=value) == str(value)
        assert render_field(Field(NUMBER, 0), number=-float(value)) == str(-int(float(value)))


@given(st.floats(1e-6, 1e17))
def test_float_round_trips_within_tolerance(number):
    assert float(render_field(Field(NUMBER, 0), number=number)) == pytest.approx(number, rel=1e-12, abs=0)


@given(st.integers(0, 2**34 * 10**6))
def test_time_format_matches_strftime(value):
    time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=value)
    assert render_field(Field(TIME, "value", choices=["Y-m-d H:M:S.f"]), value=value) == f"{time:%Y-%m-%d %H:%M:%S.%f}"


def test_parquet_rows_equal_csv_rows(tmp_path):
    FlowReader(ROOT / "pcaps/demo.pcap").write(tmp_path / "flows.parquet")
    typed = pyarrow.parquet.read_table(tmp_path / "flows.parquet").to_pylist()
    header, *lines = (line.split(",") for line in export_flows(ROOT / "pcaps/demo.pcap", "csv")[0].splitlines())
    assert header == list(typed[0])
    for row, line in zip(typed, lines, strict=True):
        row["Timestamp"] = f"{row['Timestamp']:%Y-%m-%d %H:%M:%S.%f}"
        assert [type(value)(text) for value, text in zip(row.values(), line, strict=True)] == pytest.approx(
            [*row.values()]
        )
