"""SMB2 sessions: log-on, shares, files and named pipes."""

import struct
from typing import Self

from pcaps.protocols import directory, words
from pcaps.protocols.directory import encode_utf16
from pcaps.protocols.tls import prefix_length
from pcaps.wire.tcp import SERVER, TcpConnection

NEGOTIATE, SESSION_SETUP, LOGOFF, TREE_CONNECT, TREE_DISCONNECT, CREATE, CLOSE = range(7)
READ, WRITE, IOCTL, ECHO = 8, 9, 11, 13
MORE_PROCESSING, LOGON_FAILURE, NOT_FOUND = 0xC0000016, 0xC000006D, 0xC0000034
EMPTY, ERROR = b"\4\0\0\0", b"\x09" + bytes(8)
PIPE_TRANSCEIVE = 0x0011C017


class SmbSession(TcpConnection):
    message_id = session_id = tree_id = 0

    def open(self) -> Self:
        super().open()
        rng, client = self.rng, self.hosts[0].v4[3]
        offer = struct.pack("<4H16s4I16xHHI", 65, 1, 0x302, 0, rng.random_bytes(16), 0x2F, *[1 << 23] * 3, 128, 0, 0)
        if client % 3:  # most clients negotiate in SMB1 first
            dialects = b"\2NT LM 0.12\0\2SMB 2.002\0\2SMB 2.???\0"
            old = b"\xffSMBr\0\0\0\0\x18\x53\xc8" + bytes(21) + struct.pack("<H", len(dialects)) + dialects
            self.exchange_messages(
                prefix_length(4, old), self._encode_message(NEGOTIATE, offer[:4] + b"\xff\2" + offer[6:], is_reply=True)
            )
            self.message_id += 1
        versions = (0x202, 0x210, 0x300, 0x302)
        self.send_command(
            NEGOTIATE, struct.pack("<4HI16s8x4H", 36, 4, 1, 0, 0x7F, rng.random_bytes(16), *versions), offer
        )
        return self

    def log_on(self, user: str, kerberos: bool = False, succeeds: bool = True) -> Self:
        domain = directory.get_realm(self.builder)
        self.session_id = self.rng.getrandbits(48)
        if kerberos:
            self._send_session_setup(
                directory.build_kerberos_token(self.rng, domain, "cifs"), directory.SPNEGO_ACCEPTED, 0
            )
        else:
            negotiate, challenge, authenticate = directory.build_ntlm_messages(self.rng, domain, user)
            self._send_session_setup(negotiate, challenge, MORE_PROCESSING)
            self._send_session_setup(authenticate, b"", 0 if succeeds else LOGON_FAILURE)
        return self

    def connect_tree(self, name: str) -> None:
        server = self.hosts[SERVER]
        machine = server.format_address() if server.v4[3] % 2 else f"{words.WORDS[server.v4[3] // 2]}01"
        path = encode_utf16(f"\\\\{machine}\\{name}")
        self.tree_id += 4
        granted = struct.pack("<HBxIII", 16, 2 if name == "IPC$" else 1, 0, 0, 0x1F01FF)
        self.send_command(TREE_CONNECT, struct.pack("<4H", 9, 0, 72, len(path)) + path, granted)

    def open_file(self, name: str, found: bool = True) -> bytes:
        """Open a file or pipe, and return its handle."""
        handle, path = self.rng.random_bytes(4) + bytes(4) + self.rng.random_bytes(2) + bytes(6), encode_utf16(name)
        request = struct.pack("<HxxI16x5IHH8x", 57, 2, 0x12019F, 0, 7, 1, 0x40, 120, len(path)) + path
        opened = struct.pack("<HxxI48xI4x16s8x", 89, 1, 0x80, handle)
        self.send_command(CREATE, request, opened if found else ERROR, 0 if found else NOT_FOUND)
        return handle

    def read(self, handle: bytes, data: bytes) -> None:
        request = struct.pack("<HBxIQ16s17x", 49, 80, len(data), 0, handle)
        self.send_command(READ, request, struct.pack("<HBxI8x", 17, 80, len(data)) + data)

    def write(self, handle: bytes, data: bytes) -> None:
        request = struct.pack("<HHIQ16s16x", 49, 112, len(data), 0, handle) + data
        self.send_command(WRITE, request, struct.pack("<HxxI8x", 17, len(data)))

    def transceive(self, handle: bytes, request_data: bytes, response_data: bytes) -> None:
        request = struct.pack("<HxxI16s8I", 57, PIPE_TRANSCEIVE, handle, 120, len(request_data), 0, 120, 0, 4280, 1, 0)
        response = struct.pack("<HxxI16s6I", 49, PIPE_TRANSCEIVE, handle, 112, 0, 112, len(response_data), 0, 0)
        self.send_command(IOCTL, request + request_data, response + response_data)

    def close_file(self, handle: bytes) -> None:
        self.send_command(CLOSE, struct.pack("<H6x16s", 24, handle), struct.pack("<H58x", 60))

    def log_off(self) -> None:
        self.send_command(TREE_DISCONNECT)
        self.send_command(LOGOFF)
        self.reset() if self.hosts[0].stack.ttl == 128 else self.close()

    def send_command(self, command: int, request: bytes = EMPTY, response: bytes = EMPTY, status: int = 0) -> None:
        self.exchange_messages(
            self._encode_message(command, request), self._encode_message(command, response, True, status)
        )
        self.message_id += 1

    def _send_session_setup(self, token: bytes, response_data: bytes, status: int) -> None:
        request = struct.pack("<HBBIIHH8x", 25, 0, 1, 1, 0, 88, len(token)) + token
        response = (
            ERROR if status == LOGON_FAILURE else struct.pack("<4H", 9, 0, 72, len(response_data)) + response_data
        )
        self.send_command(SESSION_SETUP, request, response, status)

    def _encode_message(self, command: int, body: bytes, is_reply: bool = False, status: int = 0) -> bytes:
        signed = command > SESSION_SETUP and self.hosts[SERVER].v4[3] % 3 > 0
        header = struct.pack("<4sHHIHHII", b"\xfeSMB", 64, 1, status, command, 31, is_reply | 8 * signed, 0)
        signature = self.rng.random_bytes(16) if signed else b""
        return prefix_length(
            4,
            header + struct.pack("<QIIQ16s", self.message_id, 0xFEFF, self.tree_id, self.session_id, signature) + body,
        )
