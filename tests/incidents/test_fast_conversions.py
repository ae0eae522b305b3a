"""The fast conversions behind an incident agree with NumPy and `ipaddress`."""

from ipaddress import ip_address

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord.capture.address_text import format_address, normalize_address, parse_halves
from sensord.capture.addresses import to_address, to_halves
from sensord.detect.encoder import scale_features
from sensord.incidents.feature_evidence import compute_statistics


@settings(max_examples=200)
@given(
    st.ip_addresses()
    | st.lists(st.sampled_from(["0", "1", "ffff"]), min_size=8, max_size=8).map(":".join).map(ip_address)
)
def test_address_text_agrees_with_ipaddress(address):
    halves = to_halves(address.exploded)
    assert parse_halves(address.exploded) == halves
    assert normalize_address(address.exploded) == format_address(*halves) == str(to_address(*halves))


@pytest.mark.parametrize("text", ["1.2.3", "1.2.3.256", "01.2.3.4", "1.2.3.4 ", "1.2.3.4\0", "0x1.2.3.4", "host"])
def test_invalid_address_is_rejected(text):
    for convert in normalize_address, parse_halves:
        with pytest.raises(ValueError):
            convert(text)


@pytest.mark.parametrize("sample_count", [1, 2, 7, 16])
def test_sample_statistics_agree_with_numpy(sample_count):
    samples = np.random.default_rng(sample_count).lognormal(2, 3, (sample_count, 40)).astype(np.float32) - 1
    original, scaled = samples.copy(), scale_features(samples).astype(float)
    expected = np.median(samples, axis=0), scaled.mean(0).round(3), scaled.std(0).round(3)
    np.testing.assert_allclose(compute_statistics(samples), expected, rtol=1e-6)
    assert (samples == original).all()
