"""Conversion between integer microseconds since 1970 and `datetime`."""

from datetime import UTC, datetime, timedelta

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def to_datetime(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def from_datetime(time: datetime) -> int:
    """Return `time` in microseconds since 1970. A naive `time` is taken as UTC."""
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND
