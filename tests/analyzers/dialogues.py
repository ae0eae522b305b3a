"""Generated application traffic, and functions that turn it into packets and records."""

import gzip
import struct
from collections import defaultdict
from contextlib import contextmanager
from ipaddress import ip_address
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sensord.analyzers.quic_crypto import VERSION_2, derive_keys
from sensord.analyzers.rows import OVERFLOW
from sensord.analyzers.stage import AnalyzerStage, analyze_capture
from tests.packets import ACK, SYN, Packet, build_capture

SECRET = b"PlantedSecret42"
CLIENT, SERVER = True, False


class Dialogue(NamedTuple):
    messages: list[tuple[bool, bytes]]  # whether the client is the sender, and the payload
    protocol: int = 6
    port: int = 4444


def build_packets(dialogue, random=None, client_port=40000):
    """Return the packets of `dialogue`. With `random`, each TCP message is split into shuffled segments."""
    first = Packet(0, sport=client_port, dport=dialogue.port, protocol=dialogue.protocol)
    is_tcp, sequences = dialogue.protocol == 6, {CLIENT: 101, SERVER: 501}
    packets = [first._replace(flags=SYN, seq=100), first.build_reply(0, flags=SYN | ACK, seq=500, ack=101)] * is_tcp
    for index, (is_client, payload) in enumerate(dialogue.messages, 1):
        template = first._replace(time=index / 100) if is_client else first.build_reply(index / 100)
        segments, offset = [], 0
        while offset < len(payload):
            length = random.choice((1, 2, 7, 40, 1400)) if random and is_tcp else 60_000
            numbers = {"seq": sequences[is_client] + offset, "ack": sequences[not is_client]}
            segments.append(template._replace(payload=payload[offset : offset + length], **numbers))
            offset += length
        if random:
            random.shuffle(segments)
        packets += segments
        sequences[is_client] += len(payload)
    return packets


@contextmanager
def write_capture(packets):
    with NamedTemporaryFile(buffering=0) as file:
        file.write(build_capture(packets))
        yield file.name


def count_overflow_bytes(stage):
    """Return the size of the heap blocks of each pool's write-only OVERFLOW row, which keeps its latest texts."""
    lengths = (
        int(collector.rows[OVERFLOW][column.field]["length"])
        for collector in stage._collectors.values()
        for column in collector.record_type.columns
        if column.is_text
    )
    return sum(max(32, 1 << (length - 1).bit_length()) for length in lengths if length > 0)


def collect_records(source, stage=None):
    """Return {path: rows} for `source`: a Dialogue, a list of packets or a path. Fail if the heap leaks."""
    source = build_packets(source) if isinstance(source, Dialogue) else source
    if isinstance(source, list):
        with write_capture(source) as path:
            return collect_records(path, stage)
    records, stage = defaultdict(list), stage or AnalyzerStage()
    for batches in analyze_capture(source, stage):
        for path, batch in batches.items():
            records[path] += batch.to_dicts()
    assert stage.heap_bytes == count_overflow_bytes(stage)
    return records


def select_columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def alternate_senders(*payloads, first=CLIENT):
    return [(first ^ bool(index % 2), payload) for index, payload in enumerate(payloads)]


def add_length(data, width):
    return len(data).to_bytes(width) + data


def build_client_hello(server_name=b"mail.example.org"):
    extensions = {
        0: add_length(b"\0" + add_length(server_name, 2), 2),
        16: add_length(b"\x02h3", 2),
        43: b"\x02\x03\x04",
        21: bytes(300),
    }
    encoded = b"".join(number.to_bytes(2) + add_length(value, 2) for number, value in extensions.items())
    return b"\x01" + add_length(b"\x03\x03" + bytes(33) + b"\x00\x02\x13\x01\x01\x00" + add_length(encoded, 2), 3)


TLS_HELLO = b"\x16\x03\x01" + add_length(build_client_hello(), 2)


def build_ssh_packet(payload):
    return add_length(b"\x04" + payload + bytes(4), 4)


