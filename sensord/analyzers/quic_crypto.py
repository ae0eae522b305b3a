"""Decrypt QUIC's Initial packets (RFC 9001, RFC 9369), and reassemble their CRYPTO frames (RFC 9000).

Initial keys derive from the client's first destination connection ID and a public salt, so no secret is involved.
"""

import hmac
from collections.abc import Iterator
from typing import NamedTuple

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MAX_HELLO_BYTES = 1 << 14
MAX_PACKETS, MAX_FRAMES, MAX_ACK_RANGES = 2, 64, 4  # Initial packets per datagram; per packet; per frame
VERSION_2, VERSION_2_DRAFT, _DRAFT = 0x6B3343CF, 0x709A50C4, 0xFF000000
_Q050, _T050, _T051 = map(int.from_bytes, (b"Q050", b"T050", b"T051"))  # Google's versions
_RESERVED_MASK, _RESERVED = 0x0F0F0F0F, 0x0A0A0A0A  # versions that force a negotiation (RFC 9000, section 15)
SALTS = {
    version: bytes.fromhex(salt)
    for salt, versions in {
        "38762cf7f55934b34d179ae6a4c80cadccbb7f0a": (1, _DRAFT + 33, _DRAFT + 34),
        "0dede3def700a6db819381be6e269dcbf9bd2ed9": (VERSION_2,),
        "a707c203a59b47184a1d62ca570406ea7ae3e5d3": (VERSION_2_DRAFT,),
        "afbfec289993d24c9e9786f19c6111e04390a899": range(_DRAFT + 29, _DRAFT + 33),
        "c3eef712c72ebb5a11a7d2432bb46365bef9f502": (*range(_DRAFT + 23, _DRAFT + 29), 0xFACEB002, 0xFACEB00E),
        "7fbcdb0e7c66bbe9193a96cd21519ebd7a02644a": (_DRAFT + 22, 0xFACEB001),
        "504574efd066fe2f9d945cfcdbd3a7f0d3b56b45": (_Q050,),
        "7ff579e5acd072915580304c43a2367c60488310": (_T050,),
        "7a4edef4e7ccee5fa4506c19124fc8ccda6e033d": (_T051,),
    }.items()
    for version in versions
}
_PING, _ACK, _ACK_ECN, _CRYPTO, _GOOGLE_CRYPTO = 1, 2, 3, 6, 8
_SAMPLE_BYTES = 16
_PADDING, _SKIPPED_FRAMES = bytes(1500), bytes([0, _PING])  # comparing final padding is faster than stripping it
GOOGLE_HELLO = b"CHLO"


class InitialKeys(NamedTuple):
    key: bytes
    iv: bytes
    header_key: bytes


def _encode_label(label: bytes, length: int) -> bytes:
    """Return the HMAC input of TLS 1.3's HKDF-Expand-Label with an empty context, for a `length` of at most 32."""
    return bytes([0, length, 6 + len(label)]) + b"tls13 " + label + b"\x00\x01"


_SECRET_LABELS = _encode_label(b"server in", 32), _encode_label(b"client in", 32)
_KEY_LABELS = [
    [_encode_label(prefix + name, length) for name, length in ((b"key", 16), (b"iv", 12), (b"hp", 16))]
    for prefix in (b"quic ", b"quicv2 ")
]


def derive_keys(version: int, connection_id: bytes, is_client: bool = True) -> InitialKeys:
    """Derive the client's or server's Initial keys from the client's first destination `connection_id`."""
    secret = _compute_hmac(_compute_hmac(SALTS[version], connection_id), _SECRET_LABELS[is_client])
    key, iv, header_key = _KEY_LABELS[version in (VERSION_2, VERSION_2_DRAFT)]
    return InitialKeys(
        _compute_hmac(secret, key)[:16], _compute_hmac(secret, iv)[:12], _compute_hmac(secret, header_key)[:16]
    )


