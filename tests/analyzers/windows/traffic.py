"""Build Kerberos, NTLM, DCE-RPC and SMB messages, and analyze them. A dialogue is a list of (is_client, bytes)."""

import struct
from base64 import b64encode
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from pcaps.protocols import der, directory, rpc
from pcaps.protocols.directory import encode_utf16
from pcaps.wire.random_source import RandomSource
from sensord.analyzers.stage import AnalyzerStage, analyze_capture
from tests.packets import ACK, SYN, Packet, save_capture

SECRET = b"planted-secret"
LOGON_FAILURE, MORE_PROCESSING = 0xC000006D, 0xC0000016
RELATED_FILE = b"\xff" * 16
FILETIME = (1_600_000_000 + 11_644_473_600) * 10**7


def analyze_source(source, **options):
    """Return {path: rows as dictionaries} and the stage's counters. Assert that the heap ends empty."""
    stage = AnalyzerStage()
    records = defaultdict(list)
    for batches in analyze_capture(source, stage, **options):
        for path, batch in batches.items():
            records[path] += batch.to_dicts()
    assert stage.heap_bytes == 0
    return records, stage.get_counters()


def build_packets(dialogue, segment_bytes=1460, client_port=40000):
    """Return a TCP connection to a non-standard port. The segments of one message have the same time."""
    syn = Packet(0, sport=client_port, dport=7001, flags=SYN)
    packets, sequences = [syn, syn.build_reply(0, flags=SYN | ACK, ack=1)], {True: 1, False: 1}
    for number, (is_client, message) in enumerate(dialogue, 1):
        template = syn._replace(time=number / 1000, flags=ACK) if is_client else syn.build_reply(number / 1000)
        for start in range(0, len(message), segment_bytes):
            payload = message[start : start + segment_bytes]
            packets.append(template._replace(seq=sequences[is_client], ack=sequences[not is_client], payload=payload))
            sequences[is_client] += len(payload)
    return packets


def analyze_packets(packets, **options):
    with TemporaryDirectory() as directory_path:
        return analyze_source(save_capture(Path(directory_path, "traffic.pcap"), packets), **options)


def analyze_dialogue(dialogue):
    return analyze_packets(build_packets(dialogue))[0]


def select_columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def add_length(message):
    return len(message).to_bytes(4) + message


def build_exchange(request, response):
    return [(True, request), (False, response)]


def build_principal(*names):
    return der.encode_fields(
        {0: der.encode_integer(1), 1: der.encode_sequence(*(der.encode_tag(0x1B, name.encode()) for name in names))}
    )


def build_kerberos_exchange(message_type=10, service=("krbtgt", "LAB"), error=None, error_text=b"", cipher=18):
    """Return the request of `message_type` (10: AS, 12: TGS) by alice, and its reply or `error`."""
    realm, client, target = der.encode_tag(0x1B, b"LAB"), build_principal("alice"), build_principal(*service)
    encrypted = der.encode_fields({0: der.encode_integer(cipher), 2: der.encode_octets(SECRET * 20)})
    body = {0: der.encode_tag(3, b"\0\x40\0\0\0")} | ({1: client} if message_type == 10 else {})
    body |= {2: realm, 3: target, 5: der.encode_tag(0x18, b"20280229123456Z"), 7: der.encode_integer(77)}
    body |= {8: der.encode_sequence(der.encode_integer(cipher), b"\2\2\xff\x79")}
    body |= {
        9: der.encode_sequence(der.encode_fields({0: der.encode_integer(20), 1: der.encode_octets(b"DESK7".ljust(16))}))
    }
    request = {1: der.encode_integer(5), 2: der.encode_integer(message_type)}
    request |= {
        3: der.encode_sequence(der.encode_fields({1: der.encode_integer(2), 2: der.encode_octets(encrypted)})),
        4: der.encode_fields(body),
    }
    if error:
        reply_type, reply = 30, {6: der.encode_integer(error), 9: realm, 10: target}
        reply |= {11: der.encode_tag(0x1B, error_text)} if error_text else {}
    else:
        ticket = der.encode_tag(0x61, der.encode_fields({0: der.encode_integer(5), 1: realm, 2: target, 3: encrypted}))
        reply_type, reply = message_type + 1, {3: realm, 4: client, 5: ticket, 6: encrypted}
    reply = {0: der.encode_integer(5), 1: der.encode_integer(reply_type)} | reply
    return (
        der.encode_tag(0x60 + message_type, der.encode_fields(request)),
        der.encode_tag(0x60 + reply_type, der.encode_fields(reply)),
    )


