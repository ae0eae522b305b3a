from dataclasses import fields

import pytest

from sensord.api.models import resolve_model
from sensord.config import Config
from sensord.incidents import aggregate_records, persistence
from sensord.incidents.snapshots import AggregateSnapshot
from sensord.incidents.stored_keys import AGGREGATE_KEYS, HEADER_KEYS, SNAPSHOT_KEYS
from sensord.incidents.tracker import Tracker


def list_paths(dtype, prefix=""):
    if not dtype.base.names:
        return [prefix[:-1]]
    return [path for name in dtype.base.names for path in list_paths(dtype.base[name], f"{prefix}{name}.")]


def test_every_field_has_a_stored_key():
    assert [*HEADER_KEYS.values()] == list_paths(aggregate_records.HEADER)
    assert [*AGGREGATE_KEYS.values()] == list_paths(aggregate_records.AGGREGATE)
    assert {*SNAPSHOT_KEYS.values(), "features"} == {field.name for field in fields(AggregateSnapshot)}


def test_missing_key_is_rejected_unless_format_1_lacks_it():
    tracker = Tracker(resolve_model(None), Config(), live=True)
    header, arrays = persistence.save_tracker(tracker, 0)
    del arrays["case.peers.length"]
    persistence.restore_tracker(tracker, (header, arrays), 0, {})
    del arrays["case.failed"]
    with pytest.raises(ValueError, match=r"lack the key `case\.failed`"):
        persistence.restore_tracker(tracker, (header, arrays), 0, {})
