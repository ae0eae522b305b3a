"""Complete the application records whose rows depend on the connections of several meters."""

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.dhcp import DHCP_MESSAGE
from sensord.analyzers.x509 import MAX_CACHED_CERTIFICATES

DEFERRED_PATHS = (DHCP_MESSAGE.path,)  # their postprocessors run here, not beside the meters


class RecordJoiner:
    """Joins DHCP messages into transactions, and removes the certificates that another meter has reported."""

    def __init__(self) -> None:
        assert DHCP_MESSAGE.create_postprocessor
        self._join_transactions = DHCP_MESSAGE.create_postprocessor()
        self._certificate_keys: dict[tuple[object, ...], None] = {}  # oldest first

    def join_records(self, records: dict[str, RecordBatch]) -> dict[str, RecordBatch]:
        """Return the merged `records` of all meters as a single analyzer stage would emit them."""
        if DHCP_MESSAGE.path in records:
            self._join_transactions(records)
        if certificates := records.get("x509"):
            keys = zip(*map(certificates.get_values, ("fingerprint", "host_cert", "client_cert")), strict=True)
            records["x509"] = certificates[np.array([*map(self._add_certificate, keys)])]
        return {path: batch for path, batch in records.items() if len(batch)}

    def _add_certificate(self, key: tuple[object, ...]) -> bool:
        """Record `key`, and return whether it is new."""
        is_new = key not in self._certificate_keys
        self._certificate_keys[key] = None
        if len(self._certificate_keys) > MAX_CACHED_CERTIFICATES:
            del self._certificate_keys[next(iter(self._certificate_keys))]
        return is_new