def build_call(call_id, opnum, stub=SECRET, context_id=0):
    request = rpc.build_pdu(rpc.REQUEST, call_id, struct.pack("<IHH", len(stub), context_id, opnum) + stub)
    return request, rpc.build_pdu(rpc.RESPONSE, call_id, bytes(8) + SECRET)


def build_smb2_exchange(*commands, tree=1, first_id=1, session_id=9):
    """Return a compound and its response. Each command is (code, request body, response body[, status])."""
    messages = [b"", b""]
    for number, (code, request, response, *status) in enumerate(commands):
        for is_response, body in enumerate((request, response)):
            is_last = number == len(commands) - 1
            body += b"" if is_last else bytes(-len(body) % 8)
            fields = sum(status) * is_response, code, is_response | 4 * (number > 0), 0 if is_last else 64 + len(body)
            identifiers = first_id + number, 0xFFFFFFFF if number else tree, session_id
            messages[is_response] += struct.pack("<4sH2xIH2xIIQ4xIQ16x", b"\xfeSMB", 64, *fields, *identifiers) + body
    return build_exchange(*map(add_length, messages))


def build_session_setup(token, answer, status):
    request = struct.pack("<H10xHH8x", 25, 88, len(token)) + token
    return 1, request, struct.pack("<4H", 9, 0, 72, len(answer)) + answer, status


def build_ntlm_logon(user, status, **identifiers):
    negotiate, challenge, authenticate = directory.build_ntlm_messages(RandomSource(1), "LAB", user)
    first = build_smb2_exchange(build_session_setup(negotiate, challenge, MORE_PROCESSING), **identifiers)
    return first + build_smb2_exchange(build_session_setup(authenticate, b"", status), **identifiers)


def build_tree_connect(share, share_type):
    path = encode_utf16(rf"\\srv\{share}")
    return 3, struct.pack("<4H", 9, 0, 72, len(path)) + path, struct.pack("<HB13x", 16, share_type)


def build_create(name, file_id, options=0, status=0):
    request = struct.pack("<H22xI8xIIHH8x", 57, 0x12019F, 2, options, 120, len(encode_utf16(name))) + encode_utf16(name)
    return 5, request, struct.pack("<HxxI4Q8xQ8x16s8x", 89, 2, *[FILETIME] * 4, 42, file_id), status


def build_write(file_id, data):
    return 9, struct.pack("<HHI8x16s16x", 49, 112, len(data), file_id) + data, struct.pack("<H14x", 17)


def build_read(file_id, data):
    return 8, struct.pack("<H14x16s17x", 49, file_id), struct.pack("<HBxI8x", 17, 80, len(data)) + data


def build_transceive(file_id, question, answer, status=0):
    request = struct.pack("<HxxI16sII24x", 57, 0x11C017, file_id, 120, len(question)) + question
    return 11, request, struct.pack("<HxxI16s8xII8x", 49, 0x11C017, file_id, 112, len(answer)) + answer, status


def build_set_info(file_id, information_class, data):
    return 17, struct.pack("<HBBIH6x16s", 33, 1, information_class, len(data), 96, file_id) + data, b"\2\0"


def build_close(file_id):
    return 6, struct.pack("<H6x16s", 24, file_id), struct.pack("<H58x", 60)


