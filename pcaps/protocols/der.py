"""The subset of ASN.1 DER that certificates, SNMP, LDAP and Kerberos need."""


def encode_tag(kind: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    width = (len(body).bit_length() + 7) // 8
    length = bytes([len(body)]) if len(body) < 128 else bytes([128 + width]) + len(body).to_bytes(width)
    return bytes([kind]) + length + body


def encode_sequence(*parts: bytes) -> bytes:
    return encode_tag(0x30, *parts)


def encode_integer(value: int) -> bytes:
    return encode_tag(2, value.to_bytes(value.bit_length() // 8 + 1))


def encode_octets(data: bytes) -> bytes:
    return encode_tag(4, data)


def encode_fields(members: dict[int, bytes]) -> bytes:
    """Encode a sequence whose members have explicit context tags."""
    return encode_sequence(*(encode_tag(0xA0 + index, value) for index, value in members.items()))
