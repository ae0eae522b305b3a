"""Zeek's names for TLS versions, groups and alerts, and IANA's for the cipher suites in use."""

from itertools import product

VERSION_NAMES = {2: "SSLv2", 0x300: "SSLv3", 0x301: "TLSv10", 0x302: "TLSv11", 0x303: "TLSv12", 0x304: "TLSv13"} | {
    0x7F00 + draft: f"TLSv13-draft{draft}" for draft in range(29)
}
# fmt: off
CURVE_NAMES = {
    19: "secp192r1", 21: "secp224r1", 22: "secp256k1", 23: "secp256r1", 24: "secp384r1", 25: "secp521r1",
    26: "brainpoolP256r1", 27: "brainpoolP384r1", 28: "brainpoolP512r1", 29: "x25519", 30: "x448", 256: "ffdhe2048",
    257: "ffdhe3072", 258: "ffdhe4096", 4587: "SecP256r1MLKEM768", 4588: "X25519MLKEM768",
    4589: "SecP384r1MLKEM1024", 25497: "X25519Kyber768Draft00",
}
ALERT_NAMES = {
    0: "close_notify", 10: "unexpected_message", 20: "bad_record_mac", 21: "decryption_failed", 22: "record_overflow",
    30: "decompression_failure", 40: "handshake_failure", 41: "no_certificate", 42: "bad_certificate",
    43: "unsupported_certificate", 44: "certificate_revoked", 45: "certificate_expired", 46: "certificate_unknown",
    47: "illegal_parameter", 48: "unknown_ca", 49: "access_denied", 50: "decode_error", 51: "decrypt_error",
    70: "protocol_version", 71: "insufficient_security", 80: "internal_error", 86: "inappropriate_fallback",
    90: "user_canceled", 100: "no_renegotiation", 109: "missing_extension", 110: "unsupported_extension",
    112: "unrecognized_name", 116: "certificate_required", 120: "no_application_protocol",
}
# fmt: on

_CLASSIC = "RSA DH_DSS DH_RSA DHE_DSS DHE_RSA DH_anon"
_ELLIPTIC = "ECDHE_ECDSA ECDH_ECDSA ECDHE_RSA ECDH_RSA"
_GCM = "AES_128_GCM_SHA256 AES_256_GCM_SHA384"
# Consecutive code points: the first, the key exchanges, and the ciphers of each key exchange
_SUITE_RANGES = (
    (0x01, "RSA", "NULL_MD5 NULL_SHA"),
    (0x04, "RSA", "RC4_128_MD5 RC4_128_SHA"),
    (0x09, "RSA", "DES_CBC_SHA 3DES_EDE_CBC_SHA"),
    (0x12, "DHE_DSS", "DES_CBC_SHA 3DES_EDE_CBC_SHA"),
    (0x15, "DHE_RSA", "DES_CBC_SHA 3DES_EDE_CBC_SHA"),
    (0x2F, _CLASSIC, "AES_128_CBC_SHA"),
    (0x35, _CLASSIC, "AES_256_CBC_SHA"),
    (0x3B, "RSA", "NULL_SHA256 AES_128_CBC_SHA256 AES_256_CBC_SHA256"),
    (0x41, _CLASSIC, "CAMELLIA_128_CBC_SHA"),
    (0x67, "DHE_RSA", "AES_128_CBC_SHA256"),
    (0x68, "DH_DSS DH_RSA DHE_DSS DHE_RSA", "AES_256_CBC_SHA256"),
    (0x84, _CLASSIC, "CAMELLIA_256_CBC_SHA"),
    (0x8A, "PSK DHE_PSK RSA_PSK", "RC4_128_SHA 3DES_EDE_CBC_SHA AES_128_CBC_SHA AES_256_CBC_SHA"),
    (0x9C, "RSA DHE_RSA DH_RSA DHE_DSS DH_DSS DH_anon PSK DHE_PSK RSA_PSK", _GCM),
    (
        0xC001,
        "ECDH_ECDSA ECDHE_ECDSA ECDH_RSA ECDHE_RSA",
        "NULL_SHA RC4_128_SHA 3DES_EDE_CBC_SHA AES_128_CBC_SHA AES_256_CBC_SHA",
    ),
    (0xC023, _ELLIPTIC, "AES_128_CBC_SHA256 AES_256_CBC_SHA384"),
    (0xC02B, _ELLIPTIC, _GCM),
    (0xCCA8, "ECDHE_RSA ECDHE_ECDSA DHE_RSA PSK ECDHE_PSK DHE_PSK RSA_PSK", "CHACHA20_POLY1305_SHA256"),
)
_TLS13_SUITES = f"{_GCM} CHACHA20_POLY1305_SHA256 AES_128_CCM_SHA256 AES_128_CCM_8_SHA256"
CIPHER_NAMES = {
    number: f"TLS_{key_exchange}_WITH_{cipher}"
    for first, key_exchanges, ciphers in _SUITE_RANGES
    for number, (key_exchange, cipher) in enumerate(product(key_exchanges.split(), ciphers.split()), first)
} | {number: f"TLS_{cipher}" for number, cipher in enumerate(_TLS13_SUITES.split(), 0x1301)}
