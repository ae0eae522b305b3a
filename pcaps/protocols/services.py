"""Requests and responses of small UDP services, shared by clients, scanners and reflectors."""

import struct

from pcaps.protocols import der, dns, words
from pcaps.wire.random_source import RandomSource

Exchange = tuple[bytes, bytes]


def build_ntp_exchange(rng: RandomSource) -> Exchange:
    sent = b"\xe9" + rng.random_bytes(7)
    return b"\x23" + bytes(39) + sent, b"\x24\2\6\xe9\0\0\0\x20\0\0\0\x30" + rng.random_bytes(4) + sent * 3 + sent[
        :5
    ] + rng.random_bytes(3)


def build_snmp_exchange(rng: RandomSource, values: int = 1, bulk: bool = False) -> Exchange:
    start = der.encode_integer(rng.getrandbits(30)) + der.encode_integer(0)

    def build_message(kind: int, repetitions: int, bindings: list[bytes]) -> bytes:
        body = der.encode_tag(kind, start, der.encode_integer(repetitions), der.encode_sequence(*bindings))
        return der.encode_sequence(der.encode_integer(1), der.encode_octets(b"public"), body)

    names = [der.encode_tag(6, b"\x2b\6\1\2\1\2\2\1" + bytes((rng.randint(1, 20), row % 128))) for row in range(values)]
    requested = [der.encode_sequence(name, b"\5\0") for name in (names[:1] if bulk else names)]
    returned = [der.encode_sequence(name, der.encode_integer(rng.log_uniform_int(1, 1 << 30))) for name in names]
    return build_message(0xA5 if bulk else 0xA0, values * bulk, requested), build_message(0xA2, 0, returned)


def build_ssdp_exchange(rng: RandomSource) -> Exchange:
    kind = rng.choose_one("ssdp:all", "upnp:rootdevice", "urn:schemas-upnp-org:device:InternetGatewayDevice:1")
    search = f'M-SEARCH * HTTP/1.1\r\nHOST: 239.255.255.250:1900\r\nMAN: "ssdp:discover"\r\nMX: 2\r\nST: {kind}\r\n\r\n'
    response = f"HTTP/1.1 200 OK\r\nCACHE-CONTROL: max-age=1800\r\nST: {kind}\r\n"
    response += f"USN: uuid:{words.generate_uuid(rng)}::{kind}\r\nEXT:\r\n"
    response += (
        f"SERVER: Linux/3.4 UPnP/1.0\r\nLOCATION: http://192.168.1.1:{rng.randint(1900, 60000)}/rootDesc.xml\r\n\r\n"
    )
    return search.encode(), response.encode()


def build_netbios_query(rng: RandomSource, name: str, kind: int = 32) -> bytes:
    padded = b"*" + bytes(15) if name == "*" else name[:15].ljust(16).encode()
    label = "".join(chr(65 + (byte >> 4)) + chr(65 + (byte & 15)) for byte in padded)
    return dns.build_query(rng.getrandbits(16), label, kind, flags=0 if name == "*" else 0x0110)


def build_netbios_status_exchange(rng: RandomSource) -> Exchange:
    request, count = build_netbios_query(rng, "*", 33), rng.randint(3, 12)
    names = bytes([count]) + (words.generate_machine_name(rng)[:15].ljust(15).encode() + b"\0\4\0") * count + bytes(46)
    return request, request[:2] + b"\x84\0\0\0\0\1\0\0\0\0" + request[12:] + struct.pack("!IH", 0, len(names)) + names


def build_stun_exchange(rng: RandomSource) -> Exchange:
    transaction = b"\x21\x12\xa4\x42" + rng.random_bytes(12)
    return b"\0\1\0\0" + transaction, b"\1\1\0\x0c" + transaction + b"\0\x20\0\x08\0\1" + rng.random_bytes(6)


def build_sip_exchange(rng: RandomSource, method: str = "OPTIONS", status: str = "200 OK") -> Exchange:
    party = f"sip:{rng.randint(100, 999)}@{words.generate_domain(rng)}"
    headers = f"Via: SIP/2.0/UDP 192.0.2.7:5060;branch=z9hG4bK{rng.random_bytes(6).hex()}\r\n"
    headers += f"From: <{party}>;tag={rng.random_bytes(4).hex()}\r\n"
    headers += f"To: <{party}>\r\nCall-ID: {words.generate_uuid(rng)}\r\nCSeq: 1 {method}\r\n"
    headers += "Max-Forwards: 70\r\nContent-Length: 0\r\n\r\n"
    return f"{method} {party} SIP/2.0\r\n{headers}".encode(), f"SIP/2.0 {status}\r\n{headers}".encode()


def build_dns_exchange(rng: RandomSource) -> Exchange:
    request = dns.build_query(rng.getrandbits(16), words.generate_hostname(rng), dns.A)
    return request, dns.build_response(request, dns.generate_records(rng, dns.A))


EXCHANGE_FACTORIES = {
    53: build_dns_exchange,
    123: build_ntp_exchange,
    137: build_netbios_status_exchange,
    161: build_snmp_exchange,
    1900: build_ssdp_exchange,
    3478: build_stun_exchange,
    5060: build_sip_exchange,
}
