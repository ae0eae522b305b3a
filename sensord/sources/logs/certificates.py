"""Join x509.log to ssl.log, which since Zeek 4.1 has only the fingerprints of certificates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sensord.analyzers.batches import RecordBatch

MAX_INDEXED_CERTIFICATES = 1 << 16
_SUMMARY_COLUMNS = ("subject", "issuer", "not_valid_before", "not_valid_after")


class CertificateIndex:
    """The summaries of the MAX_INDEXED_CERTIFICATES most recently logged certificates, by fingerprint."""

    def __init__(self) -> None:
        self._summaries: dict[str, tuple[Any, ...]] = {}

    def add_certificates(self, x509: RecordBatch) -> None:
        x509 = x509[x509.rows["fingerprint"]["length"] > 0]
        summaries = zip(*(x509.get_values(f"certificate.{name}") for name in _SUMMARY_COLUMNS), strict=True)
        for fingerprint, summary in zip(x509.get_values("fingerprint"), summaries, strict=True):
            self._summaries.pop(fingerprint, None)
            self._summaries[fingerprint] = summary
        if len(self._summaries) > MAX_INDEXED_CERTIFICATES:
            self._summaries = dict([*self._summaries.items()][-MAX_INDEXED_CERTIFICATES * 7 // 8 :])

    def describe_servers(self, records: Mapping[str, RecordBatch]) -> None:
        """Fill the columns of the server's certificate in each ssl row of `records` whose leaf is indexed."""
        if not self._summaries or not (ssl := records.get("ssl")):
            return
        chains, chain_indices = ssl.get_distinct_values("cert_chain_fps")
        summaries = [self._summaries.get(chain[0]) if chain else None for chain in chains]
        is_unknown = np.array([summary is None for summary in summaries])[chain_indices]
        for index, name in enumerate(_SUMMARY_COLUMNS):
            logged = ssl.rows[name][is_unknown]
            ssl.set_values(name, [summary and summary[index] for summary in summaries], chain_indices)
            ssl.rows[name][is_unknown] = logged