def build_ssh(encrypted_reply_lengths=(), compression=b"none"):
    def build_kexinit(ciphers):
        name_lists = b"curve25519-sha256", b"ssh-ed25519", ciphers, ciphers, b"hmac-sha1", b"hmac-sha1"
        name_lists += compression, compression, b"", b""
        return build_ssh_packet(b"\x14" + bytes(16) + b"".join(add_length(names, 4) for names in name_lists) + bytes(5))

    host_key, new_keys = add_length(b"ssh-ed25519", 4) + add_length(bytes(32), 4), build_ssh_packet(b"\x15")
    return Dialogue(
        alternate_senders(
            b"SSH-2.0-client\r\n" + build_kexinit(b"aes128,aes256-ctr,aes128-ctr"),
            b"Authorized use only\r\nSSH-1.99-server 1\r\n" + build_kexinit(b"aes128-ctr,aes256-ctr"),
            build_ssh_packet(b"\x1e" + add_length(bytes(32), 4)),
            build_ssh_packet(b"\x1f" + add_length(host_key, 4)) + new_keys,
            new_keys,
        )
        + alternate_senders(*(b"\xa5" * size for length in encrypted_reply_lengths for size in (84, length)))
    )


def build_dhcp_message(message_type, xid=7, assigned="0.0.0.0", options=()):
    header = struct.pack("!4BI8x4s8x", 2 if message_type in (2, 5, 6) else 1, 1, 6, 0, xid, ip_address(assigned).packed)
    encoded = b"".join(bytes([code]) + add_length(value, 1) for code, value in [(53, bytes([message_type])), *options])
    return header + bytes.fromhex("02aabbccddee") + bytes(202) + b"\x63\x82\x53\x63\0" + encoded + b"\xff"


def build_quic_initial(fragments, number=0, version=1):
    """Return a client Initial with a CRYPTO frame for each (offset, data) in `fragments`."""
    frames = (b"\x01\x06" + struct.pack("!HH", 0x4000 | start, 0x4000 | len(data)) + data for start, data in fragments)
    return encrypt_quic_initial(b"".join(frames), number, version)


def encrypt_quic_initial(frames, number=0, version=1, is_client=True, key_version=None):
    connection_id = bytes(range(8))
    payload, keys = frames.ljust(1200, b"\0"), derive_keys(key_version or version, connection_id, is_client)
    header = struct.pack("!BI", 0xD0 if version == VERSION_2 else 0xC0, version) + add_length(connection_id, 1)
    header += struct.pack("!2xHB", 0x4000 | len(payload) + 17, number)
    ciphertext = AESGCM(keys.key).encrypt((int.from_bytes(keys.iv) ^ number).to_bytes(12), payload, header)
    mask = Cipher(algorithms.AES(keys.header_key), modes.ECB()).encryptor().update(ciphertext[3:19])
    return bytes([header[0] ^ mask[0] & 15]) + header[1:-1] + bytes([number ^ mask[1]]) + ciphertext


def build_quic(version=1):
    """Return a dialogue whose hello is out of order within and across packets, and is then retransmitted."""
    hello = build_client_hello(b"quic.example.org")
    fragment_lists = [(200, hello[200:])], [(60, hello[60:210]), (0, hello[:60])], [(0, hello)]
    initials = [build_quic_initial(fragments, number, version) for number, fragments in enumerate(fragment_lists)]
    return Dialogue([(CLIENT, initial) for initial in initials], 17)


def build_quic_frames():
    """Return the unencrypted frames of each Initial packet of a handshake, with whether the client sends it."""
    extensions = b"\0\x2b\0\2\3\4" + b"\0\x33" + add_length(b"\0\x1d" + add_length(bytes(32), 2), 2)
    server_hello = b"\x02" + add_length(b"\x03\x03" + bytes(33) + b"\x13\x01\0" + add_length(extensions, 2), 3)
    client_frame, server_frame = (
        b"\x06\0" + (0x4000 | len(hello)).to_bytes(2) + hello for hello in (build_client_hello(), server_hello)
    )
    acknowledgement = b"\x03\x05\0\x01" + bytes(6)  # with a second range and ECN counts
    return [(CLIENT, b"\x01" + client_frame), (SERVER, acknowledgement + server_frame)]


