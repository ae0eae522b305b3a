"""Certificate chains: fingerprints for ssl rows, and an x509 row for each certificate that is not in the cache."""

import hashlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
lazy from cryptography import x509
lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives.asymmetric import dsa, ec, rsa

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.column_cache import ColumnCache
from sensord.analyzers.rate_limits import RateLimiter
from sensord.analyzers.schema import Column, RecordType

MAX_CACHED_CERTIFICATES, MAX_CHAIN_LENGTH = 1 << 14, 16
# Of new certificates, which cost at least _MIN_COST each. Later ones have a fingerprint but no row until they recur.
MAX_PARSED_BYTES_PER_SECOND, _MIN_COST = 2 << 20, 2048
# OpenSSL's names, which Zeek logs
_ATTRIBUTE_NAMES = {
    "1.2.840.113549.1.9.1": "emailAddress",
    "2.5.4.5": "serialNumber",
    "2.5.4.9": "street",
    "2.5.4.15": "businessCategory",
    "2.5.4.17": "postalCode",
}
_CURVE_NAMES = {"secp256r1": "prime256v1", "secp192r1": "prime192v1"}
_SUMMARY_COLUMNS = ("subject", "issuer", "not_valid_before", "not_valid_after")

X509 = RecordType(
    "x509",
    [
        Column("fingerprint", "string"),
        Column("certificate.version", "count"),
        *(Column(f"certificate.{name}", "string") for name in ("serial", "subject", "issuer")),
        *(Column(f"certificate.{name}", "time") for name in ("not_valid_before", "not_valid_after")),
        *(Column(f"certificate.{name}", "string") for name in ("key_alg", "sig_alg", "key_type")),
        Column("certificate.key_length", "count"),
        *(Column(f"certificate.{name}", "string") for name in ("exponent", "curve")),
        *(Column(f"san.{name}", "vector[string]") for name in ("dns", "uri", "email")),
        Column("san.ip", "vector[addr]"),
        Column("basic_constraints.ca", "bool"),
        Column("basic_constraints.path_len", "count"),
        Column("host_cert", "bool"),
        Column("client_cert", "bool"),
        Column("sha1", "string", is_logged=False),  # the fingerprint that most indicator lists use
    ],
    logs_connection=False,
)


def _read_fields(der: bytes) -> Iterator[tuple[str, Any]]:
    """Yield the columns of the certificate `der`, the most useful first, until a part of it is malformed."""
    certificate = x509.load_der_x509_certificate(der)
    attribute_names = {x509.ObjectIdentifier(oid): name for oid, name in _ATTRIBUTE_NAMES.items()}
    serial = f"{abs(certificate.serial_number):X}"
    yield "certificate.version", certificate.version.value + 1
    yield "certificate.serial", "-" * (certificate.serial_number < 0) + "0" * (len(serial) % 2) + serial
    yield "certificate.not_valid_before", max(certificate.not_valid_before_utc.timestamp(), 0)
    yield "certificate.not_valid_after", max(certificate.not_valid_after_utc.timestamp(), 0)
    yield "certificate.subject", certificate.subject.rfc4514_string(attribute_names)
    yield "certificate.issuer", certificate.issuer.rfc4514_string(attribute_names)
    oids = {"key_alg": certificate.public_key_algorithm_oid, "sig_alg": certificate.signature_algorithm_oid}
    for name, oid in oids.items():
        yield f"certificate.{name}", oid.dotted_string if oid._name == "Unknown OID" else oid._name
    with suppress(ValueError, UnsupportedAlgorithm):
        match key := certificate.public_key():
            case rsa.RSAPublicKey():
                yield "certificate.key_type", "rsa"
                yield "certificate.exponent", str(key.public_numbers().e)
            case ec.EllipticCurvePublicKey():
                yield "certificate.key_type", "ecdsa"
                yield "certificate.curve", _CURVE_NAMES.get(key.curve.name, key.curve.name)
            case dsa.DSAPublicKey():
                yield "certificate.key_type", "dsa"
            case _:
                yield "certificate.key_type", oids["key_alg"]._name
        yield "certificate.key_length", getattr(key, "key_size", None) or 8 * len(key.public_bytes_raw())  # type: ignore[union-attr]
    for extension in certificate.extensions:
        match value := extension.value:
            case x509.BasicConstraints():
                yield "basic_constraints.ca", value.ca
                yield "basic_constraints.path_len", value.path_length and min(value.path_length, 1 << 32)
            case x509.SubjectAlternativeName():
                yield "san.dns", value.get_values_for_type(x509.DNSName) or None
                yield "san.uri", value.get_values_for_type(x509.UniformResourceIdentifier) or None
                yield "san.email", value.get_values_for_type(x509.RFC822Name) or None
                yield "san.ip", value.get_values_for_type(x509.IPAddress) or None