def build_smb1_exchange(code, request, response=(b"", b""), status=0):
    """Return an SMB 1 exchange with ASCII strings. `request` and `response` are (parameter words, data bytes)."""
    messages = []
    for is_response, (words, data) in enumerate((request, response)):
        header = struct.pack("<4sBIB14x4H", b"\xffSMB", code, status * is_response, is_response << 7, 1, 2, 3, 4)
        messages.append(add_length(header + bytes([len(words) // 2]) + words + struct.pack("<H", len(data)) + data))
    return build_exchange(*messages)


def build_smb2_dialogue():
    """Log on, copy a program to ADMIN$, and create a service with PDUs that span writes and reads."""
    (bind, bind_ack), (request, response) = rpc.build_bind(rpc.SERVICES), build_call(2, 12)
    disk_commands = (
        build_tree_connect("ADMIN$", 1),
        build_create("tool.exe", b"f"),
        build_write(b"f", SECRET * 50),
        build_write(b"f", SECRET),
        build_close(b"f"),
    )
    pipe_commands = (
        build_tree_connect("IPC$", 2),
        build_create("svcctl", b"p"),
        build_write(b"p", bind[:10]),
        build_write(b"p", bind[10:]),
        build_read(b"p", bind_ack),
        build_transceive(b"p", request, response[:20], 0x80000005),
        build_read(b"p", response[20:]),
        build_close(b"p"),
    )
    dialogue = build_ntlm_logon("alice", 0)
    for tree, commands in enumerate((disk_commands, pipe_commands), 1):
        for command in commands:
            dialogue += build_smb2_exchange(command, tree=tree, first_id=len(dialogue))
    return dialogue


def build_smb1_dialogue():
    """Request a NetBIOS session, log on with a clear-text password, and call a pipe; then rename and delete a file."""
    andx, (bind, bind_ack), (request, response) = b"\xff\0\0\0", rpc.build_bind(rpc.AT_JOBS), build_call(2, 0)
    logon = andx + struct.pack("<10xH10x", len(SECRET)), SECRET + b"bob\0LAB\0"
    tree_connect = andx + b"\0\0\1\0", b"\0\\\\srv\\%b\0?????\0"
    transaction = struct.pack("<22xHHBxHH", len(request), 67, 2, 0x26, 7), request
    return [
        *build_exchange(b"\x81\0\0\x44" + (b"\x20" + b"CA" * 16 + b"\0") * 2, b"\x82\0\0\0"),
        *build_smb1_exchange(0x73, logon, status=LOGON_FAILURE),
        *build_smb1_exchange(0x75, (tree_connect[0], tree_connect[1] % b"IPC$"), (andx + bytes(2), b"IPC\0\0")),
        *build_smb1_exchange(0xA2, (andx + bytes(44), b"\\atsvc\0"), (andx + b"\0\7\0" + bytes(61), b"")),
        *build_smb1_exchange(0x2F, (andx + struct.pack("<H14xHH", 7, len(bind), 59), bind)),
        *build_smb1_exchange(
            0x2E, (andx + struct.pack("<H14x", 7), b""), (andx + struct.pack("<6xHH10x", len(bind_ack), 59), bind_ack)
        ),
        *build_smb1_exchange(0x25, transaction, (struct.pack("<12xHH4x", len(response), 55), response)),
        *build_smb1_exchange(0x75, (tree_connect[0], tree_connect[1] % b"C$"), (andx + bytes(2), b"A:\0NTFS\0")),
        *build_smb1_exchange(0x07, (bytes(2), b"\4a.txt\0\4b.txt\0")),
        *build_smb1_exchange(0x06, (bytes(2), b"\4b.txt\0")),
    ]


def build_rpc_dialogue():
    """Bind to the replication interface with NTLM, and request changes."""
    negotiate, challenge, authenticate = directory.build_ntlm_messages(RandomSource(1), "LAB", "alice")
    bind = build_exchange(*rpc.build_bind(rpc.REPLICATION, (negotiate, challenge)))
    return [*bind, (True, rpc.build_pdu(rpc.AUTH3, 1, bytes(4), authenticate)), *build_exchange(*build_call(2, 3))]


def build_http_dialogue():
    """Fail with NTLM, succeed with Kerberos, then send a Basic password."""
    negotiate, challenge, authenticate = map(b64encode, directory.build_ntlm_messages(RandomSource(1), "LAB", "alice"))
    exchanges = (
        (b"NTLM " + negotiate, 401, b"NTLM " + challenge),
        (b"NTLM " + authenticate, 401, b"NTLM"),
        (b"Negotiate " + b64encode(directory.build_kerberos_token(RandomSource(1), "LAB", "HTTP")), 200, b"Negotiate"),
        (b"Basic " + SECRET, 401, b"Basic"),
    )
    dialogue = []
    for credentials, *response in exchanges:
        dialogue += build_exchange(
            b"GET /wsman HTTP/1.1\r\nAuthorization: %b\r\n\r\n" % credentials,
            b"HTTP/1.1 %d X\r\nWWW-Authenticate: %b\r\nContent-Length: 0\r\n\r\n" % tuple(response),
        )
    return dialogue


def build_kerberos_dialogue():
    exchanges = build_kerberos_exchange(error=24), build_kerberos_exchange(12, ("MSSQLSvc", "db"), cipher=23)
    return [message for exchange in exchanges for message in build_exchange(*map(add_length, exchange))]
