import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.hooks.intel_filter import CandidateFilter
from sensord.hooks.intel_index import IndicatorIndex, normalize_urls

texts = st.lists(st.sampled_from(["a", "B", "k", "\u212a", "1", ".", "/", ":", ":80", "http://", "-"])).map("".join)


def build_batch(*records):
    return RecordBatch.from_dicts(RECORD_TYPES["http"], records)


@given(texts, texts)
def test_every_matching_url_is_a_candidate(host, uri):
    keys = pl.select(normalize_urls(pl.lit(host + uri if uri.startswith("/") else uri))).to_series()
    assert CandidateFilter(keys).flag_rows(build_batch({"host": host, "uri": uri}), "uri", prefix_column="host")[0]


@given(texts)
def test_every_name_below_a_listed_domain_is_a_candidate(host):
    for domain in IndicatorIndex.list_parent_domains(host.partition(":")[0].lower().rstrip(".")):
        assert CandidateFilter(pl.Series([domain])).flag_rows(build_batch({"host": host}), "host", has_port=True)[0]


def test_other_values_are_not_candidates():
    hosts = "www.Listed.test:8443", "unlisted.test", "listed.test.other", "test", None
    batch = build_batch(*({"host": host} for host in hosts))
    is_candidate = CandidateFilter(pl.Series(["other.test", "listed.test"])).flag_rows(batch, "host", has_port=True)
    assert is_candidate.tolist() == [True, False, False, False, False]
