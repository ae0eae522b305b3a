"""The EVE record of a numbered alert, identical in every output."""

import msgspec

from sensord.engine.sink import NumberedAlert
from sensord.formats.eve.alerts import build_alert_record


def encode_alert(alert: NumberedAlert) -> bytes:
    """Return the JSON of `alert`, without a newline."""
    record = build_alert_record(alert.incident, alert.sequence)
    return msgspec.json.encode(record | {"host": alert.host} if alert.host else record)