def _compute_hmac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset` and its end offset. Raise IndexError past the end of `data`."""
    if data[offset] < 0x80:
        return (
            (data[offset], offset + 1)
            if data[offset] < 0x40
            else (data[offset] - 0x40 << 8 | data[offset + 1], offset + 2)
        )
    length = 1 << (data[offset] >> 6)
    return int.from_bytes(data[offset : offset + length]) & (1 << 8 * length - 2) - 1, offset + length


class _PacketDecrypter:
    def __init__(self, keys: InitialKeys) -> None:
        self._encrypt_sample = Cipher(algorithms.AES(keys.header_key), modes.ECB()).encryptor().update
        self._cipher, self._iv = AESGCM(keys.key), int.from_bytes(keys.iv)

    def decrypt_packet(self, packet: bytes, number_offset: int) -> bytes | None:
        """Return the payload of `packet`, or None if it fails authentication."""
        sample = packet[number_offset + 4 : number_offset + 4 + _SAMPLE_BYTES]
        if len(sample) < _SAMPLE_BYTES:
            return None
        mask = self._encrypt_sample(sample)
        first_byte = packet[0] ^ mask[0] & 15
        length = 1 + (first_byte & 3)
        number = int.from_bytes(packet[number_offset : number_offset + length]) ^ int.from_bytes(mask[1 : 1 + length])
        header = first_byte.to_bytes() + packet[1:number_offset] + number.to_bytes(length)
        try:
            return self._cipher.decrypt((self._iv ^ number).to_bytes(12), packet[len(header) :], header)
        except InvalidTag:
            return None


def _read_crypto_frames(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the stream offset and data of each CRYPTO frame. Raise IndexError on a truncated frame."""
    for _ in range(MAX_FRAMES):
        if _PADDING.startswith(payload) or not (payload := payload.lstrip(_SKIPPED_FRAMES)):
            return
        frame_type, offset = payload[0], 1
        if frame_type in (_CRYPTO, _GOOGLE_CRYPTO):
            stream_offset, offset = _read_varint(payload, offset)
            length, offset = _read_varint(payload, offset)
            yield stream_offset, payload[offset : offset + length]
            offset += length
        elif frame_type in (_ACK, _ACK_ECN):
            for _ in range(3):  # the largest acknowledged number, the delay and the range count
                range_count, offset = _read_varint(payload, offset)
            if range_count > MAX_ACK_RANGES:
                return
            for _ in range(1 + 2 * range_count + 3 * (frame_type == _ACK_ECN)):
                _, offset = _read_varint(payload, offset)
        else:
            return
        payload = payload[offset:]


class HelloAssembler:
    """Collects a ClientHello, or the ServerHello that answers `client`, from datagrams in any order."""

    def __init__(self, client: HelloAssembler | None = None) -> None:
        self._client, self._connection_id = client, b""
        self._header_prefix = b""  # the version and the destination connection ID of the packet that gave the keys
        self._decrypter: _PacketDecrypter | None = None
        self._stream, self._received_mask = bytearray(), 0  # a bit for each byte of the stream

    def add_datagram(self, datagram: bytes) -> None:
        """Add the CRYPTO frames of the leading Initial packets of `datagram`. Malformed packets are ignored."""
        try:
            for _ in range(MAX_PACKETS):
                if not (datagram := self._add_packet(datagram)):
                    return
        except IndexError:
            return

    def get_hello(self) -> bytes:
        """Return the contiguous prefix of the first handshake message."""
        contiguous_bytes = (self._received_mask ^ self._received_mask + 1).bit_length() - 1
        return bytes(self._stream[: min(contiguous_bytes, self._get_hello_length())])

    @property
    def is_complete(self) -> bool:
        return len(self.get_hello()) == self._get_hello_length()

    def _get_hello_length(self) -> int:
        return MAX_HELLO_BYTES if self._stream.startswith(GOOGLE_HELLO) else 4 + int.from_bytes(self._stream[1:4])

    def _add_packet(self, data: bytes) -> bytes:
        """Add the Initial packet at the start of `data`. Return the coalesced packets after it, or b"" on failure."""
        version = int.from_bytes(data[1:5])
        versions = (1, _DRAFT + 29) if version & _RESERVED_MASK == _RESERVED else (version,)
        if versions[0] not in SALTS or data[0] & 0xB0 != (0x90 if version in (VERSION_2, VERSION_2_DRAFT) else 0x80):
            return b""
        id_end = 6 + data[5]
        if data[1:id_end] == self._header_prefix and self.is_complete:  # a retransmission
            return b""
        token_length, offset = _read_varint(data, id_end + 1 + data[id_end])
        length, offset = _read_varint(data, offset + token_length)
        packet = data[: offset + length]
        payload = self._decrypter.decrypt_packet(packet, offset) if self._decrypter else None
        if payload is None:  # the first packet, or the first after a Retry or a version negotiation
            connection_id = self._client._connection_id if self._client else data[6:id_end]
            for version in versions:
                decrypter = _PacketDecrypter(derive_keys(version, connection_id, self._client is None))
                if (payload := decrypter.decrypt_packet(packet, offset)) is not None:
                    break
            else:
                return b""
            self._decrypter, self._connection_id, self._header_prefix = decrypter, connection_id, data[1:id_end]
        for start, fragment in _read_crypto_frames(payload):
            if (end := start + len(fragment)) <= MAX_HELLO_BYTES:
                self._stream += bytes(max(end - len(self._stream), 0))
                self._stream[start:end] = fragment
                self._received_mask |= (1 << end) - (1 << start)
        return data[len(packet) :]