def encrypt_quic_dialogue(frames, version=1):
    return Dialogue([(is_client, encrypt_quic_initial(data, 0, version, is_client)) for is_client, data in frames], 17)


def build_modbus_frame(tid, pdu):
    return struct.pack("!H2x", tid) + add_length(b"\x01" + pdu, 2)


def build_s7_frame(rosctr, parameters):
    pdu = struct.pack("!BB2xHH2x", 0x32, rosctr, 9, len(parameters)) + bytes(2 * (rosctr == 3)) + parameters
    return struct.pack("!HH", 0x300, 7 + len(pdu)) + b"\x02\xf0\x80" + pdu


def build_dnp3_frame(application_data):
    def add_crc(block):
        crc = 0
        for bit in (byte >> shift & 1 for byte in block for shift in range(8)):
            crc = crc >> 1 ^ (0xA6BC if crc & 1 ^ bit else 0)
        return block + (crc ^ 0xFFFF).to_bytes(2, "little")

    data = b"\xc0\xc0" + application_data
    blocks = [b"\x05\x64" + bytes([5 + len(data), 0xC4, 3, 0, 4, 0])]
    return b"".join(map(add_crc, blocks + [data[offset : offset + 16] for offset in range(0, len(data), 16)]))


# fmt: off
_MESSAGE = (
    b'From: <a@example.org>\r\nTo: "B, b" <b@example.org>,\r\n c@example.org\r\nX-Token: ' + SECRET
    + b"\r\nSubject: first\r\n\tsecond\r\n\r\nSubject: " + SECRET + b"\r\nMAIL FROM:<" + SECRET + b">\r\n..\r\n"
)
_SERVER_HELLO = b"\x02" + add_length(b"\x03\x03" + bytes(33) + b"\xc0\x2f\0\0\0", 3)
_CERTIFICATE = b"\x0b" + add_length(add_length(add_length(b"\x30\x03\x02\x01\x01", 3), 3), 3)
_GOOGLE_HELLO = b"CHLO\2\0\0\0PAD\0\x40\0\0\0SNI\0\x52\0\0\0" + b"-" * 64 + b"google.example.org"
_TDS_PAYLOADS = bytes(39), bytes(35), TLS_HELLO, b"\x16\x03\x03" + add_length(_SERVER_HELLO + _CERTIFICATE, 2)
_QUESTION = b"\7example\3org\0\0\1\0\1"
_DNP3_FRAGMENTS = b"\x01", b"\x81\x80\x00" + bytes(40), b"\x05" + bytes(20), b"\x82\0\0"
_DNP3_MESSAGES = alternate_senders(*map(build_dnp3_frame, _DNP3_FRAGMENTS))
DIALOGUES = {
    "ssh": build_ssh(),
    "dhcp": Dialogue(alternate_senders(
        build_dhcp_message(3, options=[(12, b"desk\0"), (81, b"\x05\0\0\x04desk\x03lan\0"), (50, b"\n\0\0\t")]),
        build_dhcp_message(5, assigned="10.0.0.9", options=[(51, (3600).to_bytes(4)), (15, b"lan")]),
    ), 17),
    "ftp": Dialogue(alternate_senders(
        b"220-Welcome\r\n230 is not a reply\r\n220 Ready\r\n", b"USER alice\r\n", b"331 Password\r\n",
        b"PASS " + SECRET + b"\r\n", b"530 Wrong: " + SECRET + b"\r\n",
        b"PASS " + SECRET + b"\r\nACCT " + SECRET + b"\r\nSITE PSWD " + SECRET + b"\r\n",
        b"230 OK\r\n202 OK\r\n500 " + SECRET + b"\r\n",
        b"CWD /pub/a\r\nCDUP\r\npasv\r\n", b"250 OK\r\n250 OK\r\n227 Passive (10,0,0,2,4,1)\r\n",
        b"RETR b c.txt\r\n", b"150 Opening (77 bytes)\r\n226 Done\r\n",
        b"EPRT |2|fd00::1|5000|\r\nSTOR /x\r\n", b"200 OK\r\n", first=SERVER,
    )),
    "smtp": Dialogue(alternate_senders(
        b"220 Ready\r\n", b"EHLO desk\r\n", b"250-server\r\n250 AUTH\r\n",
        b"AUTH PLAIN " + SECRET + b"\r\n", b"535 Wrong: " + SECRET + b"\r\n",
        b"AUTH LOGIN\r\n", b"334 UGFzc3dvcmQ6\r\n", SECRET + b"\r\n", b"235 OK\r\n",
        b"MAIL FROM:<a@example.org> SIZE=9\r\nRCPT TO:<b@example.org>\r\nRCPT TO: c@example.org\r\nDATA\r\n",
        b"250 OK\r\n250 OK\r\n250 OK\r\n354 Continue\r\n",
        _MESSAGE + b".\r\nMAIL FROM:<d@example.org>\r\nBDAT %d\r\n" % len(_MESSAGE) + _MESSAGE + b"BDAT 3 LAST\r\nabc",
        b"250 Queued 1\r\n250 OK\r\n250 OK\r\n250 Queued 2\r\n", b"QUIT\r\n", b"221 Closing\r\n", first=SERVER,
    )),
    "mailbox": Dialogue(alternate_senders(
        b"* OK\r\n", b"a LOGIN alice " + SECRET + b"\r\n", b"a OK\r\n", first=SERVER,
    )),
    "modbus": Dialogue(alternate_senders(
        build_modbus_frame(1, b"\x03\x00\x10\x00\x01"), build_modbus_frame(1, b"\x03\x02\x00\x07"),
        build_modbus_frame(2, b"\x05\x00\x02\xff\x00") + build_modbus_frame(3, b"\x08\x00\x04\x00\x00"),
        build_modbus_frame(2, b"\x85\x02"),
    )),
    "s7comm": Dialogue(alternate_senders(
        build_s7_frame(1, b"\x04\x01"), build_s7_frame(3, b"\x04\x01"),
        build_s7_frame(1, b"\x29" + bytes(5)) + build_s7_frame(7, b"\x00\x01\x12\x04\x11\x47\x02\x00"),
    )),
    "dnp3": Dialogue(_DNP3_MESSAGES),
    "dnp3_udp": Dialogue(_DNP3_MESSAGES, 17),
    "quic": build_quic(),
    "quic_q039": Dialogue([(CLIENT, b"\x0d" + bytes(8) + b"Q039" + bytes(17) + _GOOGLE_HELLO)] * 2, 17),
    "quic_q046": Dialogue([(CLIENT, b"\xc3Q046\x50" + bytes(28) + _GOOGLE_HELLO)] * 2, 17),
    "quic_q050": encrypt_quic_dialogue([(CLIENT, b"\x08\0\x40\x6a" + _GOOGLE_HELLO)], int.from_bytes(b"Q050")),
    "tls_tds": Dialogue(alternate_senders(
        *(struct.pack("!BBH4x", 0x12, 1, 8 + len(payload)) + payload for payload in _TDS_PAYLOADS)
    )),
    "tls": Dialogue(alternate_senders(TLS_HELLO, b"\x16\x03\x03" + add_length(_SERVER_HELLO + _CERTIFICATE, 2))),
    "http": Dialogue(alternate_senders(
        b"POST /a?b=c HTTP/1.1\r\nHost: example.org\r\nContent-Length: 3\r\n\r\nd=eGET / HTTP/1.1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nMZab\r\n0\r\n\r\nHTTP/1.1 304 Unchanged\r\n\r\n",
    )),
    "http_gzip": Dialogue(alternate_senders(
        b"GET /token/0123456789abcdef/eyJa.b;sid=1?a=%41 HTTP/1.1\r\nReferer: http://a:b@example.org/(S(c))/\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"MZ" + bytes(200_000), mtime=0),
    )),
    "dns": Dialogue(alternate_senders(
        b"\0\1\1\0\0\1" + bytes(6) + _QUESTION,
        b"\0\1\x81\x80\0\1\0\1" + bytes(4) + _QUESTION + b"\xc0\x0c\0\5\0\1\0\0\0\1\0\4\1b\xc0\x0c",
    ), 17, 53),
}
# fmt: on
