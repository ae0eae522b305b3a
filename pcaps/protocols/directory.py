"""NTLM, Kerberos and LDAP messages. Every secret is random bytes."""

import struct

from pcaps.protocols import der, words
from pcaps.protocols.tls import prefix_length
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource
from pcaps.wire.tcp import TcpConnection

NTLM_FLAGS, NTLM_VERSION = struct.pack("<I", 0xE2888215), b"\x0a\0\x61\x4a\0\0\0\x0f"
KERBEROS_OID, SPNEGO_OID = bytes.fromhex("06092a864886f712010202"), bytes.fromhex("06062b0601050502")
AS_REQUEST, TGS_REQUEST = 10, 12
EXPIRY_TIME = der.encode_tag(0x18, b"20370913024805Z")


def encode_utf16(text: str) -> bytes:
    return text.encode("utf-16-le")


def get_realm(builder: CaptureBuilder) -> str:
    return f"{words.WORDS[builder.epoch % len(words.WORDS)]}.{('local', 'corp', 'lan')[builder.epoch % 3]}".upper()


def build_ntlm_messages(rng: RandomSource, domain: str, user: str) -> tuple[bytes, bytes, bytes]:
    """Return the NTLM negotiate, challenge and authenticate messages."""

    def encode_descriptors(offset: int, *values: bytes) -> bytes:
        offsets = [offset + sum(map(len, values[:message_id])) for message_id in range(len(values))]
        return b"".join(
            struct.pack("<HHI", len(value), len(value), value_offset)
            for value, value_offset in zip(values, offsets, strict=True)
        )

    name = encode_utf16(domain)
    info = b"".join(struct.pack("<HH", kind, len(name)) + name for kind in (2, 1, 4, 3)) + bytes(4)
    negotiate = b"NTLMSSP\0\1\0\0\0" + NTLM_FLAGS + bytes(16) + NTLM_VERSION
    target = encode_descriptors(56, name, info)
    challenge = (
        b"NTLMSSP\0\2\0\0\0" + target[:8] + NTLM_FLAGS + rng.random_bytes(8) + bytes(8) + target[8:] + NTLM_VERSION
    )
    proof = (
        rng.random_bytes(16)
        + b"\1\1"
        + bytes(6)
        + bytes.fromhex("0080d4c1b5a5da01")
        + rng.random_bytes(8)
        + bytes(4)
        + info
        + bytes(4)
    )
    values = (
        bytes(24),
        proof,
        name,
        encode_utf16(user),
        encode_utf16(words.generate_machine_name(rng)),
        rng.random_bytes(16),
    )
    authenticate = (
        b"NTLMSSP\0\3\0\0\0" + encode_descriptors(88, *values) + NTLM_FLAGS + NTLM_VERSION + rng.random_bytes(16)
    )
    return negotiate, challenge + name + info, authenticate + b"".join(values)


def _encode_string(text: str) -> bytes:
    return der.encode_tag(0x1B, text.encode())


def _encode_principal(*names: str) -> bytes:
    return der.encode_fields({0: der.encode_integer(len(names)), 1: der.encode_sequence(*map(_encode_string, names))})


def _build_encrypted_data(rng: RandomSource, low: int, high: int) -> bytes:
    return der.encode_fields({0: der.encode_integer(18), 2: der.encode_octets(rng.random_bytes(low, high))})


def _encode_message(kind: int, members: dict[int, bytes], first: int = 0) -> bytes:
    return der.encode_tag(
        0x60 + kind, der.encode_fields({first: der.encode_integer(5), first + 1: der.encode_integer(kind)} | members)
    )


def _build_ticket(rng: RandomSource, domain: str, service: str) -> bytes:
    members = {
        0: der.encode_integer(5),
        1: _encode_string(domain),
        2: _encode_principal(service, domain.lower()),
        3: _build_encrypted_data(rng, 950, 1300),
    }
    return der.encode_tag(0x61, der.encode_fields(members))


def _build_ap_request(rng: RandomSource, domain: str, service: str) -> bytes:
    return _encode_message(
        14,
        {
            2: der.encode_tag(3, b"\0\x20\0\0\0"),
            3: _build_ticket(rng, domain, service),
            4: _build_encrypted_data(rng, 150, 400),
        },
    )


