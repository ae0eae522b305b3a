"""The column cache against plain Python."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.analyzers import column_cache
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.tls import SSL

NAMES = st.sampled_from([None, "", "a", "b", "a" * 700, "a" * 699 + "b", "a" * 9 + "b" + "a" * 690])
KEYS = st.tuples(NAMES, st.sampled_from([None, 0, 1]))


def derive_values(_row_index, name, count):
    return name[::-1] * 2 or None, len(name) + (count or 0)


@pytest.mark.parametrize(("max_entries", "max_text_bytes"), [(4096, 1 << 20), (2, 1 << 20), (4096, 1024)])
@given(st.lists(st.lists(KEYS, max_size=20), max_size=4))
def test_cached_values_equal_derived_values(max_entries, max_text_bytes, batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column_cache, "MAX_ENTRIES", max_entries)
        patch.setattr(column_cache, "MAX_TEXT_BYTES", max_text_bytes)
        cache = column_cache.ColumnCache(SSL, ["server_name", "cipher_count"], ["ja3", "extension_count"])
        for keys in batches:
            batch = RecordBatch.from_dicts(SSL, [{"server_name": name, "cipher_count": count} for name, count in keys])
            cache.fill_columns(batch, derive_values)
            expected = [(None, None) if key[0] is None else derive_values(0, *key) for key in keys]
            assert list(zip(batch.get_values("ja3"), batch.get_values("extension_count"), strict=True)) == expected


def test_values_are_derived_once():
    cache, row_indices = column_cache.ColumnCache(SSL, ["server_name"], ["ja3"]), []
    for _ in range(2):
        batch = RecordBatch.from_dicts(SSL, [{"server_name": name} for name in "abab"])
        cache.fill_columns(batch, lambda row_index, name: row_indices.append(row_index) or [name.upper()])
        assert batch.get_values("ja3") == [*"ABAB"]
    assert row_indices == [0, 1]