def parse_certificate(der: bytes) -> dict[str, Any]:
    """Return the x509 columns that can be read from `der`."""
    fields = {"sha1": hashlib.sha1(der, usedforsecurity=False).hexdigest()}
    # For malformed input, `cryptography` raises and warns with many unrelated classes.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for name, value in _read_fields(der):
            fields[name] = value
    return fields


def _split_chain(chain: bytes) -> Iterator[bytes]:
    """Yield the complete certificates of a TLS 1.2 `certificate_list`."""
    offset = 0
    for _ in range(MAX_CHAIN_LENGTH):
        start = offset + 3
        offset = start + int.from_bytes(chain[offset:start])
        if not start < offset <= len(chain):
            return
        yield chain[start:offset]


def _matches_server_name(certificate: dict[str, Any], server_name: str) -> bool:
    subject_parts = certificate.get("certificate.subject", "").split(",")
    names = certificate.get("san.dns") or [part[3:] for part in subject_parts if part.startswith("CN=")]
    accepted = server_name.lower(), "*." + server_name.lower().partition(".")[2]
    return any(name.lower() in accepted for name in names)


class CertificateCache:
    """Parses and logs a certificate once, until MAX_CACHED_CERTIFICATES newer ones have replaced it."""

    def __init__(self, ssl_type: RecordType) -> None:
        self._certificates: OrderedDict[tuple[str, bool, bool], dict[str, Any]] = OrderedDict()
        self._new_certificates: list[tuple[int, dict[str, Any]]] = []  # each with its row in the ssl batch
        server_columns = ["cert_chain_fps", "sni_matches_cert", *_SUMMARY_COLUMNS]
        self._server_chains = ColumnCache(ssl_type, ["chain", "server_name"], server_columns)
        self._client_chains = ColumnCache(ssl_type, ["client_chain"], ["client_cert_chain_fps"])
        self.limiter = RateLimiter(MAX_PARSED_BYTES_PER_SECOND)

    def resolve_chains(self, ssl: RecordBatch) -> RecordBatch | None:
        """Fill the certificate columns of `ssl` from its raw chains. Return the x509 rows of new certificates."""
        rejected_count, self._new_certificates = self.limiter.rejected_count, []
        self._server_chains.fill_columns(ssl, partial(self._describe_server_chain, ssl))
        self._client_chains.fill_columns(ssl, partial(self._describe_client_chain, ssl))
        ssl.rows["chain"] = ssl.rows["client_chain"] = (-1, -1)
        if self.limiter.rejected_count > rejected_count:  # the unparsed certificates must be parsed when they recur
            self._server_chains.clear()
            self._client_chains.clear()
        if not self._new_certificates:
            return None
        row_indices, certificates = zip(*sorted(self._new_certificates, key=lambda item: item[0]), strict=True)
        batch, sources = RecordBatch.from_dicts(X509, certificates), ssl[np.array(row_indices)]
        for field in ("sequence", "ts", "orig_h", "orig_p", "resp_h", "resp_p", "connection_id"):
            batch.rows[field] = sources.rows[field]
        batch.set_values("uid", sources.get_values("uid"))
        return batch

    def _describe_server_chain(self, ssl: RecordBatch, row_index: int, chain: bytes, name: str | None) -> list[Any]:
        certificates = self._parse_chain(chain, False, int(ssl.rows["ts"][row_index]), row_index)
        leaf = certificates[0] if certificates else {}
        return [
            [certificate["fingerprint"] for certificate in certificates],
            _matches_server_name(leaf, name) if "sha1" in leaf and name else None,
            *(leaf.get(f"certificate.{column}") for column in _SUMMARY_COLUMNS),
        ]

    def _describe_client_chain(self, ssl: RecordBatch, row_index: int, chain: bytes) -> list[Any]:
        certificates = self._parse_chain(chain, True, int(ssl.rows["ts"][row_index]), row_index)
        return [[certificate["fingerprint"] for certificate in certificates]]

    def _parse_chain(self, chain: bytes, is_client: bool, time: int, row_index: int) -> list[dict[str, Any]]:
        certificates = []
        for position, der in enumerate(_split_chain(chain)):
            key = hashlib.sha256(der).hexdigest(), position == 0 and not is_client, position == 0 and is_client
            if key not in self._certificates:
                fields = dict(zip(("fingerprint", "host_cert", "client_cert"), key, strict=True))
                if not self.limiter.admit_cost(time, max(len(der), _MIN_COST)):
                    certificates.append(fields)
                    continue
                self._certificates[key] = fields | parse_certificate(der)
                self._new_certificates.append((row_index, self._certificates[key]))
                if len(self._certificates) > MAX_CACHED_CERTIFICATES:
                    self._certificates.popitem(last=False)
            certificates.append(self._certificates[key])
        return certificates