def build_kerberos_token(rng: RandomSource, domain: str, service: str) -> bytes:
    """Return a service ticket wrapped in SPNEGO."""
    token = der.encode_tag(0x60, KERBEROS_OID, b"\1\0", _build_ap_request(rng, domain, service))
    return der.encode_tag(
        0x60,
        SPNEGO_OID,
        der.encode_tag(0xA0, der.encode_fields({0: der.encode_sequence(KERBEROS_OID), 2: der.encode_octets(token)})),
    )


SPNEGO_ACCEPTED = der.encode_tag(0xA1, der.encode_fields({0: b"\x0a\1\0", 1: KERBEROS_OID}))


def request_kerberos_ticket(
    builder: CaptureBuilder, client: Host, server: Host, time: float, user: str, service: str = "krbtgt", error: int = 0
) -> float:
    """Request a ticket and return the end time. `error` is 0, 24 (wrong password) or 25 (no pre-authentication)."""
    rng, domain = builder.rng, get_realm(builder)
    kind, target = AS_REQUEST if service == "krbtgt" else TGS_REQUEST, _encode_principal(service, domain)
    body = {
        0: der.encode_tag(3, b"\0\x40\x81\0\x10"),
        1: _encode_principal(user),
        2: _encode_string(domain),
        3: target,
        5: EXPIRY_TIME,
    }
    body |= {7: der.encode_integer(rng.getrandbits(31)), 8: der.encode_sequence(*map(der.encode_integer, (18, 17, 23)))}
    proof_kind, proof = (
        (2, _build_encrypted_data(rng, 56, 56)) if kind == AS_REQUEST else (1, _build_ap_request(rng, domain, "krbtgt"))
    )
    proofs = (
        {}
        if error == 25
        else {
            3: der.encode_sequence(der.encode_fields({1: der.encode_integer(proof_kind), 2: der.encode_octets(proof)}))
        }
    )
    if error:
        response = _encode_message(
            30,
            {
                4: EXPIRY_TIME,
                5: der.encode_integer(1),
                6: der.encode_integer(error),
                9: _encode_string(domain),
                10: target,
            },
        )
    else:
        grant = {
            3: _encode_string(domain),
            4: _encode_principal(user),
            5: _build_ticket(rng, domain, service),
            6: _build_encrypted_data(rng, 250, 330),
        }
        response = _encode_message(kind + 1, grant)
    connection = TcpConnection(builder, client, server, 88, time).open()
    connection.exchange_messages(
        prefix_length(4, _encode_message(kind, proofs | {4: der.encode_fields(body)}, first=1)),
        prefix_length(4, response),
    )
    connection.close_or_reset()
    return connection.time


def build_ldap_result(message_id: int, operation: int, code: int = 0) -> bytes:
    return der.encode_sequence(
        der.encode_integer(message_id), der.encode_tag(operation, bytes((10, 1, code)), b"\4\0\4\0")
    )


def build_ldap_bind(user: str, password: str) -> bytes:
    bind = der.encode_tag(
        0x60, der.encode_integer(3), der.encode_octets(user.encode()), der.encode_tag(0x80, password.encode())
    )
    return der.encode_sequence(der.encode_integer(1), bind)


def build_ldap_search(rng: RandomSource, message_id: int, entries: int) -> tuple[bytes, bytes]:
    attribute = der.encode_octets(
        rng.choose_one(b"memberOf", b"dnsHostName", b"mail", b"gPLink", b"supportedCapabilities")
    )
    scope = b"\4\0\x0a\1\0\x0a\1\0\2\1\0\2\1\0\1\1\0"
    search = der.encode_sequence(
        der.encode_integer(message_id),
        der.encode_tag(0x63, scope, der.encode_tag(0x87, b"objectclass"), der.encode_sequence(attribute)),
    )
    value = der.encode_sequence(
        der.encode_sequence(
            attribute,
            der.encode_tag(
                0x31, der.encode_octets(words.generate_text(rng, rng.log_uniform_int(20, 900), "CN={},OU={},"))
            ),
        )
    )
    entry = der.encode_sequence(
        der.encode_integer(message_id), der.encode_tag(0x64, der.encode_octets(b"DC=corp"), value)
    )
    return search, entry * entries + build_ldap_result(message_id, 0x65)
