"""JA3 and JA4, from the summary of a ClientHello."""

import hashlib
from functools import cache

_JA4_VERSIONS = {0x304: "13", 0x303: "12", 0x302: "11", 0x301: "10", 0x300: "s3", 2: "s2"}


def _hash_ja4_part(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12] if text else "0" * 12


@cache  # it has at most 65,536 keys
def _format_hex(number: str) -> str:
    return f"{int(number):04x}"


def compute_fingerprints(hello_summary: str) -> tuple[str | None, str | None]:
    """Return JA3 and JA4 from `hello_summary`: JA3 string|transport|version|first ALPN in hex|signature algorithms."""
    if hello_summary.count("|") != 4:
        return None, None
    ja3, transport, version, alpn_hex, algorithms = hello_summary.split("|")
    ciphers, extensions, algorithm_list = (
        [*map(_format_hex, part.split("-"))] if part else [] for part in (*ja3.split(",")[1:3], algorithms)
    )
    alpn = bytes.fromhex(alpn_hex) or b"00"
    alpn_ends = alpn[:1] + alpn[-1:]
    prefix = (
        f"{transport}{_JA4_VERSIONS.get(int(version), '00')}{'d' if '0000' in extensions else 'i'}"
        f"{min(len(ciphers), 99):02}{min(len(extensions), 99):02}"
        f"{alpn_ends.decode() if alpn_ends.isalnum() else alpn_hex[0] + alpn_hex[-1]}"
    )
    extension_text = ",".join(sorted(name for name in extensions if name not in ("0000", "0010")))
    if algorithm_list:
        extension_text += "_" + ",".join(algorithm_list)
    ja4 = f"{prefix}_{_hash_ja4_part(','.join(sorted(ciphers)))}_{_hash_ja4_part(extension_text)}"
    return hashlib.md5(ja3.encode(), usedforsecurity=False).hexdigest(), ja4
